"""SmolVLM's config, which holds one for its language model and one for its vision tower."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from jaxmodels.errors import is_int
from jaxmodels.modeling.decoder_config import DecoderConfig
from jaxmodels.modeling.field_types import Size
from jaxmodels.modeling.image_config import ImageTextConfig
from jaxmodels.modeling.siglip import SiglipConfig
from jaxmodels.models.llama import LlamaConfig


@dataclass(frozen=True, kw_only=True)
class VisionConfig(SiglipConfig):
    """SigLIP's sizes, with transformers' defaults for this family."""

    model_type: str = "idefics3_vision"
    hidden_size: int = 1152
    num_attention_heads: int = 16
    patch_size: Size = 32


@dataclass(frozen=True, kw_only=True)
class SmolVLMConfig(ImageTextConfig):
    """Its own sizes are those of `text_config`.

    Attributes:
        scale_factor: Each square of this many patches to a side becomes one token.
        image_token_id: Marks an image's tokens in `input_ids`.
    """

    # Those whose checkpoints have Llama's names, and whose head is a plain one.
    text_types = ("llama", "mistral", "ministral", "qwen2", "qwen3")
    vision_class = VisionConfig

    model_type: Literal["idefics3", "smolvlm"] = "idefics3"
    text_config: DecoderConfig = field(default_factory=partial(LlamaConfig, vocab_size=128259))
    vision_config: VisionConfig = field(
        default_factory=partial(VisionConfig, image_size=364, patch_size=14)
    )
    scale_factor: int = 2
    image_token_id: int = 128257

    @property
    def image_size(self) -> int:
        """The side of a tile."""
        return self.vision_config.image_size

    @property
    def tokens_per_image(self) -> int:
        """How many places a tile takes in a row."""
        return (self.vision_config.patches_per_side // self.scale_factor) ** 2

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        side, factor = self.vision_config.patches_per_side, self.scale_factor
        if not is_int(factor, 1) or side % factor:
            yield f"scale_factor must divide the {side} patches of a side, not {factor!r}"
