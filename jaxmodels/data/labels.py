"""A classifier's labels as people write them: names, and numbers in several spellings."""

import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from jaxmodels.data.row_formats import NamedRow, Row, format_of
from jaxmodels.errors import JaxModelsError, Json, is_number

IGNORED_LABEL = "-100"
# For each character, the numbers in which it can only be separating thousands.
_THOUSANDS = {
    ",": r"[+-]?\d{1,3}((,\d{3})+\.\d+|(,\d{3}){2,})",
    ".": r"[+-]?\d{1,3}(\.\d{3})+,\d+",
    " ": r"[+-]?\d{1,3}( \d{3})+([.,]\d+)?",
}


def label_name(value: Json) -> str:
    """One spelling for a label, whether it came from JSON or from a spreadsheet."""
    if isinstance(value, bool):
        return json.dumps(value)
    if is_number(value):
        return str(int(value)) if value == int(value) else str(value)
    if not isinstance(value, str) or not value.strip():
        raise JaxModelsError(f"needs a text or a number as its label, not {value!r:.40}")
    return value.strip()


def as_number(value: Json) -> float | None:
    """None if it isn't one. A comma is a decimal point, unless it can only separate thousands."""
    try:
        text = unicodedata.normalize("NFKC", label_name(value))
        for separator, pattern in _THOUSANDS.items():
            if re.fullmatch(pattern, text):
                text = text.replace(separator, "")
        number = float(text.replace(",", "."))
    except ValueError:
        return None
    return number if is_number(number) else None


def refuse_ambiguous_number(value: Json) -> None:
    text = value.strip() if isinstance(value, str) else ""
    if re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", text):
        raise JaxModelsError(
            f"has the label {text!r}, which could mean {text.replace(',', '')} or "
            f"{text.replace(',', '.')}. Write it as one of those"
        )


def labels_for_head(rows: Iterable[NamedRow], current: tuple[str, ...]) -> tuple[str, ...]:
    """The labels that a classifier needs for these rows. A single one means a regression.

    They are the `current` ones, which the model has, if the rows use those by name or by number.
    """
    first_rows = _first_row_of_each_label(rows)
    labels = list(first_rows)
    numbers = [number for number in map(as_number, labels) if number is not None]

    # A stray word among numbers is a bad row, not a reason to make each number a class.
    if 2 * len(numbers) > len(labels):
        if len(current) == 1:
            return current
        if any(number % 1 for number in numbers):
            return ("score",)

    class_numbers = {str(number) for number in range(len(current))}
    if set(labels) <= set(current) or set(labels) <= class_numbers:
        return current

    _refuse_two_spellings(first_rows)
    if len(labels) < 2:
        raise JaxModelsError(f"A classifier needs two labels or more, and the data has {labels}.")
    if len(numbers) == len(labels):
        return tuple(sorted(labels, key=dict(zip(labels, numbers, strict=True)).__getitem__))
    return tuple(sorted(labels))


def _first_row_of_each_label(rows: Iterable[NamedRow]) -> dict[str, str]:
    """Bad rows are passed over here, and named when they are tokenized."""
    first_rows: dict[str, str] = {}
    for row_name, row in rows:
        if isinstance(row, Mapping):
            for label in _labels_in(row):
                first_rows.setdefault(label, row_name)
    first_rows.pop(IGNORED_LABEL, None)
    return first_rows


def _labels_in(row: Row) -> Iterator[str]:
    if format_of(row, tokenized=False) != "tags":
        values = [row.get("label")]
    elif isinstance(row["tags"], list):
        values = row["tags"]
    else:
        values = list(str(row["tags"]).split())
    for value in values:
        with suppress(JaxModelsError):
            yield label_name(value)


def _refuse_two_spellings(first_rows: Mapping[str, str]) -> None:
    spellings: dict[str, str] = {}
    for label, row_name in first_rows.items():
        normalized = unicodedata.normalize("NFKC", label).casefold().rstrip(".") or label
        earlier = spellings.setdefault(normalized, label)
        if earlier != label:
            looks_alike = _composed(label) == _composed(earlier)
            shown = ascii(label) if looks_alike else repr(label)
            raise JaxModelsError(
                f"{row_name} has the label {shown}, and others {earlier!r}. Use one."
            )


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)
