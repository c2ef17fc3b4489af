"""The engine behind a `Generator`, which takes only the memory that its requests need."""

from jaxmodels.engine.budget import pool_specs
from jaxmodels.engine.completion import Update
from jaxmodels.engine.engine import Engine
from jaxmodels.engine.options import DEFAULT_NEW_TOKENS
from jaxmodels.engine.scheduler import Shape
from jaxmodels.layers.state.paged import NO_WINDOW, PoolSpec

_FEWEST_TOKENS = 512


class GrowingEngine(Engine):
    """It compiles as it goes, so it has few sizes of step."""

    _chat_slots = 0  # the size of the cache when a chat last ended

    def step(self) -> list[Update]:
        self._make_room()
        return super().step()

    def rest(self, *, after_chat: bool) -> None:
        """Give the memory back if there is nothing to do, except what a chat's next turn needs."""
        if self.is_busy:
            return
        for runner in self._runners:
            runner.drop_weights()
        if after_chat:
            self._chat_slots = self._specs[0].slots(NO_WINDOW)
        if self._specs[0].slots(NO_WINDOW) > self._chat_slots:
            self._chat_slots = 0
            self._specs = self._first_specs(None)
            self._restart()

    def _make_room(self) -> None:
        """A high limit gets its room only as it is reached, since most answers end long before."""
        spec, copies = self._specs[0], len(self._scheduler.memories)
        expected = (
            min(job.end, max(job.prompt_length + DEFAULT_NEW_TOKENS, job.length + 2))
            for job in self._jobs.values()
        )
        longest = sorted(expected, reverse=True)[: -(-len(self._jobs) // copies)]
        # With a spare page for each, without which the scheduler would hold the last one back.
        tokens = sum(longest) + 2 * (len(longest) - 1) * spec.page_size
        if tokens <= spec.slots(NO_WINDOW) and len(longest) <= self._sequences:
            return
        pages = max(_bucket(tokens), spec.slots(NO_WINDOW)) // spec.page_size
        self._specs = self._specs_for(pages, max(self._sequences, len(longest)))
        for memory in self._scheduler.memories:
            for window, size in self._specs[0].pages:
                memory.pools[window].grow(size)

    def _specs_for(self, pages: int, sequences: int) -> list[PoolSpec]:
        self._sequences = sequences
        return pool_specs([runner.model for runner in self._runners], pages, sequences, int8=False)

    def _first_specs(self, cache_tokens: int | None) -> list[PoolSpec]:
        return self._specs_for(1, 0)

    def _prefill_shapes(self) -> list[Shape]:
        return [(rows, width) for rows, width in super()._prefill_shapes() if rows.bit_count() == 1]

    def _decode_rows(self) -> list[int]:
        return sorted({1, self._slots_per_copy, super()._decode_rows()[-1]})


def _bucket(size: int) -> int:
    """Round up to a power of two, or to the point half-way between two."""
    power = max(_FEWEST_TOKENS, 1 << (size - 1).bit_length())
    return power * 3 // 4 if _FEWEST_TOKENS < size <= power * 3 // 4 else power
