"""The one product of activations and a weight. It picks the form that the platform runs fastest."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxmodels.sharding.layout import Layout

Rows = Float[Array, "rows in"]
Matrix = Float[Array, "out in"]
Shares = Float[Array, "shards batch seq out"]


def precision_for(dtype: DTypeLike) -> jax.lax.Precision | None:
    """Unless told otherwise, GPUs and TPUs multiply float32 with 10 or 7 bits of mantissa."""
    return jax.lax.Precision.HIGHEST if dtype == jnp.float32 else None


def matmul(x: jax.Array, weight: nnx.Param, layout: Layout, dtype: DTypeLike) -> jax.Array:
    """(batch, seq, *inputs) times (*outputs, *inputs) gives (batch, seq, *outputs), in `dtype`.

    Among the inputs and among the outputs, split axes must come first.
    """
    count = x.ndim - 2
    rows, matrix, shards = _flatten(x, weight, layout)
    y = _product(rows, matrix, shards, layout, dtype).reshape(*x.shape[:2], *weight.shape[:-count])
    return layout.constrain(y, "batch", None, *weight.axes[:-count]).astype(dtype)


def matmul_shares(x: jax.Array, weight: nnx.Param, layout: Layout) -> Shares:
    """What each device contributes to `matmul`, for one output axis. Nothing is communicated."""
    rows, matrix, shards = _flatten(x, weight, layout)
    one_share = partial(_product, shards=1, layout=layout, dtype=x.dtype)
    shares = jax.vmap(one_share, 1)(*(a.reshape(len(a), shards, -1) for a in (rows, matrix)))
    return layout.constrain(shares.reshape(shards, *x.shape[:2], -1), weight.axes[1:], "batch")


def _flatten(x: jax.Array, weight: nnx.Param, layout: Layout) -> tuple[Rows, Matrix, int]:
    """Given a weight of more than two axes, XLA's CPU backend transposes it on every call."""
    rows = x.reshape(x.shape[0] * x.shape[1], -1)
    matrix = weight[...].reshape(-1, rows.shape[1]).astype(x.dtype)
    return rows, matrix, layout.shards(weight.axes[2 - x.ndim :])


def _product(rows: Rows, matrix: Matrix, shards: int, layout: Layout, dtype: DTypeLike) -> Array:
    if layout.platform != "cpu":
        return _dot(rows, matrix, dtype)  # a wider result would double the bytes of an all-reduce
    if rows.dtype != jnp.float32 and len(rows) <= layout.shards("batch"):
        return _folded_dot(rows, matrix, shards)
    return _dot(rows, matrix, jnp.float32)  # the only result that its 16-bit kernel has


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
