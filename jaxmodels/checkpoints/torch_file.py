"""Reading what `torch.save` wrote, without torch and without running the file's code.

A pickle describes each tensor as a view of a storage. From torch 1.6 on, the file is a zip of
`<root>/data.pkl` and an uncompressed `<root>/data/<key>` for each storage. Before, it was five
pickles (a magic number, a version, facts about the machine, the object, the storages' keys) and
then each storage, after eight bytes that count its elements.
"""

import io
import math
import struct
import zipfile
import zlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxmodels.checkpoints.pickles import MAX_BYTES, Damage, Unpickled, plain_dict, text, unpickle
from jaxmodels.errors import JaxModelsError
from jaxmodels.sharding.tensors import Tensor

_DTYPES = {
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "ShortStorage": "int16",
    "CharStorage": "int8",
    "ByteStorage": "uint8",
    "BoolStorage": "bool",
}
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_CHECKSUM_BLOCK = 2**20  # bytes
_MAX_AXES = 32
# Before each entry of a zip: a signature, 22 bytes, and the lengths of its name and extra field.
_ZIP_ENTRY_HEADER = struct.Struct("<4s22xHH")


def read_torch(path: Path) -> dict[str, Tensor]:
    """The tensors of a state dict, which may be under the key "module", as DeepSpeed saves it.

    No tensor's data is read here. Each maps its part of the file when it is asked for.
    """
    reader = _Reader(path)
    try:
        with path.open("rb") as file:
            is_zip = file.read(2) == b"PK"
            state = reader.read_zip(file) if is_zip else reader.read_legacy(file)
        if isinstance(state, dict) and isinstance(state.get("module"), dict):
            state = state["module"]
        if not _is_state_dict(state):
            raise JaxModelsError(f"{path.name} holds something other than a dict of named tensors")
        return {text(name): view.tensor() for name, view in state.items()}
    except (JaxModelsError, PermissionError):
        raise
    except Exception as error:  # damaged bytes can raise nearly anything
        reason = str(error) if isinstance(error, Damage) else "it doesn't parse"
        raise _damaged(path, reason) from None


def _is_state_dict(state: Unpickled) -> bool:
    return isinstance(state, dict) and all(isinstance(value, _View) for value in state.values())


def _damaged(path: Path, reason: str) -> JaxModelsError:
    return JaxModelsError(f"{path.name} is cut off or damaged ({reason}): fetch it again")


@dataclass
class _Storage:
    """A run of values in the file, which several tensors may share."""

    path: Path
    dtype: np.dtype
    count: int
    start: int | None = None  # known only after the pickle has been read
    checksum: int = 0  # 0 if there is none, or once it has been compared

    @property
    def nbytes(self) -> int:
        return self.count * self.dtype.itemsize

    def place(self, start: int, checksum: int = 0) -> None:
        """Record where in the file the values begin."""
        if not 0 <= start <= self.path.stat().st_size - self.nbytes:
            raise Damage("a storage reaches past its end")
        self.start, self.checksum = start, checksum

    def map(self) -> np.ndarray:
        """The storage's bytes, mapped from the file. The first call compares the checksum."""
        assert self.start is not None
        if self.checksum:
            if self._actual_checksum(self.start) != self.checksum:
                raise _damaged(self.path, "a tensor doesn't match its checksum")
            self.checksum = 0
        return np.memmap(self.path, np.uint8, "r", self.start, self.nbytes)

    def _actual_checksum(self, start: int) -> int:
        checksum = 0
        with self.path.open("rb") as file:  # not mapped: that would hold all of it in memory
            file.seek(start)
            for done in range(0, self.nbytes, _CHECKSUM_BLOCK):
                checksum = zlib.crc32(file.read(min(_CHECKSUM_BLOCK, self.nbytes - done)), checksum)
        return checksum


class _View(NamedTuple):
    """A tensor as the pickle describes it, in elements of its storage."""

    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def tensor(self) -> Tensor:
        storage, offset, shape, strides = self
        if max(len(shape), len(strides)) > _MAX_AXES or storage.start is None:
            raise Damage("a tensor has no data")
        _require_sizes(offset, *shape, *strides)
        steps = zip(shape, strides, strict=True)
        last_element = offset + sum((size - 1) * stride for size, stride in steps)
        # With strides of zero, a few bytes can claim to be any size.
        is_too_large = math.prod(shape) > max(storage.count, 2**28)
        is_empty = 0 in shape
        if not is_empty and (last_element >= storage.count or is_too_large):
            raise Damage("a tensor reaches outside its storage")
        return Tensor(tuple(shape), storage.dtype, self._read)

    def _read(self) -> np.ndarray:
        storage, offset, shape, strides = self
        itemsize = storage.dtype.itemsize
        byte_strides = [stride * itemsize for stride in strides]
        return np.ndarray(shape, storage.dtype, storage.map(), offset * itemsize, byte_strides)


