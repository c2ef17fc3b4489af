"""`Platform`: which kernel computes each operation, and with what sizes.

This class has the plain kernels, which run on any device. A subclass overrides what its device does
better, and its tests compare the two.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxmodels.kernels.attention.fused import FusedAttention
from jaxmodels.kernels.attention.interface import QUERY_CHUNK, Kernel, Problem
from jaxmodels.kernels.attention.paged import (
    PagedKernel,
    PagedLayer,
    blockwise_paged_attention,
    gathered_paged_attention,
)
from jaxmodels.kernels.attention.plain import (
    chunked_blockwise_attention,
    dense_attention,
    local_attention,
    query_chunked_attention,
    skipping_attention,
)
from jaxmodels.kernels.delta_rule.chunked import chunked_delta_rule
from jaxmodels.kernels.delta_rule.interface import DeltaRule, DeltaTokens
from jaxmodels.kernels.dequantizing import blockwise_dot
from jaxmodels.kernels.derivatives import PyTree
from jaxmodels.kernels.dot import Matrix, Rows, dot, dot_untransposed
from jaxmodels.kernels.experts import GroupedMatmul, Matrices, gathered_dot
from jaxmodels.kernels.loops import Loop, exact_loop
from jaxmodels.kernels.state_space import CHUNK, StateSpaceKernel, chunked_state_space
from jaxmodels.quantization.format import Quantized
from jaxmodels.sharding.layout import DeviceType

T = TypeVar("T")
Shapes = tuple[tuple[int, int], ...]
CompilerOptions = Mapping[str, str | int | bool]
Matmul = Callable[[Rows, Matrix], Float[Array, "rows out"]]
Weight = Matrices | Quantized

PREFILL_CHUNK = 2048  # the most tokens of a prompt that are run at once
FEW_ROWS = 64  # a product of no more is bound by reading its weight
PREFILL_KEY_BLOCK = 256  # for that many queries or more, whose scores would fill the memory


class ExpertsMatmul(Protocol):
    """Each row times the matrix of the expert whose number it has."""

    def __call__(
        self, rows: Rows, weight: Weight, numbers: Int[Array, " rows"]
    ) -> Float[Array, "rows out"]: ...


@dataclass(frozen=True)
class Platform:
    """The kernels and sizes that suit one type of device. These serve one that we don't know."""

    device: DeviceType

    # The (rows, tokens) of the engine's prefills. It plans for the largest that has the most rows.
    prefill_shapes: ClassVar[Shapes] = ((1, 128), (1, 512), (4, 128), (1, PREFILL_CHUNK), (16, 128))
    page_size: ClassVar[int] = 64  # tokens
    # A request that decodes alone gets several tokens a step, until it has read this much of the
    # weights. An accelerator has no use for that, since the host works beside it.
    multi_step_bytes: ClassVar[int] = 0
    tokens_per_batch: ClassVar[int] = 16384  # on each device, when encoding or scoring texts
    decode_key_block: ClassVar[int] = 8192  # slots of a cache that a decode step reads at once
    paged_key_block: ClassVar[int] = 512  # slots of each row that are gathered from pages at once
    query_chunk: ClassVar[int] = QUERY_CHUNK  # queries that attend at once where there is no cache
    # How many row counts the loss is compiled for, to skip unlabelled tokens. On an accelerator,
    # choosing among them would stall each step.
    loss_branches: ClassVar[int] = 1
    compiler_options: ClassVar[CompilerOptions | None] = None  # for generation's programs
    has_grouped_matmul: ClassVar[bool] = False  # elsewhere, `ragged_dot` multiplies by every group
    # Whether few rows go through all the experts in one batched product, in place of a loop.
    batches_experts: ClassVar[bool] = False
    smallest_expert_tile: ClassVar[int] = 128  # rows
    largest_expert_tile: ClassVar[int] = 1024
    delta_rule_chunk: ClassVar[int] = 64  # tokens
    delta_rule_span: ClassVar[int] = 512  # tokens, whose chunks are prepared at once
    shares_host_memory: ClassVar[bool] = False
    copies_slices: ClassVar[bool] = False  # whether a scan's slice of a weight is written out
    memory_advice: ClassVar[str] = ""  # for a user whose model doesn't fit

    @property
    def loop(self) -> Loop:
        """How to run a loop whose length depends on the data."""
        return exact_loop

    def matmul(
        self, rows_per_device: int, given: np.dtype, wanted: DTypeLike, shards: tuple[int, int]
    ) -> Matmul:
        """The product of `given` rows and a matrix whose two axes are cut into `shards`.

        Its result is at least as wide as `wanted`.
        """
        return partial(dot, dtype=wanted)  # a wider result would double an all-reduce's bytes

    def matmul_kernel(self, rows: int) -> Matmul | None:
        """A float32 product that beats `matmul`, but that the partitioner can't split."""
        return None

    def experts_kernel(self, rows: int, weights: Sequence[Weight]) -> ExpertsMatmul | None:
        """A `gathered_matmul` that reads each matrix once, and takes quantized ones too."""
        return None

    def grouped_kernel(self, rows: int, dtype: np.dtype, shapes: Shapes) -> GroupedMatmul | None:
        """One without a gradient, for matrices of these (outputs, inputs)."""
        return None

    def quantized_matmul(self, rows: Rows, weight: Quantized) -> Float[Array, "rows out"]:
        """On one device, with its shard of the codes."""
        if weight.is_cast_and_scaled and len(rows) <= FEW_ROWS:
            # An accelerator fuses a bare cast into a product that waits for memory anyway.
            codes, scales = weight.codes[: rows.shape[1]], weight.by_output["scales"]
            y = dot_untransposed(rows, codes.astype(rows.dtype), jnp.float32)
            return (y * scales).astype(rows.dtype)
        return blockwise_dot(rows, weight, rows.dtype)

    def attention_kernel(self, problem: Problem) -> Kernel:
        """For whole rows, with or without a cache."""
        return self.fused_attention_kernel(problem) or self.plain_attention_kernel(problem)

    def context_parallel_kernel(self, problem: Problem) -> Kernel:
        """For a device's part of each row's queries, which may see few of the keys."""
        return self.fused_attention_kernel(problem) or partial(skipping_attention, QUERY_CHUNK)

    def paged_attention_kernel(self, problem: Problem, cached: PagedLayer) -> PagedKernel:
        """For an engine's pool of pages."""
        fused = self.fused_attention_kernel(problem)
        if problem.rows == 1 and isinstance(fused, FusedAttention) and cached.distance_bias is None:
            return partial(gathered_paged_attention, fused)
        return partial(blockwise_paged_attention, self.paged_key_block, loop=self.loop)

    def fused_attention_kernel(self, problem: Problem) -> Kernel | None:
        """One that writes out no scores, if the device has one that supports `problem`."""
        return None

    def plain_attention_kernel(self, problem: Problem) -> Kernel:
        """One in XLA, which supports anything, in memory that is linear in the length."""
        if problem.cache_length:
            block = self.key_block(problem.queries, problem.rows)
            if problem.cache_length <= block:
                return dense_attention
            return partial(chunked_blockwise_attention, PREFILL_CHUNK, block, loop=self.loop)
        if problem.queries <= self.query_chunk:
            return dense_attention
        chunked = partial(query_chunked_attention, self.query_chunk)
        return (
            partial(local_attention, chunked) if problem.pattern.has_two_sided_window else chunked
        )

    def state_space_kernel(self) -> StateSpaceKernel:
        """For Mamba-2's recurrence."""
        return partial(chunked_state_space, CHUNK)

    def delta_rule_kernel(self, tokens: DeltaTokens) -> DeltaRule:
        """For tokens of these shapes and dtypes, on one device."""
        return partial(chunked_delta_rule, self.delta_rule_chunk, self.delta_rule_span)

    def gathered_matmul(self, rows: Rows, matrices: Matrices, numbers: jax.Array) -> jax.Array:
        """Each row times its own expert's matrix, where there are no more rows than experts."""
        return gathered_dot(rows, matrices, numbers)

    def expert_tile(self, rows: int, usual_load: float) -> int:
        """How many rows `tiled_experts` takes at once. An expert's last tile is partly empty."""
        size = 2 ** math.ceil(math.log2(max(usual_load, 1)))
        return min(max(size, self.smallest_expert_tile), self.largest_expert_tile, rows)

    def key_block(self, queries: int, rows_per_device: int) -> int:
        """How many slots of a cache `blockwise_attention` reads at once."""
        if queries >= PREFILL_KEY_BLOCK:
            return PREFILL_KEY_BLOCK
        # A block is copied out of the cache. For several rows, spare keys cost less than that.
        return max(self.decode_key_block, queries, 256 if rows_per_device > 1 else 0)

    def unfused(self, function: Callable[..., T], *args: PyTree) -> T:
        """`function(*args)`, with its arguments and results in memory where fusing would hurt."""
        return function(*args)

    def rematerialized(self, backward: Callable[..., T], *args: PyTree) -> T:
        """Call `backward` as a whole, apart from the first forward pass and from other blocks."""
        # Without the outer barrier, weights' gradients are put off and all that they need is kept.
        return jax.lax.optimization_barrier(backward(*jax.lax.optimization_barrier(args)))

    def elementwise(self, function: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
        """`function(x)`, which is cheap enough to compute again for its gradient."""
        return function(x)

    def update_if(self, condition: jax.Array, update: Callable[[T], T], state: T) -> T:
        """`update(state)` or `state`, in the memory that `state` has."""
        # The choice fuses into each array's update. A branch would copy what it is given.
        return jax.tree.map(partial(jnp.where, condition), update(state), state)

    def cache_dtype(self, dtype: np.dtype) -> np.dtype:
        """What a `Cache` keeps keys and values of `dtype` in. It holds each of them exactly."""
        return dtype

    def page_dtype(self, dtype: np.dtype) -> np.dtype:
        """The same for an engine's pages, which no gradient passes through."""
        return dtype

    def convolution_dtype(self, dtype: np.dtype) -> np.dtype:
        """What a convolution of `dtype` is computed in."""
        return dtype

    def fastest_dtype(self, parameters: int, trained_in: str | None = None) -> tuple[str, str]:
        """The dtype to run a model of this size in, and why. `trained_in` is its checkpoint's."""
        return "bfloat16", f"the {self.device.kind} is fast at it"
