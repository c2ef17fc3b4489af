"""The gated delta rule on a CPU, by the C++ kernel in `kernels.native`. It works in float32."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmodels.kernels.delta_rule.interface import (
    DeltaRule,
    DeltaState,
    DeltaTokens,
    DeltaValues,
    unit_length,
)
from jaxmodels.kernels.derivatives import with_own_gradient
from jaxmodels.kernels.native.handlers import call_handler

_Results = tuple[DeltaState, DeltaValues]


class _Inputs(NamedTuple):
    """In the order in which the handlers take them."""

    state: DeltaState
    queries: Float[Array, "batch seq key_heads key_dim"]  # scaled
    keys: Float[Array, "batch seq key_heads key_dim"]  # of length one
    values: DeltaValues
    decays: Float[Array, "batch seq key_heads group"]  # 0 where a document begins
    strengths: Float[Array, "batch seq key_heads group"]


def native_delta_rule(
    instruction_set: str, plain: DeltaRule, state: DeltaState, tokens: DeltaTokens
) -> _Results:
    """A `DeltaRule` with a backward pass. Its other derivatives are those of `plain`."""

    def on_floats(rule: DeltaRule, floats: Sequence[jax.Array], is_first: jax.Array) -> _Results:
        state, *by_token = floats
        return rule(state, DeltaTokens._make([*by_token, is_first]))

    kernel = partial(on_floats, partial(_run, instruction_set))
    *by_token, is_first = tokens
    return with_own_gradient(kernel, partial(on_floats, plain), (state, *by_token), is_first)


def _run(instruction_set: str, state: DeltaState, tokens: DeltaTokens) -> _Results:
    inputs = _Inputs(
        state=state,
        queries=unit_length(tokens.queries) * tokens.keys.shape[-1] ** -0.5,
        keys=unit_length(tokens.keys),
        values=tokens.values.astype(jnp.float32),
        decays=jnp.where(tokens.is_first[..., None, None], 0, jnp.exp(tokens.log_decays)),
        strengths=tokens.strengths,
    )
    state, outputs = _rule(instruction_set, inputs)
    return state, outputs.astype(tokens.values.dtype)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _rule(instruction_set: str, inputs: _Inputs) -> _Results:
    shapes = [inputs.state.shape, inputs.values.shape]
    state, outputs = call_handler("delta_rule", instruction_set, inputs, result_shapes=shapes)
    return state, outputs


def _rule_forward(instruction_set: str, inputs: _Inputs) -> tuple[_Results, _Inputs]:
    return _rule(instruction_set, inputs), inputs


def _rule_backward(instruction_set: str, inputs: _Inputs, given: _Results) -> tuple[_Inputs]:
    shapes = [array.shape for array in inputs]
    arrays = [*inputs, *given]
    gradients = call_handler("delta_gradients", instruction_set, arrays, result_shapes=shapes)
    return (_Inputs._make(gradients),)


_rule.defvjp(_rule_forward, _rule_backward)
