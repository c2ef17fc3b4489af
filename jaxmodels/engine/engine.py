"""`jm.Engine`: the one decode loop. It keeps the batch full, and the device ahead of the host.

`add` makes a `Sequence` of each request. Then each call of `step` does this, in `_advance`:

1. The scheduler plans a step: which tokens of which sequences to compute, and where in the cache.
2. Any images or sources that it reaches are encoded, and any draft model writes its drafts.
3. The runner queues the model's blocks.
4. While the device works on those, the host reads the tokens of the step before.
5. The runner queues the sampler, now that the host knows which tokens each grammar allows.

So one step is usually *queued*: the device has it, and the host hasn't read its results. A sequence
that decodes alone may get a *multi-step decode*, in which the device samples several tokens before
the host reads any.

After a failure in work that sequences share, the engine *restarts*: it empties the cache, and
sequences compute theirs again. To find the one at fault, it puts each *on trial*, to run alone.
"""

import logging
import random
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import count, islice
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np

from jaxmodels.engine.adapters import OfferedAdapter, open_adapters
from jaxmodels.engine.beam_search import BeamSearch
from jaxmodels.engine.budget import choose_pages, pool_specs
from jaxmodels.engine.completion import Update
from jaxmodels.engine.encoding import chunks_to_encode, encode, encoder_rounds, source_lengths
from jaxmodels.engine.failures import NotFinite, Suspects, on_error
from jaxmodels.engine.options import OptionValue, TooLong
from jaxmodels.engine.page_memory import PageMemory
from jaxmodels.engine.programs import Sampled
from jaxmodels.engine.prompts import Prompt
from jaxmodels.engine.recurrent_memory import RecurrentMemory
from jaxmodels.engine.requests import Request, RequestBuilder
from jaxmodels.engine.runner import MAX_ENDING_IDS, Runner, SamplerInputs, logprob_of
from jaxmodels.engine.sampling import NO_TOKEN
from jaxmodels.engine.schedule import MIN_DECODE_ROWS, MULTI_STEP_ROWS, Step, StepShapes
from jaxmodels.engine.scheduler import Scheduler
from jaxmodels.engine.sequence import Sequence
from jaxmodels.engine.source_memory import SourceMemory
from jaxmodels.engine.speculation import Drafter
from jaxmodels.engine.warm_up import GradualWarmUp, warm_up
from jaxmodels.engine.weights import require_same_architecture
from jaxmodels.errors import JaxModelsError, require_int, unknown
from jaxmodels.kernels.dispatch import platform_of
from jaxmodels.layers.state.paged import NO_WINDOW, PoolSpec
from jaxmodels.locations.paths import Location
from jaxmodels.modeling.base import require_weights
from jaxmodels.modeling.causal_lm import CausalLM, require_language_head
from jaxmodels.modeling.decoder import stable_length
from jaxmodels.modeling.vision import VisionLanguageModel, longest_bidirectional_span
from jaxmodels.progress import showing_compilation
from jaxmodels.sharding.hosts import shared_seed, spans_hosts, to_host
from jaxmodels.sharding.memory import device_bytes

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

LARGEST_BATCH = 65536
_DEFAULT_BATCH_PER_REPLICA = 16

_log = logging.getLogger(__name__)


class Load(NamedTuple):
    """How busy an engine is: its requests, its cache's pages, and its preemptions so far."""

    waiting: int
    running: int
    pages: int
    free_pages: int
    preemptions: int


class _QueuedStep(NamedTuple):
    """A step whose results the host has yet to read."""

    step: Step
    is_finite: jax.Array  # for each row
    sampled: Sampled | None  # None if no row reaches the end of its text
    hidden: jax.Array | None = None  # every token's last hidden state, for `prompt_logprobs`


