"""Mistral 3: an image keeps its shape, and is read row by row, with a marker after each row."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from jaxmodels.images import open_images
from jaxmodels.modeling.base import Preset
from jaxmodels.modeling.composite import Composite
from jaxmodels.modeling.image_formats import Images
from jaxmodels.modeling.image_text import ImageTextModel, require_tokens
from jaxmodels.modeling.patches import Features, PatchGrid, PatchLanguageModel, PatchRows
from jaxmodels.modeling.registry import register, register_composite
from jaxmodels.modeling.standard_decoder import STANDARD_NAMES
from jaxmodels.models.mistral3 import processor
from jaxmodels.models.mistral3.config import Mistral3Config
from jaxmodels.models.mistral3.processor import BREAK, END, IMAGE, PixtralSettings
from jaxmodels.models.mistral3.tower import PixtralTower, Projector
from jaxmodels.sharding.parameters import Builder, Role

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

NAMES = replace(
    STANDARD_NAMES,
    renames={
        r"^model\.": "model.language_model.",
        r"^vision_tower\.layers\.": "vision_tower.transformer.layers.",
        r"\.merging_layer\.": ".patch_merger.merging_layer.",
        r"^(vision_tower|multi_modal_projector)\.": r"model.\1.",
    },
    old_spellings={r"^language_model\.(model\.)?": ""},
)


@register
class Mistral3ForConditionalGeneration(ImageTextModel, PatchLanguageModel):
    """A Mistral, as `model`, with a `vision_tower` and a `multi_modal_projector`."""

    config: Mistral3Config
    config_class = Mistral3Config
    checkpoint_names = NAMES
    settings_class = PixtralSettings
    image_placeholder = IMAGE
    image_input_names = ("pixel_values", "image_sizes")
    presets = (Preset("mistral-small-3.2-24b", Mistral3Config(), "bfloat16"),)

    def declare(self, make: Builder) -> None:
        config = self.config
        self.vision_tower = PixtralTower(make.with_role(Role.IMAGE_ENCODER), config.vision_config)
        self.multi_modal_projector = Projector(make.with_role(Role.IMAGE_PROJECTOR), config)
        self._declare_language_model(make)

    def encode_patches(self, patches: PatchRows) -> Features:
        hidden = self.vision_tower(patches)[self.config.vision_feature_layer]
        return self.multi_modal_projector(hidden)[:, :, None]

    @property
    def patch_shape(self) -> tuple[int, int]:
        return self.config.spatial_merge_size**2, 3 * self.config.vision_config.patch_size**2

    def preprocess_images(self, images: Images) -> dict[str, np.ndarray]:
        settings = PixtralSettings.of(self.side_files, self.config)
        return settings.inputs(open_images(images), self.config.token_side)

    def patch_grids(self, inputs: dict[str, np.ndarray]) -> list[PatchGrid]:
        return processor.patch_grids(inputs, self.config)

    def token_grid(self, size: tuple[int, int]) -> tuple[int, int]:
        settings = PixtralSettings.of(self.side_files, self.config)
        return settings.token_grid(size, self.config.token_side)

    def image_ids(
        self, size: tuple[int, int], tokenizer: "PreTrainedTokenizerBase | None"
    ) -> list[int]:
        image = self.config.image_token_id
        ids = require_tokens(tokenizer, {IMAGE: image, BREAK: None, END: None}).get_added_vocab()
        rows, columns = self.token_grid(size)
        row = [image] * columns
        return [*row, ids[BREAK]] * (rows - 1) + [*row, ids[END]]


register_composite(
    Composite(
        model_type="mistral3",
        architecture="Mistral3ForConditionalGeneration",
        text_types=Mistral3Config.text_types,
        towers=r"(^|\.)(vision_tower|multi_modal_projector)\.",
        prefix="language_model.model.",
    )
)
