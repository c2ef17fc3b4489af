"""The arrays that a cache holds for one layer's state: their axes, shapes and shardings."""

from dataclasses import dataclass
from typing import TypeVar, cast

import jax
import numpy as np

from jaxmodels.kernels.attention import KeyValues
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.layout import Layout

T = TypeVar("T")
Entry = KeyValues | jax.Array  # what a cache holds for one layer: per token, or per sequence


@dataclass(frozen=True, kw_only=True)
class StateSpec:
    """One entry of a cache. Each of its arrays has the axes (batch, *stack, ...)."""

    block: int = 0  # which of the stored blocks has this state
    path: str = ""  # and where in that block
    # Under `pp` an axis of stages, and then under `scan_layers` an axis of layers.
    stack: tuple[Axis, ...] = ()

    def _array(
        self, layout: Layout, batch: int, axes: tuple[Axis, ...], dtype: np.dtype
    ) -> jax.Array:
        """An abstract array. It is typed as a real one, whose place it takes in an `Entry`."""
        axes = (Axis("batch", batch), *self.stack, *axes)
        shape = tuple(layout.padded(axis) for axis in axes)
        sharding = layout.sharding(*(axis.name for axis in axes))
        return cast(jax.Array, jax.ShapeDtypeStruct(shape, dtype, sharding=sharding))


@dataclass(frozen=True, kw_only=True)
class TokenStateSpec(StateSpec):
    """Keys and values, each of shape (batch, *stack, kv_heads, slots, channels)."""

    kv_heads: int
    key_dim: int
    value_dim: int
    window: int | None = None  # for a sliding layer, which keeps only this many of the last tokens

    def slots(self, capacity: int, spare: int = 0) -> int:
        """How many tokens it keeps of `capacity`.

        A paged cache needs `spare` room beyond a window, for the chunk that it is writing.
        """
        if self.window is None:
            return capacity
        return min(capacity, self.window + spare)

    def abstract(self, layout: Layout, batch: int, slots: int, dtype: np.dtype) -> KeyValues:
        """The shapes and shardings of its arrays, with room for `slots` tokens in each row."""

        def array(channels: int) -> jax.Array:
            kv_heads = Axis("kv_heads", self.kv_heads)
            axes = kv_heads, Axis("slot", slots), Axis("head_dim", channels)
            return self._array(layout, batch, axes, dtype)

        return KeyValues(array(self.key_dim), array(self.value_dim))

    @property
    def axis_names(self) -> tuple[str | None, ...]:
        return "batch", *(axis.name for axis in self.stack), "kv_heads", None, "head_dim"


@dataclass(frozen=True, kw_only=True)
class SourceStateSpec(TokenStateSpec):
    """The same for the tokens of an encoder, which have slots and pages of their own."""


@dataclass(frozen=True, kw_only=True)
class SequenceStateSpec(StateSpec):
    """One array of shape (batch, *stack, *axes), whatever the length of the sequence."""

    axes: tuple[Axis, ...]
    dtype: np.dtype  # in a cache, which may be wider than the layer's

    def abstract(self, layout: Layout, batch: int) -> jax.Array:
        """The shape and sharding of its array in a cache with a state for each row."""
        return self._array(layout, batch, self.axes, self.dtype)

    def abstract_pool(self, layout: Layout, slots: int) -> jax.Array:
        """The same in an engine's pool, with `slots` states on each data-parallel replica."""
        axes = Axis("slot", slots), *self.axes
        return self._array(layout, layout.shards("batch"), axes, self.dtype)


def constrain_like(tree: T, abstract: T) -> T:
    """Pin each array of `tree` to the sharding of its counterpart in `abstract`."""

    def constrain(array: jax.Array, wanted: jax.ShapeDtypeStruct) -> jax.Array:
        if wanted.sharding is None:
            return array
        return jax.lax.with_sharding_constraint(array, wanted.sharding)

    return jax.tree.map(constrain, tree, abstract)
