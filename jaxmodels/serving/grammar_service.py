"""What runs in the sandbox for grammars. `grammars.py` has the server's side."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from jaxmodels.engine.matcher import LocalMatcher, Position, Vocabulary
from jaxmodels.errors import JaxModelsError

if TYPE_CHECKING:
    from llguidance import LLTokenizer


class GrammarService:
    """Each child process compiles one grammar, and follows it for all the choices of one request.

    Methods name a vocabulary by its index in `vocabularies`.
    """

    def __init__(self, vocabularies: Sequence[Vocabulary]) -> None:
        self._tries: dict[int, LLTokenizer] = {}
        self._unreadable: dict[int, JaxModelsError] = {}
        for index, vocabulary in enumerate(vocabularies):
            try:
                self._tries[index] = vocabulary.trie()
            except JaxModelsError as error:
                self._unreadable[index] = error
        self._start: LocalMatcher  # set by `compile`, and copied for each choice
        self._matchers: dict[int, LocalMatcher] = {}  # by choice, for those that are unfinished

    def token_bytes(self, vocabulary: int) -> list[bytes]:
        trie = self._trie(vocabulary)
        return [trie.decode_bytes([id]) for id in range(trie.vocab_size)]

    def compile(self, vocabulary: int, grammar: str) -> Position:
        self._start = LocalMatcher(self._trie(vocabulary), grammar)
        return self._start.position

    def advance(self, choice: int, token: int) -> Position:
        matcher = self._matchers.pop(choice, None) or self._start.copy()
        matcher.advance(token)
        if not matcher.position.is_complete:
            self._matchers[choice] = matcher
        return matcher.position

    def _trie(self, vocabulary: int) -> "LLTokenizer":
        if vocabulary in self._unreadable:
            raise self._unreadable[vocabulary]
        return self._tries[vocabulary]
