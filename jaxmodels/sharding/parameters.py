"""Declaring a parameter once: its axes, its initializer, and the tensors that files hold for it.

A layer asks a `Builder` for each parameter, and gets an `nnx.Param` that carries its `Declaration`.
Padding, sharding, loading, saving, LoRA and quantization all read that. The functions at the end
find and replace parameters, or any other kind of node, in a model.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cache, cached_property, partial
from itertools import product
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.tree_util import KeyPath
from jaxtyping import PyTree

from jaxmodels.errors import JaxModelsError
from jaxmodels.sharding.axes import Axis, axis_list
from jaxmodels.sharding.layout import Layout, pad_to

Region = tuple[slice, ...]
T = TypeVar("T")
V = TypeVar("V", bound=nnx.Variable)


class Role(Enum):
    """What a parameter is for. Quantization, LoRA and training go by this, and never by a name."""

    PROJECTION = auto()  # a linear layer's weight: in a block, it is quantized and takes LoRA
    EMBEDDING = auto()  # a row for each token of the vocabulary: quantized
    AUXILIARY = auto()  # norms, biases and small layers, which keep their precision
    POOLER = auto()  # trained and saved along with a task head, if there is one
    TASK_HEAD = auto()  # absent from a base model, so trained and saved whole beside LoRA
    ADAPTER = auto()
    IMAGE_ENCODER = auto()
    IMAGE_PROJECTOR = auto()


@dataclass(frozen=True)
class Part:
    """The region of a parameter that a checkpoint stores as one tensor."""

    module: str | None  # its own module name, where the parameter fuses several
    region: Region
    file_shape: tuple[int, ...]
    # Where the parameter is stacked: this one's number in each stack, and its leading indices.
    numbers: tuple[int, ...] = ()
    index: tuple[int, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(span.stop - span.start for span in self.region)

    @property
    def in_its_module(self) -> "Part":
        """The same tensor in a parameter that isn't stacked."""
        return Part(self.module, self.region[len(self.index) :], self.file_shape)


@dataclass(frozen=True)
class Stack:
    """Leading axes along which a parameter holds the weights of like modules, as of all experts."""

    axes: tuple[Axis, ...]
    numbers: tuple[int | None, ...]  # of the module in each place, row by row. None has only zeros

    @classmethod
    def along(cls, name: str, numbers: Iterable[int | None]) -> "Stack":
        numbers = tuple(numbers)
        return cls((Axis(name, len(numbers)),), numbers)

    @property
    def places(self) -> dict[int, tuple[int, ...]]:
        """Each module's indices, by its number."""
        indices = np.ndindex(*(axis.size for axis in self.axes))
        pairs = zip(self.numbers, indices, strict=True)
        return {number: index for number, index in pairs if number is not None}


