"""Clients' grammars, each compiled and followed in a separate sandboxed process.

No check of a schema's size bounds what llguidance does with it: a short pattern can take
gigabytes, and not until the middle of a reply. So the server's process never runs it.
"""

import asyncio
import pickle
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from itertools import count

import jax

from jaxmodels.engine.matcher import Position, SchemaError, Vocabulary
from jaxmodels.errors import JaxModelsError
from jaxmodels.serving.grammar_service import GrammarService
from jaxmodels.serving.sandbox import OverBudget, Process, Sandbox
from jaxmodels.sharding.hosts import from_first_host

MEMORY_BYTES = 256 * 2**20
COMPILE_SECONDS = 5
# Every request waits while the engine waits for a mask. So a grammar earns CPU time with each
# token, and can save up only so much for the odd costly one.
SECONDS_PER_TOKEN = 0.025
MAX_SAVED_SECONDS = 1.0

_TOO_COSTLY = "it takes too much time or memory. Simplify its patterns, properties and references."


class Grammars:
    """At most `max_alive` exist at a time. Compiling one takes one of `cpu_turns`.

    `vocabularies` has one for each adapter's name, and the model's under None.
    """

    def __init__(
        self,
        vocabularies: Mapping[str | None, Vocabulary],
        max_alive: int,
        cpu_turns: asyncio.Semaphore,
    ) -> None:
        distinct = list(dict.fromkeys(vocabularies.values()))
        self._vocabularies = distinct
        self._vocabulary_index = {name: distinct.index(vocabularies[name]) for name in vocabularies}
        self._sandbox = Sandbox(partial(GrammarService, distinct), MEMORY_BYTES)
        self._alive = asyncio.Semaphore(max_alive)
        self._cpu_turns = cpu_turns
        self._token_bytes = self._spell_vocabularies(len(distinct))

    def add_name(self, adapter: str, vocabulary: Vocabulary) -> None:
        """The sandbox has only the vocabularies that it started with."""
        if vocabulary not in self._vocabularies:
            raise JaxModelsError(
                "That adapter has other tokens than the model, so it can be served only by a "
                "server that starts with it."
            )
        self._vocabulary_index[adapter] = self._vocabularies.index(vocabulary)

    def token_bytes(self, adapter: str | None) -> list[bytes]:
        """What each token spells, by its id."""
        index = self._vocabulary_index[adapter]
        if index not in self._token_bytes:
            raise JaxModelsError("This model's tokens can't be spelt out one by one.")
        return self._token_bytes[index]

    @asynccontextmanager
    async def compiled(self, grammar: str, adapter: str | None) -> AsyncIterator["RemoteMatcher"]:
        """Leaving this, or being cancelled within it, kills the grammar's process."""
        async with self._alive:
            process = None
            try:
                async with self._cpu_turns:
                    process = self._sandbox.fork(COMPILE_SECONDS)
                    position = await asyncio.to_thread(self._compile, process, grammar, adapter)
                yield RemoteMatcher(process, position)
            finally:
                if process is not None:
                    process.kill()

    def close(self) -> None:
        self._sandbox.close()

    def _spell_vocabularies(self, num_vocabularies: int) -> dict[int, list[bytes]]:
        token_bytes = {}
        process = self._sandbox.fork(cpu_seconds=60 * num_vocabularies)
        for index in range(num_vocabularies):
            with suppress(JaxModelsError):  # it is reported to the requests that need it
                token_bytes[index] = process.call(GrammarService.token_bytes, index)
        process.kill()
        return token_bytes

    def _compile(
        self, process: Process[GrammarService], grammar: str, adapter: str | None
    ) -> Position:
        vocabulary = self._vocabulary_index[adapter]
        try:
            position = process.call(GrammarService.compile, vocabulary, grammar)
        except OverBudget:
            raise SchemaError(f"This JSON schema can't be followed: {_TOO_COSTLY}") from None
        process.cpu_seconds = MAX_SAVED_SECONDS
        return position


class RemoteMatcher:
    """A matcher in a sandbox, for the engine's thread.

    Over several hosts, only the first has the process, and it tells the others each position. If
    each had a process, one might run out of time where the others didn't.
    """

    _new_choice_ids = count()

    def __init__(self, process: Process[GrammarService] | None, position: Position) -> None:
        self.position = position
        self._process = process
        self._choice = next(self._new_choice_ids)

    def __reduce__(self) -> tuple[type, tuple[None, Position]]:
        """Other hosts get the matcher without its process."""
        return RemoteMatcher, (None, self.position)

    def copy(self) -> "RemoteMatcher":
        """A matcher for another choice. This one must still be at the grammar's start."""
        return RemoteMatcher(self._process, self.position)

    def advance(self, token: int) -> None:
        process = self._process
        if process is not None:
            process.cpu_seconds = min(process.cpu_seconds + SECONDS_PER_TOKEN, MAX_SAVED_SECONDS)
            try:
                self.position = process.call(GrammarService.advance, self._choice, token)
            except OverBudget:
                self.position = Position(failure=_TOO_COSTLY)
        if jax.process_count() > 1:
            self.position = pickle.loads(from_first_host(pickle.dumps(self.position)))
