"""Qwen3-VL's config, which holds one for its language model and one for its vision tower."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from jaxmodels.errors import JsonObject, is_int
from jaxmodels.layers.rotary import as_rotaries
from jaxmodels.modeling.config import fixed
from jaxmodels.modeling.decoder_config import DecoderConfig
from jaxmodels.modeling.field_types import NonNegative, Size
from jaxmodels.modeling.image_config import ImageTextConfig
from jaxmodels.modeling.patch_tower import RotaryTowerConfig
from jaxmodels.modeling.rope_formats import RopeFormat
from jaxmodels.modeling.siglip import SiglipConfig
from jaxmodels.modeling.standard_decoder import StandardConfig


@dataclass(frozen=True, kw_only=True)
class QwenVisionConfig(SiglipConfig, RotaryTowerConfig):
    """The tower, under transformers' names and with its defaults. It began as a SigLIP.

    Attributes:
        spatial_merge_size: Each square of this many patches to a side becomes one token.
        temporal_patch_size: The frames in a patch. An image is repeated to fill them.
        num_position_embeddings: A square grid of them, which is stretched over each image.
        deepstack_visual_indexes: The blocks whose outputs the language model's first blocks get.
    """

    json_names: ClassVar[Mapping[str, str]] = {
        "num_hidden_layers": "depth",
        "num_attention_heads": "num_heads",
        "num_channels": "in_channels",
    }

    model_type: str = "qwen3_vl_vision"
    hidden_size: int = 1152
    intermediate_size: int = 4304
    num_hidden_layers: int = 27
    num_attention_heads: int = 16
    spatial_merge_size: Size = 2
    temporal_patch_size: Size = 2
    out_hidden_size: Size = 3584
    num_position_embeddings: Size = 2304
    deepstack_visual_indexes: tuple[int, ...] = (8, 16, 24)
    layer_norm_eps: NonNegative = fixed(1e-6)
    image_size: Size = fixed()  # the side of a square with one patch for each learned position

    def derived_values(self) -> JsonObject:
        image_size = math.isqrt(self.num_position_embeddings) * self.patch_size
        return super().derived_values() | {"image_size": image_size}

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        blocks, depth = self.deepstack_visual_indexes, self.num_hidden_layers
        are_blocks = isinstance(blocks, tuple) and all(is_int(n, 0) and n < depth for n in blocks)
        if not are_blocks or list(blocks) != sorted(set(blocks)):
            yield f"deepstack_visual_indexes must rise from 0 to under {depth}, not {blocks!r}"


@dataclass(frozen=True, kw_only=True)
class Qwen3VLTextConfig(StandardConfig):
    """The language model, under transformers' names and with its defaults."""

    rope_format = RopeFormat(theta=500_000.0)
    multimodal_rotary = (24, 20, 20)

    model_type: str = "qwen3_vl_text"
    vocab_size: int = 151936
    intermediate_size: int = 22016
    num_key_value_heads: int = 32
    head_dim: int = 128
    max_position_embeddings: int = 128000
    bos_token_id: int | None = None
    eos_token_id: int | tuple[int, ...] | None = None
    sliding_window: None = fixed(None)
    layer_types: None = fixed(None)
    mlp_bias: bool = fixed(False)


@dataclass(frozen=True, kw_only=True)
class QwenImageConfig(ImageTextConfig):
    """What Qwen's image models share. A chat template puts the two markers around each image."""

    vision_config: QwenVisionConfig
    vision_start_token_id: int
    vision_end_token_id: int

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        yield from self.token_problems("vision_start_token_id", "vision_end_token_id")
        if (width := self.vision_config.out_hidden_size) != self.hidden_size:
            yield f"vision_config: out_hidden_size must be {self.hidden_size}, not {width}"
        if self.text_config.rope_parameters.get("mrope_interleaved") is False:
            yield "text_config: mrope_interleaved=false isn't supported"
        for rotary in as_rotaries(self.text_config.rotary):
            if rotary.rope_type in ("dynamic", "longrope"):  # they go by the number of tokens
                yield f"text_config: rope_type {rotary.rope_type!r} isn't supported with images"


@dataclass(frozen=True, kw_only=True)
class Qwen3VLConfig(QwenImageConfig):
    """The architecture, under transformers' names."""

    text_types = ("qwen3_vl_text",)
    vision_class = QwenVisionConfig
    other_media: ClassVar[Mapping[str, int]] = {"video": 151656}

    model_type: Literal["qwen3_vl"] = "qwen3_vl"
    text_config: DecoderConfig = field(default_factory=Qwen3VLTextConfig)
    vision_config: QwenVisionConfig = field(
        default_factory=lambda: QwenVisionConfig(out_hidden_size=4096)
    )
    image_token_id: int = 151655
    vision_start_token_id: int = 151652
    vision_end_token_id: int = 151653

    @classmethod
    def text_class(cls, model_type: str) -> type[DecoderConfig]:
        return Qwen3VLTextConfig
