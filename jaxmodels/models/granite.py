"""Granite (Granite Team, 2024): Llama with four constant multipliers.

They scale the embeddings, the attention scores, each sublayer's output and the logits.
"""

from dataclasses import dataclass
from typing import ClassVar

import jax
from flax import nnx

from jaxmodels.layers.context import Context
from jaxmodels.layers.feed_forward import Hidden
from jaxmodels.layers.head import Head
from jaxmodels.layers.state.base import BlockCache
from jaxmodels.modeling.causal_lm import CausalLM
from jaxmodels.modeling.config import fixed
from jaxmodels.modeling.field_types import Positive
from jaxmodels.modeling.registry import register
from jaxmodels.modeling.standard_decoder import (
    StandardConfig,
    StandardDecoder,
    attention,
    feed_forward,
    rms_norm,
)
from jaxmodels.sharding.parameters import Builder


@dataclass(frozen=True, kw_only=True)
class GraniteConfig(StandardConfig):
    """The architecture, under transformers' names. The defaults are transformers' too.

    Attributes:
        attention_multiplier: Scales the scores, in place of `head_dim ** -0.5`.
        logits_scaling: Divides the logits.
    """

    model_type: str = "granite"
    embedding_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0
    sliding_window: None = fixed(None)
    layer_types: None = fixed(None)


def scaled(x: Hidden, multiplier: float) -> Hidden:
    """In float32, since rounding the multiplier to 16 bits would err the same way in each layer."""
    return (x.astype("float32") * multiplier).astype(x.dtype)


class GraniteBlock(nnx.Module):
    """A pre-norm block whose sublayers are scaled before they are added to the stream."""

    def __init__(self, make: Builder, config: GraniteConfig, layer: int) -> None:
        self.input_layernorm = rms_norm(make, config)
        self.self_attn = attention(make, config, layer, scale=config.attention_multiplier)
        self.post_attention_layernorm = rms_norm(make, config)
        self.mlp = feed_forward(make, config)
        self.residual_multiplier = config.residual_multiplier

    def __call__(
        self, x: Hidden, context: Context, cache: BlockCache | None
    ) -> tuple[Hidden, BlockCache | None]:
        attended, cache = self.self_attn(self.input_layernorm(x), context, cache)
        x = x + scaled(attended, self.residual_multiplier)
        transformed = self.mlp(self.post_attention_layernorm(x))
        return x + scaled(transformed, self.residual_multiplier), cache


@register
class GraniteModel(StandardDecoder[GraniteConfig]):
    """Granite without a head: from tokens to hidden states."""

    config_class: ClassVar[type[GraniteConfig]] = GraniteConfig

    def block(self, make: Builder, layer: int) -> nnx.Module:
        return GraniteBlock(make, self.config, layer)

    def embed_sequence(self, embeds: Hidden, positions: jax.Array) -> Hidden:
        """Not in `embed_ids`, since transformers also scales `inputs_embeds`."""
        return scaled(embeds, self.config.embedding_multiplier)


@register
class GraniteForCausalLM(CausalLM[GraniteConfig]):
    """Granite as a language model. `model` is the bare `GraniteModel`."""

    config_class: ClassVar[type[GraniteConfig]] = GraniteConfig
    decoder_class = GraniteModel

    @property
    def head(self) -> Head:
        """The output head, with its scale."""
        return super().head.replace(scale=1 / self.config.logits_scaling)
