"""Where a run's states lie: a numbered folder for each of the two newest, written by orbax.

Each has `arrays` and `about`, a JSON file. The folders are the same on a disk and in a bucket, so
a run that is copied from one to the other resumes there. A save that is cut short leaves no state.
"""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from jaxmodels.errors import JsonObject
from jaxmodels.locations.bucket import BucketPath
from jaxmodels.locations.paths import AnyPath
from jaxmodels.sharding.axes import AnyMesh
from jaxmodels.sharding.hosts import on_first_host, spans_hosts, to_host

StoredArrays = dict[str, Any]  # by their paths in a state, on the devices or on the host

_STATES_KEPT = 2
ABOUT_FILE = "about/metadata"  # where orbax puts the JSON


class DiskStates:
    """Each host writes its own shards, and orbax renames the folder once it is whole."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        options = ocp.CheckpointManagerOptions(
            max_to_keep=_STATES_KEPT, cleanup_tmp_directories=True, enable_async_checkpointing=False
        )
        self._manager = ocp.CheckpointManager(self.folder, options=options)

    def newest(self) -> int | None:
        return self._manager.latest_step()

    def write(self, step: int, arrays: dict[str, jax.Array], about: JsonObject) -> None:
        self._manager.save(step, args=_save_args(arrays, about), force=True)

    def read_about(self, step: int) -> JsonObject:
        return json.loads((self.folder / str(step) / ABOUT_FILE).read_bytes())

    def read_arrays(self, step: int, request: ocp.args.PyTreeRestore) -> StoredArrays:
        return self._manager.restore(step, args=ocp.args.Composite(arrays=request))["arrays"]

    def delete(self, step: int) -> None:
        self._manager.delete(step)


class BucketStates:
    """orbax sees only a temporary folder, so that one client, with one setup, reaches the bucket.

    A state counts once it has its `about`, which is uploaded last and deleted first.
    """

    def __init__(self, folder: BucketPath, mesh: AnyMesh | None) -> None:
        self.folder = folder
        self.mesh = mesh
        self._steps = saved_steps(folder)

    def newest(self) -> int | None:
        return max(self._steps, default=None)

    def write(self, step: int, arrays: dict[str, jax.Array], about: JsonObject) -> None:
        gathered = _gathered_on_first_host(arrays) if spans_hosts(self.mesh) else arrays
        on_first_host(self.mesh, lambda: self._upload(step, gathered, about))
        self._keep([*self._steps, step][-_STATES_KEPT:])

    def read_about(self, step: int) -> JsonObject:
        return json.loads((self.folder / str(step) / ABOUT_FILE).read_bytes())

    def read_arrays(self, step: int, request: ocp.args.PyTreeRestore) -> StoredArrays:
        source = self.folder / str(step)
        with TemporaryDirectory() as scratch:
            for name in source.files():
                (source / name).download(Path(scratch, str(step), name))
            items = ocp.args.Composite(arrays=request)
            return _manager_for_this_host(scratch).restore(step, args=items)["arrays"]

    def delete(self, step: int) -> None:
        self._keep([kept for kept in self._steps if kept != step])

    def _upload(self, step: int, arrays: StoredArrays, about: JsonObject) -> None:
        target = self.folder / str(step)
        target.remove_folder()  # what a killed save left
        with TemporaryDirectory() as scratch:
            _manager_for_this_host(scratch).save(step, args=_save_args(arrays, about), force=True)
            source = Path(scratch, str(step))
            names = [p.relative_to(source).as_posix() for p in source.rglob("*") if p.is_file()]
            for name in sorted(names, key=lambda name: name == ABOUT_FILE):
                (target / name).upload(source / name)

    def _keep(self, steps: list[int]) -> None:
        """Delete the other states, whole or not."""

        def delete_others() -> None:
            abouts_first = sorted(self.folder.files(), key=lambda n: not n.endswith(ABOUT_FILE))
            for name in abouts_first:
                step = name.partition("/")[0]
                if step.isdecimal() and int(step) not in steps:
                    (self.folder / name).unlink()

        self._steps = steps
        on_first_host(self.mesh, delete_others)


def open_states(folder: AnyPath, mesh: AnyMesh | None) -> DiskStates | BucketStates:
    return BucketStates(folder, mesh) if isinstance(folder, BucketPath) else DiskStates(folder)


def saved_steps(folder: AnyPath) -> list[int]:
    """Those of the whole states, in order. It changes nothing."""
    if isinstance(folder, BucketPath):
        paths = (name.partition("/") for name in folder.files(depth=3))
        names = [name for name, _, inside in paths if inside == ABOUT_FILE]
    else:
        names = [path.name for path in folder.glob("*")]
    return sorted(int(name) for name in names if name.isdecimal())


def _save_args(arrays: StoredArrays, about: JsonObject) -> ocp.args.Composite:
    return ocp.args.Composite(arrays=ocp.args.PyTreeSave(arrays), about=ocp.args.JsonSave(about))


def _gathered_on_first_host(arrays: dict[str, jax.Array]) -> dict[str, np.ndarray]:
    """The hosts have no folder in common. All help to gather each array, and the first keeps it."""
    gathered = ((name, to_host(array)) for name, array in arrays.items())
    return {name: array for name, array in gathered if jax.process_index() == 0}


def _manager_for_this_host(folder: str) -> ocp.CheckpointManager:
    """One that doesn't wait for the other hosts."""
    host = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(
        primary_host=host, active_processes={host}, barrier_sync_key_prefix=f"host{host}"
    )
    options = ocp.CheckpointManagerOptions(
        create=False, enable_async_checkpointing=False, multiprocessing_options=alone
    )
    return ocp.CheckpointManager(Path(folder).resolve(), options=options)
