"""From a generated reply to a message, with the tool calls that it makes."""

import json
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from jaxmodels.errors import JaxModelsError, Json
from jaxmodels.text.chat import ChatPrompt
from jaxmodels.text.conversation import (
    Conversation,
    Message,
    Tool,
    ToolCall,
    function_of,
    tool_call,
)
from jaxmodels.text.special_tokens import SpecialTokens
from jaxmodels.text.template import ChatTemplate
from jaxmodels.text.turns import Turn, Turns

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_GAP = re.compile(r"[\s,;]*")
# Some templates insist on an id of nine characters.
_EXAMPLE_NAME, _EXAMPLE_ARGUMENTS, _EXAMPLE_ID = "example_tool", {"number": 1}, "abcde1234"


class CallFormat(NamedTuple):
    """What a template writes around the JSON of a call, or of a list of calls."""

    opening: str
    closing: str
    separator: str | None = None  # if the name comes first, and only the arguments are JSON


def require_readable_calls(
    tokenizer: "PreTrainedTokenizerBase", conversation: Conversation
) -> None:
    """Otherwise a reply that calls a tool would come back as one that doesn't."""
    if not conversation.tools or _has_parser(tokenizer):
        return
    if _call_format(tokenizer, conversation) is None:
        raise JaxModelsError(
            "This chat template doesn't write tool calls as JSON, so a reply's calls couldn't be "
            "read. Leave out the tools. To read the calls yourself, render the chat, and have "
            "that text completed.",
            python_advice="Or give the tokenizer a response_template.",
        )


def parse_reply(
    tokenizer: "PreTrainedTokenizerBase",
    prompt: ChatPrompt,
    ids: list[int],
    text: str,
    cut_off: str = "",
) -> Message:
    """`ids` are without the token that ended them, and `text` is what the caller sees of them.

    `cut_off` is the rest of their text, from a stop string on.
    """
    start = prompt.continued or {"role": "assistant", "content": ""}
    if prompt.continued is None and text[:1].isspace():
        text = text.removeprefix(_lead(tokenizer, prompt.conversation))
    plain = start | {"content": start["content"] + text}
    tools = prompt.conversation.tools
    has_parser = _has_parser(tokenizer)
    form = _call_format(tokenizer, prompt.conversation) if tools and not has_parser else None
    if form is None and not has_parser:
        return plain
    # Unlike `text`, this has the special tokens, with which many formats open a call.
    raw = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
    stopped = _start_of(cut_off, raw, tokenizer)
    if form is None:
        reply = ids if stopped is None else raw[:stopped]
        prefix = prompt.ids if stopped is None else tokenizer.decode(prompt.ids)
        try:
            parsed = tokenizer.parse_response(reply, prefix=prefix, tools=tools)
            return Conversation.parse([{**start, "content": "", **parsed}]).messages[0]
        except ValueError as error:
            warnings.warn(f"The reply doesn't fit the response_template: {error}", stacklevel=1)
            return plain
    special = SpecialTokens(tokenizer).special
    raw = start["content"] + raw[:stopped]
    if form.opening:
        content, calls = _calls_after_openings(raw, form)
    else:
        content, calls = _bare_calls(special.sub("", raw), tools or [])
    if not calls:
        return plain
    return start | {"content": special.sub("", content).strip(), "tool_calls": calls}


def example_call(
    tokenizer: "PreTrainedTokenizerBase", conversation: Conversation
) -> list[str] | None:
    """A reply that makes one call, split at its name, its arguments and its id, if it has one.

    Those are at the odd places, as "name", "arguments" and "id". None if calls aren't JSON.
    """
    call = tool_call(_EXAMPLE_NAME, _EXAMPLE_ARGUMENTS, _EXAMPLE_ID)
    turn = _example_turn(tokenizer, conversation, content="", tool_calls=[call])
    if turn is None or _call_format(tokenizer, conversation) is None:
        return None
    variable = rf'({_EXAMPLE_NAME}|{_EXAMPLE_ID}|\{{\s*"number":\s*1\s*\}})'
    reply, lead = turn.reply.removesuffix(turn.closing), _lead(tokenizer, conversation)
    parts = re.split(variable, reply if lead.isspace() else reply.removeprefix(lead))  # no thought
    roles = {_EXAMPLE_NAME: "name", _EXAMPLE_ID: "id"}
    parts[1::2] = [roles.get(part, "arguments") for part in parts[1::2]]
    return parts if "arguments" in parts[1::2] else None


