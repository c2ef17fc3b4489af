"""Attention for a caller that changes the scores or the weights, or wants to see them.

No fused kernel allows that. So the scores are written out, for a chunk of queries at a time, and
XLA's partitioner splits the work.
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxmodels.kernels.attention.interface import QUERY_CHUNK, Attended, Heads, KeyValues, Scoring
from jaxmodels.kernels.attention.masks import KeyRanges, Mask
from jaxmodels.kernels.attention.plain import map_query_chunks
from jaxmodels.kernels.attention.softmax import Bias, Scores, as_bias, softmax_attention


@dataclass(frozen=True, kw_only=True)
class ScoreOptions:
    """All that takes the scores themselves."""

    mask: Bias | None = None  # added in place of the described mask
    bias: Bias | None = None  # added beside the mask
    # In its place over an engine's pages, whose kernels take it. `PagedLayer` describes it.
    distance_bias: Float[Array, "kv_heads heads distances"] | None = None
    # Given a chunk's weights and the index of its first query, drops some of them.
    dropout: Callable[[Scores, Int[Array, ""]], Scores] | None = None
    returns_weights: bool = False

    @property
    def is_empty(self) -> bool:
        changes = (self.mask, self.bias, self.dropout)
        return all(change is None for change in changes) and not self.returns_weights


def explicit_attention(
    options: ScoreOptions, scoring: Scoring, q: Heads, kv: KeyValues, mask: Mask
) -> Attended:
    """A `Kernel`, once it has its `options`. Every platform and mesh drops the same weights."""

    def attend_chunk(queries: Heads, per_query: tuple[KeyRanges, jax.Array]) -> Attended:
        ranges, indices = per_query[0], per_query[1][0]
        if options.mask is None:
            bias = as_bias(mask.for_queries(ranges).dense(kv.length))
        else:
            bias = _rows_of(options.mask, indices)
        if options.bias is not None:
            bias += _rows_of(options.bias, indices)

        def drop(weights: Scores) -> Scores:
            return weights if options.dropout is None else options.dropout(weights, indices[0])

        attended = softmax_attention(scoring, queries, kv, bias, drop)
        return attended if options.returns_weights else attended._replace(weights=None)

    batch, seq = q.shape[:2]
    indices = jnp.broadcast_to(jnp.arange(seq), (batch, seq))
    # Without the checkpoint, the backward pass would keep the scores of all the chunks.
    attend = jax.checkpoint(attend_chunk, prevent_cse=False) if seq > QUERY_CHUNK else attend_chunk
    return map_query_chunks(attend, QUERY_CHUNK, q, (mask.ranges, indices))


def _rows_of(bias: Bias, queries: Int[Array, " chunk"]) -> Bias:
    is_for_all = bias.shape[3] in (1, len(queries))
    return bias if is_for_all else bias.take(queries, axis=3, mode="clip")
