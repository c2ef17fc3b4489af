"""Named tuples that JAX and Flax see as plain tuples. Decorate one with `@tuple_pytree()`."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
from jax.tree_util import SequenceKey

TupleClass = TypeVar("TupleClass", bound=type)
Fields = tuple[Any, ...]  # any pytrees, or any static values


def tuple_pytree(static: int = 0) -> Callable[[TupleClass], TupleClass]:
    """Key a NamedTuple's fields by position, and keep the last `static` of them out of the leaves.

    This is for values that modules pass to one another. `nnx.tabulate` fails on an argument or a
    result whose fields are keyed by name, and then leaves every class that it has patched broken.
    """

    def register(cls: TupleClass) -> TupleClass:
        num_children = len(vars(cls)["_fields"]) - static

        def flatten(value: Fields) -> tuple[Fields, Fields]:
            return value[:num_children], value[num_children:]

        def flatten_with_keys(value: Fields) -> tuple[list[tuple[SequenceKey, Any]], Fields]:
            children, static_fields = flatten(value)
            keyed = [(SequenceKey(index), child) for index, child in enumerate(children)]
            return keyed, static_fields

        def unflatten(static_fields: Any, children: Iterable[Any]) -> Fields:
            return cls(*children, *static_fields)

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
        return cls

    return register
