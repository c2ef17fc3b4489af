"""The feed-forward sublayer."""

from collections.abc import Callable

import jax
from flax import nnx
from jaxtyping import Array, Float

from jaxmodels.kernels.dispatch import platform_of
from jaxmodels.layers.linear import Linear
from jaxmodels.layers.partial_sums import PartialSum
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import Builder

Hidden = Float[Array, "batch seq embed"]

# By transformers' names. Each maps zero to zero, which is what keeps padding harmless.
ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "relu": jax.nn.relu,
    "relu2": lambda x: jax.nn.relu(x) ** 2,
    "gelu": lambda x: x * (0.5 + 0.5 * jax.lax.erf(x * 0.5**0.5)),
    "gelu_fast": jax.nn.gelu,
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
}


def activate(name: str, x: jax.Array) -> jax.Array:
    """In float32, since GELU takes the difference of nearly equal numbers."""
    return ACTIVATIONS[name](x.astype("float32")).astype(x.dtype)


class FeedForward(nnx.Module):
    """down(activation(up(x)))."""

    def __init__(self, make: Builder, width: int, inner_width: int, *, activation: str) -> None:
        embed, mlp = Axis("embed", width), Axis("mlp", inner_width)
        self.up_proj = Linear(make, [embed], [mlp], bias=True)
        self.down_proj = Linear(make, [mlp], [embed], bias=True)
        self.activation = activation

    @jax.named_scope("feed_forward")
    def __call__(self, x: Hidden) -> Hidden:
        return self.down_proj(activate(self.activation, self.up_proj(x)))

    @jax.named_scope("feed_forward")
    def partial(self, x: Hidden) -> PartialSum:
        """The result before its all-reduce, as in `Attention.partial`."""
        return self.down_proj.partial(activate(self.activation, self.up_proj(x)))


class GatedFeedForward(nnx.Module):
    """down(activation(gate(x)) * up(x)), with gate and up in one matmul."""

    def __init__(
        self, make: Builder, width: int, inner_width: int, *, activation: str, bias: bool
    ) -> None:
        embed, mlp = Axis("embed", width), Axis("mlp", inner_width)
        gate_up = Axis.fused(gate_proj=1, up_proj=1)
        self.gate_up_proj = Linear(make, [embed], [mlp, gate_up], bias=bias)
        self.down_proj = Linear(make, [mlp], [embed], bias=bias)
        self.activation, self.layout = activation, make.layout

    @jax.named_scope("feed_forward")
    def __call__(self, x: Hidden) -> Hidden:
        def gated(gate_up: jax.Array) -> jax.Array:
            return activate(self.activation, gate_up[..., 0]) * gate_up[..., 1]

        return self.down_proj(platform_of(self.layout).elementwise(gated, self.gate_up_proj(x)))
