"""JAX's Pallas kernel for TPUs, for one query in each row over a paged cache."""

import math

import jax
import jax.numpy as jnp

from jaxmodels.kernels.attention.interface import Attended, Heads, Problem, Scoring
from jaxmodels.kernels.attention.masks import Mask
from jaxmodels.kernels.attention.paged import PagedLayer

# The kernel keeps its whole page table in scalar memory. That has 1 MiB since the TPU v4, and the
# table's entries may take half.
MOST_TABLE_ENTRIES = 2**17


def can_attend(problem: Problem, cached: PagedLayer) -> bool:
    """The kernel reads each row from its first slot, and returns only the values."""
    table = cached.table
    reach = problem.pattern.window or problem.pattern.chunk
    sees_whole_row = reach is None or reach >= table.width * table.page_size
    return (
        problem.queries == 1
        and problem.dtype == jnp.bfloat16
        and problem.key_dim == problem.value_dim
        and problem.key_dim % 128 == 0
        and sees_whole_row
        and not problem.scoring.returns_log_sum_exp
        and cached.distance_bias is None
        and cached.layer is None  # it can't pick a layer from a stack
        and not cached.is_int8  # it would first widen the scales of the whole pool
        and table.width <= MOST_TABLE_ENTRIES
    )


def tpu_paged_attention(scoring: Scoring, q: Heads, cached: PagedLayer, mask: Mask) -> Attended:
    """A `PagedKernel`. Each call of JAX's takes as many rows as scalar memory has room for."""
    from jax.experimental.pallas.ops.tpu.paged_attention import paged_attention  # slow to import

    scaled = (q.astype(jnp.float32) * scoring.scale).astype(q.dtype)  # the kernel has no scale
    queries = scaled.reshape(len(q), -1, q.shape[-1])
    keys, values = jax.tree.map(lambda x: cached.in_pages(x)[0], cached.pool)
    lengths = mask.ranges.latest(axis=1) + 1

    def attend(rows: slice) -> jax.Array:
        return paged_attention(
            queries[rows],
            keys,
            values,
            lengths[rows],
            cached.table.pages[rows, 0],
            pages_per_compute_block=math.gcd(4, cached.table.width),
            attn_logits_soft_cap=scoring.softcap,
        )

    rows_at_once = MOST_TABLE_ENTRIES // cached.table.width
    groups = [slice(start, start + rows_at_once) for start in range(0, len(q), rows_at_once)]
    return Attended(jnp.concatenate([attend(rows) for rows in groups]).reshape(q.shape))
