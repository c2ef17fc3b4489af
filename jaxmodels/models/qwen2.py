"""Qwen2 (Yang et al., 2024), which is also Qwen2.5: Llama with biases on q, k and v."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, Self

from jaxmodels.errors import Json, JsonObject, is_int
from jaxmodels.modeling.causal_lm import CausalLM
from jaxmodels.modeling.config import fixed
from jaxmodels.modeling.decoder_config import FULL, SLIDING
from jaxmodels.modeling.field_types import MAX_COUNT
from jaxmodels.modeling.registry import register
from jaxmodels.modeling.standard_decoder import (
    STANDARD_NAMES,
    PreNormBlock,
    StandardConfig,
    StandardDecoder,
    attention,
    feed_forward,
)
from jaxmodels.sharding.parameters import Builder


@dataclass(frozen=True, kw_only=True)
class QwenConfig(StandardConfig):
    """What Qwen2 and Qwen3 share: transformers' defaults, and how files state the window."""

    tokenizer_class = "LlamaTokenizer"

    vocab_size: int = 151936
    intermediate_size: int = 22016
    num_key_value_heads: int = 32
    max_position_embeddings: int = 32768
    mlp_bias: bool = fixed(False)
    bos_token_id: int | None = None
    eos_token_id: int | tuple[int, ...] | None = None

    @classmethod
    def from_dict(cls, entries: Mapping[str, Json]) -> Self:
        """Read the contents of a config.json. Its window counts only with `use_sliding_window`."""
        return super().from_dict(read_window(entries, _window_in_upper_layers))

    def to_dict(self) -> JsonObject:
        return super().to_dict() | window_entries(self)


def read_window(
    entries: Mapping[str, Json], older_layer_types: Callable[[JsonObject], list[str] | None]
) -> JsonObject:
    """`entries` with the window that is in use, and with `layer_types` where a file has none."""
    entries = {"sliding_window": 4096, **entries}
    if not entries.pop("use_sliding_window", False):
        entries["sliding_window"] = None
    if entries["sliding_window"] is None:
        entries["layer_types"] = None
    elif entries.get("layer_types") is None:
        entries["layer_types"] = older_layer_types(entries)
    return entries


def window_entries(config: StandardConfig) -> JsonObject:
    layers = range(config.num_hidden_layers)
    return {
        "use_sliding_window": config.sliding_window is not None,
        "layer_types": [SLIDING if config.window(layer) else FULL for layer in layers],
    }


def _window_in_upper_layers(entries: Mapping[str, Json]) -> list[str] | None:
    """The `layer_types` of an older file, whose layers slide from `max_window_layers` up."""
    first, num_layers = entries.get("max_window_layers", 28), entries.get("num_hidden_layers", 32)
    if not is_int(first) or not is_int(num_layers) or num_layers > MAX_COUNT:
        return None
    return [SLIDING if layer >= first else FULL for layer in range(num_layers)]


@dataclass(frozen=True, kw_only=True)
class Qwen2Config(QwenConfig):
    """The architecture, under transformers' names. The defaults are transformers' too."""

    model_type: Literal["qwen2"] = "qwen2"
    attention_bias: bool = fixed(False)


@register
class Qwen2Model(StandardDecoder[Qwen2Config]):
    """Qwen2 without a head: from tokens to hidden states."""

    config_class = Qwen2Config
    checkpoint_names = STANDARD_NAMES

    def block(self, make: Builder, layer: int) -> PreNormBlock:
        config = self.config
        self_attn = attention(make, config, layer, qkv_bias=True)
        return PreNormBlock(make, config, self_attn, feed_forward(make, config))


@register
class Qwen2ForCausalLM(CausalLM[Qwen2Config]):
    """Qwen2 as a language model. `model` is the bare `Qwen2Model`."""

    config_class = Qwen2Config
    decoder_class = Qwen2Model
    checkpoint_names = STANDARD_NAMES
