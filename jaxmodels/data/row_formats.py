"""The formats that a row of training data can have, each known by its keys."""

import re
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

from jaxmodels.errors import JaxModelsError, Json

Row = Mapping[str, Json]


class NamedRow(NamedTuple):
    """A row as it was read, which may turn out not to be a dict."""

    name: str  # for messages, like "Line 3 of a.csv"
    row: Json


# The keys that each format needs. A row has the first format for which it has them all.
FORMATS = {
    "caption": ("image", "caption"),
    "preference": ("chosen", "rejected"),
    "pair": ("anchor", "positive"),
    "tokenized": ("input_ids",),
    "chat": ("messages",),
    "completion": ("prompt", "completion"),
    "answer": ("question", "context", "answer"),
    "squad": ("question", "context", "answers"),
    "tags": ("tokens", "tags"),
    "label": ("text", "label"),
    "text": ("text",),
    "speech": ("audio", "text"),  # only for a speech model. To any other, it is a text
    "prompt": ("prompt",),  # only with rewards, and then whatever its other keys are
}
NEGATIVES = re.compile(r"(?i)negative(s|[ _-]?\d+)?")  # the columns that a pair may have besides
_OPTIONAL_TEXTS = {"preference": ("prompt",), "label": ("text_pair",)}
# Rows with these keys are rewritten as chats.
DIALECTS = {"ShareGPT": ("conversations",), "Alpaca": ("instruction", "output")}
TOKEN_MASKS = ("completion_mask", "assistant_masks", "loss_mask")

_WEIGHTS = ("weight", "sample_weight")
_TARGETS = (*_WEIGHTS, "labels", *TOKEN_MASKS)
_FOR_TEMPLATES = ("tools", "chat_template_kwargs")
_CONTEXT = ("system", "system_prompt", "history", "functions", "documents", "chat_template")
_MEDIA = ("image", "images", "videos", "audios", "pixel_values")
_VERDICTS = ("label", "kto_tag", "chosen", "rejected")
_BESIDE_A_PROMPT = (*_TARGETS, *_CONTEXT, *_MEDIA, "input", "context")
# Keys that would change what a row teaches, and that its format has no way to honour.
_REFUSED_KEYS = {
    "caption": (*_TARGETS, *_CONTEXT, *_FOR_TEMPLATES, *_VERDICTS, "images"),
    "preference": (*_BESIDE_A_PROMPT, "margin", "ref_chosen_logps", "ref_rejected_logps"),
    "tokenized": (*_WEIGHTS, *_MEDIA, "label", "kto_tag", "position_ids", "seq_lengths"),
    "chat": (*_BESIDE_A_PROMPT, *_VERDICTS, "completion"),
    "completion": (*_BESIDE_A_PROMPT, *_VERDICTS),
    "text": (*_TARGETS, *_CONTEXT, *_FOR_TEMPLATES, "text_pair", "completion"),
    "pair": (*_TARGETS, *_MEDIA, "label", "prompt", "instruction"),
    "prompt": (*_MEDIA, *_FOR_TEMPLATES, "system", "system_prompt", "history", "chat_template"),
}
# Words in the name of a column that holds one side of a preference or of a pair, as `text_rejected`
# and `hard_negatives` do.
_PREFERENCE_WORDS = "chosen|rejected|(dis|un)?preferred|winn(er|ing)|los(er|ing)|better|worse"
_PAIR_WORDS = "anchors?|positives?|negatives?|pos|negs?|hypothesis"
_SECOND_TEXT = "(text|sentence|question|response|completion|answer|output|messages)_?(b|2|k)"
_SIDE = re.compile(rf"(^|_)({_PREFERENCE_WORDS}|{_PAIR_WORDS}|{_SECOND_TEXT})(\d*$|(?=_))")
# What is left of a name such as `chosen_model` or `is_negative`, which only describes a side.
_ABOUT_A_SIDE = re.compile(
    r"^(is|has|num)(_|$)|(^|_)(id|model|model_name|score|rating|source|index|type|tag)s?(_\d+)?$"
)
_SIMILARITIES = ("score", "scores")  # which say how far a pair belongs together
_OPTIONAL_KEYS = ("answer_start", "attention_mask", "negative", "language")
# Every key that means something to us.
KEYS = tuple(
    dict.fromkeys(
        chain(*FORMATS.values(), *DIALECTS.values(), *_REFUSED_KEYS.values(), _OPTIONAL_KEYS)
    )
)


