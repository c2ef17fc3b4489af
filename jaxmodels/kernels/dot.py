"""The plain product of two matrices, at the precision that every product asks for."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

Rows = Float[Array, "rows in"]
Matrix = Float[Array, "out in"]


def dot(rows: Rows, matrix: Matrix, dtype: DTypeLike) -> Float[Array, "rows out"]:
    """`rows @ matrix.T`, summed in `dtype`."""
    over_inputs = (((1,), (1,)), ((), ()))
    return jax.lax.dot_general(rows, matrix, over_inputs, precision_for(rows.dtype), dtype)


def dot_untransposed(rows: Rows, matrix: Float[Array, "in out"], dtype: DTypeLike) -> jax.Array:
    """For a matrix that is stored with its inputs first, as quantized ones are."""
    return jnp.dot(rows, matrix, precision=precision_for(rows.dtype), preferred_element_type=dtype)


def precision_for(dtype: DTypeLike) -> jax.lax.Precision | None:
    """Unless told otherwise, GPUs and TPUs multiply float32 with 10 or 7 bits of mantissa."""
    return jax.lax.Precision.HIGHEST if dtype == jnp.float32 else None


def for_each_token(weight: jax.Array, like: jax.Array) -> jax.Array:
    """`weight` in the shape of `like`, so that its gradient is summed over the batch axis too.

    Implicit broadcasting leaves a batch of one out of that sum. XLA's CPU backend then takes a
    hundred times as long over it.
    """
    return jnp.broadcast_to(weight, like.shape)


def zeros_after(x: jax.Array, shape: Sequence[int], dtype: DTypeLike) -> jax.Array:
    """Zeros for a loop to add up in, which aren't made before `x` exists.

    XLA would make plain zeros for all layers at once, at the start of the program.
    """
    _, zero = jax.lax.optimization_barrier((x, jnp.zeros((), dtype)))
    return jnp.full(shape, zero)
