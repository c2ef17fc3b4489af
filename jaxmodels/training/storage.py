"""Saving and restoring a `TrainState`, in a format that opens on any mesh.

Each saved step has `arrays`, as they are on the devices, and `about`, a JSON file with:

    format    the version of this format
    run       the run's identity
    shapes    of each array
    tensors   where each unpadded tensor lies in the padded and fused arrays
"""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import jax
import numpy as np
import orbax.checkpoint as ocp
from flax import nnx

from jaxmodels.checkpoints.migrations import migrate_run
from jaxmodels.errors import JaxModelsError, JsonObject
from jaxmodels.locations.bucket import BucketError
from jaxmodels.locations.paths import AnyPath
from jaxmodels.sharding.axes import AnyMesh
from jaxmodels.sharding.parameters import dotted, named_params, with_value
from jaxmodels.sharding.tensors import Tensor, fill, named_parts
from jaxmodels.training.state import TrainState, changing_part, mirrored_param
from jaxmodels.training.state_folders import ABOUT_FILE, StoredArrays, open_states

FORMAT_VERSION = 1


class _FlatState:
    """All that changes in training, by the arrays' paths in the state.

    Attributes:
        arrays: In pytree order.
        params: For each array that mirrors a parameter, such as a moment, that parameter.
    """

    def __init__(self, state: TrainState) -> None:
        self.arrays: dict[str, jax.Array] = {}
        self.params: dict[str, nnx.Param] = {}
        model_params = named_params(state.frozen)
        for path, array in jax.tree.leaves_with_path(changing_part(state)):
            self.arrays[dotted(path)] = array
            param = mirrored_param(model_params, path, array, state.frozen.layout)
            if param is not None:
                self.params[dotted(path)] = param

    def shapes(self) -> dict[str, list[int]]:
        return {path: list(array.shape) for path, array in self.arrays.items()}

    def tensors(self) -> JsonObject:
        return {
            name: {"array": path, "region": [[span.start, span.stop] for span in part.region]}
            for path, param in self.params.items()
            for name, part in named_parts(path, param).items()
        }


class StateStorage:
    """The two newest states of one run. A save that is cut short leaves no trace in them."""

    def __init__(self, folder: AnyPath, mesh: AnyMesh | None) -> None:
        self._states = open_states(folder, mesh)
        self.folder = self._states.folder

    @property
    def step(self) -> int | None:
        """That of the newest state, if there is one."""
        return self._states.newest()

    def save(self, state: TrainState, run: JsonObject) -> None:
        step = int(state.step)
        if step == self.step:
            return
        flat = _FlatState(state)
        about = {
            "format": FORMAT_VERSION,
            "run": run,
            "shapes": flat.shapes(),
            "tensors": flat.tensors(),
        }
        try:
            self._states.write(step, flat.arrays, about)
        except (OSError, ValueError) as error:
            raise JaxModelsError(
                f"Saving to {self.folder} failed: {_reason_for(error)}. "
                "The earlier states are as they were."
            ) from error

    def discard(self, step: int) -> None:
        if step == self.step:
            self._states.delete(step)

    def read_run(self) -> JsonObject:
        """What the newest state says of its run, as this release would have said it."""
        return migrate_run(self._read_about()["run"], self.folder / str(self.step) / ABOUT_FILE)

    def restore(self, like: TrainState) -> TrainState:
        """The newest state, laid out as `like` is. That is consumed, to make room."""
        about = self._read_about()
        flat = _FlatState(like)
        self._require_same_contents(about, flat)
        is_laid_out_alike = about["shapes"] == flat.shapes() and about["tensors"] == flat.tensors()

        targets = {}
        for path, array in flat.arrays.items():
            targets[path] = jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)
            array.delete()
        if is_laid_out_alike:
            restore_args = ocp.checkpoint_utils.construct_restore_args(targets)
            arrays = self._read_arrays(ocp.args.PyTreeRestore(targets, restore_args=restore_args))
        else:
            arrays = self._read_for_another_layout(about, targets, flat.params)

        structure = jax.tree.structure(changing_part(like))
        restored = jax.tree.unflatten(structure, [arrays[path] for path in targets])
        return restored.replace(frozen=like.frozen, objective=like.objective)

    def _require_same_contents(self, about: JsonObject, flat: _FlatState) -> None:
        """What mirrors a parameter can be laid out anew. Anything else must keep its shape."""
        has_same_tensors = about["tensors"].keys() == flat.tensors().keys()
        has_same_others = all(
            about["shapes"].get(path) == shape
            for path, shape in flat.shapes().items()
            if path not in flat.params
        )
        if not (has_same_tensors and has_same_others):
            raise JaxModelsError(
                f"{self.folder} holds the state of another optimizer or other weights. One "
                "whose state isn't shaped like the weights can resume only on the same mesh."
            )

    def _read_for_another_layout(
        self,
        about: JsonObject,
        targets: Mapping[str, jax.ShapeDtypeStruct],
        params: Mapping[str, nnx.Param],
    ) -> StoredArrays:
        """For a mesh that pads or fuses in another way, through the host's memory."""
        as_numpy = {path: ocp.RestoreArgs(restore_type=np.ndarray) for path in about["shapes"]}
        on_host = self._read_arrays(ocp.args.PyTreeRestore(restore_args=as_numpy))
        tensors = {}
        for name, place in about["tensors"].items():
            region = tuple(slice(start, stop) for start, stop in place["region"])
            view = on_host[place["array"]][region]
            tensors[name] = Tensor(view.shape, view.dtype, partial(np.asarray, view))

        abstract = {path: with_value(param, targets[path]) for path, param in params.items()}
        arrays: StoredArrays = {path: param[...] for path, param in fill(abstract, tensors).items()}
        for path, target in targets.items():
            if path not in params:
                arrays[path] = jax.device_put(on_host[path], target.sharding)
        return arrays

    def _read_about(self) -> JsonObject:
        with self._reading_newest() as step:
            about = self._states.read_about(step)
        if about.get("format") != FORMAT_VERSION:
            raise JaxModelsError(
                f"{self.folder} is in format {about.get('format')}, of a newer jaxmodels: upgrade."
            )
        return about

    def _read_arrays(self, request: ocp.args.PyTreeRestore) -> StoredArrays:
        with self._reading_newest() as step:
            return self._states.read_arrays(step, request)

    @contextmanager
    def _reading_newest(self) -> Iterator[int]:
        """Yield the newest step, and turn a failure to read it into advice."""
        assert self.step is not None
        try:
            yield self.step
        except BucketError:  # the state may well be whole
            raise
        except Exception as error:  # orbax and tensorstore raise many kinds
            raise JaxModelsError(
                f"{self.folder / str(self.step)} is damaged ({error!s:.200}). "
                "Delete it to go on from the state before."
            ) from error


def _reason_for(error: Exception) -> str:
    """The system's reason, which tensorstore buries among a thousand characters of details."""
    if code := re.search(r"os_error_code='(\d+)'", str(error)):
        return os.strerror(int(code[1]))
    return str(error).removesuffix(".")
