"""Rows from JSON: one to a line, indented one after another, or in one array."""

import json
import re
from collections.abc import Iterator
from typing import IO

import ijson

from jaxmodels.errors import JaxModelsError, Json

BYTE_ORDER_MARK = "\ufeff"

_CHUNK_SIZE = 2**16
# The first half of a surrogate pair without its second. An escaped backslash is matched too, so
# that the text after it isn't taken for an escape.
_BACKSLASH_OR_HALF_PAIR = re.compile(r"\\\\|\\u[dD][89abAB]\w\w(?!\\u[dD][c-fC-F])")
_LONGEST_ESCAPE = len(r"\ud83d\ude00")
# What ijson's error says, and what we say then.
_EXPLANATIONS = {
    "premature EOF": "ends too soon. Is the file cut off?",
    "trailing garbage": "goes on after its JSON array. Use one array, or an object on each line.",
    "integer overflow": "has a number over 64 bits. Quote it, or put an object on each line.",
    "UTF8": "holds bytes that aren't text. Convert it to UTF-8.",
    "utf-8": "holds half of a surrogate pair, which isn't text. Delete that escape.",
}


def json_rows(file: IO[str], name: str, *, pairs: bool) -> Iterator[tuple[str, Json]]:
    """Each row with its place, like "Line 3 of a.jsonl". A blank line is None.

    With `pairs`, a list of texts is one row, and not an array of rows.
    """
    beginning = file.tell()
    start = file.read(4096).lstrip()
    file.seek(beginning)

    is_pair = pairs and re.match(r'\[ *"', start)
    if start.startswith("[") and not is_pair:
        return _streamed_rows(file, name, in_array=True)
    if re.match(r"\{ *\n", start):
        return _streamed_rows(file, name, in_array=False)
    return _row_on_each_line(file, name)


def _row_on_each_line(file: IO[str], name: str) -> Iterator[tuple[str, Json]]:
    for number, line in enumerate(file, 1):
        place = f"Line {number} of {name}"
        line = line.lstrip(BYTE_ORDER_MARK)  # files that were joined have one at each join
        if not line.strip():
            yield place, None
            continue
        try:
            row = json.loads(line)
        except RecursionError:
            raise JaxModelsError(
                f"{place} is nested hundreds of levels deep, which no row is."
            ) from None
        except ValueError as error:
            reason = getattr(error, "msg", error)
            raise JaxModelsError(f"{place} isn't one whole JSON value ({reason}).") from None
        yield place, _not_null(place, row)


def _streamed_rows(file: IO[str], name: str, *, in_array: bool) -> Iterator[tuple[str, Json]]:
    """One at a time, since `json.load` would hold all the rows."""
    rows = ijson.items(
        ijson.from_iter(_utf8_chunks(file)),
        "item" if in_array else "",
        multiple_values=not in_array,
        use_float=True,
    )
    count = 0
    try:
        for count, row in enumerate(rows, 1):
            place = f"Item {count} of {name}"
            yield place, _not_null(place, row)
    except (ijson.JSONError, UnicodeDecodeError) as error:
        raise JaxModelsError(_explained(error, name, count)) from None


def _utf8_chunks(file: IO[str]) -> Iterator[bytes]:
    """ijson would read half of a surrogate pair as another character, so make it refuse that."""

    def refusable(escape: re.Match[str]) -> str:
        return escape[0] if escape[0] == "\\\\" else r"\udc00"

    while chunk := file.read(_CHUNK_SIZE):
        while "\\" in chunk[-_LONGEST_ESCAPE:] and (more := file.read(64)):
            chunk += more  # so that no escape spans two chunks
        yield _BACKSLASH_OR_HALF_PAIR.sub(refusable, chunk).encode(errors="surrogateescape")


def _explained(error: Exception, name: str, rows_read: int) -> str:
    place = f"after item {rows_read}" if rows_read else "in item 1"
    reason = str(error).splitlines()[0]
    for words, explanation in _EXPLANATIONS.items():
        if words in reason:
            return f"{name}, {place}, {explanation}"
    return (
        f"{name}, {place}, isn't valid JSON ({reason:.100}). "
        "JSON has no NaN, no single quotes, and no comma before a closing bracket."
    )


def _not_null(place: str, row: Json) -> Json:
    if row is None:
        raise JaxModelsError(f"{place} is null, and not a row. Delete it.")
    return row
