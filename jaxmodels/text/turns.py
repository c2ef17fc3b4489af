"""Finding the assistant's turns in what any chat template writes.

A turn is what the template adds to the prompt when it is given the next message. A template may
also trim, move or drop what it is given. To see that, the conversation is rendered again with a
numbered mark at the end of each field: a content, some reasoning, or a tool's name. A field whose
mark never appears is one that the model would never see, which is an error. The marks never reach
a model.
"""

import re
import secrets
from typing import NamedTuple

from jaxmodels.errors import JaxModelsError, JsonObject
from jaxmodels.text.conversation import REASONING_KEYS, Conversation, Message, function_of
from jaxmodels.text.replies.formats import Thought
from jaxmodels.text.template import Render

# Digits survive JSON, escaping and a change of case. Random ones are in nobody's text.
_MARK_PREFIX = f"{secrets.randbits(64):020}"
_MARK = re.compile(rf"{_MARK_PREFIX}(\d{{7}})")
_TOOLS = -1  # in place of a message's index


class Turn(NamedTuple):
    prompt: str  # from which `chat` would generate this turn
    reply: str  # all that the template then writes
    closing: str  # what it writes after the content of a turn that makes no calls
    extends_last_prompt: bool = False  # then `prompt` is only what it adds to the turn before's


class _Field(NamedTuple):
    """A piece of the conversation that has a mark."""

    message: int  # its index
    name: str  # for errors
    may_be_forgotten: bool  # once its turn is over


