"""A checkpoint's other files, which travel with a model but don't make it recompile."""

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from jaxmodels.modeling.config import FrozenJson


class SideWeights:
    """A small file of weights that aren't the model's own. They stay on the host, untrained."""

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.arrays = {name: np.array(array) for name, array in arrays.items()}
        self._checksums = {n: (x.shape, zlib.crc32(x.tobytes())) for n, x in self.arrays.items()}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SideWeights) and self._checksums == other._checksums

    def __hash__(self) -> int:
        return hash(tuple(sorted(self._checksums.items())))


class FrozenFiles(Mapping[str, Any]):
    """By each file's name, a copy of its JSON, its `SideWeights`, or its bytes if it isn't read."""

    def __init__(self, files: Mapping[str, Any] | None = None) -> None:
        files = dict(files or {})
        self._binary = {n: f for n, f in files.items() if isinstance(f, SideWeights | bytes)}
        self._json = FrozenJson({n: f for n, f in files.items() if n not in self._binary})

    def __getitem__(self, name: str) -> Any:
        return self._binary[name] if name in self._binary else self._json[name]

    def __iter__(self) -> Iterator[str]:
        return iter([*self._json, *self._binary])

    def __len__(self) -> int:
        return len(self._json) + len(self._binary)


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, eq=False)
class SideFiles:
    """A pytree without leaves, whose contents are left out when structures are compared.

    That is sound only while compiled code doesn't depend on them. So they are compared after all
    once a traced function has read them, or has returned a model: JAX rebuilds that from the
    structure that it traced, and would hand these files to any other model that reused the code.
    """

    files: Mapping[str, Any] = field(default_factory=FrozenFiles)
    compared: list[bool] = field(default_factory=list)  # shared by every copy, and set once
    callers: tuple[Any, ...] = ()  # the traces that this copy has been passed in from

    def read(self) -> Mapping[str, Any]:
        if self.callers:
            self.compared[:] = [True]
        return self.files

    def __reduce__(self) -> tuple:
        return SideFiles, (self.files,)  # a trace can't be pickled

    def tree_flatten(self) -> tuple[tuple, "_Flattened"]:
        return (), _Flattened(self, get_opaque_trace_state())

    @classmethod
    def tree_unflatten(cls, flattened: "_Flattened", _: Any) -> "SideFiles":
        side, trace = flattened.side, get_opaque_trace_state()
        if trace == flattened.trace:
            return side
        if trace not in side.callers:
            return replace(side, callers=(*side.callers, flattened.trace))
        side.compared[:] = [True]
        return replace(side, callers=side.callers[: side.callers.index(trace)])


@dataclass(frozen=True, eq=False)
class _Flattened:
    side: SideFiles
    trace: Any = field(repr=False)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Flattened):
            return False
        matters = self.side.compared or other.side.compared
        return not matters or self.side.files == other.side.files

    def __reduce__(self) -> tuple:
        return _Flattened, (self.side, None)

    def __hash__(self) -> int:
        return 0
