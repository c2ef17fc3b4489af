"""What every model's config has in common."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Self

from jaxmodels.errors import JaxModelsError, is_int, is_number, unknown
from jaxmodels.layers.feed_forward import ACTIVATIONS

Shapes = Mapping[str, tuple[int, ...]]  # by a checkpoint's own tensor names


def _plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):  # as NumPy's numbers and arrays have
        raise JaxModelsError(f"A config holds only what JSON can, not a {type(value).__name__}.")
    return value.tolist()


class FrozenJson(Mapping[str, Any]):
    """A JSON object that can't change and can be hashed, as static fields must be."""

    def __init__(self, entries: Mapping[str, Any] | None = None) -> None:
        self._text = json.dumps(dict(entries or {}), sort_keys=True, default=_plain)

    def __getitem__(self, key: str) -> Any:
        return json.loads(self._text)[key]

    def __iter__(self) -> Iterator[str]:
        return iter(json.loads(self._text))

    def __len__(self) -> int:
        return len(json.loads(self._text))

    def __hash__(self) -> int:
        return hash(tuple(self))  # the keys alone, since 1 and 1.0 are equal but spelt differently

    def __repr__(self) -> str:
        return self._text


_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "max_position_embeddings",
)


@dataclass(frozen=True, kw_only=True)
class Config(ABC):
    """What all families have. Subclasses add the rest, under transformers' names."""

    is_causal: ClassVar[bool]

    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int  # None becomes num_attention_heads
    head_dim: int  # None becomes hidden_size // num_attention_heads
    hidden_act: str
    max_position_embeddings: int
    pad_token_id: int | None
    initializer_range: float = 0.02
    tie_word_embeddings: bool = False
    # Entries of config.json that change nothing here, kept so that saving doesn't lose them.
    extra: Mapping[str, Any] = field(default_factory=FrozenJson, repr=False)

    def __post_init__(self) -> None:
        values = vars(self)  # the way to set the fields of a frozen instance
        values.update({name: frozen(v) for name, v in values.items()}, extra=FrozenJson(self.extra))
        heads = self.num_attention_heads if is_int(self.num_attention_heads, 1) else 1
        if self.num_key_value_heads is None:
            values["num_key_value_heads"] = heads
        if self.head_dim is None:
            values["head_dim"] = self.hidden_size // heads if is_int(self.hidden_size, 1) else 2
        if problems := self._problems():
            raise JaxModelsError(f"This {type(self).__name__} isn't valid:", problems)

    @classmethod
    @abstractmethod
    def from_dict(cls, entries: Mapping[str, Any]) -> Self:
        """Read the contents of a config.json."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """The contents of a config.json that transformers reads as this config."""

    def for_tensors(self, shapes: Shapes) -> Self:
        """This config, with whatever only a checkpoint's tensors can tell."""
        return self

    def with_one_layer(self) -> Self:
        """For sizing: every layer has the shapes of this one."""
        return replace(self, num_hidden_layers=1)

    def check_against(self, entries: Mapping[str, Any]) -> None:  # noqa: B027  # most have none
        """Refuse a config.json of another model type, unless it describes this model."""

    @property
    def is_portable(self) -> bool:
        """Whether transformers computes the same from a folder with this config."""
        return True

    @property
    def sums_in_a_block(self) -> int:
        """How many activations a tensor-parallel block adds up over devices."""
        return 2

    @property
    def _bad_sizes(self) -> list[str]:
        return [name for name in _SIZES if not is_int(getattr(self, name), 1)]

    def _problems(self) -> list[str]:
        found = [
            f"{name} must be a positive whole number, not {getattr(self, name)!r}"
            for name in self._bad_sizes
        ]
        if not is_number(self.initializer_range, 0):
            found.append(f"initializer_range must be at least 0, not {self.initializer_range!r}")
        for name in (each.name for each in fields(self) if each.type is bool):
            if not isinstance(value := getattr(self, name), bool):
                found.append(f"{name} must be true or false, not {value!r}")
        if not isinstance(self.hidden_act, str) or self.hidden_act not in ACTIVATIONS:
            found.append(unknown("hidden_act", self.hidden_act, ACTIVATIONS))
        if self.extra.get("is_causal", self.is_causal) != self.is_causal:
            found.append(f"is_causal={self.extra['is_causal']} isn't supported for this family")
        pad, vocab = self.pad_token_id, self.vocab_size
        if pad is not None and is_int(vocab) and not (is_int(pad, -vocab) and pad < vocab):
            found.append(f"pad_token_id must be below vocab_size ({vocab}), not {pad!r}")
        return found


def frozen(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value