class Engine:
    """Generates for many requests at once. They may be added and cancelled between any two steps.

    Prompts and options are those of `jm.Generator`, and each request has its own. An engine is for
    one thread. Over several hosts, all make the same calls.

    Args:
        model: From `jm.load`.
        tokenizer: From `jm.load_tokenizer`. Prompts of ids need none.
        batch_size: The most requests that run together. By default, 16 for each data-parallel
            replica.
        cache_tokens: The size of the paged cache, which is divided among those replicas. By
            default, what a full batch of full contexts needs, within three quarters of an
            accelerator's free memory or a tenth of a CPU's.
        cache_dtype: "int8" stores keys and values in eight bits.
        prefix_cache: Whether a request reuses the cache of earlier ones that began as it does.
        adapters: LoRA adapters of this model, as a dict from any names to folders or hub names. A
            request names one with `adapter=`, and gets the generation config and the tokenizer
            that were saved with it, if any.
        assistant_model: A small draft model with the same tokenizer, for speculative decoding.
        num_assistant_tokens: How many tokens that drafts at a time. By default, 3.
    """

    def __init__(
        self,
        model: CausalLM,
        tokenizer: "PreTrainedTokenizerBase | None" = None,
        *,
        batch_size: int | None = None,
        cache_tokens: int | None = None,
        cache_dtype: str | None = None,
        prefix_cache: bool = True,
        adapters: Mapping[str, Location | OfferedAdapter] | None = None,
        assistant_model: CausalLM | None = None,
        num_assistant_tokens: int | None = None,
    ) -> None:
        require_weights(model)
        require_language_head(model)
        self._replicas = model.layout.shards("batch")
        if batch_size is None:
            batch_size = _DEFAULT_BATCH_PER_REPLICA * self._replicas
        _check_settings(batch_size, cache_tokens, cache_dtype)
        self._batch_size = batch_size
        self._batch_per_replica = -(-batch_size // self._replicas)
        self._is_int8 = cache_dtype == "int8"
        self._prefix_cache = prefix_cache

        # The devices' side.
        self._shapes = self._step_shapes(model).with_room_for(longest_bidirectional_span(model))
        self._shapes = self._shapes._replace(sources=source_lengths(model))
        if assistant_model is None:
            self._shapes = self._shapes._replace(multi_step=_max_multi_step(model))
        self._warm_up: GradualWarmUp | None = None  # with one, only its shapes are used
        max_rows = self._replicas * self._shapes.max_rows
        self._drafter = Drafter(model, assistant_model, num_assistant_tokens, max_rows)
        self._adapters = open_adapters(adapters)
        self._runner = Runner(model, max_rows, self._adapters)
        self._specs = self._first_pool_specs(cache_tokens)  # one for each of `_runners`
        self._queued: _QueuedStep | None = None
        # Whether the runners must take their models' arrays again before the next step. They drop
        # them while idle, and the user may have changed them in place.
        self._must_hold_weights = False

        # The host's side.
        self._requests = RequestBuilder(model, tokenizer, self._adapters, self._max_cached_length())
        self._scheduler = self._new_scheduler(batch_size)
        self._suspects = Suspects()
        self._ids = count()
        self._seeds = random.Random(shared_seed(model.mesh))
        self._sequences: dict[int, Sequence] = {}  # the unfinished ones, by id
        self._with_new_tokens: dict[Sequence, None] = {}  # those to report on, as an ordered set
        self._last_updates: dict[int, Update] = {}  # to report, of requests that are over

    @property
    def model(self) -> CausalLM:
        """The one that it was given, or that was last passed to `update_weights`."""
        return self._runner.model

    @model.setter
    def model(self, _: CausalLM) -> None:
        raise AttributeError("To give an engine another model, call engine.update_weights(model).")

    @property
    def tokenizer(self) -> "PreTrainedTokenizerBase | None":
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
        return bool(self._sequences or self._last_updates)

    @property
    def load(self) -> Load:
        """The requests `waiting` and `running`, the `pages` and `free_pages`, and `preemptions`."""
        scheduler = self._scheduler
        pools = [pool for memory in scheduler.memories for pool in memory.pools.values()]
        return Load(
            waiting=len(scheduler.waiting),
            running=len(scheduler.running),
            pages=sum(pool.size for pool in pools),
            free_pages=sum(pool.free for pool in pools),
            preemptions=scheduler.preemptions,
        )

    def add(self, prompt: Prompt, **options: OptionValue) -> int:
        """Queue a request, and return the id that its updates will have."""
        (request,) = self._requests.prepare([prompt], options, self._seeds.getrandbits(32))
        return self._submit(request)

    def cancel(self, id: int) -> None:
        """Drop a request, unless it is over, and free its memory. It gets no more updates."""
        self._last_updates.pop(id, None)
        if id in self._sequences:
            self._remove(self._sequences[id])

    def step(self) -> list[Update]:
        """Queue the next step, and return what the one before it gave, which may be nothing.

        An error that a request causes isn't raised. It ends that request, in its last update.
        """
        if self._sequences:
            with self._using_devices(), on_error(self._recover_from_error):
                self._advance()
        self._drop_weights_if_idle()
        return self._take_updates()

    def compile(self) -> None:
        """Compile every program now, so that no request waits for that."""
        self._compile(gradually=False)

    def update_weights(self, model: CausalLM) -> None:
        """Go on with `model`, such as a training state's, and empty the cache.

        It must have the same architecture, dtype and mesh. If its weights are also stored as the
        old ones were, nothing is compiled. Unfinished requests keep the tokens that they have.
        """
        require_weights(model)
        require_language_head(model)
        require_same_architecture(self.model, model)
        self._run_with(model, self._adapters)
        self._requests.model = model

    def add_adapter(self, name: str, source: Location | OfferedAdapter) -> None:
        """Offer one more of `adapters`. That empties the cache, and compiles the programs again.

        Unfinished requests keep the tokens that they have. If it is refused, nothing changes.
        """
        if name in self._adapters:
            raise JaxModelsError(f"There is already an adapter {name!r}. Remove that one first.")
        adapters = self._adapters | open_adapters({name: source})
        RequestBuilder(self.model, self.tokenizer, adapters).options({"adapter": name}, seed=0)
        self._run_with(self.model, adapters)
        self._requests.offer(name, adapters[name])

    def remove_adapter(self, name: str) -> None:
        """The opposite of `add_adapter`. No unfinished request may be using it."""
        if any(other.request.options.adapter == name for other in self._sequences.values()):
            raise JaxModelsError(f"A request is using the adapter {name!r}. Finish or cancel it.")
        self._requests.withdraw(name)
        self._run_with(self.model, dict(self._requests.adapters))

    def release_cache(self) -> None:
        """Give the cache's memory back to the devices, as for a training step.

        The next `step` makes an empty one. Unfinished requests keep the tokens that they have.
        """
        self._restart()
        self._drop_weights_if_idle()

    # One step

    def _advance(self) -> None:
        """Plan a step and queue it, and read the step before."""
        self._scheduler.shapes = self._usable_shapes
        if self._must_read_before_planning():
            self._read_queued_step()
        if self._has_just_restarted:
            return
        self._renew_expired_rotations()
        multi_step = 0 if self._queued else self._multi_step_length()
        step = self._scheduler.next_step(self._propose_drafts, multi_step)
        self._end_searches_that_dont_fit()
        if step is None:  # nothing more can be planned until the host has the queued tokens
            self._read_queued_step()
            return
        if step.is_multi_step:
            self._queue_multi_step(step)
            return
        can_still_run = self._encode_images(step)
        if can_still_run:
            self._queue(step)

    @property
    def _has_just_restarted(self) -> bool:
        """Whether the pool is gone, as after reading a NaN. The next `step` makes a new one."""
        return not self._runner.pool

    def _must_read_before_planning(self) -> bool:
        """Drafts, beams and multi-step decodes are planned from the newest tokens."""
        was_multi_step = self._queued is not None and self._queued.step.is_multi_step
        if was_multi_step or self._multi_step_length():
            return True
        return any(each.is_search or self._speculates(each) for each in self._scheduler.running)

    def _encode_images(self, step: Step) -> bool:
        """Encode the images that `step` reaches. If one fails, drop the step and return False."""
        if not step.is_prefill or not isinstance(self.model, VisionLanguageModel):
            return True
        chunks = chunks_to_encode(step)
        for sequence, chunk in chunks.items():
            with self._failing_alone(sequence):
                encode(self.model, sequence, chunk)
        if all(self._is_unfinished(sequence) for sequence in chunks):
            return True
        self._restart()  # since the scheduler has already counted this step as run
        return False

    def _queue(self, step: Step) -> None:
        """Queue the blocks, read the step before while they run, and then queue the sampler."""
        for sequences, length in encoder_rounds(
            step, self._replicas, self._scheduler.shapes.sources
        ):
            self._runner.encode(sequences, length)
        self._drafter.run_assistant(self._scheduler, step)
        forwarded = self._runner.forward(step)
        self._read_queued_step()
        if self._has_just_restarted:
            return
        inputs = self._sampler_inputs(step)
        sampled = None if inputs is None else self._runner.sample(forwarded, inputs)
        self._queued = _QueuedStep(step, forwarded.hidden.is_finite, sampled, forwarded.hidden.all)

    def _queue_multi_step(self, step: Step) -> None:
        _, first_span = next(step.spans())
        ending_ids = first_span.sequence.request.options.ending_ids
        inputs = self._sampler_inputs(step) or SamplerInputs.greedy(len(step.rows))
        is_finite, sampled = self._runner.multi_step(step, inputs, ending_ids)
        self._queued = _QueuedStep(step, is_finite, sampled)

    def _sampler_inputs(self, step: Step) -> SamplerInputs | None:
        """The options and allowed tokens of each row that needs a token, or None if none does.

        Those are the rows that reach the end of their texts. Each sequence is told its row.
        """
        inputs = SamplerInputs.greedy(len(step.rows))
        any_row_samples = False
        vocab_size = self.model.config.vocab_size
        for row, span in step.spans():
            sequence = span.sequence
            if not sequence.pending or span.stop < len(sequence.tokens):
                continue
            any_row_samples = True
            sequence.pending_row = row
            answer_length = span.stop - sequence.prompt_length
            inputs.options[row] = sequence.request.row_options._replace(answer_length=answer_length)
            if bias := sequence.request.options.logit_bias:
                inputs.biases[row] = bias
            with self._failing_alone(sequence.root):
                mask = sequence.allowed_tokens(answer_length, vocab_size)
                if mask is not None:
                    inputs.masks[row] = mask
        return inputs if any_row_samples else None

    # Reading a step's results

    def _read_queued_step(self) -> None:
        """Wait for the queued step, if there is one, and give each sequence its tokens."""
        if self._queued is None:
            return
        queued = self._queued
        self._queued = None
        is_finite, sampled = to_host((queued.is_finite, queued.sampled))
        if queued.step.is_prefill:
            self._score_prompts(queued)
        not_finite: list[Sequence] = []
        for row, span in queued.step.spans():
            sequence = span.sequence.root
            # A sequence's rows are in order, so those before its first NaN are sound.
            if sequence in not_finite:
                continue
            if not is_finite[row]:
                not_finite.append(sequence)
            elif span.is_awaited:
                with self._failing_alone(sequence):
                    if sampled.tokens[row] == NO_TOKEN:  # its answer to logits that aren't finite
                        raise NotFinite
                    if isinstance(sequence, BeamSearch):
                        self._offer_tokens(sequence, span.sequence, sampled, row)
                    else:
                        self._append_token(sequence, queued.step, sampled, row)
        if not_finite:
            self._recover_from_nan(not_finite)

    def _append_token(self, sequence: Sequence, step: Step, sampled: Sampled, row: int) -> None:
        """Give `sequence` the token that was sampled in `row`, which may end it."""
        options = sequence.request.options
        token = int(sampled.tokens[row])
        logprob = None
        if options.sampling.logprobs:
            logprob = logprob_of(sampled, row, options.top_logprobs)
        sequence.append(token, logprob)
        if sequence.finish_reason is None:
            self._with_new_tokens[sequence] = None
            return
        # The device leaves a multi-step decode early at those ending ids that it was given.
        if step.is_multi_step and token in options.ending_ids[:MAX_ENDING_IDS]:
            sequence.skip_unread_rows()
        self._end(sequence, sequence.take_update())

    def _offer_tokens(self, search: BeamSearch, beam: Sequence, sampled: Sampled, row: int) -> None:
        """Give a search the best tokens after one beam. After its last beam, it goes on or ends."""
        ids, logprobs = sampled.top_ids[row].tolist(), sampled.logprobs[row, 1:].tolist()
        search.offer(beam, ids, np.asarray(sampled.beam_scores[row]), logprobs)
        if not search.has_all_offers:
            return
        if parents := search.choose():
            self._scheduler.replace_beams(search, parents)
        else:
            self._end(search, search.take_update())

    def _score_prompts(self, queued: _QueuedStep) -> None:
        """Record the prompt's log-probabilities, for requests that ask for `prompt_logprobs`."""
        hidden = queued.hidden
        sampler_rows = self._replicas * self._shapes.decodes[-1]  # a shape that decoding compiles
        for row, span in queued.step.spans():
            request = span.sequence.request
            if not request.options.prompt_logprobs:
                continue
            next_ids = request.prompt.ids[span.start + 1 : span.stop + 1]
            if not next_ids:
                continue
            on_host = to_host(hidden)
            hidden = on_host  # so that it is fetched once, and only if a request needs it
            top = request.options.top_logprobs
            logprobs = self._runner.score(on_host[row], next_ids, sampler_rows, top)
            span.sequence.prompt_logprobs.update(enumerate(logprobs, span.start + 1))

    def _take_updates(self) -> list[Update]:
        updates = []
        for sequence in list(self._with_new_tokens):
            with self._failing_alone(sequence):
                updates.append(sequence.take_update())
        updates += self._last_updates.values()
        self._with_new_tokens = {}
        self._last_updates = {}
        return updates

    # Several tokens in one step

    def _multi_step_length(self) -> int:
        """How many tokens the device may sample before the host looks, or 0 for a usual step."""
        most = self._scheduler.shapes.multi_step
        if not most:
            return 0
        decoding = self._scheduler.decoding
        if len(decoding) != 1 or decoding[0].is_search or self._speculates(decoding[0]):
            return 0
        (sequence,) = decoding
        if len(self._sequences) > 1:
            # The host must look after each token, to start other requests. A multi-step decode of
            # one token spares compiling the usual decode program.
            return 1
        length = min(most, 1 + self._max_tokens_ahead(sequence))
        if sequence.request.options.stop_strings:
            # Only the host sees a stop string, so bound the waste to an eighth of the answer.
            length = min(length, 1 + sequence.answer_length // 8)
        return length

    def _speculates(self, sequence: Sequence) -> bool:
        return self._drafter.can_draft(sequence) and sequence is not self._suspects.on_trial

    def _propose_drafts(self, sequence: Sequence) -> list[int]:
        if not self._speculates(sequence):
            return []
        return self._drafter.propose(sequence)[: self._max_tokens_ahead(sequence)]

    def _max_tokens_ahead(self, sequence: Sequence) -> int:
        """How many tokens one step may sample after the next."""
        return min(sequence.tokens_foreseen - 1, self._tokens_until_expiry(sequence))

    # Some rotary scalings change every token's rotation once a text passes a certain length, the
    # model's `cache_expires_at`. The keys that were cached before that are then wrong.

    def _tokens_until_expiry(self, sequence: Sequence) -> int:
        """How many tokens `sequence` can gain before it passes `cache_expires_at`."""
        limit = self.model.model.cache_expires_at
        if limit is None or sequence.length > limit:
            return sequence.max_length
        return limit - sequence.length

    def _renew_expired_rotations(self) -> None:
        """Have a sequence compute its cache again once it has passed `cache_expires_at`."""
        limit = self.model.model.cache_expires_at
        if limit is None:
            return
        for sequence in self._sequences.values():
            has_just_passed = sequence.rotary_length <= limit < sequence.length
            if has_just_passed and sequence.length < sequence.max_length:
                if sequence.replica is not None:
                    self._scheduler.preempt(sequence)
                sequence.renew_rotation(limit + 1)

    # Beginning and ending requests

    def _submit(self, request: Request) -> int:
        sequence = (BeamSearch if request.options.beams.num_beams > 1 else Sequence)(
            request,
            self._requests.tokenizer_for(request.options.adapter),
            id=next(self._ids),
            stable_length=stable_length(self.model.model),
        )
        self._sequences[sequence.id] = sequence
        self._scheduler.add(sequence)
        self._must_hold_weights = True
        return sequence.id

    def _is_unfinished(self, sequence: Sequence) -> bool:
        return sequence.id in self._sequences

    def _remove(self, sequence: Sequence) -> None:
        del self._sequences[sequence.id]
        self._with_new_tokens.pop(sequence, None)
        self._scheduler.remove(sequence)
        sequence.pending = 0  # so that whatever a queued step samples for it is ignored

    def _end(self, sequence: Sequence, last_update: Update) -> None:
        self._last_updates[sequence.id] = last_update
        self._remove(sequence)

    # Failures

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        self._end(sequence, Update(id=sequence.id, token_ids=[], text="", error=error))

    def _failing_alone(self, sequence: Sequence) -> AbstractContextManager[None]:
        """An error within this block isn't raised. It ends `sequence`, and no other."""
        return on_error(partial(self._fail, sequence))

    def _end_searches_that_dont_fit(self) -> None:
        for search in dict.fromkeys(self._scheduler.too_large):
            error = TooLong(
                f"The cache has no room for {search.max_rows} beams. Ask for fewer, or for fewer "
                "new tokens.",
                python_advice="An engine with more cache_tokens and a larger batch_size has more.",
            )
            self._fail(search, error)
        self._scheduler.too_large.clear()

    def _recover_from_nan(self, not_finite: list[Sequence]) -> None:
        """Empty the cache, since a NaN in a page would get through its next owner's mask."""
        sequence = not_finite[0]
        # Of several sequences, one may have passed its NaN to the rest through a shared prefix.
        # And a draft's NaN is no fault of its sequence. In both cases, only a trial can tell.
        is_at_fault = len(not_finite) == 1 and not self._speculates(sequence)
        if is_at_fault and self._is_unfinished(sequence):
            self._fail(sequence, NotFinite())
        self._suspects.add(filter(self._is_unfinished, not_finite))
        self._restart()

    def _recover_from_error(self, error: Exception) -> None:
        """After an error in work that sequences share, which may have left anything half done."""
        if spans_hosts(self.model.mesh):  # the other hosts may not have had it
            raise error
        on_trial = self._suspects.on_trial
        if on_trial is not None and self._is_unfinished(on_trial):
            self._restart()
            self._fail(on_trial, error)
            return
        # Suspect the running sequences, and the next to be admitted. Even one that is alone gets
        # a trial, since the cause may be another that has just left.
        involved = {*self._scheduler.running, *islice(self._scheduler.waiting, 1)}
        unfinished = list(self._sequences.values())
        suspects = [sequence for sequence in unfinished if sequence in involved] or unfinished
        if len(suspects) > 1:
            _log.warning("A step failed, so its requests are tried one at a time: %.300r", error)
        self._suspects.add(suspects)
        self._restart()

    def _restart(self) -> None:
        """Drop the cache and any queued step. Unfinished requests compute theirs again."""
        on_trial = self._suspects.on_trial  # it goes first, into a batch of one
        preemptions = self._scheduler.preemptions
        self._scheduler = self._new_scheduler(self.batch_size if on_trial is None else 1)
        self._scheduler.preemptions = preemptions
        self._queued = None
        for runner in self._runners:
            runner.pool = []
        for sequence in sorted(self._sequences.values(), key=lambda other: other is not on_trial):
            sequence.forget_cache()
            self._scheduler.add(sequence)

    # The devices and their memory

    @property
    def _runners(self) -> list[Runner]:
        if self._drafter.assistant is None:
            return [self._runner]
        return [self._runner, self._drafter.assistant]

    @contextmanager
    def _using_devices(self) -> Iterator[None]:
        """Within this, every runner has its weights and its pool."""
        try:
            with jax.set_mesh(None):  # an ambient Explicit mesh would clash with the model's
                if self._must_hold_weights:
                    self._hold_weights()
                trial_has_ended = self._suspects.end_trial(self._is_unfinished)
                if self._runner.weights.rounding_has_changed() or trial_has_ended:
                    self._restart()
                for runner, spec in zip(self._runners, self._specs, strict=True):
                    runner.allocate(spec)
                yield
        except BaseException:  # such as Ctrl-C, which may leave the scheduler's state half updated
            self._restart()
            raise

    def _run_with(self, model: CausalLM, adapters: dict[str, OfferedAdapter]) -> None:
        with jax.set_mesh(None):
            self._runner = Runner(model, self._runner.max_rows, adapters)
        self._end_warm_up()
        self._adapters = adapters
        self._must_hold_weights = True
        self._restart()

    def _hold_weights(self) -> None:
        """Have each runner take its model's arrays. If those have changed, the cache is stale."""
        for runner in self._runners:
            have_changed = runner.weights.hold()
            if have_changed:
                self._restart()
        self._must_hold_weights = False

    def _drop_weights_if_idle(self) -> None:
        if not self._sequences:
            for runner in self._runners:
                runner.weights.drop()

    def _new_scheduler(self, batch_size: int) -> Scheduler:
        memories = [self._new_memory() for _ in range(self._replicas)]
        return Scheduler(memories, batch_size, self._usable_shapes)

    def _new_memory(self) -> PageMemory:
        spec, prefix_cache = self._specs[0], self._prefix_cache
        pages = dict(spec.pages)
        if spec.source_pages:
            return SourceMemory(pages, spec.page_size, spec.source_pages, prefix_cache=prefix_cache)
        if not spec.state_slots:
            return PageMemory(pages, spec.page_size, prefix_cache=prefix_cache)
        return RecurrentMemory(pages, spec.page_size, spec.state_slots, prefix_cache=prefix_cache)

    def _first_pool_specs(self, cache_tokens: int | None) -> list[PoolSpec]:
        """The sizes that the pools start with. Only a `ResizingEngine` changes them later."""
        models = [runner.model for runner in self._runners]
        pages = choose_pages(models, cache_tokens, self._batch_per_replica, int8=self._is_int8)
        return pool_specs(models, pages, self._batch_per_replica, int8=self._is_int8)

    def _max_cached_length(self) -> int | None:
        """The longest sequence that the cache could hold, or None if there is no such limit."""
        return self._specs[0].slots(NO_WINDOW)

    def _step_shapes(self, model: CausalLM) -> StepShapes:
        max_rows = max(self._batch_per_replica, MIN_DECODE_ROWS)
        powers_of_two = [1 << power for power in range((max_rows - 1).bit_length())]
        prefills = list(platform_of(model.layout).prefill_shapes)
        return StepShapes.of(prefills, decodes=[*powers_of_two, max_rows])

    # Compiling beforehand

    def _compile(self, *, gradually: bool) -> None:
        self._end_warm_up()
        self._must_hold_weights = True
        with self._using_devices(), showing_compilation():
            if isinstance(self.model, VisionLanguageModel):
                self.model.image_format.compile(self.model)
            if gradually:
                self._warm_up = GradualWarmUp(self._runners, self._shapes)
            else:
                warm_up(self._runners, self._shapes)

    def _end_warm_up(self) -> None:
        if self._warm_up is not None:
            self._warm_up.stop()
            self._warm_up = None

    @property
    def _usable_shapes(self) -> StepShapes:
        return self._shapes if self._warm_up is None else self._warm_up.shapes


def compile_gradually(engine: Engine) -> None:
    """As `engine.compile`, but it returns once any request can run, and goes on in a thread."""
    # Hosts must take the same shapes, and their threads wouldn't keep in step.
    engine._compile(gradually=not spans_hosts(engine.model.mesh))


def is_compiling(engine: Engine) -> bool:
    """Whether `compile_gradually` has yet to finish. Any thread may ask."""
    warm_up = engine._warm_up
    return warm_up is not None and warm_up.is_compiling


def submit(engine: Engine, request: Request) -> int:
    """`engine.add`, for callers that check all their requests before they start any."""
    return engine._submit(request)


def requests_of(engine: Engine) -> RequestBuilder:
    """What checks and prepares requests for `submit`."""
    return engine._requests


def _check_settings(batch_size: int, cache_tokens: int | None, cache_dtype: str | None) -> None:
    require_int("batch_size", batch_size, 1, LARGEST_BATCH)
    if cache_tokens is not None:
        require_int("cache_tokens", cache_tokens, 1, 2**31 - 1)
    if cache_dtype not in (None, "int8"):
        raise JaxModelsError(unknown("cache_dtype", cache_dtype, ["int8"]))


def _max_multi_step(model: CausalLM) -> int:
    """The most tokens in a multi-step decode, or 0 if this model is never to have one."""
    if model.layout.shards("batch") > 1:
        return 0
    # Each token reads all the weights once, and the platform says how many bytes a step may read.
    weight_reads = -(-platform_of(model.layout).multi_step_bytes // device_bytes(model))
    return min(weight_reads, MULTI_STEP_ROWS)
