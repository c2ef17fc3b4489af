"""Rows from CSV, in the dialects that spreadsheets write.

The delimiter and the header are found together: they are the first pair that gives the columns
which the caller needs.
"""

import csv
import re
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import IO, NamedTuple

from jaxmodels.errors import JaxModelsError

# Given a line's cells, raises a JaxModelsError unless they name the columns that are needed.
HeaderCheck = Callable[[list[str]], object]

_LINES_SEARCHED_FOR_HEADER = 20


class _Header(NamedTuple):
    line_number: int
    delimiter: str
    columns: list[str]


def csv_rows(
    file: IO[str], name: str, check_header: HeaderCheck
) -> Iterator[tuple[str, dict[str, str] | None]]:
    """Each row with its place, like "Line 3 of a.csv". A blank row is None."""
    csv.field_size_limit(2**31 - 1)
    first_lines = list(islice(file, _LINES_SEARCHED_FOR_HEADER))
    if not any(line.strip() for line in first_lines):
        return
    header = _find_header(first_lines, name, check_header)

    lines = chain(first_lines[header.line_number :], file)
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    place = f"Line {header.line_number + 1} of {name}"
    try:
        for cells in reader:
            yield place, _by_column(cells, header, place)
            # Counted by the reader, since a quoted cell may span several lines.
            place = f"Line {header.line_number + reader.line_num + 1} of {name}"
    except csv.Error as error:
        raise JaxModelsError(f"{place} has a stray or unclosed quote ({error}).") from None


def _by_column(cells: list[str], header: _Header, place: str) -> dict[str, str] | None:
    cells = [cell.strip() for cell in cells]
    if not any(cells):
        return None
    width = len(header.columns)
    if cells == ["```"] and width > 1:  # the end of a table that was copied from a chat
        return None
    if any(cells[width:]):
        raise JaxModelsError(
            f"{place} has more cells than the header. Quote texts that hold a {header.delimiter!r}."
        )
    missing_cells = [""] * (width - len(cells))
    return dict(zip(header.columns, cells + missing_cells, strict=False))


def _find_header(lines: list[str], name: str, check_header: HeaderCheck) -> _Header:
    """The first line that names the columns. Spreadsheets often put a title above it."""
    refusals: list[tuple[_Header, JaxModelsError]] = []
    for header in _possible_headers(lines, name):
        try:
            check_header(header.columns)
        except JaxModelsError as error:
            refusals.append((header, error))
        else:
            return header
    if not refusals:
        raise JaxModelsError(f"{name} has no header.")
    # The widest line is the likeliest to have been meant as the header.
    header, reason = max(refusals, key=lambda refusal: len(refusal[0].columns))
    raise JaxModelsError(f"Line {header.line_number} of {name} {reason}.")


def _possible_headers(lines: list[str], name: str) -> Iterator[_Header]:
    delimiters = "\t,;|" if name.lower().endswith(".tsv") else ",;\t|"
    if stated := re.fullmatch(r"sep=(.)\s*", lines[0]):  # Excel's way to name the delimiter
        delimiters = stated[1]
        lines = ["", *lines[1:]]
    tables = {delimiter: [_cells(line, delimiter) for line in lines] for delimiter in delimiters}
    for index in range(len(lines)):
        for delimiter, table in tables.items():
            if any(table[index]) and _is_title(table[:index], table[index]):
                yield _Header(index + 1, delimiter, table[index])


def _cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _is_title(lines_above: list[list[str]], header: list[str]) -> bool:
    """Whether `lines_above` are only a title.

    If they are as full as `header`, then that is a row of data which happens to say "text".
    """
    if len(header) == 1:  # all lines look alike, so only a gap sets a title apart
        return not lines_above or not any(lines_above[-1])
    # A header may leave one cell empty, as pandas does over its index.
    full = max(2, _count_filled(header) - 1)
    return all(len(cells) < len(header) or _count_filled(cells) < full for cells in lines_above)


def _count_filled(cells: list[str]) -> int:
    return sum(bool(cell) for cell in cells)
