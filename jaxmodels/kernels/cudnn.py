"""cuDNN's flash attention, as `jax.nn.dot_product_attention` offers it. That has no soft cap."""

from functools import partial

import jax
import jax.numpy as jnp

from jaxmodels.kernels.attention import (
    Heads,
    KeyValues,
    Scoring,
    TokenSlots,
    dense_attention,
    map_query_chunks,
)
from jaxmodels.kernels.derivatives import with_plain_derivatives
from jaxmodels.kernels.fused import Documents, FusedAttention
from jaxmodels.sharding.layout import pad_to


class CudnnAttention(FusedAttention):
    @property
    def trained_chunk(self) -> int:
        # JAX 0.10 always has cuDNN compute a gradient for the mask, which is as large again.
        return self.masked_chunk // 2 if jax.__version_info__ < (0, 11) else self.masked_chunk

    def causal(self, scoring: Scoring, q: Heads, kv: KeyValues, documents: Documents) -> Heads:
        rows, seq = q.shape[:2]
        # The backward pass refuses an odd length, and with a mask is safest on whole tiles.
        length = seq + -seq % (2 if documents is None else 128)
        q, kv = (
            pad_to(q, [rows, length]),
            KeyValues(*(pad_to(x, [*x.shape[:2], length]) for x in kv)),
        )
        if documents is None:
            window = None if scoring.window is None else (scoring.window - 1, 0)
            return _attend(scoring, q, kv, is_causal=True, local_window_size=window)[:, :seq]

        slots = jnp.broadcast_to(jnp.arange(length), (rows, length))
        tokens = TokenSlots(jnp.ones(slots.shape, bool), slots, pad_to(documents, slots.shape))

        @partial(jax.checkpoint, prevent_cse=False)  # or the masks of all the chunks are kept
        def attend(queries: Heads, own: TokenSlots) -> Heads:
            return self.masked(scoring, queries, kv, own.sees(tokens, scoring.window))

        return map_query_chunks(attend, self.trained_chunk, q, tokens)[:, :seq]

    def masked(self, scoring: Scoring, q: Heads, kv: KeyValues, mask: jax.Array) -> Heads:
        seq, length = q.shape[1], kv.length
        if seq % 2 or length % 2:  # which the backward pass refuses
            q, mask = (jnp.concatenate([x, x[:, : seq % 2]], axis=1) for x in (q, mask))
            kv = KeyValues(*(pad_to(x, [*x.shape[:2], length + length % 2]) for x in kv))
            return self.masked(scoring, q, kv, pad_to(mask, [*q.shape[:2], kv.length]))[:, :seq]
        slots = jnp.arange(length, dtype=jnp.int32)
        lengths = jnp.where(mask.any(axis=1), slots, 0).max(axis=1) + 1
        # cuDNN skips the keys past a row's length, and doesn't define their gradients.
        kv = KeyValues(*(jnp.where((slots < lengths[:, None])[:, None, :, None], x, 0) for x in kv))
        return _attend(scoring, q, kv, mask=mask[:, None], key_value_seq_lengths=lengths)


def cudnn_decode_attention(
    scoring: Scoring, q: Heads, new: KeyValues, cached: KeyValues, tokens: TokenSlots
) -> Heads:
    """For a few tokens in each row. Only the filled part of the cache is read."""
    kernel, plain = partial(_decode, scoring), partial(dense_attention, scoring)
    return with_plain_derivatives(kernel, plain, q, new, cached, tokens)


def _decode(
    scoring: Scoring, q: Heads, new: KeyValues, cached: KeyValues, tokens: TokenSlots
) -> Heads:
    # With each KV head as a row of its own, the cache is already in the layout that cuDNN reads.
    (rows, seq, kv_heads), mask = q.shape[:3], None
    each_head = partial(jnp.repeat, repeats=kv_heads, axis=0)
    if seq > 1 or (scoring.window or cached.length) < cached.length:
        mask = each_head(tokens.causal_mask(jnp.arange(cached.length), scoring.window))[:, None]
    attended = _attend(
        scoring,
        jax.lax.collapse(q.swapaxes(1, 2), 0, 2)[:, :, None],
        KeyValues(*(jax.lax.collapse(x, 0, 2)[:, None] for x in cached)),
        mask=mask,
        key_value_seq_lengths=each_head(jnp.minimum(tokens.slots[:, -1] + 1, cached.length)),
    )
    return attended.reshape(rows, kv_heads, seq, *q.shape[3:]).swapaxes(1, 2)


def _attend(scoring: Scoring, q: Heads, kv: KeyValues, **options: object) -> Heads:
    attended = jax.nn.dot_product_attention(  # type: ignore[call-overload]
        jax.lax.collapse(q, 2, 4),
        *(x.swapaxes(1, 2) for x in kv),
        scale=scoring.scale,
        implementation="cudnn",
        **options,
    )
    return attended.reshape(q.shape)
