"""Giving a template what it can write, where a conversation has more than it expects.

A model's reply must be accepted when it is sent back, and so must an agent's history from another
model. Only a conversation that the template would refuse or lose something of is changed.
"""

import hashlib
import json
from collections.abc import Iterator
from itertools import groupby

from jaxmodels.text.conversation import REASONING_KEYS, Message, Tool, ToolCall, function_of
from jaxmodels.text.probes import Habits
from jaxmodels.text.replies.formats import CallSyntax, ReplyFormat, Slot
from jaxmodels.text.template import Render

_ID_LENGTH = 9


def fitted(render: Render, habits: Habits, format: ReplyFormat) -> Render:
    """A last message isn't split or reworded, since training must learn it as it is."""

    def fitted_render(messages: list[Message], tools: list[Tool] | None, as_prompt: bool) -> str:
        if tools and habits.needs_whole_tools:
            tools = [_whole_tool(tool) for tool in tools]
        if tools and habits.takes_tools_in_system_message:
            messages = _with_tools_in_system_message(messages, tools)
            tools = None
        if habits.needs_ids or habits.needs_short_ids:
            messages = list(_with_ids(messages, must_be_short=habits.needs_short_ids))
        if habits.refuses_content_beside_thought:
            messages = [*map(_with_content_in_thought, messages[:-1]), *messages[-1:]]
        if habits.takes_one_call:
            messages = list(_with_one_call_each(messages))
        if not format.template_writes_calls:
            messages = [_with_calls_in_content(message, format) for message in messages]
        return render(messages, tools, as_prompt)

    return fitted_render


def _whole_tool(tool: Tool) -> Tool:
    function = function_of(tool)
    missing = {"description": "", "parameters": {"type": "object", "properties": {}}}
    whole = function | {key: value for key, value in missing.items() if key not in function}
    return {"type": "function", "function": whole}


def _with_tools_in_system_message(messages: list[Message], tools: list[Tool]) -> list[Message]:
    if not messages or messages[0]["role"] != "system":
        messages = [{"role": "system", "content": ""}, *messages]
    text = json.dumps([function_of(tool) for tool in tools], ensure_ascii=False)
    return [messages[0] | {"tools": text}, *messages[1:]]


def _with_ids(messages: list[Message], *, must_be_short: bool) -> Iterator[Message]:
    """Calls without an id get one, and results without one answer those in order."""

    def fitting(id: object) -> object:
        text = str(id)
        if not must_be_short or (len(text) == _ID_LENGTH and text.isascii() and text.isalnum()):
            return id
        return hashlib.sha256(ascii(text).encode()).hexdigest()[:_ID_LENGTH]

    unanswered: Iterator[object] = iter(())
    for index, message in enumerate(messages):
        if "tool_calls" in message:
            calls = [
                call | {"id": fitting(call.get("id", f"call{index}x{number}"))}
                for number, call in enumerate(message["tool_calls"])
            ]
            unanswered = (call["id"] for call in calls)
            yield message | {"tool_calls": calls}
        elif message["role"] == "tool":
            in_order = next(unanswered, "")
            yield message | {"tool_call_id": fitting(message.get("tool_call_id", in_order))}
        else:
            yield message


def _with_content_in_thought(message: Message) -> Message:
    if not (message.get("tool_calls") and message.get("reasoning_content") and message["content"]):
        return message
    thought = f"{message['reasoning_content']}\n\n{message['content']}"
    return message | dict.fromkeys(REASONING_KEYS, thought) | {"content": ""}


def _with_one_call_each(messages: list[Message]) -> Iterator[Message]:
    """Several calls and their results become a call, its result, the next call, and so on."""
    runs = [list(run) for _, run in groupby(messages, lambda message: message["role"] == "tool")]
    while runs:
        *earlier, message = runs.pop(0)
        yield from earlier
        calls = message.get("tool_calls", ())
        if len(calls) < 2 or not runs:
            yield message
            continue
        results = runs.pop(0)
        for call in calls:
            yield message | {"tool_calls": [call]}
            message = {"role": "assistant", "content": ""}
            yield from _take_result(call, results)
        yield from results


def _take_result(call: ToolCall, results: list[Message]) -> list[Message]:
    """Remove and return the first of them that answers this call, or that names no call."""
    for index, result in enumerate(results):
        if "id" not in call or result.get("tool_call_id", call["id"]) == call["id"]:
            return [results.pop(index)]
    return []


def _with_calls_in_content(message: Message, format: ReplyFormat) -> Message:
    if "tool_calls" not in message:
        return message
    syntax = format.calls[0]
    spell = format.marks.spell
    calls = [_json_call(call, syntax) for call in message["tool_calls"]]
    text = spell(syntax.before) + spell(syntax.between or "").join(calls) + spell(syntax.after)
    without_calls = {key: value for key, value in message.items() if key != "tool_calls"}
    return without_calls | {"content": message["content"] + text}


def _json_call(call: ToolCall, syntax: CallSyntax) -> str:
    function = call["function"]

    def written(elements: tuple[str | Slot, ...]) -> str:
        name = json.dumps(function["name"], ensure_ascii=False)[1:-1]
        return "".join(element if isinstance(element, str) else name for element in elements)

    arguments = json.dumps(function["arguments"], ensure_ascii=False)
    return written(syntax.head) + arguments + written(syntax.tail)
