"""Rewriting the rows that other trainers take as the forms that our example makers know."""

import json
from collections.abc import Mapping
from typing import Any

from jaxmodels.data.row_formats import TOKEN_MASKS, Row, form_of, is_empty
from jaxmodels.errors import JaxModelsError, unknown
from jaxmodels.layers.serialized.loss import IGNORED
from jaxmodels.text.conversation import ROLES

_SPEAKERS = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "assistant", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "tool", "function_response"), "tool"),
    "system": "system",
}
_CONVERSATIONS = ("conversations", "messages", "prompt", "completion", "chosen", "rejected")


def standardized(given: Row, *, has_template: bool) -> Row:
    """A language model's row. A key is taken out only once what it says has been worked in."""
    row, form = dict(given), form_of(given)
    if form == "tokenized":
        return _with_masks_applied(row)
    if form in ("text", "label") and not has_template:
        return row  # a base model can't take the chat beside it
    for key in row.keys() & _CONVERSATIONS:
        if isinstance(row[key], list | Mapping):
            turns = row[key] if isinstance(row[key], list) else [row[key]]
            row[key] = [_with_usual_spelling(_from_sharegpt(turn)) for turn in turns]
    if form == "preference":
        _match_prompt_and_answers(row)
    elif form in (None, "text", "label") and "conversations" in row:
        row["messages"] = row.pop("conversations")
    elif form in (None, "text", "label") and {"instruction", "output"} <= row.keys():
        row["messages"] = [_from_alpaca(row), _message("assistant", row, "output")]
    _prepend_context(row)
    return row


def _from_sharegpt(turn: Any) -> Any:
    """Its other keys, such as `weight`, stay."""
    if not isinstance(turn, Mapping) or "role" in turn or not {"from", "value"} <= turn.keys():
        return turn
    message = dict(turn)
    speaker, value = str(message.pop("from")).strip().lower(), message.pop("value")
    if speaker not in _SPEAKERS:
        raise JaxModelsError(unknown("The speaker", speaker, _SPEAKERS))
    if speaker == "function_call":
        return message | {"role": "assistant", "content": "", "tool_calls": _tool_calls(value)}
    return message | {"role": _SPEAKERS[speaker], "content": value}


def _with_usual_spelling(turn: Any) -> Any:
    """Otherwise an answer under "Assistant" would be only context."""
    role = str(turn.get("role")).strip().lower() if isinstance(turn, Mapping) else None
    return {**turn, "role": role} if role in ROLES else turn


def _tool_calls(value: Any) -> list[dict[str, Any]]:
    try:
        calls = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        calls = None
    calls = calls if isinstance(calls, list) else [calls]
    if not all(isinstance(call, Mapping) and "name" in call for call in calls):
        raise JaxModelsError(
            f'needs JSON with a "name" and "arguments" as its function_call, not {value!r:.40}'
        )
    return [{"type": "function", "function": call} for call in calls]


def _from_alpaca(row: dict[str, Any]) -> dict[str, Any]:
    message = _message("user", row, "instruction")
    if not is_empty(row.get("input")):
        message["content"] += "\n\n" + _message("user", row, "input")["content"]
    return message


def _message(role: str, row: dict[str, Any], key: str) -> dict[str, Any]:
    """Takes `key` out of the row."""
    if not isinstance(text := row.pop(key), str) or not text:
        raise JaxModelsError(f"needs a text for {key!r}, not {text!r:.40}")
    return {"role": role, "content": text}


def _match_prompt_and_answers(row: dict[str, Any]) -> None:
    """If any of a preference's three parts is a conversation, all become one."""
    first = next(iter(row["chosen"]), None) if isinstance(row["chosen"], list) else None
    if isinstance(first, Mapping) and first.get("role") != "assistant":
        if isinstance(row.get("prompt"), str):
            del row["prompt"]  # the two conversations start with it
        return
    if is_empty(row.get("prompt")):
        if "instruction" in row:
            row["prompt"] = [_from_alpaca(row)]
        elif "conversations" in row or "messages" in row:
            row["prompt"] = row.pop("conversations" if "conversations" in row else "messages")
    elif isinstance(row["prompt"], str) and first is not None:
        row["prompt"] = [_message("user", row, "prompt")]
    for key in ("chosen", "rejected"):
        if isinstance(row.get("prompt"), list) and isinstance(row[key], str):
            row[key] = [_message("assistant", row, key)]


def _prepend_context(row: dict[str, Any]) -> None:
    """A `system` text and a `history` of earlier exchanges become the first messages."""
    form = form_of(row)
    keys = ["messages"] if form == "chat" else ["prompt"]
    if form == "preference" and is_empty(row.get("prompt")):
        keys = ["chosen", "rejected"]
    if form == "text" or not all(isinstance(row.get(key), list) for key in keys):
        return
    history = _history(row.pop("history", None))
    system = [] if is_empty(row.get("system")) else [_message("system", row, "system")]
    for key in keys:
        first = next(iter(row[key]), None)
        own = [first] if isinstance(first, Mapping) and first.get("role") == "system" else []
        if own and system and own[0].get("content") != system[0]["content"]:
            raise JaxModelsError("has a system message, and another text under 'system'. Keep one")
        row[key] = (own or system) + history + row[key][len(own) :]


def _history(pairs: Any) -> list[dict[str, Any]]:
    if is_empty(pairs):
        return []
    if not isinstance(pairs, list) or not all(isinstance(p, list) and len(p) == 2 for p in pairs):
        raise JaxModelsError(f"needs [question, answer] pairs as its history, not {pairs!r:.40}")
    return [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _with_masks_applied(row: dict[str, Any]) -> Row:
    """A token is learned only if its label and every mask say so."""
    for key in (key for key in TOKEN_MASKS if key in row):
        labels, mask = row.get("labels", row["input_ids"]), row.pop(key)
        is_mask = isinstance(mask, list) and all(each in (0, 1) for each in mask)
        if not (is_mask and isinstance(labels, list) and len(mask) == len(labels)):
            raise JaxModelsError(f"needs a 0 or a 1 in its {key} for each of its input_ids")
        row["labels"] = [id if kept else IGNORED for id, kept in zip(labels, mask, strict=True)]
    return row
