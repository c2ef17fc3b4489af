"""Whisper (Radford et al., 2022): pre-norm blocks, whose encoder reads 30 seconds of sound."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jax
from flax import nnx

from jaxmodels.kernels.attention.interface import Heads
from jaxmodels.layers.attention import Attention
from jaxmodels.layers.context import Context
from jaxmodels.layers.convolution import Convolution
from jaxmodels.layers.cross_attention import CrossAttention
from jaxmodels.layers.dropout import Dropout
from jaxmodels.layers.embedding import Embedding
from jaxmodels.layers.feed_forward import FeedForward, Hidden, activate
from jaxmodels.layers.linear import Linear
from jaxmodels.layers.norms import LayerNorm
from jaxmodels.layers.stack.block_list import BlockList
from jaxmodels.layers.state.base import BlockCache
from jaxmodels.modeling.decoder import Decoder
from jaxmodels.modeling.encoder_decoder import Seq2SeqLM, SourceEncoder
from jaxmodels.modeling.field_types import Size
from jaxmodels.modeling.names import CheckpointNames
from jaxmodels.modeling.registry import register
from jaxmodels.modeling.speech import FRAMES_PER_TOKEN, SpeechConfig, SpeechModel, Transcript
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import Builder

_EPSILON = 1e-5


@dataclass(frozen=True, kw_only=True)
class WhisperConfig(SpeechConfig):
    """The architecture, under transformers' common names. The defaults are whisper-tiny's."""

    tokenizer_class = "WhisperTokenizer"
    json_names: ClassVar[Mapping[str, str]] = {
        "hidden_size": "d_model",
        "intermediate_size": "decoder_ffn_dim",
        "num_hidden_layers": "decoder_layers",
        "num_attention_heads": "decoder_attention_heads",
        "max_position_embeddings": "max_target_positions",
        "hidden_act": "activation_function",
        "initializer_range": "init_std",
    }

    model_type: str = "whisper"
    vocab_size: int = 51865
    hidden_size: int = 384
    encoder_layers: int = 4
    encoder_attention_heads: Size = 6
    encoder_ffn_dim: Size = 1536
    num_hidden_layers: int = 4
    num_attention_heads: int = 6
    intermediate_size: int = 1536
    hidden_act: str = "gelu"
    max_position_embeddings: int = 448
    pad_token_id: int | None = 50256
    eos_token_id: int | tuple[int, ...] | None = 50256
    decoder_start_token_id: int = 50257

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.hidden_size % self.encoder_attention_heads:
            yield (
                f"hidden_size ({self.hidden_size}) must be a multiple of encoder_attention_heads "
                f"({self.encoder_attention_heads})"
            )


_RENAMES = {
    r"^model\.": "decoder.",
    r"coder\.norm\.": "coder.layer_norm.",
    r"\.sinusoids$": ".embed_positions.weight",
    r"\.o_proj\.": ".out_proj.",
    r"\.mlp\.up_proj\.": ".fc1.",
    r"\.mlp\.down_proj\.": ".fc2.",
}
BARE_NAMES = CheckpointNames(
    embedding="decoder.embed_tokens.weight", head="proj_out.weight", renames=_RENAMES
)
NAMES = replace(
    BARE_NAMES, renames=_RENAMES | {r"^(?=encoder|decoder)": "model.", r"^lm_head\.": "proj_out."}
)


class WhisperAttention(Attention):
    """Its keys have no bias, so their projection isn't fused with the others."""

    def declare_projections(self, make: Builder, embed: Axis, *, bias: bool) -> None:
        outputs = [self.kv_heads, self.heads, Axis("head_dim", self.head_dim)]
        self.q_proj = Linear(make, [embed], outputs, bias=bias)
        self.k_proj = Linear(make, [embed], outputs, bias=False)
        self.v_proj = Linear(make, [embed], outputs, bias=bias)

    def project(self, x: Hidden) -> tuple[Heads, Heads, Heads]:
        return self.q_proj(x), self.k_proj(x), self.v_proj(x)