def format_of(keys: Collection[str], *, tokenized: bool = True) -> str | None:
    """Without `tokenized`, ids beside a text are passed over, for a model that needs the text."""
    for row_format, needed in FORMATS.items():
        if row_format == "prompt" or (row_format == "tokenized" and not tokenized):
            continue
        if all(key in keys for key in needed):
            return row_format
    return None


def describe(formats: Iterable[str]) -> str:
    """Their keys for a message, like "text; or prompt and completion"."""
    return "; or ".join(" and ".join(FORMATS[row_format]) for row_format in formats)


def is_empty(value: Json) -> bool:
    """As a table leaves the cell of a row that has no such key."""
    return value is None or (isinstance(value, str | list | dict) and not value)


def is_read(row_format: str, key: str) -> bool:
    """Whether it is one of the keys that the format needs, or an optional text of its own."""
    if row_format == "pair" and NEGATIVES.fullmatch(str(key)):
        return True
    return key in FORMATS[row_format] or key in _OPTIONAL_TEXTS.get(row_format, ())


def refuse_unused_keys(row_format: str, row: Row, honoured: Collection[str] = ()) -> None:
    """Refuse a key that can't be honoured. To drop it would teach something else than the row."""
    refused = [key for key in _REFUSED_KEYS.get(row_format, _TARGETS) if key not in honoured]
    description = describe([row_format])
    if row_format in ("completion", "preference"):
        answer = row[FORMATS[row_format][-1]]
        if isinstance(answer, str):  # so no chat template is applied
            refused += _FOR_TEMPLATES
            description = f"plain texts for {description}"
    if row_format == "preference" and is_empty(row.get("prompt")):
        refused += ["question", "instruction"]
    if row_format == "pair":
        refused += [key for key in _SIMILARITIES if key not in honoured]

    for key in refused:
        is_neutral_weight = key in _WEIGHTS and row.get(key) in (1, "1", "1.0")
        if not is_empty(row.get(key)) and not is_neutral_weight:
            raise JaxModelsError(
                f"has the key {key!r}, which a row with {description} can't honour. "
                f"Work it into those, or leave it out (--drop-column {key})"
            )
    own_side = row[FORMATS[row_format][-1]]
    for key, value in row.items():
        if is_read(row_format, key) or not _names_a_side(row_format, str(key)):
            continue
        if _holds_text(value) or (key not in honoured and _is_alike(value, own_side)):
            raise JaxModelsError(
                f"has the key {key!r}, which looks like one side of a preference or a pair, and a "
                f"row with {description} would ignore it. Rename the columns to chosen and "
                "rejected; to anchor, positive and negative; or to text and text_pair. Or leave "
                f"it out (--drop-column {key})"
            )


@lru_cache(1024)
def _names_a_side(row_format: str, key: str) -> bool:
    """Beside a preference such a column only repeats it, and beside a prompt it is for rewards."""
    if row_format in ("preference", "prompt", "tags"):
        return False
    name = re.sub(r"[\s_-]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key.strip())).lower()
    rest, count = _SIDE.subn("", name)
    if row_format == "tokenized" and rest.endswith("_ids"):  # which are then a text's tokens
        return count > 0
    return count > 0 and not _ABOUT_A_SIDE.search(rest.strip("_"))


def _is_alike(value: Json, own_side: Json) -> bool:
    """Where a row's own answer is a number or a list of ids, so is the other side's."""
    return not _holds_text(own_side) and type(value) is type(own_side) and not is_empty(value)


def _holds_text(value: Json) -> bool:
    """Rather than a number or a truth value, which a CSV has as texts too."""
    if isinstance(value, list):
        return any(map(_holds_text, value))
    if isinstance(value, str):
        return not re.fullmatch(r"(?i)\s*|[-+.\s]*\d[-+\d.,e\s]*|true|false", value)
    return isinstance(value, Mapping)
