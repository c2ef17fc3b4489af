"""The configs of Gemma 4 with images: the tower's, and the whole model's, which holds it.

The language model's is in config.py.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from jaxmodels.modeling.field_types import NonNegative, Size
from jaxmodels.modeling.image_config import ImageTextConfig
from jaxmodels.modeling.patch_tower import RotaryTowerConfig
from jaxmodels.modeling.rope_formats import RopeFormat
from jaxmodels.models.gemma4.config import Gemma4TextConfig


@dataclass(frozen=True, kw_only=True)
class Gemma4VisionConfig(RotaryTowerConfig):
    """The tower's sizes, with transformers' defaults.

    Attributes:
        pooling_kernel_size: Each square of this many patches to a side becomes one token.
        position_embedding_size: The most patches along a side of an image.
        use_clipped_linears: Whether each projection keeps its input and its output within bounds.
        standardize: Whether the tokens are shifted and scaled by stored statistics.
    """

    json_names: ClassVar[Mapping[str, str]] = {"hidden_act": "hidden_activation"}
    rope_format = RopeFormat(theta=100.0)

    model_type: str = "gemma4_vision"
    hidden_size: int = 768
    intermediate_size: int = 3072
    num_hidden_layers: int = 16
    num_attention_heads: int = 12
    num_key_value_heads: int = 12
    head_dim: int = 64
    hidden_act: str = "gelu_pytorch_tanh"
    rms_norm_eps: NonNegative = 1e-6
    attention_bias: Literal[False] | None = False  # transformers' tower never has one
    patch_size: Size = 16
    pooling_kernel_size: Size = 3
    position_embedding_size: Size = 10240
    use_clipped_linears: bool = False
    standardize: bool = False


@dataclass(frozen=True, kw_only=True)
class Gemma4Config(ImageTextConfig):
    """Its own sizes are those of `text_config`.

    Attributes:
        boi_token_id: Comes before each image's tokens.
        eoi_token_id: Comes after them.
    """

    text_types = ("gemma4_text",)
    vision_class = Gemma4VisionConfig
    other_media: ClassVar[Mapping[str, int]] = {"video": 258884, "audio": 258881}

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
