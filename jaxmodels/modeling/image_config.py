"""The config of an image model, which holds one for its language model and one for its tower."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import ClassVar, Self

from jaxmodels.errors import JaxModelsError, Json, JsonObject, is_int, unknown
from jaxmodels.modeling.causal_lm import CausalLM
from jaxmodels.modeling.config import Config, fixed
from jaxmodels.modeling.decoder_config import DecoderConfig
from jaxmodels.modeling.frozen_json import FrozenJson
from jaxmodels.modeling.registry import model_class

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
class TowerConfig(Config):
    """The sizes of a vision transformer, which reads no tokens."""

    is_causal = False

    vocab_size: int = fixed(1)
    max_position_embeddings: int = fixed(1)
    pad_token_id: None = fixed()
    tie_word_embeddings: bool = fixed(False)


@dataclass(frozen=True, kw_only=True)
class ImageTextConfig(Config):
    """Its own sizes are those of `text_config`.

    A family gives the three fields their defaults, and sets `text_types` and `vision_class`.

    Attributes:
        text_types: The model types that `text_config` may have. The first is the default.
        vision_class: What reads `vision_config`.
        other_media: transformers' defaults for `video_token_id` and `audio_token_id`, by medium.
        image_token_id: Marks an image's tokens in `input_ids`.
    """

    text_types: ClassVar[tuple[str, ...]]
    vision_class: ClassVar[type[TowerConfig]]
    other_media: ClassVar[Mapping[str, int]] = {}

    text_config: DecoderConfig
    vision_config: TowerConfig
    image_token_id: int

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

    def problems(self) -> Iterator[str]:
        """The nested configs have checked their own sizes."""
        text_type = self.text_config.model_type
        if text_type not in self.text_types:
            yield unknown("text_config: model_type", text_type, self.text_types)
        yield from self.token_problems("image_token_id")

    def token_problems(self, *names: str) -> Iterator[str]:
        """For each of these fields that isn't an id in the vocabulary."""
        for name in names:
            id = getattr(self, name)
            if not (is_int(id, 0) and id < self.vocab_size):
                key = self.json_names.get(name, name)
                yield f"{key} must be an id in the vocabulary, not {id!r}"

    @property
    def eos_token_id(self) -> int | tuple[int, ...] | None:
        return self.text_config.eos_token_id

    @property
    def load_balancing_weight(self) -> float:
        return self.text_config.load_balancing_weight

    # A text config that lacks one of the next two raises the AttributeError that callers expect.

    @property
    def num_experts_per_tok(self) -> int:
        return getattr(self.text_config, "num_experts_per_tok")  # noqa: B009

    @property
    def trained_in(self) -> str:
        return getattr(self.text_config, "trained_in")  # noqa: B009

    @classmethod
    def text_class(cls, model_type: str) -> type[DecoderConfig]:
        """What reads a `text_config` of one of the `text_types`."""
        config_class = language_model_class(model_type).config_class
        assert issubclass(config_class, DecoderConfig)
        return config_class

    @classmethod
    def from_dict(cls, entries: Mapping[str, Json]) -> Self:
        def read_text(text: JsonObject) -> Config:
            model_type = text.get("model_type", cls.text_types[0])
            if model_type not in cls.text_types:
                raise JaxModelsError(unknown("model_type", model_type, cls.text_types))
            return cls.text_class(model_type).from_dict(text)

        readers = {"text_config": read_text, "vision_config": cls.vision_class.from_dict}
        nested = {name: _read_nested(cls, name, entries, read) for name, read in readers.items()}
        return super().from_dict({**entries, **nested})

    def to_dict(self) -> JsonObject:
        entries = dict(self.extra)
        for spec in fields(self):
            if spec.init and spec.name not in ("extra", "composite"):
                value = getattr(self, spec.name)
                key = self.json_names.get(spec.name, spec.name)
                entries[key] = value.to_dict() if isinstance(value, Config) else value
        return dict(FrozenJson(entries))

    def with_vocab_size(self, size: int) -> Self:
        return replace(self, text_config=self.text_config.with_vocab_size(size))

    def with_layers(self, count: int) -> Self:
        return replace(self, text_config=self.text_config.with_layers(count))


def language_model_class(model_type: str) -> type[CausalLM]:
    """The class of the text model that a `text_config` of this type describes."""
    cls = model_class({"model_type": model_type})
    assert issubclass(cls, CausalLM)
    return cls


def _read_nested(
    cls: type[Config], name: str, outer: Mapping[str, Json], read: Callable[[JsonObject], Config]
) -> Config:
    entries = outer.get(name)
    try:
        if not isinstance(entries, Mapping):
            raise JaxModelsError(f"it must be an object with that part's sizes, not {entries!r}")
        keys = [key for key in entries if key not in _ABOUT_THE_FILE and not key.startswith("_")]
        return read({key: entries[key] for key in keys})
    except JaxModelsError as error:
        problems = [f"{name}: {problem}" for problem in error.problems]
        raise JaxModelsError(f"This {cls.__name__} isn't valid:", problems) from None
