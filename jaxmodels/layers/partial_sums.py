"""Sums over devices that are put off, so that several products share one all-reduce."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jaxmodels.layers.matmul import Shares
from jaxmodels.sharding.layout import Layout


@dataclass(frozen=True)
class PartialSum:
    """A value of shape (batch, seq, out), as each device's share of it and a part that all have.

    Left to itself, XLA turns a sum of two row-parallel products into an all-reduce of both.
    """

    shares: dict[tuple[str, ...], Shares]  # by the mesh axes that they are spread over
    whole: jax.Array | float
    layout: Layout
    dtype: np.dtype

    def __add__(self, other: "PartialSum | jax.Array") -> "PartialSum":
        if not isinstance(other, PartialSum):
            return PartialSum(self.shares, self.whole + other, self.layout, self.dtype)
        shares = self.shares | other.shares
        shares |= {on: self.shares[on] + x for on, x in other.shares.items() if on in self.shares}
        return PartialSum(shares, self.whole + other.whole, self.layout, self.dtype)

    def __mul__(self, scale: jax.Array) -> "PartialSum":
        shares = {on: x * scale.astype(x.dtype) for on, x in self.shares.items()}
        return PartialSum(shares, self.whole * scale, self.layout, self.dtype)

    def total(self) -> jax.Array:
        # Not Array.sum, which would widen 16-bit shares before they are sent.
        sums = (jax.lax.reduce_sum(x, (0,)) for x in self.shares.values())
        total = sum(self.layout.constrain(x, "batch") for x in sums) + self.whole
        return jnp.asarray(total, self.dtype)
