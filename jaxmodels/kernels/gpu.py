"""The kernels and sizes for a GPU: XLA, with cuDNN's fused attention."""

from functools import partial

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxmodels.kernels import hopper
from jaxmodels.kernels.attention.cudnn import CudnnAttention, cudnn_decode_attention
from jaxmodels.kernels.attention.interface import FEW_QUERIES, Kernel, Problem
from jaxmodels.kernels.attention.paged import PagedKernel, PagedLayer
from jaxmodels.kernels.attention.split_decode import split_decode_attention
from jaxmodels.kernels.dequantizing import strip_sums
from jaxmodels.kernels.dot import Rows
from jaxmodels.kernels.experts import GroupedMatmul
from jaxmodels.kernels.loops import Loop, padded_loop
from jaxmodels.kernels.platform import PREFILL_CHUNK, Platform, Shapes
from jaxmodels.quantization.format import Quantized

_DECODE_SEGMENT = 256  # slots
_MOST_FLOAT32_PARAMETERS = 2 * 10**9  # half of the 16 GiB that GPUs before Ampere usually have


class Gpu(Platform):
    batches_experts = True
    memory_advice = "JAX takes 75% of a GPU, unless XLA_CLIENT_MEM_FRACTION says otherwise."

    @property
    def loop(self) -> Loop:
        return padded_loop

    def fused_attention_kernel(self, problem: Problem) -> Kernel | None:
        if problem.scoring.softcap is not None or not self.has_cudnn(
            problem.dtype, problem.head_dim
        ):
            return None
        # JAX checks a wide head against the local GPU, and so refuses it for one that is absent.
        if problem.head_dim > 128 and jax.default_backend() != "gpu":
            return None
        if problem.queries > FEW_QUERIES:
            return CudnnAttention()
        if problem.cache_length and problem.key_dim == problem.value_dim:
            return cudnn_decode_attention
        return None

    def paged_attention_kernel(self, problem: Problem, cached: PagedLayer) -> PagedKernel:
        # All heads share a latent, which is work for matrix products.
        if problem.queries == 1 and not problem.scoring.is_latent and cached.distance_bias is None:
            return partial(split_decode_attention, _DECODE_SEGMENT)
        return super().paged_attention_kernel(problem, cached)

    def quantized_matmul(self, rows: Rows, weight: Quantized) -> Float[Array, "rows out"]:
        if len(rows) == 1 and not weight.is_cast_and_scaled:  # its decoding fuses into the sum
            return strip_sums(rows[0], weight, 1).sum(axis=0, keepdims=True).astype(rows.dtype)
        return super().quantized_matmul(rows, weight)

    def grouped_kernel(self, rows: int, dtype: np.dtype, shapes: Shapes) -> GroupedMatmul | None:
        is_supported = all(hopper.can_multiply(dtype, *shape) for shape in shapes)
        # It holds a result for each choice of each row, where a loop holds a tile's.
        is_suitable = self._generation == 9 and rows <= PREFILL_CHUNK
        return hopper.grouped_matmul if is_suitable and is_supported else None

    def has_cudnn(self, dtype: np.dtype, head_dim: int) -> bool:
        """Its flash attention needs Ampere or later. Only Hopper takes heads wider than 128."""
        generation = self._generation or 0
        widest = 256 if generation == 9 else 128
        return generation >= 8 and dtype.itemsize == 2 and head_dim % 8 == 0 and head_dim <= widest

    def fastest_dtype(self, parameters: int, trained_in: str | None = None) -> tuple[str, str]:
        if self._generation is None or self._generation >= 8:
            return super().fastest_dtype(parameters, trained_in)
        no_bfloat16 = f"the {self.device.kind} has no bfloat16 instructions"
        if trained_in == "float16":
            return "float16", no_bfloat16
        # Other models' activations can pass float16's 65,504.
        if parameters <= _MOST_FLOAT32_PARAMETERS:
            return "float32", f"{no_bfloat16}, and float16 could overflow"
        return "bfloat16", f"float16 could overflow and float32 may not fit, though {no_bfloat16}"

    @property
    def _generation(self) -> int | None:
        """The major compute capability of an NVIDIA GPU. AMD's have names such as "gfx90a"."""
        major = self.device.compute_capability.partition(".")[0]
        return int(major) if major.isdecimal() else None
