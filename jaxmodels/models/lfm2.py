"""LFM2 (Liquid AI, 2025): a hybrid in which most blocks have a short convolution for attention.

The convolution looks only a few tokens back. So those blocks keep a few inputs for each sequence,
where attention keeps keys and values for each token.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, Self

import jax.numpy as jnp
from flax import nnx

from jaxmodels.errors import Json
from jaxmodels.layers.attention import Attention
from jaxmodels.layers.causal_convolution import CausalConvolution
from jaxmodels.layers.context import Context
from jaxmodels.layers.embedding import Embedding
from jaxmodels.layers.feed_forward import GatedFeedForward, Hidden
from jaxmodels.layers.linear import Linear
from jaxmodels.layers.norms import RMSNorm
from jaxmodels.layers.state.base import BlockCache
from jaxmodels.modeling.causal_lm import CausalLM
from jaxmodels.modeling.config import DERIVED, fixed
from jaxmodels.modeling.decoder import Decoder
from jaxmodels.modeling.decoder_config import FULL, RotaryConfig
from jaxmodels.modeling.field_types import Index, NonNegative, PerLayer, Positive, Size
from jaxmodels.modeling.names import CheckpointNames
from jaxmodels.modeling.registry import register
from jaxmodels.modeling.rope_formats import RopeFormat
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import Builder


@dataclass(frozen=True, kw_only=True)
class Lfm2Config(RotaryConfig):
    """The architecture, under transformers' names. The defaults are transformers' too.

    Attributes:
        layer_types: "conv" or "full_attention" for each layer. Without it, `full_attn_idxs` lists
            the layers that have attention, and by default all do.
        conv_L_cache: How many tokens a convolution spans.
        block_auto_adjust_ff_dim: Makes the feed-forward two thirds of `intermediate_size` wide,
            times `block_ffn_dim_multiplier`, rounded up to a `block_multiple_of`.
    """

    rope_format = RopeFormat(theta=1e6)

    model_type: str = "lfm2"
    vocab_size: int = 65536
    hidden_size: int = 2560
    intermediate_size: int = 12288
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int = 8
    head_dim: int = DERIVED
    hidden_act: str = fixed("silu")
    max_position_embeddings: int = 128_000
    norm_eps: NonNegative = 1e-5
    layer_types: PerLayer[Literal["conv", "full_attention"]] | None = None
    full_attn_idxs: tuple[Index, ...] | None = None
    conv_L_cache: Size = 3
    conv_bias: bool = False
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: Positive | None = 1.0
    block_multiple_of: Size = 256
    tie_word_embeddings: bool = True
    pad_token_id: int | None = 0
    bos_token_id: int | None = 1
    eos_token_id: int | tuple[int, ...] | None = 2

    def has_attention(self, layer: int) -> bool:
        if self.layer_types is not None:
            return self.layer_types[layer] == FULL
        return self.full_attn_idxs is None or layer in self.full_attn_idxs

    @property
    def feed_forward_width(self) -> int:
        if not self.block_auto_adjust_ff_dim:
            return self.intermediate_size
        width = 2 * self.intermediate_size // 3
        if self.block_ffn_dim_multiplier is None:
            return width
        width = int(self.block_ffn_dim_multiplier * width)
        return width + -width % self.block_multiple_of

    @classmethod
    def from_dict(cls, entries: Mapping[str, Json]) -> Self:
        """The published files have two keys of their own, which win over transformers' usual."""
        aliases = {"block_ff_dim": "intermediate_size", "tie_embedding": "tie_word_embeddings"}
        usual = {key: value for key, value in entries.items() if key not in aliases}
        renamed = {aliases[key]: value for key, value in entries.items() if key in aliases}
        return super().from_dict(usual | renamed)


NAMES = CheckpointNames(
    renames={
        r"(^|model\.)norm\.": r"\1embedding_norm.",
        r"\.o_proj\.": ".out_proj.",
        r"\.([qk])_norm\.": r".\1_layernorm.",
        r"\.gate_proj\.": ".w1.",
        r"\.down_proj\.": ".w2.",
        r"\.up_proj\.": ".w3.",
    },
    fused={"in_proj": ("input_gate", "output_gate", "signal")},
)


class GatedShortConvolution(nnx.Module):
    """out(C * convolution(B * x)), where one projection gives the gates B and C, and x."""

    def __init__(self, make: Builder, config: Lfm2Config) -> None:
        embed, bias = Axis("embed", config.hidden_size), config.conv_bias
        # No channel meets another before `out_proj`, so they are split as a feed-forward's are.
        channels = Axis("mlp", config.hidden_size)
        projections = Axis.fused(input_gate=1, output_gate=1, signal=1)
        self.in_proj = Linear(make, [embed], [channels, projections], bias=bias)
        self.conv = CausalConvolution(make, channels, config.conv_L_cache, bias=bias)
        self.out_proj = Linear(make, [channels], [embed], bias=bias)

    def __call__(
        self, x: Hidden, context: Context, cache: BlockCache | None
    ) -> tuple[Hidden, BlockCache | None]:
        # Unstacked along the last axis, this fails in XLA's GPU compiler when FSDP rematerializes.
        input_gate, output_gate, signal = jnp.unstack(jnp.moveaxis(self.in_proj(x), -1, 0))
        convolved, cache = self.conv(input_gate * signal, context, cache)
        return self.out_proj(output_gate * convolved), cache


class Lfm2Block(nnx.Module):
    """Attention or a convolution, and then feed-forward, each from a normalized copy."""

    def __init__(self, make: Builder, config: Lfm2Config, layer: int) -> None:
        width, embed = config.hidden_size, Axis("embed", config.hidden_size)
        self.has_attention = config.has_attention(layer)
        self.operator_norm = RMSNorm(make, embed, config.norm_eps)
        if self.has_attention:
            self.self_attn = Attention(
                make,
                width,
                num_heads=config.num_attention_heads,
                num_kv_heads=config.num_key_value_heads,
                head_dim=config.head_dim,
                qk_norm_eps=config.norm_eps,
            )
        else:
            self.conv = GatedShortConvolution(make, config)
        self.ffn_norm = RMSNorm(make, embed, config.norm_eps)
        self.feed_forward = GatedFeedForward(
            make, width, config.feed_forward_width, activation=config.hidden_act, bias=False
        )

    def __call__(
        self, x: Hidden, context: Context, cache: BlockCache | None
    ) -> tuple[Hidden, BlockCache | None]:
        operator = self.self_attn if self.has_attention else self.conv
        mixed, cache = operator(self.operator_norm(x), context, cache)
        x = x + mixed
        return x + self.feed_forward(self.ffn_norm(x)), cache


@register
class Lfm2Model(Decoder[Lfm2Config]):
    """LFM2 without a head: from tokens to hidden states."""

    config_class = Lfm2Config
    checkpoint_names = NAMES

    def declare(self, make: Builder) -> None:
        config = self.config
        vocab, embed = Axis("vocab", config.vocab_size), Axis("embed", config.hidden_size)
        self.embed_tokens = Embedding(make, vocab, embed, padding_idx=config.pad_token_id)
        self.rotary = config.rotary
        self.layers = nnx.List(Lfm2Block(make, config, i) for i in range(config.num_hidden_layers))
        self.norm = RMSNorm(make, embed, config.norm_eps)


@register
class Lfm2ForCausalLM(CausalLM[Lfm2Config]):
    """LFM2 as a language model. `model` is the bare `Lfm2Model`."""

    config_class = Lfm2Config
    decoder_class = Lfm2Model
    checkpoint_names = NAMES
