"""A picture of plans: a bar for each, against the memory that a device has."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from jaxmodels.display import byte_size
from jaxmodels.errors import JaxModelsError
from jaxmodels.figures import COLOURS, literal, new_figure
from jaxmodels.planning.hardware import GIB
from jaxmodels.planning.result import MESHES_SHOWN, PARTS, Plan, describe

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def plot_plan(plans: Plan | Mapping[str, Plan]) -> "Figure":
    """Draw a plan and its best alternatives, or several plans under their labels.

    Returns a matplotlib figure.
    """
    title = ""
    if isinstance(plans, Plan):
        title = describe(plans)
        plans = {plan.label: plan for plan in (plans, *plans.alternatives)[:MESHES_SHOWN]}
    if not (isinstance(plans, Mapping) and {type(plan) for plan in plans.values()} == {Plan}):
        raise JaxModelsError("Expected what jm.plan returns, or a dict of such plans by label.")

    figure, axes = new_figure(9, 0.42 * len(plans) + 1.5)
    _draw_bars(axes, plans)
    for memory in {plan.memory for plan in plans.values() if plan.memory}:
        axes.axvline(memory / GIB, color="0.2", linestyle="--", label=byte_size(memory))
    axes.set(xlabel="GiB on each device", xlim=(0, 1.1 * axes.get_xlim()[1]))
    axes.set_title(literal(title), loc="left", size=11)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=6, frameon=False)
    return figure


def _bytes_at_the_peak(plan: Plan, part: str) -> int:
    """With rollouts, the cache adds only what it needs beyond the update's memory."""
    if part == "cache":
        return plan.total - sum(getattr(plan, other) for other in PARTS if other != part)
    return getattr(plan, part)


def _draw_bars(axes: "Axes", plans: Mapping[str, Plan]) -> None:
    """Each plan's parts end to end, and then its total in figures."""
    labels = [literal(str(label)) for label in plans]
    ends = [0.0] * len(plans)
    for part, colour in zip(PARTS, COLOURS, strict=False):
        sizes = [_bytes_at_the_peak(plan, part) / GIB for plan in plans.values()]
        if not any(sizes):
            continue
        name = part.replace("_", " ")
        bars = axes.barh(labels, sizes, 0.7, ends, color=colour, edgecolor="0.3", label=name)
        ends = [end + size for end, size in zip(ends, sizes, strict=True)]
    axes.bar_label(bars, [byte_size(plan.total) for plan in plans.values()], padding=4, size=9)
