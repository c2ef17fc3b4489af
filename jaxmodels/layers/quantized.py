"""Multiplying by a quantized weight, and looking rows up in one. Each device uses its own codes."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxmodels.layers.precision import precision_for
from jaxmodels.sharding.layout import Layout, Name, pad_to
from jaxmodels.sharding.quantized import Quantized, halves


def quantized_shares(
    rows: Float[Array, "rows in"], weight: Quantized, layout: Layout, batch: Name
) -> Float[Array, "shards rows out"]:
    """What each device that holds some of the inputs contributes to the product."""
    on_cpu, (inputs, outputs) = layout.platform == "cpu", weight.axes

    def product(rows: jax.Array, *arrays: jax.Array) -> jax.Array:
        return _product(on_cpu, rows, weight.holding(arrays))[None]

    axes = [(batch, inputs), *weight.array_axes], (inputs, batch, outputs)
    return layout.on_each_device(product, *axes)(rows, *weight.arrays)


def quantized_rows(table: Quantized, ids: Int[Array, "batch seq"], layout: Layout) -> jax.Array:
    """Rows of a table in float32, with zeros for an id outside it."""
    vocab, batch = table.axes[1], layout.if_even("batch", len(ids))

    def look_up(ids: jax.Array, first: jax.Array, *arrays: jax.Array) -> jax.Array:
        own, (codes, scales, gains) = ids.ravel() - first, arrays
        columns = [jnp.take(each, own, axis=1, mode="clip") for each in (codes, scales)]
        found = table.holding([*columns, gains]).decode(jnp.float32)
        return jnp.where((own >= 0) & (own < codes.shape[1]), found, 0).T.reshape(1, *ids.shape, -1)

    firsts = jnp.arange(0, table.shape[0], table.shape[0] // layout.shards(vocab))
    axes = [(batch,), (vocab,), *table.array_axes], (vocab, batch)
    return layout.on_each_device(look_up, *axes)(ids, firsts, *table.arrays).sum(axis=0)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _product(on_cpu: bool, rows: jax.Array, weight: Quantized) -> jax.Array:
    if on_cpu and len(rows) == 1:
        return _fused_row(rows[0].astype(jnp.float32), weight)
    if not on_cpu and weight.bits == 8:  # a bare cast is what a GPU fuses into its product
        y = _dot(rows, weight.codes.astype(rows.dtype), jnp.float32)
        return (y * weight.scales).astype(rows.dtype)
    return _dot(rows, _decoded_for(rows, weight, on_cpu), jnp.float32 if on_cpu else rows.dtype)


def _product_forward(on_cpu: bool, rows: jax.Array, weight: Quantized) -> tuple:
    return _product(on_cpu, rows, weight), (rows[:0], weight)


def _product_backward(on_cpu: bool, saved: tuple, gradient: jax.Array) -> tuple:
    """It decodes the weight again. Keeping it would hold the whole model at full precision."""
    # Without the barrier, XLA would see that the forward pass has decoded it, and keep that.
    (like, weight), gradient = jax.lax.optimization_barrier((saved, gradient))
    gradient = gradient.astype(like.dtype)
    matrix = _decoded_for(gradient, weight, on_cpu).T
    return _dot(gradient, matrix, jnp.float32).astype(like.dtype), None


_product.defvjp(_product_forward, _product_backward)


def _decoded_for(x: jax.Array, weight: Quantized, on_cpu: bool) -> jax.Array:
    if on_cpu:  # it ignores barriers, and decodes every weight early unless each depends on `x`
        zero = jnp.minimum(jnp.abs(jnp.nan_to_num(x[0, 0])), 0)
        weight = weight.replace(codes=weight.codes + zero.astype(jnp.int8))
    return weight.decode(x.dtype)


def _dot(rows: jax.Array, matrix: jax.Array, dtype: DTypeLike) -> jax.Array:
    return jnp.dot(rows, matrix, precision=precision_for(rows.dtype), preferred_element_type=dtype)


def _fused_row(x: Float[Array, " in"], weight: Quantized) -> Float[Array, "1 out"]:
    """For one row on a CPU, where decoding spends its time.

    Spelt as a sum over a few inputs at a time, decoding and multiplying fuse into one pass over
    the codes. A product with ones adds up the rest, four times as fast as a sum does.
    """
    (groups, width), sides = weight.scales.shape, 8 // weight.bits
    count = math.gcd(16 if sides == 1 else 4, len(weight.codes) // groups)
    codes = weight.codes.reshape(groups, -1, count, width)
    x = x if sides == 1 else pad_to(x * weight.gains, [2 * len(weight.codes)])
    x = x.reshape(groups, sides, -1, count, 1)
    sums = sum(
        side * x[:, number, :, j]
        for j in range(count)
        for number, side in enumerate(halves(codes[:, :, j]) if sides == 2 else [codes[:, :, j]])
    )
    flat = jnp.reshape(sums * weight.scales[:, None].astype(jnp.float32), (-1, width))
    return _dot(jnp.ones((1, len(flat))), flat, jnp.float32)
