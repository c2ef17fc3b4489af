"""Rewriting the rows that other trainers take, such as ShareGPT's and Alpaca's, in our formats.

A key is taken out of a row only once what it says has been worked in. Any that is left over is
then refused by `row_formats.refuse_unused_keys`, so nothing is dropped silently.
"""

import json
from collections.abc import Mapping

from jaxmodels.data.row_formats import TOKEN_MASKS, Row, format_of, is_empty
from jaxmodels.errors import JaxModelsError, Json, JsonObject, unknown
from jaxmodels.layers.serialized.loss import IGNORED
from jaxmodels.text.conversation import ROLES, Message

_ROLE_OF_SPEAKER = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "assistant", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "tool", "function_response"), "tool"),
    "system": "system",
}
_KEYS_WITH_MESSAGES = ("conversations", "messages", "prompt", "completion", "chosen", "rejected")


def standardized(original: Row, *, has_template: bool) -> Row:
    """A language model's row in one of `row_formats.FORMATS`, if it is in a dialect of one."""
    row = dict(original)
    row_format = format_of(row)
    if row_format == "tokenized":
        _apply_token_masks(row)
        return row
    if row_format in ("text", "label") and not has_template:
        return row  # a base model can't take a chat that is beside the text

    for key in row.keys() & _KEYS_WITH_MESSAGES:
        if isinstance(row[key], list | Mapping):
            turns = row[key] if isinstance(row[key], list) else [row[key]]
            row[key] = [_with_usual_role(_from_sharegpt(turn)) for turn in turns]

    if row_format == "preference":
        _match_prompt_and_answers(row)
    elif row_format in (None, "text", "label"):
        if "conversations" in row:
            row["messages"] = row.pop("conversations")
        elif "instruction" in row and "output" in row:
            row["messages"] = [_pop_alpaca_question(row), _pop_message(row, "output", "assistant")]
    _prepend_context(row)
    return row


def _from_sharegpt(turn: Json) -> Json:
    """The turn as a message. Its other keys, such as `weight`, stay."""
    if not isinstance(turn, Mapping) or "role" in turn or not {"from", "value"} <= turn.keys():
        return turn
    message = dict(turn)
    speaker = str(message.pop("from")).strip().lower()
    value = message.pop("value")
    if speaker not in _ROLE_OF_SPEAKER:
        raise JaxModelsError(unknown("The speaker", speaker, _ROLE_OF_SPEAKER))
    if speaker == "function_call":
        return message | {"role": "assistant", "content": "", "tool_calls": _tool_calls(value)}
    return message | {"role": _ROLE_OF_SPEAKER[speaker], "content": value}


def _with_usual_role(message: Json) -> Json:
    """In lower case, or an answer under "Assistant" would be only context."""
    if not isinstance(message, Mapping):
        return message
    role = str(message.get("role")).strip().lower()
    return {**message, "role": role} if role in ROLES else message


def _tool_calls(value: Json) -> list[JsonObject]:
    try:
        decoded = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        decoded = None
    calls = decoded if isinstance(decoded, list) else [decoded]
    if not all(isinstance(call, Mapping) and "name" in call for call in calls):
        raise JaxModelsError(
            f'needs JSON with a "name" and "arguments" as its function_call, not {value!r:.40}'
        )
    return [{"type": "function", "function": call} for call in calls]


def _pop_alpaca_question(row: JsonObject) -> Message:
    question = _pop_message(row, "instruction", "user")
    if not is_empty(row.get("input")):
        question["content"] += "\n\n" + _pop_message(row, "input", "user")["content"]
    return question


def _pop_message(row: JsonObject, key: str, role: str) -> Message:
    text = row.pop(key)
    if not isinstance(text, str) or not text:
        raise JaxModelsError(f"needs a text for {key!r}, not {text!r:.40}")
    return {"role": role, "content": text}


def _match_prompt_and_answers(row: JsonObject) -> None:
    """If any of a preference's prompt, chosen and rejected is a conversation, all become one."""
    first_chosen = _first_message(row["chosen"])
    if isinstance(first_chosen, Mapping) and first_chosen.get("role") != "assistant":
        if isinstance(row.get("prompt"), str):
            del row["prompt"]  # the two conversations start with it
        return

    if is_empty(row.get("prompt")):
        if "instruction" in row:
            row["prompt"] = [_pop_alpaca_question(row)]
        elif "conversations" in row:
            row["prompt"] = row.pop("conversations")
        elif "messages" in row:
            row["prompt"] = row.pop("messages")
    elif isinstance(row["prompt"], str) and first_chosen is not None:
        row["prompt"] = [_pop_message(row, "prompt", "user")]

    if isinstance(row.get("prompt"), list):
        for key in ("chosen", "rejected"):
            if isinstance(row[key], str):
                row[key] = [_pop_message(row, key, "assistant")]


def _prepend_context(row: JsonObject) -> None:
    """A `system` text and a `history` of earlier exchanges become the first messages."""
    row_format = format_of(row)
    if row_format == "chat":
        keys = ["messages"]
    elif row_format == "preference" and is_empty(row.get("prompt")):
        keys = ["chosen", "rejected"]
    else:
        keys = ["prompt"]
    if row_format == "text" or not all(isinstance(row.get(key), list) for key in keys):
        return

    history = _history(row.pop("history", None))
    system = [] if is_empty(row.get("system")) else [_pop_message(row, "system", "system")]
    for key in keys:
        first = _first_message(row[key])
        if not (isinstance(first, Mapping) and first.get("role") == "system"):
            row[key] = system + history + row[key]
        elif system and first.get("content") != system[0]["content"]:
            raise JaxModelsError("has a system message, and another text under 'system'. Keep one")
        else:
            row[key] = [first, *history, *row[key][1:]]


def _first_message(messages: Json) -> Json:
    return messages[0] if isinstance(messages, list) and messages else None


def _history(pairs: Json) -> list[Message]:
    if is_empty(pairs):
        return []
    if not isinstance(pairs, list) or not all(isinstance(p, list) and len(p) == 2 for p in pairs):
        raise JaxModelsError(f"needs [question, answer] pairs as its history, not {pairs!r:.40}")
    messages = []
    for question, answer in pairs:
        messages.append({"role": "user", "content": question})
        messages.append({"role": "assistant", "content": answer})
    return messages


def _apply_token_masks(row: JsonObject) -> None:
    """A token is learned only if its label and every mask say so."""
    for key in TOKEN_MASKS:
        if key not in row:
            continue
        labels = row.get("labels", row["input_ids"])
        mask = row.pop(key)
        is_mask = isinstance(mask, list) and all(bit in (0, 1) for bit in mask)
        if not (is_mask and isinstance(labels, list) and len(mask) == len(labels)):
            raise JaxModelsError(f"needs a 0 or a 1 in its {key} for each of its input_ids")
        row["labels"] = [label if bit else IGNORED for label, bit in zip(labels, mask, strict=True)]
