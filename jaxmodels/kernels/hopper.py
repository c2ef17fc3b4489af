"""The experts' grouped product on a Hopper GPU, by JAX's own Mosaic kernel. It has no gradient."""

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
    from jax.experimental.pallas.ops.gpu import ragged_dot_mgpu  # slow to import

    y: jax.Array = ragged_dot_mgpu.ragged_dot(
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
