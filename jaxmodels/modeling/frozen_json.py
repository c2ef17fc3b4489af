"""JSON values that can't change and can be hashed, as the static parts of a pytree must be."""

import json
from collections.abc import Iterator, Mapping

from jaxmodels.errors import JaxModelsError, Json


class FrozenJson(Mapping[str, Json]):
    """A JSON object. Each lookup returns a new copy, so changing that changes nothing here."""

    def __init__(self, entries: Mapping[str, Json] | None = None) -> None:
        self._text = json.dumps(dict(entries or {}), sort_keys=True, default=_as_json)

    def __getitem__(self, key: str) -> Json:
        return json.loads(self._text)[key]

    def __iter__(self) -> Iterator[str]:
        return iter(json.loads(self._text))

    def __len__(self) -> int:
        return len(json.loads(self._text))

    def __eq__(self, other: object) -> bool:
        if isinstance(other, FrozenJson) and self._text == other._text:
            return True  # without decoding either, since jit compares static data at each call
        return super().__eq__(other)

    def __hash__(self) -> int:
        return hash(tuple(self))  # the keys alone, since 1 and 1.0 are equal but spelt differently

    def __repr__(self) -> str:
        return self._text


def frozen(value: Json) -> Json:
    """`value` with tuples for its lists, and a `FrozenJson` for each dict."""
    if isinstance(value, list):
        return tuple(frozen(item) for item in value)
    if isinstance(value, dict):
        return FrozenJson(value)
    return value


def _as_json(value: object) -> Json:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays
        return value.tolist()
    raise JaxModelsError(f"A config holds only what JSON can, not a {type(value).__name__}.")
