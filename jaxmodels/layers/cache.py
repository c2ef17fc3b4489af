"""The key-value cache: a value that goes into a model and comes back updated.

A layer keeps the token with `n` before it in slot `n`. A sliding layer has only a window of
slots, and uses them as a ring: slot `n % window`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Int

from jaxmodels.kernels.attention import (
    KV_AXES,
    STACKED_KV_AXES,
    KeyValues,
    StackedLayer,
    TokenSlots,
    unstacked,
)
from jaxmodels.kernels.dispatch import platform_of
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.layout import Layout, pad_to

LayerCache = KeyValues | StackedLayer  # as a block gets it


@dataclass(frozen=True)
class CacheSpec:
    """What one entry of `Cache.layers` holds."""

    kv_heads: int
    head_dim: int
    window: int | None = None  # if it keeps no more tokens than that
    stacked: int = 0  # under a scan, how many layers lie along its second axis
    stages: int = 0  # in a pipeline, how many lie along an axis before that of the layers

    def slots(self, capacity: int, spare: int = 0) -> int:
        """A paged cache needs `spare` room beyond a window, for the chunk that it is writing."""
        return min(capacity, (self.window or capacity) + spare)

    def shape(self, layout: Layout, batch: int, capacity: int) -> tuple[int, ...]:
        rows, heads = map(layout.padded, [Axis("batch", batch), Axis("kv_heads", self.kv_heads)])
        layers = [count for count in (self.stages, self.stacked) if count]
        return rows, *layers, heads, self.slots(capacity), self.head_dim


class Cache(struct.PyTreeNode):
    """The keys and values of the tokens that a model has seen.

    Padding tokens are never stored: row `i` has seen `lengths[i]` tokens. So rows advance
    independently, and forgetting a row's last tokens is a change to `lengths` alone. But a ring
    has overwritten its oldest tokens, and so can't go back to fewer than `min_lengths`.
    """

    layers: tuple[KeyValues, ...]
    lengths: Int[Array, " batch"]
    min_lengths: Int[Array, " batch"] | None  # None unless some layers slide
    capacity: int = struct.field(pytree_node=False)
    specs: tuple[CacheSpec, ...] = struct.field(pytree_node=False)
    layout: Layout = struct.field(pytree_node=False)

    @classmethod
    def empty(
        cls, layout: Layout, specs: Sequence[CacheSpec], batch: int, capacity: int, dtype: np.dtype
    ) -> "Cache":
        dtype = platform_of(layout).cache_dtype(dtype)
        shapes = tuple(spec.shape(layout, batch, capacity) for spec in specs)
        sharding = layout.sharding(*cache_axes(len(shapes[0])))
        zeros = jax.jit(_zeros, static_argnums=(0, 1), out_shardings=sharding)

        def counts() -> jax.Array:
            return jax.device_put(np.zeros(batch, np.int32), layout.fitting((batch,), "batch"))

        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):  # no ambient mesh
            min_lengths = counts() if any(spec.window for spec in specs) else None
            return cls(zeros(shapes, dtype), counts(), min_lengths, capacity, tuple(specs), layout)

    @property
    def narrowest_window(self) -> int | None:
        return min((spec.window for spec in self.specs if spec.window), default=None)

    def grown(self, capacity: int) -> "Cache":
        """The same contents with room for `capacity` tokens in each row."""
        if capacity <= self.capacity:
            return self
        return self.layout.run(partial(_grown, capacity=capacity), self)

    def with_lengths(self, lengths: Int[Array, " batch"]) -> "Cache":
        """Record that the layers have been written up to `lengths`."""
        if (window := self.narrowest_window) is None or self.min_lengths is None:
            return self.replace(lengths=lengths)
        # A full ring has one token more than the next query needs.
        least = jnp.maximum(self.min_lengths, jnp.where(lengths > window, lengths - 1, 0))
        return self.replace(lengths=lengths, min_lengths=self.layout.constrain(least, "batch"))


def write(layout: Layout, cache: LayerCache, new: KeyValues, tokens: TokenSlots) -> LayerCache:
    """Put each new token in its slot. Padding, and any whose slot is past the end, are dropped."""

    def write_head(head: jax.Array, rows: jax.Array, slots: jax.Array) -> jax.Array:
        return head.at[slots].set(rows.astype(head.dtype), mode="drop")

    def write_layer(
        stack: jax.Array, rows: jax.Array, slots: jax.Array, layer: jax.Array
    ) -> jax.Array:
        # Mapped over heads, which come after the layers, the CPU backend would transpose the stack.
        heads = jnp.arange(len(rows))[:, None]
        return stack.at[layer[0], heads, slots].set(rows.astype(stack.dtype), mode="drop")

    slots = jnp.where(tokens.token_mask, tokens.slots, cache.length)
    if isinstance(cache, StackedLayer):
        stack, layer = cache
        axes = [STACKED_KV_AXES, KV_AXES, ("batch",), (None,)], STACKED_KV_AXES
        write_all = layout.on_each_device(jax.vmap(write_layer, (0, 0, 0, None)), *axes)
        written = jax.tree.map(
            lambda old, rows: write_all(old, rows, slots, layer[None]), stack, new
        )
        return StackedLayer(written, layer)
    write_all = jax.vmap(jax.vmap(write_head, in_axes=(0, 0, None)))
    return jax.tree.map(lambda old, rows: write_all(old, rows, slots), cache, new)


def write_ring(
    layout: Layout, ring: LayerCache, new: KeyValues, tokens: TokenSlots
) -> tuple[LayerCache, LayerCache, TokenSlots]:
    """The updated ring, and what to attend to as if it were an ordinary cache."""
    window, seq = ring.length, new.length
    end = (tokens.slots + tokens.token_mask)[:, -1:]
    kept = tokens.token_mask & (tokens.slots >= end - window)
    places = TokenSlots(kept, tokens.slots % window)
    if seq == 1:  # it sees all that the ring holds, and the order of keys makes no difference
        updated = write(layout, ring, new, places)
        return updated, updated, tokens._replace(slots=jnp.minimum(tokens.slots, window - 1))

    # The first of several tokens needs keys that the last overwrites, so unroll the old ring.
    oldest = jnp.maximum(tokens.slots[:, :1] - window, 0)
    order = ((oldest + jnp.arange(window + seq)) % window)[:, None, :, None]
    # Without the barriers, a GPU's compiler unrolls or copies every layer's ring at the start.
    order, new = jax.lax.optimization_barrier((order, new))
    unrolled = jax.tree.map(lambda x: jnp.take_along_axis(x, order, axis=2), unstacked(ring))
    ring, unrolled = jax.lax.optimization_barrier((ring, unrolled))
    shifted = tokens._replace(slots=tokens.slots - oldest)
    return write(layout, ring, new, places), write(layout, unrolled, new, shifted), shifted


def cache_axes(ndim: int) -> tuple:
    """For any array of a layer's cache."""
    pipelined = "batch", "stage", *STACKED_KV_AXES[1:]
    return {len(axes): axes for axes in (KV_AXES, STACKED_KV_AXES, pipelined, ())}[ndim]


def _zeros(shapes: tuple[tuple[int, ...], ...], dtype: np.dtype) -> tuple[KeyValues, ...]:
    return tuple(KeyValues(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)) for shape in shapes)


@partial(jax.jit, static_argnames="capacity")
def _grown(cache: Cache, capacity: int) -> Cache:
    def grow(spec: CacheSpec, x: jax.Array) -> jax.Array:
        longer = pad_to(x, (*x.shape[:-2], spec.slots(capacity)))
        return cache.layout.constrain(longer, *cache_axes(x.ndim))

    pairs = zip(cache.specs, cache.layers, strict=True)
    layers = tuple(jax.tree.map(partial(grow, spec), layer) for spec, layer in pairs)
    return cache.replace(layers=layers, capacity=capacity)
