"""What a kernel of the gated delta rule takes and returns, on one device."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

# A key head serves a group of value heads, each of which has its own state.
DeltaState = Float[Array, "batch key_heads group key_dim value_dim"]
DeltaValues = Float[Array, "batch seq key_heads group value_dim"]


class DeltaTokens(NamedTuple):
    """What each token brings to the rule. One that is all zeros leaves the state as it is."""

    queries: Float[Array, "batch seq key_heads key_dim"]  # of any length, like the keys
    keys: Float[Array, "batch seq key_heads key_dim"]
    values: DeltaValues
    log_decays: Float[Array, "batch seq key_heads group"]  # float32, and at most 0
    strengths: Float[Array, "batch seq key_heads group"]  # float32, from 0 to 1
    is_first: Bool[Array, "batch seq"]  # whether it begins a document, from a state of zeros


# Returns the float32 state after the last token, and the outputs in the values' dtype.
DeltaRule = Callable[[DeltaState, DeltaTokens], tuple[DeltaState, DeltaValues]]


def unit_length(x: jax.Array) -> jax.Array:
    """Queries or keys as the rule uses them, in float32."""
    wide = x.astype(jnp.float32)
    return wide * jax.lax.rsqrt(jnp.sum(wide * wide, axis=-1, keepdims=True) + 1e-6)
