"""Normalization layers. Their statistics are float32 whatever the activations are."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import Builder


class RMSNorm(nnx.Module):
    """Scales the last axis to a root mean square of one, and then by a learned weight."""

    def __init__(self, make: Builder, axis: Axis, eps: float) -> None:
        self.weight = make.constant(1, [axis])
        self.eps = eps

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        scale = jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.eps)
        return (wide * scale * self.weight[...]).astype(x.dtype)
