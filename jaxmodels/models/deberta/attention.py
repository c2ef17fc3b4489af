"""Disentangled attention: a score adds up content to content, to distance, and distance to content.

For a query i and a key j, with r the embedding of the distance i - j, those terms are

    query(x_i) . key(x_j)  +  query(x_i) . key(r)  +  query(r) . key(x_j)
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from jaxmodels.kernels.attention import Attended, Heads, VisibleKeys
from jaxmodels.kernels.dot import precision_for
from jaxmodels.layers.attention import Attention
from jaxmodels.layers.context import Context, ScoreBias
from jaxmodels.layers.dropout import Dropout
from jaxmodels.layers.feed_forward import Hidden
from jaxmodels.layers.linear import Linear
from jaxmodels.models.deberta.config import DebertaV2Config, relative_rows
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.layout import pad_to
from jaxmodels.sharding.parameters import Builder, copied, map_nodes

ByHead = Float[Array, "batch heads seq head_dim"]
ByRow = Float[Array, "rows heads head_dim"]  # for some of the relative embeddings


class DisentangledAttention(Attention):
    """The relative embeddings, which all layers share, are the context's `common_input`."""

    def __init__(self, make: Builder, config: DebertaV2Config) -> None:
        terms = set(config.pos_att_type)
        super().__init__(
            make,
            config.hidden_size,
            num_heads=config.num_attention_heads,
            num_kv_heads=config.num_attention_heads,
            head_dim=config.head_dim,
            qkv_bias=True,
            output_bias=True,
            scale=(config.head_dim * (1 + len(terms))) ** -0.5,
            dropout=config.attention_probs_dropout_prob,
        )
        self.terms = tuple(sorted(terms)) if config.relative_attention else ()
        self.buckets = config.position_buckets
        self.farthest = config.farthest_distance
        self.shares_projections = config.share_att_key
        self.pos_dropout = Dropout(config.hidden_dropout_prob)

        def projection(term: str) -> Linear | None:
            if config.share_att_key or term not in self.terms:
                return None
            outputs = [self.kv_heads, Axis("head_dim", self.head_dim)]
            return Linear(make, [Axis("embed", config.hidden_size)], outputs, bias=True)

        self.pos_query_proj = projection("p2c")
        self.pos_key_proj = projection("c2p")

    def attend(
        self, queries: Heads, visible: VisibleKeys, context: Context, *, log_sum_exp: bool = False
    ) -> Attended:
        if self.terms:
            assert context.common_input is not None
            by_head = queries[:, :, :, 0].swapaxes(1, 2)
            scores = self._relative_scores(by_head, visible.new.keys, context.common_input)
            context = context._replace(bias=self.scale * scores)
        return super().attend(queries, visible, context, log_sum_exp=log_sum_exp)

    def _relative_scores(self, queries: ByHead, keys: ByHead, embeddings: Hidden) -> ScoreBias:
        seq = queries.shape[2]
        offsets = np.arange(1 - seq, seq)
        rows = relative_rows(offsets, self.buckets, self.farthest)
        # A short text reaches few of the embeddings, and only those are projected.
        reached = embeddings[:, rows[0] : rows[-1] + 1]
        rows = rows - rows[0]
        # They are the same for all of a batch's rows, and so is their dropout.
        layer = map_nodes(_for_every_row, self, Dropout)
        position_queries, position_keys = layer._project_distances(reached)

        scores = jnp.zeros(())
        if position_keys is not None:
            scores += _by_offset(queries, position_keys[rows[::-1]])
        if position_queries is not None:
            scores += _by_offset(keys, position_queries[rows]).swapaxes(2, 3)
        return self.layout.constrain(scores, "batch", "kv_heads")

    def _project_distances(self, embeddings: Hidden) -> tuple[ByRow | None, ByRow | None]:
        """As queries for the term "p2c", and as keys for "c2p". None for a term that it lacks."""
        embeddings = self.pos_dropout(embeddings)
        if self.shares_projections:
            queries, keys, _ = (heads[0, :, :, 0] for heads in self.project(embeddings))
            return queries if "p2c" in self.terms else None, keys if "c2p" in self.terms else None
        return (
            None if self.pos_query_proj is None else self.pos_query_proj(embeddings)[0],
            None if self.pos_key_proj is None else self.pos_key_proj(embeddings)[0],
        )


def _by_offset(tokens: ByHead, vectors: ByRow) -> Float[Array, "batch heads seq seq"]:
    """Token i's product with `vectors[j - i + seq - 1]`, for each j.

    Reading the products again in rows that are one shorter shifts each by its own number, which
    is much faster than a gather (Huang et al., 2018).
    """
    batch, heads, seq, _ = tokens.shape
    products = jnp.einsum(
        "bhsd,ohd->bhso",
        tokens,
        pad_to(vectors, [2 * seq]),
        precision=precision_for(tokens.dtype),
        preferred_element_type=jnp.float32,
    )
    flat = jax.lax.collapse(products, 2, 4)[..., seq - 1 : 2 * seq * seq - 1]
    return flat.reshape(batch, heads, seq, 2 * seq - 1)[..., :seq]


def _for_every_row(_: str, dropout: Dropout) -> Dropout:
    dropout = copied(dropout)
    dropout.rows = nnx.data(None)
    return dropout
