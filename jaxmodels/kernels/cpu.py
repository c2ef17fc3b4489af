"""A CPU. XLA has no good product of a few rows there, so native kernels serve where they can."""

import math
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxmodels.kernels.attention import Heads, Scoring, triangular_attention
from jaxmodels.kernels.dequantizing import blockwise_dot, strip_sums
from jaxmodels.kernels.derivatives import only_when_evaluated
from jaxmodels.kernels.dot import Matrix, Rows, dot, dot_untransposed, precision_for
from jaxmodels.kernels.experts import Matrices
from jaxmodels.kernels.native import forms as native
from jaxmodels.kernels.native.build import cpu_features, native_kernels
from jaxmodels.kernels.paged import BFLOAT16_BITS, PagedLayer
from jaxmodels.kernels.reference import FEW_ROWS, Platform, T
from jaxmodels.quantization.format import Quantized
from jaxmodels.sharding.memory import host_memory
from jaxmodels.sharding.mesh import CPU_COMPILER_OPTIONS

_NATIVE_ROWS = 256  # the most for which the native kernels take quantized weights and experts
_FLASH_TOKENS = 128  # the fewest on a device that get native attention, as on a TPU


class Cpu(Platform):
    # It is at full speed with few tokens, and padding costs as much as they do.
    prefill_shapes = ((1, 32), (3, 16), (2, 32), (6, 16), (4, 32), (8, 32))
    page_size = 16
    burst_bytes = 2**32  # about a sixth of a second
    paged_key_block = 64
    tokens_per_batch = 512  # it is fastest while a batch's activations fit its cache
    decode_key_block = 64
    query_chunk = 1024  # chunks are computed twice in training, so rows of the usual length are one
    # Where a CPU has AVX-512, LLVM leaves half of it unused unless it is asked.
    compiler_options: ClassVar[Mapping[str, Any]] = CPU_COMPILER_OPTIONS | {
        "xla_cpu_prefer_vector_width": 512
    }
    shares_host_memory = True
    loss_branches = 8
    smallest_expert_tile = 1  # here even a few spare rows take time
    largest_expert_tile = 256

    def matmul(
        self, rows_per_device: int, given: np.dtype, wanted: DTypeLike, shards: tuple[int, int]
    ) -> Callable[[Rows, Matrix], jax.Array]:
        if rows_per_device == 1:
            form = _banded_dot if given == jnp.float32 else _widening_dot
            return partial(few_rows_dot, partial(form, shards=shards))
        if rows_per_device <= FEW_ROWS and given == jnp.float32:
            return partial(few_rows_dot, _weight_first_dot)
        return partial(dot, dtype=jnp.float32)  # the only result that its 16-bit kernel has

    def matmul_kernel(self, rows: int) -> Callable[[Rows, Matrix], jax.Array] | None:
        if rows > FEW_ROWS or not (built := native_kernels()):
            return None
        plain = partial(dot, dtype=jnp.float32)
        return partial(only_when_evaluated, partial(native.matmul, built), plain)

    def experts_kernel(self, rows: int, weights: list[Any]) -> Callable | None:
        is_known = all(map(native.can_multiply, weights))
        if rows > _NATIVE_ROWS or not is_known or not (built := native_kernels()):
            return None
        return partial(native.matmul, built)

    def quantized_matmul(self, rows: Rows, weight: Quantized) -> Float[Array, "rows out"]:
        if (
            len(rows) <= _NATIVE_ROWS
            and native.can_multiply(weight)
            and (built := native_kernels())
        ):
            kernel = partial(native.matmul, built)
            return only_when_evaluated(kernel, _quantized_dot, rows, weight)
        return _quantized_dot(rows, weight)

    def paged_attention(self, q: Heads, cached: PagedLayer, scoring: Scoring) -> Callable:
        if built := native_kernels():
            return partial(native.paged_attention, built)
        return super().paged_attention(q, cached, scoring)

    def causal_attention(
        self, q: Heads, rows_per_device: int, capacity: int, scoring: Scoring
    ) -> Callable | None:
        if not capacity and q.shape[1] >= _FLASH_TOKENS and (built := native_kernels()):
            return partial(native.flash_attention, built)
        if not capacity and 256 < q.shape[1] <= self.query_chunk:
            return partial(triangular_attention, -(-q.shape[1] // 4))  # 5/8 of the scores
        return super().causal_attention(q, rows_per_device, capacity, scoring)

    def attention_of_some_queries(self, q: Heads, scoring: Scoring) -> Callable:
        if q.shape[1] >= _FLASH_TOKENS and (built := native_kernels()):
            return partial(native.attention_of_some_queries, built)
        return super().attention_of_some_queries(q, scoring)

    def gathered_matmul(self, rows: Rows, matrices: Matrices, numbers: jax.Array) -> jax.Array:
        # As in `_widening_dot`, with the gather fused in. It would otherwise copy the matrices.
        if matrices.dtype != rows.dtype:
            return super().gathered_matmul(rows, matrices, numbers)
        strips = math.gcd(8, rows.shape[1])
        x = rows.astype(jnp.float32).reshape(len(rows), 1, strips, -1)
        bits = matrices.view(jnp.uint16) if matrices.dtype.itemsize == 2 else matrices
        own = bits.at[numbers].get(mode="promise_in_bounds").reshape(len(rows), -1, *x.shape[2:])
        folded = sum(x[:, :, i] * own[:, :, i].view(matrices.dtype) for i in range(strips))
        flat = jnp.reshape(folded, (-1, x.shape[3]))
        return _banded_dot(jnp.ones((1, x.shape[3])), flat, (1, 1)).reshape(len(rows), -1)

    def rematerialized(self, backward: Callable, *args: Any) -> Any:
        return _as_a_whole(backward, *args)

    def elementwise(self, function: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
        return _saving_only_the_input(function, x)

    def update_if(self, condition: jax.Array, update: Callable[[T], T], state: T) -> T:
        # Here `where` would hold the old state and the new one at once.
        return jax.lax.cond(condition, update, lambda state: state, state)

    def cache_dtype(self, dtype: np.dtype) -> np.dtype:
        # Before JAX 0.12, XLA converts the whole of a bfloat16 array to write to a part of it.
        is_copied = dtype == jnp.bfloat16 and jax.__version_info__ < (0, 12)
        return np.dtype("float32") if is_copied else dtype

    def page_dtype(self, dtype: np.dtype) -> np.dtype:
        # Pages last, so they mustn't be wider. As integers, every JAX writes to them in place.
        return BFLOAT16_BITS if dtype == jnp.bfloat16 else dtype

    def convolution_dtype(self, dtype: np.dtype) -> np.dtype:
        return np.dtype("float32")  # there is no fast 16-bit convolution

    def fastest_dtype(self, parameters: int, trained_in: str | None = None) -> tuple[str, str]:
        if _has_bfloat16():
            return "bfloat16", "this CPU has instructions for it"
        if 4 * parameters > host_memory() / 2:
            return "bfloat16", "float32 would take over half of this machine's memory"
        return "float32", "this CPU has no bfloat16 instructions"


def _as_a_whole(function: Callable, *args: Any) -> Any:
    """XLA drops barriers here, and then merges whatever is computed again with its first run.

    But it does keep the branch of a conditional apart.
    """

    def never(*args: Any) -> Any:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *args))

    return jax.lax.cond(jax.lax.optimization_barrier(True), function, never, *args)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _saving_only_the_input(function: Callable, x: jax.Array) -> jax.Array:
    """XLA would save each step and each term of `x`, in memory that it maps anew at every call."""
    return function(x)


@_saving_only_the_input.defjvp
def _saving_only_the_input_jvp(function: Callable, primals: tuple, tangents: tuple) -> tuple:
    again = jax.checkpoint(function, prevent_cse=False)
    return jax.jvp(partial(_as_a_whole, again), primals, tangents)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def few_rows_dot(form: Callable, rows: Rows, matrix: Matrix) -> jax.Array:
    """`dot` in one of the forms below, which are where decoding on a CPU spends its time."""
    return form(rows, matrix)


@few_rows_dot.defjvp
def _few_rows_dot_jvp(form: Callable, primals: tuple, tangents: tuple) -> tuple:
    return jax.jvp(partial(dot, dtype=jnp.float32), primals, tangents)


def _banded_dot(rows: Rows, matrix: Matrix, shards: tuple[int, int]) -> jax.Array:
    """For one float32 row. A plain product runs on one core, but a batch of them is spread."""
    count = shards[0] * math.gcd(8, len(matrix) // shards[0])
    bands = matrix.reshape(count, -1, rows.shape[1])
    each = jnp.broadcast_to(rows, (count, *rows.shape))
    y = jax.lax.dot_general(bands, each, (((2,), (2,)), ((0,), (0,))), precision_for(rows.dtype))
    return y.reshape(len(matrix), len(rows)).T


def _weight_first_dot(rows: Rows, matrix: Matrix) -> jax.Array:
    """For a few float32 rows. The kernel repacks its second operand, so that is the small one."""
    return jax.lax.optimization_barrier(dot(matrix, rows, jnp.float32)).T  # or XLA swaps them back


def _widening_dot(rows: Rows, matrix: Matrix, shards: tuple[int, int]) -> jax.Array:
    """For one 16-bit row.

    Left alone, XLA writes out a float32 copy of the weight, or runs a kernel meant for many rows.
    Spelt as a sum of eight strips, the widening and multiplying fuse into one pass over the
    weight, and a product with ones adds up the eighth that is left. More strips don't fuse.
    """
    strips = math.gcd(8, rows.shape[1] // shards[1])
    x = rows.astype(jnp.float32).reshape(len(rows), 1, shards[1], strips, -1)
    bits = matrix.view(jnp.uint16).reshape(len(matrix), shards[1], strips, -1)  # to widen them late
    folded = sum(x[..., i, :] * bits[..., i, :].view(matrix.dtype) for i in range(strips))
    flat = jnp.reshape(folded, (len(rows) * len(matrix), -1))
    return dot(jnp.ones((1, flat.shape[1])), flat, jnp.float32).reshape(len(rows), -1)


def _quantized_dot(rows: Rows, weight: Quantized) -> Float[Array, "rows out"]:
    if len(rows) > 1:
        return blockwise_dot(rows, weight, jnp.float32)
    # A product with ones adds the strips up, four times as fast as a sum does.
    strips = strip_sums(rows[0], weight, 16 if weight.scheme.bits == 8 else 4)
    return dot_untransposed(jnp.ones((1, len(strips))), strips, jnp.float32)


def _has_bfloat16() -> bool:
    with suppress(OSError):
        if sys.platform == "darwin":
            query = ["sysctl", "-n", "hw.optional.arm.FEAT_BF16"]
            return subprocess.run(query, capture_output=True).stdout.strip() == b"1"
    return bool({"avx512_bf16", "amx_bf16", "bf16"} & cpu_features())
