"""The `jaxmodels` command: flags in, one call of the Python API, and its result out.

`arguments` declares the commands. Each is a function of the parsed flags, in the module that its
declaration names, and gets its model from `loading.ModelLoader`. Results go to standard output
and everything else to standard error. JAX is imported only once the flags have been parsed, so
that `--help` is quick.
"""

import gc
import io
import os
import sys
import warnings
from argparse import Namespace
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

from jaxmodels.cli.arguments import parse
from jaxmodels.cli.user_code import import_user_module
from jaxmodels.errors import JaxModelsError
from jaxmodels.kernels.native.compiling import build_in_background

# Exit statuses. The last two are a shell's for SIGINT and SIGPIPE.
_MISTAKE = 2
_INTERRUPTED = 130
_PIPE_CLOSED = 141


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for consoles that aren't UTF-8
    try:
        _run(args)
    except JaxModelsError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(_MISTAKE)
    except KeyboardInterrupt:
        print(file=sys.stderr)
        sys.exit(_INTERRUPTED)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or flushing the output fails again at exit
        if isinstance(error, BrokenPipeError):  # as under `| head`
            sys.exit(_PIPE_CLOSED)
        print(f"error: {error}", file=sys.stderr)
        sys.exit(_MISTAKE)


def _run(args: Namespace) -> None:
    if args.module in ("generation", "serving", "transcription"):
        # On a first run, another core builds these while this one imports.
        product = "rounded_matmul" if args.quantize else "matmul"
        build_in_background(product, "paged_attention")
    module = _import_without_collecting(f"jaxmodels.cli.{args.module}")
    command = getattr(module, args.command.replace("-", "_"))
    for name in args.imports:
        import_user_module(name)

    from jaxmodels.progress import showing_compilation  # which imports JAX

    # A Generator shows it by itself, since it knows when a line of its text is half printed.
    with showing_compilation(args.module != "generation"):
        command(args)


def _import_without_collecting(name: str) -> ModuleType:
    """What JAX's import makes lasts for good, so the garbage collector need never walk it."""
    if "jax" in sys.modules:  # we are in another program, whose garbage must stay collectable
        return import_module(name)
    gc.disable()
    try:
        return import_module(name)
    finally:
        gc.freeze()
        gc.enable()
