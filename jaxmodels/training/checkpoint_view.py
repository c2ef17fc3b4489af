"""Trainable arrays as the tensors of `model.state_dict()`, and back, inside a compiled step.

On the devices a weight is padded, fused with others and stacked, in a way that the mesh decides.
An optimizer that goes by shapes, norms or names must see none of that.

The conversion goes through *parts*. A part is one projection of one layer or expert, under our name
for it. A stored array holds one or more parts, and so does a checkpoint's tensor:

    stored arrays  <->  parts  <->  tensors
"""

from collections import defaultdict
from collections.abc import Mapping, Set
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxmodels.layers.serialized.chunking import Chunking
from jaxmodels.layers.serialized.layer_types import output_dims
from jaxmodels.layers.serialized.split import Split
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.file_layout import FileTensor, Member, file_layout
from jaxmodels.sharding.layout import STACKING_AXES, Layout, Name, pad_to
from jaxmodels.sharding.parameters import find_nodes, map_nodes, named_params
from jaxmodels.sharding.tensors import named_parts
from jaxmodels.training.trainable import join_trainable

Arrays = dict[str, jax.Array]


class _Pieces(NamedTuple):
    """The arrays in which a serialized layer holds one parameter."""

    paths: list[str]
    cut: Chunking
    dim: int  # along which it is cut

    def join(self, stored: Mapping[str, jax.Array]) -> jax.Array:
        return self.cut.join([stored[path] for path in self.paths], self.dim)

    def split(self, whole: jax.Array) -> Arrays:
        spans = zip(self.paths, self.cut.spans, strict=True)
        return {path: self.cut.take(whole, self.dim, *span) for path, span in spans}


class CheckpointView:
    """Converts dicts that are shaped like `trainable`, such as gradients or moments."""

    def __init__(self, trainable: Mapping[str, jax.Array], frozen: Model) -> None:
        self._layout = frozen.layout
        model = join_trainable(trainable, frozen)
        self._pieces, model = _join_serialized_layers(model, trainable)
        self._params = {
            path: param
            for path, param in named_params(model).items()
            if path in trainable or path in self._pieces
        }
        self._param_of_part = {
            name: path for path, param in self._params.items() for name in named_parts(path, param)
        }
        self._tensors = _tensors_that_train(model, self._param_of_part.keys())

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the checkpoint's tensors, by their names."""
        return {name: tensor.shape for name, tensor in self._tensors.items()}

    def first_part(self, name: str) -> str:
        """A name for this tensor that is made from our modules' paths, on any mesh."""
        return next(iter(self._tensors[name].members))

    def params_of(self, name: str) -> set[str]:
        """The paths of the parameters that hold some of this tensor, were none serialized."""
        return {self._param_of_part[part_name] for part_name in self._tensors[name].members}

    def paths_of(self, name: str) -> set[str]:
        """The stored arrays that hold some of this tensor."""
        paths = set()
        for path in self.params_of(name):
            paths.update(self._pieces[path].paths if path in self._pieces else [path])
        return paths

    def to_tensors(self, stored: Mapping[str, jax.Array]) -> Arrays:
        """Every tensor whose arrays are in `stored`."""
        stored = dict(stored)
        for path, pieces in self._pieces.items():
            if pieces.paths[0] in stored:
                stored[path] = pieces.join(stored)
        parts = {}
        for path, param in self._params.items():
            if path in stored:
                array = _split_within_modules(stored[path], param, self._layout)
                for name, part in named_parts(path, param).items():
                    parts[name] = array[part.region].reshape(part.file_shape)
        return {
            name: _join_tensor(tensor, parts)
            for name, tensor in self._tensors.items()
            if tensor.members.keys() <= parts.keys()
        }

    def to_stored(self, tensors: Mapping[str, jax.Array]) -> Arrays:
        """Every array that holds one of `tensors`. The rest of it is zero."""
        parts_by_path: dict[str, Arrays] = defaultdict(dict)
        for name, array in tensors.items():
            for part_name, part in _split_tensor(self._tensors[name], array).items():
                parts_by_path[self._param_of_part[part_name]][part_name] = part
        stored: Arrays = {}
        for path, parts in parts_by_path.items():
            array = _join_param(path, self._params[path], parts, self._layout)
            if path in self._pieces:
                stored |= self._pieces[path].split(array)
            else:
                stored[path] = array
        return stored


