"""Layers for images, which are (batch, height, width, channels), and for sounds, which have time
in place of height and width. Every device holds them whole.
"""

from dataclasses import replace
from typing import Literal

import jax
from flax import nnx
from jaxtyping import Array, Float

from jaxmodels.kernels.dispatch import platform_of
from jaxmodels.kernels.dot import precision_for
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import Builder

FeatureMap = Float[Array, "batch height width channels"]


class Convolution(nnx.Module):
    """A convolution with a square kernel. It pads each side by `margin`, by default half its size.

    "SAME" would pad the two sides differently at a stride of 2.
    """

    def __init__(
        self,
        make: Builder,
        inputs: int,
        outputs: int,
        size: int,
        stride: int = 1,
        *,
        margin: int | None = None,
        bias: bool = False,
        dimensions: Literal[1, 2] = 2,
    ) -> None:
        kernel = [[Axis("kernel", size)]] * dimensions
        make = replace(make, stddev=(2 / (inputs * size**dimensions)) ** 0.5)  # He et al., 2015
        self.weight = make.normal([Axis("channel", outputs)], [Axis("channel", inputs)], *kernel)
        self.bias = make.constant(0, [Axis("channel", outputs)]) if bias else None
        self.stride = stride
        self.margin = size // 2 if margin is None else margin
        self.layout = make.layout

    def __call__(self, x: FeatureMap) -> FeatureMap:
        dtype = platform_of(self.layout).convolution_dtype(x.dtype)
        # An image stays whole. If a split of its tokens reached back to its height or width, XLA's
        # partitioner would count the kernel's gradient once for each device that has a replica.
        space = "HW"[: x.ndim - 2]
        y = jax.lax.conv_general_dilated(
            self.layout.constrain(x, "batch").astype(dtype),
            self.weight[...].astype(x.dtype).astype(dtype),
            (self.stride,) * len(space),
            [(self.margin, self.margin)] * len(space),
            dimension_numbers=(f"N{space}C", f"OI{space}", f"N{space}C"),
            precision=precision_for(x.dtype),
        )
        y = self.layout.constrain(y, "batch").astype(x.dtype)
        return y if self.bias is None else y + self.bias[...].astype(y.dtype)


def average_pool(x: FeatureMap, size: int) -> FeatureMap:
    """The mean of each square of `size` by `size` pixels. `size` must divide both sides."""
    batch, height, width, channels = x.shape
    return x.reshape(batch, height // size, size, width // size, size, channels).mean(axis=(2, 4))