class WhisperBlock(nnx.Module):
    """Self-attention, in the decoder cross-attention, and feed-forward."""

    def __init__(self, make: Builder, config: WhisperConfig, *, is_decoder: bool) -> None:
        width, rate = config.hidden_size, config.dropout_rate("dropout")
        heads = config.num_attention_heads if is_decoder else config.encoder_attention_heads
        embed = Axis("embed", width)
        attention: dict[str, Any] = {
            "num_heads": heads,
            "num_kv_heads": heads,
            "head_dim": width // heads,
            "qkv_bias": True,
            "output_bias": True,
            "dropout": config.dropout_rate("attention_dropout"),
        }

        self.is_decoder = is_decoder
        self.self_attn_layer_norm = LayerNorm(make, embed, _EPSILON)
        self.self_attn = WhisperAttention(make, width, **attention)
        self.self_attn_dropout = Dropout(rate)
        if is_decoder:
            self.encoder_attn_layer_norm = LayerNorm(make, embed, _EPSILON)
            self.encoder_attn = CrossAttention(make, width, key_bias=False, **attention)
            self.encoder_attn_dropout = Dropout(rate)
        self.final_layer_norm = LayerNorm(make, embed, _EPSILON)
        self.mlp = FeedForward(
            make,
            width,
            config.intermediate_size if is_decoder else config.encoder_ffn_dim,
            activation=config.hidden_act,
            dropout=config.dropout_rate("activation_dropout"),
        )
        self.mlp_dropout = Dropout(rate)

    def __call__(
        self, x: Hidden, context: Context, cache: BlockCache | None
    ) -> tuple[Hidden, BlockCache | None]:
        attended, cache = self.self_attn(self.self_attn_layer_norm(x), context, cache)
        x = x + self.self_attn_dropout(attended)
        if self.is_decoder:
            attended, cache = self.encoder_attn(self.encoder_attn_layer_norm(x), context, cache)
            x = x + self.encoder_attn_dropout(attended)
        return x + self.mlp_dropout(self.mlp(self.final_layer_norm(x))), cache


class WhisperEncoder(SourceEncoder):
    """Two convolutions make a token of every two frames. Its positions are stored, not trained."""

    def __init__(self, make: Builder, config: WhisperConfig) -> None:
        width, embed = config.hidden_size, Axis("embed", config.hidden_size)
        self.conv1 = Convolution(make, config.num_mel_bins, width, 3, bias=True, dimensions=1)
        self.conv2 = Convolution(make, width, width, 3, FRAMES_PER_TOKEN, bias=True, dimensions=1)
        positions = Axis("position", config.max_source_positions)
        self.sinusoids = make.statistic(0, [positions], [Axis("channel", width)])
        self.dropout = Dropout(config.dropout_rate("dropout"))
        blocks = (
            WhisperBlock(make, config, is_decoder=False) for _ in range(config.encoder_layers)
        )
        self.layers = BlockList(blocks, make.layout)
        self.norm = LayerNorm(make, embed, _EPSILON)

    def embed_sequence(self, source: jax.Array, positions: jax.Array) -> Hidden:
        x = activate("gelu", self.conv1(source.swapaxes(1, 2)))
        x = activate("gelu", self.conv2(x))
        return self.dropout(x + jax.lax.stop_gradient(self.sinusoids[...]).astype(x.dtype))


class WhisperDecoder(Decoder[WhisperConfig]):
    config_class = WhisperConfig

    def declare(self, make: Builder) -> None:
        config = self.config
        vocab, embed = Axis("vocab", config.vocab_size), Axis("embed", config.hidden_size)
        positions = Axis("position", config.max_position_embeddings)
        self.embed_tokens = Embedding(make, vocab, embed, padding_idx=config.pad_token_id)
        self.embed_positions = Embedding(make, positions, embed)
        self.dropout = Dropout(config.dropout_rate("dropout"))
        self.rotary = None
        self.layers = nnx.List(
            WhisperBlock(make, config, is_decoder=True) for _ in range(config.num_hidden_layers)
        )
        self.norm = LayerNorm(make, embed, _EPSILON)

    def embed_sequence(self, embeds: Hidden, positions: jax.Array) -> Hidden:
        return self.dropout(embeds + self.embed_positions(positions))


class Whisper(SpeechModel[WhisperConfig]):
    config_class = WhisperConfig
    encoder_class = WhisperEncoder
    decoder_class: ClassVar[type[Decoder]] = WhisperDecoder

    @property
    def language_codes(self) -> Mapping[str, str]:
        """By each language's English name, the code that its token spells."""
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        return TO_LANGUAGE_CODE


@register
class WhisperModel(Whisper):
    """Whisper without a head."""

    checkpoint_names = BARE_NAMES


@register
class WhisperForConditionalGeneration(Whisper, Seq2SeqLM[WhisperConfig]):  # type: ignore[misc]
    """Whisper with its language head. `jm.transcribe` runs it on sound of any length."""

    checkpoint_names = NAMES
    task = Transcript()
