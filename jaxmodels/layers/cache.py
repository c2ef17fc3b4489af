"""The key-value cache: a value that goes into a model and comes back updated."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from jaxmodels.sharding.axes import Axis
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
        return LayerCache(
            *(write_all(old, rows, slots) for old, rows in zip(self, new, strict=True))
        )


class Cache(struct.PyTreeNode):
    """The keys and values of the tokens that a model has seen.

    Padding tokens are never stored: row `i` fills its first `lengths[i]` slots. So rows advance
    independently, and forgetting a row's last tokens is a change to `lengths` alone.
    """

    layers: tuple[LayerCache, ...]
    lengths: Int[Array, " batch"]
    layout: Layout = struct.field(pytree_node=False)

    @classmethod
    def empty(
        cls, layout: Layout, layers: int, sizes: tuple[int, ...], dtype: np.dtype, *, stacked: bool
    ) -> "Cache":
        """`sizes` are the true (batch, kv_heads, capacity, head_dim).

        For a stack of blocks, there is one `LayerCache`, with the layers on its second axis.
        """
        if layout.platform == "cpu" and dtype == jnp.bfloat16:
            dtype = np.dtype("float16")  # XLA would convert all of a bfloat16 one at each write
        batch, kv_heads, *rest = sizes
        rows, heads = map(layout.padded, [Axis("batch", batch), Axis("kv_heads", kv_heads)])
        shape = (rows, layers, heads, *rest) if stacked else (rows, heads, *rest)
        sharding = layout.sharding(*cache_axes(len(shape)))
        zeros = jax.jit(_zeros, static_argnums=(0, 1, 2), out_shardings=sharding)
        lengths = np.zeros(batch, np.int32)
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):  # no ambient mesh
            placed = jax.device_put(lengths, layout.fitting(lengths.shape, "batch"))
            return cls(zeros(1 if stacked else layers, shape, dtype), placed, layout)

    @property
    def capacity(self) -> int:
        return self.layers[0].keys.shape[-2]

    @property
    def is_stacked(self) -> bool:
        return self.layers[0].keys.ndim > len(CACHE_AXES)

    @property
    def depth(self) -> int:
        return self.layers[0].keys.shape[1] if self.is_stacked else len(self.layers)

    def grown(self, capacity: int) -> "Cache":
        """The same contents with room for `capacity` tokens in each row."""
        if capacity <= self.capacity:
            return self
        return self.layout.run(partial(_grown, capacity=capacity), self)


def cache_axes(ndim: int) -> tuple:
    return CACHE_AXES if ndim == len(CACHE_AXES) else ("batch", "layer", *CACHE_AXES[1:])


def _zeros(layers: int, shape: tuple[int, ...], dtype: np.dtype) -> tuple[LayerCache, ...]:
    return (LayerCache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)),) * layers


@partial(jax.jit, static_argnames="capacity")
def _grown(cache: Cache, capacity: int) -> Cache:
    def grow(x: jax.Array) -> jax.Array:
        return cache.layout.constrain(pad_to(x, (*x.shape[:-2], capacity)), *cache_axes(x.ndim))

    return cache.replace(layers=jax.tree.map(grow, cache.layers))
