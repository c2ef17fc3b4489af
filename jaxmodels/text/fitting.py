"""Giving a template what it can write, where a conversation has more than it expects.

A model's reply must be accepted when it is sent back, and so must an agent's history from another
model. Only a conversation that the template would refuse or lose something of is changed.
"""

import hashlib
import json
from collections import deque
from collections.abc import Iterator
from itertools import count, groupby

from jaxmodels.text.conversation import REASONING_KEYS, Message, Tool, ToolCall, function_of
from jaxmodels.text.probes import Habits, named_id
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
        messages = list(_with_results_in_order(messages))
        if habits.needs_ids or habits.needs_short_ids or habits.names_calls_in_ids:
            messages = list(_with_ids(messages, habits))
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


def _with_results_in_order(messages: list[Message]) -> Iterator[Message]:
    """Most templates write no ids, so a model takes the first result for that of the first call."""
    ids: list[object] = []
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        group = list(run)
        if not is_result:
            ids = [call.get("id") for call in group[-1].get("tool_calls", ())]
        else:
            places = {str(id): place for place, id in enumerate(ids) if id is not None}
            if all(str(result.get("tool_call_id")) in places for result in group):
                group.sort(key=lambda result: places[str(result["tool_call_id"])])
        yield from group


def _with_ids(messages: list[Message], habits: Habits) -> Iterator[Message]:
    """Each call gets an id that the template takes. Results without one answer those in order."""
    numbers = count()

    def fitting_id(call: ToolCall) -> str:
        number = next(numbers)
        if habits.names_calls_in_ids:
            return named_id(call, number)
        id = str(call.get("id", f"call_{number}"))
        if habits.needs_short_ids and not (len(id) == _ID_LENGTH and id.isascii() and id.isalnum()):
            return hashlib.sha256(ascii(id).encode()).hexdigest()[:_ID_LENGTH]
        return id

    new_ids: dict[str, str] = {}  # by the old ones
    unanswered: Iterator[str] = iter(())
    for message in messages:
        if "tool_calls" in message:
            old_calls = message["tool_calls"]
            calls = [call | {"id": fitting_id(call)} for call in old_calls]
            pairs = zip(old_calls, calls, strict=True)
            new_ids |= {str(old["id"]): new["id"] for old, new in pairs if "id" in old}
            unanswered = (call["id"] for call in calls)
            yield message | {"tool_calls": calls}
        elif message["role"] == "tool":
            given = message.get("tool_call_id")
            yield message | {"tool_call_id": new_ids.get(str(given), next(unanswered, given))}
        else:
            yield message


def _with_content_in_thought(message: Message) -> Message:
    if not (message.get("tool_calls") and message.get("reasoning_content") and message["content"]):
        return message
    thought = f"{message['reasoning_content']}\n\n{message['content']}"
    return message | dict.fromkeys(REASONING_KEYS, thought) | {"content": ""}


def _with_one_call_each(messages: list[Message]) -> Iterator[Message]:
    """Several calls and their results become a call, its result, the next call, and so on."""
    waiting = deque(messages)
    while waiting:
        message = waiting.popleft()
        calls = message.get("tool_calls", ())
        if len(calls) < 2 or not waiting:
            yield message
            continue
        for call in calls:
            yield message | {"tool_calls": [call]}
            message = {"role": "assistant", "content": ""}
            if waiting and _may_answer(waiting[0], call):
                yield waiting.popleft()


def _may_answer(message: Message, call: ToolCall) -> bool:
    ids = message.get("tool_call_id"), call.get("id")
    return message["role"] == "tool" and (None in ids or ids[0] == ids[1])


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
