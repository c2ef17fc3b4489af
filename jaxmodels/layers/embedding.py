"""The embedding matrix, split by rows."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxmodels.kernels.lookup import look_up
from jaxmodels.kernels.matmul import matmul
from jaxmodels.sharding.axes import Axis, gathered
from jaxmodels.sharding.parameters import Builder, Role
from jaxmodels.sharding.tokens import constrain_stream


class Embedding(nnx.Module):
    """A vector for each of `rows`. The row `padding_idx` gets no gradient from lookups."""

    def __init__(
        self, make: Builder, rows: Axis, embed: Axis, *, padding_idx: int | None = None
    ) -> None:
        role = Role.EMBEDDING if rows.name == "vocab" else Role.AUXILIARY
        self.weight = make.normal([rows], gathered([embed]), role=role)
        self.layout = make.layout
        self.dtype = make.dtype
        self.padding_idx = None if padding_idx is None else padding_idx % rows.size

    @property
    def rows(self) -> Axis:
        """The axis that ids index."""
        return self.weight.declaration.axes[0]

    @jax.named_scope("embedding")
    def __call__(self, ids: Int[Array, "batch seq"]) -> Float[Array, "batch seq embed"]:
        vectors = look_up(self.weight, ids, self.layout, self.dtype)
        vectors = constrain_stream(self.layout, vectors)
        ids = ids[..., None]
        if self.padding_idx is not None:
            vectors = jnp.where(ids == self.padding_idx, jax.lax.stop_gradient(vectors), vectors)
        # Nothing can be raised under jit, and a clamped id would pass for a real one.
        is_known = (ids >= 0) & (ids < self.rows.size)
        return vectors + jnp.where(is_known, 0, jnp.nan).astype(self.dtype)

    def lookup_or_cast(self, tokens: jax.Array) -> Float[Array, "batch seq embed"]:
        """Embeddings, from either ids or embeddings."""
        return self(tokens) if tokens.ndim == 2 else tokens.astype(self.dtype)

    def attend(self, x: Float[Array, "batch seq embed"]) -> Float[Array, "batch seq padded_rows"]:
        """The float32 product with every row, still split."""
        return matmul(x, self.weight, self.layout, jnp.float32)
