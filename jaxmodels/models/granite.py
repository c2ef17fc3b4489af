"""Granite (Granite Team, 2024): Llama with four constant multipliers.

They scale the embeddings, the attention scores, each sublayer's output and the logits.
"""

from dataclasses import dataclass

import jax

from jaxmodels.errors import is_number
from jaxmodels.layers.context import Context
from jaxmodels.layers.feed_forward import Hidden
from jaxmodels.layers.head import Head
from jaxmodels.layers.state.base import BlockCache
from jaxmodels.modeling.config import fixed
from jaxmodels.modeling.decoder import CausalLM
from jaxmodels.modeling.registry import register
from jaxmodels.models.llama.config import LlamaLikeConfig
from jaxmodels.models.llama.model import LlamaBlock, LlamaLikeDecoder
from jaxmodels.sharding.parameters import Builder


@dataclass(frozen=True, kw_only=True)
class GraniteConfig(LlamaLikeConfig):
    """The architecture, under transformers' names. The defaults are transformers' too.

    Attributes:
        attention_multiplier: Scales the scores, in place of `head_dim ** -0.5`.
        logits_scaling: Divides the logits.
    """

    model_type: str = "granite"
    embedding_multiplier: float = 1.0
    attention_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: float = 1.0
    sliding_window: int | None = fixed(None)
    layer_types: tuple[str, ...] | None = fixed(None)

    def _problems(self) -> list[str]:
        return super()._problems() + [
            f"{name} must be a positive number, not {value!r}"
            for name, value in vars(self).items()
            if name.endswith(("_multiplier", "_scaling")) and not is_number(value, 1e-30)
        ]


class GraniteBlock(LlamaBlock):
    """Llama's block, whose sublayers are scaled before they are added to the stream."""

    def __init__(self, make: Builder, config: GraniteConfig, index: int) -> None:
        super().__init__(make, config, index, scale=config.attention_multiplier)
        self.residual_multiplier = config.residual_multiplier

    def __call__(
        self, x: Hidden, context: Context, cache: BlockCache | None
    ) -> tuple[Hidden, BlockCache | None]:
        attended, cache = self.self_attn(self.input_layernorm(x), context, cache)
        x = x + scaled(attended, self.residual_multiplier)
        fed = self.mlp(self.post_attention_layernorm(x))
        return x + scaled(fed, self.residual_multiplier), cache


class GraniteModel(LlamaLikeDecoder[GraniteConfig]):
    """Granite without a head: from tokens to hidden states."""

    config_class = GraniteConfig
    block_class = GraniteBlock

    def embed_sequence(self, embeds: Hidden, positions: jax.Array) -> Hidden:
        """Not in `embed_ids`, since transformers also scales `inputs_embeds`."""
        return scaled(embeds, self.config.embedding_multiplier)


class GraniteForCausalLM(CausalLM[GraniteConfig]):
    """Granite as a language model. `model` is the bare `GraniteModel`."""

    config_class = GraniteConfig
    decoder_class = GraniteModel

    @property
    def head(self) -> Head:
        """The output head, with its scale."""
        return super().head.replace(scale=1 / self.config.logits_scaling)


def scaled(x: Hidden, multiplier: float) -> Hidden:
    """In float32, since rounding the multiplier to 16 bits would err the same way in each layer."""
    return (x.astype("float32") * multiplier).astype(x.dtype)


for cls in (GraniteForCausalLM, GraniteModel):
    register(cls)
