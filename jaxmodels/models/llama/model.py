"""Llama (Touvron et al., 2023): pre-norm blocks of rotary attention and a gated feed-forward."""

from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

from flax import nnx

from jaxmodels.layers.attention import Attention
from jaxmodels.layers.context import Context
from jaxmodels.layers.embedding import Embedding
from jaxmodels.layers.feed_forward import GatedFeedForward, Hidden
from jaxmodels.layers.norms import RMSNorm
from jaxmodels.layers.state.base import BlockCache
from jaxmodels.modeling.decoder import CausalLM, Decoder
from jaxmodels.modeling.names import CheckpointNames
from jaxmodels.modeling.registry import register
from jaxmodels.models.llama.config import LlamaConfig, LlamaLikeConfig
from jaxmodels.models.llama.presets import PRESETS
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import Builder

C = TypeVar("C", bound=LlamaLikeConfig)

NAMES = CheckpointNames(
    leftovers=r"(rotary_emb\.inv_freq|position_ids|attn\.bias|attn\.masked_bias)$"
)


def attention(make: Builder, config: LlamaLikeConfig, index: int, **options: Any) -> Attention:
    return Attention(
        make,
        config.hidden_size,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=config.head_dim,
        qkv_bias=config.attention_bias or config.model_type == "qwen2",
        output_bias=config.attention_bias,
        qk_norm_eps=config.rms_norm_eps if config.model_type.startswith("qwen3") else None,
        window=config.window(index),
        dropout=config.dropout_rate("attention_dropout"),
        **options,
    )


def feed_forward(make: Builder, config: LlamaLikeConfig) -> GatedFeedForward:
    width, inner = config.hidden_size, config.intermediate_size
    return GatedFeedForward(make, width, inner, activation=config.hidden_act, bias=config.mlp_bias)


class LlamaBlock(nnx.Module):
    """Attention and then feed-forward, each added to the stream from its normalized copy."""

    def __init__(
        self, make: Builder, config: LlamaLikeConfig, index: int, **attention_options: Any
    ) -> None:
        embed = Axis("embed", config.hidden_size)
        self.input_layernorm = RMSNorm(make, embed, config.rms_norm_eps)
        self.self_attn = attention(make, config, index, **attention_options)
        self.post_attention_layernorm = RMSNorm(make, embed, config.rms_norm_eps)
        self.mlp: Any = self.feed_forward(make, config, index)

    def feed_forward(self, make: Builder, config: Any, index: int) -> Any:
        return feed_forward(make, config)

    def __call__(
        self, x: Hidden, context: Context, cache: BlockCache | None
    ) -> tuple[Hidden, BlockCache | None]:
        attended, cache = self.self_attn(self.input_layernorm(x), context, cache)
        x = x + attended
        return x + self.mlp(self.post_attention_layernorm(x)), cache


class LlamaLikeDecoder(Decoder[C]):
    """Llama's embedding and final norm, around the blocks of any family."""

    block_class: ClassVar[Callable[..., nnx.Module]] = LlamaBlock  # of (make, config, index)

    def declare(self, make: Builder) -> None:
        config, block = self.config, type(self).block_class
        vocab, embed = Axis("vocab", config.vocab_size), Axis("embed", config.hidden_size)
        self.embed_tokens = Embedding(make, vocab, embed, padding_idx=config.pad_token_id)
        self.rotary = config.rotary
        self.layers = nnx.List(block(make, config, i) for i in range(config.num_hidden_layers))
        self.norm = RMSNorm(make, embed, config.rms_norm_eps)


class LlamaModel(LlamaLikeDecoder[LlamaConfig]):
    """Llama, Mistral, Qwen2 or Qwen3 without a head: from tokens to hidden states."""

    config_class = LlamaConfig
    checkpoint_names = NAMES


class LlamaForCausalLM(CausalLM[LlamaConfig]):
    """Llama, Mistral, Qwen2 or Qwen3 as a language model. `model` is the bare `LlamaModel`."""

    config_class = LlamaConfig
    decoder_class = LlamaModel
    checkpoint_names = NAMES
    presets = PRESETS


for stem in ("Llama", "Mistral", "Ministral", "Qwen2", "Qwen3"):
    register(LlamaForCausalLM, model_type=stem.lower(), architecture=f"{stem}ForCausalLM")
    register(LlamaModel, model_type=stem.lower(), architecture=f"{stem}Model")
