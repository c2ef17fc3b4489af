"""SmolVLM (Marafioti et al., 2025): SigLIP turns each tile of an image into tokens for a Llama."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from jaxmodels.errors import JaxModelsError
from jaxmodels.images import open_images
from jaxmodels.layers.embedding import Embedding
from jaxmodels.layers.feed_forward import Hidden
from jaxmodels.layers.linear import Linear
from jaxmodels.modeling.registry import register
from jaxmodels.modeling.vision import ImagesAndText, Pixels, VisionLanguageModel
from jaxmodels.models.llama import model as llama
from jaxmodels.models.smolvlm import processor
from jaxmodels.models.smolvlm.config import SmolVLMConfig
from jaxmodels.models.smolvlm.tower import VisionTower
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import Builder, Role

NAMES = replace(
    llama.NAMES,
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
    tiles, squares = len(patches), side // factor
    grid = patches.reshape(tiles, squares, factor, squares, -1)
    return grid.swapaxes(2, 3).reshape(tiles, squares**2, -1)


class SmolVLM(VisionLanguageModel):
    """A Llama with a `vision_model` and a `connector`. `model` is the bare `LlamaModel`."""

    config: SmolVLMConfig
    config_class = SmolVLMConfig
    checkpoint_names = NAMES
    side_file_names = processor.FILES
    task = ImagesAndText()
    image_placeholder = processor.IMAGE
    # One image alone can take over a thousand tokens.
    training_defaults: ClassVar[Mapping[str, float]] = {"max_length": 4096}

    def declare(self, make: Builder) -> None:
        config, vision = self.config, self.config.vision_config
        vocab, embed = Axis("vocab", config.vocab_size), Axis("embed", config.hidden_size)
        self.vision_model = VisionTower(make.with_role(Role.IMAGE_ENCODER), vision)
        joined = Axis("channel", vision.hidden_size * config.scale_factor**2)
        self.connector = Linear(make.with_role(Role.IMAGE_PROJECTOR), [joined], [embed], bias=False)
        self.model = self.nested(llama.LlamaModel, make, config.text_config)
        self.lm_head = None if config.tie_word_embeddings else Embedding(make, vocab, embed)

    def encode_images(self, pixels: Pixels) -> Hidden:
        patches = self.vision_model(pixels.astype(self.dtype))
        side, factor = self.config.vision_config.patches_per_side, self.config.scale_factor
        return self.connector(pixel_shuffle(patches, side, factor))

    def preprocess_images(self, images: Any) -> np.ndarray:
        tiler, size = processor.Tiler.of(self.side_files, self.config), self.config.image_size
        none = np.empty((0, 3, size, size), np.float32)
        return np.concatenate([none, *map(tiler.pixel_values, open_images(images))])

    def image_ids(self, size: tuple[int, int], tokenizer: Any) -> list[int]:
        grid = processor.Tiler.of(self.side_files, self.config).grid(size)
        return processor.image_ids(grid, tokenizer, self.config)

    @property
    def preprocessor_config(self) -> Mapping[str, Any]:
        """How images are scaled and cut into tiles. Assign a new dict to change it."""
        return processor.image_settings(self.side_files) or {}

    @preprocessor_config.setter
    def preprocessor_config(self, entries: Mapping[str, Any]) -> None:
        if not isinstance(entries, Mapping):
            raise JaxModelsError("preprocessor_config takes a dict, as that file holds one.")
        files = processor.with_image_settings(self.side_files, entries, self.config)
        processor.Tiler.of(files, self.config)  # to refuse a mistake where it is made
        self.side_files = files


register(SmolVLM, model_type="idefics3", architecture="Idefics3ForConditionalGeneration")
register(SmolVLM, model_type="smolvlm", architecture="SmolVLMForConditionalGeneration")
