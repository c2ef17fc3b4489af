"""Finding the assistant's turns in what any chat template writes.

A turn is what the template adds to the prompt when it is given the next message. A template may
also trim, move or drop what it is given. To see that, the conversation is rendered again with a
numbered mark at the end of each text. The marks never reach a model.
"""

import re
import secrets
from typing import Any, NamedTuple

from jaxmodels.errors import JaxModelsError
from jaxmodels.text.conversation import REASONING_KEYS, Conversation, Message, function_of
from jaxmodels.text.template import Render

# Digits survive JSON, escaping and a change of case. Random ones are in nobody's text.
_PREFIX = f"{secrets.randbits(64):020}"
_MARK = re.compile(rf"{_PREFIX}(\d{{7}})")
_THOUGHT = re.compile(r"(?s)(\s*(?:<think>)?+\s*\S.*?)(\s*</think>.*)")
_TOOLS = -1  # in place of a message's index


class Turn(NamedTuple):
    prompt: str  # from which `chat` would generate this turn
    reply: str  # all that the template then writes
    closing: str  # what it writes after the content of a turn that makes no calls


class _Field(NamedTuple):
    message: int
    name: str
    may_be_forgotten: bool  # once its turn is over


class Turns:
    """One conversation under one template."""

    def __init__(self, conversation: Conversation, render: Render) -> None:
        self._messages, self._tools, self._render = (
            conversation.messages,
            conversation.tools,
            render,
        )
        self._fields: list[_Field] = []  # by the number of their mark
        self._shown: set[int] = set()
        self._marked_tools = self._tools and [
            self._mark_name(tool, _TOOLS, "tools") for tool in self._tools
        ]
        self._marked = [self._mark_message(*each) for each in enumerate(self._messages)]

    def whole(self) -> str:
        return self._render(self._messages, self._tools, False)

    def closing(self) -> str:
        """What the template writes after the content of the last message."""
        marked = self._render_marked(self._marked, False)
        self._require_turn(len(self._marked) - 1, marked)
        return _MARK.split(marked)[-1]

    def next_prompt(self) -> str:
        """The prompt for a new turn after the last message."""
        self._require_context(len(self._marked), self._render_marked(self._marked, True))
        return self._render(self._messages, self._tools, True)

    def continued_prompt(self) -> str:
        """The prompt that ends inside the last message."""
        index, message = len(self._messages) - 1, self._messages[-1]
        if "tool_calls" in message:
            raise JaxModelsError(
                "The last message makes tool calls, so it can't be continued. "
                'Add their results, with the role "tool".'
            )
        marked = self._render_marked(self._marked, False)
        self._require_context(index, marked)
        self._require_turn(index, marked)
        content = message["content"].rstrip()
        spaces = message["content"][len(content) :]
        last = message | {"content": content + self._new_mark(index, "content") + spaces}
        text = self._render([*self._messages[:index], last], self._tools, False)
        if index and message["role"] == "assistant":
            prompt = self._render(self._messages[:index], self._tools, True)
            if not text.startswith(prompt) and (reply := self._rewritten_reply(index, last)):
                text = prompt + reply
        if not (mark := _MARK.search(text)):
            raise _left_out(self._fields[-1])
        return text[: mark.start()] + (spaces if text.startswith(spaces, mark.end()) else "")

    def turn(self, index: int) -> Turn:
        """The assistant's message at `index`, as it is written while it is the last."""
        message = self._messages[index]
        prompt = self._render(self._messages[:index], self._tools, True)
        text = self._render(self._messages[: index + 1], self._tools, False)
        marked = self._render_marked(self._marked[: index + 1], False)
        if text.startswith(prompt):
            reply: str | None = text[len(prompt) :]
            self._require_context(index, marked)
        else:
            reply = self._rewritten_reply(index, message)
            self._require_context(index, self._render_marked(self._marked[:index], True))
        self._require_turn(index, marked)
        if reply is None or not text.endswith(reply):
            raise JaxModelsError(
                f"The chat template's prompt ends in {prompt[-40:]!r}, but it starts message "
                f"{index + 1} in another way, so a model could never write that turn. "
                "Make the two agree, through chat_template_kwargs or in the template."
            )
        own = self._after_context(index, marked)
        if len(_MARK.sub("", own)) < len(reply):
            raise JaxModelsError(
                f"The chat template writes earlier messages into message {index + 1}, so they "
                "would be learned with it. Use a template that keeps them apart."
            )
        if "tool_calls" in message or not message["content"].strip():
            plain = {"role": "assistant", "content": self._new_mark(index, "content")}
            own = self._render([*self._messages[:index], plain], self._tools, False)
            self._shown.add(len(self._fields) - 1)
        return Turn(prompt, reply, _MARK.split(own)[-1])

    def _rewritten_reply(self, index: int, message: Message) -> str | None:
        """Where adding a message changes those before it, compare only what follows them all."""
        context = self._marked[:index]
        opening = self._after_context(index, self._render_marked(context, True))
        rest = self._after_context(index, self._render_marked([*context, message], False))
        return rest[len(opening) :] if rest.startswith(opening) else None

    def _after_context(self, index: int, marked: str) -> str:
        ends = [m.end() for m in _MARK.finditer(marked) if self._field(m).message < index]
        return marked[max(ends, default=0) :]

    def _require_context(self, count: int, marked: str) -> None:
        """A template may drop an old text, but must have shown it while it was new."""
        self._shown.update(_numbers(marked))
        for number, field in enumerate(self._fields):
            if field.message >= count or number in self._shown or field.may_be_forgotten:
                continue
            roles = [message["role"] for message in self._messages[:count]] + ["assistant"]
            answer = roles.index("assistant", max(field.message, 0))
            if answer == field.message:
                earlier = self._render_marked(self._marked[: answer + 1], False)
            else:
                earlier = self._render_marked(self._marked[: max(answer, 1)], True)
            self._shown.update(_numbers(earlier))
            if number not in self._shown:
                raise _left_out(field)

    def _require_turn(self, index: int, marked: str) -> None:
        shown = _numbers(marked)
        for number, field in enumerate(self._fields):
            if field.message == index and number not in shown:
                raise _left_out(field)
        self._shown.update(shown)

    def _render_marked(self, messages: list[Message], generation_prompt: bool) -> str:
        return self._render(messages, self._marked_tools, generation_prompt)

    def _field(self, mark: re.Match[str]) -> _Field:
        return self._fields[int(mark[1])]

    def _mark_message(self, index: int, message: Message) -> Message:
        content = self._mark_text(message["content"], index, "content")
        has_thought = message["role"] == "assistant" and "</think>" in content
        if has_thought and (thought := _THOUGHT.fullmatch(content)):
            mark = self._new_mark(index, "reasoning", may_be_forgotten=True)
            content = thought[1] + mark + thought[2]
        marked = message | {"content": content}
        if reasoning := message.get("reasoning_content"):
            marked |= dict.fromkeys(REASONING_KEYS, self._mark_text(reasoning, index, "reasoning"))
        if calls := message.get("tool_calls"):
            marked["tool_calls"] = [self._mark_name(call, index, "tool calls") for call in calls]
        return marked

    def _mark_text(self, text: str, index: int, name: str) -> str:
        """The mark goes before any spaces at the end, so that a template trims as it would have."""
        words = text.rstrip()
        return words + self._new_mark(index, name) + text[len(words) :] if words else text

    def _mark_name(self, tool: dict[str, Any], index: int, name: str) -> dict[str, Any]:
        function = function_of(tool)
        marked = function | {"name": function["name"] + self._new_mark(index, name)}
        return marked if function is tool else tool | {"function": marked}

    def _new_mark(self, index: int, name: str, *, may_be_forgotten: bool = False) -> str:
        self._fields.append(_Field(index, name, may_be_forgotten))
        return f"{_PREFIX}{len(self._fields) - 1:07}"


def _numbers(marked: str) -> set[int]:
    return {*map(int, _MARK.findall(marked))}


def _left_out(field: _Field) -> JaxModelsError:
    owner = "" if field.message == _TOOLS else f" of message {field.message + 1}"
    return JaxModelsError(
        f"The chat template leaves out the {field.name}{owner}, which the model would never see. "
        "Remove that, or set tokenizer.chat_template to a template that writes it."
    )
