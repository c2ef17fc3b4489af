"""The one matmul, and the one linear layer."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.layout import Layout, pad_to
from jaxmodels.sharding.parameters import Builder


def precision_for(dtype: jnp.dtype) -> jax.lax.Precision | None:
    """Unless told otherwise, GPUs and TPUs multiply float32 with 10 or 7 bits of mantissa."""
    return jax.lax.Precision.HIGHEST if dtype == jnp.float32 else None


def matmul(
    x: jax.Array, weight: jax.Array, layout: Layout, *, contract: int = 1, dtype: jnp.dtype
) -> jax.Array:
    """Contract the last `contract` axes of `x`, (batch, seq, ...), and `weight`, (*out, *in)."""
    batch, seq = x.shape[:2]
    on_cpu = layout.platform == "cpu"
    if on_cpu and x.dtype == jnp.bfloat16 and seq == 1 and batch <= layout.shards("batch"):
        # XLA's CPU kernel for bfloat16 needs two rows. With one, it widens the whole weight.
        x = pad_to(x, (batch, 2))
    summed = tuple(range(x.ndim - contract, x.ndim)), tuple(range(weight.ndim)[-contract:])
    y = jax.lax.dot_general(
        x,
        weight.astype(x.dtype),
        (summed, ((), ())),
        precision=precision_for(x.dtype),
        # That kernel also needs a float32 result. Elsewhere, one would double the all-reduces.
        preferred_element_type=jnp.float32 if on_cpu else dtype,
    )
    return y[:, :seq].astype(dtype)


class Linear(nnx.Module):
    """Maps (batch, seq, *inputs) to (batch, seq, *outputs).

    The axes decide the parallelism: a split output makes it column-parallel, and a split input
    row-parallel, with one all-reduce.
    """

    def __init__(
        self, make: Builder, inputs: Sequence[Axis], outputs: Sequence[Axis], *, bias: bool
    ) -> None:
        self.weight = make.normal(outputs, inputs)
        self.bias = make.constant(0, outputs) if bias else None
        self.layout = make.layout
        self.contract = len(inputs)

    def __call__(self, x: jax.Array) -> jax.Array:
        y = matmul(x, self.weight[...], self.layout, contract=self.contract, dtype=x.dtype)
        y = self.layout.constrain(y, "batch", None, *self.weight.axes[: -self.contract])
        return y if self.bias is None else y + self.bias[...].astype(y.dtype)
