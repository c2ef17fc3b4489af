"""The text model of Gemma 3 (Gemma Team, 2025).

It is Gemma 2 with norms on queries and keys in place of the soft caps. One layer in six is global,
and those have a rotary embedding of their own. EmbeddingGemma (Vera et al., 2025) is the same
model as an encoder.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import jax

from jaxmodels.errors import JsonObject, is_int
from jaxmodels.layers.embedding import Embedding
from jaxmodels.layers.feed_forward import Hidden
from jaxmodels.layers.stack.block_list import BlockList
from jaxmodels.modeling.composite import Composite
from jaxmodels.modeling.decoder_config import FULL, SLIDING, global_every
from jaxmodels.modeling.encoder import Encoder
from jaxmodels.modeling.encoder_config import EncoderConfig
from jaxmodels.modeling.registry import register, register_composite, register_variant
from jaxmodels.modeling.rope_formats import RopeByLayerType, RopeFormat
from jaxmodels.modeling.standard_decoder import attention
from jaxmodels.models.gemma2 import (
    Gemma2Config,
    Gemma2ForCausalLM,
    Gemma2Model,
    GemmaBlock,
    gemma_norm,
)
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import Builder

ROPE_FORMAT = RopeByLayerType(
    {
        FULL: RopeFormat(theta=1e6),
        SLIDING: RopeFormat(theta=1e4, theta_key="rope_local_base_freq", takes_scaling=False),
    }
)


@dataclass(frozen=True, kw_only=True)
class Gemma3TextConfig(Gemma2Config):
    """The fields of `jm.Gemma2Config`, with transformers' defaults for Gemma 3.

    Attributes:
        rope_parameters: A dict for "full_attention" and one for "sliding_attention".
    """

    rope_format = ROPE_FORMAT

    model_type: str = "gemma3_text"
    vocab_size: int = 262208
    max_position_embeddings: int = 131072
    attn_logit_softcapping: float | None = None
    final_logit_softcapping: float | None = None

    def derived_values(self) -> JsonObject:
        values = super().derived_values()
        period = self.extra.get("sliding_window_pattern", 6)
        if self.layer_types is None and is_int(period, 1):
            values["layer_types"] = global_every(period, self.num_hidden_layers)
        return values

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if not is_int(self.extra.get("sliding_window_pattern", 6), 1):
            yield "sliding_window_pattern must be a positive whole number"
        if self.attn_logit_softcapping is not None:
            yield "attn_logit_softcapping must be null: transformers' Gemma 3 ignores it"


def gemma3_block(make: Builder, config: Gemma3TextConfig, layer: int) -> GemmaBlock:
    assert config.layer_types is not None  # derived, if it wasn't given
    scale = config.query_pre_attn_scalar**-0.5
    rotary = ROPE_FORMAT.index(config.layer_types[layer])
    self_attn = attention(make, config, layer, scale=scale, rotary=rotary)
    channels = Axis("head_dim", config.head_dim)
    self_attn.q_norm = gemma_norm(make, config, channels)
    self_attn.k_norm = gemma_norm(make, config, channels)
    return GemmaBlock(make, config, self_attn)


@register
class Gemma3TextModel(Gemma2Model):
    """Gemma 3 without a head: from tokens to hidden states."""

    config: Gemma3TextConfig
    config_class = Gemma3TextConfig

    def block(self, make: Builder, layer: int) -> GemmaBlock:
        return gemma3_block(make, self.config, layer)


@register
class Gemma3ForCausalLM(Gemma2ForCausalLM):
    """Gemma 3 as a language model. `model` is the bare `Gemma3TextModel`."""

    config_class = Gemma3TextConfig
    decoder_class = Gemma3TextModel


@dataclass(frozen=True, kw_only=True)
class Gemma3EncoderConfig(Gemma3TextConfig, EncoderConfig):
    """Gemma 3 that sees both ways. A sliding layer then sees half of its window on each side."""

    use_bidirectional_attention: Literal[True] = True

    def window(self, layer: int) -> int | None:
        span = super().window(layer)
        return None if span is None else span // 2 + 1  # a window counts the token itself


class Gemma3Encoder(Encoder[Gemma3EncoderConfig]):
    """Gemma 3 as an encoder, for embeddings. Files call it `Gemma3TextModel` too."""

    config_class = Gemma3EncoderConfig

    def declare(self, make: Builder) -> None:
        config = self.config
        vocab, embed = Axis("vocab", config.vocab_size), Axis("embed", config.hidden_size)
        self.embed_tokens = Embedding(make, vocab, embed, padding_idx=config.pad_token_id)
        self.rotary = config.rotary
        blocks = [gemma3_block(make, config, layer) for layer in range(config.num_hidden_layers)]
        self.layers = BlockList(blocks, make.layout)
        self.norm = gemma_norm(make, config, embed)

    def embed_ids(self, ids: jax.Array) -> Hidden:
        return self.embed_tokens(ids) * self.config.hidden_size**0.5


register_variant(
    Gemma3Encoder,
    model_type="gemma3_text",
    architecture="Gemma3TextModel",
    flag="use_bidirectional_attention",
)
register_composite(
    Composite(
        model_type="gemma3",
        architecture="Gemma3ForConditionalGeneration",
        text_types=("gemma3_text",),
        towers=r"(^|\.)(vision_tower|multi_modal_projector)\.",
        prefix="language_model.model.",
    )
)
