"""The texts that a command is given, as arguments or in a file.

`given_texts` returns them. An input is one text, or a pair for a task that takes two columns.
"""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from typing import Protocol

from jaxmodels.cli.output import say
from jaxmodels.data.files.columns import find_column
from jaxmodels.data.files.data_file import DataFile
from jaxmodels.errors import JaxModelsError, Json, require_utf8

Input = str | tuple[str, ...]


class Inputs(Protocol):
    """Unlike a generator, these can be counted and read twice. They needn't be in memory."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Input]: ...


def given_texts(args: Namespace, columns: list[str]) -> Inputs:
    """`columns` are a file's default names for the one or two texts of an input."""
    if bool(args.texts) == (args.file is not None):
        raise JaxModelsError("Give the texts either as arguments or with --file.")
    if args.texts:
        return _from_arguments(args, in_pairs=len(columns) == 2)
    if args.column and len(args.column) != len(columns):
        raise JaxModelsError(f"Give --column once for each of: {', '.join(columns)}.")
    file = DataFile(args.file, args.format)
    if args.column and _is_plain(file):
        raise JaxModelsError("--column needs CSV, JSON or Parquet. Say which with --format.")
    texts = TextsInFile(file, args.column or columns)
    if texts.inner_blanks:
        say(f"Skipping {texts.inner_blanks} blank line(s), which get no result.")
    return texts


def read_text(path: str) -> str:
    """A whole file as one text. The path - is standard input."""
    with DataFile(path).open_text() as file:
        return file.read()


def _from_arguments(args: Namespace, *, in_pairs: bool) -> Inputs:
    if args.format or args.column:
        raise JaxModelsError("--format and --column describe a --file.")
    if not in_pairs:
        return args.texts
    if len(args.texts) % 2:
        raise JaxModelsError("--pairs needs an even number of texts.")
    return list(zip(args.texts[::2], args.texts[1::2], strict=True))


def _is_plain(file: DataFile) -> bool:
    return file.format in (None, "lines")


class TextsInFile:
    """Making one checks every row, and keeps none in memory."""

    def __init__(self, file: DataFile, columns: Sequence[str]) -> None:
        self._file = file
        self._columns = columns
        self._count = 0
        self.inner_blanks = 0  # blank rows before the last text, which shift the results' numbers
        blanks = 0
        for texts in self._rows():
            if texts is None:
                blanks += 1
            else:
                self._count += 1
                self.inner_blanks = blanks
        if self._count == 0:
            raise JaxModelsError(f"{file.name} holds no texts.")

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Input]:
        for texts in self._rows():
            if texts is not None:
                yield texts[0] if len(texts) == 1 else tuple(texts)

    def _rows(self) -> Iterator[list[str] | None]:
        """The texts of each row, or None for a blank one."""
        for row_name, row in self._file.rows(self._find_columns, pairs=len(self._columns) > 1):
            if row is None:
                yield None
                continue
            try:
                texts = self._texts_of(row)
            except JaxModelsError as error:
                raise JaxModelsError(f"{row_name} {error}.") from None
            require_utf8(row_name, "".join(texts))
            yield texts

    def _texts_of(self, row: Json) -> list[str]:
        """An error here is a phrase, which follows the row's name."""
        if isinstance(row, dict):
            values = [row[name] for name in self._find_columns(list(row))]
        elif isinstance(row, list):
            values = row
        elif _is_plain(self._file) and len(self._columns) > 1:
            values = row.split("\t")
        else:
            values = [row]

        if len(values) != len(self._columns):
            how = "split by one tab" if _is_plain(self._file) else "one row to a line"
            raise JaxModelsError(f"needs {' and '.join(self._columns)}, {how}")
        for column, value in zip(self._columns, values, strict=True):
            if not isinstance(value, str) or not value.strip():
                raise JaxModelsError(f"needs a text for {column!r}, not {value!r:.40}")
        return values

    def _find_columns(self, names: list[str]) -> list[str]:
        """The wanted columns, as a header or a row with these `names` spells them."""
        spellings = []
        for column in self._columns:
            spelling = find_column(column, names)
            if spelling is None:
                raise JaxModelsError(
                    f"has {names!r:.120}, and no column {column!r}. Choose with --column"
                )
            spellings.append(spelling)
        return spellings
