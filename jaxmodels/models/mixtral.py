"""Mixtral (Jiang et al., 2024): Mistral, with a few of eight experts for each feed-forward."""

from dataclasses import dataclass

from jaxmodels.modeling.base import Preset
from jaxmodels.modeling.causal_lm import CausalLM
from jaxmodels.modeling.config import fixed
from jaxmodels.modeling.field_types import Rate
from jaxmodels.modeling.mixture import MixtureBlock, MixtureConfig, MixtureNames, softmax_mixture
from jaxmodels.modeling.names import CheckpointNames
from jaxmodels.modeling.registry import register
from jaxmodels.modeling.rope_formats import RopeFormat
from jaxmodels.modeling.standard_decoder import StandardDecoder, attention
from jaxmodels.sharding.parameters import Builder

NAMES = MixtureNames(
    renames={
        r"\.mlp\.": ".block_sparse_moe.",
        r"\.gate_proj\.": ".w1.",
        r"\.down_proj\.": ".w2.",
        r"\.up_proj\.": ".w3.",
    },
    beside_joined_experts=CheckpointNames(),
)


@dataclass(frozen=True, kw_only=True)
class MixtralConfig(MixtureConfig):
    """The architecture, under transformers' names. The defaults are Mixtral 8x7B's."""

    tokenizer_class = "LlamaTokenizer"
    rope_format = RopeFormat(theta=1e6)

    model_type: str = "mixtral"
    intermediate_size: int = 14336
    num_key_value_heads: int = 8
    max_position_embeddings: int = 131072
    rms_norm_eps: float = 1e-5
    attention_bias: bool = fixed(False)
    router_jitter_noise: Rate = 0.0


@register
class MixtralModel(StandardDecoder[MixtralConfig]):
    """Mixtral without a head: from tokens to hidden states."""

    config_class = MixtralConfig
    checkpoint_names = NAMES

    def block(self, make: Builder, layer: int) -> MixtureBlock:
        config = self.config
        self_attn = attention(make, config, layer)
        mlp = softmax_mixture(make, config, jitter=config.router_jitter_noise)
        return MixtureBlock(make, config, self_attn, mlp)


@register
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
