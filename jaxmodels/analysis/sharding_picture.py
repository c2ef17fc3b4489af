"""A picture of how a model's weights lie over the devices."""

import math
from typing import TYPE_CHECKING, NamedTuple

from flax import nnx

from jaxmodels.display import any_layer, byte_size
from jaxmodels.errors import JaxModelsError
from jaxmodels.figures import COLOURS, literal, new_figure
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.summary import mesh_label
from jaxmodels.sharding.layout import Layout
from jaxmodels.sharding.memory import device_bytes
from jaxmodels.sharding.parameters import Region, Role, named_params
from jaxmodels.sharding.tensors import holders

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class Shard(NamedTuple):
    """One distinct slice of a weight."""

    devices: list[int]
    real: float  # the fraction that isn't padding


def shards_of(param: nnx.Param, layout: Layout) -> list[Shard]:
    """In order, from the sharding that its array really has."""
    axes = param.declaration.axes
    # Quantized codes are cut like the weight that they stand for.
    sharding = getattr(param.get_value(), "sharding", layout.storage(axes))
    if sharding is None:
        return [Shard([0], 1.0)]
    shards = []
    for bounds, devices in sorted(holders(sharding, tuple(map(layout.padded, axes))).items()):
        region = tuple(slice(*span) for span in bounds)
        real = sum(_overlap_size(region, part.region) for part in param.declaration.parts)
        size = math.prod(stop - start for start, stop in bounds)
        shards.append(Shard(sorted(device.id for device in devices), real / size))
    return shards


def _overlap_size(first: Region, second: Region) -> int:
    spans = zip(first, second, strict=True)
    return math.prod(max(0, min(a.stop, b.stop) - max(a.start, b.start)) for a, b in spans)


def plot_sharding(model: Model) -> "Figure":
    """Draw a bar for each kind of weight, cut as it is over the devices. Padding is hatched.

    Layers are alike, so one stands for all. An image encoder, which is whole on every device, is
    left out. Returns a matplotlib figure.
    """
    if not isinstance(model, Model):
        raise JaxModelsError(f"Expected a whole model, not a {type(model).__name__}.")
    params = {
        any_layer(path): param
        for path, param in named_params(model).items()
        if param.declaration.role is not Role.IMAGE_ENCODER
    }
    figure, axes = new_figure(10, 0.55 * len(params) + 0.9)
    for row, param in enumerate(params.values()):
        _draw_bar(axes, row, shards_of(param, model.layout))
    _label_rows(axes, params)
    title = f"{type(model).__name__} on {literal(mesh_label(model.mesh))} (hatched: padding)"
    axes.set_title(title, loc="left", size=11)
    axes.set_title("on each device", loc="right", x=1.1, size=9)
    return figure


def _draw_bar(axes: "Axes", row: int, shards: list[Shard]) -> None:
    width = 1 / len(shards)
    for index, (devices, real) in enumerate(shards):
        left = index * width
        colour = COLOURS[devices[0] % len(COLOURS)] if len(shards) > 1 else "0.93"
        axes.barh(row, width, 0.75, left, color=colour, edgecolor="0.3")
        if real < 1:
            padding = width * (1 - real), 0.75, left + real * width
            axes.barh(row, *padding, fill=False, hatch="///", edgecolor="0.5", linewidth=0)
        box = {"facecolor": colour, "linewidth": 0, "pad": 1}
        label = _device_label(devices, roomy=len(shards) <= 4)
        axes.text(left + width / 2, row, label, ha="center", va="center", size=9, bbox=box)


def _label_rows(axes: "Axes", params: dict[str, nnx.Param]) -> None:
    """With each weight's name and axes on the left, and its size on the right."""
    rows = range(len(params))
    labels = [f"{name}\n{_shape_label(param)}" for name, param in params.items()]
    axes.set_yticks(rows, labels, size=8)
    axes.set(xlim=(-0.003, 1.003), ylim=(len(params) - 0.5, -0.5), xticks=[], frame_on=False)
    axes.tick_params(length=0)
    right = axes.secondary_yaxis("right")
    right.set_ticks(rows, [byte_size(device_bytes(param)) for param in params.values()], size=9)
    right.tick_params(length=0)
    right.spines[:].set_visible(False)


def _device_label(devices: list[int], *, roomy: bool) -> str:
    is_a_range = len(devices) > 2 and devices[-1] - devices[0] == len(devices) - 1
    numbers = f"{devices[0]} to {devices[-1]}" if is_a_range else ", ".join(map(str, devices))
    if not roomy:
        return numbers
    return f"devices {numbers}" if len(devices) > 1 else f"device {numbers}"


def _shape_label(param: nnx.Param) -> str:
    return ", ".join(f"{axis.name} {axis.size}" for axis in param.declaration.axes)
