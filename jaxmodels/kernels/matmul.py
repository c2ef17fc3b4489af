"""The one product of activations and a weight. Its form is the platform's choice."""

from collections.abc import Callable

import jax
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxmodels.kernels.dispatch import platform_of
from jaxmodels.kernels.dot import Matrix, Rows
from jaxmodels.kernels.quantized import quantized_partial_sums, rounded_inputs
from jaxmodels.quantization.format import Quantized
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.fsdp import Shards, gathering_again
from jaxmodels.sharding.layout import Layout, over_stages, pad_to
from jaxmodels.sharding.tokens import residual_axes, sequence_name, sum_into_stream

PartialSums = Float[Array, "shards batch seq out"]
PRODUCT = "product"  # what a pipeline calls each result, to keep it for the backward pass


def matmul(x: jax.Array, weight: nnx.Param, layout: Layout, dtype: DTypeLike) -> jax.Array:
    """(batch, seq, *inputs) times (*outputs, *inputs) gives (batch, seq, *outputs), in `dtype`.

    Among the inputs and among the outputs, split axes must come first.
    """
    y = _matmul(x, weight, layout, dtype)
    return checkpoint_name(y, PRODUCT) if over_stages.value else y


def _matmul(x: jax.Array, weight: nnx.Param, layout: Layout, dtype: DTypeLike) -> jax.Array:
    count = x.ndim - 2
    outputs, inputs = weight.axes[:-count], weight.axes[-count:]
    if isinstance(value := weight.get_value(), Quantized):
        sums = matmul_partial_sums(x, weight, layout).reshape(-1, *x.shape[:2], *value.outputs)
    elif _needs_each_device(x, shards := Shards.of(weight, layout)):
        sums = _gathering_partial_sums(x, shards, weight.axes, dtype)
    else:
        whole = shards.unpadded(shards.array)
        rows, matrix = _flatten(x, whole)
        cuts = layout.shards(outputs), layout.shards(inputs)
        y = fastest_product(rows, layout, dtype, cuts)(rows, matrix)
        y = y.reshape(*x.shape[:2], *whole.shape[:-count])
        return layout.constrain(y, "batch", None, *outputs).astype(dtype)
    if outputs == ("embed",):
        return sum_into_stream(layout, sums, layout.mesh_axes(inputs)).astype(dtype)
    y = jax.lax.reduce_sum(sums, (0,))
    return layout.constrain(y, "batch", "sequence", *outputs).astype(dtype)


def matmul_partial_sums(x: jax.Array, weight: nnx.Param, layout: Layout) -> PartialSums:
    """Each device's partial sum of `matmul`, for one output axis. There is no all-reduce."""
    batch = layout.if_even("batch", len(x))
    if isinstance(value := weight.get_value(), Quantized):
        flat = rounded_inputs(x, weight).reshape(*x.shape[:2], -1)
        sums = quantized_partial_sums(flat, value, layout)
    elif _needs_each_device(x, shards := Shards.of(weight, layout)):
        sums = _gathering_partial_sums(x, shards, weight.axes, x.dtype)
    else:
        (rows, matrix), inputs = _flatten(x, weight[...]), weight.axes[1:]
        product = fastest_product(rows, layout, x.dtype)
        # Not a batched product, for which XLA's CPU backend transposes the weight on every call.
        axes = [(batch, inputs), (None, inputs)], (inputs, batch)
        sums = layout.on_each_device(lambda *args: product(*args)[None], *axes)(rows, matrix)
    return sums.reshape(len(sums), *x.shape[:2], -1)


def _needs_each_device(x: jax.Array, weight: Shards) -> bool:
    """Whether the product can't be left to the partitioner."""
    layout, (batch, seq) = weight.layout, x.shape[:2]
    # Only each device can flatten its own tokens then. No sharding describes them all flat.
    splits_rows = sequence_name(layout, seq, residual=True) is not None
    rows = layout.share(Axis("batch", batch)) * seq
    return weight.is_split or splits_rows or platform_of(layout).matmul_kernel(rows) is not None


def _gathering_partial_sums(
    x: jax.Array, weight: Shards, names: tuple[str, ...], dtype: DTypeLike
) -> Float[Array, "shards batch seq *outputs"]:
    """Each device gathers what it lacks of the weight or of `x`, and multiplies its own tokens."""
    layout, count, platform = weight.layout, x.ndim - 2, platform_of(weight.layout)
    outputs, inputs = names[:-count], names[-count:]
    tokens = "batch", sequence_name(layout, x.shape[1])
    stored_on = layout.fsdp_axes if weight.is_split else ()
    copies = tuple(axis for axis in layout.mesh_axes(tokens) if axis not in stored_on)  # type: ignore[arg-type]
    # Under sequence parallelism a column-parallel layer gathers its input, and so scatters the
    # input's gradient where it would have all-reduced it.
    scattered = residual_axes(layout, x.shape[1]) if inputs == ("embed",) else ()
    gathers_tokens = bool(scattered) and scattered == layout.mesh_axes(outputs)

    def product(x: jax.Array, shard: jax.Array) -> jax.Array:
        if gathers_tokens:
            x = jax.lax.all_gather(x, scattered, axis=1, tiled=True)
        # Marked before the gather, a gradient is scattered first and then summed over the copies.
        whole = weight.gather(jax.lax.pcast(shard.astype(x.dtype), copies, to="varying"))
        rows, matrix = _flatten(x, whole)
        form = platform.matmul_kernel(len(rows)) or platform.matmul(
            len(rows), x.dtype, dtype, (1, 1)
        )
        y = form(rows, matrix)
        return y.reshape(1, *x.shape[:2], *whole.shape[:-count])

    given = ("batch", "residual") if gathers_tokens else (*tokens, *inputs)
    axes = [given, weight.names], (inputs, *tokens, *outputs)
    each_device = layout.on_each_device(product, *axes, check_vma=True)
    if weight.is_split or scattered:
        each_device = gathering_again(each_device)
    return each_device(pad_to(x, [layout.padded(Axis("batch", len(x)))]), weight.array)[:, : len(x)]


def _flatten(x: jax.Array, weight: jax.Array) -> tuple[Rows, Matrix]:
    """Given a weight of more than two axes, XLA's CPU backend transposes it on every call."""
    rows = x.reshape(x.shape[0] * x.shape[1], -1)
    return rows, weight.reshape(-1, rows.shape[1]).astype(x.dtype)


def fastest_product(
    rows: Rows, layout: Layout, dtype: DTypeLike, shards: tuple[int, int] = (1, 1)
) -> Callable:
    """The fastest product here, for a matrix whose two axes are cut into `shards`."""
    rows_per_device = -(-len(rows) // layout.shards("batch"))
    return platform_of(layout).matmul(rows_per_device, rows.dtype, dtype, shards)
