"""What all kinds of state share, and the part of a cache that one block is handed."""

from collections.abc import Hashable
from copy import copy
from typing import NamedTuple, Self

import jax
from flax import nnx
from jaxtyping import Array, Int

from jaxmodels.errors import JaxModelsError
from jaxmodels.layers.state.specs import Entry, StateSpec
from jaxmodels.pytrees import tuple_pytree

Attributes = tuple[tuple[str, Hashable], ...]


@tuple_pytree(static=1)
class BlockCache(NamedTuple):
    """One block's part of a cache. Each of its layers returns a new one, with its own update."""

    entries: dict[str, Entry]  # by the path of each state within the block
    # Under a scan, each entry holds all the loop's layers, and this says which is the block's.
    # Slicing that layer out would copy it.
    scan_index: Int[Array, ""] | None = None
    updated: frozenset[str] = frozenset()  # the paths that have been written in this pass

    def with_entry(self, path: str, entry: Entry) -> "BlockCache":
        if path in self.updated:
            raise JaxModelsError(
                f"A block uses its {path} twice in one pass, and a cache has room for one use. "
                "Make a layer for each."
            )
        return self._replace(entries=self.entries | {path: entry}, updated=self.updated | {path})


class State:
    """A declaration of what a layer keeps in a cache, which the layer has as an attribute.

    It is a pytree with no arrays, so that it can be found in its block as a parameter can. It is
    no module, since `nnx.tabulate` and `nnx.capture` would then trace each of its methods.
    """

    path = ""  # of its attribute within the block. The stack sets it, by `at`, for each call

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node(cls, cls._flatten, cls._unflatten)
        nnx.register_data_type(cls)

    def spec(self) -> StateSpec | None:
        """The arrays that a cache needs for it, if any."""
        raise NotImplementedError

    def at(self, path: str) -> Self:
        """A copy that reads and writes the entry of this name in a `BlockCache`."""
        state = copy(self)
        state.path = path
        return state

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def _flatten(self) -> tuple[tuple[()], Attributes]:
        return (), tuple(vars(self).items())

    @classmethod
    def _unflatten(cls, attributes: Attributes, _: object) -> Self:
        state = object.__new__(cls)
        vars(state).update(attributes)
        return state
