"""`jm.Engine`: the one decode loop. It keeps the batch full, and the device ahead of the host."""

import logging
import random
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import count, islice
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmodels.engine.adapters import adapted_model, open_adapters
from jaxmodels.engine.budget import choose_pages, pool_specs
from jaxmodels.engine.choosing import Choice, Chosen
from jaxmodels.engine.completion import Update
from jaxmodels.engine.failures import NotFinite, Suspects, on_error
from jaxmodels.engine.jobs import Job
from jaxmodels.engine.kv_memory import KvMemory, PageCopy
from jaxmodels.engine.prompts import Prompt
from jaxmodels.engine.requests import Request, Requests
from jaxmodels.engine.runner import Runner, logprob_of
from jaxmodels.engine.scheduler import BURST_ROWS, Scheduler, Shape, Step
from jaxmodels.engine.speculation import UNKNOWN, look_up_drafts, require_assistant, write_drafts
from jaxmodels.errors import JaxModelsError, require_int, unknown
from jaxmodels.kernels.dispatch import platform_of
from jaxmodels.layers.state.paged import NO_WINDOW
from jaxmodels.locations.paths import Location
from jaxmodels.modeling.base import require_weights
from jaxmodels.modeling.decoder import CausalLM, require_language_head
from jaxmodels.progress import showing_compilation
from jaxmodels.sharding.hosts import shared_seed, spans_hosts, to_host
from jaxmodels.sharding.memory import device_bytes

LARGEST_BATCH = 65536
_DRAFT_ROWS = 16  # a decode step has room for this many on each copy, however small the batch

_log = logging.getLogger(__name__)


class Load(NamedTuple):
    waiting: int
    running: int
    pages: int
    free_pages: int
    preemptions: int


class _Queued(NamedTuple):
    """A step whose results the host has yet to read."""

    step: Step
    hidden: jax.Array | None  # a burst has none
    finite: jax.Array
    chosen: Chosen | None


