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

_FEW_ROWS = 64


def matmul(x: jax.Array, weight: nnx.Param, layout: Layout, dtype: DTypeLike) -> jax.Array:
    """(batch, seq, *inputs) times (*outputs, *inputs) gives (batch, seq, *outputs), in `dtype`.

    Among the inputs and among the outputs, split axes must come first.
    """
    count = x.ndim - 2
    if isinstance(weight.get_value(), Quantized):
        y = jax.lax.reduce_sum(matmul_shares(x, weight, layout), (0,))
    else:
        rows, matrix = _flatten(x, weight, layout)
        shards = layout.shards(weight.axes[:-count]), layout.shards(weight.axes[-count:])
        y = fastest_product(rows, layout, dtype, shards)(rows, matrix)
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


def fastest_product(
    rows: Rows, layout: Layout, dtype: DTypeLike, shards: tuple[int, int] = (1, 1)
) -> Callable:
    """The fastest product here, for a matrix whose two axes are cut into `shards`."""
    if layout.platform != "cpu":
        return partial(_dot, dtype=dtype)  # a wider result would double an all-reduce's bytes
    count, is_wide = -(-len(rows) // layout.shards("batch")), rows.dtype == jnp.float32
    if count == 1:
        return partial(few_rows_dot, partial(_in_bands if is_wide else _folded, shards=shards))
    if count <= _FEW_ROWS and is_wide:
        return partial(few_rows_dot, _weight_first)
    return partial(_dot, dtype=jnp.float32)  # the only result that its 16-bit kernel has


def _dot(rows: Rows, matrix: Matrix, dtype: DTypeLike) -> jax.Array:
    summed = (((1,), (1,)), ((), ()))
    return jax.lax.dot_general(rows, matrix, summed, precision_for(rows.dtype), dtype)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def few_rows_dot(form: Callable, rows: Rows, matrix: Matrix) -> jax.Array:
    """`_dot` in one of the forms below, which are where decoding on a CPU spends its time."""
    return form(rows, matrix)


@few_rows_dot.defjvp
def _few_rows_dot_jvp(form: Callable, primals: tuple, tangents: tuple) -> tuple:
    return jax.jvp(partial(_dot, dtype=jnp.float32), primals, tangents)


def _in_bands(rows: Rows, matrix: Matrix, shards: tuple[int, int]) -> jax.Array:
    """For one float32 row. A plain product runs on one core, but a batch of them is spread."""
    count = shards[0] * math.gcd(8, len(matrix) // shards[0])
    bands = matrix.reshape(count, -1, rows.shape[1])
    each = jnp.broadcast_to(rows, (count, *rows.shape))
    y = jax.lax.dot_general(bands, each, (((2,), (2,)), ((0,), (0,))), precision_for(rows.dtype))
    return y.reshape(len(matrix), len(rows)).T


def _weight_first(rows: Rows, matrix: Matrix) -> jax.Array:
    """For a few float32 rows. The kernel repacks its second operand, so that is the small one."""
    return jax.lax.optimization_barrier(_dot(matrix, rows, jnp.float32)).T  # or XLA swaps them back


def _folded(rows: Rows, matrix: Matrix, shards: tuple[int, int]) -> jax.Array:
    """For one 16-bit row.

    Left alone, XLA writes out a float32 copy of the weight, or runs a kernel meant for many rows.
    Spelt as a sum of eight strips, the widening and multiplying fuse into one pass over the
    weight, and a product with ones adds up the eighth that is left. More strips don't fuse.
    """
    strips = math.gcd(8, rows.shape[1] // shards[1])
    x = rows.astype(jnp.float32).reshape(len(rows), 1, shards[1], strips, -1)
    bits = matrix.view(jnp.uint16).reshape(len(matrix), shards[1], strips, -1)  # to widen them late
    folded = sum(x[..., i, :] * bits[..., i, :].view(matrix.dtype) for i in range(strips))
    flat = jnp.reshape(folded, (len(rows) * len(matrix), -1))
    return _dot(jnp.ones((1, flat.shape[1])), flat, jnp.float32).reshape(len(rows), -1)
