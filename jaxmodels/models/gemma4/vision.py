"""Gemma 4 with images.

An image is scaled to a budget of tokens, in its own proportions. In the larger models, its tokens
see each other both ways in the sliding layers. The audio tower isn't run.
"""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from jaxmodels.errors import JaxModelsError
from jaxmodels.images import open_images
from jaxmodels.layers.head import Head
from jaxmodels.layers.linear import Linear
from jaxmodels.layers.norms import rms_normalize
from jaxmodels.modeling.checks import as_array
from jaxmodels.modeling.image_formats import Images, require_normalized
from jaxmodels.modeling.image_settings import Size
from jaxmodels.modeling.image_text import ImageTextModel
from jaxmodels.modeling.patches import Features, PatchGrid, PatchLanguageModel, PatchRows
from jaxmodels.modeling.registry import register
from jaxmodels.models.gemma4 import processor, text
from jaxmodels.models.gemma4.tower import VisionTower
from jaxmodels.models.gemma4.vision_config import Gemma4Config
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import Builder, Role

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

NAMES = replace(
    text.NAMES,
    embedding="language_model.embed_tokens.weight",
    towers=r"(^|\.)(audio_tower|embed_audio)\.",
    renames={
        **text.NAMES.renames,
        r"^model\.": "model.language_model.",
        r"^vision_tower\.layers\.": "vision_tower.encoder.layers.",
        r"^vision_tower\.": "model.vision_tower.",
        r"^embed_vision\.": "model.embed_vision.embedding_projection.",
    },
    stacked=(*text.NAMES.stacked, "position_embedding_table"),
    final_renames={**text.NAMES.final_renames, r"(\.position_embedding_table)\.weight$": r"\1"},
)


@register
class Gemma4ForConditionalGeneration(ImageTextModel, PatchLanguageModel):
    """Gemma 4 with a `vision_tower`. `model` is the bare `Gemma4TextModel`."""

    config: Gemma4Config
    config_class = Gemma4Config
    checkpoint_names = NAMES
    settings_class = processor.Patcher
    image_placeholder = "<|image|>"
    image_input_names = ("pixel_values", "image_position_ids")
    token_types_name = "mm_token_type_ids"

    def declare(self, make: Builder) -> None:
        vision = self.config.vision_config
        tokens, embed = Axis("channel", vision.hidden_size), Axis("embed", self.config.hidden_size)
        self.vision_tower = VisionTower(make.with_role(Role.IMAGE_ENCODER), vision)
        projector = make.with_role(Role.IMAGE_PROJECTOR)
        self.embed_vision = Linear(projector, [tokens], [embed], bias=False)
        self._declare_language_model(make)

    @property
    def head(self) -> Head:
        """The output head, with its soft cap."""
        return super().head.replace(softcap=self.config.text_config.final_logit_softcapping)

    @property
    def bidirectional_span(self) -> int:
        is_bidirectional = self.config.text_config.use_bidirectional_attention == "vision"
        return max(processor.BUDGETS) if is_bidirectional else 0

    def encode_patches(self, patches: PatchRows) -> Features:
        tokens = rms_normalize(self.vision_tower(patches), self.config.vision_config.rms_norm_eps)
        return self.embed_vision(tokens.astype(self.dtype))[:, :, None]

    # From images to patches.

    @property
    def patch_shape(self) -> tuple[int, int]:
        vision = self.config.vision_config
        return vision.pooling_kernel_size**2, 3 * vision.patch_size**2

    @property
    def token_budget(self) -> int:
        return self._settings.max_soft_tokens if self.preprocessor_config else 1

    def preprocess_images(self, images: Images) -> dict[str, np.ndarray]:
        return self._settings.inputs(open_images(images))

    def token_grid(self, size: Size) -> tuple[int, int]:
        grid = self._settings.token_grid(size)
        self._require_positions(*grid)
        return grid

    def image_ids(self, size: Size, tokenizer: "PreTrainedTokenizerBase | None") -> list[int]:
        config = self.config
        tokens = [config.image_token_id] * math.prod(self.token_grid(size))
        return [config.boi_token_id, *tokens, config.eoi_token_id]

    def patch_grids(self, inputs: dict[str, np.ndarray]) -> list[PatchGrid]:
        shape = "images", "patches", self.patch_shape[1]
        values = as_array("pixel_values", inputs["pixel_values"], *shape)
        require_normalized("pixel_values", values)
        positions = inputs["image_position_ids"]
        as_array("image_position_ids", positions, *values.shape[:2], 2, whole=True)
        # The tower reads values from -1 to 1. Centre them before they are rounded to its dtype.
        centred = 2 * np.asarray(values, np.float32) - 1
        pool = self.config.vision_config.pooling_kernel_size
        grids = [
            processor.in_tokens(*image, pool) for image in zip(centred, positions, strict=True)
        ]
        for grid in grids:
            self._require_positions(*grid.shape[:2])
        return grids

    def _require_positions(self, rows: int, columns: int) -> None:
        vision = self.config.vision_config
        patches = max(rows, columns) * vision.pooling_kernel_size
        if patches > vision.position_embedding_size:
            raise JaxModelsError(
                f"An image would be {patches} patches long, and the model has positions for "
                f"{vision.position_embedding_size}. Crop it, or lower max_soft_tokens."
            )

    @property
    def _settings(self) -> processor.Patcher:
        return processor.Patcher.of(self.side_files, self.config)
