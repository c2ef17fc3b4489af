"""Lists and dicts that a table holds as JSON text, and what trimming takes from a CSV's cells."""

import json
import re

from jaxmodels.data.row_formats import NEGATIVES, TOKEN_MASKS, Row
from jaxmodels.errors import JaxModelsError, Json, JsonObject

# Tables of any kind often hold these as text, since their shapes vary from row to row.
_NESTED = {
    *("messages", "conversations", "history", "tools", "chat_template_kwargs"),
    *("answers", "images"),
}
# In a CSV, these are text too.
_LISTS = {"tokens", "tags", "input_ids", "labels", "attention_mask", *TOKEN_MASKS}
_TEXTS_OR_MESSAGES = {"prompt", "completion", "chosen", "rejected"}
_AFTER_A_PROMPT = {"completion", "caption", "chosen", "rejected"}

_START_OF_MESSAGES = re.compile(r"\[\s*\{\s*.(role|content|from)\b")
# What is clearly meant as a list or a dict, unlike a text such as "[CLS] a b".
_COLLECTION = re.compile(r"""[\[{][\s\[{]*['"].*[\]}]|\[\d[-\d\s]*\]""", re.DOTALL)


def with_nested_values(row: Row) -> JsonObject:
    """A row from any source, with `messages` and the like decoded if they are JSON text."""
    return {key: _decoded(key, value) if key in _NESTED else value for key, value in row.items()}


def from_csv_cells(cells: Row) -> JsonObject:
    """A row of a CSV, with its lists decoded."""
    row = dict(cells)
    for key, cell in cells.items():
        is_messages = key in _TEXTS_OR_MESSAGES and _START_OF_MESSAGES.match(cell)
        if key in _LISTS or is_messages or NEGATIVES.fullmatch(key):
            row[key] = _decoded(key, cell)
    return row


def with_space_after_prompt(cells: Row) -> JsonObject:
    """A CSV's cells are trimmed, which would join a prompt's last word to its answer's first."""
    row = dict(cells)
    if _is_text(row.get("prompt")):
        for key in row.keys() & _AFTER_A_PROMPT:
            if _is_text(row[key]):
                row[key] = f" {row[key]}"
    return row


def _is_text(value: Json) -> bool:
    return isinstance(value, str) and value != ""


def _decoded(key: str, value: Json) -> Json:
    if not isinstance(value, str) or not value.startswith(("[", "{")):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        if _COLLECTION.fullmatch(value):
            raise JaxModelsError(
                f"has {value!r:.40} for {key!r}, which isn't JSON. Write that column with "
                "json.dumps, or save the table as .jsonl or .parquet"
            ) from None
        return value
