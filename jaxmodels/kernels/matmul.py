"""The one product of activations and a weight. Its form is the platform's choice."""

from collections.abc import Callable

import jax
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxmodels.kernels.dispatch import platform_of
from jaxmodels.kernels.dot import Matrix, Rows
from jaxmodels.kernels.quantized import quantized_partial_sums
from jaxmodels.quantization.format import Quantized
from jaxmodels.sharding.layout import Layout

PartialSums = Float[Array, "shards batch seq out"]


def matmul(x: jax.Array, weight: nnx.Param, layout: Layout, dtype: DTypeLike) -> jax.Array:
    """(batch, seq, *inputs) times (*outputs, *inputs) gives (batch, seq, *outputs), in `dtype`.

    Among the inputs and among the outputs, split axes must come first.
    """
    count = x.ndim - 2
    if isinstance(weight.get_value(), Quantized):
        y = jax.lax.reduce_sum(matmul_partial_sums(x, weight, layout), (0,))
    else:
        rows, matrix = _flatten(x, weight, layout)
        shards = layout.shards(weight.axes[:-count]), layout.shards(weight.axes[-count:])
        y = fastest_product(rows, layout, dtype, shards)(rows, matrix)
    y = y.reshape(*x.shape[:2], *weight.shape[:-count])
    return layout.constrain(y, "batch", None, *weight.axes[:-count]).astype(dtype)


def matmul_partial_sums(x: jax.Array, weight: nnx.Param, layout: Layout) -> PartialSums:
    """Each device's partial sum of `matmul`, for one output axis. Nothing is communicated."""
    batch = layout.if_even("batch", len(x))
    if isinstance(value := weight.get_value(), Quantized):
        sums = quantized_partial_sums(x.reshape(x.shape[0] * x.shape[1], -1), value, layout, batch)
    else:
        (rows, matrix), inputs = _flatten(x, weight, layout), weight.axes[1:]
        product = fastest_product(rows, layout, x.dtype)
        # Not a batched product, for which XLA's CPU backend transposes the weight on every call.
        axes = [(batch, inputs), (None, inputs)], (inputs, batch)
        sums = layout.on_each_device(lambda *args: product(*args)[None], *axes)(rows, matrix)
    return sums.reshape(len(sums), *x.shape[:2], -1)


def _flatten(x: jax.Array, weight: nnx.Param, layout: Layout) -> tuple[Rows, Matrix]:
    """Given a weight of more than two axes, XLA's CPU backend transposes it on every call."""
    rows = x.reshape(x.shape[0] * x.shape[1], -1)
    return rows, layout.in_use(weight).reshape(-1, rows.shape[1]).astype(x.dtype)


def fastest_product(
    rows: Rows, layout: Layout, dtype: DTypeLike, shards: tuple[int, int] = (1, 1)
) -> Callable:
    """The fastest product here, for a matrix whose two axes are cut into `shards`."""
    rows_per_device = -(-len(rows) // layout.shards("batch"))
    return platform_of(layout).matmul(rows_per_device, rows.dtype, dtype, shards)
