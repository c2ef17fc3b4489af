"""Between a model's tensors and the fused, interleaved, transposed or stacked ones in files.

Each of the model's is a NumPy view of a file's tensor. Loading reads through that view, so a
mapped file is still read slice by slice, and saving writes through it.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx

from jaxmodels.errors import JaxModelsError, unknown
from jaxmodels.modeling.names import CheckpointNames
from jaxmodels.quantization.tensor import Arrays, QuantizedTensor, can_fuse
from jaxmodels.sharding.parameters import Part, named_params
from jaxmodels.sharding.tensors import Tensor, named_parts

View = Callable[[np.ndarray], np.ndarray]


class Member(NamedTuple):
    """One of the model's tensors within a file's."""

    part: Part
    view: View  # from the file's array to this tensor's share of it


@dataclass(frozen=True)
class FileTensor:
    shape: tuple[int, ...]
    members: Mapping[str, Member]  # by their paths in the model

    @property
    def is_plain(self) -> bool:
        """Whether it is one of the model's tensors just as it is."""
        return all(member.view is _whole for member in self.members.values())

    def split(self, stored: Tensor) -> dict[str, Tensor]:
        """The model's tensors, from the one that a file has."""
        return {
            path: stored.part(part.file_shape, view) for path, (part, view) in self.members.items()
        }

    def join(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """The tensor to write, from the model's `tensors`."""
        if self.is_plain:
            (path,) = self.members
            return tensors[path]
        dtype = jax.dtypes.result_type(*(tensors[path].dtype for path in self.members))

        def read() -> np.ndarray:
            array = np.empty(self.shape, dtype)
            for path, member in self.members.items():
                _write_through(member.view, array, tensors[path].read())
            return array

        return Tensor(self.shape, dtype, read)

    def join_codes(self, tensors: Mapping[str, Tensor]) -> QuantizedTensor:
        """The same, for quantized tensors of one scheme, which stay encoded."""
        quantized = [tensors[path] for path in self.members]
        members = [tensor for tensor in quantized if isinstance(tensor, QuantizedTensor)]
        if len(members) < len(quantized) or not (self.is_plain or can_fuse(members)):
            raise JaxModelsError(
                f"{', '.join(self.members)} are one tensor in files, but are quantized in "
                "different ways. Make them one fused jm.Linear."
            )
        first = members[0]
        if self.is_plain:
            return first

        def by_output() -> Arrays:
            arrays: Arrays = {}
            for tensor, member in zip(members, self.members.values(), strict=True):
                for name, rows in tensor.by_output().items():
                    if name not in arrays:
                        arrays[name] = np.empty((self.shape[0], rows.shape[1]), rows.dtype)
                    _write_through(member.view, arrays[name], rows)
            return arrays

        return QuantizedTensor.of(self.shape, first.scheme, by_output, first.by_input, first.dtype)

    def members_within(self, outer: View) -> dict[str, Member]:
        """The members, for another array of which this tensor is the view `outer`."""
        return {
            path: Member(part, partial(_compose, view, outer))
            for path, (part, view) in self.members.items()
        }


def file_layout(
    module: nnx.Module, names: CheckpointNames, quantized: Collection[str] = ()
) -> dict[str, FileTensor]:
    """The tensors that a checkpoint of `module` holds, by their names there.

    Those whose plain names are in `quantized` are never transposed or stacked.
    """
    parts_by_name = _parts_by_file_name(module, names)
    _require_transposed_modules_exist(names, parts_by_name)

    layout, quantized_layout = {}, {}
    for name, parts in parts_by_name.items():
        owner = _module_name(name)
        tensor = _fused(parts, is_interleaved=owner in names.interleaved)
        if names.plain(name) in quantized:
            quantized_layout[name] = tensor
        elif owner in names.transposed and name.endswith(".weight"):
            layout[name] = FileTensor(tensor.shape[::-1], tensor.members_within(np.transpose))
        else:
            layout[name] = tensor
    for owner in names.stacked:
        layout = _stacked(layout, owner)
    return {names.final_name(name): tensor for name, tensor in (layout | quantized_layout).items()}


def _parts_by_file_name(module: nnx.Module, names: CheckpointNames) -> dict[str, dict[str, Part]]:
    """For each tensor in files, the model's tensors in it, in order and by their paths."""
    places: dict[str, list[tuple[int, str, Part]]] = defaultdict(list)
    for param_path, param in named_params(module).items():
        for path, part in named_parts(param_path, param).items():
            name, order = names.place(path)
            places[name].append((order, path, part))
    return {name: {path: part for _, path, part in sorted(places[name])} for name in places}


def _require_transposed_modules_exist(names: CheckpointNames, in_files: Collection[str]) -> None:
    """After a typo there, a square matrix would load untransposed."""
    modules = {_module_name(name) for name in (*in_files, names.head)}
    for module in names.transposed:
        if module not in modules:
            raise JaxModelsError(unknown("The transposed module", module, sorted(modules)))


def _module_name(tensor_name: str) -> str:
    """As "qkv" for "layers.0.qkv.weight"."""
    module_path, _, _ = tensor_name.rpartition(".")
    return module_path.rpartition(".")[2]


def _fused(parts: Mapping[str, Part], is_interleaved: bool) -> FileTensor:
    """One tensor in which the rows of `parts` follow one another, or take turns."""
    first_path, first = next(iter(parts.items()))
    if len(parts) == 1:
        return FileTensor(first.file_shape, {first_path: Member(first, _whole)})
    turns = first.in_its_module.shape[0] if is_interleaved else 1
    members = {}
    rows_in_a_turn = 0
    for path, part in parts.items():
        rows = slice(rows_in_a_turn, rows_in_a_turn + part.file_shape[0] // turns)
        members[path] = Member(part, partial(_rows_of_each_turn, turns, rows))
        rows_in_a_turn = rows.stop
    return FileTensor((turns * rows_in_a_turn, *first.file_shape[1:]), members)


def _stacked(layout: Mapping[str, FileTensor], owner: str) -> dict[str, FileTensor]:
    """`layout` with one tensor `owner.x` in place of `owner.0.x`, `owner.1.x` and so on."""
    pattern = re.compile(rf"(?P<list>(.*\.)?{re.escape(owner)})\.(?P<number>\d+)(?P<rest>\..*)")
    result: dict[str, FileTensor] = {}
    stacks: dict[str, dict[int, FileTensor]] = defaultdict(dict)
    for name, tensor in layout.items():
        match = pattern.fullmatch(name)
        if match is None:
            result[name] = tensor
        else:
            stacks[match["list"] + match["rest"]][int(match["number"])] = tensor

    for name, by_number in stacks.items():
        entries = [by_number[number] for number in sorted(by_number)]
        members: dict[str, Member] = {}
        for index, entry in enumerate(entries):
            members |= entry.members_within(partial(_entry, index))
        result[name] = FileTensor((len(entries), *entries[0].shape), members)
    return result


def _write_through(view: View, array: np.ndarray, values: np.ndarray) -> None:
    target = view(array)
    target[...] = values.reshape(target.shape)


def _whole(array: np.ndarray) -> np.ndarray:
    return array


def _rows_of_each_turn(turns: int, rows: slice, array: np.ndarray) -> np.ndarray:
    return array.reshape(turns, -1, *array.shape[1:])[:, rows]


def _entry(index: int, array: np.ndarray) -> np.ndarray:
    return array[index]


def _compose(inner: View, outer: View, array: np.ndarray) -> np.ndarray:
    return inner(outer(array))
