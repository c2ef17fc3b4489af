"""The command `export`."""

from argparse import Namespace

import jaxmodels as jm
from jaxmodels.cli.output import say


def export(args: Namespace) -> None:
    jm.export(
        args.model,
        args.output,
        dtype=args.dtype,
        quantize=args.quantize,
        revision=args.revision,
        max_shard_size=args.max_shard_size,
    )
    say(f"Wrote {args.output}.")
