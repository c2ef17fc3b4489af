"""The one product of activations and a weight, on any mesh. The platform picks its kernel.

There are three ways to run it. Usually it is a plain product, which XLA's partitioner splits. Under
FSDP or sequence parallelism, or for a kernel that the partitioner can't split, it is spelt out for
each device. A quantized weight goes to `kernels/quantized.py`, and one that can be read where a
scan keeps it to `kernels/in_stack.py`.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxmodels.kernels.derivatives import only_when_evaluated
from jaxmodels.kernels.dispatch import platform_of
from jaxmodels.kernels.dot import Matrix, Rows
from jaxmodels.kernels.in_stack import InStack, kernel_for_stack, partial_sums_in_stack
from jaxmodels.kernels.quantized import quantized_partial_sums, rounded_inputs
from jaxmodels.quantization.format import Quantized
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.fsdp import Shards, gathering_again
from jaxmodels.sharding.layout import Layout, over_stages, pad_to
from jaxmodels.sharding.tokens import residual_axes, sequence_name, sum_into_stream

Names = tuple[str, ...]
PartialSums = Float[Array, "shards batch seq out"]  # a term for each shard of the inputs
PRODUCT = "product"  # what a pipeline calls each result, to keep it for the backward pass


def matmul(
    x: jax.Array, weight: nnx.Param, layout: Layout, dtype: DTypeLike, place: InStack | None = None
) -> jax.Array:
    """(batch, seq, *inputs) times (*outputs, *inputs) gives (batch, seq, *outputs), in `dtype`.

    Among the inputs and among the outputs, split axes must come first.
    """
    value = weight.get_value()
    if isinstance(value, Quantized) or (place and kernel_for_stack(x, place, layout)):
        # Both kernels give each device's partial sums, with the outputs flat.
        outputs = value.outputs if isinstance(value, Quantized) else value.shape[: 2 - x.ndim]
        sums = matmul_partial_sums(x, weight, layout, place).reshape(-1, *x.shape[:2], *outputs)
        y = _add_up(sums, *_split_axes(weight.axes, x), layout)
    else:
        shards = Shards.of(weight, layout)
        if _needs_each_device(x, shards):
            sums = _sums_on_each_device(x, shards, weight.axes, dtype)
            y = _add_up(sums, *_split_axes(weight.axes, x), layout)
        else:
            y = _partitioned_product(x, shards, weight.axes, dtype)
    y = y.astype(dtype)
    return checkpoint_name(y, PRODUCT) if over_stages.value else y


def matmul_partial_sums(
    x: jax.Array, weight: nnx.Param, layout: Layout, place: InStack | None = None
) -> PartialSums:
    """Each device's partial sum of `matmul`, with the outputs flat. There is no all-reduce."""
    if place and (kernel := kernel_for_stack(x, place, layout)):

        def from_slice(x: jax.Array, weight: nnx.Param, _: InStack) -> PartialSums:
            return matmul_partial_sums(x, weight, layout).astype(jnp.float32)

        from_stack = partial(partial_sums_in_stack, kernel, layout)
        return only_when_evaluated(from_stack, from_slice, x, weight, place)

    value = weight.get_value()
    if isinstance(value, Quantized):
        flat = rounded_inputs(x, weight).reshape(*x.shape[:2], -1)
        sums = quantized_partial_sums(flat, value, layout)
    else:
        shards = Shards.of(weight, layout)
        if _needs_each_device(x, shards):
            sums = _sums_on_each_device(x, shards, weight.axes, x.dtype)
        else:
            sums = _plain_partial_sums(x, weight, layout)
    return sums.reshape(len(sums), *x.shape[:2], -1)


