"""What the encoders' configs have in common, and their form in config.json."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self

from jaxmodels.errors import is_int, is_number, unknown
from jaxmodels.modeling.config import Config, FrozenJson, Shapes, label_entries, read_labels

_NOT_IN_FILES = ("labels", "add_pooling_layer", "extra")


@dataclass(frozen=True, kw_only=True)
class EncoderConfig(Config):
    """An encoder with learned positions and task heads, by default of the usual base size."""

    is_causal = False
    dropout_names: ClassVar[tuple[str, ...]] = (
        "hidden_dropout_prob",
        "attention_probs_dropout_prob",
    )

    vocab_size: int = 30522
    hidden_size: int = 768
    intermediate_size: int = 3072
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    hidden_act: str = "gelu"
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    layer_norm_eps: float = 1e-12
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    classifier_dropout: float | None = None
    tie_word_embeddings: bool = True
    pad_token_id: int | None = 0
    labels: tuple[str, ...] = ("LABEL_0", "LABEL_1")
    problem_type: str | None = None
    add_pooling_layer: bool = True

    @classmethod
    def from_dict(cls, entries: Mapping[str, Any]) -> Self:
        """Read the contents of a config.json."""
        rest = {key: value for key, value in entries.items() if key != "label2id"}
        given = {name: rest.pop(key) for name, key in cls._json_keys().items() if key in rest}
        labels = read_labels(rest.pop("id2label", None), rest.pop("num_labels", 2))
        return cls(**given, labels=labels, extra=rest)

    def to_dict(self) -> dict[str, Any]:
        """The contents of a config.json that transformers reads as this config."""
        own = {key: getattr(self, name) for name, key in self._json_keys().items()}
        return dict(FrozenJson({**self.extra, **own, **label_entries(self.labels)}))

    def for_tensors(self, shapes: Shapes) -> Self:
        return replace(self, add_pooling_layer=any("pooler.dense." in name for name in shapes))

    @property
    def padding_idx(self) -> int | None:
        """The token whose embedding isn't trained."""
        return self.pad_token_id

    @classmethod
    def _json_keys(cls) -> dict[str, str]:
        names = (each.name for each in fields(cls) if each.init and each.name not in _NOT_IN_FILES)
        return {name: cls.json_names.get(name, name) for name in names}

    def _problems(self) -> list[str]:
        found, keys = super()._problems() + self.label_problems(), self._json_keys()
        if self.model_type != (own := type(self).model_type):
            found.append(unknown("model_type", self.model_type, [own]))
        if "type_vocab_size" in keys and not is_int(self.type_vocab_size, 1):
            found.append(f"type_vocab_size must be at least 1, not {self.type_vocab_size!r}")
        optional = () if self.classifier_dropout is None else ("classifier_dropout",)
        for name in (*self.dropout_names, *optional):
            if not (is_number(rate := getattr(self, name), 0) and rate < 1):
                found.append(f"{keys[name]} must be at least 0 and below 1, not {rate!r}")
        if (kind := self.extra.get("position_embedding_type")) not in (None, "absolute"):
            found.append(unknown("position_embedding_type", kind, ["absolute"]))
        decoding = [name for name in ("is_decoder", "add_cross_attention") if self.extra.get(name)]
        return found + [f"{name} is set, but this runs only as an encoder" for name in decoding]
