"""The training loop, with evaluation, saving and resuming."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxmodels.checkpoints.stopping import stopping_at
from jaxmodels.data.dataset import Dataset, encode_rows, has_binary_labels, hold_out
from jaxmodels.data.examples import usual_length
from jaxmodels.data.rows import Rows
from jaxmodels.errors import JaxModelsError
from jaxmodels.modeling.decoder import CausalLM
from jaxmodels.modeling.tasks import may_be_binary
from jaxmodels.progress import progress_bar, say_beside_bars
from jaxmodels.sharding.hosts import from_every_host, spans_hosts
from jaxmodels.sharding.parameters import Role, paths_with_role
from jaxmodels.training.identity import (
    comparable,
    is_tokenized_anew,
    run_identity,
    run_version,
    weights_identity,
)
from jaxmodels.training.interrupts import deferring_interrupts
from jaxmodels.training.losses import dpo_loss
from jaxmodels.training.objective import may_compare_rows, mean_metrics
from jaxmodels.training.optimizer import OnStoredArrays
from jaxmodels.training.output import Output
from jaxmodels.training.settings import Settings
from jaxmodels.training.state import TrainState
from jaxmodels.training.step import train_step
from jaxmodels.training.trainable import split_trainable

Record = dict[str, Any]
_USUAL_BETA = 0.1


class Finetuned(NamedTuple):
    """The trained model, and a record for each step and each evaluation."""

    model: Any
    metrics: list[Record]


class Run:
    """Making one checks the options and the data, for which an abstract model is enough.

    A run of version 1 goes on as it began, since to change its optimizer's view of the weights,
    DPO's reference, a reranker's loss or the rows' length midway would make it neither run.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        rows: Rows,
        eval_rows: Rows | None,
        settings: Settings,
        output: Output | None,
        callback: Callable[[Record], object] | None,
        progress: bool,
    ) -> None:
        self.settings, self.output, self.callback = settings, output, callback
        self.tokenizer, self.progress, self.mesh = tokenizer, progress, model.mesh
        self.records: list[Record] = []
        self.saved = {} if output is None else output.saved_run
        self.version = run_version(self.saved)
        trainable, _ = split_trainable(model, settings.train)
        encoder = paths_with_role(model, Role.IMAGE_ENCODER)
        if settings.encoder_learning_rate and trainable.keys().isdisjoint(encoder):
            raise JaxModelsError("encoder_learning_rate is for an image encoder, if it trains.")
        if eval_rows is not None and settings.eval_fraction is not None:
            raise JaxModelsError("Give data to evaluate on, or eval_fraction, not both.")

        self.began = _when_it_began(output, self.mesh)
        self.data, self.held_out = _datasets(
            model, tokenizer, rows, eval_rows, settings, self.began, self.version
        )
        is_dpo = self.data.tokens.has_preferences and settings.loss is None
        self.dpo_beta = (settings.dpo_beta or _USUAL_BETA) if is_dpo else None
        if settings.dpo_beta and not is_dpo:
            raise JaxModelsError("dpo_beta is for rows with chosen and rejected.")
        self.steps = settings.steps or math.ceil((settings.epochs or 1) * self.data.steps_per_epoch)

        if settings.eval_every and not self.held_out.rows:
            raise JaxModelsError("eval_every needs rows to evaluate on, and none are held out.")
        if settings.warmup >= max(self.steps, 1):
            raise JaxModelsError(
                f"A warmup of {settings.warmup:g} leaves none of {self.steps} steps."
            )
        if output is not None:
            self.identity = run_identity(model, settings, self.data, self.dpo_beta)
            if isinstance(model, CausalLM) and is_tokenized_anew(
                self.saved, self.identity, tokenizer, rows
            ):
                self.saved = {**self.saved, "data": self.identity["data"]}
                self._say("jaxmodels 0.1 tokenized some rows wrongly. The rest of the run won't.")
            self._require_the_saved_run()  # in all but the weights, before those are fetched

    def start(self, model: Any) -> TrainState:
        settings, loss = self.settings, self.settings.loss
        if self.output is not None:
            self.identity |= weights_identity(model, self.saved)
            self._require_the_saved_run()
        if self.dpo_beta is not None:
            is_only_lora = settings.train == "lora" and not model.modules_to_save
            loss = partial(dpo_loss, beta=self.dpo_beta, reference=None if is_only_lora else model)
        optimizer = settings.make_optimizer(self.steps, model)
        if self.version == 1:  # a state such as Muon's is shaped like what its optimizer saw
            optimizer = OnStoredArrays.of(optimizer)
        state = TrainState.create(
            model,
            optimizer,
            loss=loss,
            **{
                name: getattr(settings, name)
                for name in ("train", "dtype", "rematerialize", "seed")
            },
        )
        if self.version == 1 and loss is not None:  # DPO's reference was the model without LoRA
            state = state.replace(loss=state.loss.replace(start=None))
        if self.output is not None:
            state, self.records = self.output.resume(state)
        return state

    def _require_the_saved_run(self) -> None:
        if self.output is not None and self.saved:
            self.output.check(comparable(self.identity, self.saved), self.saved)

    def finish(self, state: TrainState, base: Mapping[str, Any], merge: bool = False) -> Finetuned:
        """`base` names the base model, in the arguments of `save_lora`."""
        if (step := int(state.step)) > self.steps:
            raise JaxModelsError(f"The saved run has taken {step} steps, more than {self.steps}.")
        if step == self.steps:
            self._say(f"This run has already taken its {step} steps. Its result is saved again.")
        else:
            held, trained = len(self.held_out.examples), len(self.data.examples)
            resuming = f" Resuming after step {step}." if step else ""
            if self.version == 1:
                resuming += " It began under jaxmodels 0.1, and goes on by that release's rules."
            packed = f" packed into {self.data.rows} rows" if self.settings.packing else ""
            self._say(
                f"{self.steps} steps on {trained} examples{packed}, with {held} held out.{resuming}"
            )
            with deferring_interrupts(self.output is not None) as interrupts:
                state = self._train(state, step, interrupts)
        model = state.model
        special_ids = set(self.tokenizer.added_tokens_decoder)
        if generation_config := stopping_at(model, self.data.tokens.turn_ends, special_ids):
            model.generation_config = generation_config
        if may_be_binary(model) and not self.data.binary_labels and self.settings.loss is None:
            # As transformers records it. Otherwise its scores would go through a sigmoid.
            model.config = model.config.with_labels(model.config.labels, "regression")
        if self.output is not None:
            only_lora = self.settings.train == "lora" and not merge
            self.output.save_model(model, self.tokenizer, base if only_lora else None)
        return Finetuned(model, self.records)

    def _train(self, state: TrainState, done: int, interrupts: list[int]) -> TrainState:
        settings, rate = self.settings, self.settings.rate_at(self.steps)
        eval_every = settings.eval_every or self.data.steps_per_epoch
        if done == 0:
            self._evaluate(state, 0)
        batch = self.data.batch(done)
        with progress_bar("Training", self.steps, self.progress, " steps", done) as bar:
            for step in range(done + 1, self.steps + 1):
                began, tokens = time.perf_counter(), self.data.count_tokens(step - 1)
                state, metrics = train_step(state, batch, accumulate=settings.accumulate)
                batch = self.data.batch(step)  # while the devices work
                if not metrics.pop("finite"):
                    self._give_up(state, f"The loss or its gradient isn't finite at step {step}.")
                loss, speed = float(metrics["loss"]), tokens / (time.perf_counter() - began)
                record = {"step": step, "loss": loss} | {n: float(x) for n, x in metrics.items()}
                if settings.optimizer is None:
                    record["learning_rate"] = float(rate(step - 1))
                self._log(record | {"tokens_per_second": round(speed, 1)})
                bar.set_postfix_str(f"loss {loss:.4f}, {speed:,.0f} tokens/s", refresh=False)
                bar.update()

                if step % eval_every == 0 or step == self.steps:
                    self._evaluate(state, step)
                # No later step would notice what the last update did, unless rows are held out.
                is_last, untried = step == self.steps, not self.held_out.rows
                if is_last and not self._is_sound(state, try_last_batch=untried):
                    self._give_up(state, f"The model's numbers aren't finite after step {step}.")
                if any(from_every_host(len(interrupts))) if spans_hosts(self.mesh) else interrupts:
                    self._say(f"Stopping. {self._save(state)}The same command resumes the run.")
                    raise KeyboardInterrupt
                if step % settings.save_every == 0 or is_last:
                    self._save(state)
        return state

    def _evaluate(self, state: TrainState, step: int) -> None:
        if batches := range(self.held_out.steps_per_epoch):
            found = self._measure(state, map(self.held_out.batch, batches))
            if not math.isfinite(found["loss"]):
                self._give_up(state, f"The held-out loss isn't finite after step {step}.")
            self._log({"step": step} | {f"eval_{name}": value for name, value in found.items()})
            shown = ", ".join(f"{name} {value:.4f}" for name, value in found.items())
            self._say(f"Step {step}, held out: {shown}")

    def _measure(self, state: TrainState, batches: Iterable[Any]) -> dict[str, float]:
        return mean_metrics(state.model, batches, self.settings.accumulate, state.loss)

    def _is_sound(self, state: TrainState, *, try_last_batch: bool = True) -> bool:
        """Weights whose squares overflow may still give a finite loss, since norms then give 0."""
        if not _has_finite_norm(state.trainable):
            return False
        if not try_last_batch:
            return True
        return math.isfinite(self._measure(state, [self.data.batch(int(state.step) - 1)])["loss"])

    def _give_up(self, state: TrainState, reason: str) -> NoReturn:
        """A state that fails even on the batch that it was just trained on isn't kept."""
        kept = ""
        if self.output is not None and (step := int(state.step)):
            if self._is_sound(state):
                self._save(state)
            else:
                self.output.storage.discard(step)
            kept = self._saved()
        raise JaxModelsError(f"{reason} {kept}Try a lower learning rate.")

    def _save(self, state: TrainState) -> str:
        if self.output is not None:
            about = {"began": self.began.isoformat(), "version": self.version}
            self.output.save_state(state, self.identity | about)
        return self._saved()

    def _saved(self) -> str:
        if self.output is None or (step := self.output.storage.step) is None:
            return ""
        return f"The state after step {step} is saved in {self.output.folder}. "

    def _log(self, record: Record) -> None:
        self.records.append(record)
        if self.output is not None:
            self.output.log(record)
        if self.callback is not None and jax.process_index() == 0:
            self.callback(dict(record))

    def _say(self, message: str) -> None:
        if self.progress:
            with suppress(OSError):  # after a hangup there is no terminal, but a state to save
                say_beside_bars(message)