def fastest_product(
    rows: Rows, layout: Layout, dtype: DTypeLike, shards: tuple[int, int] = (1, 1)
) -> Callable[[Rows, Matrix], jax.Array]:
    """The fastest product here, for a matrix whose two axes are cut into `shards`."""
    rows_per_device = -(-len(rows) // layout.shards("batch"))
    return platform_of(layout).matmul(rows_per_device, rows.dtype, dtype, shards)


def _needs_each_device(x: jax.Array, weight: Shards) -> bool:
    """Whether the product can't be left to the partitioner."""
    layout = weight.layout
    batch, seq = x.shape[:2]
    # With a split sequence, only each device can flatten its tokens: no sharding describes that.
    splits_sequence = sequence_name(layout, seq, residual=True) is not None
    rows = layout.shard_size(Axis("batch", batch)) * seq
    return weight.is_split or splits_sequence or platform_of(layout).matmul_kernel(rows) is not None


def _partitioned_product(x: jax.Array, weight: Shards, axes: Names, dtype: DTypeLike) -> jax.Array:
    layout = weight.layout
    outputs, inputs = _split_axes(axes, x)
    whole = weight.unpadded(weight.array)
    rows, matrix = _flatten(x, whole)
    product = fastest_product(rows, layout, dtype, (layout.shards(outputs), layout.shards(inputs)))
    y = product(rows, matrix).reshape(*x.shape[:2], *whole.shape[: len(outputs)])
    return layout.constrain(y, "batch", None, *outputs)


def _plain_partial_sums(x: jax.Array, weight: nnx.Param, layout: Layout) -> jax.Array:
    """For a weight with one output axis."""
    batch = layout.if_even("batch", len(x))
    inputs = weight.axes[1:]
    rows, matrix = _flatten(x, weight[...])
    product = fastest_product(rows, layout, x.dtype)

    # Not a batched product, for which XLA's CPU backend transposes the weight on every call.
    def on_device(rows: Rows, matrix: Matrix) -> jax.Array:
        return product(rows, matrix)[None]

    run = layout.on_each_device(on_device, [(batch, inputs), (None, inputs)], (inputs, batch))
    return run(rows, matrix)


def _sums_on_each_device(
    x: jax.Array, weight: Shards, axes: Names, dtype: DTypeLike
) -> Float[Array, "shards batch seq *outputs"]:
    """Each device gathers what it lacks of the weight or of `x`, and multiplies its own tokens."""
    layout = weight.layout
    platform = platform_of(layout)
    batch, seq = x.shape[:2]
    outputs, inputs = _split_axes(axes, x)
    tokens = ("batch", sequence_name(layout, seq))
    token_axes = layout.mesh_axes("batch") + layout.mesh_axes(tokens[1])
    stored_on = layout.fsdp_axes if weight.is_split else ()
    replicated_on = tuple(axis for axis in token_axes if axis not in stored_on)
    # Under sequence parallelism a column-parallel layer gathers its input, and so scatters the
    # input's gradient where it would have all-reduced it.
    scattered_on = residual_axes(layout, seq) if inputs == ("embed",) else ()
    gathers_tokens = bool(scattered_on) and scattered_on == layout.mesh_axes(outputs)

    def on_device(x: jax.Array, shard: jax.Array) -> jax.Array:
        if gathers_tokens:
            x = jax.lax.all_gather(x, scattered_on, axis=1, tiled=True)
        # Cast before the gather, the gradient is scattered first and then summed over replicas.
        whole = weight.gather(jax.lax.pcast(shard.astype(x.dtype), replicated_on, to="varying"))
        rows, matrix = _flatten(x, whole)
        product = platform.matmul_kernel(len(rows))
        if product is None:
            product = platform.matmul(len(rows), x.dtype, dtype, (1, 1))
        return product(rows, matrix).reshape(1, *x.shape[:2], *whole.shape[: len(outputs)])

    x_axes = ("batch", "residual") if gathers_tokens else (*tokens, *inputs)
    result_axes = (inputs, *tokens, *outputs)
    run = layout.on_each_device(on_device, [x_axes, weight.names], result_axes, check_vma=True)
    if weight.is_split or scattered_on:
        run = gathering_again(run)
    padded = pad_to(x, [layout.padded(Axis("batch", batch))])
    return run(padded, weight.array)[:, :batch]


def _add_up(sums: jax.Array, outputs: Names, inputs: Names, layout: Layout) -> jax.Array:
    if outputs == ("embed",):
        return sum_into_stream(layout, sums, layout.mesh_axes(inputs))
    return layout.constrain(jax.lax.reduce_sum(sums, (0,)), "batch", "sequence", *outputs)


def _split_axes(axes: Names, x: jax.Array) -> tuple[Names, Names]:
    """A weight's output axes, and the input axes that it shares with `x`."""
    num_inputs = x.ndim - 2
    return axes[:-num_inputs], axes[-num_inputs:]


def _flatten(x: jax.Array, weight: jax.Array) -> tuple[Rows, Matrix]:
    """Given a weight of more than two axes, XLA's CPU backend transposes it on every call."""
    rows = x.reshape(x.shape[0] * x.shape[1], -1)
    return rows, weight.reshape(-1, rows.shape[1]).astype(x.dtype)
