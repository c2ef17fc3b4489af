"""The output head: from hidden states to logits over a split, padded vocabulary."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx, struct
from jaxtyping import Array, Float

from jaxmodels.layers.feed_forward import Hidden
from jaxmodels.sharding.axes import Axis

PaddedLogits = Float[Array, "batch ... padded_vocab"]


class Head(struct.PyTreeNode):
    """Borrows its weights, so that a tied table is in its model only once.

    Rows of the table from `vocab_size` up count as padding, whatever they hold.
    """

    table: Any  # an Embedding, or a SerializedEmbedding
    bias: nnx.Param | None
    vocab_size: int = struct.field(pytree_node=False)

    def __call__(self, x: Hidden) -> Float[Array, "batch seq vocab"]:
        """Float32 logits at their true width. They stay split unless there is padding to remove."""
        logits = self.padded(x)
        return logits if logits.shape[-1] == self.vocab_size else self.unpad(logits)

    @jax.named_scope("head")
    def padded(self, x: Hidden) -> PaddedLogits:
        """Float32 logits, still split, with minus infinity for padding."""
        logits = self.table.attend(x)
        logits = logits if self.bias is None else logits + self.bias[...]
        return self.table.layout.mask_padding(logits, Axis("vocab", self.vocab_size), -1, -jnp.inf)

    @jax.named_scope("head")
    def unpad(self, logits: PaddedLogits) -> jax.Array:
        """Gather and then trim. The other way round, shards also pass their edges along."""
        return self.table.layout.constrain(logits, "batch")[..., : self.vocab_size]
