"""softmax(q k / sqrt(head_dim) + mask) v, in the form that suits the platform and the shapes."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxmodels.layers.cache import CACHE_AXES, LayerCache
from jaxmodels.layers.precision import precision_for
from jaxmodels.layers.softmax import softmax
from jaxmodels.sharding.layout import Layout

Heads = Float[Array, "batch seq kv_heads heads head_dim"]
HEAD_AXES = ("batch", None, "kv_heads", "heads")

# Finite, so that a query with nothing to look at gives an average and not NaN.
MASKED = -1e30

# How many slots of a cache a step reads at once. On a GPU, each turn of a loop waits for the host.
_BLOCK = {"cpu": 64, "tpu": 1024, "gpu": 8192}
_BLOCK_FOR_A_BATCH = 256
KEYS_FOR_A_PROMPT = 256  # with that many queries or more, whose scores would fill the memory
_FEWEST_FOR_CUDNN = 32  # its kernels spread queries over the GPU, and a step has too few


class Order(NamedTuple):
    """Where a call's tokens stand, which is all that causal attention needs for a mask."""

    real: Bool[Array, "batch seq"]  # which aren't padding
    slots: Int[Array, "batch seq"]  # how many real tokens come before each, cached ones included

    def sees(self, keys: jax.Array, window: int | None) -> Bool[Array, "batch seq keys"]:
        """Whether each token sees each of the slots `keys`."""
        query, key = self.slots[:, :, None], keys[..., None, :]
        return key <= query if window is None else (key <= query) & (key > query - window)


def attend(q: Heads, seen: LayerCache, bias: jax.Array, drop: Callable = lambda x: x) -> Heads:
    """With any `bias` that broadcasts to (batch, kv_heads, heads, seq, keys)."""
    weights = drop(softmax(_scores(q, seen.keys) + bias))
    return jnp.moveaxis(_product(weights.astype(q.dtype), seen.values, 2), 3, 1).astype(q.dtype)


def attend_causally(
    q: Heads,
    new: LayerCache,
    cached: LayerCache | None,
    order: Order,
    window: int | None,
    layout: Layout,
) -> Heads:
    """Each token sees those before it. `cached` already holds the `new` keys and values."""
    form: Callable
    block = _block_size(layout, *q.shape[:2])
    if q.shape[1] >= _FEWEST_FOR_CUDNN and _has_cudnn(layout, q.dtype, q.shape[-1]):
        form = partial(_with_cudnn, window)
    elif cached is not None and cached.keys.shape[2] > block:
        form = partial(_by_blocks, window, block)
    else:
        return _all_at_once(window, q, new, cached, order)
    axes = [HEAD_AXES, CACHE_AXES, CACHE_AXES, ("batch",)]
    return layout.on_each_device(form, axes, HEAD_AXES)(q, new, cached, order)


def _block_size(layout: Layout, rows: int, queries: int) -> int:
    if queries >= KEYS_FOR_A_PROMPT:
        return KEYS_FOR_A_PROMPT
    size = max(_BLOCK.get(layout.platform, _BLOCK["gpu"]), queries)
    # A block is copied out of the cache. For several rows, that costs more than a few spare keys.
    return max(size, _BLOCK_FOR_A_BATCH) if rows > layout.shards("batch") else size


def _all_at_once(
    window: int | None, q: Heads, new: LayerCache, cached: LayerCache | None, order: Order
) -> Heads:
    if cached is None:
        return attend(q, new, _bias(order.sees(order.slots, window) & order.real[:, None]))
    return attend(q, cached, _bias(order.sees(jnp.arange(cached.keys.shape[2]), window)))


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _by_blocks(
    window: int | None, size: int, q: Heads, new: LayerCache, cached: LayerCache, order: Order
) -> Heads:
    """Read only the blocks of the cache that some token sees, with a running softmax."""
    capacity = cached.keys.shape[2]

    def add_block(index: jax.Array, sums: tuple) -> tuple:
        start = jnp.minimum(index * size, capacity - size)  # so the last may overlap another
        keys, values = (jax.lax.dynamic_slice_in_dim(x, start, size, 2) for x in cached)
        slots = start + jnp.arange(size)
        scores = _scores(q, keys) + _bias(order.sees(slots, window) & (slots >= index * size))
        top, total, weighted = sums
        new_top = jnp.maximum(top, scores.max(axis=-1, keepdims=True))
        weights, fade = jnp.exp(scores - new_top), jnp.exp(top - new_top)
        total = total * fade + weights.sum(axis=-1, keepdims=True)
        return new_top, total, weighted * fade + _product(weights.astype(q.dtype), values, 2)

    last = jnp.minimum(order.slots.max(where=order.real, initial=0), capacity - 1)
    first = 0 if window is None else order.slots.min(where=order.real, initial=last) - window + 1
    zeros = jnp.zeros(jnp.moveaxis(q, 1, 3).shape, jnp.float32)
    start = zeros[..., :1] + MASKED, zeros[..., :1], zeros
    blocks = jnp.maximum(first, 0) // size, last // size + 1
    _, total, weighted = jax.lax.fori_loop(*blocks, add_block, start)
    return jnp.moveaxis(weighted / total, 3, 1).astype(q.dtype)


