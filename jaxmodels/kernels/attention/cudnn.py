"""cuDNN's flash attention, as `jax.nn.dot_product_attention` offers it.

That has no soft cap, no segments and no two-sided window, and it gives the log-sum-exp in the
queries' dtype.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxmodels.kernels.attention.fused import FusedAttention, padded_tokens, written_out
from jaxmodels.kernels.attention.interface import Attended, Heads, Kernel, KeyValues, Scoring
from jaxmodels.kernels.attention.masks import NO_SLOT, KeyRanges, Mask
from jaxmodels.kernels.attention.plain import dense_attention, local_attention, map_query_chunks
from jaxmodels.kernels.derivatives import with_plain_derivatives


class CudnnAttention(FusedAttention):
    """For prefill, encoders and training."""

    @property
    def training_mask_chunk(self) -> int:
        # JAX 0.10 always has cuDNN compute a gradient for the mask, which is as large again.
        return self.mask_chunk // 2 if jax.__version_info__ < (0, 11) else self.mask_chunk

    def banded(self, scoring: Scoring, q: Heads, kv: KeyValues, mask: Mask) -> Attended:
        if mask.pattern.has_two_sided_window:
            # The backward pass with a mask is safest on whole tiles.
            return _on_multiples(
                128, partial(local_attention, self._in_chunks), scoring, q, kv, mask
            )
        if mask.segments is not None:
            return _on_multiples(128, self._in_chunks, scoring, q, kv, mask)
        return _on_multiples(2, _with_built_in_mask, scoring, q, kv, mask)

    def masked(self, scoring: Scoring, q: Heads, kv: KeyValues, mask: Mask) -> Attended:
        return _on_multiples(2, _with_written_mask, scoring, q, kv, mask)

    def _in_chunks(self, scoring: Scoring, q: Heads, kv: KeyValues, mask: Mask) -> Attended:
        @partial(jax.checkpoint, prevent_cse=False)  # or the masks of all the chunks are kept
        def attend_chunk(queries: Heads, ranges: KeyRanges) -> Attended:
            return self.masked(scoring, queries, kv, mask.for_queries(ranges))

        return map_query_chunks(attend_chunk, self.training_mask_chunk, q, mask.ranges)


def cudnn_decode_attention(scoring: Scoring, q: Heads, cached: KeyValues, mask: Mask) -> Attended:
    """A `Kernel` for a few tokens in each row. Only the filled part of the cache is read."""
    kernel = partial(_decode, scoring)
    return with_plain_derivatives(kernel, partial(dense_attention, scoring), q, cached, mask)


def _decode(scoring: Scoring, q: Heads, cached: KeyValues, mask: Mask) -> Attended:
    # With each KV head as a row of its own, the cache is already in the layout that cuDNN reads.
    rows, seq, kv_heads = q.shape[:3]
    queries = jax.lax.collapse(q.swapaxes(1, 2), 0, 2)[:, :, None]
    kv = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2)[:, None], cached)
    for_each_head = partial(jnp.repeat, repeats=kv_heads, axis=0)

    lengths = for_each_head(jnp.minimum(mask.ranges.latest(axis=1) + 1, cached.length))
    reach = mask.pattern.window or mask.pattern.chunk or cached.length
    sees_all_filled_slots = seq == 1 and reach >= cached.length
    is_seen = None if sees_all_filled_slots else for_each_head(written_out(mask, cached.length))
    attended = _call_cudnn(scoring, queries, kv, is_seen=is_seen, key_lengths=lengths)

    def with_heads_in_their_rows(x: jax.Array) -> jax.Array:
        return x.reshape(rows, kv_heads, seq, *x.shape[3:]).swapaxes(1, 2)

    return jax.tree.map(with_heads_in_their_rows, attended)


def _on_multiples(
    multiple: int, kernel: Kernel, scoring: Scoring, q: Heads, kv: KeyValues, mask: Mask
) -> Attended:
    """Call `kernel` on lengths padded to a multiple. The backward pass refuses odd ones."""
    seq = q.shape[1]
    lengths = seq + -seq % multiple, kv.length + -kv.length % multiple
    attended = kernel(scoring, *padded_tokens(q, kv, mask, *lengths))
    return jax.tree.map(lambda x: x[:, :seq], attended)


def _with_built_in_mask(scoring: Scoring, q: Heads, kv: KeyValues, mask: Mask) -> Attended:
    if mask.pattern.is_causal:  # which hides the padding, since that comes last
        return _call_cudnn(scoring, q, kv, is_causal=True, window=mask.pattern.window)
    real_keys = (mask.slots_of_keys(kv.length) != NO_SLOT).sum(axis=1, dtype=jnp.int32)
    lengths = jnp.maximum(real_keys, 1)
    return _call_cudnn(scoring, q, _zeroed_after(kv, lengths), key_lengths=lengths)


def _with_written_mask(scoring: Scoring, q: Heads, kv: KeyValues, mask: Mask) -> Attended:
    is_seen = written_out(mask, kv.length)
    indices = jnp.arange(kv.length, dtype=jnp.int32)
    lengths = jnp.where(is_seen.any(axis=1), indices, 0).max(axis=1) + 1
    return _call_cudnn(scoring, q, _zeroed_after(kv, lengths), is_seen=is_seen, key_lengths=lengths)


def _zeroed_after(kv: KeyValues, lengths: Int[Array, " batch"]) -> KeyValues:
    """cuDNN skips the keys past a row's length, and leaves their gradients undefined."""
    is_read = (jnp.arange(kv.length) < lengths[:, None])[:, None, :, None]
    return jax.tree.map(lambda x: jnp.where(is_read, x, 0), kv)


def _call_cudnn(
    scoring: Scoring,
    q: Heads,
    kv: KeyValues,
    *,
    is_causal: bool = False,
    window: int | None = None,
    is_seen: Bool[Array, "batch seq keys"] | None = None,
    key_lengths: Int[Array, " batch"] | None = None,
) -> Attended:
    attend = partial(
        jax.nn.dot_product_attention,
        jax.lax.collapse(q, 2, 4),
        kv.keys.swapaxes(1, 2),
        kv.values.swapaxes(1, 2),
        mask=None if is_seen is None else is_seen[:, None],
        scale=scoring.scale,
        is_causal=is_causal,
        key_value_seq_lengths=key_lengths,
        local_window_size=None if window is None else (window - 1, 0),
        implementation="cudnn",
    )
    if not scoring.returns_log_sum_exp:
        return Attended(attend().reshape(q.shape))
    values, log_sum_exp = attend(return_residual=True)
    return Attended(values.reshape(q.shape), log_sum_exp.astype(jnp.float32).reshape(q.shape[:-1]))
