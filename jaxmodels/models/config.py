"""What every model's config has in common."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from jaxmodels.errors import JaxModelsError


class FrozenJson(Mapping[str, Any]):
    """A JSON object that can't change and can be hashed, as static fields must be."""

    def __init__(self, entries: Mapping[str, Any] | None = None) -> None:
        self._text = json.dumps(dict(entries or {}), sort_keys=True)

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


@dataclass(frozen=True, kw_only=True)
class Config(ABC):
    """The sizes that sharding needs. Subclasses add the rest, under transformers' names."""

    model_type: str
    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    initializer_range: float = 0.02
    tie_word_embeddings: bool = False
    # Entries of config.json that change nothing here, kept so that saving doesn't lose them.
    extra: Mapping[str, Any] = field(default_factory=FrozenJson, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "extra", FrozenJson(self.extra))
        if problems := self._problems():
            raise JaxModelsError(f"This {type(self).__name__} isn't valid:", problems)

    @classmethod
    @abstractmethod
    def from_dict(cls, entries: Mapping[str, Any]) -> Self:
        """Read the contents of a config.json."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """The contents of a config.json that transformers reads as this config."""

    @abstractmethod
    def _problems(self) -> list[str]: ...
