"""A report as tables, for a terminal or a notebook. Rows that differ only by layer are joined."""

import re
from collections import Counter
from collections.abc import Iterable
from html import escape
from pathlib import PurePath
from typing import Any, NamedTuple


class Table(NamedTuple):
    title: str
    header: tuple[str, ...]
    rows: list[tuple[str, ...]]


def of_report(report: Any) -> list[Table]:
    tables = [
        _of_arrays("Variables", report.variables),
        *([_of_arrays("Inputs", report.inputs)] if report.inputs else []),
        of_operations(report),
        of_collectives(report),
        *([] if report.saved is None else [of_saved(report)]),
        of_cost(report),
    ]
    return tables + [Table(f"Note: {note}", (), []) for note in report.notes]


def _of_arrays(title: str, arrays: list[Any]) -> Table:
    def shape(array: Any) -> str:
        names = array.axes or [""] * len(array.shape)
        dims = zip(names, array.shape, array.mesh_axes, strict=True)
        parts = [f"{n} {size}{'/' * bool(on)}{'+'.join(on)}".strip() for n, size, on in dims]
        return f"{array.dtype}[{', '.join(parts)}]"

    total = byte_size(sum(array.bytes for array in arrays))
    rows = _counted(((any_layer(a.name), shape(a), byte_size(a.bytes)), 1) for a in arrays)
    header = ("count", "name", "shape (size/mesh axis)", "on each device")
    return Table(f"{title}: {len(arrays)}, {total} on each device", header, rows)


def of_operations(report: Any) -> Table:
    cells = [(str(count), name) for name, count in report.operations.items()]
    height = -(-len(cells) // 4)
    rows = [sum(cells[row::height], ()) for row in range(height)]
    return Table("Operations", (), [row + ("",) * (8 - len(row)) for row in rows])


def of_collectives(report: Any) -> Table:
    def row(each: Any) -> tuple[str, ...]:
        weights = ", ".join(dict.fromkeys(map(any_layer, each.gathered_weights)))
        remarks = [f"GATHERS {weights}"] * bool(weights) + ["per loop step"] * (each.count is None)
        where = any_layer(each.module), _file_name(each.source)
        return each.kind, ", ".join(each.axes), byte_size(each.bytes), *where, "; ".join(remarks)

    counts = [1 if each.count is None else each.count for each in report.collectives]
    total = sum(count * each.bytes for count, each in zip(counts, report.collectives, strict=True))
    title = (
        f"Collectives: {sum(counts)}, {byte_size(total)} on each device"
        if counts
        else "Collectives: none"
    )
    rows = _counted(zip(map(row, report.collectives), counts, strict=True))
    return Table(title, ("count", "kind", "axes", "size", "module", "source", ""), rows)


def of_saved(report: Any) -> Table:
    def row(each: Any) -> tuple[str, ...]:
        shape = f"{each.dtype}[{', '.join(map(str, each.shape))}]"
        source = "an argument" if each.is_argument else _file_name(each.source)
        return shape, byte_size(each.bytes), any_layer(each.origin), source

    total = byte_size(sum(each.bytes for each in report.saved if not each.is_argument))
    title = f"Saved for the backward pass: {len(report.saved)} tensors, {total} beside arguments"
    return Table(
        title,
        ("count", "shape", "size", "from", "source"),
        _counted((row(s), 1) for s in report.saved),
    )


def of_cost(report: Any) -> Table:
    cells = {} if report.flops is None else {"FLOPs": f"{report.flops:.4g}"}
    if report.memory is not None:
        cells |= {name: byte_size(count) for name, count in vars(report.memory).items()}
    return Table("On each device, by XLA's figures", tuple(cells), [tuple(cells.values())])


def as_text(tables: list[Table]) -> str:
    blocks = []
    for title, header, rows in tables:
        lines = [header, *rows] if header and rows else rows
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        body = ("  " + "  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
        blocks.append("\n".join([title, *body]))
    return "\n\n".join(blocks)


def as_html(tables: list[Table]) -> str:
    def line(tag: str, cells: tuple[str, ...]) -> str:
        inner = "".join(f'<{tag} style="text-align:left">{escape(c)}</{tag}>' for c in cells)
        return f"<tr>{inner}</tr>"

    html = ""
    for title, header, rows in tables:
        html += f"<p><b>{escape(title)}</b></p>"
        if rows:
            html += f"<table>{line('th', header)}{''.join(line('td', r) for r in rows)}</table>"
    return html


def byte_size(count: int) -> str:
    power = min(4, (max(count, 1).bit_length() - 1) // 10)
    return f"{count / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def any_layer(name: str) -> str:
    return re.sub(r"(?<=layers[.\[])\d+|(?<=layer\d[.\[])\d+", "*", name)


def _file_name(source: str | None) -> str:
    return PurePath(source or "").name


def _counted(rows: Iterable[tuple[tuple[str, ...], int]]) -> list[tuple[str, ...]]:
    counts: Counter[tuple[str, ...]] = Counter()
    for row, count in rows:
        counts[row] += count
    return [(str(count), *row) for row, count in counts.items()]
