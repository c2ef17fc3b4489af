"""Between our tensors and the fused, interleaved, transposed or stacked ones that files hold.

Each of ours is a NumPy view of a file's tensor. Loading reads through that view, so a mapped file
is still read slice by slice, and saving writes through it.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import jax
import numpy as np

from jaxmodels.errors import JaxModelsError, unknown
from jaxmodels.modeling.names import CheckpointNames
from jaxmodels.quantization.tensor import Arrays, QuantizedTensor, can_fuse
from jaxmodels.sharding.parameters import Part, named_params
from jaxmodels.sharding.tensors import Tensor, named_parts

View = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class FileTensor:
    shape: tuple[int, ...]
    members: Mapping[str, tuple[Part, View]]  # our tensors in it, by their paths

    @property
    def is_plain(self) -> bool:
        """Whether it is one of our tensors just as it is."""
        return all(view is _whole for _, view in self.members.values())

    def split(self, stored: Tensor) -> dict[str, Tensor]:
        """Our tensors, from the one that a file has."""
        return {
            path: stored.part(part.file_shape, view) for path, (part, view) in self.members.items()
        }

    def join(self, ours: Mapping[str, Tensor]) -> Tensor:
        """The tensor to write, from those of a model."""
        if self.is_plain:
            return ours[next(iter(self.members))]
        dtype = jax.dtypes.result_type(*(ours[path].dtype for path in self.members))

        def read() -> np.ndarray:
            array = np.empty(self.shape, dtype)
            for path, (_, view) in self.members.items():
                view(array)[...] = ours[path].read().reshape(view(array).shape)
            return array

        return Tensor(self.shape, dtype, read)

    def join_codes(self, ours: Mapping[str, Any]) -> QuantizedTensor:
        """The same, for quantized tensors of one scheme, which stay encoded."""
        first = ours[next(iter(self.members))]

        def by_output() -> Arrays:
            arrays: Arrays = {}
            for path, (_, view) in self.members.items():
                for name, rows in ours[path].by_output().items():
                    whole = np.empty((self.shape[0], rows.shape[1]), rows.dtype)
                    own = view(arrays.setdefault(name, whole))
                    own[...] = rows.reshape(own.shape)
            return arrays

        if self.is_plain:
            return first
        if not can_fuse([ours[path] for path in self.members]):
            raise JaxModelsError(
                f"{', '.join(self.members)} are one tensor in files, but are quantized in "
                "different ways. Make them one fused jm.Linear."
            )
        return QuantizedTensor.of(self.shape, first.scheme, by_output, first.by_input, first.dtype)

    def seen_through(self, outer: View) -> dict[str, tuple[Part, View]]:
        """The members, for a larger array of which this is the view `outer`."""
        return {
            path: (part, partial(_compose, view, outer))
            for path, (part, view) in self.members.items()
        }


def file_layout(
    module: Any, names: CheckpointNames, quantized: Collection[str] = ()
) -> dict[str, FileTensor]:
    """The tensors that a checkpoint of `module` holds, by their names there.

    Those with the plain names in `quantized` are never transposed or stacked.
    """
    places: dict[str, list[tuple[int, str, Part]]] = defaultdict(list)
    for param_path, param in named_params(module).items():
        for path, part in named_parts(param_path, param).items():
            name, order = names.place(path)
            places[name].append((order, path, part))

    layout, by_rows = {}, {}
    for name, members in places.items():
        *_, owner, leaf = ["", *name.split(".")]
        tensor = _fused(
            {path: part for _, path, part in sorted(members)}, owner in names.interleaved
        )
        if names.plain(name) in quantized:
            by_rows[name] = tensor
            continue
        if owner in names.transposed and leaf == "weight":
            tensor = FileTensor(tensor.shape[::-1], tensor.seen_through(np.transpose))
        layout[name] = tensor
    modules = {f".{name}".split(".")[-2] for name in (*places, names.head)}
    for stray in {*names.transposed} - modules:  # a square matrix would load untransposed
        raise JaxModelsError(unknown("The transposed module", stray, sorted(modules)))
    for owner in names.stacked:
        layout = _stacked(layout, owner)
    return layout | by_rows


def _fused(parts: Mapping[str, Part], interleaved: bool) -> FileTensor:
    (path, first), *others = parts.items()
    if not others:
        return FileTensor(first.file_shape, {path: (first, _whole)})
    turns = first.in_its_module.shape[0] if interleaved else 1
    edges = [0, *accumulate(part.file_shape[0] // turns for part in parts.values())]

    def view(start: int, stop: int, array: np.ndarray) -> np.ndarray:
        return array.reshape(turns, -1, *array.shape[1:])[:, start:stop]

    spans = zip(parts.items(), edges, edges[1:], strict=False)
    members = {path: (part, partial(view, start, stop)) for (path, part), start, stop in spans}
    return FileTensor((turns * edges[-1], *first.file_shape[1:]), members)


def _stacked(layout: Mapping[str, FileTensor], owner: str) -> dict[str, FileTensor]:
    result: dict[str, FileTensor] = {}
    stacks: dict[str, dict[int, FileTensor]] = defaultdict(dict)
    for name, tensor in layout.items():
        if found := re.fullmatch(rf"((?:.*\.)?{re.escape(owner)})\.(\d+)(\..*)", name):
            stacks[found[1] + found[3]][int(found[2])] = tensor
        else:
            result[name] = tensor
    for name, numbered in stacks.items():
        entries = [numbered[number] for number in sorted(numbered)]
        views = (each.seen_through(partial(_entry, i)) for i, each in enumerate(entries))
        members = {path: member for each in views for path, member in each.items()}
        result[name] = FileTensor((len(entries), *entries[0].shape), members)
    return result


def _whole(array: np.ndarray) -> np.ndarray:
    return array


def _entry(index: int, array: np.ndarray) -> np.ndarray:
    return array[index]


def _compose(inner: View, outer: View, array: np.ndarray) -> np.ndarray:
    return inner(outer(array))
