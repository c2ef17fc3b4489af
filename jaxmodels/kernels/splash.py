"""Splash attention, JAX's Pallas kernel for TPUs, which skips the blocks that a mask hides."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from jaxmodels.kernels.attention import Heads, KeyValues, Scoring
from jaxmodels.kernels.fused import Documents, FusedAttention
from jaxmodels.sharding.layout import pad_to

LANES = 128  # of a TPU's vector registers. Lengths and head sizes are padded to multiples of it
_LARGEST_BLOCK = 512
_Tables = dict[str, jax.Array]  # fields of the kernel's MaskInfo


@dataclass(frozen=True)
class SplashAttention(FusedAttention):
    interpret: bool = False  # whether to run as ordinary JAX operations, on any device

    def causal(self, scoring: Scoring, q: Heads, kv: KeyValues, documents: Documents) -> Heads:
        length = _padded_length(kv.length)
        segments = None
        if documents is not None:
            segments = splash.SegmentIds(*[pad_to(documents, [len(q), length])] * 2)
        kernel = self._causal_kernel(scoring, length)
        return _from_kernel(jax.vmap(kernel)(*_to_kernel(scoring, q, kv), segments), q)

    def masked(self, scoring: Scoring, q: Heads, kv: KeyValues, mask: jax.Array) -> Heads:
        def attend_row(row: tuple) -> jax.Array:
            mask, *heads = row
            kernel = self._kernel(scoring, mask[None])  # one mask for all heads
            # Under jit, JAX makes this flag a tracer and then branches on it.
            for name in ("fwd_mask_info", "dq_mask_info", "dkv_mask_info"):
                setattr(kernel, name, getattr(kernel, name)._replace(is_dynamic_mask=True))
            return kernel(*heads)

        mask = pad_to(mask, [len(q), *map(_padded_length, mask.shape[1:])])
        return _from_kernel(jax.lax.map(attend_row, (mask, *_to_kernel(scoring, q, kv))), q)

    def _causal_kernel(self, scoring: Scoring, length: int) -> Any:
        """JAX finds which blocks to skip by evaluating every entry of the mask, on the host.

        That takes minutes for a long row. So it gets one block, from which it keeps the mask's
        formula, and we give it the tables for the whole length.
        """
        block = min(length, _LARGEST_BLOCK)
        mask: Any = splash.CausalMask((block, block))
        if scoring.window is not None:
            mask = splash.LocalMask((block, block), (scoring.window - 1, 0), 0)
        kernel = self._kernel(scoring, splash.MultiHeadMask([mask]))  # one mask for all heads
        by_query, by_key = _block_tables(length, block, scoring.window or length)
        kernel.fwd_mask_info = kernel.fwd_mask_info._replace(**by_query)
        kernel.dq_mask_info = kernel.dq_mask_info._replace(**by_query)
        kernel.dkv_mask_info = kernel.dkv_mask_info._replace(**by_key)
        return kernel

    def _kernel(self, scoring: Scoring, mask: Any) -> Any:
        queries, keys = (min(length, _LARGEST_BLOCK) for length in mask.shape[1:])
        blocks = {"block_q": queries, "block_kv": keys}
        blocks |= {f"{name}_{of}": n for name, n in blocks.items() for of in ("dq", "dkv")}
        return splash.make_splash_mha_single_device(
            mask,
            block_sizes=splash.BlockSizes(**blocks),  # type: ignore[arg-type]
            attn_logits_soft_cap=scoring.softcap,
            interpret=self.interpret,
        )


def _block_tables(length: int, block: int, window: int) -> tuple[_Tables, _Tables]:
    """The blocks of keys that each block of queries sees, in rows, and the converse, in columns.

    `data_next` has their numbers. `block_mask` is 1 where some pairs see each other, 2 where all
    do, and 0 for the spare entries, which end a row and start a column.
    """
    count = length // block
    reach = min(-(-(window - 1) // block), count - 1)  # how many blocks a query looks back
    blocks, places = np.arange(count), np.arange(reach + 1)

    def tables(queries: np.ndarray, keys: np.ndarray, numbers: np.ndarray) -> _Tables:
        distance = queries - keys
        is_seen, is_whole = distance >= 0, (distance > 0) & ((distance + 1) * block <= window)
        smallest = np.min_scalar_type(-count)  # since the tables lie in scalar memory
        return {
            "data_next": jnp.asarray(np.where(is_seen, numbers, 0).astype(smallest))[None],
            "block_mask": jnp.asarray(is_seen.astype(np.int8) + is_whole)[None],
            "q_sequence": jnp.arange(length, dtype=jnp.int32),
        }

    keys = np.maximum(blocks - reach, 0)[:, None] + places
    queries = np.minimum(blocks + reach, count - 1) - places[::-1, None]
    return tables(blocks[:, None], keys, keys), tables(queries, blocks, queries)


def _padded_length(length: int) -> int:
    return length + -length % (LANES if length < _LARGEST_BLOCK else _LARGEST_BLOCK)


def _to_kernel(scoring: Scoring, q: Heads, kv: KeyValues) -> list[jax.Array]:
    """As (batch, heads, length, head_dim), padded. The kernel has no scale, so q takes it."""
    scaled = (q.astype(jnp.float32) * scoring.scale).astype(q.dtype)
    flat, width = jax.lax.collapse(scaled, 2, 4).swapaxes(1, 2), q.shape[-1] + -q.shape[-1] % LANES
    return [pad_to(x, [*x.shape[:2], _padded_length(x.shape[2]), width]) for x in (flat, *kv)]


def _from_kernel(attended: jax.Array, q: Heads) -> Heads:
    return attended[:, :, : q.shape[1], : q.shape[-1]].swapaxes(1, 2).reshape(q.shape)
