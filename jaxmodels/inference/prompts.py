"""From a prompt, in any of its three forms, to token ids."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxmodels.errors import JaxModelsError, is_int, require_utf8
from jaxmodels.models.inputs import check_token_ids

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Sequence[int] | Messages


def is_conversation(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and any(isinstance(each, Mapping) for each in prompt)


def as_list(prompts: Any) -> list[Any]:
    """Several prompts as they are, or a single one in a list."""
    if isinstance(prompts, Mapping) or not hasattr(prompts, "__iter__"):
        raise JaxModelsError(
            f"Expected a prompt or a list of them, not a {type(prompts).__name__}."
        )
    if isinstance(prompts, str):
        return [prompts]
    items = prompts.tolist() if hasattr(prompts, "tolist") else list(prompts)
    return [items] if is_conversation(items) or any(map(is_int, items)) else items


def encode(name: str, prompt: Prompt, tokenizer: Any, vocab_size: int) -> list[int]:
    if isinstance(prompt, str) or is_conversation(prompt):
        if tokenizer is None:
            raise JaxModelsError(f"{name} is text, so the Generator needs a tokenizer.")
        text = prompt if isinstance(prompt, str) else _render(prompt, tokenizer)
        require_utf8(name, text)
        # A chat template writes its own BOS token.
        ids = tokenizer.encode(text, add_special_tokens=isinstance(prompt, str), verbose=False)
    else:
        ids = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if not isinstance(ids, Sequence) or isinstance(ids, bytes) or not all(map(is_int, ids)):
            raise JaxModelsError(f"{name} must be one text, list of token ids or list of messages.")
    if not ids:
        raise JaxModelsError(f"{name} is empty. The model needs at least one token to continue.")
    check_token_ids(name, np.array(ids), vocab_size)
    return [int(id) for id in ids]


def _render(messages: Any, tokenizer: Any) -> str:
    if not tokenizer.chat_template:
        raise JaxModelsError(
            "This tokenizer has no chat template. Use a chat or instruct model, or pass plain text."
        )
    for number, message in enumerate(messages, 1):
        if not (isinstance(message, Mapping) and "role" in message and "content" in message):
            raise JaxModelsError(f'Message {number} needs a "role" and a "content": {message!r}')
    try:
        return tokenizer.apply_chat_template(
            list(messages), add_generation_prompt=True, tokenize=False
        )
    except Exception as error:  # a template is a program, and can raise anything
        raise JaxModelsError(f"The chat template refused these messages: {error}") from None
