"""The `jaxmodels` command: thin commands over the Python API.

Results go to standard output and everything else to standard error. JAX is imported only once
the arguments have been parsed, so that `--help` is quick.
"""

import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from jaxmodels.cli.arguments import build_parser
from jaxmodels.errors import JaxModelsError


def main(argv: Sequence[str] | None = None) -> None:
    args = build_parser().parse_args(argv)
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        getattr(import_module("jaxmodels.cli.generation"), args.command)(args)
    except JaxModelsError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        print(file=sys.stderr)
        sys.exit(130)
    except BrokenPipeError:  # as under `| head`; without this, Python complains again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
