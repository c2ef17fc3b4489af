"""T5 (Raffel et al., 2020), with Flan-T5 and mT5.

Its blocks are pre-norm, with no biases. It has no position embeddings: each half adds one learned
bias, by distance, to the scores of all its layers. Those scores aren't scaled.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Self

import jax
import jax.numpy as jnp
from flax import nnx

from jaxmodels.errors import Json, JsonObject, is_int
from jaxmodels.layers.attention import Attention
from jaxmodels.layers.context import Context
from jaxmodels.layers.cross_attention import CrossAttention
from jaxmodels.layers.dropout import Dropout
from jaxmodels.layers.embedding import Embedding
from jaxmodels.layers.feed_forward import FeedForward, GatedFeedForward, Hidden
from jaxmodels.layers.head import Head
from jaxmodels.layers.norms import RMSNorm
from jaxmodels.layers.relative_bias import RelativeBias
from jaxmodels.layers.stack.block_list import BlockList
from jaxmodels.layers.state.base import BlockCache
from jaxmodels.modeling.config import DERIVED, Config, Shapes, fixed
from jaxmodels.modeling.decoder import Decoder
from jaxmodels.modeling.encoder_decoder import EncoderDecoder, Seq2SeqLM, SourceEncoder
from jaxmodels.modeling.encoder_decoder_config import EncoderDecoderConfig
from jaxmodels.modeling.field_types import Count, NonNegative, Rule
from jaxmodels.modeling.names import CheckpointNames
from jaxmodels.modeling.registry import register
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import Builder

BucketCount = Annotated[int, Rule("at least 4", lambda count: is_int(count, 4))]


@dataclass(frozen=True, kw_only=True)
class T5Config(EncoderDecoderConfig):
    """The architecture, under transformers' common names. The defaults are t5-small's.

    Attributes:
        max_position_embeddings: The most tokens of a source, and of a target. T5 itself has no
            such limit, though it was trained on 512.
        scale_decoder_outputs: Whether the head divides by the square root of the width, as in the
            first T5.
    """

    tokenizer_class = "T5Tokenizer"
    json_names: ClassVar[Mapping[str, str]] = {
        "hidden_size": "d_model",
        "intermediate_size": "d_ff",
        "head_dim": "d_kv",
        "num_attention_heads": "num_heads",
        "encoder_layers": "num_layers",
        "num_hidden_layers": "num_decoder_layers",
        "hidden_act": "dense_act_fn",
    }
    encoder_aliases: ClassVar[Mapping[str, str]] = {"num_hidden_layers": "num_layers"}

    model_type: str = "t5"
    vocab_size: int = 32128
    hidden_size: int = 512
    intermediate_size: int = 2048
    head_dim: int = 64
    num_attention_heads: int = 8
    encoder_layers: int = 6
    num_hidden_layers: int = DERIVED  # as many as the encoder has
    feed_forward_proj: str = "relu"
    hidden_act: str = DERIVED
    is_gated_act: bool = DERIVED
    relative_attention_num_buckets: BucketCount = 32
    relative_attention_max_distance: Count = 128
    max_position_embeddings: int = 4096
    layer_norm_epsilon: NonNegative = 1e-6
    scale_decoder_outputs: bool = True
    pad_token_id: int | None = 0
    eos_token_id: int | tuple[int, ...] | None = 1
    decoder_start_token_id: int = 0

    @classmethod
    def from_dict(cls, entries: Mapping[str, Json]) -> Self:
        """Read the contents of a config.json. Older ones scale the head only if it is tied."""
        if entries.get("tie_word_embeddings") is False and cls is not MT5Config:
            entries = {"scale_decoder_outputs": False, **entries}
        return super().from_dict(entries)

    def derived_values(self) -> JsonObject:
        proj = self.feed_forward_proj
        defaults = {
            "num_hidden_layers": self.encoder_layers,
            "hidden_act": "gelu_new" if proj == "gated-gelu" else proj.removeprefix("gated-"),
            "is_gated_act": proj.startswith("gated-"),
        }
        missing = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return super().derived_values() | missing

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.relative_attention_max_distance <= self.relative_attention_num_buckets // 2:
            yield "relative_attention_max_distance must be over half of the number of buckets"


@dataclass(frozen=True, kw_only=True)
class MT5Config(T5Config):
    """The defaults are mt5-small's."""

    model_type: str = "mt5"
    vocab_size: int = 250112
    intermediate_size: int = 1024
    num_attention_heads: int = 6
    encoder_layers: int = 8
    feed_forward_proj: str = "gated-gelu"
    scale_decoder_outputs: bool = fixed(False)


