"""Rows from JSON: one to a line, indented one after another, or in one array."""

import json
import re
from collections.abc import Iterator
from itertools import count
from typing import IO, Any

from jaxmodels.errors import JaxModelsError

_SPACE = re.compile(r"\s*")


def json_rows(file: IO[str], name: str, pairs: bool) -> Iterator[tuple[str, Any]]:
    start = file.read(4096).lstrip()
    file.seek(0)
    is_array = start.startswith("[") and not (pairs and re.match(r'\[ *"', start))
    if is_array or re.match(r"\{ *\n", start):
        return _items(_Stream(file), name, is_array)
    return _lines(file, name)


def _lines(file: IO[str], name: str) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(file, 1):
        place, line = f"Line {number} of {name}", line.lstrip("\ufeff")  # joined files have marks
        try:
            row = json.loads(line) if line.strip() else None
        except (ValueError, RecursionError) as error:
            raise _broken(place, error) from None
        yield place, _not_null(place, row) if line.strip() else None


def _items(stream: "_Stream", name: str, is_array: bool) -> Iterator[tuple[str, Any]]:
    stream.take("[")
    for number in count(1):
        if stream.take("]") if is_array else not stream.peek():
            break
        place = f"Item {number} of {name}"
        try:
            row = stream.value()
        except (ValueError, RecursionError) as error:
            raise _broken(place, error) from None
        if not stream.take(",") and is_array and stream.peek() != "]":
            raise JaxModelsError(f"{place} needs a comma or a ] after it. Is the file cut off?")
        yield place, _not_null(place, row)
    if stream.peek():
        raise JaxModelsError(
            f"{name} goes on after its JSON array. Use one array, or an object on each line."
        )


class _Stream:
    """JSON text that is decoded a value at a time, since `json.load` would hold all the rows."""

    def __init__(self, file: IO[str]) -> None:
        self.file, self.text, self.at = file, "", 0
        self.decoder = json.JSONDecoder()

    def peek(self) -> str:
        """The next character that isn't a space, or nothing at the end."""
        while True:
            self.at = _SPACE.match(self.text, self.at).end()  # type: ignore[union-attr]
            if self.at < len(self.text) or not self._read_more():
                return self.text[self.at : self.at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self.at += found
        return found

    def value(self) -> Any:
        while True:
            try:
                value, self.at = self.decoder.raw_decode(self.text, self.at)
                return value
            except json.JSONDecodeError:  # perhaps only because the rest hasn't been read
                if not self._read_more():
                    raise

    def _read_more(self) -> bool:
        rest = self.text[self.at :]
        self.text, self.at = rest + self.file.read(max(len(rest), 2**16)), 0
        return len(self.text) > len(rest)


def _not_null(place: str, row: Any) -> Any:
    if row is None:
        raise JaxModelsError(f"{place} is null, and not a row. Delete it.")
    return row


def _broken(place: str, error: Exception) -> JaxModelsError:
    if isinstance(error, RecursionError):
        return JaxModelsError(f"{place} is nested hundreds of levels deep, which no row is.")
    return JaxModelsError(f"{place} isn't one whole JSON value ({getattr(error, 'msg', error)}).")
