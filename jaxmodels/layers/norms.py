"""Normalization layers. Their statistics are float32 whatever the activations are."""

import math
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxmodels.kernels.dot import for_each_token
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.layout import pad_to
from jaxmodels.sharding.parameters import Builder


class RMSNorm(nnx.Module):
    """Scales the last axis to a root mean square of one, and then by a learned weight.

    Given several axes, it takes that many last ones together. They may be split, if their padding
    is zero. With `zero_centered`, the weight is stored as its difference from one.
    """

    def __init__(
        self, make: Builder, axis: Axis | Sequence[Axis], eps: float, *, zero_centered: bool = False
    ) -> None:
        axes = [axis] if isinstance(axis, Axis) else axis
        self.weight = make.constant(0 if zero_centered else 1, axes)
        self.sizes = tuple(axis.size for axis in axes)  # without padding
        self.eps = eps
        self.zero_centered = zero_centered

    def __call__(self, x: jax.Array) -> jax.Array:
        # Beside an axis of size one, XLA's CPU backend sums the gradient ten times as slowly.
        single = [axis for axis in range(x.ndim - len(self.sizes)) if x.shape[axis] == 1]
        wide = x.squeeze(single).astype(jnp.float32)
        squares = jnp.sum(wide * wide, axis=range(-len(self.sizes), 0), keepdims=True)
        scale = jax.lax.rsqrt(squares / math.prod(self.sizes) + self.eps)
        weight = self.weight[...].astype(jnp.float32)
        if self.zero_centered:
            weight = 1 + weight
        return jnp.expand_dims(wide * scale * weight, single).astype(x.dtype)


def rms_normalize(x: jax.Array, eps: float) -> jax.Array:
    """An RMS norm with no weight, over a last axis that isn't split."""
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(_mean(wide * wide) + eps)).astype(x.dtype)


class GatedRMSNorm(nnx.Module):
    """An RMS norm times the SiLU of a gate, as follows a recurrence. It has the gate's dtype.

    Args:
        make: The builder that `declare` was given.
        axes: The last axes of its input, and those of its weight. The first may be split.
        eps: Added to the mean square.
        gate_first: Whether the gate applies before the norm, and not after it.
        groups: Cuts the first of `axes` into this many equal spans, each normalized alone.
    """

    def __init__(
        self, make: Builder, axes: Sequence[Axis], eps: float, *, gate_first: bool, groups: int = 1
    ) -> None:
        self.weight = make.constant(1, axes)
        self.sizes = tuple(axis.size for axis in axes)  # without padding
        self.eps = eps
        self.gate_first = gate_first
        self.groups = groups

    def __call__(self, x: jax.Array, gate: jax.Array) -> jax.Array:
        wide, opening = x.astype(jnp.float32), jax.nn.silu(gate.astype(jnp.float32))
        if self.gate_first:
            wide *= opening
        mean_square = self._sum_in_groups(wide * wide) / (math.prod(self.sizes) // self.groups)
        weight = for_each_token(self.weight[...].astype(jnp.float32), wide)
        y = wide * jax.lax.rsqrt(mean_square + self.eps) * weight
        return (y if self.gate_first else y * opening).astype(gate.dtype)

    def _sum_in_groups(self, x: jax.Array) -> jax.Array:
        """Each value's sum over its group, in a shape that broadcasts against `x`."""
        first = x.ndim - len(self.sizes)
        if self.groups == 1:
            return x.sum(axis=range(first, x.ndim), keepdims=True)
        sums = x.sum(axis=range(first + 1, x.ndim))
        if self.groups < self.sizes[0]:
            # A reshape would cut across devices and padding. A masked sum is one small all-reduce.
            group_of = np.arange(x.shape[first]) // (self.sizes[0] // self.groups)
            is_member = group_of[:, None] == np.arange(self.groups)
            by_group = jnp.where(is_member, sums[..., None], 0).sum(axis=-2, keepdims=True)
            sums = jnp.where(is_member, by_group, 0).sum(axis=-1)
        return jnp.expand_dims(sums, range(first + 1, x.ndim))


class LayerNorm(nnx.Module):
    """Gives the last axis a mean of zero and a variance of one, then a learned scale and `bias`."""

    def __init__(self, make: Builder, axis: Axis, eps: float, *, bias: bool = True) -> None:
        self.weight = make.constant(1, [axis])
        self.bias = make.constant(0, [axis]) if bias else None
        self.eps = eps

    def __call__(self, x: jax.Array) -> jax.Array:
        size = self.weight.declaration.axes[-1].size  # the statistics leave padding out
        normal = pad_to(normalize(x[..., :size].astype(jnp.float32), self.eps), x.shape)
        y = normal * self.weight[...]
        if self.bias is not None:
            y += self.bias[...]
        return y.astype(x.dtype)


class BatchNorm(nnx.Module):
    """Normalizes each channel by stored statistics, so that no row affects another."""

    def __init__(self, make: Builder, channels: int, *, scale: float = 1) -> None:
        axis = [Axis("channel", channels)]
        self.weight = make.constant(scale, axis)
        self.bias = make.constant(0, axis)
        self.running_mean = make.statistic(0, axis)
        self.running_var = make.statistic(1, axis)

    def __call__(self, x: jax.Array) -> jax.Array:
        mean, variance = jax.lax.stop_gradient((self.running_mean[...], self.running_var[...]))
        scale = self.weight[...] * jax.lax.rsqrt(variance.astype(jnp.float32) + 1e-5)
        return ((x.astype(jnp.float32) - mean) * scale + self.bias[...]).astype(x.dtype)


def _standardize(x: jax.Array, eps: float) -> tuple[jax.Array, jax.Array]:
    # Two passes: mean(x * x) - mean(x) ** 2 loses all its digits when the mean is large.
    centred = x - _mean(x)
    scale = jax.lax.rsqrt(_mean(centred * centred) + eps)
    return centred * scale, scale


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def normalize(x: jax.Array, eps: float) -> jax.Array:
    return _standardize(x, eps)[0]


@normalize.defjvp
def _normalize_jvp(
    eps: float, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """In terms of the result, which the scale's gradient needs anyway, so nothing else is saved."""
    (x,), (dx,) = primals, tangents
    normal, scale = _standardize(x, eps)
    return normal, scale * (dx - _mean(dx) - normal * _mean(normal * dx))


def _mean(x: jax.Array) -> jax.Array:
    return jnp.mean(x, axis=-1, keepdims=True)
