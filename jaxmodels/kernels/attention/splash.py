"""Splash attention, JAX's Pallas kernel for TPUs, which skips the blocks that a mask hides."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_kernel import (
    SplashAttentionKernel,
)

from jaxmodels.kernels.attention.fused import FusedAttention, padded_tokens, written_out
from jaxmodels.kernels.attention.interface import Attended, Heads, KeyValues, Scoring
from jaxmodels.kernels.attention.masks import NO_SLOT, Mask, Pattern
from jaxmodels.sharding.layout import pad_to

LANES = 128  # of a TPU's vector registers. Lengths and head sizes are padded to multiples of it
_LARGEST_BLOCK = 512
BlockTables = dict[str, jax.Array]  # fields of the kernel's MaskInfo
SplashResult = jax.Array | tuple[jax.Array, tuple[jax.Array]]  # values, perhaps with log-sum-exp


@dataclass(frozen=True)
class SplashAttention(FusedAttention):
    """For prefill, encoders and training."""

    interpret: bool = False  # whether to run as ordinary JAX operations, on any device

    def banded(self, scoring: Scoring, q: Heads, kv: KeyValues, mask: Mask) -> Attended:
        length = _padded_length(kv.length)
        padded_q, kv, mask = padded_tokens(q, kv, mask, length, length)
        kernel = self.band_kernel(scoring, mask.pattern, length)
        result = jax.vmap(kernel)(*_to_splash(scoring, padded_q, kv), _segment_ids(mask, length))
        return _from_splash(result, q)

    def masked(self, scoring: Scoring, q: Heads, kv: KeyValues, mask: Mask) -> Attended:
        def attend_row(row: tuple[jax.Array, ...]) -> SplashResult:
            is_seen, *qkv = row
            kernel = self.kernel(scoring, is_seen[None])  # one mask for all heads
            # Under jit, JAX makes this flag a tracer and then branches on it.
            for name in ("fwd_mask_info", "dq_mask_info", "dkv_mask_info"):
                setattr(kernel, name, getattr(kernel, name)._replace(is_dynamic_mask=True))
            return kernel(*qkv)

        lengths = _padded_length(q.shape[1]), _padded_length(kv.length)
        padded_q, kv, mask = padded_tokens(q, kv, mask, *lengths)
        rows = written_out(mask, kv.length), *_to_splash(scoring, padded_q, kv)
        return _from_splash(jax.lax.map(attend_row, rows), q)

    def band_kernel(self, scoring: Scoring, pattern: Pattern, length: int) -> SplashAttentionKernel:
        """JAX finds which blocks to skip by evaluating every entry of the mask, on the host.

        That takes minutes for a long row. So it gets one block, from which it keeps the mask's
        formula, and we give it the tables for the whole length.
        """
        block = min(length, _LARGEST_BLOCK)
        before = min(pattern.window or length, length) - 1
        after = 0 if pattern.is_causal else before
        formula: splash.Mask = splash.LocalMask((block, block), (before, after), 0)
        if pattern.is_causal and pattern.window is None:
            formula = splash.CausalMask((block, block))
        kernel = self.kernel(scoring, splash.MultiHeadMask([formula]))  # one mask for all heads

        by_query, by_key = _block_tables(length, block, before, after)
        for name, tables in [("fwd", by_query), ("dq", by_query), ("dkv", by_key)]:
            info = getattr(kernel, f"{name}_mask_info")
            setattr(kernel, f"{name}_mask_info", info._replace(**tables))
        return kernel

    def kernel(
        self, scoring: Scoring, mask: splash.MultiHeadMask | jax.Array
    ) -> SplashAttentionKernel:
        """JAX's kernel for one row, with a `mask` of shape (1, seq, keys)."""
        queries, keys = (min(length, _LARGEST_BLOCK) for length in mask.shape[1:])
        block_sizes = splash.BlockSizes(
            block_q=queries,
            block_kv=keys,
            block_q_dq=queries,
            block_kv_dq=keys,
            block_q_dkv=queries,
            block_kv_dkv=keys,
        )
        return splash.make_splash_mha_single_device(
            mask,
            block_sizes=block_sizes,
            save_residuals=scoring.returns_log_sum_exp,
            attn_logits_soft_cap=scoring.softcap,
            interpret=self.interpret,
        )


