"""A run's output folder: its states, its metrics and, in the end, its model."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import jax

from jaxmodels.checkpoints.bucket_staging import COMMIT
from jaxmodels.checkpoints.peft import save_lora
from jaxmodels.checkpoints.saving import MODEL_FILES, save
from jaxmodels.checkpoints.staging import MARKERS
from jaxmodels.checkpoints.writing import remove_model
from jaxmodels.errors import JaxModelsError
from jaxmodels.locations.bucket import BucketError
from jaxmodels.locations.locks import lock_at
from jaxmodels.locations.paths import Location, local_file, resolve
from jaxmodels.lora.adapt import lora_layers, merge_lora
from jaxmodels.sharding.hosts import on_first_host
from jaxmodels.training.metrics_file import MetricsFile, Record
from jaxmodels.training.state import TrainState
from jaxmodels.training.state_folders import ABOUT_FILE, saved_steps
from jaxmodels.training.storage import Storage

STATES, METRICS = "training-state", "metrics.jsonl"
_LOCK = ".jaxmodels-training"
_WHOLE_MODEL = ("config.json", *MODEL_FILES)
_ADAPTER = ("adapter_config.json", "adapter_model.safetensors")


class Output:
    """Closing it lets another run use the folder."""

    def __init__(self, folder: Location, mesh: Any) -> None:
        self.folder, self.mesh = resolve(folder), mesh
        self._metrics = MetricsFile(self.folder / METRICS)
        self._lock, self._is_claimed = lock_at(self.folder / _LOCK), False
        self._is_new = isinstance(self.folder, Path) and not os.path.lexists(self.folder)
        has_model = any((self.folder / name).is_file() for name in (*MARKERS, COMMIT))
        if has_model and not saved_steps(self.folder / STATES):
            raise JaxModelsError(
                f"{folder} holds a model that training would replace, and no run to resume. "
                "Choose another output folder."
            )
        try:
            on_first_host(mesh, self._claim)
            self.storage = Storage(self.folder / STATES, mesh)
        except (OSError, BucketError) as error:
            self.close()
            reason = f"{error.strerror}." if isinstance(error, OSError) else error
            raise JaxModelsError(f"{folder} can't be the output folder: {reason}") from None

    def _claim(self) -> None:
        self._is_claimed = self._lock.acquire(wait=False)
        if not self._is_claimed:
            raise JaxModelsError(f"Another run is writing to {self.folder}.")

    def _require_claim(self) -> None:
        on_first_host(self.mesh, self._lock.require_held)

    def close(self) -> None:
        if not self._is_claimed:
            return
        self._is_claimed = False
        with suppress(JaxModelsError):  # or it would hide the error that ended the run
            self._lock.require_held()
            self._metrics.flush()
        self._lock.release()
        if isinstance(self.folder, Path):
            with suppress(OSError):  # only empty folders go, as when the data was refused
                (self.folder / STATES).rmdir()
                if self._is_new:
                    self.folder.rmdir()

    @property
    def saved_run(self) -> dict[str, Any]:
        """What the newest state says about its run, if there is one."""
        return {} if self.storage.step is None else self.storage.about()["run"]

    @property
    def began(self) -> datetime | None:
        if self.storage.step is None:
            return None
        if began := self.saved_run.get("began"):
            return datetime.fromisoformat(began)
        # Release 0.1 kept no date, and this is the nearest to it.
        about = self.folder / STATES / str(self.storage.step) / ABOUT_FILE
        return datetime.fromtimestamp(local_file(about).stat().st_mtime)

    def check(self, run: Mapping[str, Any], stored: Mapping[str, Any]) -> None:
        """Refuse to resume the `stored` run if it was another in anything that `run` lists."""
        if problems := [
            f"the {name.removeprefix('all_')} differ"
            if name in ("data", "weights", "all_weights")
            else f"{name} was {stored.get(name)}, and is now {value}"
            for name, value in run.items()
            if stored.get(name) != value
        ]:
            raise JaxModelsError(
                f"{self.folder} holds a different run:",
                problems,
                "Repeat that run's command to resume it, or choose another output folder.",
            )

    def resume(self, state: TrainState) -> tuple[TrainState, list[Record]]:
        """The newest state, and the metrics up to it. Later ones are about to be measured again."""
        step = self.storage.step
        records = self._metrics.records_until(step) if step else []
        on_first_host(self.mesh, lambda: self._metrics.start_with(records))
        return state if step is None else self.storage.restore(state), records

    def log(self, record: Record) -> None:
        if jax.process_index() == 0:
            self._metrics.append(record)

    def save_state(self, state: TrainState, run: dict[str, Any]) -> None:
        self._require_claim()
        on_first_host(self.mesh, self._metrics.flush)  # first, so that no state is ahead of them
        try:
            self.storage.save(state, run)
        except JaxModelsError as error:
            # The system's reason is lost among a thousand characters of tensorstore's details.
            if code := re.search(r"os_error_code='(\d+)'", str(error)):
                raise JaxModelsError(
                    f"Saving to {self.folder} failed: {os.strerror(int(code[1]))}. "
                    "The earlier states are as they were."
                ) from error
            raise

    def save_model(self, model: Any, tokenizer: Any, base: Mapping[str, Any] | None) -> None:
        """With `base`, the arguments that name it for `save_lora`, only LoRA is saved."""
        self._require_claim()
        # This run's own earlier result, if it was of the other kind or a killed save set it aside.
        other_kind = _ADAPTER if base is None else _WHOLE_MODEL
        on_first_host(self.mesh, lambda: remove_model(self.folder, other_kind))
        if base is not None:
            save_lora(model, str(self.folder), tokenizer=tokenizer, **base)
        else:
            whole = merge_lora(model) if lora_layers(model) else model
            save(whole, str(self.folder), tokenizer=tokenizer, progress=False)
