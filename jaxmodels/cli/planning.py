"""The command `plan`. It starts no devices."""

from argparse import Namespace

import jaxmodels as jm
from jaxmodels.cli.output import print_report

# Every other flag is the option of `jm.plan` with the same name.
_NOT_OPTIONS = ("command", "module", "imports", "model", "json")


def plan(args: Namespace) -> None:
    options = {
        name: value
        for name, value in vars(args).items()
        if name not in _NOT_OPTIONS and value is not None
    }
    print_report(args, jm.plan(args.model, **options))
