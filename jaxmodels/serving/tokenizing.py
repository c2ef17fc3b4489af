"""The routes /tokenize and /detokenize, in vLLM's form. They use no device."""

from typing import TYPE_CHECKING

from jaxmodels.engine.prompts import text_ids
from jaxmodels.errors import JaxModelsError, JsonObject, require_utf8
from jaxmodels.serving.errors import ApiError, blaming
from jaxmodels.serving.intake import require_short
from jaxmodels.serving.protocol import DetokenizeBody, TokenizeBody

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def require_prompt_or_messages(body: TokenizeBody) -> None:
    if (body.prompt is None) == (body.messages is None):
        raise ApiError("Give either a prompt or messages.", "prompt")
    for name in ("tools", "chat_template_kwargs", "reasoning_effort", "continue_final_message"):
        if body.prompt is not None and getattr(body, name):
            raise ApiError("It is for messages, and not for a prompt.", name)


def prompt_tokens(
    body: TokenizeBody, tokenizer: "PreTrainedTokenizerBase", max_length: int, *, generates: bool
) -> list[int]:
    """As the model's other routes would read that text."""
    text = body.prompt or ""
    with blaming("prompt"):
        require_utf8("It", text)
        require_short([text], max_length)
        if generates:
            return text_ids("It", text, tokenizer, first=body.add_special_tokens)
        return tokenizer.encode(text, add_special_tokens=body.add_special_tokens, verbose=False)


def tokens_reply(
    body: TokenizeBody, ids: list[int], tokenizer: "PreTrainedTokenizerBase", max_length: int
) -> JsonObject:
    spellings = tokenizer.convert_ids_to_tokens(ids) if body.return_token_strs else None
    return {"count": len(ids), "max_model_len": max_length, "tokens": ids, "token_strs": spellings}


def text_reply(body: DetokenizeBody, tokenizer: "PreTrainedTokenizerBase") -> JsonObject:
    with blaming("tokens"):
        if max(body.tokens, default=0) >= len(tokenizer):
            raise JaxModelsError(f"It has an id that isn't from 0 to {len(tokenizer) - 1:,}.")
    return {"prompt": tokenizer.decode(body.tokens, clean_up_tokenization_spaces=False)}