class T5Names(CheckpointNames):
    def config_for(self, config: Config, shapes: Shapes) -> Config:
        """transformers 5 calls every T5 tied, and keeps a head apart if the files have one."""
        assert isinstance(config, T5Config)
        if config.scale_decoder_outputs or self.head not in shapes:
            return config
        return replace(config, tie_word_embeddings=False)


# In files, a block is a numbered list of sublayers, and the first block holds the position bias.
NAMES = T5Names(
    prefix="",
    embedding="shared.weight",
    leftovers=r"EncDecAttention\.relative_attention_bias",
    old_spellings={r"^(en|de)coder\.embed_tokens\.": "shared."},
    renames={
        r"^model\.embed_tokens\.": "shared.",
        r"^model\.": "decoder.",
        r"coder\.norm\.": "coder.final_layer_norm.",
        r"\.relative_bias\.": ".block.0.layer.0.SelfAttention.relative_attention_bias.",
        r"\.layers\.": ".block.",
        r"\.self_attn\.": ".layer.0.SelfAttention.",
        r"\.self_attn_norm\.": ".layer.0.layer_norm.",
        r"\.cross_attn\.": ".layer.1.EncDecAttention.",
        r"\.cross_attn_norm\.": ".layer.1.layer_norm.",
        r"^(encoder\..*)\.(mlp|gated_mlp|mlp_norm)\.": r"\1.layer.1.\2.",
        r"^(decoder\..*)\.(mlp|gated_mlp|mlp_norm)\.": r"\1.layer.2.\2.",
        r"\.mlp_norm\.": ".layer_norm.",
        r"\.mlp\.up_proj\.": ".mlp.wi.",
        r"\.gate_proj\.": ".wi_0.",
        r"\.up_proj\.": ".wi_1.",
        r"\.down_proj\.": ".wo.",
        r"\.(gated_)?mlp\.": ".DenseReluDense.",
        r"\.([qkvo])_proj\.": r".\1.",
    },
)


class T5Norm(RMSNorm):
    """It gives the model's dtype, from a stream that may be wider, with any `dropout`."""

    def __init__(self, make: Builder, config: T5Config, dropout: float = 0.0) -> None:
        super().__init__(make, Axis("embed", config.hidden_size), config.layer_norm_epsilon)
        self.dropout = Dropout(dropout)
        self.dtype = make.dtype

    def __call__(self, x: Hidden) -> Hidden:
        return self.dropout(super().__call__(x).astype(self.dtype))


