"""The decoder that most families are a variation on, in parts that a family can swap.

It has a token embedding, blocks of rotary attention and a gated feed-forward, and RMS norms. A
family subclasses `StandardDecoder` and overrides `block`, to pass other options to `attention`,
other sublayers to `PreNormBlock`, or to return a block of its own.

Throughout, `make` is the `Builder` that creates parameters and places them on the mesh.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from flax import nnx

from jaxmodels.layers.attention import Attention
from jaxmodels.layers.context import Context
from jaxmodels.layers.embedding import Embedding
from jaxmodels.layers.feed_forward import GatedFeedForward, Hidden
from jaxmodels.layers.norms import RMSNorm
from jaxmodels.layers.state.base import BlockCache
from jaxmodels.modeling.decoder import Decoder
from jaxmodels.modeling.decoder_config import DecoderConfig
from jaxmodels.modeling.names import CheckpointNames
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import Builder

# The modules have transformers' names, so nothing is renamed. The leftovers are buffers that old
# releases of transformers stored, and that loading skips.
STANDARD_NAMES = CheckpointNames(
    leftovers=r"(rotary_emb\.inv_freq|position_ids|attn\.bias|attn\.masked_bias)$"
)


@dataclass(frozen=True, kw_only=True)
class StandardConfig(DecoderConfig):
    """The fields that this module's parts read.

    A family that lacks one of the options pins it, as in `mlp_bias: bool = fixed(False)`.
    """

    attention_bias: bool = False
    mlp_bias: bool = False


C = TypeVar("C", bound=StandardConfig)


def attention(make: Builder, config: StandardConfig, layer: int, **options: Any) -> Attention:
    """This layer's attention. `options` are `jm.Attention`'s, and win over the config's."""
    configured: dict[str, Any] = {
        "num_heads": config.num_attention_heads,
        "num_kv_heads": config.num_key_value_heads,
        "head_dim": config.head_dim,
        "qkv_bias": config.attention_bias,
        "output_bias": config.attention_bias,
        "window": config.window(layer),
        "dropout": config.dropout_rate("attention_dropout"),
    }
    return Attention(make, config.hidden_size, **configured | options)


def feed_forward(make: Builder, config: StandardConfig) -> GatedFeedForward:
    return GatedFeedForward(
        make,
        config.hidden_size,
        config.intermediate_size,
        activation=config.hidden_act,
        bias=config.mlp_bias,
    )


def rms_norm(make: Builder, config: DecoderConfig) -> RMSNorm:
    return RMSNorm(make, Axis("embed", config.hidden_size), config.rms_norm_eps)


class PreNormBlock(nnx.Module):
    """Attention and then feed-forward. Each reads the normalized stream, and is added to it."""

    def __init__(
        self,
        make: Builder,
        config: DecoderConfig,
        self_attn: Attention,
        mlp: Callable[[Hidden], Hidden],
    ) -> None:
        self.input_layernorm = rms_norm(make, config)
        self.self_attn = self_attn
        self.post_attention_layernorm = rms_norm(make, config)
        self.mlp = mlp

    def __call__(
        self, x: Hidden, context: Context, cache: BlockCache | None
    ) -> tuple[Hidden, BlockCache | None]:
        attended, cache = self.self_attn(self.input_layernorm(x), context, cache)
        x = x + attended
        return x + self.mlp(self.post_attention_layernorm(x)), cache


class StandardDecoder(Decoder[C]):
    """A token embedding, a `block` for each layer, and a final RMS norm."""

    def declare(self, make: Builder) -> None:
        config = self.config
        vocab, embed = Axis("vocab", config.vocab_size), Axis("embed", config.hidden_size)
        self.embed_tokens = Embedding(make, vocab, embed, padding_idx=config.pad_token_id)
        self.rotary = config.rotary
        self.layers = nnx.List(self.block(make, layer) for layer in range(config.num_hidden_layers))
        self.norm = rms_norm(make, config)

    def block(self, make: Builder, layer: int) -> nnx.Module:
        """Make the block of this layer. By default, a pre-norm block as the config describes it."""
        config = self.config
        self_attn = attention(make, config, layer)
        return PreNormBlock(make, config, self_attn, feed_forward(make, config))
