"""A checkpoint's other files, such as its generation config, which travel with the model.

They are static data of the model's pytree, as its config is. So they follow it through `jit`,
`jax.tree.map` and training, to be saved with it, and models whose files are equal share code.
"""

import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxmodels.modeling.frozen_json import FrozenJson


class SideWeights:
    """A small file of weights that aren't the model's own. They stay on the host, untrained."""

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.arrays = {name: np.array(array) for name, array in arrays.items()}
        self._checksums = frozenset(
            (name, array.shape, zlib.crc32(array.tobytes())) for name, array in self.arrays.items()
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SideWeights) and self._checksums == other._checksums

    def __hash__(self) -> int:
        return hash(self._checksums)


# As its name tells: JSON, `SideWeights`, or the bytes of a file that is kept only for saving.
SideFile = Any


class SideFiles(Mapping[str, SideFile]):
    """Files by name, frozen and hashable. Each lookup of a JSON file returns a new copy."""

    def __init__(self, files: Mapping[str, SideFile] | None = None) -> None:
        files = dict(files or {})
        self._binary = {
            name: file for name, file in files.items() if isinstance(file, SideWeights | bytes)
        }
        self._json = FrozenJson({name: files[name] for name in files if name not in self._binary})

    def __getitem__(self, name: str) -> SideFile:
        return self._binary[name] if name in self._binary else self._json[name]

    def __iter__(self) -> Iterator[str]:
        return iter([*self._json, *self._binary])

    def __len__(self) -> int:
        return len(self._json) + len(self._binary)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, SideFiles):  # as jit asks at each call, so nothing is decoded
            return self._json == other._json and self._binary == other._binary
        return super().__eq__(other)

    def __hash__(self) -> int:
        return hash(self._json)

    def __repr__(self) -> str:
        return f"SideFiles({self._json}, and {list(self._binary)})"
