"""The config of Gemma 3 with images, which holds those of its language model and its tower."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar

from jaxmodels.modeling.field_types import Size
from jaxmodels.modeling.image_config import ImageTextConfig
from jaxmodels.modeling.siglip import SiglipConfig
from jaxmodels.models.gemma3 import Gemma3TextConfig


@dataclass(frozen=True, kw_only=True)
class Gemma3Config(ImageTextConfig):
    """Its own sizes are those of `text_config`.

    Attributes:
        tokens_per_image: To how many a tile's patches are pooled. It is a square number.
        boi_token_id: Comes before each tile's tokens.
        eoi_token_id: Comes after them.
    """

    text_types = ("gemma3_text",)
    vision_class = SiglipConfig
    json_names: ClassVar[Mapping[str, str]] = {
        "tokens_per_image": "mm_tokens_per_image",
        "image_token_id": "image_token_index",
        "boi_token_id": "boi_token_index",
        "eoi_token_id": "eoi_token_index",
    }

    model_type: str = "gemma3"
    text_config: Gemma3TextConfig = field(default_factory=Gemma3TextConfig)
    vision_config: SiglipConfig = field(
        default_factory=partial(
            SiglipConfig, image_size=896, patch_size=14, extra={"vision_use_head": False}
        )
    )
    tokens_per_image: Size = 256
    image_token_id: int = 262144
    boi_token_id: int = 255999
    eoi_token_id: int = 256000
    tie_word_embeddings: bool = True

    @property
    def image_size(self) -> int:
        """The side of a tile."""
        return self.vision_config.image_size

    @property
    def pool_size(self) -> int:
        """Each square of this many patches to a side becomes one token."""
        return self.vision_config.patches_per_side // math.isqrt(self.tokens_per_image)

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        yield from self.token_problems("boi_token_id", "eoi_token_id")
        side = self.vision_config.patches_per_side
        if self.pool_size**2 * self.tokens_per_image != side**2:
            yield (
                f"mm_tokens_per_image must be the square of a number that divides the {side} "
                f"patches of a side, not {self.tokens_per_image}"
            )
        if self.text_config.final_logit_softcapping is not None:
            yield (
                "text_config: final_logit_softcapping must be null: with images, transformers' "
                "Gemma 3 ignores it"
            )
