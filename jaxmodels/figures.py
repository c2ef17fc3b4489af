"""The one place that imports matplotlib, which is optional."""

from typing import TYPE_CHECKING

from jaxmodels.errors import JaxModelsError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

COLOURS = ("#8dd3c7", "#ffffb3", "#bebada", "#fb8072", "#80b1d3", "#fdb462", "#b3de69", "#fccde5")


def new_figure(width: float, height: float) -> tuple["Figure", "Axes"]:
    """A figure of that size in inches, with one set of axes."""
    try:
        import matplotlib.pyplot as plt
    except ImportError:
        raise JaxModelsError("Pictures need matplotlib: pip install matplotlib") from None
    figure, axes = plt.subplots(figsize=(width, height), layout="constrained")
    plt.close(figure)  # or a notebook shows it twice: as pyplot's, and as the returned value
    return figure, axes


def literal(text: str) -> str:
    """Escape a label. matplotlib would read what is between dollar signs as a formula."""
    return text.replace("$", r"\$")
