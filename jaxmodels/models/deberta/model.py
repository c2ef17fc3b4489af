"""DeBERTa's encoder and heads: BERT's, with positions that enter through attention."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import nnx

from jaxmodels.kernels.dot import precision_for
from jaxmodels.layers.context import Context
from jaxmodels.layers.dropout import Dropout
from jaxmodels.layers.embedding import Embedding
from jaxmodels.layers.feed_forward import FeedForward, Hidden, activate
from jaxmodels.layers.head import Head
from jaxmodels.layers.linear import Linear
from jaxmodels.layers.norms import LayerNorm
from jaxmodels.layers.stack.block_list import BlockList
from jaxmodels.modeling.encoder import Encoder, PerToken, TokenMask
from jaxmodels.modeling.encoder_heads import (
    EncoderWithHead,
    MaskedLM,
    QuestionAnswerer,
    SequenceClassifier,
)
from jaxmodels.modeling.names import CheckpointNames
from jaxmodels.modeling.registry import register
from jaxmodels.models.bert.shared_heads import PostNormTokenClassifier, TokenPredictions
from jaxmodels.models.deberta.attention import DisentangledAttention
from jaxmodels.models.deberta.config import DebertaV2Config, Nonlinearity
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import Builder

NAMES = CheckpointNames(
    prefix="deberta.",
    embedding="embeddings.word_embeddings.weight",
    head="cls.predictions.decoder.weight",
    # Published files have absolute positions even where the config leaves them out.
    leftovers=r"embeddings\.(position_ids|position_embeddings\.weight|\w+\._weight)$",
    renames={
        r"\bembed_tokens\.": "embeddings.word_embeddings.",
        r"\b(position|token_type)_embeddings\.": r"embeddings.\1_embeddings.",
        r"\bembed_norm\.": "embeddings.LayerNorm.",
        r"\brel_embeddings\.": "encoder.rel_embeddings.",
        r"\brel_norm\.": "encoder.LayerNorm.",
        r"\blayers\.0\.conv\.(weight|bias)": r"encoder.conv.conv.\1",
        r"\blayers\.0\.conv\.": "encoder.conv.",
        r"\blayers\.": "encoder.layer.",
        r"\.attn\.q_proj": ".attention.self.query_proj",
        r"\.attn\.k_proj": ".attention.self.key_proj",
        r"\.attn\.v_proj": ".attention.self.value_proj",
        r"\.attn\.o_proj": ".attention.output.dense",
        r"\.attn\.": ".attention.self.",
        r"\.attn_norm\.": ".attention.output.LayerNorm.",
        r"\.mlp\.up_proj": ".intermediate.dense",
        r"\.mlp\.down_proj": ".output.dense",
        r"\.mlp_norm\.": ".output.LayerNorm.",
        r"^pooler\.": "pooler.dense.",
        r"^predictions\.(dense|norm)": r"predictions.transform.\1",
        r"^predictions\.": "cls.predictions.",
        r"^lm_predictions\.": "lm_predictions.lm_head.",
        r"\.norm\.": ".LayerNorm.",
    },
    twins={"cls.predictions.bias": "cls.predictions.decoder.bias"},
)


def layer_norm(make: Builder, config: DebertaV2Config) -> LayerNorm:
    return LayerNorm(make, Axis("embed", config.hidden_size), config.layer_norm_eps)


def nonlinearity(name: Nonlinearity, x: Hidden) -> Hidden:
    return jnp.tanh(x) if name == "tanh" else activate(name, x)


class NeighbourConvolution(nnx.Module):
    """Adds a convolution of a block's input to its result, and normalizes the sum."""

    def __init__(self, make: Builder, config: DebertaV2Config) -> None:
        channels = [Axis("channel", config.hidden_size)]
        self.weight = make.normal(channels, channels, [Axis("kernel", config.conv_kernel_size)])
        self.bias = make.constant(0, channels)
        self.dropout = Dropout(config.hidden_dropout_prob)
        self.activation = config.conv_act
        self.norm = layer_norm(make, config)

    def __call__(self, x: Hidden, result: Hidden, token_mask: TokenMask) -> Hidden:
        seq, size = x.shape[1], self.weight.shape[-1]
        margins = [(0, 0), (size // 2, size // 2), (0, 0)]
        padded = jnp.pad(jnp.where(token_mask[..., None], x, 0), margins)
        # As a product, since XLA miscounts a convolution's gradient where `cp` splits the tokens.
        windows = jnp.stack([padded[:, start : start + seq] for start in range(size)], axis=-1)
        weight, bias = self.weight[...].astype(x.dtype), self.bias[...].astype(x.dtype)
        y = jnp.einsum("bsik,oik->bso", windows, weight, precision=precision_for(x.dtype)) + bias
        return self.norm(result + nonlinearity(self.activation, self.dropout(y)))


class DebertaBlock(nnx.Module):
    """Attention and then feed-forward, each added to its input and then normalized."""

    def __init__(self, make: Builder, config: DebertaV2Config, layer: int) -> None:
        width, has_convolution = config.hidden_size, layer == 0 and config.conv_kernel_size > 0
        self.attn = DisentangledAttention(make, config)
        self.attn_dropout = Dropout(config.hidden_dropout_prob)
        self.attn_norm = layer_norm(make, config)
        self.mlp = FeedForward(make, width, config.intermediate_size, activation=config.hidden_act)
        self.mlp_dropout = Dropout(config.hidden_dropout_prob)
        self.mlp_norm = layer_norm(make, config)
        self.conv = NeighbourConvolution(make, config) if has_convolution else None

    def __call__(self, x: Hidden, context: Context, cache: None) -> tuple[Hidden, None]:
        attended, _ = self.attn(x, context)
        y = self.attn_norm(x + self.attn_dropout(attended))
        y = self.mlp_norm(y + self.mlp_dropout(self.mlp(y)))
        if self.conv is not None:
            y = self.conv(x, y, context.tokens.token_mask)
        return y, cache


@register
class DebertaV2Model(Encoder[DebertaV2Config]):
    """DeBERTa without a head: from tokens to hidden states."""

    config_class = DebertaV2Config
    checkpoint_names = NAMES

    def declare(self, make: Builder) -> None:
        config = self.config
        vocab, embed = Axis("vocab", config.vocab_size), Axis("embed", config.hidden_size)

        def table(name: str, rows: int, *, is_used: bool) -> Embedding | None:
            return Embedding(make, Axis(name, rows), embed) if is_used else None

        positions, types = config.max_position_embeddings, config.type_vocab_size
        distances = config.relative_rows
        self.embed_tokens = Embedding(make, vocab, embed, padding_idx=config.pad_token_id)
        self.position_embeddings = table(
            "position", positions, is_used=config.position_biased_input
        )
        self.token_type_embeddings = table("token_type", types, is_used=types > 0)
        self.embed_norm = layer_norm(make, config)
        self.embed_dropout = Dropout(config.hidden_dropout_prob)
        self.rel_embeddings = table("position", distances, is_used=config.relative_attention)
        self.rel_norm = layer_norm(make, config) if config.norm_rel_ebd == "layer_norm" else None
        blocks = [DebertaBlock(make, config, layer) for layer in range(config.num_hidden_layers)]
        self.layers = BlockList(blocks, make.layout)

    def embed_sequence(self, embeds: Hidden, positions: PerToken, token_types: PerToken) -> Hidden:
        if self.position_embeddings is not None:
            embeds += self.position_embeddings(positions)
        if self.token_type_embeddings is not None:
            embeds += self.token_type_embeddings(token_types)
        return self.embed_dropout(self.embed_norm(embeds))

    def common_input(self) -> jax.Array | None:
        """The relative embeddings, as a batch of one sequence."""
        if self.rel_embeddings is None:
            return None
        embeddings = self.rel_embeddings(jnp.arange(self.config.relative_rows)[None])
        return embeddings if self.rel_norm is None else self.rel_norm(embeddings)

    def documents(self, position_ids: PerToken) -> None:
        """As in transformers, its positions never pack a row."""


class DebertaWithHead(EncoderWithHead[DebertaV2Config]):
    encoder_class = DebertaV2Model
    base_model_prefix = "deberta"


@register
class DebertaV2ForMaskedLM(DebertaWithHead, MaskedLM):
    """DeBERTa with `logits` over the vocabulary at each position."""

    def _declare_head(self, make: Builder) -> None:
        config = self.config
        if config.legacy:
            self.predictions = TokenPredictions(make, config, config.hidden_act)
        else:  # the same head under another name, which is always tied
            tied = replace(config, tie_word_embeddings=True)
            self.lm_predictions = TokenPredictions(make, tied, config.hidden_act)

    def transform(self, x: Hidden) -> Hidden:
        """Hidden states as `head` takes them."""
        return self._predictions(x)

    @property
    def head(self) -> Head:
        """The output head, for `jm.serialized_cross_entropy` or to call on `transform`'s result."""
        table = self._predictions.decoder
        if table is None:
            table = self.base_model.embed_tokens
        return Head(table, self._predictions.bias, self.config.vocab_size)

    @property
    def _predictions(self) -> TokenPredictions:
        return self.predictions if self.config.legacy else self.lm_predictions


@register
class DebertaV2ForSequenceClassification(DebertaWithHead, SequenceClassifier):
    """DeBERTa with `logits` over `config.labels` for each row."""

    def declare_transform(self, make: Builder) -> None:
        config = self.config
        embed = Axis("embed", config.hidden_size)
        rate = config.hidden_dropout_prob if config.cls_dropout is None else config.cls_dropout
        self.pooler_dropout = Dropout(config.pooler_dropout)
        self.pooler = Linear(make, [embed], [embed], bias=True)
        self.dropout = Dropout(rate)

    def transform(self, x: Hidden) -> Hidden:
        pooled = self.pooler(self.pooler_dropout(x))
        return self.dropout(nonlinearity(self.config.pooler_hidden_act, pooled))


@register
class DebertaV2ForTokenClassification(DebertaWithHead, PostNormTokenClassifier):
    """DeBERTa with `logits` over `config.labels` at each position."""


@register
class DebertaV2ForQuestionAnswering(DebertaWithHead, QuestionAnswerer):
    """DeBERTa with `start_logits` and `end_logits` for where an answer lies."""
