"""Tokenizing with the engine that is inside a transformers tokenizer."""

from collections.abc import Callable
from itertools import count, takewhile
from typing import Any

from tokenizers import Tokenizer

from jaxmodels.errors import JaxModelsError


def plain_backend(tokenizer: Any) -> Tokenizer:
    """A copy of its engine, without the padding and cutting that some tokenizer files switch on."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise JaxModelsError(f"Expected a tokenizer from jm.load_tokenizer, not {tokenizer!r}.")
    backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    backend.no_padding()
    backend.no_truncation()
    backend.encode_special_tokens = tokenizer.split_special_tokens
    return backend


def opening_ids(tokenizer: Any) -> list[int]:
    """The special tokens that the tokenizer puts before a text, such as BOS."""
    if not (around_nothing := tokenizer.encode("")):
        return []
    # From its own vocabulary, since a tokenizer without an unknown token refuses other words.
    special_ids = {*around_nothing, *tokenizer.all_special_ids}
    word = tokenizer.decode([next(id for id in count() if id not in special_ids)])
    word_ids = tokenizer.encode(word, add_special_tokens=False) or [tokenizer.eos_token_id]
    return list(takewhile(lambda id: id != word_ids[0], tokenizer.encode(word)))


def with_opening(text_ids: list[int], opening: list[int]) -> list[int]:
    """A text as the start of a sequence. It gets no second opening if it spells its own.

    Unlike `tokenizer.encode`, this never closes it with an EOS, after which a model would begin
    another text.
    """
    return text_ids if text_ids[: len(opening)] == opening else opening + text_ids


def encode_after(encode: Callable[[str], list[int]], before: str, text: str) -> tuple[list, bool]:
    """The ids of `text` as a model would generate them after `before`, whose own ids are fixed.

    Also whether the two texts give these same ids when they are tokenized as one. They don't if a
    token spans the join. `text` isn't then tokenized alone, as that may put a space before it.
    """
    for lead in (before, "\n", "0"):
        start, ids = encode(lead), encode(lead + text)
        if ids[: len(start)] == start:
            return ids[len(start) :], lead is before
    return encode(text), False
