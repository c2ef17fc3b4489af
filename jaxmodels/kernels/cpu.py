"""The kernels and sizes for a CPU.

XLA has no good product of a few rows there, and no fused attention. So the native kernels serve
where they can be built, and `cpu_matmul` has what serves without them.
"""

import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxmodels.kernels import cpu_matmul
from jaxmodels.kernels.attention import native as native_attention
from jaxmodels.kernels.attention.interface import Kernel, Problem
from jaxmodels.kernels.attention.paged import PagedKernel, PagedLayer
from jaxmodels.kernels.attention.plain import triangular_attention
from jaxmodels.kernels.delta_rule.interface import DeltaRule, DeltaTokens
from jaxmodels.kernels.delta_rule.native import native_delta_rule
from jaxmodels.kernels.derivatives import PyTree, only_when_evaluated
from jaxmodels.kernels.dot import Rows, dot
from jaxmodels.kernels.experts import Matrices
from jaxmodels.kernels.native import products as native_products
from jaxmodels.kernels.native.build import native_kernels
from jaxmodels.kernels.native.compiling import cpu_features, usable_instruction_sets
from jaxmodels.kernels.paged import BFLOAT16_BITS
from jaxmodels.kernels.platform import (
    FEW_ROWS,
    CompilerOptions,
    ExpertsMatmul,
    Matmul,
    Platform,
    T,
    Weight,
)
from jaxmodels.kernels.state_space import StateSpaceKernel, chunked_state_space
from jaxmodels.quantization.format import Quantized
from jaxmodels.sharding.memory import host_memory
from jaxmodels.sharding.mesh import CPU_COMPILER_OPTIONS

Elementwise = Callable[[jax.Array], jax.Array]

_NATIVE_ROWS = 256  # the most for which the native kernels multiply floats by codes or by experts
_FLASH_TOKENS = 128  # the fewest on a device that get native attention, as on a TPU
_TRIANGULAR_TOKENS = 256  # with more, and no native attention, skipping hidden scores pays
_DELTA_TOKENS = 64  # the fewest in a row that get the native delta rule
_STATE_SPACE_CHUNK = 64  # tokens. The work for each grows with the chunk


