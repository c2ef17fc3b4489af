"""Running a tokenizer's chat template."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any

from jaxmodels.errors import JaxModelsError, require_utf8
from jaxmodels.text.conversation import IMAGE, ROLES, Conversation, Message

# From messages, tools and whether to add the generation prompt, to text.
Render = Callable[[list[Message], list[dict[str, Any]] | None, bool], str]

_OWN_VARIABLES = {"messages", "tools", "add_generation_prompt", "strftime_now"}


class ChatTemplate:
    """Gives the text of `apply_chat_template`, which can't be given a date, and is slower."""

    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.chat_template:
            raise JaxModelsError(
                "This tokenizer has no chat template. "
                "Use a chat or instruct model, or pass plain text."
            )
        self._tokenizer = tokenizer
        self._defaults = {"documents": None, **tokenizer.special_tokens_map}

    def source(self, conversation: Conversation) -> str:
        """A tokenizer may have a second template, for conversations with tools."""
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
        source = self.source(conversation)
        template, builtins, known = _compile(source)
        if unread := sorted(conversation.variables.keys() - known):
            raise JaxModelsError(
                f"The chat template has no variable {unread[0]!r}, so it would have no effect. "
                "Remove it, or use a template that reads it."
            )
        variables = builtins | self._defaults | conversation.variables
        variables["strftime_now"] = (now or datetime.now()).strftime

        needs_parts = _needs_parts(source)

        def spelt(message: Message) -> Message:
            has_images = conversation.images and IMAGE in message["content"]
            return _in_parts(message) if needs_parts or has_images else message

        def render(messages: list[Message], tools: list | None, generation_prompt: bool) -> str:
            if needs_parts or conversation.images:
                messages = list(map(spelt, messages))
            own = {"messages": messages, "tools": tools, "add_generation_prompt": generation_prompt}
            try:
                # `render` would gather the globals each time, which is a third of its work.
                context = template.new_context(variables | own, shared=True)
                text = "".join(template.root_render_func(context))
            except Exception as error:  # a template is a program, and can raise anything
                raise JaxModelsError(f"The chat template refused these messages: {error}") from None
            require_utf8("The conversation", text)
            return text

        return render


def _in_parts(message: Message) -> Message:
    pieces = [piece for piece in re.split(f"({IMAGE})", message["content"]) if piece] or [""]
    parts = [{"type": "image"} if p == IMAGE else {"type": "text", "text": p} for p in pieces]
    return message | {"content": parts}


@lru_cache
def _needs_parts(source: str) -> bool:
    """Some templates that were written for images pass over a content that is a plain text."""
    template, message = _compile(source)[0], {"role": "user", "content": "a probe"}

    def shows(message: Message) -> bool:
        with suppress(Exception):  # it will be reported with the caller's own messages
            return "a probe" in template.render(messages=[message], bos_token="", eos_token="")
        return False

    return not shows(message) and shows(_in_parts(message))


@lru_cache
def _compile(source: str) -> tuple[Any, dict[str, Any], set[str]]:
    """The template in transformers' sandbox, its globals, and the variables a caller may set."""
    from jinja2.meta import find_undeclared_variables
    from transformers.utils.chat_template_utils import _compile_jinja_template

    template = _compile_jinja_template(source)
    read = find_undeclared_variables(template.environment.parse(source))
    return template, dict(template.globals), read - _OWN_VARIABLES
