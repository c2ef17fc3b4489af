"""Attention on a CPU, by the C++ kernels in `kernels.native`. They work in float32.

Each function here is a kernel once it has the instruction set that `native_kernels` names.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxmodels.kernels.attention.fused import attend_with_own_gradient
from jaxmodels.kernels.attention.interface import Attended, Heads, KeyValues, Scoring
from jaxmodels.kernels.attention.masks import MASKED, Mask
from jaxmodels.kernels.attention.paged import PagedLayer
from jaxmodels.kernels.native.handlers import ABSENT, call_handler
from jaxmodels.kernels.paged import Int8Heads


def paged_attention(
    instruction_set: str, scoring: Scoring, q: Heads, cached: PagedLayer, mask: Mask
) -> Attended:
    """A `PagedKernel` for any pool that a CPU has."""

    def numbers_and_scales(
        stored: jax.Array | Int8Heads,
    ) -> tuple[jax.Array, jax.Array | np.ndarray]:
        return (stored.codes, stored.scales) if isinstance(stored, Int8Heads) else (stored, ABSENT)

    keys, key_scales = numbers_and_scales(cached.pool.keys)
    values, value_scales = numbers_and_scales(cached.pool.values)
    pool = keys, values, key_scales, value_scales
    layer = np.zeros(1, np.int32) if cached.layer is None else cached.layer.astype(jnp.int32)
    bias = ABSENT if cached.distance_bias is None else cached.distance_bias
    ranges = jnp.stack(mask.ranges, axis=-1, dtype=jnp.int32)
    attended, log_sum_exp = call_handler(
        "paged_attention",
        instruction_set,
        [q.astype(jnp.float32), ranges, cached.table.pages, layer, *pool, bias],
        result_shapes=[(*q.shape[:-1], values.shape[-1]), q.shape[:-1]],
        scale=np.float32(scoring.scale),
        softcap=_softcap(scoring),
        page_size=np.int32(cached.table.page_size),
    )
    return Attended(attended.astype(q.dtype), log_sum_exp if scoring.returns_log_sum_exp else None)


def flash_attention(
    instruction_set: str, scoring: Scoring, q: Heads, kv: KeyValues, mask: Mask
) -> Attended:
    """A `Kernel` for any mask, with a backward pass. It skips the keys that no query sees."""
    return attend_with_own_gradient(partial(_attend, instruction_set), scoring, q, kv, mask)


class _FlashInputs(NamedTuple):
    """In the order in which the handlers take them. Each head of a token is a query of its own."""

    queries: Float[Array, "batch kv_heads queries head_dim"]  # scaled
    query_ranges: Int[Array, "batch queries 2"]  # the first and last slot that each sees
    key_ranges: Int[Array, "batch keys 2"]  # each key's slot, twice
    keys: Float[Array, "batch kv_heads keys head_dim"]
    values: Float[Array, "batch kv_heads keys head_dim"]


class _Saved(NamedTuple):
    inputs: _FlashInputs
    attended: Float[Array, "batch kv_heads queries head_dim"]
    softmaxes: Float[Array, "batch kv_heads queries 2"]  # the top score, and 1 / the total weight


_Results = tuple[jax.Array, jax.Array]  # the attended values, and the log-sum-exp


def _attend(
    instruction_set: str, scoring: Scoring, q: Heads, kv: KeyValues, mask: Mask
) -> Attended:
    batch, seq, kv_heads, heads, _ = q.shape
    scaled = q.astype(jnp.float32) * scoring.scale
    key_slots = mask.slots_of_keys(kv.length)
    inputs = _FlashInputs(
        queries=jax.lax.collapse(scaled.swapaxes(1, 2), 2, 4),
        query_ranges=jnp.stack(mask.ranges, axis=-1, dtype=jnp.int32).repeat(heads, axis=1),
        key_ranges=jnp.stack([key_slots, key_slots], axis=-1, dtype=jnp.int32),
        keys=kv.keys.astype(jnp.float32),
        values=kv.values.astype(jnp.float32),
    )
    values, log_sum_exp = (
        x.reshape(batch, kv_heads, seq, heads, *x.shape[3:]).swapaxes(1, 2)
        for x in _flash(instruction_set, scoring, inputs)
    )
    return Attended(values.astype(q.dtype), log_sum_exp if scoring.returns_log_sum_exp else None)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _flash(instruction_set: str, scoring: Scoring, inputs: _FlashInputs) -> _Results:
    return _flash_forward(instruction_set, scoring, inputs)[0]


def _flash_forward(
    instruction_set: str, scoring: Scoring, inputs: _FlashInputs
) -> tuple[_Results, _Saved]:
    attended, softmaxes = call_handler(
        "flash_attention",
        instruction_set,
        inputs,
        result_shapes=[inputs.queries.shape, (*inputs.queries.shape[:3], 2)],
        softcap=_softcap(scoring),
    )
    top, inverse_total = jnp.unstack(softmaxes, axis=-1)
    log_sum_exp = jnp.where(inverse_total == 0, MASKED, top - jnp.log(inverse_total))
    return (attended, log_sum_exp), _Saved(inputs, attended, softmaxes)


def _flash_backward(
    instruction_set: str, scoring: Scoring, saved: _Saved, gradients: _Results
) -> tuple[tuple[jax.Array | None, ...]]:
    inputs = saved.inputs
    attended_grad = gradients[0]
    log_sum_exp_grad = gradients[1] if scoring.returns_log_sum_exp else ABSENT
    queries_grad, keys_grad, values_grad = call_handler(
        "flash_gradients",
        instruction_set,
        [*inputs, saved.attended, saved.softmaxes, attended_grad, log_sum_exp_grad],
        result_shapes=[inputs.queries.shape, inputs.keys.shape, inputs.values.shape],
        softcap=_softcap(scoring),
    )
    return (_FlashInputs._make([queries_grad, None, None, keys_grad, values_grad]),)


_flash.defvjp(_flash_forward, _flash_backward)


def _softcap(scoring: Scoring) -> np.float32:
    return np.float32(scoring.softcap or 0)  # the handlers take 0 for none
