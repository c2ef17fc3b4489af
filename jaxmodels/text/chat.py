"""The one rendering of a conversation as text."""

from collections.abc import Mapping
from typing import Any

from jaxmodels.errors import JaxModelsError


def render_chat(tokenizer: Any, messages: Any, *, opening: bool) -> str:
    """The text of a conversation, with the `opening` of the assistant's next turn if asked."""
    if not tokenizer.chat_template:
        raise JaxModelsError(
            "This tokenizer has no chat template. Use a chat or instruct model, or pass plain text."
        )
    for number, message in enumerate(messages, 1):
        if not (isinstance(message, Mapping) and "role" in message and "content" in message):
            raise JaxModelsError(f'Message {number} needs a "role" and a "content": {message!r}')
    try:
        return tokenizer.apply_chat_template(
            list(messages), add_generation_prompt=opening, tokenize=False
        )
    except Exception as error:  # a template is a program, and can raise anything
        raise JaxModelsError(f"The chat template refused these messages: {error}") from None
