"""Products with one device's quantized weight, which is never decoded whole.

Many rows go through a matmul with one decoded block of outputs after another. For a single row,
`strip_sums` is faster.
"""

import math

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxmodels.kernels.dot import Rows, dot, dot_untransposed, zeros_after
from jaxmodels.quantization.format import Quantized
from jaxmodels.sharding.layout import pad_to

_LARGEST_BLOCK = 2**24  # weights: enough for a fast product, and few enough for a GPU's cache
_FEWEST_BLOCKS = 4
_TILE = 128  # outputs that a matrix unit takes at once


def blockwise_dot(rows: Rows, weight: Quantized, dtype: DTypeLike) -> Float[Array, "rows out"]:
    outputs = weight.codes.shape[1]
    size = _block_size(weight)

    def write_block(index: jax.Array, y: jax.Array) -> jax.Array:
        start = jnp.minimum(index * size, outputs - size)  # so the last may overlap another
        block = dot_untransposed(rows, weight.columns(start, size).decode(rows.dtype), dtype)
        return jax.lax.dynamic_update_slice_in_dim(y, block, start, 1)

    empty = zeros_after(rows, (len(rows), outputs), dtype)
    return jax.lax.fori_loop(0, -(-outputs // size), write_block, empty)


def blockwise_transposed_dot(gradient: Float[Array, "rows out"], weight: Quantized) -> Rows:
    """The gradient of the rows of `blockwise_dot`, in float32."""
    outputs = weight.codes.shape[1]
    size = _block_size(weight)

    def add_block(index: jax.Array, total: jax.Array) -> jax.Array:
        start = jnp.minimum(index * size, outputs - size)
        is_new = start + jnp.arange(size) >= index * size  # the last block may overlap another
        block = jnp.where(is_new, jax.lax.dynamic_slice_in_dim(gradient, start, size, 1), 0)
        return total + dot(block, weight.columns(start, size).decode(block.dtype), jnp.float32)

    zeros = zeros_after(gradient, (len(gradient), weight.shards.size), jnp.float32)
    return jax.lax.fori_loop(0, -(-outputs // size), add_block, zeros)


def strip_sums(x: Float[Array, " in"], weight: Quantized, count: int) -> Float[Array, "strips out"]:
    """One row's product, as strips that the caller adds up.

    A strip has the terms of `count` bytes of codes, or of as many as divide a group. XLA can't
    fuse decoding into a matmul, but this is elementwise, and so one pass over the codes.
    """
    outputs = weight.codes.shape[1]
    group_index = weight.by_input.get("group_index")
    scales = weight.float_scales
    zeros = weight.by_output.get("zeros")
    groups = len(scales) if group_index is None else 1
    count = math.gcd(count, len(weight.codes) // groups)
    codes = weight.codes.reshape(groups, -1, count, outputs)
    x = pad_to(x.astype(jnp.float32), [weight.shards.slots]) * weight.by_input.get("gains", 1)
    x = x.reshape(*codes.shape[:3], -1, 1)  # (groups, strips, byte, half, 1)

    def term(byte: int, half: int, level: jax.Array) -> jax.Array:
        if group_index is None:  # the scales then wait for the strip's sum
            if zeros is not None:
                level -= zeros[:, None]
            return level * x[:, :, byte, half]
        index = group_index.reshape(x.shape[:4])[..., byte, half]
        if zeros is not None:
            level -= jnp.take(zeros, index, axis=0, mode="clip")
        return level * jnp.take(scales, index, axis=0, mode="clip") * x[:, :, byte, half]

    sums = sum(
        term(byte, half, level)
        for byte in range(count)
        for half, level in enumerate(weight.levels(codes[:, :, byte]))
    )
    if group_index is None:
        sums *= scales[:, None]
    return jnp.reshape(sums, (-1, outputs))


def _block_size(weight: Quantized) -> int:
    """How many outputs are decoded at once."""
    outputs = weight.codes.shape[1]
    blocks = max(_FEWEST_BLOCKS, -(-outputs * weight.shards.size // _LARGEST_BLOCK))
    size = -(-outputs // blocks)
    return size + -size % _TILE if size > _TILE else size
