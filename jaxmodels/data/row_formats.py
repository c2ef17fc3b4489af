"""The forms that a row of training data can take."""

import json
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any

from jaxmodels.errors import JaxModelsError, is_number

Row = Mapping[str, Any]
NamedRows = Iterable[tuple[str, Any]]  # each with a name for errors, like "Line 3 of a.csv"

# The keys that each form needs. A row takes the first that it has all of.
FORMS = {
    "caption": ("image", "caption"),
    "preference": ("chosen", "rejected"),
    "tokenized": ("input_ids",),
    "chat": ("messages",),
    "completion": ("prompt", "completion"),
    "answer": ("question", "context", "answer"),
    "squad": ("question", "context", "answers"),
    "tags": ("tokens", "tags"),
    "label": ("text", "label"),
    "text": ("text",),
}
# Rows with these keys are rewritten as chats.
DIALECTS = {"ShareGPT": ("conversations",), "Alpaca": ("instruction", "output")}
TOKEN_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
IGNORED_LABEL = "-100"
# Numbers in which a character can only be separating thousands.
_GROUPED = {
    ",": r"[+-]?\d{1,3}((,\d{3})+\.\d+|(,\d{3}){2,})",
    ".": r"[+-]?\d{1,3}(\.\d{3})+,\d+",
    " ": r"[+-]?\d{1,3}( \d{3})+([.,]\d+)?",
}

_WEIGHTS = ("weight", "sample_weight")
_TARGETS = (*_WEIGHTS, "labels", *TOKEN_MASKS)
_FOR_TEMPLATES = ("tools", "chat_template_kwargs")
_CONTEXT = ("system", "system_prompt", "history", "functions", "documents", "chat_template")
_MEDIA = ("image", "images", "videos", "audios", "pixel_values")
_VERDICTS = ("label", "kto_tag", "chosen", "rejected")
_BESIDE_A_PROMPT = (*_TARGETS, *_CONTEXT, *_MEDIA, "input", "context")
# Keys that would change what a row teaches, and that its form has no way to honour.
_REFUSED = {
    "caption": (*_TARGETS, *_CONTEXT, *_FOR_TEMPLATES, *_VERDICTS, "images"),
    "preference": (*_BESIDE_A_PROMPT, "margin", "ref_chosen_logps", "ref_rejected_logps"),
    "tokenized": (*_WEIGHTS, *_MEDIA, "label", "kto_tag", "position_ids", "seq_lengths"),
    "chat": (*_BESIDE_A_PROMPT, *_VERDICTS, "completion"),
    "completion": (*_BESIDE_A_PROMPT, *_VERDICTS),
    "text": (*_TARGETS, *_CONTEXT, *_FOR_TEMPLATES, "text_pair", "completion"),
}
_OPTIONAL = ("answer_start", "attention_mask")
KEYS = tuple(
    dict.fromkeys(chain(*FORMS.values(), *DIALECTS.values(), *_REFUSED.values(), _OPTIONAL))
)


def form_of(keys: Collection[str], *, tokenized: bool = True) -> str | None:
    """Without `tokenized`, ids beside a text are passed over, for a model that needs the text."""
    forms = (form for form in FORMS if tokenized or form != "tokenized")
    return next((form for form in forms if all(key in keys for key in FORMS[form])), None)


def describe(forms: Iterable[str]) -> str:
    return "; or ".join(" and ".join(FORMS[form]) for form in forms)


def is_empty(value: Any) -> bool:
    """As a table leaves the cell of a row that has no such key."""
    return value is None or (isinstance(value, str | list | dict) and not value)


def refuse_unused_keys(form: str, row: Row) -> None:
    """To drop one of these would train on something other than what the row says."""
    refused, kind = _REFUSED.get(form, _TARGETS), describe([form])
    if form in ("completion", "preference") and isinstance(row[FORMS[form][-1]], str):
        refused, kind = (*refused, *_FOR_TEMPLATES), f"plain texts for {kind}"
    if form == "preference" and is_empty(row.get("prompt")):
        refused = (*refused, "question", "instruction")
    for key in refused:
        if is_empty(row.get(key)) or (key in _WEIGHTS and row[key] in (1, "1", "1.0")):
            continue
        raise JaxModelsError(
            f"has the key {key!r}, which a row with {kind} can't honour. "
            f"Work it into those, or leave it out (--drop-column {key})"
        )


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
    """A comma is a decimal point, unless it can only be separating thousands."""
    try:
        text = unicodedata.normalize("NFKC", label_name(value))
        for separator, pattern in _GROUPED.items():
            if re.fullmatch(pattern, text):
                text = text.replace(separator, "")
        number = float(text.replace(",", "."))
    except ValueError:
        return None
    return number if is_number(number) else None


def refuse_ambiguous_number(value: Any) -> None:
    if isinstance(value, str) and re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", text := value.strip()):
        raise JaxModelsError(
            f"has the label {text!r}, which could mean {text.replace(',', '')} or "
            f"{text.replace(',', '.')}. Write it as one of those"
        )


def labels_in(rows: NamedRows, known: tuple[str, ...]) -> tuple[str, ...]:
    """The classes for these rows: the `known` ones if they serve. One alone means regression."""
    first: dict[str, str] = {}
    for name, row in rows:
        if not isinstance(row, Mapping):
            continue
        tags = row.get("tags") if form_of(row, tokenized=False) == "tags" else [row.get("label")]
        for value in tags if isinstance(tags, list) else str(tags).split():
            with suppress(JaxModelsError):  # such a row is named when it is tokenized
                first.setdefault(label_name(value), name)
    first.pop(IGNORED_LABEL, None)
    numbers = [as_number(label) for label in first]
    has_fractions = any(n % 1 for n in numbers if n)
    # A stray word among numbers is a bad row, not a reason to make each number a class.
    if 2 * numbers.count(None) < len(numbers) and (len(known) == 1 or has_fractions):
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
