"""Running a tokenizer's chat template.

`ChatTemplate(tokenizer).bind(conversation, now)` gives a function that renders any messages with
that conversation's variables. The text is that of `apply_chat_template`, which is slower and
can't be given a date.
"""

import re
from collections.abc import Callable
from datetime import datetime
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from jaxmodels.errors import JaxModelsError, JsonObject, require_utf8
from jaxmodels.text.conversation import IMAGE, ROLES, Conversation, Message, Tool

if TYPE_CHECKING:
    from jinja2 import Template
    from transformers import PreTrainedTokenizerBase

# From messages, tools and whether to add the generation prompt, to text.
Render = Callable[[list[Message], list[Tool] | None, bool], str]

# We set these ourselves, so a conversation's variables can't.
_RESERVED_VARIABLES = {"messages", "tools", "add_generation_prompt", "strftime_now"}


class ChatTemplate:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        if not tokenizer.chat_template:
            raise JaxModelsError(
                "This tokenizer has no chat template. "
                "Use a chat or instruct model, or pass plain text."
            )
        self._tokenizer = tokenizer
        # What the template's variables hold unless a conversation sets them.
        self.defaults: JsonObject = {"documents": None, **tokenizer.special_tokens_map}

    def source(self, conversation: Conversation) -> str:
        """The Jinja text. A tokenizer may have a second template, for conversations with tools."""
        try:
            source = self._tokenizer.get_chat_template(None, conversation.tools)
            _compile(source)
        except Exception as error:  # Jinja's, or transformers' for a set with no default
            raise JaxModelsError(f"The chat template can't be read: {error}") from None
        return source

    def knows_role(self, role: str, conversation: Conversation) -> bool:
        """Many templates copy any role as it is, so rendering wouldn't notice a misspelt one."""
        if role in ROLES:
            return True
        source = self.source(conversation)
        return f'"{role}"' in source or f"'{role}'" in source

    def bind(self, conversation: Conversation, now: datetime | None) -> Render:
        """A function that renders with this conversation's variables, and on one date."""
        return bind_source(self.source(conversation), self.defaults, conversation, now)


def replace_chat_template(tokenizer: "PreTrainedTokenizerBase", source: str) -> None:
    """Any response template describes what the old one wrote, so it goes too."""
    tokenizer.chat_template = source
    tokenizer.response_template = None


def bind_source(
    source: str, defaults: JsonObject, conversation: Conversation, now: datetime | None
) -> Render:
    """`ChatTemplate.bind`, from the template's text and defaults in place of its tokenizer."""
    compiled = _compile(source)
    # Clients send that switch to any model, and one that has none answers as it always does.
    unread = sorted(
        conversation.variables.keys() - compiled.settable_variables - {"enable_thinking"}
    )
    if unread:
        raise JaxModelsError(
            f"The chat template has no variable {unread[0]!r}, so it would have no effect. "
            "Remove it.",
            python_advice="Or use a template that reads it.",
        )
    variables = compiled.globals | defaults | conversation.variables
    variables["strftime_now"] = (now or datetime.now()).strftime
    always_needs_parts = _needs_parts(source)

    def render(messages: list[Message], tools: list[Tool] | None, generation_prompt: bool) -> str:
        if always_needs_parts:
            messages = [_in_parts(message) for message in messages]
        elif conversation.images:
            messages = [
                _in_parts(message) if IMAGE in message["content"] else message
                for message in messages
            ]
        inputs = {"messages": messages, "tools": tools, "add_generation_prompt": generation_prompt}
        try:
            # `Template.render` would gather the globals each time, which is a third of its work.
            context = compiled.template.new_context(variables | inputs, shared=True)
            text = "".join(compiled.template.root_render_func(context))
        except Exception as error:  # a template is a program, and can raise anything
            raise JaxModelsError(f"The chat template refused these messages: {error}") from None
        require_utf8("The conversation", text)
        if conversation.image_texts is not None:
            text = conversation.image_texts.written_into(text)
        return text

    return render


def _in_parts(message: Message) -> Message:
    """The message with its content as a list of texts and images."""
    parts = []
    for piece in re.split(f"({IMAGE})", message["content"]):
        if piece == IMAGE:
            parts.append({"type": "image"})
        elif piece:
            parts.append({"type": "text", "text": piece})
    return message | {"content": parts or [{"type": "text", "text": ""}]}


@lru_cache
def _needs_parts(source: str) -> bool:
    """Some templates that were written for images pass over a content that is a plain text."""
    template = _compile(source).template
    probe = {"role": "user", "content": "a probe"}

    def is_shown(message: Message) -> bool:
        try:
            return "a probe" in template.render(messages=[message], bos_token="", eos_token="")
        except Exception:  # it will be reported with the caller's messages
            return False

    return not is_shown(probe) and is_shown(_in_parts(probe))


class _Compiled(NamedTuple):
    template: "Template"  # in transformers' sandbox
    globals: dict[str, object]
    settable_variables: set[str]


@lru_cache
def _compile(source: str) -> _Compiled:
    from jinja2.meta import find_undeclared_variables
    from transformers.utils.chat_template_utils import _compile_jinja_template

    template = _compile_jinja_template(source)
    read_variables = find_undeclared_variables(template.environment.parse(source))
    return _Compiled(template, dict(template.globals), read_variables - _RESERVED_VARIABLES)
