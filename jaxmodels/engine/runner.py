"""One model and its pool of pages on the devices. This turns steps into arrays, and queues them."""

import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxmodels.engine.choosing import Choice, Chosen, pack
from jaxmodels.engine.completion import Logprob
from jaxmodels.engine.jobs import Job
from jaxmodels.engine.programs import PADDING, PREVIOUS, Leaves, Rows, States, compiled_programs
from jaxmodels.engine.prompts import IMAGE
from jaxmodels.engine.scheduler import Step
from jaxmodels.layers.state.paged import PoolSpec, new_pool
from jaxmodels.modeling.checks import require_not_donated
from jaxmodels.modeling.vision import VisionLanguageModel
from jaxmodels.sharding.hosts import to_host

# From a model to the one that runs, and the table of its adapters' ranks.
Adapt = Callable[[Any], tuple[Any, np.ndarray | None]]
_MOST_ENDS = 8  # tokens that end a burst early. After any others, its remaining rows are wasted


class Runner:
    """No step has more than `most_rows` rows. A draft model's runner sees no images."""

    def __init__(
        self, model: Any, most_rows: int, adapt: Adapt | None = None, *, is_draft: bool = False
    ) -> None:
        self.model, self.most_rows = model, most_rows
        self.takes_images = isinstance(model, VisionLanguageModel) and not is_draft
        self.pool: Leaves = []  # the last is its ids
        self._adapt = adapt or (lambda model: (model, None))
        self._seen: list[weakref.ref] = []
        self._seen_structure: list = []
        self._weights: Leaves = []
        self._adapters: np.ndarray | None = None
        self._previous: Any = None  # the tokens that were chosen last

    def take_weights(self) -> bool:
        """Follow the model, which may have been updated in place. Returns whether it was."""
        leaves, own = jax.tree.flatten(self.model)
        require_not_donated("This model's weights", leaves)
        pairs = zip(self._seen, leaves, strict=False)
        has_changed = any(old() is not new for old, new in pairs) or [own] != self._seen_structure
        self._seen_structure = [own]
        if has_changed or not self._weights:
            running, self._adapters = self._adapt(self.model)
            self._weights, structure = jax.tree.flatten(running)
            self._head, head_structure = jax.tree.flatten(running.head)
            self._structures, self._seen = (structure, head_structure), [*map(weakref.ref, leaves)]
        return has_changed

    def drop_weights(self) -> None:
        """While idle, so that weights which the model has replaced can be freed."""
        if self._adapters is None:  # joining adapters again would take time
            self._weights, self._head = [], []

    def allocate(self, spec: PoolSpec) -> None:
        """A larger pool keeps the pages that there are."""
        if self._previous is None:
            self._previous = self._placed(np.zeros(self.most_rows, np.int32))
        if not self.pool or self._spec is not spec:
            if not self.pool or self._spec.pages != spec.pages:
                self.pool = new_pool(spec, self.pool, self._previous)
            self._spec: PoolSpec = spec
            self._programs = compiled_programs(*self._structures, spec, self.most_rows)

    def compile(self, step: Step) -> None:
        """Run a step of padding, which changes nothing."""
        choices = [Choice()] * len(step.rows)
        if step.is_burst:
            jax.block_until_ready(self.burst(step, choices, {}, []))
        else:
            states, tables = self.forward(step)
            jax.block_until_ready(self._choose(states.last, tables, choices, {}))
        if self.takes_images:
            size, count = self.model.config.image_size, self.model.layout.shards("batch")
            self.model.embed_images(np.zeros((count, 3, size, size), np.float32))

    def forward(self, step: Step) -> tuple[States, np.ndarray]:
        """Queue the model's blocks. Returns their results, and the rows' page tables."""
        self._require_weights()
        for copy, (sources, targets) in step.copies:
            moves = np.zeros((len(self.pool[-1]), len(self._spec.windows), 2), np.int32)
            moves[copy] = [(sources[window], targets[window]) for window in self._spec.windows]
            self.pool = self._programs.copy_page(self.pool, moves)
        rows = self._rows(step)
        arguments = self._weights, self.pool, rows, self._previous, self._adapters
        self.pool, states = self._programs.forward(*arguments)
        return states, np.asarray(rows.tables)

    def choose(
        self,
        hidden: jax.Array,
        tables: np.ndarray,
        choices: list[Choice],
        masks: dict[int, np.ndarray],
    ) -> Chosen:
        """Queue the head and the sampler. The next step can use the tokens before they are read."""
        chosen = self._choose(hidden, tables, choices, masks)
        self._previous = chosen.tokens
        return chosen

    def burst(
        self, step: Step, choices: list[Choice], masks: dict[int, np.ndarray], ends: list[int]
    ) -> tuple[jax.Array, Chosen]:
        """Queue `forward` and `choose` for each row in turn. Also returns which are finite."""
        self._require_weights()
        arguments = self._rows(step), self._adapters, *self._options(choices, masks)
        padded = np.array([*ends, *[PADDING] * _MOST_ENDS][:_MOST_ENDS], np.int32)
        self.pool, finite, chosen = self._programs.burst(
            self._weights, self.pool, *arguments, padded
        )
        return finite, chosen

    def score(self, hidden: np.ndarray, ids: list[int], rows: int, top: int) -> list[Logprob]:
        """Each of `ids` after its hidden state, by the program for that many `rows`."""
        tables, results = self._empty_tables(rows), []
        for start in range(0, len(ids), rows):
            choices = [Choice(logprobs=1, given=id + 1) for id in ids[start : start + rows]]
            some = np.resize(hidden[start : start + rows], (rows, 1, hidden.shape[1]))
            padded = choices + [Choice()] * (rows - len(choices))
            chosen = to_host(self._choose(self._placed(some, "batch"), tables, padded, {}))
            results += [logprob_of(chosen, row, top) for row in range(len(choices))]
        return results

    def _choose(
        self,
        hidden: jax.Array,
        tables: np.ndarray,
        choices: list[Choice],
        masks: dict[int, np.ndarray],
    ) -> Chosen:
        options = self._options(choices, masks)
        return self._programs.choose(self._head, hidden, *options, self.pool[-1], tables)

    def _options(self, choices: list[Choice], masks: dict[int, np.ndarray]) -> tuple:
        allowed = np.zeros((len(choices), -(-self.model.config.vocab_size // 8)), np.uint8)
        for row, mask in masks.items():
            allowed[row], choices[row] = mask, choices[row]._replace(is_masked=1)
        return pack(choices), allowed

    def _require_weights(self) -> None:
        require_not_donated("This model's weights", [x for x in self._weights if x.is_deleted()])

    def _rows(self, step: Step) -> Rows:
        count, spec = len(step.rows), self._spec
        ids, facts = np.full((count, step.width), PADDING, np.int32), np.zeros((count, 3), np.int32)
        tables, images = self._empty_tables(count), None
        if self.takes_images and step.width > 1:
            images = np.zeros((*ids.shape, self.model.config.hidden_size), self.model.dtype)
        for row, span in enumerate(step.rows):
            if span is None:
                continue
            job: Job = span.sequence  # type: ignore[assignment]
            facts[row] = span.start, job.rotary_length, job.adapter
            ids[row, : span.stop - span.start] = [_id_at(job, at) for at in range(*span[1:])]
            for index, window in enumerate(spec.windows):
                pages, first = job.pages[window], job.first_page[window]
                # Not a stranger's page, whose NaN would get through the mask.
                tables[row, index] = pages[0]
                tables[row, index, first : first + len(pages)] = pages
            if images is not None:
                for column in np.flatnonzero(ids[row] == IMAGE).tolist():
                    images[row, column] = job.image_token(span.start + column)
        return Rows(ids, facts, tables, images)  # type: ignore[arg-type]

    def _empty_tables(self, rows: int) -> np.ndarray:
        spec = self._spec
        return np.zeros((rows, len(spec.windows), spec.table_width), np.int32)

    def _placed(self, x: np.ndarray, *names: str) -> jax.Array:
        """As a program's result would be, or the programs would be compiled again for it."""
        sharding = self.model.layout.sharding(*names) or self._weights[0].sharding
        return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)


def logprob_of(chosen: Chosen, row: int, top: int) -> Logprob:
    own, *others = chosen.logprobs[row, : 1 + top].tolist()
    return Logprob(own, dict(zip(chosen.top_ids[row].tolist(), others, strict=False)))


def _id_at(job: Job, position: int) -> int:
    if position < len(job.tokens):
        return token if isinstance(token := job.tokens[position], int) else IMAGE
    if job.drafts:
        return job.drafts[position - len(job.tokens)]
    return PREVIOUS - job.source_row
