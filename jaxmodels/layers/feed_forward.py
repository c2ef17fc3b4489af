"""The feed-forward sublayers: widen, apply an activation, and project back down.

A variant subclasses one of them and overrides `inner`. Any of them can also be an expert.
"""

from collections.abc import Callable

import jax
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxmodels.kernels.dispatch import platform_of
from jaxmodels.layers.dropout import Dropout, dropout
from jaxmodels.layers.linear import Linear
from jaxmodels.layers.partial_sums import PartialSum
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import Builder

Hidden = Float[Array, "batch seq embed"]
Inner = Float[Array, "batch seq mlp"]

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
    """Apply an activation in float32, since GELU takes the difference of nearly equal numbers."""
    return ACTIVATIONS[name](x.astype("float32")).astype(x.dtype)


class _Sublayer(nnx.Module):
    """What both kinds do with their `inner` values.

    Each has its public methods itself, since `nnx.capture` doesn't see inherited ones.
    """

    down_proj: Linear
    dropout: Dropout | None = None

    def _down(self, inner: Inner, dtype: DTypeLike | None) -> Hidden:
        inner = self._drop(inner)
        return self.down_proj(inner) if dtype is None else self.down_proj(inner, dtype)

    def _drop(self, inner: Inner) -> Inner:
        if self.dropout is None or not self.dropout.is_on:
            return inner
        # Drawn at the true width, so that the mesh's padding doesn't change the draws.
        width = self.down_proj.weight.declaration.axes[-1].size
        shape = (*inner.shape[:2], width)
        return dropout(inner, self.dropout.rate, self.dropout.key, shape, self.dropout.rows)


class FeedForward(_Sublayer):
    """down(activation(up(x))). In training, `dropout` applies to the input of `down_proj`."""

    def __init__(
        self,
        make: Builder,
        width: int,
        inner_width: int,
        *,
        activation: str,
        bias: bool = True,
        dropout: float = 0.0,
    ) -> None:
        embed = Axis("embed", width)
        mlp = Axis("mlp", inner_width)
        self.up_proj = Linear(make, [embed], [mlp], bias=bias)
        self.down_proj = Linear(make, [mlp], [embed], bias=bias)
        if dropout:
            self.dropout = Dropout(dropout)
        self.activation = activation

    @jax.named_scope("feed_forward")
    def __call__(self, x: Hidden, dtype: DTypeLike | None = None) -> Hidden:
        """The result is in `dtype`, or else in that of `x`."""
        return self._down(self.inner(x), None if dtype == x.dtype else dtype)

    @jax.named_scope("feed_forward")
    def partial(self, x: Hidden) -> PartialSum:
        """The result before its all-reduce, as in `Attention.partial`."""
        return self.down_proj.partial(self._drop(self.inner(x)))

    def inner(self, x: Hidden) -> Inner:
        """The input of `down_proj`. An override must act on each channel alone, and keep zeros."""
        return activate(self.activation, self.up_proj(x))


class GatedFeedForward(_Sublayer):
    """down(activation(gate(x)) * up(x)), with gate and up in one matmul.

    In training, `dropout` applies to the input of `down_proj`.
    """

    def __init__(
        self,
        make: Builder,
        width: int,
        inner_width: int,
        *,
        activation: str,
        bias: bool,
        dropout: float = 0.0,
    ) -> None:
        embed = Axis("embed", width)
        mlp = Axis("mlp", inner_width)
        gate_up = Axis.fused(gate_proj=1, up_proj=1)
        self.gate_up_proj = Linear(make, [embed], [mlp, gate_up], bias=bias)
        self.down_proj = Linear(make, [mlp], [embed], bias=bias)
        self.dropout = Dropout(dropout) if dropout else None
        self.activation = activation
        self.layout = make.layout

    @jax.named_scope("feed_forward")
    def __call__(self, x: Hidden, dtype: DTypeLike | None = None) -> Hidden:
        """The result is in `dtype`, or else in that of `x`."""
        return self._down(self.inner(x), None if dtype == x.dtype else dtype)

    @jax.named_scope("feed_forward")
    def partial(self, x: Hidden) -> PartialSum:
        """The result before its all-reduce, as in `Attention.partial`."""
        return self.down_proj.partial(self._drop(self.inner(x)))

    def inner(self, x: Hidden) -> Inner:
        """The input of `down_proj`. An override must act on each channel alone, and keep zeros."""

        def gated(gate_up: Float[Array, "batch seq mlp 2"]) -> Inner:
            wide = gate_up.astype("float32")  # so that the result is rounded only once
            return (activate(self.activation, wide[..., 0]) * wide[..., 1]).astype(gate_up.dtype)

        return platform_of(self.layout).elementwise(gated, self.gate_up_proj(x))


AnyFeedForward = FeedForward | GatedFeedForward
