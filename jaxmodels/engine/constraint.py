"""Constrained decoding: which tokens keep one reply within its grammar, which `grammar` writes."""

from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
from tokenizers import Tokenizer

from jaxmodels.engine.matcher import LocalMatcher, Matcher, SchemaError, Vocabulary

if TYPE_CHECKING:
    from llguidance import LLTokenizer
    from transformers import PreTrainedTokenizerBase


class Constraint:
    """A grammar, and how far one reply has come in it.

    Without a `matcher` that is already at the grammar's start, `compile` makes one.
    """

    def __init__(self, grammar: str, vocab_size: int, matcher: Matcher | None = None) -> None:
        self.grammar = grammar
        self.vocab_size = vocab_size
        self._matcher = matcher

    def compile(self, tokenizer: "PreTrainedTokenizerBase") -> Matcher:
        if self._matcher is None:
            trie = _cached_trie(*_vocabulary_key(tokenizer, self.vocab_size))
            self._matcher = LocalMatcher(trie, self.grammar)
        return self._matcher

    def started(self, tokenizer: "PreTrainedTokenizerBase") -> "Constraint":
        """A copy for one reply to advance."""
        return Constraint(self.grammar, self.vocab_size, self.compile(tokenizer).copy())

    def allowed(self, eos_ids: Sequence[int]) -> np.ndarray:
        """A bit for each token that may come next, lowest first. The reply ends at `eos_ids`."""
        assert self._matcher is not None
        position = self._matcher.position
        if position.failure is not None:
            raise SchemaError(f"The JSON schema can't be followed to its end: {position.failure}")
        bits = np.frombuffer(position.allowed, np.uint8).copy()
        for id in eos_ids:
            byte, bit = divmod(id, 8)
            if position.can_end:
                bits[byte] |= 1 << bit
            else:
                bits[byte] &= 0xFF ^ (1 << bit)
        return bits[: -(-self.vocab_size // 8)]

    def advance(self, token: int) -> bool:
        """Returns whether the reply is complete."""
        assert self._matcher is not None
        self._matcher.advance(token)
        return self._matcher.position.is_complete


def vocabulary_of(tokenizer: "PreTrainedTokenizerBase", vocab_size: int) -> Vocabulary:
    backend, size, eos_id = _vocabulary_key(tokenizer, vocab_size)
    return Vocabulary(backend.to_str(), size, eos_id)


def _vocabulary_key(
    tokenizer: "PreTrainedTokenizerBase", vocab_size: int
) -> tuple[Tokenizer, int, int | None]:
    return tokenizer.backend_tokenizer, max(len(tokenizer), vocab_size), tokenizer.eos_token_id


@lru_cache(maxsize=2)
def _cached_trie(backend: Tokenizer, size: int, eos_id: int | None) -> "LLTokenizer":
    return Vocabulary(backend.to_str(), size, eos_id).trie()
