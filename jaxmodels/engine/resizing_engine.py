"""The engine behind a `Generator`, whose cache is only as large as its requests need."""

from jaxmodels.engine.budget import pool_specs
from jaxmodels.engine.completion import Update
from jaxmodels.engine.engine import Engine
from jaxmodels.engine.options import DEFAULT_NEW_TOKENS
from jaxmodels.engine.schedule import StepShapes
from jaxmodels.engine.sequence import Sequence
from jaxmodels.layers.state.paged import NO_WINDOW, PoolSpec
from jaxmodels.modeling.causal_lm import CausalLM

_MIN_TOKENS = 512


class ResizingEngine(Engine):
    """Each size of cache compiles its programs again, so it has few sizes, and few step shapes."""

    _sequence_capacity = 0  # how many sequences each replica's cache is sized for
    _chat_capacity = 0  # how many tokens it had room for when a chat last ended

    def step(self) -> list[Update]:
        self._grow_if_needed()
        return super().step()

    def shrink_if_idle(self, *, after_chat: bool) -> None:
        """Give the cache's memory back, unless a chat's next turn can use what it holds."""
        if self.is_busy:
            return
        self._drop_weights_if_idle()
        if after_chat:
            self._chat_capacity = self._token_capacity
        if self._token_capacity > self._chat_capacity:
            self._chat_capacity = 0
            self._specs = self._first_pool_specs(None)
            self.release_cache()

    @property
    def _token_capacity(self) -> int:
        return self._specs[0].slots(NO_WINDOW)

    def _grow_if_needed(self) -> None:
        """So that any replica could take its part of the sequences, even if it got the longest."""
        page_size = self._specs[0].page_size
        sequences = -(-len(self._sequences) // self._replicas)
        lengths = sorted(map(_expected_length, self._sequences.values()), reverse=True)
        # With spare pages for each, without which the scheduler would hold the last one back.
        tokens = sum(lengths[:sequences]) + 2 * (sequences - 1) * page_size
        if tokens <= self._token_capacity and sequences <= self._sequence_capacity:
            return
        if self._specs[0].state_slots:  # whose number changes the programs
            sequences = _next_power_of_two(sequences)
        pages = max(_rounded_up(tokens), self._token_capacity) // page_size
        self._specs = self._pool_specs_for(pages, max(sequences, self._sequence_capacity))
        for memory in self._scheduler.memories:
            memory.grow(dict(self._specs[0].pages), self._specs[0].state_slots)

    def _pool_specs_for(self, pages: int, sequences: int) -> list[PoolSpec]:
        self._sequence_capacity = sequences
        return pool_specs([runner.model for runner in self._runners], pages, sequences, int8=False)

    def _first_pool_specs(self, cache_tokens: int | None) -> list[PoolSpec]:
        return self._pool_specs_for(pages=1, sequences=0)

    def _max_cached_length(self) -> int | None:
        return None

    def _step_shapes(self, model: CausalLM) -> StepShapes:
        shapes = super()._step_shapes(model)
        return StepShapes(
            prefills=[shape for shape in shapes.prefills if shape.rows.bit_count() == 1],
            decodes=sorted({1, self._batch_per_replica, shapes.decodes[-1]}),
        )


def _expected_length(sequence: Sequence) -> int:
    """A high limit gets its room only as it is reached, since most answers end long before."""
    usual = sequence.prompt_length + DEFAULT_NEW_TOKENS
    return min(sequence.max_length, max(usual, sequence.length + 2))


def _rounded_up(tokens: int) -> int:
    """To a power of two, or to the point half-way between two."""
    if tokens <= _MIN_TOKENS:
        return _MIN_TOKENS
    power = _next_power_of_two(tokens)
    half_way = power * 3 // 4
    return half_way if tokens <= half_way else power


def _next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()