def _segment_ids(mask: Mask, length: int) -> splash.SegmentIds | None:
    """Causality hides the padding, since that comes last. Without it, padding needs a segment."""
    if mask.pattern.is_causal:
        return None if mask.segments is None else splash.SegmentIds(mask.segments, mask.segments)
    key_slots = mask.slots_of_keys(length)
    segments = jnp.zeros_like(key_slots) if mask.segments is None else mask.segments
    return splash.SegmentIds(q=segments, kv=jnp.where(key_slots == NO_SLOT, -1, segments))


def _block_tables(
    length: int, block: int, before: int, after: int
) -> tuple[BlockTables, BlockTables]:
    """The blocks of keys that each block of queries sees, in rows, and the converse, in columns.

    A query sees `before` keys before it and `after` keys after it. `data_next` has the blocks'
    numbers. `block_mask` is 1 where some pairs see each other, 2 where all do, and 0 for the spare
    entries, which end a row and start a column.
    """
    count = length // block
    blocks_before, blocks_after = -(-before // block), -(-after // block)
    blocks = np.arange(count)
    entries = np.arange(min(blocks_before + 1 + blocks_after, count))

    def tables(queries: np.ndarray, keys: np.ndarray, numbers: np.ndarray) -> BlockTables:
        distance = queries - keys  # in blocks
        exists = (numbers >= 0) & (numbers < count)
        is_seen = exists & (distance <= blocks_before) & (-distance <= blocks_after)
        is_whole = ((distance + 1) * block - 1 <= before) & ((1 - distance) * block - 1 <= after)
        narrowest_dtype = np.min_scalar_type(-count)  # since the tables lie in scalar memory
        return {
            "data_next": jnp.asarray(np.where(is_seen, numbers, 0).astype(narrowest_dtype))[None],
            "block_mask": jnp.asarray(is_seen.astype(np.int8) + (is_seen & is_whole))[None],
            "q_sequence": jnp.arange(length, dtype=jnp.int32),
        }

    keys = np.maximum(blocks - blocks_before, 0)[:, None] + entries
    queries = np.minimum(blocks + blocks_before, count - 1) - entries[::-1, None]
    return tables(blocks[:, None], keys, keys), tables(queries, blocks, queries)


def _padded_length(length: int) -> int:
    return length + -length % (LANES if length < _LARGEST_BLOCK else _LARGEST_BLOCK)


def _to_splash(scoring: Scoring, q: Heads, kv: KeyValues) -> list[jax.Array]:
    """As (batch, heads, length, head_dim), padded. The kernel has no scale, so q takes it."""
    scaled = (q.astype(jnp.float32) * scoring.scale).astype(q.dtype)
    queries = jax.lax.collapse(scaled, 2, 4).swapaxes(1, 2)
    width = q.shape[-1] + -q.shape[-1] % LANES
    return [pad_to(x, [*x.shape[:3], width]) for x in (queries, *kv)]


def _from_splash(result: SplashResult, q: Heads) -> Attended:
    """In the shape of the queries, as they were before any padding."""

    def per_query(x: jax.Array) -> jax.Array:
        return x[:, :, : q.shape[1]].swapaxes(1, 2).reshape(*q.shape[:4], *x.shape[3:])

    if not isinstance(result, tuple):
        return Attended(per_query(result[..., : q.shape[-1]]))
    values, (log_sum_exp,) = result
    return Attended(per_query(values[..., : q.shape[-1]]), per_query(log_sum_exp))
