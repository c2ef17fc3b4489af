"""FSDP (Zhao et al., 2023): a matrix is stored in shards along `embed`, and gathered for each use.

The gather is spelt out inside `shard_map`, where its transpose is a reduce-scatter. Left to the
partitioner, each gradient is all-reduced whole.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ParamSpec, TypeVar

import jax
from flax import nnx

from jaxmodels.sharding.layout import FSDP, Layout, Name, pad_to

P = ParamSpec("P")
T = TypeVar("T")

# True while a block is computed again, when its backward pass follows at once.
keep_gathered = jax.make_user_context(False)


@dataclass(frozen=True)
class Shards:
    """A weight as it goes into `Layout.on_each_device`, and the way to its whole width there."""

    array: jax.Array
    names: tuple[Name, ...]
    widths: tuple[int | None, ...]  # the true size of each axis that is `embed`
    layout: Layout

    @classmethod
    def of(cls, weight: nnx.Param, layout: Layout) -> "Shards":
        names = layout.stored_names(weight.declaration.axes)
        widths, even_shape = [], []
        for axis, name, size in zip(weight.declaration.axes, names, weight.shape, strict=True):
            # A serialized layer passes a slice of its weight, which is narrower than was declared.
            widths.append(min(axis.size, size) if axis.name == "embed" else None)
            even_shape.append(size + -size % layout.shards(name))
        return cls(pad_to(weight[...], even_shape), names, tuple(widths), layout)

    @property
    def is_split(self) -> bool:
        return FSDP in self.names

    def gather(self, shard: jax.Array) -> jax.Array:
        """On each device, from its own shard or from some rows of it."""
        if self.is_split:
            dim = self.names.index(FSDP)
            shard = jax.lax.all_gather(shard, self.layout.fsdp_axes, axis=dim, tiled=True)
        return self.unpadded(shard)

    def unpadded(self, whole: jax.Array) -> jax.Array:
        return whole[tuple(slice(0, width) for width in self.widths)]


def gathering_again(use: Callable[P, T]) -> Callable[P, T]:
    """`use`, whose backward pass gathers once more. Otherwise all it gathers would be kept."""
    return use if keep_gathered.value else jax.checkpoint(use)
