"""Named tuples that JAX and Flax see as plain tuples."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.tree_util import SequenceKey

T = TypeVar("T", bound=type)


def tuple_pytree(static: int = 0) -> Callable[[T], T]:
    """Key a NamedTuple's fields by position, and keep the last `static` of them out of the leaves.

    This is for values that modules pass to one another. `nnx.tabulate` fails on an argument or a
    result whose fields are keyed by name, and then leaves every class that it has patched broken.
    """

    def register(cls: Any) -> Any:
        count = len(cls._fields) - static
        jax.tree_util.register_pytree_with_keys(
            cls,
            lambda value: ([(SequenceKey(i), value[i]) for i in range(count)], value[count:]),
            lambda fixed, children: cls(*children, *fixed),
            lambda value: (value[:count], value[count:]),
        )
        return cls

    return register
