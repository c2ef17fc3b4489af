"""The sparse language model of Qwen3.5: the dense one's blocks, each with Qwen3-Next's experts."""

from dataclasses import dataclass

from jaxmodels.modeling.base import Preset
from jaxmodels.modeling.causal_lm import CausalLM
from jaxmodels.modeling.composite import Composite
from jaxmodels.modeling.config import fixed
from jaxmodels.modeling.field_types import Size
from jaxmodels.modeling.mixture import MixtureNames
from jaxmodels.modeling.registry import register, register_composite
from jaxmodels.models.qwen2_moe import QwenMoeConfig, SharedExpertMixture
from jaxmodels.models.qwen3_5 import text
from jaxmodels.models.qwen3_next import QwenHybridModel
from jaxmodels.sharding.parameters import Builder


@dataclass(frozen=True, kw_only=True)
class Qwen3_5MoeTextConfig(text.Qwen3_5TextConfig, QwenMoeConfig):
    """The architecture, under transformers' names. The defaults are Qwen3.5-35B-A3B's sizes."""

    model_type: str = "qwen3_5_moe_text"
    hidden_size: int = 2048
    num_hidden_layers: int = 40
    num_key_value_heads: int = 2
    moe_intermediate_size: int = 512
    shared_expert_intermediate_size: Size = 512
    num_experts: int = 256
    num_experts_per_tok: int = 8
    # No layer is dense, and the gates always add up to one.
    intermediate_size: int = fixed(512)
    decoder_sparse_step: int = fixed(1)
    mlp_only_layers: tuple[int, ...] | None = fixed(())
    norm_topk_prob: bool = fixed(True)


NAMES = MixtureNames(
    fused=text.NAMES.fused, towers=text.NAMES.towers, old_spellings=text.NAMES.old_spellings
)


@register
class Qwen3_5MoeTextModel(QwenHybridModel[Qwen3_5MoeTextConfig]):
    """Qwen3.5-MoE without a head: from tokens to hidden states."""

    config_class = Qwen3_5MoeTextConfig
    checkpoint_names = NAMES

    def mlp(self, make: Builder, layer: int) -> SharedExpertMixture:
        return SharedExpertMixture(make, self.config, self.config.shared_expert_intermediate_size)


_LARGEST = Qwen3_5MoeTextConfig(
    hidden_size=4096,
    num_hidden_layers=60,
    num_attention_heads=32,
    linear_num_value_heads=64,
    moe_intermediate_size=1024,
    shared_expert_intermediate_size=1024,
    num_experts=512,
    num_experts_per_tok=10,
    max_position_embeddings=262144,
    rope_parameters={"rope_theta": 1e7},
)


@register
class Qwen3_5MoeForCausalLM(CausalLM[Qwen3_5MoeTextConfig]):
    """Qwen3.5-MoE as a language model. `model` is the bare `Qwen3_5MoeTextModel`."""

    config_class = Qwen3_5MoeTextConfig
    decoder_class = Qwen3_5MoeTextModel
    checkpoint_names = NAMES
    presets = (Preset("qwen3.5-397b-a17b", _LARGEST, "bfloat16"),)


register_composite(
    Composite(
        model_type="qwen3_5_moe",
        architecture="Qwen3_5MoeForConditionalGeneration",
        text_types=("qwen3_5_moe_text",),
        towers=text.IMAGE_ENCODER,
    )
)
