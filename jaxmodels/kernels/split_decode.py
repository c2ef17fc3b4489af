"""A GPU's attention in a decode step over a paged cache, in plain XLA and without a loop.

This is flash decoding (Dao et al., 2023). What each row sees is cut into segments of a few pages,
and all rows' segments go into one list, so that a long row doesn't make the short ones cost more.
Each segment gets a softmax of its own, and then a row's are merged.

The products are spelt as a multiplication and a sum, in float32. XLA fuses the reading of the pages
into those, where for a `dot` it would first write out a copy.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxmodels.kernels.attention import MASKED, Heads, KeyValues, Scoring, TokenSlots, soft_cap
from jaxmodels.kernels.loops import Count, with_enough_room
from jaxmodels.kernels.paged import PagedLayer, most_visible_pages, visible_pages

_USUAL_SEGMENTS = 2  # of each row, in the shortest list that is compiled


class _Softmax(NamedTuple):
    """An unfinished softmax over each segment's keys."""

    top: Float[Array, "segments kv_heads heads 1"]  # the highest score, which weighs 1
    total: Float[Array, "segments kv_heads heads 1"]  # of the weights
    weighted: Float[Array, "segments kv_heads heads head_dim"]  # the values' sum by those weights


@partial(jax.jit, static_argnums=(0, 1))  # so that all the layers share one trace
def split_decode_attention(
    size: int, scoring: Scoring, q: Heads, new: KeyValues, cached: PagedLayer, tokens: TokenSlots
) -> Heads:
    """A form of `kernels.paged` for one query in each row, with segments of about `size` slots."""
    page_size, widest = cached.table.page_size, most_visible_pages(scoring, q, cached.table)
    segment_pages = min(max(size // page_size, 1), widest)
    most_in_a_row = -(-widest // segment_pages)
    first_pages, page_counts = visible_pages(scoring, tokens, page_size)
    counts = -(-page_counts // segment_pages)  # each row's segments
    ends = jnp.cumsum(counts)
    starts = ends - counts

    def attend(length: int) -> Heads:
        # Spare entries of the list continue the last row past its end, where it sees nothing.
        entries = jnp.arange(length)
        rows = (entries[:, None] >= ends[:-1]).sum(axis=1)
        first = first_pages[rows] + (entries - starts[rows]) * segment_pages
        pages = cached.table.pages_at(rows, first, segment_pages)
        slots = first[:, None] * page_size + jnp.arange(segment_pages * page_size)
        queries = jax.tree.map(lambda x: x[rows], tokens)
        is_seen = queries.causal_mask(slots, scoring.window)[:, 0]
        # Or the fused products would work these out again for every number that they read.
        query, pages, is_seen = jax.lax.optimization_barrier((q[rows, 0], pages, is_seen))
        softmaxes = _of_segments(scoring, query, cached.gather(pages, jnp.float32), is_seen)

        places = jnp.arange(min(length, most_in_a_row))
        return _merged(softmaxes, starts[:, None] + places, places < counts[:, None])

    count = Count(ends[-1], len(q) * _USUAL_SEGMENTS, len(q) * most_in_a_row)
    return with_enough_room(count, attend)[:, None].astype(q.dtype)


def _of_segments(
    scoring: Scoring,
    query: Float[Array, "segments kv_heads heads head_dim"],
    kv: KeyValues,
    is_seen: Bool[Array, "segments slots"],
) -> _Softmax:
    keys, values = (x[:, :, None].astype(jnp.float32) for x in kv)
    is_seen = is_seen[:, None, None]
    scores = (query[:, :, :, None].astype(jnp.float32) * keys).sum(axis=-1) * scoring.scale
    scores = jnp.where(is_seen, soft_cap(scores, scoring.softcap), MASKED)
    top = scores.max(axis=-1, keepdims=True)
    weights = jax.lax.optimization_barrier(jnp.exp(scores - top))
    # An unseen slot may hold an earlier request's NaN, which a weight of zero wouldn't hide.
    weighted = (weights[..., None] * values).sum(axis=-2, where=is_seen[..., None])
    total = weights.sum(axis=-1, keepdims=True)
    return jax.lax.optimization_barrier(_Softmax(top, total, weighted))  # apart from the merge


def _merged(
    softmaxes: _Softmax, entries: jax.Array, is_own: Bool[Array, "batch places"]
) -> Float[Array, "batch kv_heads heads head_dim"]:
    """Each row reads its `entries` of the list. A scatter would add them up in no fixed order."""
    top, total, weighted = (x.at[entries].get(mode="clip") for x in softmaxes)
    is_own = is_own[:, :, None, None, None]
    shares = jnp.exp(top - top.max(axis=1, keepdims=True, where=is_own, initial=MASKED))
    total, weighted = ((shares * x).sum(axis=1, where=is_own) for x in (total, weighted))
    return weighted / total