def _join_serialized_layers(
    model: Model, trainable: Mapping[str, jax.Array]
) -> tuple[dict[str, _Pieces], Model]:
    """The pieces of each serialized weight that trains, and a model that declares it whole."""
    pieces = {}
    joined_layers = set()
    for path, layer in find_nodes(model, Split).items():
        if not all(f"{path}.{name}" in trainable for name in named_params(layer)):
            continue
        joined_layers.add(path)
        for name, dim in output_dims(layer.pieces[0]).items():
            paths = [f"{path}.{layer.pieces_name}.{n}.{name}" for n in range(layer.cut.factor)]
            pieces[f"{path}.{name}"] = _Pieces(paths, layer.cut, dim)

    def join(path: str, layer: Split) -> nnx.Module:
        return jax.eval_shape(Split.to_model, layer) if path in joined_layers else layer

    return pieces, map_nodes(join, model, Split)


def _tensors_that_train(model: Model, trained_parts: Set[str]) -> dict[str, FileTensor]:
    """Where some of a checkpoint's tensor is frozen, each part that trains stands alone."""
    tensors = {}
    for name, tensor in file_layout(model, model.checkpoint_names.to_write(model.config)).items():
        if tensor.members.keys() <= trained_parts:
            tensors[name] = tensor
            continue
        for part_name, (part, _) in tensor.members.items():
            if part_name in trained_parts:
                alone = {part_name: Member(part, lambda array: array)}
                tensors[part_name] = FileTensor(part.file_shape, alone)
    return tensors


def _split_tensor(tensor: FileTensor, array: jax.Array) -> Arrays:
    """A view only slices, reshapes and transposes, so it takes JAX's arrays as it does NumPy's."""
    return {
        name: jnp.reshape(view(cast(np.ndarray, array)), part.file_shape)
        for name, (part, view) in tensor.members.items()
    }


def _join_tensor(tensor: FileTensor, parts: Arrays) -> jax.Array:
    """Splitting only moves values about, so its transpose is its inverse."""
    dtype = jnp.result_type(*(parts[name] for name in tensor.members))
    members = {name: parts[name].astype(dtype) for name in tensor.members}
    if tensor.is_plain:
        return next(iter(members.values()))
    whole = jax.ShapeDtypeStruct(tensor.shape, dtype)
    return jax.linear_transpose(lambda array: _split_tensor(tensor, array), whole)(members)[0]


def _join_param(path: str, param: nnx.Param, parts: Arrays, layout: Layout) -> jax.Array:
    """A parameter's stored array. Padding, and any part that isn't given, is zero."""
    declaration = param.declaration
    dtype = jnp.result_type(*parts.values())
    stack_shape = [axis.size for stack in declaration.stacks for axis in stack.axes]
    module_axes = declaration.axes[len(stack_shape) :]
    fused_dim = next((dim for dim, axis in enumerate(module_axes) if axis.parts), 0)

    by_module: dict[tuple[int, ...], list[jax.Array]] = defaultdict(list)
    for name, part in named_parts(path, param).items():
        shape = part.in_its_module.shape
        array = parts[name].reshape(shape) if name in parts else jnp.zeros(shape, dtype)
        by_module[part.index].append(array)

    def module(index: tuple[int, ...]) -> jax.Array:
        arrays = by_module.get(index)
        if not arrays:  # an empty slot of a pipeline's stage
            return jnp.zeros([axis.size for axis in module_axes], dtype)
        return jnp.concatenate(arrays, fused_dim) if len(arrays) > 1 else arrays[0]

    whole = jnp.stack([module(index) for index in np.ndindex(*stack_shape)])
    whole = whole.reshape([axis.size for axis in declaration.axes])
    padded = pad_to(whole, [layout.padded(axis) for axis in declaration.axes])
    return _split_within_modules(padded, param, layout)


def _split_within_modules(array: jax.Array, param: nnx.Param, layout: Layout) -> jax.Array:
    """Move the mesh axes that split stages or experts onto each module's width.

    One layer's matrix can't stay on its own stage, and would otherwise be copied to all of them.
    """
    axes = param.declaration.axes
    names: list[Name] = list(layout.stored_names(axes))
    stacking = tuple(axis.name for axis in axes if axis.name in STACKING_AXES)
    widths = [dim for dim, axis in enumerate(axes) if axis.name == "embed"]
    if layout.shards(stacking) == 1 or not widths:
        return array
    names[widths[0]] = (str(names[widths[0]]), *stacking)
    return layout.constrain(array, *(None if name in stacking else name for name in names))
