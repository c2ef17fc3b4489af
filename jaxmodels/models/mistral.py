"""Mistral (Jiang et al., 2023): Llama with a sliding window, and never with biases.

Ministral (Mistral AI, 2024) is the same model, with the window in only some of its layers.
"""

from dataclasses import dataclass
from typing import Literal

from jaxmodels.errors import JsonObject
from jaxmodels.modeling.causal_lm import CausalLM
from jaxmodels.modeling.config import fixed
from jaxmodels.modeling.registry import register
from jaxmodels.modeling.standard_decoder import STANDARD_NAMES, StandardConfig, StandardDecoder


@dataclass(frozen=True, kw_only=True)
class MistralConfig(StandardConfig):
    """The architecture, under transformers' names. The defaults are Mistral 7B's.

    Attributes:
        model_type: With `layer_types` it becomes "ministral", as transformers reads such a file.
    """

    tokenizer_class = "LlamaTokenizer"

    model_type: Literal["mistral", "ministral"] = "mistral"
    intermediate_size: int = 14336
    num_key_value_heads: int = 8
    max_position_embeddings: int = 131072
    sliding_window: int | None = 4096
    attention_bias: bool = fixed(False)
    mlp_bias: bool = fixed(False)

    def derived_values(self) -> JsonObject:
        values = super().derived_values()
        if self.layer_types is not None:
            values["model_type"] = "ministral"
        return values


@register
class MistralModel(StandardDecoder[MistralConfig]):
    """Mistral or Ministral without a head: from tokens to hidden states."""

    config_class = MistralConfig
    checkpoint_names = STANDARD_NAMES


@register
class MistralForCausalLM(CausalLM[MistralConfig]):
    """Mistral or Ministral as a language model. `model` is the bare `MistralModel`."""

    config_class = MistralConfig
    decoder_class = MistralModel
    checkpoint_names = STANDARD_NAMES


register(MistralModel, model_type="ministral", architecture="MinistralModel")
register(MistralForCausalLM, model_type="ministral", architecture="MinistralForCausalLM")
