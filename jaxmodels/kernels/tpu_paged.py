"""JAX's Pallas kernel for TPUs, for one query in each row over a paged cache."""

import math

import jax
import jax.numpy as jnp

from jaxmodels.kernels.attention import Heads, KeyValues, Scoring, TokenSlots
from jaxmodels.kernels.paged import PagedLayer

# The kernel keeps its whole page table in scalar memory. That has 1 MiB since the TPU v4, and the
# table's entries may take half.
MOST_TABLE_ENTRIES = 2**17


def can_attend(scoring: Scoring, q: Heads, cached: PagedLayer) -> bool:
    """Whether the kernel serves these arguments. It has no window, and can't pick a layer."""
    table = cached.table
    sees_all = scoring.window is None or scoring.window >= table.width * table.page_size
    return (
        q.shape[1] == 1
        and q.dtype == jnp.bfloat16
        and q.shape[-1] % 128 == 0
        and sees_all
        and cached.layer is None
        and not cached.is_int8  # the kernel would first widen the scales of the whole pool
        and table.width <= MOST_TABLE_ENTRIES
    )


def tpu_paged_attention(
    scoring: Scoring, q: Heads, new: KeyValues, cached: PagedLayer, tokens: TokenSlots
) -> Heads:
    """One call of the kernel for as many rows as scalar memory has room for."""
    from jax.experimental.pallas.ops.tpu.paged_attention import paged_attention  # slow to import

    scaled = (q.astype(jnp.float32) * scoring.scale).astype(q.dtype)  # the kernel has no scale
    queries = scaled.reshape(len(q), -1, q.shape[-1])
    keys, values = jax.tree.map(lambda x: cached.in_pages(x)[0], cached.pool)
    lengths = jnp.where(tokens.token_mask[:, 0], tokens.slots[:, 0] + 1, 1)  # padding reads a slot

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
    return jnp.concatenate([attend(rows) for rows in groups]).reshape(q.shape)
