"""Like modules as one, whose parameters have leading axes of layers, stages or experts."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from jaxmodels.errors import JaxModelsError
from jaxmodels.sharding.layout import Layout
from jaxmodels.sharding.parameters import Stack, find_nodes, map_nodes, with_value

T = TypeVar("T")


def stacked(module: T, stack: Stack, layout: Layout) -> T:
    """An abstract `module`, with room in each parameter for all those of `stack`."""
    return _declared(
        jax.tree.map(partial(grown, stack=stack, layout=layout), _only_parameters(module)),
        lambda stacks: (stack, *stacks),
    )


def joined(modules: Sequence[Any], stack: Stack, layout: Layout) -> Any:
    """The real or abstract `modules` that `stack` numbers, as one."""
    first = modules[min(stack.places)]
    empty = stacked(abstract(first), stack, layout)
    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(first)):
        return empty
    each = [{} if n is None else find_nodes(modules[n], nnx.Variable) for n in stack.numbers]

    def join(path: str, param: nnx.Variable) -> nnx.Variable:
        arrays = [own[path][...] if own else None for own in each]
        return with_value(param, _join(arrays, param.shape, layout.storage(param.declaration.axes)))

    return map_nodes(join, empty, nnx.Variable)


def one_of(module: T) -> T:
    """`module`, whose arrays a loop or a map has sliced, without its outermost stack."""
    return _declared(module, lambda stacks: stacks[1:])


def abstract_one_of(module: T) -> T:
    """One of the modules in the outermost stack of an abstract `module`."""
    params = find_nodes(module, nnx.Variable).values()
    depth = max((len(param.declaration.stacks[0].axes) for param in params), default=0)

    def shrink(spec: Any) -> Any:
        return _reshaped(spec, spec.shape[depth:], lambda axes: axes[depth:])

    return one_of(jax.tree.map(shrink, module))


def abstract(module: T) -> T:
    def describe(x: Any) -> Any:
        sharding = None if isinstance(x, jax.core.Tracer) else x.sharding
        named = sharding if isinstance(sharding, NamedSharding) else None
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=named)

    return jax.tree.map(describe, _only_parameters(module))


def grown(spec: Any, stack: Stack, layout: Layout) -> jax.ShapeDtypeStruct:
    """An abstract array, with the axes of `stack` before its own."""
    shape = *map(layout.padded, stack.axes), *spec.shape
    leading = [layout.mesh_axes(axis.name) or None for axis in stack.axes]
    return _reshaped(spec, shape, lambda axes: (*leading, *axes))


def _only_parameters(module: T) -> T:
    nodes = jax.tree.leaves(module, is_leaf=lambda node: hasattr(node, "declaration"))
    if not all(hasattr(node, "declaration") for node in nodes):
        raise JaxModelsError(
            "scan_layers and pp can't stack a block that holds an array of its own. Compute that "
            "in the block's call, or declare it with make.constant."
        )
    return module


@partial(jax.jit, static_argnums=(1, 2))
def _join(arrays: list, shape: tuple[int, ...], sharding: Any) -> jax.Array:
    zeros = jnp.zeros_like(next(x for x in arrays if x is not None))
    whole = jnp.stack([zeros if x is None else x for x in arrays]).reshape(shape)
    return jax.lax.with_sharding_constraint(whole, sharding)


def _declared(module: T, change: Callable[[tuple[Stack, ...]], tuple[Stack, ...]]) -> T:
    def declare(_: str, param: nnx.Variable) -> nnx.Variable:
        if not hasattr(param, "declaration"):  # what a module has sown
            return param
        declaration = replace(param.declaration, stacks=change(param.declaration.stacks))
        return declaration.holding(type(param), param.get_value())

    return map_nodes(declare, module, nnx.Variable)


def _reshaped(spec: Any, shape: Sequence[int], change: Any) -> jax.ShapeDtypeStruct:
    sharding = spec.sharding
    if sharding is not None:
        sharding = NamedSharding(sharding.mesh, PartitionSpec(*change(tuple(sharding.spec))))
    return jax.ShapeDtypeStruct(shape, spec.dtype, sharding=sharding)
