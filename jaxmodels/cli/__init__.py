"""The `jaxmodels` command: thin commands over the Python API.

Results go to standard output and everything else to standard error. JAX is imported only once
the arguments have been parsed, so that `--help` is quick.
"""

import gc
import io
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

from jaxmodels.cli.arguments import parse
from jaxmodels.errors import JaxModelsError


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for consoles that aren't UTF-8
    try:
        module = _imported(f"jaxmodels.cli.{args.module}")
        progress = import_module("jaxmodels.progress")
        # A Generator shows it by itself, since it knows when a line of its text is half printed.
        with progress.showing_compilation(args.module != "generation"):
            getattr(module, args.command.replace("-", "_"))(args)
    except JaxModelsError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        print(file=sys.stderr)
        sys.exit(130)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or flushing it fails again at exit
        if isinstance(error, BrokenPipeError):  # as under `| head`
            sys.exit(141)
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)


def _imported(name: str) -> ModuleType:
    """What JAX's import makes lasts for good, so the garbage collector need never walk it."""
    if "jax" in sys.modules:  # we are in another program, whose garbage must stay collectable
        return import_module(name)
    gc.disable()
    try:
        return import_module(name)
    finally:
        gc.freeze()
        gc.enable()
