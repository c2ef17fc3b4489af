"""Reading texts from files as people save them: plain lines, JSON Lines and CSV."""

import csv
import io
import json
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from jaxmodels.errors import JaxModelsError, require_utf8

_FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "csv"}
Rows = Iterator[tuple[int, list[Any] | None]]  # a line number, and its values or None if blank
Places = list[int | None]


@contextmanager
def open_text(path: str) -> Iterator[IO[str]]:
    """A file that can be read twice, in UTF-8 or UTF-16 and with any line ends. - is stdin."""
    if path == "-" and sys.stdin is None:
        raise JaxModelsError("Standard input is closed.")
    if path != "-" and (not Path(path).exists() or Path(path).is_dir()):
        raise JaxModelsError(f"There is no file {path}.")
    with (
        TemporaryFile() as spool,
        sys.stdin.buffer if path == "-" else Path(path).open("rb") as raw,
    ):
        if is_pipe := path == "-" or not raw.seekable():
            shutil.copyfileobj(raw, spool)
        data: Any = spool if is_pipe else raw
        data.seek(0)
        start = data.read(512)
        data.seek(0)
        is_utf16 = start.startswith((b"\xff\xfe", b"\xfe\xff"))
        if b"\0" in start and not is_utf16:
            raise JaxModelsError(f"{path} isn't a text file. Save it as UTF-8 text or CSV.")
        text = io.TextIOWrapper(data, "utf-16" if is_utf16 else "utf-8-sig", "surrogateescape")
        try:
            yield text
        except UnicodeError:
            raise JaxModelsError(f"{path} isn't valid UTF-16. Save it as UTF-8.") from None
        finally:
            text.detach()


def read_text(path: str) -> str:
    with open_text(path) as file:
        return file.read()


class Records:
    """The texts in a file, or its pairs. Making one checks every row; none is kept in memory."""

    def __init__(
        self, file: IO[str], name: str, format: str | None, columns: Sequence[str], *, named: bool
    ) -> None:
        """`named` says that the user chose `columns`, which plain lines then can't honour."""
        self.file, self.name, self.columns = file, name, columns
        self.format = format or self.format_of(name) or "lines"
        if named and self.format == "lines":
            raise JaxModelsError("--column needs CSV or JSON Lines. Say which with --format.")
        self.blanks = 0  # between rows, where they shift the numbering of the results
        self._count = previous = 0
        for _, values in self._rows():
            if values is None:
                previous += 1
            else:
                self._count, self.blanks, previous = self._count + 1, self.blanks + previous, 0
        if not self._count:
            raise JaxModelsError(f"{name} holds no texts.")

    @staticmethod
    def format_of(name: str) -> str | None:
        return _FORMATS.get(Path(name).suffix.lower())

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Any]:
        return (tuple(v) if len(v) > 1 else v[0] for _, v in self._rows() if v is not None)

    def _rows(self) -> Rows:
        self.file.seek(0)
        read = {"lines": self._lines, "jsonl": self._json_lines, "csv": self._csv}[self.format]
        for line, values in read():
            self._check(line, values or [])
            yield line, values

    def _check(self, line: int, values: list[Any]) -> None:
        for column, value in zip(self.columns, values, strict=False):
            if not isinstance(value, str) or not value.strip():
                raise self._error(line, f"needs a text for {column!r}, not {value!r:.40}")
            require_utf8(f"Line {line} of {self.name}", value)

    def _places(self, names: list[str]) -> Places | None:
        """Where each column is among these names, if they will do."""
        places = find_columns(self.columns, names)
        return None if None in places else places

    def _lines(self) -> Rows:
        for number, line in enumerate(self.file, 1):
            values = line.strip().split("\t") if len(self.columns) > 1 else [line.strip()]
            if line.strip() and len(values) != len(self.columns):
                raise self._error(number, f"needs {' and '.join(self.columns)}, split by one tab")
            yield number, values if line.strip() else None

    def _json_lines(self) -> Rows:
        for number, line in enumerate(self.file, 1):
            if not line.strip():
                yield number, None
                continue
            try:
                row = json.loads(line.lstrip("\ufeff"))  # joined files have marks in the middle
            except ValueError as error:
                reason = getattr(error, "msg", error)
                raise self._error(number, f"isn't one whole JSON value ({reason})") from None
            if isinstance(row, dict):
                if (places := self._places(list(row))) is None:
                    raise self._no_columns(number, list(row))
                row = _pick(list(row.values()), places)
            row = row if isinstance(row, list) else [row]
            if len(row) != len(self.columns):
                raise self._error(number, f"needs {self._wanted()}, one row to a line")
            yield number, row

    def _csv(self) -> Rows:
        csv.field_size_limit(2**31 - 1)
        skipped, delimiter, header, places = self._header()
        self.file.seek(0)
        lines = islice(self.file, skipped, None)
        reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True), 0
        try:
            for row in reader:
                number, line = skipped + line + 1, reader.line_num
                if any(cell.strip() for cell in row[len(header) :]):
                    raise self._error(
                        number,
                        f"has more cells than the header. Quote texts that hold a {delimiter!r}",
                    )
                cells = [cell.strip() for cell in row] + [""] * len(header)
                yield number, _pick(cells, places) if any(cells) else None
        except csv.Error as error:
            raise self._error(
                skipped + line + 1, f"has a stray or unclosed quote ({error})"
            ) from None

    def _header(self) -> tuple[int, str, list[str], Places]:
        """The first line that names the columns. Spreadsheets often put a title above it."""
        opening = list(islice(self.file, 20))
        stated = re.fullmatch(r"sep=(.)\s*", opening[0]) if opening else None
        for number, line in enumerate(opening, 1):
            for delimiter in (
                stated[1] if stated else "\t,;|" if self.name.endswith(".tsv") else ",;\t|"
            ):
                header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                if (places := self._places(header)) is not None:
                    return number, delimiter, header, places
        raise self._no_columns(1, [line.strip() for line in opening[:1]])

    def _wanted(self) -> str:
        return " and ".join(self.columns)

    def _no_columns(self, line: int, found: list[str]) -> JaxModelsError:
        wanted = " and ".join(map(repr, self.columns))
        return self._error(line, f"has {found!r:.120}, not one {wanted}. Choose with --column")

    def _error(self, line: int, problem: str) -> JaxModelsError:
        return JaxModelsError(f"Line {line} of {self.name} {problem}.")


def _pick(values: list[Any], places: Places) -> list[Any]:
    return [None if place is None else values[place] for place in places]


def find_columns(columns: Sequence[str], names: list[str]) -> Places:
    """Where each column is, whatever its case and spacing. None unless it is there once."""

    def plain(name: str) -> str:
        return re.sub(r"[\s_-]+", "_", name.strip()).casefold()

    wanted, found = list(map(plain, columns)), list(map(plain, names))
    return [found.index(name) if found.count(name) == 1 else None for name in wanted]