class ContentStream:
    """Passes on as much of a growing reply as is sure to begin the content of its message."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", prompt: ChatPrompt) -> None:
        self._lead = _lead(tokenizer, prompt.conversation)
        self._text = ""
        self._sent = ""
        has_tools = bool(prompt.conversation.tools)
        self._form = _call_format(tokenizer, prompt.conversation) if has_tools else None
        # A parser may move any of the text to another field.
        self._is_held = _has_parser(tokenizer)
        self._opening_ids: set[int] = set()  # of special tokens, which the text lacks
        if self._form is not None:
            tokens = SpecialTokens(tokenizer)
            self._opening_ids = {tokens.ids[t] for t in tokens.special.findall(self._form.opening)}

    def add(self, token_ids: list[int], text: str) -> str:
        self._text += text
        self._is_held |= not self._opening_ids.isdisjoint(token_ids)
        content = self._text
        if content[:1].isspace():
            content = "" if self._lead.startswith(content) else content.removeprefix(self._lead)
        if self._is_held:
            return ""
        if self._form is not None:
            content = _before_any_call(content, self._form.opening)
        piece = content[len(self._sent) :]
        if len(content) >= len(self._sent):
            self._sent = content
        return piece

    def rest(self, message: Message) -> str:
        return message["content"][len(self._sent) :]


def overlap(text: str, marker: str) -> int:
    """How many of the last characters of `text` could become `marker`."""
    lengths = range(min(len(marker) - 1, len(text)), 0, -1)
    return next((n for n in lengths if text.endswith(marker[:n])), 0)


def _has_parser(tokenizer: "PreTrainedTokenizerBase") -> bool:
    return getattr(tokenizer, "response_template", None) is not None


def _start_of(cut_off: str, raw: str, tokenizer: "PreTrainedTokenizerBase") -> int | None:
    """Where the end of a reply starts in `raw`, which has special tokens that `cut_off` lacks."""
    if not cut_off:
        return None
    pieces = SpecialTokens(tokenizer).special.split(raw)  # with those tokens at the odd places
    start, left = len(raw), len(cut_off)
    for place, piece in reversed(list(enumerate(pieces))):
        is_text = place % 2 == 0
        if is_text and len(piece) >= left:
            return start - left
        start -= len(piece)
        left -= len(piece) if is_text else 0
    return 0


def _before_any_call(text: str, opening: str) -> str:
    """Without the white space around it, which a message loses if it has calls."""
    if text[:1].isspace():
        return ""
    if opening:
        return text.partition(opening)[0][: len(text) - overlap(text, opening)].rstrip()
    bare = re.search(r"(^|</think>)[\s,;]*([\[{]|$)", text)
    return text[: bare.end(1) if bare else None].rstrip()


def _example_turn(
    tokenizer: "PreTrainedTokenizerBase", conversation: Conversation, **answer: Json
) -> Turn | None:
    messages = [{"role": "user", "content": "?"}, {"role": "assistant", **answer}]
    render = ChatTemplate(tokenizer).bind(conversation, None)
    with suppress(JaxModelsError):
        return Turns(conversation._replace(messages=messages), render).turn(1)
    return None


def _lead(tokenizer: "PreTrainedTokenizerBase", conversation: Conversation) -> str:
    """What the template puts between its prompt and a content: a space, or an empty thought.

    The model writes that too, so a message that kept it would have it twice in the next prompt.
    """
    turn = _example_turn(tokenizer, conversation, content=".")
    return "" if turn is None else turn.reply.removesuffix("." + turn.closing)


def _call_format(
    tokenizer: "PreTrainedTokenizerBase", conversation: Conversation
) -> CallFormat | None:
    """Have the template write a call, and see what it puts around the JSON."""
    call = tool_call(_EXAMPLE_NAME, _EXAMPLE_ARGUMENTS, _EXAMPLE_ID)
    if (calling := _example_turn(tokenizer, conversation, content="", tool_calls=[call])) is None:
        return None
    reply = calling.reply.removeprefix(_lead(tokenizer, conversation)).removesuffix(calling.closing)
    for bracket in re.finditer(r"[\[{]", reply):
        calls, end = _calls_at(reply, bracket.start())
        if [parsed["function"] for parsed in calls] == [call["function"]]:
            return CallFormat(reply[: bracket.start()].strip(), reply[end:].strip())
    parts = re.fullmatch(rf"(?s)\s*(\S+?){_EXAMPLE_NAME}(\S+?)(\{{.*\}})(.*)", reply)
    if parts and parts[3] == json.dumps(_EXAMPLE_ARGUMENTS) and _EXAMPLE_ID not in parts[2]:
        return CallFormat(parts[1], parts[4].strip(), parts[2])
    return None


def _calls_after_openings(text: str, form: CallFormat) -> tuple[str, list[ToolCall]]:
    """A call that isn't well formed stays in the content."""
    done = _after_reasoning(text, form.opening)
    content, calls = text[:done], []
    while (start := text.find(form.opening, done)) >= 0:
        after = start + len(form.opening)
        if form.separator is None:
            new_calls, end = _calls_at(text, after)
        else:
            new_calls, end = _named_call_at(text, after, form.separator)
        content += text[done : start if new_calls else end]
        calls += new_calls
        rest = text[end:].lstrip()
        is_closed = new_calls and rest.startswith(form.closing)
        done = len(text) - len(rest) + len(form.closing) if is_closed else end
    return content + text[done:], calls


