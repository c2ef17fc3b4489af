"""A report as tables. Rows that differ only by layer are joined."""

from pathlib import PurePath
from typing import TYPE_CHECKING

from jaxmodels.analysis.collectives import Collective
from jaxmodels.analysis.saved import SavedTensor
from jaxmodels.display import Table, any_layer, byte_size, counted

if TYPE_CHECKING:
    from jaxmodels.analysis.report import Report, Variable

_OPERATIONS_IN_A_ROW = 4


def of_report(report: "Report") -> list[Table]:
    tables = [_of_arrays("Variables", report.variables)]
    if report.inputs:
        tables.append(_of_arrays("Inputs", report.inputs))
    tables += [of_operations(report), of_collectives(report)]
    if report.saved is not None:
        tables.append(of_saved(report.saved))
    tables.append(of_cost(report))
    return tables + [Table(f"Note: {note}") for note in report.notes]


def _of_arrays(title: str, arrays: list["Variable"]) -> Table:
    def row(array: "Variable") -> tuple[str, ...]:
        names = array.axes or [""] * len(array.shape)
        dims = [
            f"{name} {size}/{'+'.join(mesh_axes)}".strip(" /")
            for name, size, mesh_axes in zip(names, array.shape, array.mesh_axes, strict=True)
        ]
        return any_layer(array.name), f"{array.dtype}[{', '.join(dims)}]", byte_size(array.bytes)

    total = byte_size(sum(array.bytes for array in arrays))
    header = ("count", "name", "shape (size/mesh axis)", "on each device")
    rows = counted((row(array), 1) for array in arrays)
    return Table(f"{title}: {len(arrays)}, {total} on each device", header, rows)


def of_operations(report: "Report") -> Table:
    """Counts and names, down one column and then the next."""
    pairs = [(str(count), name) for name, count in report.operations.items()]
    height = -(-len(pairs) // _OPERATIONS_IN_A_ROW)
    pairs += [("", "")] * (height * _OPERATIONS_IN_A_ROW - len(pairs))
    rows = [tuple(cell for pair in pairs[row::height] for cell in pair) for row in range(height)]
    return Table("Operations", (), rows)


def of_collectives(report: "Report") -> Table:
    rows, executions, total = [], 0, 0
    for collective in report.collectives:
        count = 1 if collective.count is None else collective.count
        rows.append((_collective_row(collective), count))
        executions += count
        total += count * collective.bytes
    summary = f"{executions}, {byte_size(total)} on each device" if rows else "none"
    header = ("count", "kind", "axes", "size", "module", "source", "")
    return Table(f"Collectives: {summary}", header, counted(rows))


def _collective_row(collective: Collective) -> tuple[str, ...]:
    remarks = []
    if collective.gathered_weights:
        weights = dict.fromkeys(map(any_layer, collective.gathered_weights))
        remarks.append(f"GATHERS {', '.join(weights)}")
    if collective.count is None:
        remarks.append("per loop step")
    return (
        collective.kind,
        ", ".join(collective.axes),
        byte_size(collective.bytes),
        any_layer(collective.module),
        _file_name(collective.source),
        "; ".join(remarks),
    )


def of_saved(saved: list[SavedTensor]) -> Table:
    def row(tensor: SavedTensor) -> tuple[str, ...]:
        shape = f"{tensor.dtype}[{', '.join(map(str, tensor.shape))}]"
        source = "an argument" if tensor.is_argument else _file_name(tensor.source)
        return shape, byte_size(tensor.bytes), any_layer(tensor.origin), source

    total = byte_size(sum(tensor.bytes for tensor in saved if not tensor.is_argument))
    title = f"Saved for the backward pass: {len(saved)} tensors, {total} beside arguments"
    header = ("count", "shape", "size", "from", "source")
    return Table(title, header, counted((row(tensor), 1) for tensor in saved))


def of_cost(report: "Report") -> Table:
    cells = {} if report.flops is None else {"FLOPs": f"{report.flops:.4g}"}
    if report.memory is not None:
        cells |= {name: byte_size(count) for name, count in vars(report.memory).items()}
    return Table("On each device, by XLA's figures", tuple(cells), [tuple(cells.values())])


def _file_name(source: str | None) -> str:
    return PurePath(source or "").name
