"""Mistral 3's config, which holds one for its language model and one for its vision tower."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar, Literal, Self

from jaxmodels.errors import Json, is_int
from jaxmodels.modeling.decoder_config import DecoderConfig
from jaxmodels.modeling.field_types import Activation, Size
from jaxmodels.modeling.image_config import ImageTextConfig
from jaxmodels.modeling.patch_tower import RotaryTowerConfig
from jaxmodels.models.mistral import MistralConfig

_MISTRAL_SMALL = partial(
    MistralConfig,
    vocab_size=131072,
    hidden_size=5120,
    intermediate_size=32768,
    num_hidden_layers=40,
    head_dim=128,
    max_position_embeddings=131072,
    rms_norm_eps=1e-5,
    rope_parameters={"rope_theta": 1e9},
    sliding_window=None,
)


@dataclass(frozen=True, kw_only=True)
class PixtralVisionConfig(RotaryTowerConfig):
    """The tower, under transformers' names and with its defaults."""

    model_type: Literal["pixtral"] = "pixtral"
    hidden_size: int = 1024
    intermediate_size: int = 4096
    num_hidden_layers: int = 24
    num_attention_heads: int = 16
    hidden_act: str = "gelu"
    num_channels: Literal[3] = 3
    patch_size: Size = 16


@dataclass(frozen=True, kw_only=True)
class Mistral3Config(ImageTextConfig):
    """The architecture, under transformers' names. The defaults are Mistral Small 3.2's.

    Attributes:
        spatial_merge_size: Each square of this many patches to a side becomes one token.
        vision_feature_layer: Which of the tower's hidden states the projector reads.
    """

    text_types = ("mistral", "ministral", "ministral3")
    vision_class = PixtralVisionConfig
    json_names: ClassVar[Mapping[str, str]] = {"image_token_id": "image_token_index"}

    model_type: Literal["mistral3"] = "mistral3"
    text_config: DecoderConfig = field(default_factory=_MISTRAL_SMALL)
    vision_config: PixtralVisionConfig = field(
        default_factory=partial(PixtralVisionConfig, patch_size=14, hidden_act="silu")
    )
    image_token_id: int = 10
    spatial_merge_size: Size = 2
    vision_feature_layer: int = -1
    projector_hidden_act: Activation = "gelu"
    multimodal_projector_bias: bool = False

    @property
    def token_side(self) -> int:
        """In pixels."""
        return self.vision_config.patch_size * self.spatial_merge_size

    @classmethod
    def from_dict(cls, entries: Mapping[str, Json]) -> Self:
        """Read the contents of a config.json, as transformers 4 or 5 wrote it."""
        entries = dict(entries)
        if "image_token_id" in entries:
            entries["image_token_index"] = entries.pop("image_token_id")
        if isinstance(text := entries.get("text_config"), Mapping):  # version 4 went by this one
            entries.setdefault("tie_word_embeddings", text.get("tie_word_embeddings", False))
        return super().from_dict(entries)

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        layer, depth = self.vision_feature_layer, self.vision_config.num_hidden_layers
        if not (is_int(layer, -depth - 1) and layer <= depth):
            yield f"vision_feature_layer must be one layer of the tower's {depth}, not {layer!r}"
