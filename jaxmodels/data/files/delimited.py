"""Rows from CSV, in the dialects that spreadsheets write."""

import csv
import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import IO, Any

from jaxmodels.errors import JaxModelsError


def csv_rows(
    file: IO[str], name: str, check_header: Callable[[list[str]], object]
) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(2**31 - 1)
    if not any(line.strip() for line in islice(file, 20)):
        return
    skipped, delimiter, header = _find_header(file, name, check_header)
    file.seek(0)
    lines = islice(file, skipped, None)
    reader, done = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True), 0
    try:
        for row in reader:
            place, done = f"Line {skipped + done + 1} of {name}", reader.line_num
            cells = [cell.strip() for cell in row] + [""] * (len(header) - len(row))
            if any(cells[len(header) :]):
                raise JaxModelsError(
                    f"{place} has more cells than the header. "
                    f"Quote texts that hold a {delimiter!r}."
                )
            yield place, dict(zip(header, cells, strict=False)) if any(cells) else None
    except csv.Error as error:
        raise JaxModelsError(
            f"Line {skipped + done + 1} of {name} has a stray or unclosed quote ({error})."
        ) from None


def _find_header(
    file: IO[str], name: str, check: Callable[[list[str]], object]
) -> tuple[int, str, list[str]]:
    """The first line that names the columns. Spreadsheets often put a title above it."""
    file.seek(0)
    lines, refusals = list(islice(file, 20)), []
    delimiters = "\t,;|" if name.lower().endswith(".tsv") else ",;\t|"
    if stated := re.fullmatch(r"sep=(.)\s*", lines[0]):
        delimiters, lines[0] = stated[1], ""
    tables = {delimiter: [_cells(line, delimiter) for line in lines] for delimiter in delimiters}
    for index in range(len(lines)):
        for delimiter, table in tables.items():
            if not any(header := table[index]) or not _is_title(table[:index], header):
                continue
            try:
                check(header)
                return index + 1, delimiter, header
            except JaxModelsError as error:
                refusals.append((len(header), f"Line {index + 1} of {name} {error}."))
    # The widest of them is the likeliest to have been meant as the header.
    _, refusal = max(refusals, key=lambda each: each[0], default=(0, f"{name} has no header."))
    raise JaxModelsError(refusal)


def _cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _is_title(above: list[list[str]], header: list[str]) -> bool:
    """If the lines above are as full as this one, then it is a row that happens to say "text"."""
    if len(header) == 1:  # all lines look alike, so only a gap sets a title apart
        return not above or not any(above[-1])
    # A header may leave one cell empty, as pandas does over its index.
    full = max(2, sum(map(bool, header)) - 1)
    return all(len(cells) < len(header) or sum(map(bool, cells)) < full for cells in above)
