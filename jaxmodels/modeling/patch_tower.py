"""What towers for images of any size are built from: a patch's projection, and its rotation."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxmodels.errors import Json, is_number, unknown
from jaxmodels.kernels.dot import precision_for
from jaxmodels.layers.feed_forward import Hidden
from jaxmodels.layers.rotary import Rotation
from jaxmodels.modeling.image_config import TowerConfig
from jaxmodels.modeling.rope_formats import RopeFormat
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import Builder

_ROPE_TYPES = ("axial", "default")  # two names for one thing


@dataclass(frozen=True, kw_only=True)
class RotaryTowerConfig(TowerConfig):
    """A tower that turns half of each head by a patch's row, and half by its column."""

    rope_format: ClassVar[RopeFormat] = RopeFormat()

    @property
    def frequencies(self) -> Float[np.ndarray, " pairs"]:
        """Radians per patch for all of a head's pairs, of which a family gives each axis half."""
        exponents = np.arange(0, self.head_dim, 2, dtype=np.float32) / self.head_dim
        return 1 / self._rope["rope_theta"] ** exponents

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.head_dim % 4:
            yield f"a head's channels must be a multiple of 4, not {self.head_dim}"
        rope = self._rope
        if not (isinstance(rope, Mapping) and is_number(rope["rope_theta"], 1e-30)):
            yield f"rope_parameters must have a rope_theta above 0, not {rope!r}"
        elif rope["rope_type"] not in _ROPE_TYPES:
            yield unknown("rope_type", rope["rope_type"], _ROPE_TYPES)

    @property
    def _rope(self) -> Json:
        """Its keys stay in `extra`, so that they are saved as they came."""
        rope = self.rope_format.pop(dict(self.extra))
        return self.rope_format.complete(rope) if isinstance(rope, Mapping) else rope


def axial_rotation(
    coordinates: Int[Array, "batch patches 2"],
    row_frequencies: np.ndarray,
    column_frequencies: np.ndarray,
) -> Rotation:
    """The first pairs of a head turn by the patch's row, and the others by its column."""
    row, column = jnp.split(coordinates.astype(jnp.float32), 2, axis=-1)
    return Rotation.at(jnp.concatenate([row * row_frequencies, column * column_frequencies], -1))


class PatchProjection(nnx.Module):
    """A convolution whose stride is its `kernel`, on patches that have been cut out already."""

    def __init__(self, make: Builder, kernel: Sequence[int], width: int, *, bias: bool) -> None:
        outputs = [Axis("channel", width)]
        make = replace(make, stddev=math.prod(kernel) ** -0.5)
        self.weight = make.normal(outputs, *([Axis("kernel", size)] for size in kernel))
        self.bias = make.constant(0, outputs) if bias else None

    def __call__(self, patches: Float[Array, "batch patches values"]) -> Hidden:
        dtype = patches.dtype
        matrix = self.weight[...].reshape(-1, patches.shape[-1]).astype(dtype)
        y = jnp.inner(
            patches, matrix, precision=precision_for(dtype), preferred_element_type=jnp.float32
        )
        return (y if self.bias is None else y + self.bias[...]).astype(dtype)