class Cpu(Platform):
    # It is at full speed with few tokens, and padding costs as much as they do.
    prefill_shapes = ((1, 32), (3, 16), (2, 32), (6, 16), (4, 32), (8, 32))
    page_size = 16
    multi_step_bytes = 2**32  # about a sixth of a second
    paged_key_block = 64
    tokens_per_batch = 512  # it is fastest while a batch's activations fit its cache
    decode_key_block = 64
    query_chunk = 1024  # chunks are computed twice in training, so rows of the usual length are one
    # Where a CPU has AVX-512, LLVM leaves half of it unused unless it is asked.
    compiler_options: ClassVar[CompilerOptions] = CPU_COMPILER_OPTIONS | {
        "xla_cpu_prefer_vector_width": 512
    }
    shares_host_memory = True
    copies_slices = True
    loss_branches = 8
    smallest_expert_tile = 1  # here even a few spare rows take time
    largest_expert_tile = 256
    delta_rule_chunk = 32
    delta_rule_span = 64  # so that its arrays stay in the cache

    def matmul(
        self, rows_per_device: int, given: np.dtype, wanted: DTypeLike, shards: tuple[int, int]
    ) -> Matmul:
        if rows_per_device == 1:
            return partial(cpu_matmul.one_row_dot, shards)
        if rows_per_device <= FEW_ROWS and given == jnp.float32:
            return cpu_matmul.few_rows_dot
        return partial(dot, dtype=jnp.float32)  # the only result that XLA's 16-bit kernel has

    def matmul_kernel(self, rows: int) -> Matmul | None:
        instruction_set = native_kernels("matmul") if rows <= FEW_ROWS else None
        if instruction_set is None:
            return None
        kernel = partial(native_products.matmul, instruction_set)
        return partial(only_when_evaluated, kernel, partial(dot, dtype=jnp.float32))

    def experts_kernel(self, rows: int, weights: Sequence[Weight]) -> ExpertsMatmul | None:
        # With more rows, the experts go a tile at a time, which bounds their memory.
        return _native_matmul(rows, weights) if rows <= _NATIVE_ROWS else None

    def quantized_matmul(self, rows: Rows, weight: Quantized) -> Float[Array, "rows out"]:
        kernel = _native_matmul(len(rows), [weight])
        if kernel is None:
            return cpu_matmul.quantized_dot(rows, weight)
        return only_when_evaluated(kernel, cpu_matmul.quantized_dot, rows, weight)

    def gathered_matmul(self, rows: Rows, matrices: Matrices, numbers: jax.Array) -> jax.Array:
        if matrices.dtype != rows.dtype:
            return super().gathered_matmul(rows, matrices, numbers)
        return cpu_matmul.gathered_dot(rows, matrices, numbers)

    def fused_attention_kernel(self, problem: Problem) -> Kernel | None:
        if problem.cache_length or problem.queries < _FLASH_TOKENS:
            return None
        instruction_set = native_kernels("flash_attention")
        if instruction_set is None:
            return None
        return partial(native_attention.flash_attention, instruction_set)

    def plain_attention_kernel(self, problem: Problem) -> Kernel:
        is_triangle = problem.is_band and problem.pattern.is_causal and not problem.cache_length
        if is_triangle and _TRIANGULAR_TOKENS < problem.queries <= self.query_chunk:
            return partial(triangular_attention, -(-problem.queries // 4))  # 5/8 of the scores
        return super().plain_attention_kernel(problem)

    def paged_attention_kernel(self, problem: Problem, cached: PagedLayer) -> PagedKernel:
        instruction_set = native_kernels("paged_attention")
        if instruction_set is None:
            return super().paged_attention_kernel(problem, cached)
        return partial(native_attention.paged_attention, instruction_set)

    def delta_rule_kernel(self, tokens: DeltaTokens) -> DeltaRule:
        plain = super().delta_rule_kernel(tokens)
        is_long = tokens.is_first.shape[1] >= _DELTA_TOKENS
        instruction_set = native_kernels("delta_rule") if is_long else None
        if instruction_set is None:
            return plain
        return partial(native_delta_rule, instruction_set, plain)

    def state_space_kernel(self) -> StateSpaceKernel:
        return partial(chunked_state_space, _STATE_SPACE_CHUNK)

    def unfused(self, function: Callable[..., T], *args: PyTree) -> T:
        return _kept_apart(function, *args)

    def rematerialized(self, backward: Callable[..., T], *args: PyTree) -> T:
        return _kept_apart(backward, *args)

    def elementwise(self, function: Elementwise, x: jax.Array) -> jax.Array:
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


def _native_matmul(rows: int, weights: Sequence[Weight]) -> ExpertsMatmul | None:
    """The native product for experts or quantized weights, where it supports them and pays."""
    best = usable_instruction_sets()[0]
    libraries = {native_products.library_for(best, weight) for weight in weights}
    pays = rows <= _NATIVE_ROWS or libraries == {"rounded_matmul"}
    if not (pays and all(map(native_products.can_multiply, weights))):
        return None
    instruction_set = native_kernels(*sorted(libraries))
    return None if instruction_set is None else partial(native_products.matmul, instruction_set)


def _kept_apart(function: Callable[..., T], *args: PyTree) -> T:
    """`function(*args)`, which XLA can't merge with an earlier run of the same operations.

    On a CPU it drops optimization barriers, but it does keep the branch of a conditional apart.
    """

    def never_taken(*args: PyTree) -> T:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *args))

    return jax.lax.cond(jax.lax.optimization_barrier(True), function, never_taken, *args)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _saving_only_the_input(function: Elementwise, x: jax.Array) -> jax.Array:
    """XLA would save each step and each term of `x`, in memory that it maps anew at every call."""
    return function(x)


@_saving_only_the_input.defjvp
def _saving_only_the_input_jvp(
    function: Elementwise, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    recomputed = jax.checkpoint(function, prevent_cse=False)
    return jax.jvp(partial(_kept_apart, recomputed), primals, tangents)


def _has_bfloat16() -> bool:
    with suppress(OSError):
        if sys.platform == "darwin":
            query = ["sysctl", "-n", "hw.optional.arm.FEAT_BF16"]
            return subprocess.run(query, capture_output=True).stdout.strip() == b"1"
    return bool({"avx512_bf16", "amx_bf16", "bf16"} & cpu_features())
