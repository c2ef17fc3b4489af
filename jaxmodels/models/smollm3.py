"""SmolLM3 (Bakouch et al., 2025): Llama, in which some layers have no position embedding (NoPE)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxmodels.errors import is_int
from jaxmodels.modeling.config import DERIVED, MOST_LAYERS
from jaxmodels.modeling.decoder import CausalLM
from jaxmodels.modeling.decoder_config import FULL, SLIDING, RotaryConfig
from jaxmodels.modeling.registry import register
from jaxmodels.models.llama.config import LlamaLikeConfig
from jaxmodels.models.llama.model import LlamaBlock, LlamaLikeDecoder
from jaxmodels.sharding.parameters import Builder


@dataclass(frozen=True, kw_only=True)
class SmolLM3Config(LlamaLikeConfig):
    """The architecture, under transformers' names. The defaults are transformers' too.

    Attributes:
        no_rope_layers: Despite its name, 1 for each layer that has the rotary embedding, and 0 for
            each that has none. By default, every `no_rope_layer_interval`th has none.
        use_sliding_window: Gives the layers with none the `sliding_window`, unless `layer_types`
            says which have it.
    """

    model_type: str = "smollm3"
    vocab_size: int = 128256
    hidden_size: int = 2048
    num_hidden_layers: int = 36
    num_attention_heads: int = 16
    num_key_value_heads: int = 4
    max_position_embeddings: int = 32768
    no_rope_layers: tuple[int, ...] = DERIVED
    no_rope_layer_interval: int = 4
    use_sliding_window: bool = False
    tie_word_embeddings: bool = True
    pad_token_id: int | None = 128004
    bos_token_id: int | None = 128000
    eos_token_id: int | tuple[int, ...] | None = 128001

    def __post_init__(self) -> None:
        values, layers, period = vars(self), self.num_hidden_layers, self.no_rope_layer_interval
        if self.no_rope_layers is None and is_int(period, 1) and is_int(layers):
            numbers = range(1, min(layers, MOST_LAYERS) + 1)
            values["no_rope_layers"] = [int(number % period != 0) for number in numbers]
        super().__post_init__()
        if self.layer_types is None:
            slides = self.use_sliding_window and self.sliding_window is not None
            values["layer_types"] = tuple(
                SLIDING if slides and not turns else FULL for turns in self.no_rope_layers[:layers]
            )

    @staticmethod
    def _complete_rope(given: Mapping[str, Any]) -> dict[str, Any]:
        return RotaryConfig._complete_rope({"rope_theta": 2e6, **given})

    def _problems_between_sizes(self) -> list[str]:
        found, flags = super()._problems_between_sizes(), self.no_rope_layers
        if flags is None:
            found.append("no_rope_layer_interval must be a positive whole number")
        elif not (
            isinstance(flags, tuple)
            and len(flags) >= self.num_hidden_layers
            and all(flag in (0, 1) for flag in flags)
        ):
            found.append("no_rope_layers must have a 0 or a 1 for every layer")
        return found


class SmolLM3Block(LlamaBlock):
    """Llama's block, with or without the rotary embedding."""

    def __init__(self, make: Builder, config: SmolLM3Config, index: int) -> None:
        super().__init__(make, config, index, rotary=0 if config.no_rope_layers[index] else None)


class SmolLM3Model(LlamaLikeDecoder[SmolLM3Config]):
    """SmolLM3 without a head: from tokens to hidden states."""

    config_class = SmolLM3Config
    block_class = SmolLM3Block


class SmolLM3ForCausalLM(CausalLM[SmolLM3Config]):
    """SmolLM3 as a language model. `model` is the bare `SmolLM3Model`."""

    config_class = SmolLM3Config
    decoder_class = SmolLM3Model


for cls in (SmolLM3ForCausalLM, SmolLM3Model):
    register(cls)
