"""SmolVLM (Marafioti et al., 2025): SigLIP turns each tile of an image into tokens for a Llama."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from jaxmodels.errors import JaxModelsError, Json
from jaxmodels.images import open_images
from jaxmodels.layers.embedding import Embedding
from jaxmodels.layers.feed_forward import Hidden
from jaxmodels.layers.linear import Linear
from jaxmodels.modeling.registry import register
from jaxmodels.modeling.standard_decoder import STANDARD_NAMES
from jaxmodels.modeling.vision import Images, ImagesAndText, Pixels, VisionLanguageModel
from jaxmodels.models.smolvlm import processor
from jaxmodels.models.smolvlm.config import SmolVLMConfig, language_model_class
from jaxmodels.models.smolvlm.tower import VisionTower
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
        r"^(vision_model\..*)\.o_proj\.": r"\1.out_proj.",
        r"^(vision_model\..*)\.up_proj\.": r"\1.fc1.",
        r"^(vision_model\..*)\.down_proj\.": r"\1.fc2.",
        r"^vision_model\.layers\.": "vision_model.encoder.layers.",
        r"^vision_model\.": "model.vision_model.",
    },
)


def pixel_shuffle(patches: Hidden, side: int, factor: int) -> Hidden:
    """Join each square of `factor` by `factor` patches into one wider vector."""
    tiles = len(patches)
    squares = side // factor  # along each side
    grid = patches.reshape(tiles, squares, factor, squares, -1)
    return grid.swapaxes(2, 3).reshape(tiles, squares**2, -1)


class SmolVLM(VisionLanguageModel):
    """A Llama with a `vision_model` and a `connector`. `model` is the bare decoder."""

    config: SmolVLMConfig
    config_class = SmolVLMConfig
    checkpoint_names = NAMES
    side_file_names = processor.FILES
    task = ImagesAndText()
    image_placeholder = processor.IMAGE
    # One image alone can take over a thousand tokens.
    training_defaults: ClassVar[Mapping[str, float]] = {"max_length": 4096}

    def declare(self, make: Builder) -> None:
        config = self.config
        vocab = Axis("vocab", config.vocab_size)
        embed = Axis("embed", config.hidden_size)
        joined = Axis("channel", config.vision_config.hidden_size * config.scale_factor**2)
        decoder_class = language_model_class(config.text_config.model_type).decoder_class
        self.vision_model = VisionTower(make.with_role(Role.IMAGE_ENCODER), config.vision_config)
        self.connector = Linear(make.with_role(Role.IMAGE_PROJECTOR), [joined], [embed], bias=False)
        self.model = self.nested(decoder_class, make, config.text_config)
        self.lm_head = None if config.tie_word_embeddings else Embedding(make, vocab, embed)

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

    @property
    def preprocessor_config(self) -> Mapping[str, Json]:
        """How images are scaled and cut into tiles. Assign a new dict to change it."""
        return processor.image_settings(self.side_files) or {}

    @preprocessor_config.setter
    def preprocessor_config(self, entries: Mapping[str, Json]) -> None:
        if not isinstance(entries, Mapping):
            raise JaxModelsError("preprocessor_config takes a dict, as that file holds one.")
        files = processor.with_image_settings(self.side_files, entries, self.config)
        processor.Tiler.of(files, self.config)  # to refuse a mistake where it is made
        self.side_files = files


register(SmolVLM, model_type="idefics3", architecture="Idefics3ForConditionalGeneration")
register(SmolVLM, model_type="smolvlm", architecture="SmolVLMForConditionalGeneration")
