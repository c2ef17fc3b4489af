"""`Run`: the training loop, with evaluation, saving and resuming.

`jm.finetune` uses it in four moves:

    run = Run(abstract_model, ...)     # checks the options and every row; needs no weights
    state = run.initial_state(model)   # new, or restored from the output folder
    state = run.train(state)           # the loop
    model = run.trained_model(state)

What is minimized is the `Objective`'s business, each batch is its `Feed`'s, and one update is
`train_step`'s.
"""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, NoReturn

import jax
import jax.numpy as jnp
import optax

from jaxmodels.checkpoints.generation_config import stopping_at
from jaxmodels.checkpoints.migrations import RunRules, was_tokenized_wrongly
from jaxmodels.data.rows import Rows
from jaxmodels.engine.failures import NotFinite
from jaxmodels.errors import JaxModelsError
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.tasks import predicts_next_token
from jaxmodels.progress import progress_bar
from jaxmodels.sharding.hosts import OtherHostError, from_every_host, spans_hosts
from jaxmodels.sharding.parameters import Role, paths_with_role
from jaxmodels.training.datasets import make_datasets, select_objective
from jaxmodels.training.evaluation import mean_metrics
from jaxmodels.training.feed import FeedError, FeedSetup, StepBatch
from jaxmodels.training.identity import setup_identity, weights_identity
from jaxmodels.training.interrupts import deferring_interrupts
from jaxmodels.training.optimizer import OnStoredArrays
from jaxmodels.training.output import OutputFolder
from jaxmodels.training.reporting import Record, Reporter
from jaxmodels.training.settings import Settings
from jaxmodels.training.state import TrainState
from jaxmodels.training.step import Metrics, train_step
from jaxmodels.training.trainable import Weights, split_trainable

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Run:
    """One fine-tuning run. Without an `output` folder, nothing is saved and nothing is resumed.

    Attributes:
        steps: How many updates the whole run makes.
        records: The metrics so far, including those from before a resume.
    """

    def __init__(
        self,
        model: Model,
        tokenizer: "PreTrainedTokenizerBase",
        rows: Rows,
        eval_rows: Rows | None,
        settings: Settings,
        output: OutputFolder | None,
        reporter: Reporter,
    ) -> None:
        """Refuse what can be refused before weights are fetched. `model` may be abstract."""
        self.tokenizer = tokenizer
        self.output = output
        self.reporter = reporter
        self.mesh = model.mesh
        self.records: list[Record] = []
        _check_what_trains(model, settings)

        # A resumed run keeps the rules of the release that began it. It also keeps its date,
        # which some chat templates write into every example.
        if output is not None and output.saved_run is not None:
            self.rules = RunRules(output.saved_run["version"])
            self.began = datetime.fromisoformat(output.saved_run["began"])
        else:
            self.rules = RunRules()
            self.began = self._now_on_first_host()

        self.objective = select_objective(model, rows, settings, self.rules)
        self.settings = settings = settings.for_objective(self.objective)
        model = self.objective.prepared(model, tokenizer)
        self.data, self.held_out = make_datasets(
            self.objective, model, tokenizer, rows, eval_rows, settings, self.rules, self.began
        )
        setup = FeedSetup(
            self.data,
            self.held_out,
            tokenizer,
            settings.accumulate,
            settings.count_steps,
            reporter.say,
        )
        self.feed = self.objective.feed(model, setup)
        self.steps = settings.count_steps(self.feed.steps_per_epoch)
        self._check_schedule()
        if output is not None:
            self._identify_setup(output, model, rows)

    def initial_state(self, model: Model) -> TrainState:
        """The newest state in the output folder, or else the state before the first step."""
        model = self.objective.prepared(model, self.tokenizer)
        if self.output is not None:
            # This refuses to resume a run that began from other weights.
            self.output.identify(weights_identity(model, self.output.saved_run))
        optimizer = self.settings.make_optimizer(self.steps, model)
        if self.rules.optimizer_sees_stored_arrays:
            optimizer = OnStoredArrays.of(optimizer)
        state = TrainState.create(
            model,
            optimizer,
            train=self.settings.train,
            dtype=self.settings.dtype,
            rematerialize=self.settings.rematerialize,
            seed=self.settings.seed,
            loss=self.objective,
        )
        if self.output is not None:
            state, self.records = self.output.resume(state, has_samples=self.feed.has_samples)
        return state

    def train(self, state: TrainState) -> TrainState:
        """Take the steps that are left. Step n is the nth update, and its batch is number n - 1."""
        done = int(state.step)  # more than 0 if the run was resumed
        if done > self.steps:
            raise JaxModelsError(f"The saved run has taken {done} steps, more than {self.steps}.")
        is_evaluated = any("loss" not in each for each in self.records if each["step"] == done)
        if done and self._is_due(self._eval_every, done) and not is_evaluated:
            self._evaluate(state, done)  # which is what stopped the run, as when a reward raised
        if done == self.steps:
            self.reporter.say(
                f"This run has already taken its {done} steps. Its result is saved again."
            )
            return state
        self._announce(done)
        with deferring_interrupts(enabled=self.output is not None) as interrupts:
            if done == 0:
                self._evaluate(state, step=0)
            return self._loop(state, done, interrupts)

    def trained_model(self, state: TrainState) -> Model:
        """The model in `state`, set to stop generating at the tokens that end its data's turns."""
        model = state.model
        special_ids = set(self.tokenizer.added_tokens_decoder)
        generation_config = stopping_at(model, self.data.tokens.turn_ends, special_ids)
        if generation_config:
            model.generation_config = generation_config
        self.objective.finish(model, self.data.batching)
        return model

    # The loop.

    def _loop(self, state: TrainState, done: int, interrupts: list[int]) -> TrainState:
        """Take the steps after `done`. A signal that arrives meanwhile is added to `interrupts`."""
        with progress_bar("Training", self.steps, self.reporter.progress, " steps", done) as bar:
            for step in range(done + 1, self.steps + 1):
                state, record = self._take_step(state, step)
                followed = "reward" if "reward" in record else "loss"
                speed = record["tokens_per_second"]
                status = f"{followed} {record[followed]:.4f}, {speed:,.0f} tokens/s"
                bar.set_postfix_str(status, refresh=False)
                bar.update()

                if not self._ends_a_batch(step):
                    continue  # a run that stopped here couldn't make this batch again
                if self._is_due(self._eval_every, step):
                    self._evaluate(state, step)
                if step == self.steps:
                    self._check_last_update(state)
                if self._is_any_host_interrupted(interrupts):
                    self._save_and_stop(state)
                if self._is_due(self.settings.save_every, step):
                    self._save(state)
        return state

    def _ends_a_batch(self, step: int) -> bool:
        return step % self.feed.steps_per_batch == 0 or step == self.steps

    def _is_due(self, every: int, step: int) -> bool:
        """Whether the batch that ends at `step` was the last, or reached a multiple of `every`."""
        return step % every < self.feed.steps_per_batch or step == self.steps

    @property
    def _eval_every(self) -> int:
        return self.settings.eval_every or self.feed.steps_per_epoch

    def _take_step(self, state: TrainState, step: int) -> tuple[TrainState, Record]:
        started = time.perf_counter()
        with self._using_feed(state):
            batch = self.feed.batch(step - 1, state)
        state, metrics = train_step(state, batch.arrays, accumulate=batch.microbatches)
        self.feed.prefetch(step)
        if not metrics.pop("finite"):  # this waits for the devices
            self._fail_as_non_finite(
                state, f"The loss or its gradient isn't finite at step {step}."
            )
        speed = batch.token_count / (time.perf_counter() - started)
        return state, self._log_step(step, batch, metrics, speed)

    def _evaluate(self, state: TrainState, step: int) -> None:
        if not self.held_out.row_count:
            return
        accumulate = self.settings.accumulate
        measure = partial(mean_metrics, state.objective, state.model, accumulate=accumulate)
        with self._using_feed(state):
            means = self.feed.evaluate(state, measure)
        if not math.isfinite(means.get("loss", 0)):
            self._fail_as_non_finite(state, f"The held-out loss isn't finite after step {step}.")
        self._log({"step": step} | {f"eval_{name}": mean for name, mean in means.items()})
        summary = ", ".join(f"{name} {mean:.4f}" for name, mean in means.items())
        self.reporter.say(f"Step {step}, held out: {summary}")

    def _save(self, state: TrainState) -> None:
        if self.output is not None:
            self.output.save_state(state, self.rules, self.began)

    # Ending early.

    @contextmanager
    def _using_feed(self, state: TrainState) -> Iterator[None]:
        """A feed may run the model and a user's functions. If those fail, no work is lost."""
        try:
            yield
        except NotFinite:
            reason = f"The model's numbers aren't finite after step {int(state.step)}."
            self._fail_as_non_finite(state, reason)
        except (FeedError, OtherHostError) as error:
            if int(state.step):
                self._save(state)
            saved = self._what_is_saved()
            advice = f"{saved}Once that is corrected, the same command resumes." if saved else ""
            raise JaxModelsError(str(error), advice=advice) from error.__cause__

    def _is_any_host_interrupted(self, interrupts: list[int]) -> bool:
        """All hosts must stop at the same step, whichever of them got the signal."""
        if spans_hosts(self.mesh):
            return any(from_every_host(len(interrupts)))
        return bool(interrupts)

    def _save_and_stop(self, state: TrainState) -> NoReturn:
        self._save(state)
        self.reporter.say(f"Stopping. {self._what_is_saved()}The same command resumes the run.")
        raise KeyboardInterrupt

    def _check_last_update(self, state: TrainState) -> None:
        """A step notices if the one before ruined the weights, but no step follows the last."""
        if self.held_out.row_count:  # the evaluation has just shown that the loss is finite
            is_sound = bool(_has_finite_norm(state.trainable))
        else:
            is_sound = self._is_sound(state)
        if not is_sound:
            self._fail_as_non_finite(
                state, f"The model's numbers aren't finite after step {self.steps}."
            )

    def _fail_as_non_finite(self, state: TrainState, reason: str) -> NoReturn:
        """End a run whose numbers aren't finite, and leave the newest state that is sound."""
        step = int(state.step)
        if self.output is not None and step > 0:
            if self._is_sound(state):
                self._save(state)
            else:
                self.output.discard_state(step)
        raise JaxModelsError(f"{reason} {self._what_is_saved()}Try a lower learning rate.")

    def _is_sound(self, state: TrainState) -> bool:
        """Whether the state gives a finite loss on the batch that it was just trained on."""
        # Weights whose squares overflow may still give a finite loss, since norms then give 0.
        if not _has_finite_norm(state.trainable):
            return False
        last = self.feed.past_batch(int(state.step) - 1)
        if last is None:
            return True
        means = mean_metrics(state.objective, state.model, [last.arrays], last.microbatches)
        return math.isfinite(means["loss"])

    # Reporting.

    def _announce(self, done: int) -> None:
        message = f"{self.steps} steps on {len(self.data.examples)} examples"
        if self.settings.packing:
            message += f" packed into {self.data.row_count} rows"
        message += f", with {len(self.held_out.examples)} held out."
        if done:
            message += f" Resuming after step {done}."
        if self.rules.is_from_release_0_1:
            message += " It began under jaxmodels 0.1, and goes on by that release's rules."
        self.reporter.say(message)

    def _log_step(
        self, step: int, batch: StepBatch, metrics: Metrics, tokens_per_second: float
    ) -> Record:
        record: Record = {"step": step, "loss": float(metrics["loss"]), **batch.metrics}
        record |= {name: float(value) for name, value in metrics.items()}
        if self.settings.optimizer is None:  # a user's own doesn't tell its rate
            schedule = self.settings.learning_rate_schedule(self.steps)
            record["learning_rate"] = float(schedule(step - 1))
        record["tokens_per_second"] = round(tokens_per_second, 1)
        if self.output is not None:
            for sample in batch.samples:
                self.output.log_sample({"step": step} | sample)
        self._log(record)
        return record

    def _log(self, record: Record) -> None:
        self.records.append(record)
        if self.output is not None:
            self.output.log(record)
        self.reporter.report(record)

    def _what_is_saved(self) -> str:
        if self.output is None or self.output.saved_step is None:
            return ""
        return f"The state after step {self.output.saved_step} is saved in {self.output.path}. "

    # Setting up.

    def _now_on_first_host(self) -> datetime:
        now = datetime.now().timetuple()[:6]  # from the year to the second
        if spans_hosts(self.mesh):
            now = from_every_host(now)[0]
        return datetime(*now)

    def _check_schedule(self) -> None:
        if self.settings.eval_every and not self.held_out.row_count:
            raise JaxModelsError("eval_every needs rows to evaluate on, and none are held out.")
        if self.settings.warmup >= max(self.steps, 1):
            raise JaxModelsError(
                f"A warmup of {self.settings.warmup:g} leaves none of {self.steps} steps."
            )

    def _identify_setup(self, output: OutputFolder, model: Model, rows: Rows) -> None:
        """Refuse to resume a run that differs from this one. The weights are compared later."""
        identity = setup_identity(model, self.settings, self.objective, self.data)
        saved = output.saved_run
        # One difference is allowed: tokens that differ only by a fault of release 0.1.
        if (
            saved is not None
            and saved["data"] != identity["data"]
            and predicts_next_token(model)
            and was_tokenized_wrongly(saved, self.tokenizer, (row for _, row in rows))
        ):
            self.reporter.say(
                "jaxmodels 0.1 tokenized some rows wrongly. The rest of the run won't."
            )
            saved["data"] = identity["data"]
        output.identify(identity)


def _check_what_trains(model: Model, settings: Settings) -> None:
    trainable, _ = split_trainable(model, settings.train)  # which refuses, say, quantized weights
    trains_encoder = any(path in trainable for path in paths_with_role(model, Role.IMAGE_ENCODER))
    if settings.encoder_learning_rate and not trains_encoder:
        raise JaxModelsError("encoder_learning_rate is for an image encoder, if it trains.")


@jax.jit
def _has_finite_norm(weights: Weights) -> jax.Array:
    return jnp.isfinite(optax.tree.norm(weights))
