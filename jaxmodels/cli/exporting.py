"""The command `export`."""

from argparse import Namespace
from collections.abc import Iterable

import jaxmodels as jm
from jaxmodels.cli.output import say
from jaxmodels.cli.texts import TextsInFile
from jaxmodels.data.files.data_file import DataFile
from jaxmodels.errors import JaxModelsError


def export(args: Namespace) -> None:
    jm.export(
        args.model,
        args.output,
        dtype=args.dtype,
        quantize=args.quantize,
        calibration=_calibration(args),
        revision=args.revision,
        max_shard_size=args.max_shard_size,
    )
    say(f"Wrote {args.output}.")


def _calibration(args: Namespace) -> Iterable[str] | bool | None:
    if args.calibration is None:
        if args.column is not None:
            raise JaxModelsError("--column describes the file of --calibration.")
        return False if args.no_calibration else None
    return map(str, TextsInFile(DataFile(args.calibration), [args.column or "text"]))
