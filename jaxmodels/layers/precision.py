"""The precision that every product asks for."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


def precision_for(dtype: DTypeLike) -> jax.lax.Precision | None:
    """Unless told otherwise, GPUs and TPUs multiply float32 with 10 or 7 bits of mantissa."""
    return jax.lax.Precision.HIGHEST if dtype == jnp.float32 else None
