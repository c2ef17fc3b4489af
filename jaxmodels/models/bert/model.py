"""BERT (Devlin et al., 2018): post-norm blocks of bidirectional attention and feed-forward."""

from typing import ClassVar

import jax.numpy as jnp
from flax import nnx

from jaxmodels.layers.attention import Attention
from jaxmodels.layers.context import Context, ScoreBias
from jaxmodels.layers.dropout import Dropout
from jaxmodels.layers.embedding import Embedding
from jaxmodels.layers.feed_forward import FeedForward, Hidden
from jaxmodels.layers.linear import Linear
from jaxmodels.layers.norms import LayerNorm
from jaxmodels.layers.stack.block_list import BlockList
from jaxmodels.modeling.base import Preset
from jaxmodels.modeling.encoder import Encoder, PerToken
from jaxmodels.modeling.registry import register
from jaxmodels.models.bert.config import BertConfig, PostNormConfig
from jaxmodels.models.bert.names import NAMES
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import Builder, Role


class BertEmbeddings(nnx.Module):
    """The normalized sum of each token's, position's and token type's vector."""

    def __init__(self, make: Builder, config: PostNormConfig) -> None:
        embed = Axis("embed", config.hidden_size)
        vocab = Axis("vocab", config.vocab_size)
        positions = Axis("position", config.max_position_embeddings)
        types = Axis("token_type", config.type_vocab_size)
        self.word_embeddings = Embedding(make, vocab, embed, padding_idx=config.padding_idx)
        self.position_embeddings = Embedding(make, positions, embed)
        self.token_type_embeddings = Embedding(make, types, embed) if types.size else None
        self.norm = LayerNorm(make, embed, config.layer_norm_eps)
        self.dropout = Dropout(config.hidden_dropout_prob)

    def __call__(self, words: Hidden, positions: PerToken, token_types: PerToken) -> Hidden:
        if self.token_type_embeddings is not None:
            words += self.token_type_embeddings(token_types)
        return self.dropout(self.norm(words + self.position_embeddings(positions)))


class BertSelfAttention(nnx.Module):
    """The attention sublayer: projection, attention, output, residual and norm."""

    def __init__(self, make: Builder, config: PostNormConfig) -> None:
        self.attn = Attention(
            make,
            config.hidden_size,
            num_heads=config.num_attention_heads,
            num_kv_heads=config.num_attention_heads,
            head_dim=config.head_dim,
            qkv_bias=True,
            output_bias=True,
            dropout=config.attention_probs_dropout_prob,
        )
        self.norm = LayerNorm(make, Axis("embed", config.hidden_size), config.layer_norm_eps)
        self.dropout = Dropout(config.hidden_dropout_prob)

    def __call__(self, x: Hidden, mask: Context | ScoreBias) -> Hidden:
        """`mask` is a block's context. To call the sublayer alone, pass an additive 4-D mask."""
        if isinstance(mask, Context):
            context = mask
        else:
            context = Context.unpadded(*x.shape[:2], is_causal=False)._replace(mask=mask)
        attended, _ = self.attn(x, context)
        return self.norm(x + self.dropout(attended))


class BertBlock(nnx.Module):
    """Attention and then feed-forward, each added to its input and then normalized."""

    def __init__(self, make: Builder, config: PostNormConfig) -> None:
        width = config.hidden_size
        self.attention = BertSelfAttention(make, config)
        self.mlp = FeedForward(make, width, config.intermediate_size, activation=config.hidden_act)
        self.norm = LayerNorm(make, Axis("embed", width), config.layer_norm_eps)
        self.dropout = Dropout(config.hidden_dropout_prob)

    def __call__(self, x: Hidden, context: Context, cache: None = None) -> tuple[Hidden, None]:
        x = self.attention(x, context)
        return self.norm(x + self.dropout(self.mlp(x))), cache


def pooler_projection(make: Builder, config: PostNormConfig) -> Linear:
    """The dense layer between the first token and a classifier. New labels keep it."""
    embed = Axis("embed", config.hidden_size)
    return Linear(make.with_role(Role.POOLER), [embed], [embed], bias=True)


class PostNormEncoder(Encoder[PostNormConfig]):
    """Embeddings, blocks and perhaps a pooler. BERT's relatives replace some of these parts."""

    embeddings_class: ClassVar[type[BertEmbeddings]] = BertEmbeddings
    block_class: ClassVar[type[BertBlock]] = BertBlock

    def declare(self, make: Builder) -> None:
        config = self.config
        self.embeddings = self.embeddings_class(make, config)
        blocks = (self.block_class(make, config) for _ in range(config.num_hidden_layers))
        self.layers = BlockList(blocks, make.layout)
        self.pooler = pooler_projection(make, config) if config.add_pooling_layer else None

    @property
    def embed_tokens(self) -> Embedding:  # type: ignore[override]  # it is only ever read
        """The token embeddings, under the name that decoders have for them."""
        return self.embeddings.word_embeddings

    def embed_sequence(self, embeds: Hidden, positions: PerToken, token_types: PerToken) -> Hidden:
        return self.embeddings(embeds, positions, token_types)

    def documents(self, position_ids: PerToken) -> PerToken | None:
        """As in transformers, each jump in the positions begins a text."""
        steps = jnp.diff(position_ids, prepend=position_ids[:, :1])
        return jnp.cumsum(steps != 1, axis=1)

    def pool(self, first_token: Hidden) -> Hidden | None:
        return None if self.pooler is None else jnp.tanh(self.pooler(first_token))


_LARGE = BertConfig(
    hidden_size=1024, intermediate_size=4096, num_hidden_layers=24, num_attention_heads=16
)


@register
class BertModel(PostNormEncoder):
    """BERT without a head: `last_hidden_state`, and `pooler_output` if it has a pooler."""

    config_class = BertConfig
    checkpoint_names = NAMES
    presets = (
        Preset("bert-base", BertConfig(), "float32"),
        Preset("bert-large", _LARGE, "float32"),
    )
