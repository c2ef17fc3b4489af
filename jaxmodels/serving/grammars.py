"""Strangers' grammars, each compiled and followed in a sandboxed process of its own.

No check of a schema's size bounds what llguidance does with it: a short pattern can take
gigabytes, and not until the middle of a reply. So the server's own process never runs it.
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

MEMORY = 256 * 2**20
COMPILE_SECONDS = 5
# Every request waits while the engine waits for a mask. So a grammar earns CPU time with each
# token, and can save up only so much for the odd costly one.
SECONDS_PER_TOKEN = 0.025
MOST_SAVED_SECONDS = 1.0

_TOO_COSTLY = "it takes too much time or memory. Simplify its patterns, properties and references."


class Grammars:
    """At most `most_alive` exist at a time. Compiling one takes one of `cpu_turns`.

    `vocabularies` has one for each adapter's name, and the model's under None.
    """

    def __init__(
        self,
        vocabularies: Mapping[str | None, Vocabulary],
        most_alive: int,
        cpu_turns: asyncio.Semaphore,
    ) -> None:
        distinct = list(dict.fromkeys(vocabularies.values()))
        self._indices = {name: distinct.index(vocabularies[name]) for name in vocabularies}
        self._sandbox = Sandbox(partial(GrammarService, distinct), MEMORY)
        self._places, self._cpu_turns = asyncio.Semaphore(most_alive), cpu_turns
        self._token_bytes: dict[int, list[bytes]] = {}
        process = self._sandbox.fork(cpu_seconds=60 * len(distinct))
        for index in range(len(distinct)):
            with suppress(JaxModelsError):  # it is reported to the requests that need it
                self._token_bytes[index] = process.call(GrammarService.token_bytes, index)
        process.kill()

    def token_bytes(self, adapter: str | None) -> list[bytes]:
        """What each token spells, by its id."""
        if (index := self._indices[adapter]) not in self._token_bytes:
            raise JaxModelsError("This model's tokens can't be spelt out one by one.")
        return self._token_bytes[index]

    @asynccontextmanager
    async def compiled(self, grammar: str, adapter: str | None) -> AsyncIterator["RemoteMatcher"]:
        """Leaving this, or being cancelled within it, kills the grammar's process."""
        async with self._places:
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

    def _compile(
        self, process: Process[GrammarService], grammar: str, adapter: str | None
    ) -> Position:
        try:
            position = process.call(GrammarService.compile, self._indices[adapter], grammar)
        except OverBudget:
            raise SchemaError(f"This JSON schema can't be followed: {_TOO_COSTLY}") from None
        process.cpu_seconds = MOST_SAVED_SECONDS
        return position


class RemoteMatcher:
    """A matcher in a sandbox, for the engine's thread.

    Over several hosts, only the first has the process, and it tells the others each position. If
    each had its own, one might run out of time where the others didn't.
    """

    _choices = count()

    def __init__(self, process: Process[GrammarService] | None, position: Position) -> None:
        self._process, self.position = process, position
        self._choice = next(self._choices)

    def __reduce__(self) -> tuple[type, tuple[None, Position]]:
        return RemoteMatcher, (None, self.position)

    def copy(self) -> "RemoteMatcher":
        """Only of one that is at its start."""
        return RemoteMatcher(self._process, self.position)

    def advance(self, token: int) -> None:
        if (process := self._process) is not None:
            process.cpu_seconds = min(process.cpu_seconds + SECONDS_PER_TOKEN, MOST_SAVED_SECONDS)
            try:
                self.position = process.call(GrammarService.advance, self._choice, token)
            except OverBudget:
                self.position = Position(failure=_TOO_COSTLY)
        if jax.process_count() > 1:
            self.position = pickle.loads(from_first_host(pickle.dumps(self.position)))
