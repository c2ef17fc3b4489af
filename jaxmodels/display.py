"""Tables and sizes, as people read them in a terminal or a notebook.

A report subclasses `Displayed` and lists its `Table`s. It then prints as text, and renders as HTML.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any, NamedTuple

from jaxmodels.errors import JaxModelsError, is_number

Row = tuple[str, ...]

_BINARY_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")
_SIZE = re.compile(r"(?P<number>\d+\.?\d*) *(?P<prefix>[KMGT])(?P<binary>I?)B")


class Table(NamedTuple):
    title: str
    header: Row = ()
    rows: Sequence[Row] = ()


class Displayed:
    """Prints as its `_tables`, and renders as them in a notebook."""

    def _tables(self) -> list[Table]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return as_text(self._tables())

    def __str__(self) -> str:
        return repr(self)

    def _repr_html_(self) -> str:
        return as_html(self._tables())


def as_text(tables: list[Table]) -> str:
    return "\n\n".join(_text_table(table) for table in tables)


def _text_table(table: Table) -> str:
    rows = list(table.rows)
    if rows and table.header:
        rows.insert(0, table.header)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [table.title]
    for row in rows:
        cells = (cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        lines.append("  " + "  ".join(cells).rstrip())
    return "\n".join(lines)


def as_html(tables: list[Table]) -> str:
    html = ""
    for table in tables:
        html += f"<p><b>{escape(table.title)}</b></p>"
        if table.rows:
            body = "".join(_html_row("td", row) for row in table.rows)
            html += f"<table>{_html_row('th', table.header)}{body}</table>"
    return html


def _html_row(tag: str, row: Row) -> str:
    cells = "".join(f'<{tag} style="text-align:left">{escape(cell)}</{tag}>' for cell in row)
    return f"<tr>{cells}</tr>"


def byte_size(count: int) -> str:
    """As in "1.5 GiB"."""
    power = (max(count, 1).bit_length() - 1) // 10
    power = min(power, len(_BINARY_UNITS) - 1)
    return f"{count / 1024**power:.4g} {_BINARY_UNITS[power]}"


def parse_size(name: str, size: object) -> int:
    """Bytes, from a number of them or from a text such as "16GiB" or "500 MB"."""
    count: Any = size  # until it is checked below
    if isinstance(size, str) and size.isdecimal():
        count = int(size)
    elif match := _SIZE.fullmatch(str(size).strip().upper()):
        base = 1024 if match["binary"] else 1000
        power = "KMGT".index(match["prefix"]) + 1
        count = float(match["number"]) * base**power
    if not is_number(count, 1):
        raise JaxModelsError(f'{name} must be bytes or a size like "16GiB", not {size!r}.')
    return int(count)


def any_layer(name: str) -> str:
    """A module's path with a star for its layer's number, so that layers share a row of a table."""
    name = re.sub(r"(?<=layers\.each)_\d+", "", name)  # a pipeline numbers its stacks
    return re.sub(r"(?<=layers[.\[])\d+|(?<=layer\d[.\[])\d+", "*", name)


def counted(rows: Iterable[tuple[Row, int]]) -> list[Row]:
    """Merge equal rows, and put the sum of their counts in a first column."""
    counts: Counter[Row] = Counter()
    for row, count in rows:
        counts[row] += count
    return [(str(count), *row) for row, count in counts.items()]
