"""A file of rows, which can be read several times and is never all in memory."""

import io
import os
import shutil
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from tempfile import TemporaryFile
from typing import IO, Any

from jaxmodels.data.files.arrow import parquet_rows
from jaxmodels.data.files.delimited import csv_rows
from jaxmodels.data.files.json_rows import json_rows
from jaxmodels.errors import JaxModelsError
from jaxmodels.locations.paths import Location, local_file, resolve

_FORMATS = {
    ".txt": "lines",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
}


class DataFile:
    """The path - is standard input. `format` is None if neither it nor the extension is known."""

    def __init__(self, path: Location, format: str | None = None) -> None:
        self.path, is_stdin = resolve(path), path == "-"
        self._local = local_file(self.path)
        self.name = "standard input" if is_stdin else os.fspath(path)
        self.format = format or _FORMATS.get(self.path.suffix.lower())
        self._copy: IO[bytes] | None = None
        if is_stdin and sys.stdin is None:
            raise JaxModelsError("Standard input is closed.")
        if is_stdin:
            self._copy_pipe(sys.stdin.buffer)
        elif not os.path.exists(self._local) or self._local.is_dir():  # noqa: PTH110 (long names)
            raise JaxModelsError(f"There is no file {self.name:.200}.")
        elif not self._local.is_file():
            with self._local.open("rb") as pipe:
                self._copy_pipe(pipe)

    def rows(
        self, check_header: Callable[[list[str]], object], *, pairs: bool = False
    ) -> Iterator[tuple[str, Any]]:
        """Each row with a name like "Line 3 of a.csv". A blank one is None, and a plain line a str.

        Args:
            check_header: Raises for a line of a CSV that doesn't name the columns that are needed.
            pairs: Whether a JSON list of texts is one row, and not an array of rows.
        """
        if self.format == "parquet":
            with self._open() as binary:
                yield from parquet_rows(binary, self.name)
            return
        with self.open_text() as file:
            if self.format == "csv":
                yield from csv_rows(file, self.name, check_header)
            elif self.format == "jsonl":
                yield from json_rows(file, self.name, pairs)
            else:
                for number, line in enumerate(file, 1):
                    yield f"Line {number} of {self.name}", line.strip() or None

    @contextmanager
    def open_text(self) -> Iterator[IO[str]]:
        """In UTF-8 or UTF-16, and with any line ends."""
        with self._open() as binary:
            start = binary.read(512)
            binary.seek(0)
            is_utf16 = start.startswith((b"\xff\xfe", b"\xfe\xff"))
            if b"\0" in start and not is_utf16:
                raise JaxModelsError(
                    f"{self.name} isn't a text file. Save it as UTF-8 text or CSV, or as .parquet."
                )
            encoding = "utf-16" if is_utf16 else "utf-8-sig"
            try:
                with io.TextIOWrapper(binary, encoding, "surrogateescape") as text:
                    yield text
            except UnicodeError:
                raise JaxModelsError(f"{self.name} isn't valid UTF-16. Save it as UTF-8.") from None

    def _open(self) -> IO[bytes]:
        if self._copy is not None:
            file = os.fdopen(os.dup(self._copy.fileno()), "rb")
            file.seek(0)
            return file
        try:
            return self._local.open("rb")
        except OSError as error:
            raise JaxModelsError(f"{self.name} can't be read: {error.strerror}.") from None

    def _copy_pipe(self, pipe: IO[bytes]) -> None:
        """A pipe can be read only once."""
        self._copy = TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._copy.close)
        shutil.copyfileobj(pipe, self._copy)
        self._copy.flush()
