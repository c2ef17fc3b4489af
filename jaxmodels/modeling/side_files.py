"""A checkpoint's other files, such as its generation config, which travel with the model.

They are static data of the model's pytree, as its config is. So they follow it through `jit`,
`jax.tree.map` and training, to be saved with it, and models whose files are equal share code.
"""

import zlib
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, Self

import numpy as np

from jaxmodels.errors import JaxModelsError, Json
from jaxmodels.modeling.frozen_json import FrozenJson
from jaxmodels.sharding.tensors import Tensor, row_blocks, row_reader

TOWERS = "towers"  # the name of a model's `Towers` among its side files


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


class Towers:
    """The tensors of a checkpoint's parts that the model doesn't run, kept only for saving.

    Attributes:
        tensors: As the files have them, and mostly still unread.
        quantization: The entries of config.json that say how they are quantized.
    """

    def __init__(self, tensors: Mapping[str, Tensor], quantization: Mapping[str, Json]) -> None:
        self.tensors = dict(tensors)
        self.quantization = FrozenJson(quantization)
        self._signature = frozenset((name, x.shape, x.dtype) for name, x in tensors.items())

    def __eq__(self, other: object) -> bool:
        """The values count, since `jit` gives its result the static data of an equal argument."""
        if not isinstance(other, Towers) or self._signature != other._signature:
            return False
        return self is other or (
            self.quantization == other.quantization and self._checksum == other._checksum
        )

    def __hash__(self) -> int:
        return hash(self._signature)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        """A pickle holds the values, since it may outlive the files."""
        tensors = {name: tensor.in_memory() for name, tensor in self.tensors.items()}
        return type(self), (tensors, self.quantization)

    @cached_property
    def _checksum(self) -> object:
        """Not taken until two loads meet. One that can't be taken equals no other."""
        checksum = 0
        try:
            for name in sorted(name for name in self.tensors if self.tensors[name].nbytes):
                read = row_reader(self.tensors[name])
                for rows in row_blocks(self.tensors[name].shape or (1,)):
                    checksum = zlib.crc32(read(rows).tobytes(), checksum)
        except (JaxModelsError, OSError):
            return object()
        return checksum


# As its name tells: JSON, `SideWeights`, `Towers`, or the bytes of a file that is kept for saving.
SideFile = Any


class SideFiles(Mapping[str, SideFile]):
    """Files by name, frozen and hashable. Each lookup of a JSON file returns a new copy."""

    def __init__(self, files: Mapping[str, SideFile] | None = None) -> None:
        files = dict(files or {})
        self._binary = {
            name: file
            for name, file in files.items()
            if isinstance(file, SideWeights | Towers | bytes)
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
