"""The kernels and sizes for a TPU: XLA, with Pallas kernels for attention and the delta rule."""

from functools import partial

import jax.numpy as jnp

from jaxmodels.kernels.attention import tpu_paged
from jaxmodels.kernels.attention.interface import Kernel, Problem
from jaxmodels.kernels.attention.paged import PagedKernel, PagedLayer
from jaxmodels.kernels.delta_rule import tpu as tpu_delta_rule
from jaxmodels.kernels.delta_rule.interface import DeltaRule, DeltaTokens
from jaxmodels.kernels.platform import Platform


class Tpu(Platform):
    decode_key_block = 1024
    page_size = 128  # the kernel keeps every row's table in its small scalar memory
    has_grouped_matmul = True

    def fused_attention_kernel(self, problem: Problem) -> Kernel | None:
        from jaxmodels.kernels.attention.splash import LANES, SplashAttention  # slow to import

        scoring = problem.scoring
        is_supported = (
            problem.queries >= LANES
            # The kernel can't be asked for float32's full precision, and a TPU has no float16.
            and problem.dtype == jnp.bfloat16
            and problem.head_dim <= 2 * LANES
            # The gradient that `fused` gives the log-sum-exp holds only for uncapped scores.
            and not (scoring.returns_log_sum_exp and scoring.softcap is not None)
        )
        return SplashAttention() if is_supported else None

    def paged_attention_kernel(self, problem: Problem, cached: PagedLayer) -> PagedKernel:
        if tpu_paged.can_attend(problem, cached):
            return tpu_paged.tpu_paged_attention
        return super().paged_attention_kernel(problem, cached)

    def delta_rule_kernel(self, tokens: DeltaTokens) -> DeltaRule:
        plain = super().delta_rule_kernel(tokens)
        if tpu_delta_rule.can_run(tokens, self.device.kind):
            return partial(tpu_delta_rule.tokamax_delta_rule, plain)
        return plain