class Engine:
    """Generates for many requests at once. They may be added and cancelled between any two steps.

    Prompts and options are those of `jm.Generator`, and each request has its own. An engine is for
    one thread. Over several hosts, all make the same calls.

    Args:
        model: From `jm.load`.
        tokenizer: From `jm.load_tokenizer`. Prompts of ids need none.
        batch_size: The most requests that run together. By default, 16 for each data-parallel copy.
        cache_tokens: The size of the paged cache, which is shared out among those copies. By
            default, what a full batch of full contexts needs, within three quarters of an
            accelerator's free memory or a tenth of a CPU's.
        cache_dtype: "int8" stores keys and values in eight bits.
        prefix_cache: Whether a request uses the pages of earlier ones that began as it does.
        adapters: LoRA adapters of this model, as a dict from any names to folders or hub names. A
            request chooses one with `adapter=`, and gets the generation config and the tokenizer
            that were saved with it, if any.
        assistant_model: A small draft model with the same tokenizer, for speculative decoding.
        num_assistant_tokens: How many tokens that drafts at a time. By default, 3.
    """

    def __init__(
        self,
        model: CausalLM,
        tokenizer: Any = None,
        *,
        batch_size: int | None = None,
        cache_tokens: int | None = None,
        cache_dtype: str | None = None,
        prefix_cache: bool = True,
        adapters: Mapping[str, Location] | None = None,
        assistant_model: CausalLM | None = None,
        num_assistant_tokens: int | None = None,
    ) -> None:
        require_weights(model)
        require_language_head(model)
        copies = model.layout.shards("batch")
        self._model = model
        self._batch_size = 16 * copies if batch_size is None else batch_size
        require_int("batch_size", self.batch_size, 1, LARGEST_BATCH)
        require_int("cache_tokens", 1 if cache_tokens is None else cache_tokens, 1, 2**31 - 1)
        if cache_dtype not in (None, "int8"):
            raise JaxModelsError(unknown("cache_dtype", cache_dtype, ["int8"]))
        if assistant_model is not None:
            require_assistant(model, assistant_model)
        elif num_assistant_tokens is not None:
            raise JaxModelsError("num_assistant_tokens needs an assistant_model.")
        self._draft_count = 3 if num_assistant_tokens is None else num_assistant_tokens
        require_int("num_assistant_tokens", self._draft_count, 1, _DRAFT_ROWS - 1)
        self._adapters = open_adapters(adapters)
        self._is_int8, self._prefix_cache = cache_dtype == "int8", prefix_cache

        self._slots_per_copy = -(-self.batch_size // copies)
        self._prefills, self._decodes = self._prefill_shapes(), self._decode_rows()
        burst = platform_of(model.layout).burst_bytes if copies == 1 else 0
        self._longest_burst = min(-(-burst // device_bytes(model)), BURST_ROWS)
        most_rows = copies * max(*self._decodes, *(rows for rows, _ in self._prefills))
        adapt = partial(adapted_model, adapters=self._adapters) if self._adapters else None
        self._runners = [Runner(model, most_rows, adapt)]
        if assistant_model is not None:
            self._runners.append(Runner(assistant_model, most_rows, is_draft=True))
        self._specs = self._first_specs(cache_tokens)
        self._requests = Requests(model, tokenizer, self._adapters, self._specs[0].slots(NO_WINDOW))
        self._runners[0].take_weights()  # now, to refuse an adapter that doesn't fit
        self._runners[0].drop_weights()

        self._jobs: dict[int, Job] = {}
        self._ids, self._seeds = count(), random.Random(shared_seed(model.mesh))
        self._has_new_jobs, self._scheduler = False, self._new_scheduler(self.batch_size)
        self._queued: _Queued | None = None
        self._suspects = Suspects[Job]()
        self._news: dict[Job, None] = {}  # the jobs with tokens to report, in order
        self._last_updates: dict[int, Update] = {}  # to report, of requests that are over

    @property
    def model(self) -> CausalLM:
        """The one that it was given. It can be updated in place, but not replaced."""
        return self._model

    @model.setter
    def model(self, _: CausalLM) -> None:
        raise AttributeError(
            "An engine's model can't be replaced. Make a new engine, or give this model new "
            "weights with nnx.update(engine.model, nnx.state(other))."
        )

    @property
    def tokenizer(self) -> Any:
        """The one that it was given, or None."""
        return self._requests.tokenizer

    @property
    def batch_size(self) -> int:
        """The most requests that run together."""
        return self._batch_size

    @property
    def max_length(self) -> int:
        """The most tokens that a prompt and its answer can have together."""
        return self._requests.max_length

    @property
    def is_busy(self) -> bool:
        """Whether any request is unfinished."""
        return bool(self._jobs or self._last_updates)

    @property
    def load(self) -> Load:
        """The requests `waiting` and `running`, the `pages` and `free_pages`, and `preemptions`."""
        scheduler = self._scheduler
        pools = [pool for memory in scheduler.memories for pool in memory.pools.values()]
        return Load(
            len(scheduler.waiting),
            len(scheduler.running),
            sum(pool.size for pool in pools),
            sum(pool.free for pool in pools),
            scheduler.preemptions,
        )

    def add(self, prompt: Prompt, **options: Any) -> int:
        """Queue a request, and return the id that its updates will have."""
        (request,) = self._requests.prepare([prompt], options, self._seeds.getrandbits(32))
        return self._add(request)

    def _add(self, request: Request) -> int:
        name = request.options.adapter
        adapter = 0 if name is None else 1 + list(self._adapters).index(name)
        tokenizer = self._requests.tokenizer_for(name)
        job = Job(next(self._ids), request, adapter, self.model, tokenizer)
        self._jobs[job.id], self._has_new_jobs = job, True
        self._scheduler.add(job)
        return job.id

    def cancel(self, id: int) -> None:
        """Drop a request, unless it is over, and free its pages. It gets no more updates."""
        self._last_updates.pop(id, None)
        if (job := self._jobs.get(id)) is not None:
            self._remove(job)

    def step(self) -> list[Update]:
        """Queue the next step, and return what the one before it gave, which may be nothing.

        An error that a request causes isn't raised. It ends that request, in its last update.
        """
        if self._jobs:
            with self._on_the_devices(), on_error(self._recover_from_error):
                self._advance()
        if not self._jobs:
            for runner in self._runners:
                runner.drop_weights()
        return self._take_updates()

    def compile(self) -> None:
        """Compile every program now, so that no request waits for that."""
        copies, windows = len(self._scheduler.memories), self._specs[0].windows
        in_place = [(0, PageCopy(*[dict.fromkeys(windows, 0)] * 2))]
        self._has_new_jobs = True
        with self._on_the_devices(), showing_compilation():
            for runner in self._runners:
                for rows, width in [*self._prefills, *((rows, 1) for rows in self._decodes)]:
                    runner.compile(Step([None] * (rows * copies), width, in_place))
            if self._longest_burst:
                self._runners[0].compile(Step([None] * BURST_ROWS, 1, [], is_burst=True))

    @contextmanager
    def _on_the_devices(self) -> Iterator[None]:
        try:
            with jax.set_mesh(None):  # an ambient Explicit mesh would clash with the model's
                if self._has_new_jobs and sum(runner.take_weights() for runner in self._runners):
                    self._restart()
                self._has_new_jobs = False
                if self._suspects.end_trial(self._is_unfinished):
                    self._restart()
                for runner, spec in zip(self._runners, self._specs, strict=True):
                    runner.allocate(spec)
                yield
        except BaseException:  # such as Ctrl-C, which may leave the books half written
            self._restart()
            raise

    def _advance(self) -> None:
        if self._needs_newest_tokens():
            self._read()
        self._renew_expired_rotations()
        scheduler, (runner, *assistants) = self._scheduler, self._runners
        burst = 0 if self._queued else self._burst_length()
        if not runner.pool or (step := scheduler.next_step(self._drafts, burst)) is None:  # type: ignore[arg-type]
            self._read()
            return
        if step.is_burst:
            self._queue_burst(step)
            return
        for assistant in assistants:
            write_drafts(assistant, scheduler, step, self.model.config.vocab_size)
            assistant.forward(step)  # so that its cache has every token too
        states, tables = runner.forward(step)
        # The device is busy with that while the host reads tokens and works out what may follow.
        self._read()
        if scheduler is self._scheduler:  # or what it read made it start again
            choices, masks = self._choices(step)
            chosen = runner.choose(states.last, tables, choices, masks) if choices else None
            self._queued = _Queued(step, states.hidden, states.finite, chosen)

    def _needs_newest_tokens(self) -> bool:
        """Drafts and bursts follow from them, so then the device has to wait for the host."""
        is_bursting = self._burst_length() or (self._queued and self._queued.step.is_burst)
        return bool(is_bursting) or any(map(self._speculates, self._scheduler.running))  # type: ignore[arg-type]

    def _burst_length(self) -> int:
        """0 unless one request decodes alone. A burst of 1 spares compiling another program."""
        due: list[Job] = self._scheduler.due if self._longest_burst else []  # type: ignore[assignment]
        if len(due) != 1 or len(self._runners) > 1 or self._speculates(due[0]):
            return 0
        return min(self._longest_burst, due[0].foreseeable) if len(self._jobs) == 1 else 1

    def _queue_burst(self, step: Step) -> None:
        ends = next(_jobs_in(step))[1].request.options.ending_ids
        choices, masks = self._choices(step)
        self._queued = _Queued(step, None, *self._runners[0].burst(step, choices, masks, ends))

    def _choices(self, step: Step) -> tuple[list[Choice], dict[int, np.ndarray]]:
        """Each row's options, and the tokens that are allowed in the rows that have a mask."""
        choices, masks = {}, {}
        for row, job, span in _jobs_in(step):
            if job.pending and span.stop >= len(job.tokens):
                job.source_row, number = row, span.stop - job.prompt_length
                choices[row] = job.choice._replace(step=number)
                with self._failing_alone(job):
                    if (mask := job.allowed(number)) is not None:
                        masks[row] = mask
        rows = range(len(step.rows) if choices else 0)
        return [choices.get(row, Choice()) for row in rows], masks

    def _read(self) -> None:
        """Wait for the queued step, and give each job its tokens."""
        if self._queued is None:
            return
        (step, hidden, *results), self._queued = self._queued, None
        finite, chosen = to_host(results)
        self._score_prompts(step, hidden)
        not_finite: list[Job] = []
        for row, job, span in _jobs_in(step):
            # A burst's rows run in turn, so those before its first NaN are sound.
            if not finite[row] and job not in not_finite:
                not_finite.append(job)
            if span.is_awaited and job not in not_finite:
                assert chosen is not None
                with self._failing_alone(job):
                    self._accept(job, chosen, row)
        if not_finite:
            self._recover_from_nan(not_finite)

    def _accept(self, job: Job, chosen: Chosen, row: int) -> None:
        options, logprob = job.request.options, None
        if options.sampling.logprobs:
            logprob = logprob_of(chosen, row, options.top_logprobs)
        job.accept(int(chosen.tokens[row]), logprob)
        if job.row.finish_reason:
            self._end(job, job.row.take_update(job.id))
        else:
            self._news[job] = None

    def _score_prompts(self, step: Step, hidden: Any) -> None:
        rows = len(self._scheduler.memories) * self._decodes[-1]
        for row, job, span in _jobs_in(step):
            options, following = job.request.options, slice(span.start + 1, span.stop + 1)
            if options.prompt_logprobs and (ids := job.request.prompt.ids[following]):
                hidden = to_host(hidden)
                found = self._runners[0].score(hidden[row], ids, rows, options.top_logprobs)
                job.row.prompt_logprobs |= dict(enumerate(found, following.start))

    def _take_updates(self) -> list[Update]:
        updates = []
        for job in list(self._news):
            with self._failing_alone(job):
                updates.append(job.row.take_update(job.id))
        updates += self._last_updates.values()
        self._news, self._last_updates = {}, {}
        return updates

    def _is_unfinished(self, job: Job) -> bool:
        return job.id in self._jobs

    def _remove(self, job: Job) -> None:
        del self._jobs[job.id]
        self._news.pop(job, None)
        self._scheduler.remove(job)
        job.pending = 0

    def _end(self, job: Job, last_update: Update) -> None:
        self._last_updates[job.id] = last_update
        self._remove(job)

    def _fail(self, job: Job, error: Exception) -> None:
        self._end(job, Update(id=job.id, token_ids=[], text="", error=error))

    def _failing_alone(self, job: Job) -> AbstractContextManager[None]:
        """For work on one job, whose errors can only be that job's."""
        return on_error(partial(self._fail, job))

    def _recover_from_nan(self, not_finite: list[Job]) -> None:
        """Empty the cache, since a NaN in a page would get through its next owner's mask."""
        job = not_finite[0]
        # The NaN may have come from another job's prefix, or from a draft that would be rejected.
        is_at_fault = len(not_finite) == 1 and not self._speculates(job)
        if is_at_fault and self._is_unfinished(job):
            self._fail(job, job.image_error or NotFinite())
        self._suspects.add(filter(self._is_unfinished, not_finite))
        self._restart()

    def _recover_from_error(self, error: Exception) -> None:
        """After an error in work that the jobs share, which may have left anything half done."""
        if spans_hosts(self.model.mesh):  # the other hosts may not have had it
            raise error
        on_trial = self._suspects.on_trial
        if on_trial is not None and self._is_unfinished(on_trial):
            self._restart()
            self._fail(on_trial, error)
            return
        # Even a job that is alone gets a trial, since the cause may be one that has just left.
        involved = [*self._scheduler.running, *islice(self._scheduler.waiting, 1)]
        suspects = [job for job in self._jobs.values() if job in involved] or [*self._jobs.values()]
        if len(suspects) > 1:
            _log.warning("A step failed, so its requests are tried one at a time: %.300r", error)
        self._suspects.add(suspects)
        self._restart()

    def _speculates(self, job: Job) -> bool:
        has_drafter = job.request.options.prompt_lookup_num_tokens or len(self._runners) > 1
        return bool(has_drafter) and job.constraint is None and job is not self._suspects.on_trial

    def _drafts(self, job: Job) -> list[int]:
        if not self._speculates(job):
            return []
        drafts = [UNKNOWN] * self._draft_count
        if count := job.request.options.prompt_lookup_num_tokens:
            drafts = look_up_drafts(job.row.prompt + job.row.token_ids, count)
        limit = self.model.model.cache_expires_at
        return drafts[: limit - job.length] if limit and job.length <= limit else drafts

    def _renew_expired_rotations(self) -> None:
        """Compute a cache again once its text is past the model's limit for one."""
        if (limit := self.model.model.cache_expires_at) is not None:
            for job in self._jobs.values():
                if job.rotary_length <= limit < job.length < job.end:
                    if job.copy is not None:
                        self._scheduler.preempt(job)
                    job.renew_rotation(limit + 1)

    def _restart(self) -> None:
        """With an empty cache. Unfinished requests compute theirs again, and lose nothing."""
        on_trial, preemptions = self._suspects.on_trial, self._scheduler.preemptions
        self._scheduler = self._new_scheduler(self.batch_size if on_trial is None else 1)
        self._scheduler.preemptions, self._queued = preemptions, None
        for runner in self._runners:
            runner.pool = []
        for job in sorted(self._jobs.values(), key=lambda job: job is not on_trial):
            job.start_again()
            self._scheduler.add(job)

    def _new_scheduler(self, slots: int) -> Scheduler:
        spec, copies = self._specs[0], self.model.layout.shards("batch")
        memory = partial(
            KvMemory, dict(spec.pages), spec.page_size, prefix_cache=self._prefix_cache
        )
        memories = [memory() for _ in range(copies)]
        return Scheduler(memories, slots, self._prefills, self._decodes)

    def _prefill_shapes(self) -> list[Shape]:
        return list(platform_of(self.model.layout).prefill_shapes)

    def _decode_rows(self) -> list[int]:
        """The sizes of a decode step on each copy, each of which is a program."""
        most = max(self._slots_per_copy, _DRAFT_ROWS)
        return [*(1 << power for power in range((most - 1).bit_length())), most]

    def _first_specs(self, cache_tokens: int | None) -> list:
        models, sequences = [runner.model for runner in self._runners], self._slots_per_copy
        pages = choose_pages(models, cache_tokens, sequences, int8=self._is_int8)
        return pool_specs(models, pages, sequences, int8=self._is_int8)


def submit(engine: Engine, request: Request) -> int:
    """`engine.add`, for callers that check all their requests before they start any."""
    return engine._add(request)


def requests_of(engine: Engine) -> Requests:
    """What checks and prepares requests for `submit`."""
    return engine._requests


def _jobs_in(step: Step) -> Iterator[tuple[int, Job, Any]]:
    return ((row, span.sequence, span) for row, span in enumerate(step.rows) if span)  # type: ignore[misc]
