"""XLA on a TPU, with splash attention for prefill and training."""

from collections.abc import Callable

import jax.numpy as jnp

from jaxmodels.kernels import tpu_paged
from jaxmodels.kernels.attention import Heads, Scoring
from jaxmodels.kernels.paged import PagedLayer
from jaxmodels.kernels.reference import Platform


class Tpu(Platform):
    decode_key_block = 1024
    page_size = 128  # the kernel keeps every row's table in its small scalar memory
    has_grouped_matmul = True

    def causal_attention(
        self, q: Heads, rows_per_device: int, capacity: int, scoring: Scoring
    ) -> Callable | None:
        from jaxmodels.kernels.splash import LANES, SplashAttention  # Pallas is slow to import

        # The kernel can't be asked for float32's full precision, and a TPU has no float16.
        if q.shape[1] >= LANES and q.dtype == jnp.bfloat16 and q.shape[-1] <= 2 * LANES:
            return SplashAttention()
        return super().causal_attention(q, rows_per_device, capacity, scoring)

    def paged_attention(self, q: Heads, cached: PagedLayer, scoring: Scoring) -> Callable:
        if tpu_paged.can_attend(scoring, q, cached):
            return tpu_paged.tpu_paged_attention
        return super().paged_attention(q, cached, scoring)
