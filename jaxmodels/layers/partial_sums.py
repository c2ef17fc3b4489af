"""Sums over devices that are put off, so that several products share one all-reduce.

    (attention.partial(...)[0] + mlp.partial(x)).total()

Left to itself, XLA turns a sum of two row-parallel products into an all-reduce of both.
"""

from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np

from jaxmodels.kernels.matmul import PartialSums
from jaxmodels.layers.dropout import Dropout
from jaxmodels.sharding.layout import Layout
from jaxmodels.sharding.tokens import sum_into_stream


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PartialSum:
    """A value of shape (batch, seq, out), as each device's term of it and a replicated term."""

    terms: dict[tuple[str, ...], PartialSums]  # by the mesh axes that they are spread over
    replicated: jax.Array | float
    layout: Layout = field(metadata={"static": True})
    dtype: np.dtype = field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return next(iter(self.terms.values())).shape[1:]

    def __add__(self, other: "PartialSum | jax.Array") -> "PartialSum":
        if not isinstance(other, PartialSum):
            return replace(self, replicated=self.replicated + other)
        terms = dict(self.terms)
        for mesh_axes, term in other.terms.items():
            terms[mesh_axes] = terms[mesh_axes] + term if mesh_axes in terms else term
        return replace(self, terms=terms, replicated=self.replicated + other.replicated)

    def __mul__(self, scale: jax.Array) -> "PartialSum":
        terms = {axes: term * scale.astype(term.dtype) for axes, term in self.terms.items()}
        return replace(self, terms=terms, replicated=self.replicated * scale)

    def dropped(self, dropout: Dropout) -> "PartialSum":
        """After dropout, which treats every term alike and so needs no all-reduce first."""
        return self * dropout(jnp.ones(self.shape, self.dtype)) if dropout.is_on else self

    def total(self) -> jax.Array:
        """The value itself, after the all-reduce."""
        reduced = (sum_into_stream(self.layout, term, axes) for axes, term in self.terms.items())
        return jnp.asarray(sum(reduced) + self.replicated, self.dtype)
