"""The config of Gemma 4 with images, which holds those of its language model and its tower."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from jaxmodels.modeling.image_config import ImageTextConfig
from jaxmodels.models.gemma4.config import Gemma4TextConfig
from jaxmodels.models.gemma4.tower import Gemma4VisionConfig


@dataclass(frozen=True, kw_only=True)
class Gemma4Config(ImageTextConfig):
    """Its own sizes are those of `text_config`.

    Attributes:
        boi_token_id: Comes before each image's tokens.
        eoi_token_id: Comes after them.
    """

    text_types = ("gemma4_text",)
    vision_class = Gemma4VisionConfig

    model_type: str = "gemma4"
    text_config: Gemma4TextConfig = field(default_factory=Gemma4TextConfig)
    vision_config: Gemma4VisionConfig = field(default_factory=Gemma4VisionConfig)
    image_token_id: int = 258880
    boi_token_id: int = 255999
    eoi_token_id: int = 258882
    tie_word_embeddings: bool = True

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        yield from self.token_problems("boi_token_id", "eoi_token_id")
