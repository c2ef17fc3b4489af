"""A file of rows, which can be read several times and is never all in memory."""

import io
import os
import shutil
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryFile
from typing import IO

import webencodings

from jaxmodels.data.files.arrow import parquet_rows
from jaxmodels.data.files.delimited import HeaderCheck, csv_rows
from jaxmodels.data.files.json_rows import BYTE_ORDER_MARK, json_rows
from jaxmodels.errors import JaxModelsError, Json
from jaxmodels.locations.paths import Location, local_file, resolve

_FORMAT_OF_EXTENSION = {
    ".txt": "lines",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
}


class DataFile:
    """A file on a disk or in a bucket, a pipe, or standard input, whose path is "-".

    Attributes:
        name: For messages.
        format: "lines", "jsonl", "csv" or "parquet". None if the extension doesn't tell.
    """

    def __init__(self, path: Location, format: str | None = None) -> None:
        self.path = resolve(path)
        self.name = "standard input" if path == "-" else os.fspath(path)
        self.format = format or _FORMAT_OF_EXTENSION.get(self.path.suffix.lower())
        self._local_path = local_file(self.path)
        self._copy_of_pipe: IO[bytes] | None = None

        if path == "-":
            if sys.stdin is None:
                raise JaxModelsError("Standard input is closed.")
            self._copy_pipe(sys.stdin.buffer)
        # Path.exists raises for a name that is too long.
        elif not os.path.exists(self._local_path) or self._local_path.is_dir():  # noqa: PTH110
            raise JaxModelsError(f"There is no file {self.name:.200}.")
        elif not self._local_path.is_file():
            with self._local_path.open("rb") as pipe:
                self._copy_pipe(pipe)

    def rows(self, check_header: HeaderCheck, *, pairs: bool = False) -> Iterator[tuple[str, Json]]:
        """Each row with its place, like "Line 3 of a.csv". A blank is None, and a plain line a str.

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
                yield from json_rows(file, self.name, pairs=pairs)
            else:
                for number, line in enumerate(file, 1):
                    yield f"Line {number} of {self.name}", line.strip() or None

    @contextmanager
    def open_text(self) -> Iterator[IO[str]]:
        """In UTF-8, or in the encoding that a byte order mark names, and with any line ends."""
        with self._open() as binary:
            start, encoding = webencodings.decode(binary.read(512), "utf-8")
            if "\0" in start:
                raise JaxModelsError(
                    f"{self.name} isn't a text file, since it has NUL bytes. "
                    "Save it as UTF-8 text or CSV, or as .parquet."
                )
            binary.seek(0)
            try:
                # Bad bytes are let through, so that the error can name the row that holds them.
                with io.TextIOWrapper(binary, encoding.name, "surrogateescape") as text:
                    if text.read(1) != BYTE_ORDER_MARK:
                        text.seek(0)
                    yield text
            except UnicodeError:
                raise JaxModelsError(
                    f"{self.name} isn't valid {encoding.name.upper()}. Save it as UTF-8."
                ) from None

    def _open(self) -> IO[bytes]:
        if self._copy_of_pipe is not None:
            file = os.fdopen(os.dup(self._copy_of_pipe.fileno()), "rb")
            file.seek(0)
            return file
        try:
            return self._local_path.open("rb")
        except OSError as error:
            raise JaxModelsError(f"{self.name} can't be read: {error.strerror}.") from None

    def _copy_pipe(self, pipe: IO[bytes]) -> None:
        """Into a temporary file, since a pipe can be read only once."""
        self._copy_of_pipe = TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._copy_of_pipe.close)
        shutil.copyfileobj(pipe, self._copy_of_pipe)
        self._copy_of_pipe.flush()