def _bare_calls(text: str, tools: list[Tool]) -> tuple[str, list[ToolCall]]:
    """With nothing to announce them, calls are the whole answer, and name the given tools."""
    start = _after_reasoning(text, "")
    calls, end = _calls_at(text, start)
    names = {function_of(tool)["name"] for tool in tools}
    if text[end:].strip() or any(call["function"]["name"] not in names for call in calls):
        return text, []
    return text[:start], calls


def _after_reasoning(text: str, opening: str) -> int:
    """A call that a model only thinks about isn't made."""
    is_thinking = text.lstrip().startswith("<think>")
    if (end := text.find("</think>")) < 0:
        return len(text) if is_thinking else 0
    # The prompt may have opened the thought. But a call's arguments may also spell its end.
    if not is_thinking and text.lstrip().startswith(opening or "{"):
        return 0
    return end + len("</think>")


def _calls_at(text: str, start: int) -> tuple[list[ToolCall], int]:
    """The calls that follow each other from `start` on, and where they end."""
    calls: list[ToolCall] = []
    with suppress(ValueError, RecursionError):
        for value, end in _json_values(text, start):
            calls += [_as_call(item) for item in (value if isinstance(value, list) else [value])]
            start = end
    return calls, start


def _named_call_at(text: str, start: int, separator: str) -> tuple[list[ToolCall], int]:
    if name := re.compile(rf"\s*([\w.-]+){re.escape(separator)}").match(text, start):
        with suppress(ValueError, RecursionError):
            arguments, end = next(_json_values(text, name.end()))
            return [tool_call(name[1], arguments)], end
    return [], start


def _json_values(text: str, start: int) -> Iterator[tuple[Json, int]]:
    while gap := _GAP.match(text, start):
        value, start = json.JSONDecoder(strict=False).raw_decode(text, gap.end())
        yield value, start


def _as_call(value: Json) -> ToolCall:
    function = function_of(value) if isinstance(value, dict) else None
    if not isinstance(function, dict):
        raise ValueError("not a call")
    keys = function.keys() - {"name", "id", "type"}
    if keys not in (set(), {"arguments"}, {"parameters"}):
        raise ValueError("not a call")
    return tool_call(function.get("name"), function[keys.pop()] if keys else {}, value.get("id"))
