"""The text model of Gemma 3 (Gemma Team, 2025).

It is Gemma 2 with norms on queries and keys in place of the soft caps. One layer in six is global,
and those have a rotary embedding of their own.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from jaxmodels.errors import JsonObject, is_int
from jaxmodels.modeling.decoder_config import FULL, SLIDING, global_every
from jaxmodels.modeling.registry import register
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


@register
class Gemma3TextModel(Gemma2Model):
    """Gemma 3 without a head: from tokens to hidden states."""

    config_class = Gemma3TextConfig

    def block(self, make: Builder, layer: int) -> GemmaBlock:
        config = self.config
        assert config.layer_types is not None  # derived, if it wasn't given
        scale = config.query_pre_attn_scalar**-0.5
        rotary = ROPE_FORMAT.index(config.layer_types[layer])
        self_attn = attention(make, config, layer, scale=scale, rotary=rotary)
        channels = Axis("head_dim", config.head_dim)
        self_attn.q_norm = gemma_norm(make, config, channels)
        self_attn.k_norm = gemma_norm(make, config, channels)
        return GemmaBlock(make, config, self_attn)


@register
class Gemma3ForCausalLM(Gemma2ForCausalLM):
    """Gemma 3 as a language model. `model` is the bare `Gemma3TextModel`."""

    config_class = Gemma3TextConfig
    decoder_class = Gemma3TextModel
