"""Training state, in a form that opens on any mesh.

Each saved step has `arrays`, as they are on the devices, and `about`, a JSON file. That has the
format's version, the settings of the run, and where each true tensor lies in the padded and fused
arrays.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from jaxmodels.errors import JaxModelsError
from jaxmodels.locations.bucket import BucketError
from jaxmodels.locations.paths import AnyPath
from jaxmodels.sharding.parameters import dotted, named_params, with_value
from jaxmodels.sharding.tensors import Tensor, fill, named_parts
from jaxmodels.training.state import TrainState, changing, mirrored_param
from jaxmodels.training.state_folders import open_states

FORMAT_VERSION = 1


class Storage:
    """The two newest states of one run. A save that is cut short leaves no trace in them."""

    def __init__(self, folder: AnyPath, mesh: Any) -> None:
        self._states = open_states(folder, mesh)
        self.folder = self._states.folder

    @property
    def step(self) -> int | None:
        return self._states.newest()

    def save(self, state: TrainState, run: dict[str, Any]) -> None:
        if (step := int(state.step)) == self.step:
            return
        arrays, params = _arrays(state)
        shapes = {path: list(array.shape) for path, array in arrays.items()}
        about = {"format": FORMAT_VERSION, "run": run, "shapes": shapes, "tensors": _places(params)}
        try:
            self._states.write(step, arrays, about)
        except (OSError, ValueError) as error:
            raise JaxModelsError(
                f"Saving to {self.folder} failed, and left the earlier states as they were: {error}"
            ) from error

    def discard(self, step: int) -> None:
        if step == self.step:
            self._states.delete(step)

    def about(self) -> dict[str, Any]:
        with self._reading() as step:
            about = self._states.read_about(step)
        if about.get("format") != FORMAT_VERSION:
            raise JaxModelsError(
                f"{self.folder} is in format {about.get('format')}, of a newer jaxmodels: upgrade."
            )
        return about

    def restore(self, like: TrainState) -> TrainState:
        """The newest state, laid out as `like` is. That is consumed, to make room."""
        about, (arrays, params) = self.about(), _arrays(like)
        specs = {
            n: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding)
            for n, x in arrays.items()
        }
        others = {n: list(x.shape) for n, x in arrays.items() if n not in params}
        wanted = {name for path, param in params.items() for name in named_parts(path, param)}
        if wanted != {*about["tensors"]} or any(
            about["shapes"].get(n) != s for n, s in others.items()
        ):
            raise JaxModelsError(
                f"{self.folder} holds the state of another optimizer or other weights. One "
                "whose state isn't shaped like the weights can resume only on the same mesh."
            )
        for array in arrays.values():
            array.delete()
        shapes = {name: list(spec.shape) for name, spec in specs.items()}
        if about["shapes"] == shapes and about["tensors"] == _places(params):
            how = ocp.checkpoint_utils.construct_restore_args(specs)
            found = self._read_arrays(ocp.args.PyTreeRestore(specs, restore_args=how))
        else:
            found = self._relaid(about, specs, params)
        structure = jax.tree.structure(changing(like))
        return jax.tree.unflatten(structure, [found[name] for name in specs]).replace(
            frozen=like.frozen, loss=like.loss
        )

    def _relaid(self, about: dict[str, Any], specs: dict, params: dict) -> dict[str, jax.Array]:
        """For a mesh that pads or fuses in another way, through the host's memory."""
        how = {name: ocp.RestoreArgs(restore_type=np.ndarray) for name in about["shapes"]}
        host = self._read_arrays(ocp.args.PyTreeRestore(restore_args=how))
        tensors = {}
        for name, place in about["tensors"].items():
            view = host[place["array"]][tuple(slice(*span) for span in place["region"])]
            tensors[name] = Tensor(view.shape, view.dtype, partial(np.asarray, view))
        filled = fill(
            {name: with_value(param, specs[name]) for name, param in params.items()}, tensors
        )
        return {
            name: filled[name][...] if name in params else jax.device_put(host[name], spec.sharding)
            for name, spec in specs.items()
        }

    def _read_arrays(self, how: ocp.args.PyTreeRestore) -> dict[str, Any]:
        with self._reading() as step:
            return self._states.read_arrays(step, how)

    @contextmanager
    def _reading(self) -> Iterator[int]:
        """Yield the newest step."""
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


def _places(params: dict[str, Any]) -> dict[str, Any]:
    return {
        name: {"array": path, "region": [[span.start, span.stop] for span in part.region]}
        for path, param in params.items()
        for name, part in named_parts(path, param).items()
    }


def _arrays(state: TrainState) -> tuple[dict[str, jax.Array], dict[str, Any]]:
    """All that changes in training, and for each array that mirrors a parameter, that parameter."""
    leaves = jax.tree.leaves_with_path(changing(state))
    declared, layout = named_params(state.frozen), state.frozen.layout
    params = {dotted(path): mirrored_param(declared, path, x, layout) for path, x in leaves}
    arrays = {dotted(path): x for path, x in leaves}
    return arrays, {name: param for name, param in params.items() if param is not None}
