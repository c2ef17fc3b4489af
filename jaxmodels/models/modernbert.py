"""ModernBERT (Warner et al., 2024): an encoder for long texts.

Its blocks are pre-norm, with rotary positions and a gated feed-forward, and by default have no
biases. One layer in three sees the whole text. The others see a window around each token, and have
a rotary base of their own.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal, Self

import jax
import jax.numpy as jnp
from flax import nnx

from jaxmodels.errors import Json, JsonObject, is_int
from jaxmodels.layers.attention import Attention
from jaxmodels.layers.context import Context
from jaxmodels.layers.dropout import Dropout
from jaxmodels.layers.embedding import Embedding
from jaxmodels.layers.feed_forward import GatedFeedForward, Hidden, activate
from jaxmodels.layers.linear import Linear
from jaxmodels.layers.norms import LayerNorm
from jaxmodels.layers.stack.block_list import BlockList
from jaxmodels.modeling.decoder_config import FULL, SLIDING, AttentionType, RotaryConfig
from jaxmodels.modeling.encoder import Encoder, PerToken, TokenMask
from jaxmodels.modeling.encoder_config import EncoderConfig
from jaxmodels.modeling.encoder_heads import (
    EncoderWithHead,
    MaskedLM,
    QuestionAnswerer,
    SequenceClassifier,
    TokenClassifier,
)
from jaxmodels.modeling.field_types import Activation, NonNegative, PerLayer, Rate
from jaxmodels.modeling.names import CheckpointNames
from jaxmodels.modeling.outputs import Output
from jaxmodels.modeling.registry import register
from jaxmodels.modeling.rope_formats import RopeByLayerType, RopeFormat
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import Builder

ROPE_FORMAT = RopeByLayerType(
    {
        FULL: RopeFormat(theta=160_000.0, theta_key="global_rope_theta"),
        SLIDING: RopeFormat(theta=10_000.0, theta_key="local_rope_theta"),
    }
)

NAMES = CheckpointNames(
    embedding="embeddings.tok_embeddings.weight",
    head="decoder.weight",
    renames={
        r"^(model\.)?norm\.": r"\1final_norm.",
        r"\bembed_tokens\.": "embeddings.tok_embeddings.",
        r"\bembed_norm\.": "embeddings.norm.",
        r"\.(o_proj|down_proj)\.": ".Wo.",
        r"^prediction_head\.": "head.",
        r"^lm_head\.": "decoder.",
        r"^lm_head_bias": "decoder.bias",
        r"^qa_outputs\.": "classifier.",
    },
    fused={"Wqkv": ("q_proj", "k_proj", "v_proj"), "Wi": ("gate_proj", "up_proj")},
)


@dataclass(frozen=True, kw_only=True)
class ModernBertConfig(EncoderConfig, RotaryConfig):
    """The architecture, under transformers' names. The defaults are ModernBERT base's.

    Attributes:
        local_attention: In a sliding layer, a token sees half this many tokens each way.
        layer_types: "full_attention" or "sliding_attention" for each layer. By default, the first
            of every `global_attn_every_n_layers` (3) is full.
        rope_parameters: A dict for each of those two types.
        classifier_pooling: Whether a sequence classifier reads the first token, or the mean.
    """

    json_names: ClassVar[Mapping[str, str]] = {"hidden_act": "hidden_activation"}
    rope_format = ROPE_FORMAT

    model_type: str = "modernbert"
    vocab_size: int = 50368
    hidden_size: int = 768
    intermediate_size: int = 1152
    num_hidden_layers: int = 22
    num_attention_heads: int = 12
    hidden_act: str = "gelu"
    max_position_embeddings: int = 8192
    local_attention: int = 128
    layer_types: PerLayer[AttentionType] | None = None
    norm_eps: NonNegative = 1e-5
    norm_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    decoder_bias: bool = True
    classifier_bias: bool = False
    classifier_activation: Activation = "gelu"
    classifier_pooling: Literal["cls", "mean"] = "cls"
    embedding_dropout: Rate = 0.0
    attention_dropout: Rate = 0.0
    mlp_dropout: Rate = 0.0
    classifier_dropout: Rate = 0.0
    tie_word_embeddings: bool = True
    pad_token_id: int | None = 50283

    @classmethod
    def from_dict(cls, entries: Mapping[str, Json]) -> Self:
        """Read the contents of a config.json, in which `sliding_window` is half the span."""
        rest = dict(entries)
        if is_int(rest.get("sliding_window")):
            rest["local_attention"] = 2 * rest.pop("sliding_window")
        return super().from_dict(rest)

    def derived_values(self) -> JsonObject:
        values = super().derived_values()
        period = self.extra.get("global_attn_every_n_layers", 3)
        if self.layer_types is None and is_int(period, 1):
            layers = range(self.num_hidden_layers)
            values["layer_types"] = [SLIDING if layer % period else FULL for layer in layers]
        return values

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.layer_types is None:
            yield "global_attn_every_n_layers must be a positive whole number"
        elif SLIDING in self.layer_types and not is_int(self.local_attention, 1):
            yield f"local_attention must be a positive whole number, not {self.local_attention!r}"
        for layer_type, settings in self.rope_parameters.items():
            if isinstance(settings, Mapping) and settings.get("rope_theta") is None:
                yield f"the rope_theta of {layer_type} layers must be a number, not null"


def layer_norm(make: Builder, config: ModernBertConfig) -> LayerNorm:
    embed = Axis("embed", config.hidden_size)
    return LayerNorm(make, embed, config.norm_eps, bias=config.norm_bias)


class ModernBertBlock(nnx.Module):
    """Attention and then feed-forward. Each reads the normalized stream, and is added to it."""

    def __init__(self, make: Builder, config: ModernBertConfig, layer: int) -> None:
        assert config.layer_types is not None  # derived, if it wasn't given
        layer_type = config.layer_types[layer]
        # The first block's input has just been normalized, with the embeddings.
        self.attn_norm = layer_norm(make, config) if layer > 0 else None
        self.attn = Attention(
            make,
            config.hidden_size,
            num_heads=config.num_attention_heads,
            num_kv_heads=config.num_attention_heads,
            head_dim=config.head_dim,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            # A window counts the token itself.
            window=config.local_attention // 2 + 1 if layer_type == SLIDING else None,
            rotary=ROPE_FORMAT.index(layer_type),
            dropout=config.attention_dropout,
        )
        self.attn_dropout = Dropout(config.attention_dropout)
        self.mlp_norm = layer_norm(make, config)
        self.mlp = GatedFeedForward(
            make,
            config.hidden_size,
            config.intermediate_size,
            activation=config.hidden_act,
            bias=config.mlp_bias,
            dropout=config.mlp_dropout,
        )

    def __call__(self, x: Hidden, context: Context, cache: None) -> tuple[Hidden, None]:
        normed = x if self.attn_norm is None else self.attn_norm(x)
        attended, _ = self.attn(normed, context)
        x = x + self.attn_dropout(attended)
        return x + self.mlp(self.mlp_norm(x)), cache


@register
class ModernBertModel(Encoder[ModernBertConfig]):
    """ModernBERT without a head: from tokens to hidden states."""

    config_class = ModernBertConfig
    checkpoint_names = NAMES

    def declare(self, make: Builder) -> None:
        config = self.config
        vocab = Axis("vocab", config.vocab_size)
        embed = Axis("embed", config.hidden_size)
        self.embed_tokens = Embedding(make, vocab, embed, padding_idx=config.pad_token_id)
        self.embed_norm = layer_norm(make, config)
        self.embed_dropout = Dropout(config.embedding_dropout)
        self.rotary = config.rotary
        blocks = [ModernBertBlock(make, config, layer) for layer in range(config.num_hidden_layers)]
        self.layers = BlockList(blocks, make.layout)
        self.norm = layer_norm(make, config)

    def embed_sequence(self, embeds: Hidden, positions: PerToken, token_types: PerToken) -> Hidden:
        return self.embed_dropout(self.embed_norm(embeds))


class PredictionHead(nnx.Module):
    """The dense layer that every head begins with. New labels keep it."""

    def __init__(self, make: Builder, config: ModernBertConfig, dropout: float) -> None:
        embed = Axis("embed", config.hidden_size)
        self.dense = Linear(make, [embed], [embed], bias=config.classifier_bias)
        self.activation = config.classifier_activation
        self.norm = layer_norm(make, config)
        self.dropout = Dropout(dropout)

    def __call__(self, x: Hidden) -> Hidden:
        return self.dropout(self.norm(activate(self.activation, self.dense(x))))


class ModernBertWithHead(EncoderWithHead[ModernBertConfig]):
    encoder_class = ModernBertModel

    def declare_transform(self, make: Builder) -> None:
        dropout = 0.0 if isinstance(self, MaskedLM) else self.config.classifier_dropout
        self.prediction_head = PredictionHead(make, self.config, dropout)

    def transform(self, x: Hidden) -> Hidden:
        return self.prediction_head(x)


@register
class ModernBertForMaskedLM(ModernBertWithHead, MaskedLM):
    """ModernBERT with `logits` over the vocabulary at each position."""

    def declare(self, make: Builder) -> None:
        super().declare(make)
        vocab = Axis("vocab", self.config.vocab_size)
        self.lm_head_bias = make.constant(0, [vocab]) if self.config.decoder_bias else None


@register
class ModernBertForSequenceClassification(ModernBertWithHead, SequenceClassifier):
    """ModernBERT with `logits` over `config.labels` for each row."""

    def pool(self, output: Output, token_mask: TokenMask) -> jax.Array:
        if self.config.classifier_pooling == "cls":
            return super().pool(output, token_mask)
        x = output.last_hidden_state
        total = x.sum(axis=1, where=token_mask[..., None], dtype=jnp.float32)
        count = jnp.maximum(token_mask.sum(axis=1, keepdims=True), 1)  # a row may be all padding
        return (total / count).astype(x.dtype)


@register
class ModernBertForTokenClassification(ModernBertWithHead, TokenClassifier):
    """ModernBERT with `logits` over `config.labels` at each position."""


@register
class ModernBertForQuestionAnswering(ModernBertWithHead, QuestionAnswerer):
    """ModernBERT with `start_logits` and `end_logits` for where an answer lies."""
