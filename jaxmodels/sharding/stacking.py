"""Parameters that hold every layer's weight along a leading axis, for a loop to run."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import jax
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from jaxmodels.errors import JaxModelsError
from jaxmodels.sharding.parameters import map_nodes

T = TypeVar("T")


def stacked(module: T, layers: tuple[int, ...]) -> T:
    """An abstract `module`, with room for these layers in each parameter."""

    def grow(spec: Any) -> Any:
        if not isinstance(spec, jax.ShapeDtypeStruct):
            raise JaxModelsError(
                "scan_layers can't stack a block that holds an array of its own. Compute that in "
                "the block's call, or declare it with make.constant."
            )
        return _reshaped(spec, (len(layers), *spec.shape), lambda axes: (None, *axes))

    return _declared(jax.tree.map(grow, module), layers)


def as_one_layer(module: T) -> T:
    """`module`, whose arrays a loop has sliced, with declarations to match."""
    return _declared(module, ())


def layer_of(value: Any, index: int) -> Any:
    """One entry along the leading axis of a stacked parameter's value, real or abstract."""

    def take(x: Any) -> Any:
        if isinstance(x, jax.ShapeDtypeStruct):
            return _reshaped(x, x.shape[1:], lambda axes: axes[1:])
        return x[index]

    return jax.tree.map(take, value)


def _declared(module: T, layers: tuple[int, ...]) -> T:
    def declare(_: str, param: nnx.Variable) -> nnx.Variable:
        declaration = replace(param.declaration, layers=layers)
        return declaration.holding(type(param), param.get_value())

    return map_nodes(declare, module, nnx.Variable)


def _reshaped(spec: Any, shape: Sequence[int], change: Any) -> jax.ShapeDtypeStruct:
    sharding = spec.sharding
    if sharding is not None:
        sharding = NamedSharding(sharding.mesh, PartitionSpec(*change(tuple(sharding.spec))))
    return jax.ShapeDtypeStruct(shape, spec.dtype, sharding=sharding)
