"""XLA on a GPU, with cuDNN's fused attention."""

from collections.abc import Callable
from functools import partial

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxmodels.kernels.attention import FEW_QUERIES, Heads, Scoring
from jaxmodels.kernels.cudnn import CudnnAttention, cudnn_decode_attention
from jaxmodels.kernels.dequantizing import strip_sums
from jaxmodels.kernels.dot import Rows
from jaxmodels.kernels.loops import Loop, padded_loop
from jaxmodels.kernels.paged import PagedLayer
from jaxmodels.kernels.reference import Platform
from jaxmodels.kernels.split_decode import split_decode_attention
from jaxmodels.quantization.format import Quantized

_DECODE_SEGMENT = 256  # slots
_MOST_FLOAT32_PARAMETERS = 2 * 10**9  # half of the 16 GiB that GPUs before Ampere usually have


class Gpu(Platform):
    batches_experts = True
    memory_advice = "JAX takes 75% of a GPU, unless XLA_CLIENT_MEM_FRACTION says otherwise."

    @property
    def loop(self) -> Loop:
        return padded_loop

    def causal_attention(
        self, q: Heads, rows_per_device: int, capacity: int, scoring: Scoring
    ) -> Callable | None:
        # JAX checks a wide head against the local GPU, and so refuses it for one that is absent.
        can_check = q.shape[-1] <= 128 or jax.default_backend() == "gpu"
        if scoring.softcap is None and can_check and self.has_cudnn(q.dtype, q.shape[-1]):
            if q.shape[1] > FEW_QUERIES:
                return CudnnAttention()
            if capacity:
                return cudnn_decode_attention
        return super().causal_attention(q, rows_per_device, capacity, scoring)

    def paged_attention(self, q: Heads, cached: PagedLayer, scoring: Scoring) -> Callable:
        if q.shape[1] == 1:
            return partial(split_decode_attention, _DECODE_SEGMENT)
        return super().paged_attention(q, cached, scoring)

    def quantized_matmul(self, rows: Rows, weight: Quantized) -> Float[Array, "rows out"]:
        if len(rows) == 1 and not weight.is_cast_and_scaled:  # its decoding fuses into the sum
            return strip_sums(rows[0], weight, 1).sum(axis=0, keepdims=True).astype(rows.dtype)
        return super().quantized_matmul(rows, weight)

    def has_cudnn(self, dtype: np.dtype, head_dim: int) -> bool:
        """Its flash attention needs Ampere or later. Only Hopper takes heads wider than 128."""
        generation = self._generation or 0
        widest = 256 if generation == 9 else 128
        return generation >= 8 and dtype.itemsize == 2 and head_dim % 8 == 0 and head_dim <= widest

    def fastest_dtype(self, parameters: int, trained_in: str | None = None) -> tuple[str, str]:
        if self._generation is None or self._generation >= 8:
            return super().fastest_dtype(parameters, trained_in)
        lack = f"the {self.device.kind} has no bfloat16 instructions"
        if trained_in == "float16":
            return "float16", lack
        # Other models' activations can pass float16's 65,504.
        if parameters <= _MOST_FLOAT32_PARAMETERS:
            return "float32", f"{lack}, and float16 could overflow"
        return "bfloat16", f"float16 could overflow and float32 may not fit, though {lack}"

    @property
    def _generation(self) -> int | None:
        """The major compute capability of an NVIDIA GPU. AMD's have names such as "gfx90a"."""
        major = self.device.compute_capability.partition(".")[0]
        return int(major) if major.isdecimal() else None
