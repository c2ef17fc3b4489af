"""The gated delta rule on a TPU of the sixth generation or later, by tokamax's Pallas kernel.

That is its kernel for Kimi's delta attention, which also takes one decay for a whole head. tokamax
is optional, since it needs Python 3.12.
"""

import re
from functools import cache, partial
from importlib import metadata

import jax
import jax.numpy as jnp

from jaxmodels.kernels.delta_rule.interface import (
    DeltaRule,
    DeltaState,
    DeltaTokens,
    DeltaValues,
    unit_length,
)
from jaxmodels.kernels.derivatives import with_own_gradient
from jaxmodels.sharding.layout import pad_to

_OLDEST_TOKAMAX = (0, 0, 18)
_CHUNK = 64  # tokens
_HEAD_DIM = 128  # a register's lanes
# The log of the decay that begins a document. tokamax's own segments need their number beforehand.
# A lower one would cost the other decays of a chunk their digits, since the kernel adds them up.
_FORGET = -60.0


def can_run(tokens: DeltaTokens, device_kind: str) -> bool:
    """float32 can't have its full precision there, and a short step would be mostly padding."""
    generation = re.search(r"\d+", device_kind)
    return (
        generation is not None
        and int(generation[0]) >= 6
        and tokens.values.dtype == jnp.bfloat16
        and tokens.keys.shape[1] >= _CHUNK
        and tokens.keys.shape[-1] == tokens.values.shape[-1] == _HEAD_DIM
        and _has_tokamax()
    )


def tokamax_delta_rule(
    plain: DeltaRule, state: DeltaState, tokens: DeltaTokens
) -> tuple[DeltaState, DeltaValues]:
    """A `DeltaRule`. The kernel has a gradient, and `plain` serves for other derivatives."""

    def run(
        rule: DeltaRule, inputs: tuple[DeltaState, list[jax.Array]], is_first: jax.Array
    ) -> tuple[DeltaState, DeltaValues]:
        state, by_head = inputs
        return rule(state, DeltaTokens._make([*by_head, is_first]))

    *by_head, is_first = tokens
    inputs = state, by_head
    return with_own_gradient(partial(run, _kernel), partial(run, plain), inputs, is_first)


def _kernel(state: DeltaState, tokens: DeltaTokens) -> tuple[DeltaState, DeltaValues]:
    import tokamax

    batch, seq, _, group, _ = tokens.values.shape

    def heads_first(x: jax.Array) -> jax.Array:
        """To (value heads, batch, seq in whole chunks, ...)."""
        ungrouped = jax.lax.collapse(x, 2, 4)
        return jnp.moveaxis(pad_to(ungrouped, [batch, seq + -seq % _CHUNK]), 2, 0)

    def for_each_value_head(x: jax.Array) -> jax.Array:
        return unit_length(x).astype(x.dtype)[:, :, :, None].repeat(group, axis=3)

    log_decays = jnp.where(tokens.is_first[:, :, None, None], _FORGET, tokens.log_decays)
    with tokamax.config.cross_compile(True):  # the mesh's device needn't be JAX's default one
        outputs, new_state = tokamax.ops.kimi_delta_attention(
            heads_first(for_each_value_head(tokens.queries)),
            heads_first(for_each_value_head(tokens.keys)),
            heads_first(tokens.values),
            heads_first(log_decays[..., None]),
            heads_first(tokens.strengths),
            initial_state=jax.lax.collapse(state, 1, 3)[:, None],
            output_final_state=True,
            per_channel_gate=False,
            chunk_size=_CHUNK,
            implementation="mosaic",
        )
    outputs = jnp.moveaxis(outputs, 0, 2)[:, :seq].reshape(tokens.values.shape)
    return new_state.reshape(state.shape).astype(state.dtype), outputs.astype(tokens.values.dtype)


@cache
def _has_tokamax() -> bool:
    try:
        version = metadata.version("tokamax")
    except metadata.PackageNotFoundError:
        return False
    return tuple(map(int, re.findall(r"\d+", version)[:3])) >= _OLDEST_TOKAMAX