@_by_blocks.defjvp
def _by_blocks_jvp(window: int | None, size: int, primals: tuple, tangents: tuple) -> tuple:
    """A loop of unknown length can't be run backwards."""
    return jax.jvp(partial(_all_at_once, window), primals, tangents)


def _with_cudnn(
    window: int | None, q: Heads, new: LayerCache, cached: LayerCache | None, order: Order
) -> Heads:
    fused = partial(jax.nn.dot_product_attention, implementation="cudnn")
    flat = q.reshape(*q.shape[:2], -1, q.shape[-1])

    def among_themselves() -> jax.Array:
        # With the real tokens first, causality is the whole mask, and half the work is skipped.
        moved = jnp.argsort(~order.real, axis=1)[:, :, None, None]
        given = flat, *(x.swapaxes(1, 2) for x in new)
        attended = fused(
            *(jnp.take_along_axis(x, moved, axis=1) for x in given),
            is_causal=True,
            local_window_size=None if window is None else (window - 1, 0),
        )
        return jnp.take_along_axis(attended, jnp.argsort(moved, axis=1), axis=1)

    def after_others(cached: LayerCache) -> jax.Array:
        # cuDNN's causal mask starts at the first key, so these tokens need one spelt out.
        capacity = cached.keys.shape[2]
        return fused(
            flat,
            *(x.swapaxes(1, 2) for x in cached),
            mask=order.sees(jnp.arange(capacity), window)[:, None],
            key_value_seq_lengths=jnp.minimum(order.slots[:, -1] + 1, capacity),
        )

    if cached is None:
        return among_themselves().reshape(q.shape)
    was_empty = (order.slots[:, 0] == 0).all()
    return jax.lax.cond(was_empty, among_themselves, partial(after_others, cached)).reshape(q.shape)


def _has_cudnn(layout: Layout, dtype: np.dtype, head_dim: int) -> bool:
    return layout.platform == "gpu" and dtype.itemsize == 2 and _cudnn_takes(dtype, head_dim)


@cache
def _cudnn_takes(dtype: np.dtype, head_dim: int) -> bool:
    """JAX knows which sizes this GPU and this cuDNN support, and says so while it traces."""
    heads = jax.ShapeDtypeStruct((1, 64, 1, head_dim), dtype)
    try:
        jax.eval_shape(partial(jax.nn.dot_product_attention, implementation="cudnn"), *[heads] * 3)
        return float(getattr(jax.local_devices()[0], "compute_capability", 8)) >= 8
    except (RuntimeError, ValueError):
        return False


def _bias(visible: Bool[Array, "batch seq keys"]) -> jax.Array:
    return jnp.where(visible, 0, MASKED)[:, None, None]


def _scores(q: Heads, keys: jax.Array) -> Float[Array, "batch kv_heads heads seq keys"]:
    return _product(jnp.moveaxis(q, 1, 3), keys, 3) * q.shape[-1] ** -0.5


def _product(a: jax.Array, b: jax.Array, summed: int) -> jax.Array:
    """In float32. Not einsum, which may swap its operands and so transpose the cache."""
    dims = ((a.ndim - 1,), (summed,)), ((0, 1), (0, 1))
    a, b = (x.astype(jnp.result_type(a, b)) for x in (a, b))
    return jax.lax.dot_general(a, b, dims, precision_for(a.dtype), jnp.float32)
