"""The gated delta rule on any mesh. Each device runs a kernel on its own rows and heads."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxmodels.kernels.delta_rule.interface import DeltaState, DeltaTokens, DeltaValues
from jaxmodels.kernels.dispatch import platform_of
from jaxmodels.sharding.layout import Layout


def delta_rule(
    layout: Layout, state: DeltaState, tokens: DeltaTokens, lengths: Int[Array, " batch"]
) -> tuple[DeltaState, DeltaValues]:
    """The state after each row's first `lengths` tokens, and the outputs.

    The key heads are split as "mlp" is. Under `cp`, every device takes the whole of a row.
    """
    platform = platform_of(layout)

    def on_device(
        state: DeltaState, lengths: jax.Array, is_first: jax.Array, by_head: list[jax.Array]
    ) -> tuple[jax.Array, DeltaValues]:
        is_real = jnp.arange(is_first.shape[1]) < lengths[:, None]
        zeroed = [jnp.where(jnp.expand_dims(is_real, range(2, x.ndim)), x, 0) for x in by_head]
        tokens = DeltaTokens._make([*zeroed, is_first])
        state, outputs = platform.delta_rule_kernel(tokens)(state, tokens)
        return state[:, None], outputs  # both are now split along the same axes

    rows = layout.if_even("batch", len(state))
    heads = rows, None, "mlp"
    run = layout.on_each_device(on_device, [(rows, "mlp"), (rows,), (rows,), heads], heads)
    *by_head, is_first = tokens
    state, outputs = run(state, lengths, is_first, by_head)
    return state[:, 0], outputs
