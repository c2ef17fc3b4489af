"""The flag --chat-template."""

from typing import TYPE_CHECKING

from jaxmodels.cli.texts import read_text
from jaxmodels.errors import JaxModelsError, decode_json
from jaxmodels.text.chat import ChatEncoder
from jaxmodels.text.conversation import Conversation

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def read_chat_template(path: str) -> str:
    """From a Jinja file, or from JSON with a "chat_template", as a tokenizer's config is."""
    text = read_text(path)
    if not path.lower().endswith(".json"):
        return text
    try:
        template = decode_json(text)["chat_template"]
    except (ValueError, KeyError, TypeError):
        template = None
    if not isinstance(template, str):
        raise JaxModelsError(f'{path} isn\'t JSON with one text under "chat_template".')
    return template


def require_usable_template(tokenizer: "PreTrainedTokenizerBase", name: str) -> None:
    """Any text is valid Jinja, so a wrong file shows only in that it writes no message."""
    try:
        ChatEncoder(tokenizer).prompt(Conversation.parse([{"role": "user", "content": "Hello"}]))
    except JaxModelsError as error:
        cause = error.plain_message.partition(". ")[0]
        raise JaxModelsError(f"{name} can't write a chat. {cause}. Give a Jinja file.") from None
