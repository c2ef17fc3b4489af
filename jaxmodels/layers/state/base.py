"""What all kinds of state share, and the part of a cache that one block is handed."""

from typing import NamedTuple, Self

from flax import nnx
from jaxtyping import Array, Int

from jaxmodels.errors import JaxModelsError
from jaxmodels.layers.state.specs import Entry, StateSpec
from jaxmodels.pytrees import tuple_pytree
from jaxmodels.sharding.parameters import copied


@tuple_pytree(static=1)
class BlockCache(NamedTuple):
    """One block's part of a cache. Each of its layers returns a new one, with its own update."""

    entries: dict[str, Entry]  # by the path of each state within the block
    # Under a scan the entries hold all its layers, since taking one out would copy it.
    scan_index: Int[Array, ""] | None = None
    updated: frozenset[str] = frozenset()

    def with_entry(self, path: str, entry: Entry) -> "BlockCache":
        if path in self.updated:
            raise JaxModelsError(
                f"A block uses its {path} twice in one pass, and a cache has room for one use. "
                "Make a layer for each."
            )
        return self._replace(entries=self.entries | {path: entry}, updated=self.updated | {path})


class State(nnx.Module):
    """A declaration of what a layer keeps in a cache. It holds no arrays itself."""

    path = ""  # within its block, which says so just before each call

    def spec(self) -> StateSpec:
        """The arrays that a cache needs for it."""
        raise NotImplementedError

    def at(self, path: str) -> Self:
        """A copy that reads and writes the entry of this name in a `BlockCache`."""
        state = copied(self)
        state.path = path
        return state
