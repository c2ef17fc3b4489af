"""The engine behind a `Generator`, whose cache is only as large as its requests need."""

from collections.abc import Callable
from heapq import nlargest

from jaxmodels.engine.budget import pool_specs
from jaxmodels.engine.completion import Update
from jaxmodels.engine.engine import Engine
from jaxmodels.engine.options import DEFAULT_NEW_TOKENS
from jaxmodels.engine.requests import Request
from jaxmodels.engine.schedule import StepShapes
from jaxmodels.engine.sequence import Sequence
from jaxmodels.layers.state.paged import NO_WINDOW, PoolSpec
from jaxmodels.modeling.causal_lm import CausalLM
from jaxmodels.modeling.encoder_decoder import Seq2SeqLM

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
        spec, page_size = self._specs[0], self._specs[0].page_size
        count = -(-len(self._sequences) // self._replicas)

        def most(amount: Callable[[Sequence], int]) -> int:
            return sum(nlargest(count, map(amount, self._sequences.values())))

        sequences = most(lambda each: each.max_rows)
        # With spare pages for each, without which the scheduler would hold the last one back.
        tokens = most(_expected_length) + 2 * (sequences - 1) * page_size
        tokens += page_size if sequences > count else 0  # beams each copy their prompt's last
        source_pages = most(lambda each: -(-each.request.prompt.source_length // page_size))
        has_room = tokens <= self._token_capacity and source_pages <= spec.source_pages
        if has_room and sequences <= self._sequence_capacity:
            return
        if spec.state_slots:  # whose number changes the programs
            sequences = _next_power_of_two(sequences)
        if source_pages:
            source_pages = _rounded_up(source_pages * page_size) // page_size
        self._specs = self._pool_specs_for(
            max(_rounded_up(tokens), self._token_capacity) // page_size,
            max(sequences, self._sequence_capacity),
            max(source_pages, spec.source_pages),
        )
        for memory in self._scheduler.memories:
            memory.grow(self._specs[0])

    def _pool_specs_for(self, pages: int, sequences: int, source_pages: int) -> list[PoolSpec]:
        self._sequence_capacity = sequences
        models = [runner.model for runner in self._runners]
        return pool_specs(models, pages, sequences, int8=False, source_pages=source_pages)

    def _first_pool_specs(self, cache_tokens: int | None) -> list[PoolSpec]:
        return self._pool_specs_for(
            1, sequences=0, source_pages=int(isinstance(self.model, Seq2SeqLM))
        )

    def _submit(self, request: Request) -> int:
        # A search that runs alone shouldn't pay for a larger step.
        self._shapes = self._shapes.joined(StepShapes([], [request.options.beams.num_beams]))
        return super()._submit(request)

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
    new_tokens = sequence.rows[0].length - sequence.prompt_length
    expected = min(sequence.request.max_new_tokens, max(DEFAULT_NEW_TOKENS, new_tokens + 2))
    return sequence.prompt_length + sequence.max_rows * expected


def _rounded_up(tokens: int) -> int:
    """To a power of two, or to the point half-way between two."""
    if tokens <= _MIN_TOKENS:
        return _MIN_TOKENS
    power = _next_power_of_two(tokens)
    half_way = power * 3 // 4
    return half_way if tokens <= half_way else power


def _next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()
