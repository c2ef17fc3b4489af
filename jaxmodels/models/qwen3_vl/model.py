"""Qwen3-VL (Bai et al., 2025): a Qwen3 that reads each image in its own shape.

Its rotary embedding gives an image's tokens their rows and columns. And as in DeepStack (Meng et
al., 2024), features from within the tower are added to them after each of the first few blocks.
"""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar, TypeVar

import numpy as np

from jaxmodels.images import open_images
from jaxmodels.layers.context import Context
from jaxmodels.layers.feed_forward import Hidden
from jaxmodels.layers.state.base import BlockCache
from jaxmodels.modeling.base import Preset
from jaxmodels.modeling.decoder import Decoder
from jaxmodels.modeling.image_formats import Images
from jaxmodels.modeling.image_text import ImageTextModel
from jaxmodels.modeling.names import CheckpointNames
from jaxmodels.modeling.patches import Features, PatchGrid, PatchLanguageModel, PatchRows
from jaxmodels.modeling.registry import register
from jaxmodels.modeling.standard_decoder import (
    STANDARD_NAMES,
    PreNormBlock,
    StandardDecoder,
    attention,
    feed_forward,
)
from jaxmodels.models.qwen3_vl import processor, tower
from jaxmodels.models.qwen3_vl.config import (
    Qwen3VLConfig,
    Qwen3VLTextConfig,
    QwenImageConfig,
    QwenVisionConfig,
)
from jaxmodels.sharding.parameters import Builder

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Names = TypeVar("Names", bound=CheckpointNames)


def with_tower(text_names: Names) -> Names:
    """The names of a whole checkpoint, from those of its language model alone."""
    return replace(
        text_names,
        renames={**text_names.renames, r"^model\.": "model.language_model.", **tower.RENAMES},
        fused={**text_names.fused, **tower.FUSED},
        old_spellings={r"^language_model\.": "", **text_names.old_spellings},
    )


class QwenImageModel(ImageTextModel, PatchLanguageModel):
    """One of Qwen's language models, as `model`, with the tower `visual`."""

    config: QwenImageConfig
    settings_class = processor.QwenImageSettings
    image_placeholder = processor.IMAGE
    image_input_names = ("pixel_values", "image_grid_thw")
    token_types_name = "mm_token_type_ids"
    decoder_class: ClassVar[type[Decoder]]

    def declare(self, make: Builder) -> None:
        self.visual = tower.QwenVisionTower(make, self.config.vision_config)
        self._declare_language_model(make, self.decoder_class)

    def encode_patches(self, patches: PatchRows) -> Features:
        return self.visual(patches)

    @property
    def image_depth(self) -> int:
        return 1 + len(self.config.vision_config.deepstack_visual_indexes)

    @property
    def image_frame(self) -> tuple[list[int], list[int]]:
        return [self.config.vision_start_token_id], [self.config.vision_end_token_id]

    @property
    def patch_shape(self) -> tuple[int, int]:
        sizes = self.config.vision_config
        return sizes.spatial_merge_size**2, 3 * sizes.temporal_patch_size * sizes.patch_size**2

    def preprocess_images(self, images: Images) -> dict[str, np.ndarray]:
        return self._settings.inputs(open_images(images))

    def patch_grids(self, inputs: dict[str, np.ndarray]) -> list[PatchGrid]:
        merge = self.config.vision_config.spatial_merge_size
        return processor.patch_grids(inputs, merge, values=self.patch_shape[1])

    def token_grid(self, size: tuple[int, int]) -> tuple[int, int]:
        return self._settings.token_grid(size)

    def image_ids(
        self, size: tuple[int, int], tokenizer: "PreTrainedTokenizerBase | None"
    ) -> list[int]:
        return [self.config.image_token_id] * math.prod(self.token_grid(size))

    @property
    def _settings(self) -> processor.QwenImageSettings:
        return processor.QwenImageSettings.of(self.side_files, self.config)


class DeepStackBlock(PreNormBlock):
    """Qwen3's block, after which an image's tokens get this layer's features of it."""

    def __call__(
        self, x: Hidden, context: Context, cache: BlockCache | None
    ) -> tuple[Hidden, BlockCache | None]:
        x, cache = super().__call__(x, context, cache)
        return x if context.layer_input is None else x + context.layer_input, cache


class Qwen3VLTextModel(StandardDecoder[Qwen3VLTextConfig]):
    """The language model without its head."""

    config_class = Qwen3VLTextConfig

    def block(self, make: Builder, layer: int) -> DeepStackBlock:
        config = self.config
        self_attn = attention(make, config, layer, qk_norm_eps=config.rms_norm_eps)
        return DeepStackBlock(make, config, self_attn, feed_forward(make, config))


_LARGEST = Qwen3VLConfig(
    text_config=Qwen3VLTextConfig(
        hidden_size=5120,
        intermediate_size=25600,
        num_hidden_layers=64,
        num_attention_heads=64,
        num_key_value_heads=8,
        max_position_embeddings=262144,
        rope_parameters={"rope_theta": 5e6},
    ),
    vision_config=QwenVisionConfig(out_hidden_size=5120),
)


@register
class Qwen3VLForConditionalGeneration(QwenImageModel):
    """Qwen3-VL. `model` is the bare `Qwen3VLTextModel`."""

    config_class = Qwen3VLConfig
    decoder_class = Qwen3VLTextModel
    checkpoint_names = with_tower(STANDARD_NAMES)
    presets = (Preset("qwen3-vl-32b", _LARGEST, "bfloat16"),)
