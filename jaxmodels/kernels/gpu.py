"""XLA on a GPU, with cuDNN's fused attention for prefill and training."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxmodels.kernels.attention import Heads, KeyValues, Scoring, TokenSlots, map_query_chunks
from jaxmodels.kernels.reference import Platform
from jaxmodels.sharding.layout import pad_to

_FEWEST_QUERIES = 32  # cuDNN spreads queries over the GPU, and a decode step has too few


class Gpu(Platform):
    decode_key_block = 8192  # large, since each turn of a loop waits for the host
    memory_advice = "JAX takes 75% of a GPU, unless XLA_PYTHON_CLIENT_MEM_FRACTION says otherwise."

    def causal_attention(
        self, q: Heads, rows_per_device: int, capacity: int, scoring: Scoring
    ) -> Callable | None:
        suits_cudnn = q.shape[1] >= _FEWEST_QUERIES and scoring.softcap is None
        # JAX checks a wide head against the local GPU, and so refuses it for one that is absent.
        suits_cudnn &= q.shape[-1] <= 128 or jax.default_backend() == "gpu"
        if suits_cudnn and self.has_cudnn(q.dtype, q.shape[-1]):
            return cudnn_attention
        return super().causal_attention(q, rows_per_device, capacity, scoring)

    def has_cudnn(self, dtype: np.dtype, head_dim: int) -> bool:
        """Its flash attention needs Ampere or later. Only Hopper takes heads wider than 128."""
        generation = self._generation or 0
        widest = 256 if generation == 9 else 128
        return generation >= 8 and dtype.itemsize == 2 and head_dim % 8 == 0 and head_dim <= widest

    def fastest_dtype(self, parameters: int) -> tuple[str, str]:
        if self._generation is not None and self._generation < 8:
            return "float16", f"the {self.device.kind} has no bfloat16 instructions"
        return super().fastest_dtype(parameters)

    @property
    def _generation(self) -> int | None:
        """The major compute capability of an NVIDIA GPU. AMD's have names such as "gfx90a"."""
        major = self.device.compute_capability.partition(".")[0]
        return int(major) if major.isdecimal() else None


def cudnn_attention(
    scoring: Scoring, q: Heads, new: KeyValues, cached: KeyValues | None, tokens: TokenSlots
) -> Heads:
    fused = partial(jax.nn.dot_product_attention, implementation="cudnn", scale=scoring.scale)
    flat, window = q.reshape(*q.shape[:2], -1, q.shape[-1]), scoring.window

    def prefill_attention() -> jax.Array:
        # With the padding moved last, causality is the whole mask, and half the work is skipped.
        moved = jnp.argsort(~tokens.token_mask, axis=1)[:, :, None, None]
        given = flat, new.keys.swapaxes(1, 2), new.values.swapaxes(1, 2)
        even = len(q), new.length + new.length % 2  # the backward pass refuses an odd length
        attended = fused(
            *(pad_to(jnp.take_along_axis(x, moved, axis=1), even) for x in given),
            is_causal=True,
            local_window_size=None if window is None else (window - 1, 0),
        )
        return jnp.take_along_axis(attended, jnp.argsort(moved, axis=1), axis=1)

    def chunked_prefill_attention(cached: KeyValues) -> jax.Array:
        # cuDNN's causal mask starts at the first key, so a later chunk needs its mask spelt out.
        def attend(queries: jax.Array, own: TokenSlots) -> jax.Array:
            return fused(
                queries,
                cached.keys.swapaxes(1, 2),
                cached.values.swapaxes(1, 2),
                mask=own.causal_mask(jnp.arange(cached.length), window)[:, None],
                key_value_seq_lengths=jnp.minimum(own.slots.max(axis=1) + 1, cached.length),
            )

        return map_query_chunks(attend, Gpu.prefill_chunk, flat, tokens)

    if cached is None:
        return prefill_attention().reshape(q.shape)
    was_empty = (tokens.slots[:, 0] == 0).all()
    later_chunk = partial(chunked_prefill_attention, cached)
    return jax.lax.cond(was_empty, prefill_attention, later_chunk).reshape(q.shape)
