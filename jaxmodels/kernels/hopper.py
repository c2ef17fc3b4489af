"""The experts' grouped product on a Hopper GPU, by JAX's own Mosaic kernel. It has no gradient."""

import ctypes
import signal
from functools import cache
from importlib import import_module
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmodels.kernels.dot import Rows
from jaxmodels.kernels.experts import Loads, Matrices
from jaxmodels.sharding.layout import pad_to

_TILE = 64  # the rows of Hopper's matrix instruction, and the fewest inputs or outputs of a tile


def can_multiply(dtype: np.dtype, outputs: int, inputs: int) -> bool:
    return dtype in (jnp.bfloat16, jnp.float16) and outputs % _TILE == inputs % _TILE == 0


def grouped_matmul(rows: Rows, matrices: Matrices, loads: Loads) -> Float[Array, "rows out"]:
    """A `GroupedMatmul`, which reads the matrices as they are stored."""
    y: jax.Array = _jax_module().ragged_dot(
        pad_to(rows, [len(rows) + -len(rows) % _TILE]),
        matrices,
        group_sizes=loads.astype(jnp.int32),
        block_m=_TILE,
        block_n=2 * _TILE if matrices.shape[1] % (2 * _TILE) == 0 else _TILE,
        block_k=_TILE,
        max_concurrent_steps=4,
        grid_block_n=1,
        transpose_rhs=True,
    )
    return y[: len(rows)]


@cache
def _jax_module() -> ModuleType:
    """Importing it takes over SIGTERM, on which a run must save. So the old handler is put back."""
    # By C's `sigaction`, since Python's `signal` works only on the main thread.
    sigaction, handler = ctypes.CDLL(None).sigaction, ctypes.create_string_buffer(256)
    sigaction(signal.SIGTERM, None, handler)
    try:
        return import_module("jax.experimental.pallas.ops.gpu.ragged_dot_mgpu")
    finally:
        sigaction(signal.SIGTERM, handler, None)