@dataclass(frozen=True)
class Initializer:
    """A normal distribution, clipped at `clip` deviations. With no deviation, a constant."""

    mean: float = 0.0
    stddev: float = 0.0
    clip: float = math.inf

    def __call__(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        if not self.stddev:
            return jnp.full(shape, self.mean, jnp.float32)
        return self.mean + self.stddev * jax.random.normal(key, shape).clip(-self.clip, self.clip)


@dataclass(frozen=True)
class Declaration:
    """A parameter's axes, grouped by the dimension that files flatten them into."""

    groups: tuple[tuple[Axis, ...], ...]
    initializer: Initializer
    role: Role = Role.AUXILIARY
    stacks: tuple[Stack, ...] = ()  # whose axes come before those of `groups`

    def __repr__(self) -> str:
        """Brief, since Flax prints it beside every parameter."""
        return f"{self.role.name.lower()}{[axis.size for axis in self.axes]}"

    @property
    def axes(self) -> tuple[Axis, ...]:
        groups = (*(stack.axes for stack in self.stacks), *self.groups)
        return tuple(axis for group in groups for axis in group)

    @property
    def size(self) -> int:
        """How many weights it has, without padding."""
        modules = math.prod(len(stack.places) for stack in self.stacks)
        return modules * math.prod(axis.size for group in self.groups for axis in group)

    def holding(self, kind: type[V], value: PyTree) -> V:
        """A variable of this `kind` that has this declaration."""
        return kind(value, axes=tuple(axis.name for axis in self.axes), declaration=self)

    @cached_property
    def parts(self) -> list[Part]:
        """One for each projection that it fuses, in each module that it stacks."""
        return self._stacked_parts() if self.stacks else self._parts_of_one_module()

    def _parts_of_one_module(self) -> list[Part]:
        fused = next((axis for axis in self.axes if axis.parts), None)
        if fused is None:
            return [self._part(None, start=0, size=0)]
        parts, start = [], 0
        for module, size in fused.parts:
            parts.append(self._part(module, start, size))
            start += size
        return parts

    def _part(self, module: str | None, start: int, size: int) -> Part:
        """`start` and `size` are along the fused axis, if there is one."""

        def size_along(axis: Axis) -> int:
            return size if axis.parts else axis.size

        region = [slice(start, start + size) if a.parts else slice(0, a.size) for a in self.axes]
        file_shape = [math.prod(map(size_along, group)) for group in self.groups]
        return Part(module, tuple(region), tuple(file_shape))

    def _stacked_parts(self) -> list[Part]:
        of_one_module = replace(self, stacks=()).parts
        parts = []
        for places in product(*(stack.places.items() for stack in self.stacks)):
            numbers = tuple(number for number, _ in places)
            index = tuple(position for _, indices in places for position in indices)
            leading = tuple(slice(position, position + 1) for position in index)
            for part in of_one_module:
                region = leading + part.region
                parts.append(Part(part.module, region, part.file_shape, numbers, index))
        return parts


@dataclass(frozen=True)
class Builder:
    """Makes a model's parameters, padded and sharded. Without `rngs` they are only shapes."""

    layout: Layout
    dtype: np.dtype
    rngs: nnx.Rngs | None
    stddev: float = 0.02
    clip: float = math.inf
    role: Role | None = None  # of all that it makes, in place of what each layer would say
    stacks: tuple[Stack, ...] = ()  # with any, a module that it makes stands for several

    def with_role(self, role: Role) -> "Builder":
        return replace(self, role=role)

    def auxiliary(self) -> "Builder":
        """For a small layer, such as a gate, that quantization and LoRA should pass over."""
        return self.with_role(Role.AUXILIARY)

    def normal(self, *groups: Sequence[Axis], role: Role = Role.AUXILIARY) -> nnx.Param:
        return self._make(nnx.Param, groups, Initializer(0, self.stddev, self.clip), role)

    def constant(self, value: float, *groups: Sequence[Axis]) -> nnx.Param:
        return self._make(nnx.Param, groups, Initializer(value))

    def statistic(self, value: float, *groups: Sequence[Axis]) -> nnx.BatchStat:
        """Stored and placed like a parameter, but never trained."""
        return self._make(nnx.BatchStat, groups, Initializer(value))

    def _make(
        self,
        kind: type[V],
        groups: Sequence[Sequence[Axis]],
        initializer: Initializer,
        role: Role = Role.AUXILIARY,
    ) -> V:
        checked = tuple(map(axis_list, groups))
        declaration = Declaration(checked, initializer, self.role or role, self.stacks)
        shape = tuple(map(self.layout.padded, declaration.axes))
        value: jax.Array | jax.ShapeDtypeStruct = jax.ShapeDtypeStruct(
            shape, self.dtype, sharding=self.layout.storage(declaration.axes)
        )
        if self.rngs is not None:
            # A key for each part, drawn at its true shape: a seed means the same on every mesh.
            keys = [self.rngs.params() for _ in replace(declaration, stacks=()).parts]
            value = _compiled_initializer(declaration, self.layout, self.dtype)(keys)
        return declaration.holding(kind, value)


@cache
def _compiled_initializer(
    declaration: Declaration, layout: Layout, dtype: np.dtype
) -> Callable[[list[jax.Array]], jax.Array]:
    axes = declaration.axes

    @partial(jax.jit, out_shardings=layout.storage(axes))
    def initialize(keys: list[jax.Array]) -> jax.Array:
        leading = [axis.size for stack in declaration.stacks for axis in stack.axes]
        pairs = zip(keys, replace(declaration, stacks=()).parts, strict=True)
        parts = [declaration.initializer(key, (*leading, *part.shape)) for key, part in pairs]
        fused_dim = next((dim for dim, axis in enumerate(axes) if axis.parts), 0)
        whole = jnp.concatenate(parts, fused_dim).astype(dtype)
        return pad_to(whole, [layout.padded(axis) for axis in axes])

    return initialize


def named_params(module: PyTree) -> dict[str, nnx.Param]:
    """The parameters and statistics by dotted path, in pytree order."""
    params = {}
    for path, variable in find_nodes(module, nnx.Variable).items():
        if isinstance(variable, nnx.Intermediate):
            continue
        if not hasattr(variable, "declaration"):
            raise JaxModelsError(
                f"{path} has no named axes, so it can't be loaded, saved or trained. Make it with "
                "make.normal or make.constant, or use one of our layers."
            )
        params[path] = variable
    return params


def with_zero_padding(array: jax.Array, declaration: Declaration, layout: Layout) -> jax.Array:
    """A parameter's `array`, with zeros in its padding and in the empty places of its stacks."""
    for dim, axis in enumerate(declaration.axes):
        array = layout.mask_padding(array, axis, dim)
    first_dim = 0
    for stack in declaration.stacks:
        if None in stack.numbers:
            is_held = np.zeros(array.shape[first_dim : first_dim + len(stack.axes)], bool)
            for index in stack.places.values():
                is_held[index] = True
            trailing = array.ndim - first_dim - is_held.ndim
            array = jnp.where(is_held.reshape(*is_held.shape, *[1] * trailing), array, 0)
        first_dim += len(stack.axes)
    return array


def paths_with_role(module: PyTree, *roles: Role) -> list[str]:
    params = named_params(module)
    return [path for path, param in params.items() if param.declaration.role in roles]


def find_nodes(tree: PyTree, kind: type | tuple[type, ...]) -> dict[str, PyTree]:
    """The outermost nodes of that `kind`, by dotted path."""
    nodes = jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, kind))
    return {dotted(path): node for path, node in nodes if isinstance(node, kind)}


def map_nodes(
    function: Callable[[str, PyTree], PyTree], tree: T, kind: type | tuple[type, ...]
) -> T:
    """A copy of `tree` with `function(path, node)` in place of each node of that `kind`."""

    def visit(path: KeyPath, node: PyTree) -> PyTree:
        return copied(function(dotted(path), node)) if isinstance(node, kind) else node

    return jax.tree.map_with_path(visit, tree, is_leaf=lambda node: isinstance(node, kind))


def copied(tree: T) -> T:
    """New modules and variables around the same arrays: updating one leaves the other alone."""
    return jax.tree.map(lambda array: array, tree)


def dotted(path: KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def with_value(param: V, value: PyTree) -> V:
    """A new variable with the declaration of `param`."""
    return jax.tree.map(lambda _: value, param, is_leaf=lambda node: node is not param)
