"""Like modules as one, whose parameters have leading axes of layers, stages or experts.

`stacked` and `joined` make such a module. Within a loop or a map over it, `one_of` makes the slice
a plain module again.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from jaxmodels.errors import JaxModelsError
from jaxmodels.sharding.layout import Layout
from jaxmodels.sharding.parameters import Stack, find_nodes, map_nodes, with_value

T = TypeVar("T")
Stacks = tuple[Stack, ...]


def stacked(module: T, stack: Stack, layout: Layout) -> T:
    """An abstract `module`, with room in each parameter for all those of `stack`."""
    _require_only_parameters(module)
    module = jax.tree.map(partial(grown, stack=stack, layout=layout), module)
    return _with_stacks(module, lambda stacks: (stack, *stacks))


def joined(modules: Sequence[T], stack: Stack, layout: Layout) -> T:
    """The real or abstract `modules` that `stack` numbers, as one."""
    first = modules[min(stack.places)]
    empty = stacked(abstract(first), stack, layout)
    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(first)):
        return empty
    params = {number: find_nodes(modules[number], nnx.Variable) for number in stack.places}

    def join(path: str, param: nnx.Variable) -> nnx.Variable:
        arrays = [None if number is None else params[number][path][...] for number in stack.numbers]
        sharding = layout.storage(param.declaration.axes)
        return with_value(param, _join_arrays(arrays, param.shape, sharding))

    return map_nodes(join, empty, nnx.Variable)


def one_of(module: T) -> T:
    """`module`, whose arrays a loop or a map has sliced, without its outermost stack."""
    return _with_stacks(module, lambda stacks: stacks[1:])


def abstract_one_of(module: T) -> T:
    """One of the modules in the outermost stack of an abstract `module`."""
    params = find_nodes(module, nnx.Variable).values()
    depth = max((len(param.declaration.stacks[0].axes) for param in params), default=0)

    def without_leading_axes(array: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        sharding = array.sharding
        if sharding is not None:
            sharding = NamedSharding(sharding.mesh, PartitionSpec(*tuple(sharding.spec)[depth:]))
        return jax.ShapeDtypeStruct(array.shape[depth:], array.dtype, sharding=sharding)

    return one_of(jax.tree.map(without_leading_axes, module))


def abstract(module: T) -> T:
    """`module` with only the shapes, dtypes and shardings of its arrays."""

    def describe(array: jax.Array) -> jax.ShapeDtypeStruct:
        if isinstance(array, jax.core.Tracer) or not isinstance(array.sharding, NamedSharding):
            return jax.ShapeDtypeStruct(array.shape, array.dtype)
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)

    _require_only_parameters(module)
    return jax.tree.map(describe, module)


def grown(array: jax.ShapeDtypeStruct, stack: Stack, layout: Layout) -> jax.ShapeDtypeStruct:
    """An abstract array, with the axes of `stack` before its own."""
    shape = *map(layout.padded, stack.axes), *array.shape
    sharding = array.sharding
    if sharding is not None:
        leading = [layout.mesh_axes(axis.name) or None for axis in stack.axes]
        sharding = NamedSharding(sharding.mesh, PartitionSpec(*leading, *sharding.spec))
    return jax.ShapeDtypeStruct(shape, array.dtype, sharding=sharding)


def _require_only_parameters(module: object) -> None:
    nodes = jax.tree.leaves(module, is_leaf=lambda node: hasattr(node, "declaration"))
    if not all(hasattr(node, "declaration") for node in nodes):
        raise JaxModelsError(
            "scan_layers and pp can't stack a block that holds an array of its own. Compute that "
            "in the block's call, or declare it with make.constant."
        )


@partial(jax.jit, static_argnums=(1, 2))
def _join_arrays(
    arrays: list[jax.Array | None], shape: tuple[int, ...], sharding: NamedSharding | None
) -> jax.Array:
    """With zeros in place of each None."""
    zeros = jnp.zeros_like(next(array for array in arrays if array is not None))
    whole = jnp.stack([zeros if array is None else array for array in arrays]).reshape(shape)
    return jax.lax.with_sharding_constraint(whole, sharding)


def _with_stacks(module: T, change: Callable[[Stacks], Stacks]) -> T:
    """`module`, with this `change` to the stacks in each parameter's declaration."""

    def redeclare(_: str, param: nnx.Variable) -> nnx.Variable:
        if not hasattr(param, "declaration"):  # what a module has sown
            return param
        declaration = replace(param.declaration, stacks=change(param.declaration.stacks))
        return declaration.holding(type(param), param.get_value())

    return map_nodes(redeclare, module, nnx.Variable)
