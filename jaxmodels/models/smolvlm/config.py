"""SmolVLM's config, which holds one for its language model and one for its vision tower."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal, Self

from jaxmodels.errors import JaxModelsError, Json, JsonObject, is_int, unknown
from jaxmodels.modeling.causal_lm import CausalLM
from jaxmodels.modeling.config import Config, fixed
from jaxmodels.modeling.decoder_config import DecoderConfig
from jaxmodels.modeling.field_types import NonNegative, Size
from jaxmodels.modeling.registry import model_class
from jaxmodels.models.llama import LlamaConfig

# Those whose checkpoints have Llama's names, and whose head is a plain one.
_TEXT_MODEL_TYPES = ("llama", "mistral", "ministral", "qwen2", "qwen3")
# These describe a file. Left in a nested config, they would outlive a change of dtype.
_ABOUT_THE_FILE = ("dtype", "torch_dtype", "transformers_version")
_TAKEN_FROM_TEXT_CONFIG = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "hidden_act",
    "max_position_embeddings",
    "pad_token_id",
    "initializer_range",
)


@dataclass(frozen=True, kw_only=True)
class VisionConfig(Config):
    """SigLIP's sizes, with transformers' defaults."""

    is_causal = False

    model_type: str = "idefics3_vision"
    hidden_size: int = 1152
    intermediate_size: int = 3072
    num_hidden_layers: int = 12
    num_attention_heads: int = 16
    hidden_act: str = "gelu_pytorch_tanh"
    layer_norm_eps: NonNegative = 1e-6
    num_channels: Literal[3] = 3
    image_size: Size = 224
    patch_size: Size = 32
    # It reads no tokens.
    vocab_size: int = fixed(1)
    max_position_embeddings: int = fixed(1)
    pad_token_id: None = fixed()
    tie_word_embeddings: bool = fixed(False)

    @property
    def patches_per_side(self) -> int:
        """Pixels past the last whole patch aren't seen."""
        return self.image_size // self.patch_size

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.patch_size > self.image_size:
            yield (
                "patch_size must be a whole number from 1 to image_size, "
                f"and they are {self.patch_size} and {self.image_size}"
            )


@dataclass(frozen=True, kw_only=True)
class SmolVLMConfig(Config):
    """Its own sizes are those of `text_config`.

    Attributes:
        scale_factor: Each square of this many patches to a side becomes one token.
        image_token_id: Marks an image's tokens in `input_ids`.
    """

    model_type: Literal["idefics3", "smolvlm"] = "idefics3"
    text_config: DecoderConfig = field(default_factory=partial(LlamaConfig, vocab_size=128259))
    vision_config: VisionConfig = field(
        default_factory=partial(VisionConfig, image_size=364, patch_size=14)
    )
    scale_factor: int = 2
    image_token_id: int = 128257

    vocab_size: int = fixed()
    hidden_size: int = fixed()
    intermediate_size: int = fixed()
    num_hidden_layers: int = fixed()
    num_attention_heads: int = fixed()
    hidden_act: str = fixed()
    max_position_embeddings: int = fixed()
    pad_token_id: int | None = fixed()
    initializer_range: float = fixed()

    def derived_values(self) -> JsonObject:
        return {name: getattr(self.text_config, name) for name in _TAKEN_FROM_TEXT_CONFIG}

    @property
    def eos_token_id(self) -> int | tuple[int, ...] | None:
        return self.text_config.eos_token_id

    @property
    def image_size(self) -> int:
        """The side of a tile."""
        return self.vision_config.image_size

    @property
    def tokens_per_image(self) -> int:
        """How many places a tile takes in a row."""
        return (self.vision_config.patches_per_side // self.scale_factor) ** 2

    @classmethod
    def from_dict(cls, entries: Mapping[str, Json]) -> Self:
        nested = {name: _read_nested(name, entries) for name in ("text_config", "vision_config")}
        return super().from_dict({**entries, **nested})

    def to_dict(self) -> JsonObject:
        return {
            **self.extra,
            "model_type": self.model_type,
            "scale_factor": self.scale_factor,
            "image_token_id": self.image_token_id,
            "tie_word_embeddings": self.tie_word_embeddings,
            "text_config": self.text_config.to_dict(),
            "vision_config": self.vision_config.to_dict(),
        }

    def with_vocab_size(self, size: int) -> Self:
        return replace(self, text_config=self.text_config.with_vocab_size(size))

    def with_layers(self, count: int) -> Self:
        return replace(self, text_config=self.text_config.with_layers(count))

    def problems(self) -> Iterator[str]:
        """The nested configs have checked their own sizes."""
        text_type = self.text_config.model_type
        if text_type not in _TEXT_MODEL_TYPES:
            yield unknown("text_config: model_type", text_type, _TEXT_MODEL_TYPES)
        side, factor = self.vision_config.patches_per_side, self.scale_factor
        if not is_int(factor, 1) or side % factor:
            yield f"scale_factor must divide the {side} patches of a side, not {factor!r}"
        if not (is_int(self.image_token_id, 0) and self.image_token_id < self.vocab_size):
            yield f"image_token_id must be an id in the vocabulary, not {self.image_token_id!r}"


def language_model_class(model_type: Json) -> type[CausalLM]:
    """The class of the text model that a `text_config` of this type describes."""
    if model_type not in _TEXT_MODEL_TYPES:
        raise JaxModelsError(unknown("model_type", model_type, _TEXT_MODEL_TYPES))
    cls = model_class({"model_type": model_type})
    assert issubclass(cls, CausalLM)
    return cls


def _read_nested(name: str, outer: Mapping[str, Json]) -> Config:
    entries = outer.get(name)
    try:
        if not isinstance(entries, Mapping):
            raise JaxModelsError(f"it must be an object with that part's sizes, not {entries!r}")
        entries = {
            key: value
            for key, value in entries.items()
            if key not in _ABOUT_THE_FILE and not key.startswith("_")
        }
        if name == "vision_config":
            return VisionConfig.from_dict(entries)
        text_class = language_model_class(entries.get("model_type", "llama"))
        return text_class.config_class.from_dict(entries)
    except JaxModelsError as error:
        problems = [f"{name}: {problem}" for problem in error.problems]
        raise JaxModelsError("This SmolVLMConfig isn't valid:", problems) from None
