"""One model and its pool on the devices. A `Runner` turns steps into arrays, and queues them.

Its methods return as soon as their work is queued, with arrays that the host can read later.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple, cast

import jax
import numpy as np

from jaxmodels.engine.adapters import OfferedAdapter
from jaxmodels.engine.completion import Logprob
from jaxmodels.engine.encoding import image_tokens, position_shift
from jaxmodels.engine.programs import (
    PADDING,
    PREVIOUS,
    HiddenStates,
    Leaves,
    Rows,
    Sampled,
    compiled_programs,
)
from jaxmodels.engine.prompts import IMAGE
from jaxmodels.engine.row_options import GREEDY, RowOptions, pack
from jaxmodels.engine.schedule import PageCopy, Span, Step
from jaxmodels.engine.sequence import Sequence
from jaxmodels.engine.weights import Weights
from jaxmodels.layers.context import StateSlots
from jaxmodels.layers.state.cache import has_sequence_state
from jaxmodels.layers.state.paged import PoolSpec, new_pool
from jaxmodels.modeling.causal_lm import CausalLM
from jaxmodels.modeling.encoder_decoder import Seq2SeqLM
from jaxmodels.modeling.vision import VisionLanguageModel
from jaxmodels.sharding.hosts import to_host

# The device leaves a multi-step decode at this many of a request's ending ids. After any further
# one, it runs the remaining rows in vain.
MAX_ENDING_IDS = 8


class SamplerInputs(NamedTuple):
    options: list[RowOptions]  # for every row of a step
    masks: dict[int, np.ndarray]  # for the rows that have one: a bit for each allowed token
    biases: dict[int, Mapping[int, float]]  # likewise, their `logit_bias`

    @classmethod
    def greedy(cls, rows: int) -> "SamplerInputs":
        return cls([GREEDY] * rows, {}, {})


class Forwarded(NamedTuple):
    hidden: HiddenStates
    tables: np.ndarray  # the rows' page tables, by which the sampler finds their texts


class Runner:
    """No step has more than `max_rows` rows. A draft model's runner sees no images."""

    def __init__(
        self,
        model: CausalLM,
        max_rows: int,
        adapters: Mapping[str, OfferedAdapter] | None = None,
        *,
        is_draft: bool = False,
    ) -> None:
        self.model = model
        self.max_rows = max_rows
        self.weights = Weights(model, adapters or {})
        self.takes_images = isinstance(model, VisionLanguageModel) and not is_draft
        self.pool: Leaves = []  # empty until `allocate`. The last is its ids
        self._is_draft = is_draft
        self._previous_tokens: jax.Array | None = None

    def allocate(self, spec: PoolSpec) -> None:
        """Make the pool if there is none, or enlarge it to `spec` and keep its contents."""
        if self.pool and spec is self.spec:
            return
        if self._previous_tokens is None:
            self._previous_tokens = self._on_devices(np.zeros(self.max_rows, np.int32))
        if not self.pool or spec != self.spec:
            self.pool = new_pool(spec, self.pool, self._previous_tokens)
        self.spec: PoolSpec = spec
        self.has_sequence_state = has_sequence_state(spec.layers)
        structures = self.weights.structure, self.weights.head_structure
        self._programs = compiled_programs(*structures, spec, self.max_rows)

    def run_padding(self, step: Step) -> None:
        """Run a step of padding, which changes nothing."""
        inputs = SamplerInputs.greedy(len(step.rows))
        if step.is_multi_step:
            jax.block_until_ready(self.multi_step(step, inputs, []))
        else:
            hidden, tables = self.forward(step)
            jax.block_until_ready(self._sample(hidden.last, tables, inputs))

    def compiler_for(self, step: Step) -> Callable[[], None]:
        """What compiles the programs for a step of padding. Any thread may call it, at any time."""
        programs, weights, ranks = self._programs, self.weights.leaves, self.weights.adapter_ranks
        head, previous, rows = self.weights.head_leaves, self._previous_tokens, self._rows(step)
        pool = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for x in self.pool]
        sampler = self._sampler_arrays(SamplerInputs.greedy(len(step.rows)))
        by_batch = self._sharding("batch")

        def multi_step() -> None:
            programs.multi_step.lower(
                weights, pool, rows, ranks, *sampler, _ending_ids([])
            ).compile()

        def forward_and_sample() -> None:
            forward = programs.forward.lower(weights, pool, rows, previous, ranks)
            forward.compile()
            last = forward.out_info[1].last
            hidden = jax.ShapeDtypeStruct(last.shape, last.dtype, sharding=by_batch)
            programs.sample.lower(head, hidden, *sampler, pool[-1], rows.tables).compile()

        return multi_step if step.is_multi_step else forward_and_sample

    def encoder_compiler_for(self, length: int) -> Callable[[], object]:
        """The same, for sources that are padded to this `length`."""
        program, weights, ranks = (
            self._programs.encode,
            self.weights.leaves,
            self.weights.adapter_ranks,
        )
        pool = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for x in self.pool]
        rows, source = self._source_arrays([None] * self.model.layout.shards("batch"), length)
        return lambda: program.lower(weights, pool, rows, ranks, source).compile()

    def encode(self, sequences: list[Sequence | None], length: int) -> None:
        """Queue the encoder, for up to one source on each replica, padded to this `length`."""
        self.weights.require_usable()
        rows, source = self._source_arrays(sequences, length)
        self.pool = self._programs.encode(
            self.weights.leaves, self.pool, rows, self.weights.adapter_ranks, source
        )

    def forward(self, step: Step) -> Forwarded:
        """Queue the model's blocks."""
        self.weights.require_usable()
        if not step.is_prefill:
            self.weights.settle()
        for page_copy in step.page_copies:
            self._copy_page(page_copy)
        rows = self._rows(step)
        self.pool, hidden = self._programs.forward(
            self.weights.leaves, self.pool, rows, self._previous_tokens, self.weights.adapter_ranks
        )
        return Forwarded(hidden, np.asarray(rows.tables))

    def sample(self, forwarded: Forwarded, inputs: SamplerInputs) -> Sampled:
        """Queue the head and the sampler. The next step can use the tokens before they are read."""
        sampled = self._sample(forwarded.hidden.last, forwarded.tables, inputs)
        self._previous_tokens = sampled.tokens
        return sampled

    def multi_step(
        self, step: Step, inputs: SamplerInputs, ending_ids: list[int]
    ) -> tuple[jax.Array, Sampled]:
        """Queue `forward` and `sample` for each row in turn. Also returns which rows are finite."""
        self.weights.require_usable()
        self.weights.settle()
        self.pool, is_finite, sampled = self._programs.multi_step(
            self.weights.leaves,
            self.pool,
            self._rows(step),
            self.weights.adapter_ranks,
            *self._sampler_arrays(inputs),
            _ending_ids(ending_ids),
        )
        return is_finite, sampled

    def score(self, hidden: np.ndarray, ids: list[int], rows: int, top: int) -> list[Logprob]:
        """Each of `ids` after its hidden state, by the program for that many `rows`. It waits."""
        tables, logprobs = self._empty_tables(rows), []
        for start in range(0, len(ids), rows):
            batch_ids = ids[start : start + rows]
            inputs = SamplerInputs.greedy(rows)
            for row, id in enumerate(batch_ids):
                inputs.options[row] = RowOptions(wanted_logprobs=1 + top, forced_id_plus_one=id + 1)
            batch = np.resize(hidden[start : start + rows], (rows, 1, hidden.shape[1]))
            sampled = to_host(self._sample(self._on_devices(batch, "batch"), tables, inputs))
            logprobs += [logprob_of(sampled, row, top) for row in range(len(batch_ids))]
        return logprobs

    def _sample(self, hidden: jax.Array, tables: np.ndarray, inputs: SamplerInputs) -> Sampled:
        options, allowed = self._sampler_arrays(inputs)
        cached_ids = self.pool[-1]
        return self._programs.sample(
            self.weights.head_leaves, hidden, options, allowed, cached_ids, tables
        )

    def _copy_page(self, page_copy: PageCopy) -> None:
        """The other replicas copy their first page onto itself."""
        windows = self.spec.windows
        moves = np.zeros((self.model.layout.shards("batch"), len(windows), 2), np.int32)
        for index, window in enumerate(windows):
            moves[page_copy.replica, index] = page_copy.sources[window], page_copy.targets[window]
        self.pool = self._programs.copy_page(self.pool, moves)

    # From a step to arrays

    def _sampler_arrays(self, inputs: SamplerInputs) -> tuple[np.ndarray, np.ndarray]:
        options = list(inputs.options)
        allowed = np.zeros((len(options), -(-self.model.config.vocab_size // 8)), np.uint8)
        for row, mask in inputs.masks.items():
            allowed[row] = mask
            options[row] = options[row]._replace(is_masked=1)
        return pack(options, inputs.biases), allowed

    def _rows(self, step: Step) -> Rows:
        count, windows = len(step.rows), self.spec.windows
        ids = np.full((count, step.width), PADDING, np.int32)
        scalars = np.zeros((count, 4), np.int32)
        tables = self._empty_tables(count)
        for row, span in step.spans():
            sequence, positions = span.sequence, range(span.start, span.stop)
            ids[row, : len(positions)] = [_id_at(sequence, position) for position in positions]
            shift = position_shift(sequence.request.prompt, span.start) if self.takes_images else 0
            scalars[row] = span.start, sequence.rotary_length, self._adapter_row(sequence), shift
            for index, window in enumerate(windows):
                pages, first = sequence.pages[window], sequence.first_page[window]
                # Unused entries name a page of its own: a NaN in another's would get past the mask.
                tables[row, index] = pages[0]
                tables[row, index, first : first + len(pages)] = pages
        images = None
        if self.takes_images and step.is_prefill:
            images = image_tokens(cast(VisionLanguageModel, self.model), step, ids)
        slots = self._state_slots(step) if self.has_sequence_state else None
        sources = self._source_pages(step) if self.spec.source_pages else None
        arrays = _as_argument(ids), _as_argument(scalars), _as_argument(tables)
        return Rows(*arrays, images, slots, sources)

    def _source_pages(self, step: Step) -> jax.Array:
        table = np.zeros((len(step.rows), 1 + self.spec.source_table_width), np.int32)
        for row, span in step.spans():
            length, pages = span.sequence.request.prompt.source_length, span.sequence.source_pages
            table[row] = pages[0]
            table[row, : 1 + len(pages)] = length, *pages
        return _as_argument(table)

    def _source_arrays(
        self, sequences: list[Sequence | None], length: int
    ) -> tuple[Rows, np.ndarray]:
        """A row with no tokens for each sequence, and the encoder's input."""
        step = Step([None if each is None else Span(each, 0, 0) for each in sequences], width=1)
        abstract = cast(Seq2SeqLM, self.model).abstract_source(len(sequences), length)
        inputs = np.zeros(abstract.shape, abstract.dtype)
        for row, span in step.spans():
            source = span.sequence.request.prompt.source
            assert source is not None
            inputs[row, ..., : source.array.shape[-1]] = source.array
        return self._rows(step), inputs

    def _adapter_row(self, sequence: Sequence) -> int:
        if self._is_draft:
            return 0
        return self.weights.adapter_rows[sequence.request.options.adapter]

    def _state_slots(self, step: Step) -> StateSlots:
        columns = np.zeros((3, len(step.rows), 1), np.int32)
        for row, span in step.spans():
            columns[:, row, 0] = span.source_slot, span.target_slot, span.start
        sources, targets, starts = map(_as_argument, columns)
        # With one row on each replica, there is no order, and no need for another program.
        in_order = step.in_order and len(step.rows) > self.model.layout.shards("batch")
        return StateSlots(sources, targets, starts, in_order)

    def _empty_tables(self, rows: int) -> np.ndarray:
        return np.zeros((rows, len(self.spec.windows), self.spec.table_width), np.int32)

    def _on_devices(self, array: np.ndarray, *axis_names: str) -> jax.Array:
        sharding = self._sharding(*axis_names)
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    def _sharding(self, *axis_names: str) -> jax.sharding.Sharding:
        """As a program's result has it. With another, the programs would be compiled again."""
        return self.model.layout.sharding(*axis_names) or self.weights.leaves[0].sharding


def logprob_of(sampled: Sampled, row: int, top: int) -> Logprob:
    """From results that are on the host."""
    value, *top_values = sampled.logprobs[row, : 1 + top].tolist()
    return Logprob(value, dict(zip(sampled.top_ids[row].tolist(), top_values, strict=False)))


def _ending_ids(ids: list[int]) -> np.ndarray:
    return np.array((ids + [PADDING] * MAX_ENDING_IDS)[:MAX_ENDING_IDS], np.int32)


def _as_argument(array: np.ndarray) -> jax.Array:
    """Only for the type checker. A program's call transfers it faster than `device_put` would."""
    return cast(jax.Array, array)


def _id_at(sequence: Sequence, position: int) -> int:
    if position < len(sequence.tokens):
        token = sequence.tokens[position]
        return token if isinstance(token, int) else IMAGE
    if sequence.drafts:
        return sequence.drafts[position - len(sequence.tokens)]
    return PREVIOUS - sequence.pending_row
