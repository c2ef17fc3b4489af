"""A picture of a function's operations and the data that flows between them."""

from typing import TYPE_CHECKING

from jaxmodels.analysis.operations import Node
from jaxmodels.analysis.report import Report
from jaxmodels.errors import JaxModelsError
from jaxmodels.figures import literal, new_figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.text import Text

_MOST_OPERATIONS = 80
_ORANGE, _GREEN = "#fdb462", "#8dd3c7"
_Side = tuple[float, float]  # of a box, as fractions of its width and height
_LEFT, _RIGHT, _TOP, _BOTTOM = (0, 0.5), (1, 0.5), (0.5, 1), (0.5, 0)


def plot_graph(report: Report) -> "Figure":
    """Draw the operations of a `jm.analyze` report from top to bottom, with their arguments.

    Operations that only reshape, convert or broadcast are left out, and a function with its own
    derivative rule, such as `softmax()`, is one box. Returns a matplotlib figure.
    """
    nodes, weights = report.graph, {variable.name for variable in report.variables}
    operations = [place for place, node in enumerate(nodes) if not node.is_argument]
    if not 0 < len(operations) <= _MOST_OPERATIONS:
        raise JaxModelsError(
            f"This function has {len(operations)} operations, and a picture can show 1 to "
            f"{_MOST_OPERATIONS}. Analyze one layer."
        )
    figure, axes = new_figure(9, 0.5 * len(operations) + 0.6)
    boxes: dict[int, Text] = {}
    for row, place in enumerate(operations):
        node = nodes[place]
        colour = _ORANGE if node.name == "dot_general" else "0.95"
        boxes[place] = _box(axes, node, (0.68, row), colour, "center")
        arguments = [nodes[source] for source in node.inputs if nodes[source].is_argument]
        for index, argument in enumerate(arguments):
            y = row + 0.56 * (index - (len(arguments) - 1) / 2)
            colour = _GREEN if argument.name in weights else "white"
            argument_box = _box(axes, argument, (0.42, y), colour, "right")
            _arrow(axes, argument_box, _RIGHT, boxes[place], _LEFT)
        for source in node.inputs:
            if nodes[source].is_argument:
                continue
            if source == operations[row - 1]:
                _arrow(axes, boxes[source], _BOTTOM, boxes[place], _TOP)
            else:  # round the boxes between them
                _arrow(axes, boxes[source], _RIGHT, boxes[place], _RIGHT, bend=-0.5)
    axes.set(xlim=(0, 1), ylim=(len(operations) - 0.3, -0.7))
    axes.set_axis_off()
    axes.set_title(f"{literal(report.name)} (green: variables, orange: matmuls)", size=11)
    return figure


def _box(axes: "Axes", node: Node, at: tuple[float, float], colour: str, align: str) -> "Text":
    label = literal(f"{node.name}  {list(node.shape)}")
    frame = {"boxstyle": "round,pad=0.35", "facecolor": colour, "edgecolor": "0.4"}
    return axes.text(*at, label, ha=align, va="center", size=9, bbox=frame)


def _arrow(
    axes: "Axes", source: "Text", start: _Side, target: "Text", end: _Side, bend: float = 0
) -> None:
    style = {
        "arrowstyle": "->",
        "color": "0.3",
        "connectionstyle": f"arc3,rad={bend}",
        "patchA": source.get_bbox_patch(),
        "patchB": target.get_bbox_patch(),
    }
    axes.annotate("", end, start, xycoords=target, textcoords=source, arrowprops=style)
