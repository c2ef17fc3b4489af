"""A run's output folder: its states, its metrics and, in the end, its model."""

import os
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import jax

from jaxmodels.checkpoints.bucket_staging import COMMIT
from jaxmodels.checkpoints.migrations import RunRules
from jaxmodels.checkpoints.peft import save_lora
from jaxmodels.checkpoints.saving import MODEL_FILES, save
from jaxmodels.checkpoints.staging import MARKERS
from jaxmodels.checkpoints.writing import remove_model
from jaxmodels.errors import JaxModelsError, JsonObject
from jaxmodels.locations.bucket import BucketError
from jaxmodels.locations.locks import lock_at
from jaxmodels.locations.paths import Location, resolve
from jaxmodels.lora.adapt import lora_layers, merge_lora
from jaxmodels.modeling.base import Model
from jaxmodels.sharding.axes import AnyMesh
from jaxmodels.sharding.hosts import on_first_host
from jaxmodels.training.identity import Identity, differences
from jaxmodels.training.metrics_file import MetricsFile
from jaxmodels.training.model_source import BaseName
from jaxmodels.training.reporting import Record
from jaxmodels.training.state import TrainState
from jaxmodels.training.state_folders import saved_steps
from jaxmodels.training.storage import StateStorage

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_STATES = "training-state"
_METRICS = "metrics.jsonl"
_SAMPLES = "completions.jsonl"
_LOCK = ".jaxmodels-training"
_WHOLE_MODEL_FILES = ("config.json", *MODEL_FILES)
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")


class OutputFolder:
    """Making one locks the folder, and closing it lets another run use it.

    On several hosts, every host makes every call, and the first one writes what isn't sharded.
    """

    def __init__(self, location: Location, mesh: AnyMesh | None) -> None:
        self.path = resolve(location)
        self._mesh = mesh
        self._metrics = MetricsFile(self.path / _METRICS)
        self._samples = MetricsFile(self.path / _SAMPLES)
        self._identity: Identity = {}
        self._lock = lock_at(self.path / _LOCK)
        self._is_locked = False
        self._is_new = isinstance(self.path, Path) and not os.path.lexists(self.path)

        has_model = any((self.path / name).is_file() for name in (*MARKERS, COMMIT))
        if has_model and not saved_steps(self.path / _STATES):
            raise JaxModelsError(
                f"{location} holds a model that training would replace, and no run to resume. "
                "Choose another output folder."
            )
        try:
            on_first_host(mesh, self._acquire_lock)
            self._storage = StateStorage(self.path / _STATES, mesh)
        except (OSError, BucketError) as error:
            self.close()
            reason = f"{error.strerror}." if isinstance(error, OSError) else error
            raise JaxModelsError(f"{location} can't be the output folder: {reason}") from None

    def close(self) -> None:
        if not self._is_locked:
            return
        self._is_locked = False
        with suppress(JaxModelsError):  # or it would hide the error that ended the run
            self._lock.require_held()
            self._flush()
        self._lock.release()
        if isinstance(self.path, Path):
            with suppress(OSError):  # only empty folders go, as when the data was refused
                (self.path / _STATES).rmdir()
                if self._is_new:
                    self.path.rmdir()

    # Resuming.

    @property
    def saved_step(self) -> int | None:
        """That of the newest state, if there is one."""
        return self._storage.step

    @cached_property
    def saved_run(self) -> Identity | None:
        """The identity, `version` and date `began` of the run that was found here, if any."""
        return None if self.saved_step is None else self._storage.read_run()

    def identify(self, identity: Identity) -> None:
        """Add to what is known of the present run, and refuse to resume any other."""
        self._identity |= identity
        if self.saved_run is None:
            return
        if problems := differences(self._identity, self.saved_run):
            raise JaxModelsError(
                f"{self.path} holds a different run:",
                problems,
                "Repeat that run's command to resume it, or choose another output folder.",
            )

    def resume(self, state: TrainState, *, has_samples: bool) -> tuple[TrainState, list[Record]]:
        """The newest state, or else `state`, and the metrics up to it. Later ones are dropped."""
        step = self.saved_step
        records = self._metrics.records_until(step) if step else []
        on_first_host(self._mesh, lambda: self._metrics.start_with(records))
        if has_samples:
            samples = self._samples.records_until(step) if step else []
            on_first_host(self._mesh, lambda: self._samples.start_with(samples))
        if step is not None:
            state = self._storage.restore(state)
        return state, records

    # During training.

    def log(self, record: Record) -> None:
        if jax.process_index() == 0:
            self._metrics.append(record)

    def log_sample(self, sample: JsonObject) -> None:
        if jax.process_index() == 0:
            self._samples.append(sample)

    def save_state(self, state: TrainState, rules: RunRules, began: datetime) -> None:
        self._require_lock()
        on_first_host(self._mesh, self._flush)  # first, so that no state is ahead of them
        run = self._identity | {"began": began.isoformat(), "version": rules.version}
        self._storage.save(state, run)

    def discard_state(self, step: int) -> None:
        self._storage.discard(step)

    # The result.

    def save_adapter(
        self, model: Model, tokenizer: "PreTrainedTokenizerBase", base_name: BaseName
    ) -> None:
        self._remove_earlier_result(_WHOLE_MODEL_FILES)
        base_model, revision = base_name
        save_lora(
            model, str(self.path), tokenizer=tokenizer, base_model=base_model, revision=revision
        )

    def save_whole_model(self, model: Model, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._remove_earlier_result(_ADAPTER_FILES)
        if lora_layers(model):
            model = merge_lora(model)
        save(model, str(self.path), tokenizer=tokenizer, progress=False)

    def _remove_earlier_result(self, files: tuple[str, ...]) -> None:
        """This run's own, if it was of the other kind, or if a killed save set it aside."""
        self._require_lock()
        on_first_host(self._mesh, lambda: remove_model(self.path, files))

    def _flush(self) -> None:
        self._metrics.flush()
        self._samples.flush()

    def _acquire_lock(self) -> None:
        self._is_locked = self._lock.acquire(wait=False)
        if not self._is_locked:
            raise JaxModelsError(f"Another run is writing to {self.path}.")

    def _require_lock(self) -> None:
        on_first_host(self._mesh, self._lock.require_held)
