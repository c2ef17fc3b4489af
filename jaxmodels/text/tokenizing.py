"""Tokenizing plain texts: how a sequence opens, and how one text continues another."""

from collections.abc import Callable
from itertools import count, takewhile
from typing import TYPE_CHECKING, NamedTuple

from tokenizers import Tokenizer

from jaxmodels.errors import JaxModelsError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def require_tokenizer(tokenizer: object) -> None:
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise JaxModelsError(f"Expected a tokenizer from jm.load_tokenizer, not {tokenizer!r}.")


def plain_backend(tokenizer: "PreTrainedTokenizerBase") -> Tokenizer:
    """A copy of its Rust tokenizer, without the padding and truncation that files can set."""
    require_tokenizer(tokenizer)
    backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    backend.no_padding()
    backend.no_truncation()
    backend.encode_special_tokens = tokenizer.split_special_tokens
    return backend


def opening_ids(tokenizer: "PreTrainedTokenizerBase") -> list[int]:
    """The special tokens that the tokenizer puts before a text, such as BOS."""
    added_ids = tokenizer.encode("")
    if not added_ids:
        return []
    # Encode a word, and see what precedes it. The word comes from the vocabulary, since a
    # tokenizer without an unknown token refuses other words.
    special_ids = {*added_ids, *tokenizer.all_special_ids}
    word = tokenizer.decode([next(id for id in count() if id not in special_ids)])
    word_ids = tokenizer.encode(word, add_special_tokens=False) or [tokenizer.eos_token_id]
    return list(takewhile(lambda id: id != word_ids[0], tokenizer.encode(word)))


def with_opening(text_ids: list[int], opening: list[int]) -> list[int]:
    """A text as the start of a sequence. It gets no second opening if it spells one itself.

    Unlike `tokenizer.encode`, this never closes it with an EOS, after which a model would begin
    another text.
    """
    return text_ids if text_ids[: len(opening)] == opening else opening + text_ids


class Continuation(NamedTuple):
    ids: list[int]
    joins_cleanly: bool  # False if a token would span the join when both texts are encoded as one


def encode_after(encode: Callable[[str], list[int]], before: str, text: str) -> Continuation:
    """The ids of `text` as a model would generate them after `before`, whose ids are fixed.

    If a token would span the join, `text` is encoded after a neutral prefix instead. Encoding it
    alone is the last resort, since that may put a space before it.
    """
    for prefix in (before, "\n", "0"):
        prefix_ids = encode(prefix)
        ids = encode(prefix + text)
        if ids[: len(prefix_ids)] == prefix_ids:
            return Continuation(ids[len(prefix_ids) :], joins_cleanly=prefix == before)
    return Continuation(encode(text), joins_cleanly=False)
