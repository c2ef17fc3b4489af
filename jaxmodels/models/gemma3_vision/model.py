"""Gemma 3 with images (Gemma Team, 2025).

SigLIP reads each tile, whose patches are pooled to a few tokens. In every layer of the language
model, the tokens of a tile see each other both ways.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from flax import nnx

from jaxmodels.images import ImageSource, image_size, open_images
from jaxmodels.layers.convolution import average_pool
from jaxmodels.layers.feed_forward import Hidden
from jaxmodels.layers.linear import Linear
from jaxmodels.layers.norms import RMSNorm
from jaxmodels.modeling.image_formats import Images, Pixels, Tiles
from jaxmodels.modeling.image_text import ImageTextModel
from jaxmodels.modeling.registry import register
from jaxmodels.modeling.siglip import SiglipTower, siglip_renames
from jaxmodels.modeling.standard_decoder import STANDARD_NAMES
from jaxmodels.models.gemma3_vision import processor
from jaxmodels.models.gemma3_vision.config import Gemma3Config
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import Builder, Role

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

NAMES = replace(
    STANDARD_NAMES,
    towers=r"vision_tower\.(vision_model\.)?head\.",  # SigLIP's pooling, which Gemma doesn't use
    # To the names of transformers' modules, which are also those in an adapter.
    renames={
        r"^model\.": "model.language_model.",
        **siglip_renames("vision_tower"),
        r"^(vision_tower|multi_modal_projector)\.": r"model.\1.",
    },
    transposed=("mm_input_projection",),
    # And on to the older ones that are published. Files may have either.
    final_renames={
        r"mm_input_projection\.weight$": "mm_input_projection_weight",
        r"^model\.language_model\.": "language_model.model.",
        r"^lm_head\.": "language_model.lm_head.",
        r"^model\.vision_tower\.": "vision_tower.vision_model.",
        r"^model\.": "",
    },
    old_spellings={r"^language_model\.(model\.)?": "", r"\.vision_model\.": "."},
)


class Projector(nnx.Module):
    """From a tile's patches to its tokens: pool, normalize and project."""

    def __init__(self, make: Builder, config: Gemma3Config) -> None:
        vision = config.vision_config
        channels, embed = Axis("channel", vision.hidden_size), Axis("embed", config.hidden_size)
        self.mm_soft_emb_norm = RMSNorm(make, channels, vision.layer_norm_eps, zero_centered=True)
        self.mm_input_projection = Linear(make, [channels], [embed], bias=False)
        self.side = vision.patches_per_side
        self.pool_size = config.pool_size

    def __call__(self, patches: Hidden) -> Hidden:
        tiles, _, channels = patches.shape
        pooled = average_pool(patches.reshape(tiles, self.side, self.side, -1), self.pool_size)
        return self.mm_input_projection(self.mm_soft_emb_norm(pooled.reshape(tiles, -1, channels)))


@register
class Gemma3ForConditionalGeneration(ImageTextModel):
    """Gemma 3 with a `vision_tower`. `model` is the bare `Gemma3TextModel`."""

    config: Gemma3Config
    config_class = Gemma3Config
    checkpoint_names = NAMES
    settings_class = processor.PanAndScan
    image_format = Tiles(is_flat=True)
    image_placeholder = processor.START
    token_types_name = "token_type_ids"
    images_are_embeddings = False

    def declare(self, make: Builder) -> None:
        config = self.config
        self.vision_tower = SiglipTower(make.with_role(Role.IMAGE_ENCODER), config.vision_config)
        self.multi_modal_projector = Projector(make.with_role(Role.IMAGE_PROJECTOR), config)
        self._declare_language_model(make)

    @property
    def placeholder_ids(self) -> set[int]:
        return {self.config.image_token_id, self.config.boi_token_id}

    @property
    def bidirectional_span(self) -> int:
        return self.config.tokens_per_image

    def encode_images(self, pixels: Pixels) -> Hidden:
        return self.multi_modal_projector(self.vision_tower(pixels.astype(self.dtype)))

    def preprocess_images(self, images: Images) -> np.ndarray:
        settings = self._settings
        tiles = [settings.pixel_values(image) for image in open_images(images)]
        if not tiles:
            return np.empty((0, 3, self.config.image_size, self.config.image_size), np.float32)
        return np.concatenate(tiles)

    def image_ids(
        self, size: tuple[int, int], tokenizer: "PreTrainedTokenizerBase | None"
    ) -> list[int]:
        return processor.image_ids(len(self._settings.crops(size)), tokenizer, self.config)

    def image_margins(self, image: ImageSource) -> tuple[str, str]:
        settings = self._settings
        if settings.do_pan_and_scan and settings.crops(image_size("An image", image)):
            return processor.BEFORE_ORIGINAL + processor.BREAK, processor.BREAK
        return processor.BREAK, processor.BREAK

    @property
    def _settings(self) -> processor.PanAndScan:
        return processor.PanAndScan.of(self.side_files, self.config)
