"""Mixtral (Jiang et al., 2024): Mistral, with a few of eight experts for each feed-forward."""

from dataclasses import dataclass
from typing import Any

from jaxmodels.errors import is_number
from jaxmodels.layers.experts import MixtureOfExperts
from jaxmodels.modeling.base import Preset
from jaxmodels.modeling.config import fixed
from jaxmodels.modeling.decoder import CausalLM
from jaxmodels.modeling.registry import register
from jaxmodels.models.llama.model import LlamaLikeDecoder
from jaxmodels.models.mixture import MixtureBlock, MixtureConfig, MixtureNames, mixture
from jaxmodels.sharding.parameters import Builder

NAMES = MixtureNames(
    renames={
        r"\.mlp\.": ".block_sparse_moe.",
        r"\.gate_proj\.": ".w1.",
        r"\.down_proj\.": ".w2.",
        r"\.up_proj\.": ".w3.",
    }
)


@dataclass(frozen=True, kw_only=True)
class MixtralConfig(MixtureConfig):
    """The architecture, under transformers' names. The defaults are Mixtral 8x7B's."""

    tokenizer_class = "LlamaTokenizer"

    model_type: str = "mixtral"
    intermediate_size: int = 14336
    num_key_value_heads: int = 8
    max_position_embeddings: int = 131072
    rms_norm_eps: float = 1e-5
    attention_bias: bool = fixed(False)
    router_jitter_noise: float = 0.0

    @staticmethod
    def _complete_rope(given: Any) -> dict[str, Any]:
        return MixtureConfig._complete_rope({"rope_theta": 1e6, **given})

    def _problems(self) -> list[str]:
        found = super()._problems()
        if not (is_number(noise := self.router_jitter_noise, 0) and noise < 1):
            found.append(f"router_jitter_noise must be from 0 to below 1, not {noise!r}")
        return found


class MixtralBlock(MixtureBlock):
    def feed_forward(self, make: Builder, config: MixtralConfig, index: int) -> MixtureOfExperts:
        return mixture(make, config, jitter=config.router_jitter_noise)


class MixtralModel(LlamaLikeDecoder[MixtralConfig]):
    """Mixtral without a head: from tokens to hidden states."""

    config_class = MixtralConfig
    block_class = MixtralBlock
    checkpoint_names = NAMES


class MixtralForCausalLM(CausalLM[MixtralConfig]):
    """Mixtral as a language model. `model` is the bare `MixtralModel`."""

    config_class = MixtralConfig
    decoder_class = MixtralModel
    checkpoint_names = NAMES
    presets = (
        Preset(
            "mixtral-8x7b",
            MixtralConfig(max_position_embeddings=32768),
            "bfloat16",
            aliases=r"(mistralai/)?mixtral-8x7b(-instruct)?(-v0\.1)?",
        ),
    )


for cls in (MixtralForCausalLM, MixtralModel):
    register(cls)
