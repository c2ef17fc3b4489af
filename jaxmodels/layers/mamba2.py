"""The Mamba-2 layer (Dao and Gu, 2024), which hybrid models have in place of most attention.

One projection gives a gate, an input x for each head, the vectors B and C that write to and read
from the heads' states, and a step size dt for each head. x, B and C go through a short convolution,
and then through the recurrence in `kernels/state_space.py`. A gated norm and a projection follow.

Heads come in groups, which share B, C and the norm. For `tp`, the whole layer is cut into *slices*,
each with some heads of one group and as large a share of that group's B and C. A slice is a whole
group unless the devices need more slices. Then B, C and the norm each take a small all-reduce.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from jaxmodels.kernels.dispatch import platform_of
from jaxmodels.kernels.dot import for_each_token
from jaxmodels.kernels.state_space import CHUNK, Heads, State, Tokens, state_space_in_spans
from jaxmodels.layers.causal_convolution import CausalConvolution
from jaxmodels.layers.context import Context
from jaxmodels.layers.feed_forward import Hidden, activate
from jaxmodels.layers.linear import Linear
from jaxmodels.layers.norms import GatedRMSNorm
from jaxmodels.layers.state.base import BlockCache
from jaxmodels.layers.state.per_sequence import Chunk, SequenceState
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import Builder

# For a family's `CheckpointNames`. In files each part is whole, and here it is cut into slices.
FUSED = {
    "in_proj": ("in_gate", "in_x", "in_b", "in_c", "in_dt"),
    "conv1d": ("conv_x", "conv_b", "conv_c"),
}


class Mamba2(nnx.Module):
    """Mixes tokens through a state of fixed size. It also returns the new cache.

    Args:
        make: The builder that `declare` was given.
        width: The model's hidden size.
        num_heads: A multiple of `num_groups`.
        head_dim: The channels of each head's x.
        num_groups: How many sets of B and C there are.
        state_size: The channels of B, and of C.
        kernel_size: How many tokens the convolution spans.
        activation: After the convolution, by its name in transformers.
        bias: Whether the two projections have biases.
        conv_bias: Whether the convolution has one.
        norm_eps: Of the gated norm.
        dt_limits: The least and the greatest step size.
    """

    def __init__(
        self,
        make: Builder,
        width: int,
        *,
        num_heads: int,
        head_dim: int,
        num_groups: int,
        state_size: int,
        kernel_size: int,
        activation: str,
        bias: bool,
        conv_bias: bool,
        norm_eps: float,
        dt_limits: tuple[float, float],
    ) -> None:
        self.layout = make.layout
        self.num_groups = num_groups
        self.num_slices = _num_slices(num_heads, num_groups, state_size, make.layout.shards("mlp"))
        self.head_dim = head_dim
        self.activation = activation
        self.dt_limits = dt_limits

        embed, slices = Axis("embed", width), Axis("mlp", self.num_slices)
        heads = Axis("channel", num_heads // slices.size)
        inner = [slices, heads, Axis("channel", head_dim)]
        x_size, b_size = heads.size * head_dim, num_groups * state_size // slices.size
        projected = Axis.fused(
            in_gate=x_size, in_x=x_size, in_b=b_size, in_c=b_size, in_dt=heads.size
        )
        convolved = Axis.fused(conv_x=x_size, conv_b=b_size, conv_c=b_size)
        self.projection_cuts = x_size, x_size + convolved.size  # after the gate, and before dt

        self.in_proj = Linear(make, [embed], [slices, projected], bias=bias)
        self.conv1d = CausalConvolution(make, [slices, convolved], kernel_size, bias=conv_bias)
        # New heads start within the paper's ranges: a step of 0.01, and an A of -8.
        self.dt_bias = make.constant(math.log(math.expm1(0.01)), [slices, heads])
        self.A_log = make.constant(math.log(8), [slices, heads])
        self.D = make.constant(1, [slices, heads])
        self.state = SequenceState(make, [*inner, Axis("channel", state_size)], chunk_size=CHUNK)
        self.norm = GatedRMSNorm(make, inner, norm_eps, gate_first=True, groups=num_groups)
        self.out_proj = Linear(make, inner, [embed], bias=bias)

    @jax.named_scope("state_space")
    def __call__(
        self, hidden: Hidden, context: Context, cache: BlockCache | None = None
    ) -> tuple[Hidden, BlockCache | None]:
        gate, x_b_c, dt = jnp.split(self.in_proj(hidden), self.projection_cuts, axis=-1)
        x_b_c, cache = self.conv1d(x_b_c, context, cache)
        x, b_c = jnp.split(activate(self.activation, x_b_c), [gate.shape[-1]], axis=-1)
        x = x.reshape(*dt.shape, self.head_dim)
        B, C = jnp.split(self._of_whole_groups(b_c), 2, axis=-1)
        dt = jax.nn.softplus(dt.astype(jnp.float32) + self.dt_bias[...]).clip(*self.dt_limits)

        y, cache = self.state.advance(self._recur, (x, B, C, dt), context, cache)

        y = y + for_each_token(self.D[...].astype(jnp.float32)[..., None], x) * x
        return self.out_proj(self.norm(y, gate.reshape(x.shape))), cache

    def _recur(
        self, state: State, inputs: tuple[jax.Array, ...], chunk: Chunk
    ) -> tuple[State, Heads]:
        x, B, C, dt = inputs
        is_real = jnp.arange(x.shape[1]) < chunk.lengths[:, None]
        dt = jnp.where(is_real[..., None, None], dt, 0)
        A = -jnp.exp(self.A_log[...].astype(jnp.float32))
        tokens = Tokens(x, B, C, dt, dt * A, chunk.is_first)
        kernel = platform_of(self.layout).state_space_kernel()
        return state_space_in_spans(kernel, self.layout, state, tokens)

    def _of_whole_groups(self, b_c: Float[Array, "batch seq slices shares"]) -> jax.Array:
        """From each slice's share of B and then of C, to all of its group's B and then of its C."""
        batch, seq, padded_slices, _ = b_c.shape
        slices_in_a_group = self.num_slices // self.num_groups
        if slices_in_a_group == 1:
            return b_c
        # Gather (batch, seq, slices, share) on every device. As a sum in which each slice fills
        # its own place, this is an all-reduce like all of tp's.
        is_its_place = np.eye(padded_slices, self.num_slices, dtype=bool)[..., None]
        shares = jax.lax.reduce_sum(jnp.where(is_its_place, b_c[:, :, :, None], 0), (2,))
        shares = self.layout.constrain(shares, "batch", "sequence")

        # Join each group's shares of B, and then of C, to (batch, seq, groups, 2 * state_size).
        shares = shares.reshape(batch, seq, self.num_groups, slices_in_a_group, 2, -1)
        by_group = jax.lax.collapse(shares.swapaxes(3, 4), 3)

        # Each slice picks its group, for (batch, seq, slices, 2 * state_size). For a repeat and a
        # pad, XLA would send more.
        group_of = np.arange(padded_slices) // slices_in_a_group
        is_its_group = (group_of[:, None] == np.arange(self.num_groups))[..., None]
        by_slice = jax.lax.reduce_sum(jnp.where(is_its_group, by_group[:, :, None], 0), (3,))
        return self.layout.constrain(by_slice, "batch", "sequence", "mlp")


def _num_slices(num_heads: int, num_groups: int, state_size: int, devices: int) -> int:
    """Into how many slices to cut the layer: the fewest that give a device the fewest heads."""
    most = math.gcd(num_heads // num_groups, state_size)
    options = [num_groups * cuts for cuts in range(1, most + 1) if most % cuts == 0]
    return min(options, key=lambda slices: -(-slices // devices) * (num_heads // slices))
