"""The key-value cache: a value that goes into a model and comes back updated."""

from typing import NamedTuple

import jax
from flax import struct
from jaxtyping import Array, Float, Int

from jaxmodels.sharding.layout import Layout, pad_to

CACHE_AXES = ("batch", "kv_heads", None, "head_dim")


class LayerCache(NamedTuple):
    keys: Float[Array, "batch kv_heads capacity head_dim"]
    values: Float[Array, "batch kv_heads capacity head_dim"]

    def write(self, new: "LayerCache", slots: Int[Array, "batch seq"]) -> "LayerCache":
        """Put each new token in its slot. One whose slot is past the end is dropped."""

        def write_head(head: jax.Array, rows: jax.Array, slots: jax.Array) -> jax.Array:
            return head.at[slots].set(rows.astype(head.dtype), mode="drop")

        write_all = jax.vmap(jax.vmap(write_head, in_axes=(0, 0, None)))
        return LayerCache(*(write_all(old, rows, slots) for old, rows in zip(self, new, strict=True)))


class Cache(struct.PyTreeNode):
    """The keys and values of the tokens that a model has seen.

    Padding tokens are never stored: row `i` fills its first `lengths[i]` slots. So rows advance
    independently, and forgetting a row's last tokens is a change to `lengths` alone.
    """

    layers: tuple[LayerCache, ...]
    lengths: Int[Array, " batch"]
    layout: Layout = struct.field(pytree_node=False)

    @property
    def capacity(self) -> int:
        return self.layers[0].keys.shape[2]

    def grown(self, capacity: int) -> "Cache":
        """The same contents with room for `capacity` tokens in each row."""
        if capacity <= self.capacity:
            return self

        def grow(x: jax.Array) -> jax.Array:
            return self.layout.constrain(pad_to(x, (*x.shape[:2], capacity)), *CACHE_AXES)

        return self.replace(layers=jax.tree.map(grow, self.layers))
