"""Multiplying by a quantized weight, on any mesh. Each device uses its own codes.

A gradient flows to the inputs only, which is what LoRA on a quantized model needs.
"""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxmodels.kernels.dequantizing import blockwise_transposed_dot
from jaxmodels.kernels.dispatch import platform_of
from jaxmodels.kernels.dot import Rows
from jaxmodels.kernels.exactness import exact_activations
from jaxmodels.kernels.platform import Platform
from jaxmodels.quantization.format import Quantized
from jaxmodels.sharding.layout import Layout, pad_to
from jaxmodels.sharding.tokens import sequence_name

_FP8_LARGEST = 448.0
_INT8_HALF_RANGE = 127.5
_FLOAT32_EXPONENT_BITS = 0x7F800000
_FLOAT32_MANTISSA_BITS = 0x007FFFFF
_Saved = tuple[Rows, Quantized]  # none of the rows, for their dtype, and the weight


def quantized_partial_sums(
    x: Float[Array, "batch seq in"], weight: Quantized, layout: Layout
) -> Float[Array, "shards batch seq out"]:
    """What each device that holds some of the inputs contributes to the product."""
    platform = platform_of(layout)
    inputs, outputs = weight.axes

    def on_device(x: jax.Array, *arrays: jax.Array) -> jax.Array:
        y = _product(platform, jax.lax.collapse(x, 0, 2), weight.holding(arrays))
        return y.reshape(1, *x.shape[:2], -1)

    tokens = (layout.if_even("batch", len(x)), sequence_name(layout, x.shape[1]))
    argument_axes = [(*tokens, inputs), *weight.array_axes]
    run = layout.on_each_device(on_device, argument_axes, (inputs, *tokens, outputs))
    return run(x, *weight.arrays)


def rounded_inputs(x: jax.Array, weight: nnx.Param) -> jax.Array:
    """`x`, as a weight whose scheme also quantizes activations takes it. Gradients pass through."""
    value = weight.get_value()
    if not isinstance(value, Quantized) or value.scheme.activations is None:
        return x
    true_sizes = [axis.size for axis in weight.declaration.groups[1]]
    tokens = x.shape[: -len(true_sizes)]
    unpadded = jax.lax.stop_gradient(x)[..., *map(slice, true_sizes)]
    rounded = _round_in_groups(unpadded.astype(jnp.float32).reshape(*tokens, -1), value)
    rounded = pad_to(rounded.reshape(unpadded.shape).astype(x.dtype), x.shape)
    return rounded + (x - jax.lax.stop_gradient(x))


def _round_in_groups(x: Float[Array, "*tokens in"], weight: Quantized) -> jax.Array:
    rounding = weight.scheme.activations
    assert rounding is not None
    *tokens, inputs = x.shape
    size = rounding.group_size or inputs
    groups = pad_to(x, [*tokens, inputs + -inputs % size]).reshape(*tokens, -1, size)
    is_fp8 = rounding.type == "fp8"
    if rounding.static:
        scale = weight.by_input["input_scale"][0]
    else:
        largest_level = _FP8_LARGEST if is_fp8 else _INT8_HALF_RANGE
        scale = jnp.abs(groups).max(axis=-1, keepdims=True) / largest_level
    if rounding.power_of_two:  # any bit of the mantissa carries into the exponent
        carried = scale.view(jnp.int32) + _FLOAT32_MANTISSA_BITS
        scale = (carried & _FLOAT32_EXPONENT_BITS).view(jnp.float32)
    scaled = groups / jnp.where(scale == 0, 1, scale)
    levels = _nearest_fp8(scaled) if is_fp8 else jnp.round(scaled).clip(-128, 127)
    return (levels * scale).reshape(*tokens, -1)[..., :inputs]


def _nearest_fp8(x: jax.Array) -> jax.Array:
    """In E4M3. It is spelt out because XLA may drop a cast there and back."""
    x = x.clip(-_FP8_LARGEST, _FP8_LARGEST)
    power_of_two = (x.view(jnp.int32) & _FLOAT32_EXPONENT_BITS).view(jnp.float32)
    step = jnp.maximum(power_of_two, 2.0**-6) / 8  # the smallest normal, and three mantissa bits
    return jnp.round(x / step) * step


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _product(platform: Platform, rows: Rows, weight: Quantized) -> Float[Array, "rows out"]:
    return platform.quantized_matmul(rows, _gathered_after(rows, weight))


def _product_forward(platform: Platform, rows: Rows, weight: Quantized) -> tuple[jax.Array, _Saved]:
    with exact_activations():  # since the gradient is that of the exact product
        return platform.quantized_matmul(rows, _gathered_after(rows, weight)), (rows[:0], weight)


def _product_backward(platform: Platform, saved: _Saved, gradient: jax.Array) -> tuple[Rows, None]:
    """It gathers and decodes the weight again. Keeping it would hold the whole model."""
    no_rows, weight = saved
    weight = _gathered_after(gradient, weight)
    of_rows = blockwise_transposed_dot(gradient.astype(no_rows.dtype), weight)
    return of_rows.astype(no_rows.dtype), None


_product.defvjp(_product_forward, _product_backward)


def _gathered_after(x: jax.Array, weight: Quantized) -> Quantized:
    """Under FSDP, gather `weight`, but not before `x` exists."""
    if not weight.fsdp_axes:
        return weight
    # Without the barrier, XLA gathers once, and keeps that until the backward pass.
    _, weight = jax.lax.optimization_barrier((x, weight))
    return weight.gathered()
