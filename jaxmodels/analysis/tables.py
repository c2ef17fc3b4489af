"""A report as tables. Rows that differ only by layer are joined."""

from pathlib import PurePath
from typing import Any

from jaxmodels.display import Table, any_layer, byte_size, counted


def of_report(report: Any) -> list[Table]:
    tables = [
        _of_arrays("Variables", report.variables),
        *([_of_arrays("Inputs", report.inputs)] if report.inputs else []),
        of_operations(report),
        of_collectives(report),
        *([] if report.saved is None else [of_saved(report)]),
        of_cost(report),
    ]
    return tables + [Table(f"Note: {note}") for note in report.notes]


def _of_arrays(title: str, arrays: list[Any]) -> Table:
    def shape(array: Any) -> str:
        names = array.axes or [""] * len(array.shape)
        dims = zip(names, array.shape, array.mesh_axes, strict=True)
        parts = [f"{n} {size}/{'+'.join(on)}".strip(" /") for n, size, on in dims]
        return f"{array.dtype}[{', '.join(parts)}]"

    total = byte_size(sum(array.bytes for array in arrays))
    rows = counted(((any_layer(a.name), shape(a), byte_size(a.bytes)), 1) for a in arrays)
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
        remarks = [f"GATHERS {weights}"] if weights else []
        if each.count is None:
            remarks.append("per loop step")
        where = any_layer(each.module), _file_name(each.source)
        return each.kind, ", ".join(each.axes), byte_size(each.bytes), *where, "; ".join(remarks)

    counts = [1 if each.count is None else each.count for each in report.collectives]
    total = sum(count * each.bytes for count, each in zip(counts, report.collectives, strict=True))
    title = (
        f"Collectives: {sum(counts)}, {byte_size(total)} on each device"
        if counts
        else "Collectives: none"
    )
    rows = counted(zip(map(row, report.collectives), counts, strict=True))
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
        counted((row(s), 1) for s in report.saved),
    )


def of_cost(report: Any) -> Table:
    cells = {} if report.flops is None else {"FLOPs": f"{report.flops:.4g}"}
    if report.memory is not None:
        cells |= {name: byte_size(count) for name, count in vars(report.memory).items()}
    return Table("On each device, by XLA's figures", tuple(cells), [tuple(cells.values())])


def _file_name(source: str | None) -> str:
    return PurePath(source or "").name
