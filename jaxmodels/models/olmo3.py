"""Olmo 3 (Team Olmo, 2025): OLMo 2, with a sliding window in three layers of four.

Any rotary scaling is only for the global layers, since the others never see far.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from jaxmodels.errors import JaxModelsError, Json, JsonObject
from jaxmodels.modeling.causal_lm import CausalLM
from jaxmodels.modeling.config import fixed
from jaxmodels.modeling.decoder_config import FULL, SLIDING, global_every
from jaxmodels.modeling.registry import register
from jaxmodels.modeling.rope_formats import RopeByLayerType, RopeFormat
from jaxmodels.modeling.standard_decoder import StandardConfig, StandardDecoder, attention
from jaxmodels.models.olmo2 import Olmo2Block
from jaxmodels.sharding.parameters import Builder

THETA = 500_000.0
ROPE_FORMAT = RopeByLayerType(
    {FULL: RopeFormat(theta=THETA), SLIDING: RopeFormat(theta=THETA, takes_scaling=False)}
)


@dataclass(frozen=True, kw_only=True)
class Olmo3Config(StandardConfig):
    """The architecture, under transformers' names. The defaults are transformers' too.

    Attributes:
        rope_parameters: A dict for "full_attention" and one for "sliding_attention".
    """

    rope_format = ROPE_FORMAT

    model_type: str = "olmo3"
    vocab_size: int = 50304
    rms_norm_eps: float = 1e-5
    sliding_window: int | None = 4096
    mlp_bias: bool = fixed(False)
    pad_token_id: int | None = 1
    bos_token_id: int | None = None
    eos_token_id: int | tuple[int, ...] | None = 50279

    @classmethod
    def from_dict(cls, entries: Mapping[str, Json]) -> Self:
        """transformers gives a top-level `rope_theta` to the global layers alone, by accident."""
        if entries.get("rope_theta", THETA) != THETA and not entries.get("rope_parameters"):
            raise JaxModelsError(
                f"rope_theta={entries['rope_theta']!r} may or may not be for the sliding layers "
                f"too. State it in rope_parameters, which has a dict for {FULL} and for {SLIDING}"
            )
        return super().from_dict(entries)

    def derived_values(self) -> JsonObject:
        values = super().derived_values()
        if self.layer_types is None:
            values["layer_types"] = global_every(4, self.num_hidden_layers)
        return values


@register
class Olmo3Model(StandardDecoder[Olmo3Config]):
    """Olmo 3 without a head: from tokens to hidden states."""

    config_class = Olmo3Config

    def block(self, make: Builder, layer: int) -> Olmo2Block:
        config = self.config
        assert config.layer_types is not None  # derived, if it wasn't given
        rotary = ROPE_FORMAT.index(config.layer_types[layer])
        return Olmo2Block(make, config, attention(make, config, layer, rotary=rotary))


@register
class Olmo3ForCausalLM(CausalLM[Olmo3Config]):
    """Olmo 3 as a language model. `model` is the bare `Olmo3Model`."""

    config_class = Olmo3Config
    decoder_class = Olmo3Model
