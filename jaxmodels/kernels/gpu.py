"""XLA on a GPU, with cuDNN's fused attention."""

from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxmodels.kernels.attention import FEW_QUERIES, Heads, Scoring
from jaxmodels.kernels.cudnn import CudnnAttention, cudnn_decode_attention
from jaxmodels.kernels.dequantizing import strip_sums
from jaxmodels.kernels.dot import Rows
from jaxmodels.kernels.paged import PagedLayer
from jaxmodels.kernels.pallas_paged import gpu_paged_attention
from jaxmodels.kernels.reference import Platform
from jaxmodels.quantization.format import Quantized


class Gpu(Platform):
    decode_key_block = 8192  # large, since each turn of a loop waits for the host
    memory_advice = "JAX takes 75% of a GPU, unless XLA_PYTHON_CLIENT_MEM_FRACTION says otherwise."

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
        # Triton needs Ampere or later, and would multiply float32 with ten bits of mantissa.
        is_compiled = (self._generation or 0) >= 8 and q.dtype.itemsize == 2
        is_plain = q.shape[1] == 1 and scoring.window is None and cached.layer is None
        if is_compiled and is_plain and q.shape[-1] in (16, 32, 64, 128, 256):
            return gpu_paged_attention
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

    def fastest_dtype(self, parameters: int) -> tuple[str, str]:
        if self._generation is not None and self._generation < 8:
            return "float16", f"the {self.device.kind} has no bfloat16 instructions"
        return super().fastest_dtype(parameters)

    @property
    def _generation(self) -> int | None:
        """The major compute capability of an NVIDIA GPU. AMD's have names such as "gfx90a"."""
        major = self.device.compute_capability.partition(".")[0]
        return int(major) if major.isdecimal() else None
