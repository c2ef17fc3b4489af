"""Products of a few rows, written so that XLA runs them fast on a CPU.

They serve where the native kernels can't. Decoding spends its time here, and each is several times
as fast as the plain product that it equals.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxmodels.kernels.dequantizing import blockwise_dot, strip_sums
from jaxmodels.kernels.dot import Matrix, Rows, dot, dot_untransposed, precision_for
from jaxmodels.kernels.experts import Matrices
from jaxmodels.quantization.format import Quantized

Product = Float[Array, "rows out"]  # in float32
Shards = tuple[int, int]  # how many pieces the mesh cuts a matrix's outputs and its inputs into
Operands = tuple[Rows, Matrix]
_MOST_STRIPS = 8  # XLA doesn't fuse a sum of more
_MOST_BANDS = 8


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def one_row_dot(shards: Shards, rows: Rows, matrix: Matrix) -> Product:
    """For one row on each device."""
    if rows.dtype == jnp.float32:
        return _banded_dot(rows, matrix, shards[0])
    return _widening_dot(rows, matrix, shards[1])


@one_row_dot.defjvp
def _one_row_dot_jvp(
    shards: Shards, primals: Operands, tangents: Operands
) -> tuple[Product, Product]:
    return _plain_jvp(primals, tangents)


@jax.custom_jvp
def few_rows_dot(rows: Rows, matrix: Matrix) -> Product:
    """For float32. XLA's kernel repacks its second operand, so that should be the small one."""
    return jax.lax.optimization_barrier(dot(matrix, rows, jnp.float32)).T  # or XLA swaps them back


@few_rows_dot.defjvp
def _plain_jvp(primals: Operands, tangents: Operands) -> tuple[Product, Product]:
    return jax.jvp(partial(dot, dtype=jnp.float32), primals, tangents)


def quantized_dot(rows: Rows, weight: Quantized) -> Product:
    """For any number of rows."""
    if len(rows) > 1:
        return blockwise_dot(rows, weight, jnp.float32)
    # A product with ones adds the strips up, four times as fast as a sum does.
    strips = strip_sums(rows[0], weight, 16 if weight.scheme.bits == 8 else 4)
    return dot_untransposed(jnp.ones((1, len(strips))), strips, jnp.float32)


def gathered_dot(rows: Rows, matrices: Matrices, numbers: Int[Array, " rows"]) -> Product:
    """Each row times its expert's matrix. As in `_widening_dot`, the gather fuses into the sum."""
    strips = math.gcd(_MOST_STRIPS, rows.shape[1])
    x = rows.astype(jnp.float32).reshape(len(rows), 1, strips, -1)
    bits = matrices.view(jnp.uint16) if matrices.dtype.itemsize == 2 else matrices
    chosen = bits.at[numbers].get(mode="promise_in_bounds").reshape(len(rows), -1, *x.shape[2:])
    folded = sum(x[:, :, i] * chosen[:, :, i].view(matrices.dtype) for i in range(strips))
    terms = jnp.reshape(folded, (-1, x.shape[3]))
    return _banded_dot(jnp.ones((1, x.shape[3])), terms, 1).reshape(len(rows), -1)


def _banded_dot(rows: Rows, matrix: Matrix, output_shards: int) -> Product:
    """For float32. A plain product runs on one core, but a batch of bands is spread over all."""
    count = output_shards * math.gcd(_MOST_BANDS, len(matrix) // output_shards)
    bands = matrix.reshape(count, -1, rows.shape[1])
    repeated_rows = jnp.broadcast_to(rows, (count, *rows.shape))
    dims = ((2,), (2,)), ((0,), (0,))
    products = jax.lax.dot_general(bands, repeated_rows, dims, precision_for(rows.dtype))
    return products.reshape(len(matrix), len(rows)).T


def _widening_dot(rows: Rows, matrix: Matrix, input_shards: int) -> Product:
    """For 16 bits.

    Left alone, XLA writes out a float32 copy of the weight, or runs a kernel meant for many rows.
    Written as a sum of strips of the inputs, the widening and the multiplying fuse into one pass
    over the weight. A product with ones then adds up the one strip's width that is left.
    """
    strips = math.gcd(_MOST_STRIPS, rows.shape[1] // input_shards)
    x = rows.astype(jnp.float32).reshape(len(rows), 1, input_shards, strips, -1)
    # Sliced as integers, the weights aren't widened until they are multiplied.
    bits = matrix.view(jnp.uint16).reshape(len(matrix), input_shards, strips, -1)
    folded = sum(x[..., i, :] * bits[..., i, :].view(matrix.dtype) for i in range(strips))
    terms = jnp.reshape(folded, (len(rows) * len(matrix), -1))
    return dot(jnp.ones((1, terms.shape[1])), terms, jnp.float32).reshape(len(rows), -1)
