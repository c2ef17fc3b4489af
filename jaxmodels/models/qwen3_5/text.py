"""The dense language model of Qwen3.5: Qwen3-Next's blocks, with a feed-forward for the experts.

Its rotary embedding has three positions for each token, which in a text are all the same.
"""

from dataclasses import dataclass

from jaxmodels.layers.gated_delta import FUSED_CONVOLUTION, FUSED_PROJECTION
from jaxmodels.modeling.base import Preset
from jaxmodels.modeling.causal_lm import CausalLM
from jaxmodels.modeling.composite import Composite
from jaxmodels.modeling.names import CheckpointNames
from jaxmodels.modeling.registry import register, register_composite
from jaxmodels.models.qwen3_next import MULTI_TOKEN_PREDICTION, QwenHybridConfig, QwenHybridModel

IMAGE_ENCODER = r"(^|\.)visual\."


@dataclass(frozen=True, kw_only=True)
class Qwen3_5TextConfig(QwenHybridConfig):
    """The architecture, under transformers' names. The defaults are Qwen3.5-9B's sizes."""

    multimodal_rotary = (11, 11, 10)

    model_type: str = "qwen3_5_text"
    vocab_size: int = 248320
    intermediate_size: int = 12288
    num_key_value_heads: int = 4


NAMES = CheckpointNames(
    fused=FUSED_PROJECTION | FUSED_CONVOLUTION,
    towers=MULTI_TOKEN_PREDICTION,
    old_spellings={r"^language_model\.": ""},  # text-only files may keep the whole model's names
)


@register
class Qwen3_5TextModel(QwenHybridModel[Qwen3_5TextConfig]):
    """Qwen3.5 without a head: from tokens to hidden states."""

    config_class = Qwen3_5TextConfig
    checkpoint_names = NAMES


_LARGEST = Qwen3_5TextConfig(
    hidden_size=5120,
    intermediate_size=17408,
    num_hidden_layers=64,
    num_attention_heads=24,
    linear_num_value_heads=48,
    max_position_embeddings=262144,
    rope_parameters={"rope_theta": 1e7},
)


@register
class Qwen3_5ForCausalLM(CausalLM[Qwen3_5TextConfig]):
    """Qwen3.5 as a language model. `model` is the bare `Qwen3_5TextModel`."""

    config_class = Qwen3_5TextConfig
    decoder_class = Qwen3_5TextModel
    checkpoint_names = NAMES
    presets = (Preset("qwen3.5-27b", _LARGEST, "bfloat16"),)


register_composite(
    Composite(
        model_type="qwen3_5",
        architecture="Qwen3_5ForConditionalGeneration",
        text_types=("qwen3_5_text",),
        towers=IMAGE_ENCODER,
    )
)
