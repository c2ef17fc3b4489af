"""The output head: from hidden states to logits over a split, padded vocabulary."""

import jax
import jax.numpy as jnp
from flax import nnx, struct
from jaxtyping import Array, Float

from jaxmodels.kernels.attention import soft_cap
from jaxmodels.layers.embedding import Embedding
from jaxmodels.layers.feed_forward import Hidden
from jaxmodels.layers.serialized.split import SerializedEmbedding
from jaxmodels.sharding.axes import Axis

PaddedLogits = Float[Array, "batch ... padded_vocab"]


class Head(struct.PyTreeNode):
    """logits = softcap(scale * (x @ table.T + bias)).

    It borrows its weights, so that a tied embedding matrix is in its model only once. Rows from
    `vocab_size` up count as padding, whatever they hold.
    """

    table: Embedding | SerializedEmbedding
    bias: nnx.Param | None
    vocab_size: int = struct.field(pytree_node=False)
    scale: float = struct.field(pytree_node=False, default=1.0)
    softcap: float | None = struct.field(pytree_node=False, default=None)

    def __call__(self, x: Hidden) -> Float[Array, "batch seq vocab"]:
        """Float32 logits at their true width. They stay split unless there is padding to remove."""
        logits = self.padded(x)
        return logits if logits.shape[-1] == self.vocab_size else self.unpad(logits)

    def at_temperature(self, temperature: float) -> "Head":
        """The head whose logits are this one's, divided by `temperature`."""
        softcap = None if self.softcap is None else self.softcap / temperature
        return self.replace(scale=self.scale / temperature, softcap=softcap)

    @jax.named_scope("head")
    def padded(self, x: Hidden) -> PaddedLogits:
        """Float32 logits, still split, with minus infinity for padding."""
        products = self.table.attend(x)
        bias = None if self.bias is None else self.bias[...]
        logits = finish_logits(products, bias, self.scale, self.softcap)
        return self.table.layout.mask_padding(logits, Axis("vocab", self.vocab_size), -1, -jnp.inf)

    @jax.named_scope("head")
    def unpad(self, logits: PaddedLogits) -> jax.Array:
        """Gather and then trim. The other way round, shards also pass their edges along."""
        return self.table.layout.constrain(logits, "batch")[..., : self.vocab_size]


def finish_logits(
    products: jax.Array, bias: jax.Array | None, scale: float, softcap: float | None
) -> jax.Array:
    """All that a head does after its matmul. It is elementwise, so it suits any slice of logits."""
    logits = products if bias is None else products + bias
    if scale != 1:
        logits = logits * scale
    return soft_cap(logits, softcap)
