"""SmolVLM (Marafioti et al., 2025): SigLIP turns each tile of an image into tokens for a Llama."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from jaxmodels.images import open_images
from jaxmodels.layers.feed_forward import Hidden
from jaxmodels.layers.linear import Linear
from jaxmodels.modeling.image_text import ImageTextModel
from jaxmodels.modeling.registry import register
from jaxmodels.modeling.siglip import SiglipTower, siglip_renames
from jaxmodels.modeling.standard_decoder import STANDARD_NAMES
from jaxmodels.modeling.vision import Images, Pixels
from jaxmodels.models.smolvlm import processor
from jaxmodels.models.smolvlm.config import SmolVLMConfig
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import Builder, Role

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

NAMES = replace(
    STANDARD_NAMES,
    embedding="text_model.embed_tokens.weight",
    renames={
        r"^model\.": "model.text_model.",
        r"^connector\.": "model.connector.modality_projection.proj.",
        **siglip_renames("vision_model"),
        r"^vision_model\.": "model.vision_model.",
    },
)


def pixel_shuffle(patches: Hidden, side: int, factor: int) -> Hidden:
    """Join each square of `factor` by `factor` patches into one wider vector."""
    tiles = len(patches)
    squares = side // factor  # along each side
    grid = patches.reshape(tiles, squares, factor, squares, -1)
    return grid.swapaxes(2, 3).reshape(tiles, squares**2, -1)


class SmolVLM(ImageTextModel):
    """A Llama with a `vision_model` and a `connector`. `model` is the bare decoder."""

    config: SmolVLMConfig
    config_class = SmolVLMConfig
    checkpoint_names = NAMES
    settings_class = processor.Tiler
    image_placeholder = processor.IMAGE

    def declare(self, make: Builder) -> None:
        config = self.config
        embed = Axis("embed", config.hidden_size)
        joined = Axis("channel", config.vision_config.hidden_size * config.scale_factor**2)
        self.vision_model = SiglipTower(make.with_role(Role.IMAGE_ENCODER), config.vision_config)
        self.connector = Linear(make.with_role(Role.IMAGE_PROJECTOR), [joined], [embed], bias=False)
        self._declare_language_model(make)

    def encode_images(self, pixels: Pixels) -> Hidden:
        patches = self.vision_model(pixels.astype(self.dtype))
        side = self.config.vision_config.patches_per_side
        return self.connector(pixel_shuffle(patches, side, self.config.scale_factor))

    def preprocess_images(self, images: Images) -> np.ndarray:
        tiler = processor.Tiler.of(self.side_files, self.config)
        tiles = [tiler.pixel_values(image) for image in open_images(images)]
        if not tiles:
            return np.empty((0, 3, self.config.image_size, self.config.image_size), np.float32)
        return np.concatenate(tiles)

    def image_ids(
        self, size: tuple[int, int], tokenizer: "PreTrainedTokenizerBase | None"
    ) -> list[int]:
        grid = processor.Tiler.of(self.side_files, self.config).grid(size)
        return processor.image_ids(grid, tokenizer, self.config)


register(SmolVLM, model_type="idefics3", architecture="Idefics3ForConditionalGeneration")
register(SmolVLM, model_type="smolvlm", architecture="SmolVLMForConditionalGeneration")
