"""The texts in a file, for the commands that take texts or pairs of them."""

from collections.abc import Iterator, Sequence
from typing import Any

from jaxmodels.data.files.columns import find_column
from jaxmodels.data.files.data_file import DataFile
from jaxmodels.errors import JaxModelsError, require_utf8


def read_text(path: str) -> str:
    with DataFile(path).open_text() as file:
        return file.read()


class Records:
    """The texts in a file, or its pairs. Making one checks every row; none is kept in memory."""

    def __init__(self, file: DataFile, columns: Sequence[str], *, named: bool) -> None:
        """`named` says that the user chose `columns`, which plain lines then can't honour."""
        self.file, self.columns, self.is_plain = file, columns, file.format in (None, "lines")
        if named and self.is_plain:
            raise JaxModelsError("--column needs CSV, JSON or Parquet. Say which with --format.")
        self.blanks = 0  # between rows, where they shift the numbering of the results
        self._count = previous = 0
        for values in self._rows():
            if values is None:
                previous += 1
            else:
                self._count, self.blanks, previous = self._count + 1, self.blanks + previous, 0
        if not self._count:
            raise JaxModelsError(f"{file.name} holds no texts.")

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Any]:
        return (tuple(v) if len(v) > 1 else v[0] for v in self._rows() if v is not None)

    def _rows(self) -> Iterator[list[str] | None]:
        for place, row in self.file.rows(self._names_among, pairs=len(self.columns) > 1):
            try:
                texts = None if row is None else self._texts(row)
            except JaxModelsError as error:
                raise JaxModelsError(f"{place} {error}.") from None
            require_utf8(place, "".join(texts or ()))
            yield texts

    def _texts(self, row: Any) -> list[str]:
        if isinstance(row, dict):
            row = [row[name] for name in self._names_among(list(row))]
        elif self.is_plain and len(self.columns) > 1:
            row = row.split("\t")
        values = row if isinstance(row, list) else [row]
        if len(values) != len(self.columns):
            how = "split by one tab" if self.is_plain else "one row to a line"
            raise JaxModelsError(f"needs {' and '.join(self.columns)}, {how}")
        for column, value in zip(self.columns, values, strict=True):
            if not isinstance(value, str) or not value.strip():
                raise JaxModelsError(f"needs a text for {column!r}, not {value!r:.40}")
        return values

    def _names_among(self, names: list[str]) -> list[str | None]:
        found = [find_column(column, names) for column in self.columns]
        if None in found:
            missing = self.columns[found.index(None)]
            raise JaxModelsError(
                f"has {names!r:.120}, and no column {missing!r}. Choose with --column"
            )
        return found
