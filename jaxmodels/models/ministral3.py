"""The text model of Ministral 3 (Mistral AI, 2025).

It is Mistral with YaRN, and with queries that lengthen in steps past the trained length, which
keeps attention sharp over many keys. The first Ministral is a `model_type` of Llama's.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from jaxmodels.errors import is_number
from jaxmodels.layers.rotary import Rotary
from jaxmodels.modeling.config import fixed
from jaxmodels.modeling.decoder import CausalLM
from jaxmodels.modeling.decoder_config import ORIGINAL_LENGTH, RotaryConfig
from jaxmodels.modeling.registry import register
from jaxmodels.models.llama.config import LlamaLikeConfig
from jaxmodels.models.llama.model import LlamaLikeDecoder

_GROWTH = "llama_4_scaling_beta"
_USUAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    ORIGINAL_LENGTH: 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    _GROWTH: 0.1,
}


@dataclass(frozen=True, kw_only=True)
class Ministral3Config(LlamaLikeConfig):
    """The architecture, under transformers' names. The defaults are Ministral 3 8B's."""

    model_type: str = "ministral3"
    vocab_size: int = 131072
    intermediate_size: int = 14336
    num_hidden_layers: int = 34
    num_key_value_heads: int = 8
    head_dim: int = 128
    max_position_embeddings: int = 262144
    rms_norm_eps: float = 1e-5
    layer_types: tuple[str, ...] | None = fixed(None)
    attention_bias: bool = fixed(False)
    mlp_bias: bool = fixed(False)
    pad_token_id: int | None = 11

    @property
    def rotary(self) -> Rotary:
        """The position embedding, which also scales the queries."""
        return replace(super().rotary, query_growth=self.rope_parameters[_GROWTH])

    @staticmethod
    def _complete_rope(given: Mapping[str, Any]) -> dict[str, Any]:
        return RotaryConfig._complete_rope(given or _USUAL_ROPE)

    @staticmethod
    def _pop_rope(entries: dict[str, Any]) -> Any:
        entries["rope_parameters"] = entries.get("rope_parameters") or _USUAL_ROPE
        return RotaryConfig._pop_rope(entries)

    def _rope_problems(self) -> list[str]:
        if not is_number(growth := self.rope_parameters.get(_GROWTH), 0):
            return [f"the rotary settings need a {_GROWTH} of at least 0, not {growth!r}"]
        return super()._rope_problems()


class Ministral3Model(LlamaLikeDecoder[Ministral3Config]):
    """Ministral 3 without a head: from tokens to hidden states."""

    config_class = Ministral3Config


class Ministral3ForCausalLM(CausalLM[Ministral3Config]):
    """Ministral 3 as a language model. `model` is the bare `Ministral3Model`."""

    config_class = Ministral3Config
    decoder_class = Ministral3Model


for cls in (Ministral3ForCausalLM, Ministral3Model):
    register(cls)
