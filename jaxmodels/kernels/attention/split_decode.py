"""A GPU's attention in a decode step over a paged cache, in plain XLA and without a loop.

This is flash decoding (Dao et al., 2023). What each row sees is cut into segments of a few pages,
and all rows' segments go into one list, so that a long row doesn't make the short ones cost more.
Each segment gets a softmax of its own, and then a row's are merged.

The products are written as a multiplication and a sum, in float32. XLA fuses the reading of the
pages into those, where for a `dot` it would first write out a copy.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxmodels.kernels.attention.interface import Attended, Heads, KeyValues, Scoring
from jaxmodels.kernels.attention.masks import MASKED, Mask
from jaxmodels.kernels.attention.paged import PagedLayer, VisiblePages
from jaxmodels.kernels.attention.softmax import OnlineSoftmax, soft_cap
from jaxmodels.kernels.loops import Count, with_enough_room

_USUAL_SEGMENTS = 2  # of each row, in the shortest list that is compiled


class _SegmentSoftmaxes(NamedTuple):
    """An unfinished softmax over each segment's keys."""

    top: Float[Array, "segments kv_heads heads 1"]  # the highest score, which weighs 1
    total: Float[Array, "segments kv_heads heads 1"]  # of the weights
    weighted: Float[Array, "segments kv_heads heads value_dim"]  # the values' sum by those weights


@partial(jax.jit, static_argnums=(0, 1))  # so that all the layers share one trace
def split_decode_attention(
    size: int, scoring: Scoring, q: Heads, cached: PagedLayer, mask: Mask
) -> Attended:
    """A `PagedKernel` for one query in each row, with segments of about `size` slots."""
    page_size = cached.table.page_size
    visible = VisiblePages.of(mask, cached.table)
    segment_pages = min(max(size // page_size, 1), visible.most)
    most_in_a_row = -(-visible.most // segment_pages)
    # Each row's segments, and where they start and end in the list.
    counts = -(-visible.counts // segment_pages)
    ends = jnp.cumsum(counts)
    starts = ends - counts

    def attend(list_length: int) -> Attended:
        # Spare entries of the list continue the last row past its end, where it sees nothing.
        entries = jnp.arange(list_length)
        rows = (entries[:, None] >= ends[:-1]).sum(axis=1)
        first_pages = visible.first[rows] + (entries - starts[rows]) * segment_pages
        pages = cached.table.pages_at(rows, first_pages, segment_pages)
        slots = first_pages[:, None] * page_size + jnp.arange(segment_pages * page_size)
        ranges = jax.tree.map(lambda x: x[rows], mask.ranges)
        is_seen = ranges.contain(slots)[:, 0]
        # Without the barrier, the fused products work these out again for every number they read.
        query, pages, is_seen = jax.lax.optimization_barrier((q[rows, 0], pages, is_seen))
        softmaxes = _attend_to_segments(scoring, query, cached.gather(pages, jnp.float32), is_seen)

        places = jnp.arange(min(list_length, most_in_a_row))
        merged = _merge_rows(softmaxes, starts[:, None] + places, places < counts[:, None])
        return merged.result(scoring, q.dtype)

    segments = Count(ends[-1], usual=len(q) * _USUAL_SEGMENTS, most=len(q) * most_in_a_row)
    return with_enough_room(segments, attend)


def _attend_to_segments(
    scoring: Scoring,
    query: Float[Array, "segments kv_heads heads key_dim"],
    kv: KeyValues,
    is_seen: Bool[Array, "segments slots"],
) -> _SegmentSoftmaxes:
    keys = kv.keys[:, :, None].astype(jnp.float32)
    values = kv.values[:, :, None].astype(jnp.float32)
    is_seen = is_seen[:, None, None]
    scores = (query[:, :, :, None].astype(jnp.float32) * keys).sum(axis=-1) * scoring.scale
    scores = jnp.where(is_seen, soft_cap(scores, scoring.softcap), MASKED)
    top = scores.max(axis=-1, keepdims=True)
    weights = jax.lax.optimization_barrier(jnp.exp(scores - top))
    # An unseen slot may hold an earlier request's NaN, which a weight of zero wouldn't hide.
    weighted = (weights[..., None] * values).sum(axis=-2, where=is_seen[..., None])
    total = weights.sum(axis=-1, keepdims=True)
    # The barrier keeps all this from being fused into the merge.
    return jax.lax.optimization_barrier(_SegmentSoftmaxes(top, total, weighted))


def _merge_rows(
    softmaxes: _SegmentSoftmaxes,
    entries: Int[Array, "batch places"],
    is_in_row: Bool[Array, "batch places"],
) -> OnlineSoftmax:
    """Each row reads its `entries` of the list. A scatter would add them up in no fixed order."""
    tops, totals, weighted = (x.at[entries].get(mode="clip") for x in softmaxes)
    is_in_row = is_in_row[:, :, None, None, None]
    top = tops.max(axis=1, where=is_in_row, initial=MASKED)
    shrink = jnp.exp(tops - top[:, None])
    merged = OnlineSoftmax(
        top=top,
        total=(shrink * totals).sum(axis=1, where=is_in_row),
        weighted=(shrink * weighted).sum(axis=1, where=is_in_row),
    )
    return jax.tree.map(lambda x: x[:, :, :, None], merged)  # with an axis for the one query
