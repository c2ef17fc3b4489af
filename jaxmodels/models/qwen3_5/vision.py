"""Qwen3.5 with images: Qwen3-VL's tower and positions, with no features added to the blocks."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from jaxmodels.modeling.config import fixed
from jaxmodels.modeling.decoder_config import DecoderConfig
from jaxmodels.modeling.registry import register
from jaxmodels.models.qwen3_5 import moe, text
from jaxmodels.models.qwen3_vl.config import QwenImageConfig, QwenVisionConfig
from jaxmodels.models.qwen3_vl.model import QwenImageModel, with_tower


@dataclass(frozen=True, kw_only=True)
class Qwen3_5VisionConfig(QwenVisionConfig):
    model_type: str = "qwen3_5_vision"
    deepstack_visual_indexes: tuple[int, ...] = fixed(())


@dataclass(frozen=True, kw_only=True)
class Qwen3_5Config(QwenImageConfig):
    """The dense architecture, under transformers' names."""

    text_types = ("qwen3_5_text",)
    vision_class = Qwen3_5VisionConfig
    other_media: ClassVar[Mapping[str, int]] = {"video": 248057}

    model_type: str = "qwen3_5"
    text_config: DecoderConfig = field(default_factory=text.Qwen3_5TextConfig)
    vision_config: QwenVisionConfig = field(
        default_factory=lambda: Qwen3_5VisionConfig(out_hidden_size=4096)
    )
    image_token_id: int = 248056
    vision_start_token_id: int = 248053
    vision_end_token_id: int = 248054


@dataclass(frozen=True, kw_only=True)
class Qwen3_5MoeConfig(Qwen3_5Config):
    """The architecture with experts, under transformers' names."""

    text_types = ("qwen3_5_moe_text",)

    model_type: Literal["qwen3_5_moe"] = "qwen3_5_moe"
    text_config: DecoderConfig = field(default_factory=moe.Qwen3_5MoeTextConfig)
    vision_config: QwenVisionConfig = field(
        default_factory=lambda: Qwen3_5VisionConfig(
            model_type="qwen3_5_moe_vision", out_hidden_size=2048
        )
    )


@register
class Qwen3_5ForConditionalGeneration(QwenImageModel):
    """Qwen3.5 as it is published. `model` is the bare `Qwen3_5TextModel`."""

    config_class = Qwen3_5Config
    decoder_class = text.Qwen3_5TextModel
    checkpoint_names = with_tower(text.NAMES)


@register
class Qwen3_5MoeForConditionalGeneration(QwenImageModel):
    """Qwen3.5-MoE as it is published. `model` is the bare `Qwen3_5MoeTextModel`."""

    config_class = Qwen3_5MoeConfig
    decoder_class = moe.Qwen3_5MoeTextModel
    checkpoint_names = with_tower(moe.NAMES)
