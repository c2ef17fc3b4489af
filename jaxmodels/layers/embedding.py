"""The token table, split by rows, which also serves as an output head."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxmodels.layers.matmul import matmul
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import Builder


class Embedding(nnx.Module):
    """A row for each token. The row `padding_idx` gets no gradient from lookups."""

    def __init__(
        self, make: Builder, vocab_size: int, width: int, *, padding_idx: int | None = None
    ) -> None:
        self.vocab = Axis("vocab", vocab_size)
        self.weight = make.normal([self.vocab], [Axis("embed", width)])
        self.layout = make.layout
        self.dtype = make.dtype
        self.padding_idx = None if padding_idx is None else padding_idx % vocab_size

    def __call__(self, ids: Int[Array, "batch seq"]) -> Float[Array, "batch seq embed"]:
        # This compiles to a lookup in each device's own range, and one all-reduce.
        rows = jnp.take(self.weight[...], ids, axis=0, mode="clip").astype(self.dtype)
        rows = self.layout.constrain(rows, "batch", None, "embed")
        ids = ids[..., None]
        if self.padding_idx is not None:
            rows = jnp.where(ids == self.padding_idx, jax.lax.stop_gradient(rows), rows)
        # Nothing can be raised under jit, and a clamped id would pass for a real one.
        return jnp.where((ids >= 0) & (ids < self.vocab.size), rows, jnp.nan)

    def attend(self, x: Float[Array, "batch seq embed"]) -> Float[Array, "batch seq padded_vocab"]:
        """Float32 logits against every row, still split, with minus infinity for padding."""
        logits = matmul(x, self.weight, self.layout, jnp.float32)
        return self.layout.mask_padding(logits, self.vocab, -1, -jnp.inf)

    def unpad(self, logits: Float[Array, "batch ... padded_vocab"]) -> jax.Array:
        """Gather and then trim. The other way round, shards also pass their edges along."""
        return self.layout.constrain(logits, "batch")[..., : self.vocab.size]
