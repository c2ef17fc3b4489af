"""The Gated DeltaNet layer (Yang et al., 2024): linear attention that can overwrite its memory.

Queries, keys and values pass through a short convolution and then the gated delta rule, which
`kernels/delta_rule` spells out. A gated norm and `out_proj` follow.

Value heads are kept as (key_heads, group). A key head's queries, keys and values lie side by side
along one axis, so that each device has whole heads and sends nothing before `out_proj`.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxmodels.kernels.delta_rule.dispatch import delta_rule
from jaxmodels.kernels.delta_rule.interface import DeltaState, DeltaTokens, DeltaValues
from jaxmodels.kernels.dispatch import platform_of
from jaxmodels.kernels.platform import Platform
from jaxmodels.layers.causal_convolution import CausalConvolution
from jaxmodels.layers.context import Context
from jaxmodels.layers.feed_forward import Hidden, activate
from jaxmodels.layers.linear import Linear
from jaxmodels.layers.norms import GatedRMSNorm
from jaxmodels.layers.state.base import BlockCache
from jaxmodels.layers.state.per_sequence import Chunk, SequenceState
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import Builder

# For `CheckpointNames.fused`. Files have all the heads' queries, then all keys, then all values.
FUSED_PROJECTION = {"in_proj_qkv": ("delta_q", "delta_k", "delta_v")}
FUSED_CONVOLUTION = {"conv1d": ("conv_q", "conv_k", "conv_v")}


class DeltaInputs(NamedTuple):
    """What `GatedDeltaNet.project` makes of the stream."""

    qkv: Float[Array, "batch seq key_heads channels"]  # before the convolution
    output_gates: DeltaValues
    strength_logits: Float[Array, "batch seq key_heads group"]
    step_logits: Float[Array, "batch seq key_heads group"]  # a longer step decays the state more


class GatedDeltaNet(nnx.Module):
    """Mixes tokens through a matrix for each value head. It also returns the new cache.

    Args:
        make: The builder that `declare` was given.
        width: The model's hidden size.
        num_key_heads: Heads of queries and keys.
        num_value_heads: A multiple of `num_key_heads`.
        key_dim: The channels of each query and key head.
        value_dim: The channels of each value head.
        kernel_size: How many tokens the convolution spans.
        activation: The one after the convolution, by its name in transformers.
        eps: Of the output's norm.
    """

    def __init__(
        self,
        make: Builder,
        width: int,
        *,
        num_key_heads: int,
        num_value_heads: int,
        key_dim: int,
        value_dim: int,
        kernel_size: int,
        activation: str,
        eps: float,
    ) -> None:
        self.layout = make.layout
        # No head meets another before `out_proj`, so they are split as a feed-forward's width is.
        self.key_heads = Axis("mlp", num_key_heads)
        self.group = Axis("channel", num_value_heads // num_key_heads)
        self.key_dim = key_dim
        self.value_dim = value_dim
        self.activation = activation

        embed, value_channels = Axis("embed", width), Axis("head_dim", value_dim)
        value_heads = [self.key_heads, self.group]
        self.declare_projections(make, embed)
        convolved = [self.key_heads, self._qkv_axis(*FUSED_CONVOLUTION["conv1d"])]
        self.conv1d = CausalConvolution(make, convolved, kernel_size, bias=False)
        self.A_log = make.constant(0, value_heads)
        self.dt_bias = make.constant(1, value_heads)
        state_axes = [*value_heads, Axis("head_dim", key_dim), value_channels]
        self.state = SequenceState(make, state_axes, chunk_size=Platform.delta_rule_span)
        self.norm = GatedRMSNorm(make, [value_channels], eps, gate_first=False)
        self.out_proj = Linear(make, [*value_heads, value_channels], [embed], bias=False)

    @jax.named_scope("recurrence")
    def __call__(
        self, x: Hidden, context: Context, cache: BlockCache | None = None
    ) -> tuple[Hidden, BlockCache | None]:
        qkv, output_gates, strength_logits, step_logits = self.project(x)
        qkv, cache = self.conv1d(qkv, context, cache)
        qkv = platform_of(self.layout).elementwise(partial(activate, self.activation), qkv)
        queries, keys, values = jnp.split(qkv, [self.key_dim, 2 * self.key_dim], axis=-1)

        strengths = jax.nn.sigmoid(strength_logits.astype(jnp.float32))
        steps = jax.nn.softplus(step_logits.astype(jnp.float32) + self.dt_bias[...])
        log_decays = -jnp.exp(self.A_log[...].astype(jnp.float32)) * steps

        inputs = queries, keys, values.reshape(output_gates.shape), log_decays, strengths
        outputs, cache = self.state.advance(self._recur, inputs, context, cache)
        return self.out_proj(self.norm(outputs, output_gates)), cache

    def declare_projections(self, make: Builder, embed: Axis) -> None:
        """Make the layers that `project` uses. Override both if files group them otherwise."""
        qkv = self._qkv_axis(*FUSED_PROJECTION["in_proj_qkv"])
        gates = [self.group, Axis("head_dim", self.value_dim)]
        logits = Axis.fused(in_proj_b=self.group.size, in_proj_a=self.group.size)
        self.in_proj_qkv = Linear(make, [embed], [self.key_heads, qkv], bias=False)
        self.in_proj_z = Linear(make, [embed], [self.key_heads, *gates], bias=False)
        self.in_proj_ba = Linear(make, [embed], [self.key_heads, logits], bias=False)

    def project(self, x: Hidden) -> DeltaInputs:
        strength_logits, step_logits = jnp.split(self.in_proj_ba(x), 2, axis=-1)
        return DeltaInputs(self.in_proj_qkv(x), self.in_proj_z(x), strength_logits, step_logits)

    def _qkv_axis(self, queries: str, keys: str, values: str) -> Axis:
        """A key head's channels, given the names of their three parts."""
        value_channels = self.group.size * self.value_dim
        return Axis.fused(**{queries: self.key_dim, keys: self.key_dim, values: value_channels})

    def _recur(
        self, state: DeltaState, inputs: tuple[jax.Array, ...], chunk: Chunk
    ) -> tuple[DeltaState, DeltaValues]:
        tokens = DeltaTokens._make([*inputs, chunk.is_first])
        return delta_rule(self.layout, state, tokens, chunk.lengths)
