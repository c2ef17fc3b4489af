"""SmolLM3 (Bakouch et al., 2025): Llama, in which some layers have no position embedding (NoPE)."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from jaxmodels.errors import JsonObject
from jaxmodels.modeling.causal_lm import CausalLM
from jaxmodels.modeling.config import DERIVED
from jaxmodels.modeling.decoder_config import FULL, SLIDING
from jaxmodels.modeling.field_types import Size
from jaxmodels.modeling.registry import register
from jaxmodels.modeling.rope_formats import RopeFormat
from jaxmodels.modeling.standard_decoder import (
    PreNormBlock,
    StandardConfig,
    StandardDecoder,
    attention,
    feed_forward,
)
from jaxmodels.sharding.parameters import Builder


@dataclass(frozen=True, kw_only=True)
class SmolLM3Config(StandardConfig):
    """The architecture, under transformers' names. The defaults are transformers' too.

    Attributes:
        no_rope_layers: Despite its name, 1 for each layer that has the rotary embedding, and 0 for
            each that has none. By default, every `no_rope_layer_interval`th has none.
        use_sliding_window: Gives the layers with none the `sliding_window`, unless `layer_types`
            says which have it.
    """

    rope_format = RopeFormat(theta=2e6)

    model_type: str = "smollm3"
    vocab_size: int = 128256
    hidden_size: int = 2048
    num_hidden_layers: int = 36
    num_attention_heads: int = 16
    num_key_value_heads: int = 4
    max_position_embeddings: int = 32768
    no_rope_layers: tuple[Literal[0, 1], ...] = DERIVED  # may be longer than the model
    no_rope_layer_interval: Size | None = 4
    use_sliding_window: bool = False
    tie_word_embeddings: bool = True
    pad_token_id: int | None = 128004
    bos_token_id: int | None = 128000
    eos_token_id: int | tuple[int, ...] | None = 128001

    def derived_values(self) -> JsonObject:
        num_layers, period = self.num_hidden_layers, self.no_rope_layer_interval or 4
        has_rope = self.no_rope_layers
        if has_rope is None:
            has_rope = [1 if (layer + 1) % period else 0 for layer in range(num_layers)]
        values = super().derived_values() | {"no_rope_layers": has_rope}
        if self.layer_types is None and len(has_rope) >= num_layers:
            has_window = self.use_sliding_window and self.sliding_window is not None
            without_rope = SLIDING if has_window else FULL
            values["layer_types"] = [
                FULL if flag else without_rope for flag in has_rope[:num_layers]
            ]
        return values

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if len(self.no_rope_layers) < self.num_hidden_layers:
            yield "no_rope_layers must have a 0 or a 1 for every layer"


@register
class SmolLM3Model(StandardDecoder[SmolLM3Config]):
    """SmolLM3 without a head: from tokens to hidden states."""

    config_class = SmolLM3Config

    def block(self, make: Builder, layer: int) -> PreNormBlock:
        config = self.config
        rotary = 0 if config.no_rope_layers[layer] else None
        self_attn = attention(make, config, layer, rotary=rotary)
        return PreNormBlock(make, config, self_attn, feed_forward(make, config))


@register
class SmolLM3ForCausalLM(CausalLM[SmolLM3Config]):
    """SmolLM3 as a language model. `model` is the bare `SmolLM3Model`."""

    config_class = SmolLM3Config
    decoder_class = SmolLM3Model