class Turns:
    """One conversation under one template. An answer's content may begin with a `thought`."""

    def __init__(self, conversation: Conversation, render: Render, thought: Thought | None) -> None:
        self._thought = thought
        self._messages = conversation.messages
        self._tools = conversation.tools
        self._render_with_tools = render
        self._fields: list[_Field] = []  # by the number of their mark
        self._seen_marks: set[int] = set()  # in any rendering so far

        self._marked_tools = self._tools
        if self._tools:
            self._marked_tools = [self._mark_name(tool, _TOOLS, "tools") for tool in self._tools]
        self._marked_messages = [
            self._mark_message(index, message) for index, message in enumerate(self._messages)
        ]

    def whole(self) -> str:
        return self._render(self._messages)

    def checked_whole(self) -> str:
        """The same, or an error if the template leaves anything out."""
        marked = self._render_marked(self._marked_messages)
        self._require_context_shown(len(self._messages), marked)
        return self.whole()

    def next_prompt(self) -> str:
        """The prompt for a new turn after the last message."""
        marked = self._render_marked(self._marked_messages, as_prompt=True)
        self._require_context_shown(len(self._messages), marked)
        return self._render(self._messages, as_prompt=True)

    def continued_prompt(self) -> str:
        """The prompt that ends inside the last message."""
        *context, message = self._messages
        index = len(context)
        if "tool_calls" in message:
            raise JaxModelsError(
                "The last message makes tool calls, so it can't be continued. "
                'Add their results, with the role "tool".'
            )
        marked = self._render_marked(self._marked_messages)
        self._require_context_shown(index, marked)
        self._require_message_shown(index, marked)

        # Mark only the end of the last content, and cut the text there.
        content = message["content"].rstrip()
        spaces = message["content"][len(content) :]
        last = message | {"content": content + self._new_mark(index, "content") + spaces}
        text = self._render([*context, last])
        if context and message["role"] == "assistant":
            prompt = self._render(context, as_prompt=True)
            if not text.startswith(prompt) and (reply := self._reply_after_rewrite(index, last)):
                text = prompt + reply
        mark = _MARK.search(text)
        if mark is None:
            raise _left_out(self._fields[-1])
        keeps_spaces = text.startswith(spaces, mark.end())
        return text[: mark.start()] + (spaces if keeps_spaces else "")

    def turn(self, index: int) -> Turn:
        """The assistant's message at `index`, as it is written while it is the last."""
        message = self._messages[index]
        prompt = self._render(self._messages[:index], as_prompt=True)
        text = self._render(self._messages[: index + 1])
        marked = self._render_marked(self._marked_messages[: index + 1])

        reply: str | None
        if text.startswith(prompt):
            reply = text[len(prompt) :]
            marked_context = marked
        else:
            reply = self._reply_after_rewrite(index, message)
            marked_context = self._render_marked(self._marked_messages[:index], as_prompt=True)
        self._require_context_shown(index, marked_context)
        self._require_message_shown(index, marked)
        if reply is None or not text.endswith(reply):
            raise JaxModelsError(
                f"The chat template's prompt ends in {prompt[-40:]!r}, but it starts message "
                f"{index + 1} in another way, so a model could never write that turn. "
                "Make the two agree, through chat_template_kwargs or in the template."
            )

        marked_turn = self._after_context(index, marked)
        if len(_MARK.sub("", marked_turn)) < len(reply):
            raise JaxModelsError(
                f"The chat template writes earlier messages into message {index + 1}, so they "
                "would be learned with it. Use a template that keeps them apart."
            )
        if "tool_calls" in message or not message["content"].strip():
            return Turn(prompt, reply, self._closing_of_a_plain_answer(index))
        return Turn(prompt, reply, _after_last_mark(marked_turn))

    def _closing_of_a_plain_answer(self, index: int) -> str:
        """What would follow the content, if the message at `index` were only a text."""
        plain = {"role": "assistant", "content": self._new_mark(index, "content")}
        self._seen_marks.add(len(self._fields) - 1)  # it is no part of the conversation
        return _after_last_mark(self._render([*self._messages[:index], plain]))

    def _reply_after_rewrite(self, index: int, message: Message) -> str | None:
        """Where adding a message changes those before it, compare only what follows them all."""
        context = self._marked_messages[:index]
        header = self._after_context(index, self._render_marked(context, as_prompt=True))
        turn = self._after_context(index, self._render_marked([*context, message]))
        return turn[len(header) :] if turn.startswith(header) else None

    def _after_context(self, index: int, marked: str) -> str:
        """The text after the last mark of any message before `index`."""
        start = 0
        for mark in _MARK.finditer(marked):
            if self._fields[int(mark[1])].message < index:
                start = mark.end()
        return marked[start:]

    def _require_context_shown(self, num_messages: int, marked: str) -> None:
        """A template may drop an old text, but must have shown it while it was new."""
        self._seen_marks.update(_marks_in(marked))
        for number, field in enumerate(self._fields):
            is_context = field.message < num_messages
            if not is_context or field.may_be_forgotten or number in self._seen_marks:
                continue
            self._seen_marks.update(_marks_in(self._render_while_new(field, num_messages)))
            if number not in self._seen_marks:
                raise _left_out(field)

    def _render_while_new(self, field: _Field, num_messages: int) -> str:
        """The marked text up to the field's message if that is an answer, or else to the next."""
        roles = [message["role"] for message in self._messages[:num_messages]]
        answer = [*roles, "assistant"].index("assistant", max(field.message, 0))
        if answer == field.message:
            return self._render_marked(self._marked_messages[: answer + 1])
        return self._render_marked(self._marked_messages[: max(answer, 1)], as_prompt=True)

    def _require_message_shown(self, index: int, marked: str) -> None:
        shown = _marks_in(marked)
        for number, field in enumerate(self._fields):
            if field.message == index and number not in shown:
                raise _left_out(field)
        self._seen_marks.update(shown)

    def _render(self, messages: list[Message], *, as_prompt: bool = False) -> str:
        return self._render_with_tools(messages, self._tools, as_prompt)

    def _render_marked(self, messages: list[Message], *, as_prompt: bool = False) -> str:
        return self._render_with_tools(messages, self._marked_tools, as_prompt)

    def _mark_message(self, index: int, message: Message) -> Message:
        """Many templates keep only an old answer's calls, or only its content, as models expect."""
        has_calls = "tool_calls" in message
        content = self._mark_text(message["content"], index, "content", may_be_forgotten=has_calls)
        if message["role"] == "assistant":
            content = self._mark_inline_thought(content, index)
        marked = message | {"content": content}
        if reasoning := message.get("reasoning_content"):
            reasoning = self._mark_text(reasoning, index, "reasoning", may_be_forgotten=True)
            marked |= dict.fromkeys(REASONING_KEYS, reasoning)
        if calls := message.get("tool_calls"):
            marked["tool_calls"] = [self._mark_name(call, index, "tool calls") for call in calls]
        return marked

    def _mark_inline_thought(self, content: str, index: int) -> str:
        if self._thought is None:
            return content
        marks = self._thought.opening.strip(), self._thought.closing.strip()
        if marks[1] not in content:
            return content
        # Templates keep what follows the last closing, which has its mark, and may lose the rest.
        pieces = re.split(f"({'|'.join(map(re.escape, marks))})", content)
        for place in range(0, len(pieces) - 1, 2):
            name = "reasoning" if pieces[place + 1] == marks[1] else "text before a thought"
            pieces[place] = self._mark_text(pieces[place], index, name, may_be_forgotten=True)
        return "".join(pieces)

    def _mark_text(self, text: str, index: int, name: str, *, may_be_forgotten: bool) -> str:
        """The mark goes before any spaces at the end, so that a template trims as it would have."""
        words = text.rstrip()
        if not words:
            return text
        mark = self._new_mark(index, name, may_be_forgotten=may_be_forgotten)
        return words + mark + text[len(words) :]

    def _mark_name(self, tool_or_call: JsonObject, index: int, name: str) -> JsonObject:
        function = function_of(tool_or_call)
        marked = function | {"name": function["name"] + self._new_mark(index, name)}
        return marked if function is tool_or_call else tool_or_call | {"function": marked}

    def _new_mark(self, index: int, name: str, *, may_be_forgotten: bool = False) -> str:
        number = len(self._fields)
        self._fields.append(_Field(index, name, may_be_forgotten))
        return f"{_MARK_PREFIX}{number:07}"


def _marks_in(marked: str) -> set[int]:
    return {int(number) for number in _MARK.findall(marked)}


def _after_last_mark(marked: str) -> str:
    return _MARK.split(marked)[-1]


def _left_out(field: _Field) -> JaxModelsError:
    owner = "" if field.message == _TOOLS else f" of message {field.message + 1}"
    return JaxModelsError(
        f"The chat template leaves out the {field.name}{owner}, which the model would never see. "
        "Remove that.",
        python_advice="Or set tokenizer.chat_template to a template that writes it.",
    )
