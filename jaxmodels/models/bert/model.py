"""BERT (Devlin et al., 2018): post-norm blocks of bidirectional attention and feed-forward."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx

from jaxmodels.kernels.attention import MASKED
from jaxmodels.layers.attention import Attention
from jaxmodels.layers.context import Context
from jaxmodels.layers.dropout import Dropout, Key, with_dropout_key
from jaxmodels.layers.embedding import Embedding
from jaxmodels.layers.feed_forward import FeedForward, Hidden
from jaxmodels.layers.norms import LayerNorm
from jaxmodels.layers.stack.block_list import BlockList
from jaxmodels.modeling.base import Preset
from jaxmodels.modeling.encoder import Encoder
from jaxmodels.modeling.encoder_config import EncoderConfig
from jaxmodels.modeling.encoder_heads import first_token, pooler
from jaxmodels.modeling.inputs import Inputs
from jaxmodels.modeling.outputs import Output
from jaxmodels.modeling.registry import register
from jaxmodels.models.bert.config import BertConfig
from jaxmodels.models.bert.names import NAMES
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import Builder


class BertEmbeddings(nnx.Module):
    """The normalized sum of each token's, position's and segment's vector."""

    def __init__(self, make: Builder, config: EncoderConfig) -> None:
        embed = Axis("embed", config.hidden_size)
        vocab = Axis("vocab", config.vocab_size)
        positions = Axis("position", config.max_position_embeddings)
        segments = Axis("token_type", config.type_vocab_size)
        self.word_embeddings = Embedding(make, vocab, embed, padding_idx=config.padding_idx)
        self.position_embeddings = Embedding(make, positions, embed)
        self.token_type_embeddings = Embedding(make, segments, embed) if segments.size else None
        self.norm = LayerNorm(make, embed, config.layer_norm_eps)
        self.dropout = Dropout(config.hidden_dropout_prob)

    def __call__(self, inputs: Inputs) -> Hidden:
        words, segments, positions = inputs.tokens, inputs.token_type_ids, inputs.position_ids
        if segments is None:
            segments = jnp.zeros((1, words.shape[1]), jnp.int32)
        if positions is None:
            positions = self.default_positions(inputs)
        x = self.word_embeddings.lookup_or_cast(words)
        if self.token_type_embeddings is None:  # under jit, another type can't be refused
            x = jnp.where(segments[..., None] == 0, x, jnp.nan)
        else:
            x += self.token_type_embeddings(segments)
        return self.dropout(self.norm(x + self.position_embeddings(positions)))

    def default_positions(self, inputs: Inputs) -> jax.Array:
        """From the first real token, so that left padding changes nothing."""
        return jnp.maximum(jnp.arange(inputs.tokens.shape[1]) - inputs.first[:, None], 0)


class BertSelfAttention(nnx.Module):
    """The attention sublayer: projection, attention, output, residual and norm."""

    def __init__(self, make: Builder, config: EncoderConfig) -> None:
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

    def __call__(self, x: Hidden, mask: jax.Array, key: Key = None) -> Hidden:
        """`mask` is added to the scores: (batch or 1, heads or 1, seq or 1, seq)."""
        own = with_dropout_key(self, key)
        attended, _ = own.attn(
            x, Context.unpadded(*x.shape[:2], is_causal=False)._replace(mask=mask)
        )
        return own.norm(x + own.dropout(attended))


class BertBlock(nnx.Module):
    """Attention and then feed-forward, each added to its input and then normalized."""

    def __init__(self, make: Builder, config: EncoderConfig) -> None:
        width = config.hidden_size
        self.attention = BertSelfAttention(make, config)
        self.mlp = FeedForward(make, width, config.intermediate_size, activation=config.hidden_act)
        self.norm = LayerNorm(make, Axis("embed", width), config.layer_norm_eps)
        self.dropout = Dropout(config.hidden_dropout_prob)

    def __call__(self, x: Hidden, context: Context, cache: None = None) -> tuple[Hidden, None]:
        assert context.mask is not None
        x = self.attention(x, context.mask if context.bias is None else context.mask + context.bias)
        return self.norm(x + self.dropout(self.mlp(x))), cache


class PostNormEncoder(Encoder[EncoderConfig]):
    """Embeddings, blocks and perhaps a pooler. BERT's relatives replace some of these parts."""

    embeddings_class: ClassVar[type[BertEmbeddings]] = BertEmbeddings
    block_class: ClassVar[type[BertBlock]] = BertBlock

    def declare(self, make: Builder) -> None:
        config = self.config
        self.embeddings = self.embeddings_class(make, config)
        blocks = (self.block_class(make, config) for _ in range(config.num_hidden_layers))
        self.layers = BlockList(blocks, make.layout)
        self.pooler = pooler(make, config) if config.add_pooling_layer else None

    def forward(self, inputs: Inputs, key: Key) -> Output:
        states = self.layers(self.embeddings(inputs), self._context(inputs)).hidden_states
        output = Output(states[-1], hidden_states=tuple(states))
        if self.pooler is None:
            return output
        pooled = jnp.tanh(self.pooler(first_token(states[-1], inputs)))
        return output.replace(pooler_output=pooled[:, 0])

    def _context(self, inputs: Inputs) -> Context:
        context = Context.unpadded(*inputs.tokens.shape[:2], is_causal=False)
        return context._replace(mask=self._attention_mask(inputs))

    def _attention_mask(self, inputs: Inputs) -> Any:
        """As in transformers, positions without a mask pack a row: each jump starts a text."""
        if inputs.position_ids is None or inputs.attention_mask is not None:
            return inputs.bidirectional_mask()
        positions = inputs.position_ids
        texts = jnp.cumsum(jnp.diff(positions, prepend=positions[:, :1]) != 1, axis=1)
        return jnp.where(texts[:, None, :, None] == texts[:, None, None], 0, MASKED)


class Bert(Encoder[EncoderConfig]):
    """What the bare model and every head share."""

    config_class = BertConfig
    checkpoint_names = NAMES


_LARGE = BertConfig(
    hidden_size=1024, intermediate_size=4096, num_hidden_layers=24, num_attention_heads=16
)


@register
class BertModel(Bert, PostNormEncoder):
    """BERT without a head: `last_hidden_state`, and `pooler_output` if it has a pooler."""

    presets = (
        Preset("bert-base", BertConfig(), "float32"),
        Preset("bert-large", _LARGE, "float32"),
    )