class T5Block(nnx.Module):
    """Self-attention, in the decoder cross-attention, and feed-forward."""

    def __init__(self, make: Builder, config: T5Config, *, is_decoder: bool) -> None:
        width, rate = config.hidden_size, _dropout_rate(config)

        def attention(cls: type[Attention]) -> Attention:
            heads = config.num_attention_heads
            return cls(
                make,
                width,
                num_heads=heads,
                num_kv_heads=heads,
                head_dim=config.head_dim,
                scale=1.0,
                dropout=rate,
            )

        self.is_decoder = is_decoder
        self.self_attn_norm = T5Norm(make, config)
        self.self_attn = attention(Attention)
        self.self_attn_dropout = Dropout(rate)
        if is_decoder:
            self.cross_attn_norm = T5Norm(make, config)
            self.cross_attn = attention(CrossAttention)
            self.cross_attn_dropout = Dropout(rate)

        self.is_gated = config.is_gated_act
        self.mlp_norm = T5Norm(make, config)
        sizes, act = (width, config.intermediate_size), config.hidden_act
        if self.is_gated:  # under another name, since files call its `up_proj` otherwise
            self.gated_mlp = GatedFeedForward(
                make, *sizes, activation=act, bias=False, dropout=rate
            )
        else:
            self.mlp = FeedForward(make, *sizes, activation=act, bias=False, dropout=rate)
        self.mlp_dropout = Dropout(rate)

    def __call__(
        self, x: Hidden, context: Context, cache: BlockCache | None
    ) -> tuple[Hidden, BlockCache | None]:
        attended, cache = self.self_attn(self.self_attn_norm(x), context, cache)
        x = x + self.self_attn_dropout(attended)
        if self.is_decoder:
            attended, cache = self.cross_attn(self.cross_attn_norm(x), context, cache)
            x = x + self.cross_attn_dropout(attended)
        mlp = self.gated_mlp if self.is_gated else self.mlp
        return x + self.mlp_dropout(mlp(self.mlp_norm(x), x.dtype)), cache


class T5Encoder(SourceEncoder):
    def __init__(self, make: Builder, config: T5Config) -> None:
        self.dropout = Dropout(_dropout_rate(config))
        self.relative_bias = _relative_bias(make, config, is_causal=False)
        blocks = (T5Block(make, config, is_decoder=False) for _ in range(config.encoder_layers))
        self.layers = BlockList(blocks, make.layout)
        self.norm = T5Norm(make, config, _dropout_rate(config))

    def embed_sequence(self, source: Hidden, positions: jax.Array) -> Hidden:
        return _as_stream(self.dropout(source))


class T5Decoder(Decoder[T5Config]):
    config_class = T5Config

    def declare(self, make: Builder) -> None:
        config = self.config
        vocab, embed = Axis("vocab", config.vocab_size), Axis("embed", config.hidden_size)
        self.embed_tokens = Embedding(make, vocab, embed)
        self.dropout = Dropout(_dropout_rate(config))
        self.rotary = None
        self.relative_bias = _relative_bias(make, config, is_causal=True)
        self.layers = nnx.List(
            T5Block(make, config, is_decoder=True) for _ in range(config.num_hidden_layers)
        )
        self.norm = T5Norm(make, config, _dropout_rate(config))

    def embed_sequence(self, embeds: Hidden, positions: jax.Array) -> Hidden:
        return _as_stream(self.dropout(embeds))


@register
class T5Model(EncoderDecoder[T5Config]):
    """T5 without a head."""

    config_class = T5Config
    encoder_class = T5Encoder
    decoder_class = T5Decoder
    checkpoint_names = NAMES


@register
class T5ForConditionalGeneration(Seq2SeqLM[T5Config]):
    """T5 with its language head."""

    config_class = T5Config
    encoder_class = T5Encoder
    decoder_class = T5Decoder
    checkpoint_names = NAMES

    @property
    def head(self) -> Head:
        """The output head, which in the first T5 scales its logits."""
        scale = self.config.hidden_size**-0.5 if self.config.scale_decoder_outputs else 1.0
        return super().head.replace(scale=scale)


@register
class MT5Model(T5Model):
    """mT5 (Xue et al., 2021) without a head."""

    config_class = MT5Config


@register
class MT5ForConditionalGeneration(T5ForConditionalGeneration):
    """mT5 with its language head."""

    config_class = MT5Config


def _relative_bias(make: Builder, config: T5Config, *, is_causal: bool) -> RelativeBias:
    return RelativeBias(
        make,
        config.num_attention_heads,
        config.relative_attention_num_buckets,
        config.relative_attention_max_distance,
        is_causal=is_causal,
    )


def _dropout_rate(config: T5Config) -> float:
    return config.dropout_rate("dropout_rate", 0.1)


def _as_stream(embeds: Hidden) -> Hidden:
    """T5 was trained in bfloat16, and what its feed-forwards add is too large for float16."""
    return embeds.astype(jnp.float32) if embeds.dtype == jnp.float16 else embeds
