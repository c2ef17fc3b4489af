"""What the configs of encoders have in common."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar, Self

from jaxmodels.errors import Json, JsonObject
from jaxmodels.modeling.config import Config, fixed
from jaxmodels.modeling.labels import label_entries, label_problems, read_labels


@dataclass(frozen=True, kw_only=True)
class EncoderConfig(Config):
    """A `jm.Config` for a model that sees both ways. Subclass it for your own.

    Attributes:
        labels: The classes of a classification head, in order: `id2label` in a config.json.
        problem_type: Which loss a sequence classifier has. By default, it follows from the labels.
        type_vocab_size: Fixed at 0. A family that has token types declares this field again.
    """

    is_causal = False
    # Whether its tokenizer gives token types even to a model that was trained without them.
    tokenizer_gives_types: ClassVar[bool] = False

    labels: tuple[str, ...] = ("LABEL_0", "LABEL_1")
    problem_type: str | None = None
    type_vocab_size: int = fixed(0)

    @classmethod
    def from_dict(cls, entries: Mapping[str, Json]) -> Self:
        """Read the contents of a config.json."""
        rest = dict(entries)
        rest.pop("label2id", None)
        rest["labels"] = read_labels(rest.pop("id2label", None), rest.pop("num_labels", 2))
        return super().from_dict(rest)

    def to_dict(self) -> JsonObject:
        """The contents of a config.json that transformers reads as this config."""
        entries = super().to_dict()
        del entries["labels"]
        return entries | label_entries(self.labels)

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        yield from label_problems(self.labels, self.problem_type)
        for name in ("is_decoder", "add_cross_attention"):
            if self.extra.get(name):
                yield f"{name} is set, but this runs only as an encoder"
