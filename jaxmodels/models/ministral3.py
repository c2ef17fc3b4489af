"""The text model of Ministral 3 (Mistral AI, 2025).

It is Mistral with YaRN, and with queries that lengthen in steps past the trained length, which
keeps attention sharp over many keys. The first Ministral is in mistral.py.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from jaxmodels.errors import is_number
from jaxmodels.layers.rotary import Rotary
from jaxmodels.modeling.causal_lm import CausalLM
from jaxmodels.modeling.config import fixed
from jaxmodels.modeling.registry import register
from jaxmodels.modeling.rope_formats import ORIGINAL_LENGTH, RopeFormat
from jaxmodels.modeling.standard_decoder import StandardConfig, StandardDecoder

QUERY_GROWTH = "llama_4_scaling_beta"


@dataclass(frozen=True, kw_only=True)
class Ministral3Config(StandardConfig):
    """The architecture, under transformers' names. The defaults are Ministral 3 8B's."""

    rope_format = RopeFormat(
        default_scaling={
            "rope_type": "yarn",
            "rope_theta": 1e6,
            "factor": 16.0,
            ORIGINAL_LENGTH: 16384,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            QUERY_GROWTH: 0.1,
        }
    )

    model_type: str = "ministral3"
    vocab_size: int = 131072
    intermediate_size: int = 14336
    num_hidden_layers: int = 34
    num_key_value_heads: int = 8
    head_dim: int = 128
    max_position_embeddings: int = 262144
    rms_norm_eps: float = 1e-5
    layer_types: None = fixed(None)
    attention_bias: bool = fixed(False)
    mlp_bias: bool = fixed(False)
    pad_token_id: int | None = 11

    @property
    def rotary(self) -> Rotary:
        """The position embedding, which also scales the queries."""
        (rotary,) = self._rotaries()
        return replace(rotary, query_growth=self.rope_parameters[QUERY_GROWTH])

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        growth = self.rope_parameters.get(QUERY_GROWTH)
        if not is_number(growth, 0):
            yield f"the rotary settings need a {QUERY_GROWTH} of at least 0, not {growth!r}"


@register
class Ministral3Model(StandardDecoder[Ministral3Config]):
    """Ministral 3 without a head: from tokens to hidden states."""

    config_class = Ministral3Config


@register
class Ministral3ForCausalLM(CausalLM[Ministral3Config]):
    """Ministral 3 as a language model. `model` is the bare `Ministral3Model`."""

    config_class = Ministral3Config
    decoder_class = Ministral3Model
