"""Multiplying by one layer's weight where it lies, among those of all the layers of a scan.

On a CPU, a loop's slice of a stack is a copy, which takes longer than a decode step's product.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxmodels.kernels.dispatch import platform_of
from jaxmodels.kernels.platform import FEW_ROWS, ExpertsMatmul
from jaxmodels.quantization.format import Quantized
from jaxmodels.sharding.layout import Layout


class InStack(NamedTuple):
    """Where a weight is: it equals `weights[number[0]]`."""

    weights: jax.Array | Quantized
    number: Int[Array, " 1"]


def kernel_for_stack(x: jax.Array, place: InStack, layout: Layout) -> ExpertsMatmul | None:
    """One that picks each row's matrix itself, if the devices have all that it reads."""
    batch, seq = x.shape[:2]
    if layout.fsdp_axes or layout.shards("residual") > 1 or batch % layout.shards("batch"):
        return None
    rows = batch // layout.shards("batch") * seq
    if not isinstance(place.weights, Quantized):
        if rows > FEW_ROWS or place.weights.dtype != x.dtype:
            return None
    elif place.weights.scheme.activations:
        return None
    return platform_of(layout).experts_kernel(rows, [place.weights])


def partial_sums_in_stack(
    kernel: ExpertsMatmul, layout: Layout, x: jax.Array, weight: nnx.Param, place: InStack
) -> Float[Array, "shards batch seq out"]:
    """In float32. Of `weight`, only the axes are read, so XLA never makes that slice."""
    stack, input_count = place.weights, x.ndim - 2
    outputs, inputs = weight.axes[:-input_count], weight.axes[-input_count:]
    axes = stack.array_axes if isinstance(stack, Quantized) else [weight.axes]

    def on_device(x: jax.Array, number: jax.Array, *arrays: jax.Array) -> jax.Array:
        rows = jax.lax.collapse(x, 0, 2)
        if isinstance(stack, Quantized):
            matrices: jax.Array | Quantized = stack.holding(arrays)
        else:
            (array,) = arrays
            matrices = array.reshape(len(array), -1, math.prod(array.shape[-input_count:]))
        y = kernel(rows, matrices, jnp.broadcast_to(number.astype(jnp.int32), len(rows)))
        return y.reshape(1, *x.shape[:2], -1)

    argument_axes = [("batch", None, inputs), (None,), *((None, *own) for own in axes)]
    run = layout.on_each_device(on_device, argument_axes, (inputs, "batch", None, outputs))
    return run(x.reshape(*x.shape[:2], -1), place.number, *jax.tree.leaves(stack))
