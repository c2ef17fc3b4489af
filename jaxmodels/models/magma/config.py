"""MAGMA's config: GPT-J's, and what its image prefix adds."""

from dataclasses import dataclass, field, fields
from typing import Any

from jaxmodels.errors import is_int, is_number
from jaxmodels.modeling.base import float_dtype
from jaxmodels.modeling.config import DERIVED, MOST_LAYERS
from jaxmodels.models.gptj.config import GPTJConfig


@dataclass(frozen=True, kw_only=True)
class MagmaConfig(GPTJConfig):
    """The fields of `jm.GPTJConfig`, and these. By default, RN50x16 and no adapters.

    Attributes:
        encoder_layers: The blocks in each of the ResNet's four stages.
        encoder_width: The channels after its stem.
        image_size: The side of the square that it sees. Each 32 by 32 pixels become a token.
        image_token_id: Marks an image's tokens in `input_ids`. By default, the last id.
        vision_dtype: The precision of the image prefix. By default, the model's own.
    """

    model_type: str = field(default="magma", init=False)
    vocab_size: int = 50258
    encoder_layers: tuple[int, ...] = (6, 8, 18, 8)
    encoder_width: int = 96
    image_size: int = 384
    use_image_embed_layernorm: bool = True
    image_embed_dropout_prob: float = 0.1
    image_token_id: int = DERIVED
    vision_dtype: Any = None

    def __post_init__(self) -> None:
        if self.image_token_id is None:
            vars(self)["image_token_id"] = self.vocab_size - 1 if is_int(self.vocab_size) else 0
        if self.vision_dtype is not None:
            vars(self)["vision_dtype"] = float_dtype(self.vision_dtype, "vision_dtype").name
        super().__post_init__()

    @property
    def tokens_per_image(self) -> int:
        """How many places an image takes in a row."""
        return (self.image_size // 32) ** 2

    @property
    def lm_config(self) -> GPTJConfig:
        """The language model alone."""
        return GPTJConfig(**{f.name: getattr(self, f.name) for f in fields(GPTJConfig) if f.init})

    @property
    def is_portable(self) -> bool:
        return False

    def _problems(self) -> list[str]:
        depths, width, rate = self.encoder_layers, self.encoder_width, self.image_embed_dropout_prob
        demands = {
            "encoder_layers": (
                isinstance(depths, tuple)
                and [is_int(n, 1) and n <= MOST_LAYERS for n in depths] == [True] * 4,
                f"four positive whole numbers, up to {MOST_LAYERS:,}",
            ),
            "encoder_width": (is_int(width, 2) and width % 2 == 0, "a positive even number"),
            "image_size": (
                is_int(self.image_size, 32) and self.image_size % 32 == 0,
                "a positive multiple of 32",
            ),
            "image_embed_dropout_prob": (is_number(rate, 0) and rate < 1, "from 0 to below 1"),
            "image_token_id": (
                bool(self._bad_sizes)
                or (is_int(self.image_token_id, 0) and self.image_token_id < self.vocab_size),
                "an id in the vocabulary",
            ),
        }
        return super()._problems() + [
            f"{name} must be {demand}, not {getattr(self, name)!r}"
            for name, (met, demand) in demands.items()
            if not met
        ]
