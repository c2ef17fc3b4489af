"""Following a grammar token by token, with llguidance.

This module doesn't import JAX, since the server also runs it in small processes of its own.
"""

import copy
import json
import re
from typing import TYPE_CHECKING, NamedTuple, Protocol

from jaxmodels.errors import JaxModelsError

if TYPE_CHECKING:
    from llguidance import LLTokenizer


class SchemaError(JaxModelsError):
    """A schema can't be followed. That may show only in the middle of a reply."""


class Position(NamedTuple):
    """How far a reply has come in a grammar."""

    allowed: bytes = b""  # a bit for each token that may come next, lowest first
    can_end: bool = False
    is_complete: bool = False  # nothing may follow
    failure: str | None = None  # why the grammar can't be followed from here


class Matcher(Protocol):
    position: Position

    def advance(self, token: int) -> None: ...

    def copy(self) -> "Matcher": ...


class Vocabulary(NamedTuple):
    """What llguidance needs to know of a tokenizer."""

    tokenizer_json: str
    size: int
    eos_id: int | None

    def trie(self) -> "LLTokenizer":
        """Building it takes about a second."""
        try:
            from llguidance import LLTokenizer
        except ImportError:
            raise JaxModelsError(
                "json_schema and tool_choice need llguidance. Install jaxmodels' serve extra."
            ) from None
        tokenizer = json.loads(self.tokenizer_json) | {"padding": None, "truncation": None}
        decoder = tokenizer["decoder"] or {}
        if decoder.get("type") == "Metaspace":  # llguidance knows only this longer spelling
            pattern = {"String": decoder["replacement"]}
            spaces = {"type": "Replace", "pattern": pattern, "content": " "}
            steps = [spaces, {"type": "ByteFallback"}]
            tokenizer["decoder"] = {"type": "Sequence", "decoders": steps}
        try:
            return LLTokenizer(json.dumps(tokenizer), n_vocab=self.size, eos_token=self.eos_id)
        except ValueError as error:
            raise JaxModelsError(f"llguidance can't read this tokenizer: {error}") from None


class LocalMatcher:
    """A matcher in this process. `grammar` is in llguidance's dialect of Lark."""

    def __init__(self, trie: "LLTokenizer", grammar: str) -> None:
        from llguidance import LLMatcher

        self._matcher = LLMatcher(trie, grammar, log_level=0)
        self.position = self._current_position()
        if self.position.failure is not None:
            raise SchemaError(f"This JSON schema can't be followed: {self.position.failure}")

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self.position = self._current_position()

    def copy(self) -> "LocalMatcher":
        duplicate = copy.copy(self)
        duplicate._matcher = self._matcher.deep_copy()
        return duplicate

    def _current_position(self) -> Position:
        is_complete = self._matcher.is_stopped()
        allowed = b"" if is_complete else self._matcher.compute_bitmask()
        if self._matcher.is_error():
            return Position(failure=_in_plain_words(self._matcher.get_error()))
        return Position(allowed, self._matcher.is_accepting(), is_complete)


def _in_plain_words(error: str) -> str:
    reason = error.partition("\n")[0]  # a dump of the parser's state follows
    if reason.startswith("NoExtension"):
        return "no value fits at this point, as when a $ref leads only to itself."
    if reason.lower().startswith(("lexer error", "parser error")):
        return "it is too complex. Simplify its patterns, or give it fewer properties or items."
    reason = reason.rpartition("failed to compile JSON schema: ")[2]
    if reason.startswith("regex parse error"):  # the lines after it draw the pattern
        cause = re.search(r"^error: (.*)", error, re.MULTILINE)
        reason = "a pattern isn't supported"
        if cause is not None:
            reason += f": {cause[1]}"
    return f"{reason:.300}"
