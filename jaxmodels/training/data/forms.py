"""The forms that a row of training data can take."""

import json
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any

from jaxmodels.errors import JaxModelsError, is_number


class Rows(list[tuple[str, Mapping[str, Any]]]):
    """Each with a name for errors, like "Line 3 of a.csv"."""


# The keys that each form needs. A row takes the first that it has all of.
FORMS = {
    "caption": ("image", "caption"),
    "chat": ("messages",),
    "completion": ("prompt", "completion"),
    "answer": ("question", "context", "answer"),
    "squad": ("question", "context", "answers"),
    "tags": ("tokens", "tags"),
    "label": ("text", "label"),
    "text": ("text",),
}
KEYS = (*dict.fromkeys(key for keys in FORMS.values() for key in keys), "text_pair", "answer_start")
IGNORED_LABEL = "-100"


def form_of(keys: Collection[str]) -> str | None:
    return next((form for form, needed in FORMS.items() if all(k in keys for k in needed)), None)


def describe(forms: Iterable[str]) -> str:
    return "; or ".join(" and ".join(FORMS[form]) for form in forms)


def label_name(value: Any) -> str:
    """One spelling for a label, whether it came from JSON or from a spreadsheet."""
    if isinstance(value, bool):
        return json.dumps(value)
    if is_number(value):
        return str(int(value)) if value == int(value) else str(value)
    if not isinstance(value, str) or not value.strip():
        raise JaxModelsError(f"needs a text or a number as its label, not {value!r:.40}")
    return value.strip()


def as_number(value: Any) -> float | None:
    try:
        number = float(label_name(value).replace(",", "."))
    except ValueError:
        return None
    return number if is_number(number) else None


def labels_in(rows: Rows, known: tuple[str, ...]) -> tuple[str, ...]:
    """The classes for these rows: the `known` ones if they serve. One alone means regression."""
    first: dict[str, str] = {}
    for name, row in rows:
        tags = row.get("tags") if form_of(row) == "tags" else [row.get("label")]
        for value in tags if isinstance(tags, list) else str(tags).split():
            with suppress(JaxModelsError):  # such a row is named when it is tokenized
                first.setdefault(label_name(value), name)
    first.pop(IGNORED_LABEL, None)
    numbers = [as_number(label) for label in first]
    # A stray word among numbers is a bad row, not a reason to make each number a class.
    if 2 * numbers.count(None) < len(numbers) and (
        len(known) == 1 or any(n % 1 for n in numbers if n)
    ):
        return known if len(known) == 1 else ("score",)
    if first.keys() <= {*known} or first.keys() <= {*map(str, range(len(known)))}:
        return known
    seen: dict[str, str] = {}
    for label, name in first.items():
        plain = unicodedata.normalize("NFKC", label).casefold().rstrip(".") or label
        if (other := seen.setdefault(plain, label)) != label:
            raise JaxModelsError(f"{name} has the label {label!r}, and others {other!r}. Use one.")
    if len(first) < 2:
        raise JaxModelsError(f"A classifier needs two labels or more, and the data has {[*first]}.")
    return tuple(sorted(first, key=str if None in numbers else as_number))  # type: ignore[arg-type]
