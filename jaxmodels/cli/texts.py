"""The texts that a command is given, as arguments or in a file."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from jaxmodels.cli.files import Records
from jaxmodels.cli.runtime import say
from jaxmodels.data.files.data_file import DataFile
from jaxmodels.errors import JaxModelsError


@contextmanager
def given_texts(args: Namespace, columns: list[str]) -> Iterator[Any]:
    """The texts or pairs, from the arguments or from --file."""
    if bool(args.texts) == (args.file is not None):
        raise JaxModelsError("Give the texts either as arguments or with --file.")
    if args.texts:
        if args.format or args.column:
            raise JaxModelsError("--format and --column describe a --file.")
        if len(args.texts) % len(columns):
            raise JaxModelsError("--pairs needs an even number of texts.")
        firsts, seconds = args.texts[::2], args.texts[1::2]
        yield args.texts if len(columns) == 1 else list(zip(firsts, seconds, strict=True))
        return
    if args.column and len(args.column) != len(columns):
        raise JaxModelsError(f"Give --column once for each of: {', '.join(columns)}.")
    file = DataFile(args.file, args.format)
    records = Records(file, args.column or columns, named=bool(args.column))
    if records.blanks:
        say(f"Skipping {records.blanks} blank line(s), which get no result.")
    yield records