def _when_it_began(output: Output | None, mesh: Any) -> datetime:
    """Some chat templates write the date, which must be the same on every host and in a resume."""
    if output is not None and (began := output.began) is not None:
        return began
    now = datetime.now().timetuple()[:6]
    return datetime(*(from_every_host(now)[0] if spans_hosts(mesh) else now))


def _datasets(
    model: Any,
    tokenizer: Any,
    rows: Rows,
    eval_rows: Rows | None,
    settings: Settings,
    now: datetime,
    version: int,
) -> tuple[Dataset, Dataset]:
    """What is trained on, and what is held out. They are read together, to share one error."""
    count = 0

    def both() -> Iterator[tuple[str, Any]]:
        nonlocal count
        for row in rows:
            count += 1
            yield row
        yield from eval_rows or ()

    max_length = settings.max_length or (usual_length(model) if version == 1 else None)
    tokens = encode_rows(model, tokenizer, both(), max_length, now)
    usual = 0 if eval_rows is not None else min(0.05, 500 / max(count, 1))
    fraction = usual if settings.eval_fraction is None else settings.eval_fraction
    held = np.append(hold_out(count, fraction, settings.seed), np.ones(len(tokens) - count, bool))
    if held.all():
        raise JaxModelsError("There are no rows left to train on.")
    shared = (tokens, model, tokenizer, settings.batch_size)
    dataset = partial(
        Dataset,
        *shared,
        seed=settings.seed,
        packing=settings.packing,
        filler=not may_compare_rows(settings.loss),
        binary_labels=version > 1 and settings.loss is None and has_binary_labels(model, tokens),
    )
    return dataset(rows=~held), dataset(rows=held)


@jax.jit
def _has_finite_norm(weights: Any) -> jax.Array:
    return jnp.isfinite(optax.tree.norm(weights))
