"""MAGMA's config: GPT-J's, and what its image prefix adds."""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Annotated

from jax.typing import DTypeLike

from jaxmodels.errors import Json, JsonObject, is_int
from jaxmodels.modeling.base import float_dtype
from jaxmodels.modeling.config import DERIVED
from jaxmodels.modeling.field_types import MAX_COUNT, Rate, Rule
from jaxmodels.models.gptj.config import GPTJConfig

_STAGES = 4
_PIXELS_PER_TOKEN = 32  # along each side


def _are_depths(value: Json) -> bool:
    if not isinstance(value, tuple) or len(value) != _STAGES:
        return False
    return all(is_int(depth, 1) and depth <= MAX_COUNT for depth in value)


def _positive_multiple_of(factor: int, wording: str) -> Rule:
    return Rule(wording, lambda value: is_int(value, factor) and value % factor == 0)


Depths = Annotated[
    tuple[int, ...], Rule(f"four positive whole numbers, up to {MAX_COUNT:,}", _are_depths)
]
Width = Annotated[int, _positive_multiple_of(2, "a positive even number")]
Side = Annotated[int, _positive_multiple_of(_PIXELS_PER_TOKEN, "a positive multiple of 32")]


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
    encoder_layers: Depths = (6, 8, 18, 8)
    encoder_width: Width = 96
    image_size: Side = 384
    use_image_embed_layernorm: bool = True
    image_embed_dropout_prob: Rate = 0.1
    image_token_id: int = DERIVED
    vision_dtype: DTypeLike | None = None

    def derived_values(self) -> JsonObject:
        values = super().derived_values()
        if self.image_token_id is None:
            values["image_token_id"] = self.vocab_size - 1
        if self.vision_dtype is not None:
            values["vision_dtype"] = float_dtype(self.vision_dtype, "vision_dtype").name
        return values

    @property
    def tokens_per_image(self) -> int:
        """How many places an image takes in a row."""
        return (self.image_size // _PIXELS_PER_TOKEN) ** 2

    @property
    def lm_config(self) -> GPTJConfig:
        """The language model alone."""
        return GPTJConfig(**language_model_fields(self))

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        token_id = self.image_token_id
        if not (is_int(token_id, 0) and token_id < self.vocab_size):
            yield f"image_token_id must be an id in the vocabulary, not {token_id!r}"


def language_model_fields(config: GPTJConfig) -> JsonObject:
    """The arguments that make the GPT-J in this config."""
    return {spec.name: getattr(config, spec.name) for spec in fields(GPTJConfig) if spec.init}
