"""A checkpoint that holds a language model among other parts, when it is opened for text.

Its config.json has the language model's under `text_config`. The model that we build is the plain
text one, whose config remembers the rest in a `Composite`, so that saving writes the whole again.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from jaxmodels.errors import JaxModelsError, Json, JsonObject, unknown
from jaxmodels.modeling.frozen_json import FrozenJson

TEXT_CONFIG = "text_config"
# transformers reads these from the outer config, since they are about the head.
_ABOUT_THE_HEAD = ("tie_word_embeddings", "id2label", "label2id", "num_labels", "problem_type")


@dataclass(frozen=True, kw_only=True)
class Composite:
    """One kind of such a checkpoint. A family declares it with `register_composite`.

    Attributes:
        model_type: Of the outer config.
        architecture: What its `architectures` calls the whole, with a language head.
        text_types: Those that its `text_config` may have. The first is the default.
        towers: A pattern for the tensors of its other parts.
        prefix: What its files have before the bare language model's names.
        entries: One checkpoint's outer config.
    """

    model_type: str
    architecture: str
    text_types: tuple[str, ...]
    towers: str
    prefix: str = "model.language_model."
    entries: Mapping[str, Json] = field(default_factory=FrozenJson)

    def name_of_the_whole(self, text_architecture: str) -> str:
        """What transformers calls the whole, when it has the head of this text class."""
        stem = self.architecture.removesuffix("ForConditionalGeneration")
        for ending in ("Model", "ForSequenceClassification"):
            if text_architecture.endswith(ending):
                return stem + ending
        return self.architecture

    def text_entries(self, entries: Mapping[str, Json]) -> JsonObject:
        """The language model's config, from the contents of the whole config.json."""
        text = entries.get(TEXT_CONFIG)
        if not isinstance(text, Mapping):
            raise JaxModelsError(
                f"{TEXT_CONFIG} must be an object with the language model's sizes, not {text!r:.40}"
            )
        text_type = text.get("model_type", self.text_types[0])
        if text_type not in self.text_types:
            what = f"{TEXT_CONFIG}: model_type"
            raise JaxModelsError(unknown(what, text_type, self.text_types, guess=False))
        return {**text, **_about_the_head(entries), "model_type": text_type}

    def with_entries(self, entries: Mapping[str, Json]) -> Self:
        """For the checkpoint whose config.json has these."""
        outer = {key: value for key, value in entries.items() if key != TEXT_CONFIG}
        return replace(self, entries=FrozenJson(outer))

    def around(self, text: Mapping[str, Json]) -> JsonObject:
        """The contents of the whole config.json, from the language model's config."""
        outer = {key: value for key, value in self.entries.items() if key not in _ABOUT_THE_HEAD}
        return outer | _about_the_head(text) | {TEXT_CONFIG: dict(text)}


def _about_the_head(entries: Mapping[str, Json]) -> JsonObject:
    return {key: entries[key] for key in _ABOUT_THE_HEAD if entries.get(key) is not None}
