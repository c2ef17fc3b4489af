"""A picture of how a model's weights lie over the devices."""

import math
from typing import Any, NamedTuple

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


class Share(NamedTuple):
    """One distinct slice of a weight."""

    devices: list[int]
    real: float  # the fraction that isn't padding


def shares(param: nnx.Param, layout: Layout) -> list[Share]:
    """The slices of a parameter in order, from the sharding that its array really has."""
    value, axes = param.get_value(), param.declaration.axes
    # Quantized codes are cut like the weight that they stand for.
    sharding = getattr(value, "sharding", layout.storage(axes))
    if sharding is None:
        return [Share([0], 1.0)]
    found = []
    for bounds, devices in sorted(holders(sharding, tuple(map(layout.padded, axes))).items()):
        region = tuple(slice(*span) for span in bounds)
        real = sum(_overlap_size(region, part.region) for part in param.declaration.parts)
        found.append(
            Share(sorted(each.id for each in devices), real / _overlap_size(region, region))
        )
    return found


def _overlap_size(first: Region, second: Region) -> int:
    spans = zip(first, second, strict=True)
    return math.prod(max(0, min(a.stop, b.stop) - max(a.start, b.start)) for a, b in spans)


def plot_sharding(model: Model) -> Any:
    """Draw a bar for each kind of weight, cut as it is over the devices. Padding is hatched.

    Layers are alike, so one stands for all. An image encoder, which is whole on every device, is
    left out. Returns a matplotlib figure.
    """
    if not isinstance(model, Model):
        raise JaxModelsError(f"Expected a whole model, not a {type(model).__name__}.")
    params = named_params(model)
    kinds = {
        any_layer(path): p
        for path, p in params.items()
        if p.declaration.role is not Role.IMAGE_ENCODER
    }
    figure, axes = new_figure(10, 0.55 * len(kinds) + 0.9)
    sizes = []
    for row, param in enumerate(kinds.values()):
        pieces = shares(param, model.layout)
        width = 1 / len(pieces)
        for i, (devices, real) in enumerate(pieces):
            colour = COLOURS[devices[0] % len(COLOURS)] if len(pieces) > 1 else "0.93"
            axes.barh(row, width, 0.75, i * width, color=colour, edgecolor="0.3")
            if real < 1:
                span = (width * (1 - real), 0.75, (i + real) * width)
                axes.barh(row, *span, fill=False, hatch="///", edgecolor="0.5", linewidth=0)
            box = {"facecolor": colour, "linewidth": 0, "pad": 1}
            label = _device_label(devices, roomy=len(pieces) <= 4)
            axes.text((i + 0.5) * width, row, label, ha="center", va="center", size=9, bbox=box)
        sizes.append(byte_size(device_bytes(param)))
    axes.set_yticks(
        range(len(kinds)), [f"{n}\n{_shape_label(p)}" for n, p in kinds.items()], size=8
    )
    axes.set(xlim=(-0.003, 1.003), ylim=(len(kinds) - 0.5, -0.5), xticks=[], frame_on=False)
    axes.tick_params(length=0)
    right = axes.secondary_yaxis("right")
    right.set_ticks(range(len(kinds)), sizes, size=9)
    right.tick_params(length=0)
    right.spines[:].set_visible(False)
    where = mesh_label(model.mesh)
    axes.set_title(
        f"{type(model).__name__} on {literal(where)} (hatched: padding)", loc="left", size=11
    )
    axes.set_title("on each device", loc="right", x=1.1, size=9)
    return figure


def _device_label(devices: list[int], *, roomy: bool) -> str:
    run = len(devices) > 2 and devices[-1] - devices[0] == len(devices) - 1
    numbers = f"{devices[0]} to {devices[-1]}" if run else ", ".join(map(str, devices))
    return f"device{'s' if len(devices) > 1 else ''} {numbers}" if roomy else numbers


def _shape_label(param: nnx.Param) -> str:
    return ", ".join(f"{axis.name} {axis.size}" for axis in param.declaration.axes)