class _Reader:
    """Unpickles one file, with harmless stand-ins for what a state dict's pickle calls."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.storages: dict[str, _Storage] = {}
        self.pairs_left = 10**6  # how many more entries `_ordered_dict` will copy

    def read_zip(self, file: IO[bytes]) -> Unpickled:
        with zipfile.ZipFile(file) as archive:
            entries = {info.filename.partition("/")[2]: info for info in archive.infolist()}

        def seek(name: str) -> zipfile.ZipInfo:
            """Move `file` to where this entry's data begins."""
            entry = entries.get(name)
            if entry is None:
                raise Damage(f"it has no {name}")
            if entry.compress_type != zipfile.ZIP_STORED:
                raise JaxModelsError(f"{self.path.name} has been compressed: use the original file")
            file.seek(entry.header_offset)
            signature, *lengths = _ZIP_ENTRY_HEADER.unpack(file.read(_ZIP_ENTRY_HEADER.size))
            if signature != b"PK\3\4":
                raise Damage(f"{name} isn't where it should be")
            file.seek(sum(lengths), io.SEEK_CUR)  # past the entry's name and extra field
            return entry

        def read(name: str) -> bytes:
            entry = seek(name)
            data = file.read(min(entry.file_size, MAX_BYTES))
            if entry.CRC not in (0, zlib.crc32(data)):  # torch can be told to write none
                raise Damage(f"{name} doesn't match its checksum")
            return data

        if "byteorder" in entries and read("byteorder") != b"little":
            raise JaxModelsError(f"{self.path.name} is big-endian: save it as safetensors")
        state = unpickle(io.BytesIO(read("data.pkl")), self._resolve, self._storage)
        for key, storage in self.storages.items():
            entry = seek(f"data/{key}")
            if entry.file_size != storage.nbytes:
                raise Damage(f"storage {key} doesn't have its stated size")
            storage.place(file.tell(), entry.CRC)
        return state

    def read_legacy(self, file: IO[bytes]) -> Unpickled:
        file.seek(0)
        pickles = io.BytesIO(file.read(MAX_BYTES))
        load = partial(unpickle, pickles, self._resolve, self._storage)
        if not pickles.getvalue().startswith(b"\x80") or load() != _LEGACY_MAGIC:
            raise JaxModelsError(
                f"{self.path.name} wasn't written by torch.save with its usual options"
            )
        _version, _machine, state, keys = (load() for _ in range(4))
        file.seek(pickles.tell())
        for key in keys:
            storage = self.storages[text(key)]
            if struct.unpack("<q", file.read(8)) != (storage.count,):
                raise Damage(f"storage {key} doesn't have its stated size")
            storage.place(file.tell())
            file.seek(storage.nbytes, io.SEEK_CUR)
        return state

    def _resolve(self, module: str, name: str) -> Unpickled:
        """The stand-in for `module.name`. That of a storage's class is the name of its dtype."""
        match module, name:
            case "collections", "OrderedDict":
                return self._ordered_dict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda *arguments: _View(*arguments[:4])
            case (
                ("torch._utils", "_rebuild_parameter")
                | ("torch", "Size")
                | ("builtins" | "__builtin__", "set")
            ):
                return lambda contents=(), *_: contents
            case "torch" | "torch.cuda", _ if name in _DTYPES:
                return _DTYPES[name]
        raise JaxModelsError(
            f"{self.path.name} asks to run {module}.{name}, and code in a checkpoint is never "
            "run: save the model's state_dict() alone"
        )

    def _ordered_dict(self, pairs: Unpickled = ()) -> dict[str, Unpickled]:
        """Stands in for `OrderedDict`, to which Python 2's pickles pass all the entries.

        Those are counted, since a small file could have one long list copied many times.
        """
        self.pairs_left -= len(pairs)
        if self.pairs_left < 0:
            raise Damage("its pickle is too long")
        return plain_dict(pairs)

    def _storage(self, reference: Unpickled) -> _Storage:
        """The storage that a pickle refers to. A `window` on another storage is refused."""
        _, dtype, key, _device, count, *window = reference[:6]
        _require_sizes(count)
        if text(dtype) not in _DTYPES.values() or any(bound is not None for bound in window):
            raise Damage("a storage is of an unknown kind")
        storage = self.storages.setdefault(text(key), _Storage(self.path, jnp.dtype(dtype), count))
        if (storage.dtype, storage.count) != (jnp.dtype(dtype), count):
            raise Damage(f"storage {key} is described in two ways")
        return storage


def _require_sizes(*values: Unpickled) -> None:
    if not all(type(value) is int and 0 <= value < 2**48 for value in values):
        raise Damage("it states an impossible size")
