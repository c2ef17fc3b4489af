"""JAX's Pallas kernels for one query in each row over a paged cache. Neither takes a window."""

import math

import jax
import jax.numpy as jnp

from jaxmodels.kernels.attention import Heads, KeyValues, Scoring, TokenSlots
from jaxmodels.kernels.paged import PagedLayer


def gpu_paged_attention(
    scoring: Scoring,
    q: Heads,
    new: KeyValues,
    cached: PagedLayer,
    tokens: TokenSlots,
    *,
    interpret: bool = False,
) -> Heads:
    from jax.experimental.pallas.ops.gpu.paged_attention import paged_attention  # slow to import

    queries, (keys, values), table, lengths = _operands(scoring, q, cached, tokens)
    scales = []
    if cached.is_int8:
        (keys, values), scales = (keys.codes, values.codes), [keys.scales, values.scales]
    # Splitting a row's keys keeps the GPU busy when rows are few. Triton wants powers of two.
    width = 1 << (table.shape[1] - 1).bit_length()
    attended = paged_attention(
        queries,
        keys,
        values,
        jnp.pad(table, [(0, 0), (0, width - table.shape[1])], "edge"),
        lengths,
        *(each[..., 0] for each in scales),
        pages_per_compute_block=1,
        k_splits=min(width, 64),
        num_warps=4,
        attn_logits_soft_cap=scoring.softcap,
        interpret=interpret,
    )
    return attended.reshape(q.shape)


def tpu_paged_attention(
    scoring: Scoring, q: Heads, new: KeyValues, cached: PagedLayer, tokens: TokenSlots
) -> Heads:
    from jax.experimental.pallas.ops.tpu.paged_attention import paged_attention

    queries, (keys, values), table, lengths = _operands(scoring, q, cached, tokens)
    attended = paged_attention(
        queries,
        keys,
        values,
        lengths,
        table,
        pages_per_compute_block=math.gcd(4, table.shape[1]),
        attn_logits_soft_cap=scoring.softcap,
    )
    return attended.reshape(q.shape)


def _operands(scoring: Scoring, q: Heads, cached: PagedLayer, tokens: TokenSlots) -> tuple:
    """The kernels have no scale, so q takes it. A row of padding reads one slot."""
    scaled = (q.astype(jnp.float32) * scoring.scale).astype(q.dtype)
    pages = jax.tree.map(lambda x: cached.in_pages(x)[0], cached.pool)
    lengths = jnp.where(tokens.token_mask[:, 0], tokens.slots[:, 0] + 1, 1)
    return scaled.reshape(len(q), -1, q.shape[-1]), pages, cached.table.pages[:, 0], lengths
