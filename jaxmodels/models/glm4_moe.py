"""GLM-4.5 (Zeng et al., 2025) and its successors: DeepSeek-V3's experts, with ordinary attention.

Only half of a head's channels turn. The layer for multi-token prediction is kept but not run.
"""

from dataclasses import dataclass

from jaxmodels.modeling.base import Preset
from jaxmodels.modeling.causal_lm import CausalLM
from jaxmodels.modeling.mixture import MixtureBlock
from jaxmodels.modeling.registry import register
from jaxmodels.modeling.rope_formats import PartialRopeFormat
from jaxmodels.modeling.standard_decoder import PreNormBlock, StandardDecoder, attention
from jaxmodels.models.deepseek_v3 import NAMES, DeepseekMixtureConfig, deepseek_block
from jaxmodels.sharding.parameters import Builder


@dataclass(frozen=True, kw_only=True)
class Glm4MoeConfig(DeepseekMixtureConfig):
    """The architecture, under transformers' names. The defaults are transformers' too.

    Attributes:
        attention_bias: For q, k and v, but not for the output.
        use_qk_norm: Gives each query and key head an RMSNorm.
    """

    rope_format = PartialRopeFormat(factor=0.5)
    partial_rotary = True

    model_type: str = "glm4_moe"
    vocab_size: int = 151552
    intermediate_size: int = 10944
    moe_intermediate_size: int = 1408
    num_hidden_layers: int = 46
    num_attention_heads: int = 96
    num_key_value_heads: int = 8
    max_position_embeddings: int = 131072
    rms_norm_eps: float = 1e-5
    use_qk_norm: bool = False
    num_experts: int = 128
    n_group: int = 1
    topk_group: int = 1
    routed_scaling_factor: float = 1.0
    first_k_dense_replace: int = 1
    bos_token_id: int | None = None
    eos_token_id: int | tuple[int, ...] | None = None


@register
class Glm4MoeModel(StandardDecoder[Glm4MoeConfig]):
    """GLM-4.5 without a head: from tokens to hidden states."""

    config_class = Glm4MoeConfig
    checkpoint_names = NAMES

    def block(self, make: Builder, layer: int) -> PreNormBlock | MixtureBlock:
        config = self.config
        eps = config.rms_norm_eps if config.use_qk_norm else None
        self_attn = attention(make, config, layer, output_bias=False, qk_norm_eps=eps)
        return deepseek_block(make, config, layer, self_attn)


_AIR = Glm4MoeConfig(head_dim=128, attention_bias=True, rope_parameters={"rope_theta": 1e6})
_LARGEST = Glm4MoeConfig(
    hidden_size=5120,
    intermediate_size=12288,
    moe_intermediate_size=1536,
    num_hidden_layers=92,
    head_dim=128,
    attention_bias=True,
    use_qk_norm=True,
    num_experts=160,
    routed_scaling_factor=2.5,
    first_k_dense_replace=3,
    rope_parameters={"rope_theta": 1e6},
)


@register
class Glm4MoeForCausalLM(CausalLM[Glm4MoeConfig]):
    """GLM-4.5 as a language model. `model` is the bare `Glm4MoeModel`."""

    config_class = Glm4MoeConfig
    decoder_class = Glm4MoeModel
    checkpoint_names = NAMES
    presets = (
        Preset("glm-4.5", _LARGEST, "bfloat16", aliases=r"zai-org/glm-4\.5"),
        Preset("glm-4.5-air", _AIR, "bfloat16", aliases=r"zai-org/glm-4\.5-air"),
    )
