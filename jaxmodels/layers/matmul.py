"""The one product of activations and a weight. It picks the form that the platform runs fastest."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxmodels.layers.precision import precision_for
from jaxmodels.layers.quantized import quantized_shares
from jaxmodels.sharding.layout import Layout
from jaxmodels.sharding.quantized import Quantized

Rows = Float[Array, "rows in"]
Matrix = Float[Array, "out in"]
Shares = Float[Array, "shards batch seq out"]


def matmul(x: jax.Array, weight: nnx.Param, layout: Layout, dtype: DTypeLike) -> jax.Array:
    """(batch, seq, *inputs) times (*outputs, *inputs) gives (batch, seq, *outputs), in `dtype`.

    Among the inputs and among the outputs, split axes must come first.
    """
    count = x.ndim - 2
    if isinstance(weight.get_value(), Quantized):
        y = jax.lax.reduce_sum(matmul_shares(x, weight, layout), (0,))
    else:
        rows, matrix = _flatten(x, weight, layout)
        y = fastest_product(rows, layout, dtype, layout.shards(weight.axes[-count:]))(rows, matrix)
    y = y.reshape(*x.shape[:2], *weight.shape[:-count])
    return layout.constrain(y, "batch", None, *weight.axes[:-count]).astype(dtype)


def matmul_shares(x: jax.Array, weight: nnx.Param, layout: Layout) -> Shares:
    """What each device contributes to `matmul`, for one output axis. Nothing is communicated."""
    batch = layout.if_even("batch", len(x))
    if isinstance(value := weight.get_value(), Quantized):
        shares = quantized_shares(x.reshape(x.shape[0] * x.shape[1], -1), value, layout, batch)
    else:
        (rows, matrix), inputs = _flatten(x, weight, layout), weight.axes[1:]
        product = fastest_product(rows, layout, x.dtype)
        # Not a batched product, for which XLA's CPU backend transposes the weight on every call.
        axes = [(batch, inputs), (None, inputs)], (inputs, batch)
        shares = layout.on_each_device(lambda *args: product(*args)[None], *axes)(rows, matrix)
    return shares.reshape(len(shares), *x.shape[:2], -1)


def _flatten(x: jax.Array, weight: nnx.Param, layout: Layout) -> tuple[Rows, Matrix]:
    """Given a weight of more than two axes, XLA's CPU backend transposes it on every call."""
    rows = x.reshape(x.shape[0] * x.shape[1], -1)
    return rows, layout.in_use(weight).reshape(-1, rows.shape[1]).astype(x.dtype)


def fastest_product(rows: Rows, layout: Layout, dtype: DTypeLike, shards: int = 1) -> Callable:
    """The fastest product here, for a summed axis that is cut into `shards`."""
    if layout.platform != "cpu":
        return partial(_dot, dtype=dtype)  # a wider result would double an all-reduce's bytes
    if rows.dtype != jnp.float32 and len(rows) <= layout.shards("batch"):
        return partial(_folded_dot, shards=shards)
    return partial(_dot, dtype=jnp.float32)  # the only result that its 16-bit kernel has


def _dot(rows: Rows, matrix: Matrix, dtype: DTypeLike) -> jax.Array:
    summed = (((1,), (1,)), ((), ()))
    return jax.lax.dot_general(rows, matrix, summed, precision_for(rows.dtype), dtype)


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def _folded_dot(rows: Rows, matrix: Matrix, shards: int) -> jax.Array:
    """`_dot` for one 16-bit row on each CPU device, where decoding spends its time.

    Left alone, XLA writes out a float32 copy of the weight, or runs a kernel meant for many rows.
    Spelt as a sum of eight strips, the widening and multiplying fuse into one pass over the
    weight, and a product with ones adds up the eighth that is left. More strips don't fuse.
    """
    strips = math.gcd(8, rows.shape[1] // shards)
    x = rows.astype(jnp.float32).reshape(len(rows), 1, shards, strips, -1)
    bits = matrix.view(jnp.uint16).reshape(len(matrix), shards, strips, -1)  # to widen them late
    folded = sum(x[..., i, :] * bits[..., i, :].view(matrix.dtype) for i in range(strips))
    flat = jnp.reshape(folded, (len(rows) * len(matrix), -1))
    return _dot(jnp.ones((1, flat.shape[1])), flat, jnp.float32).reshape(len(rows), -1)


@_folded_dot.defjvp
def _folded_dot_jvp(shards: int, primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    return jax.jvp(partial(_dot, dtype=jnp.float32), primals, tangents)  # bits have no gradient
