"""Reading what `torch.save` wrote, without torch and without running the file's code.

The file is a zip of `<root>/data.pkl` and an uncompressed `<root>/data/<key>` for each storage.
"""

import pickle
import struct
import zipfile
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import jax.numpy as jnp
import numpy as np

from jaxmodels.errors import JaxModelsError, is_int
from jaxmodels.sharding.tensors import Tensor

_STORAGES = {
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "CharStorage": "int8",
    "ByteStorage": "uint8",
    "BoolStorage": "bool",
}
_LEGACY_START = b"\x80\x02\x8a\x0a"  # a pickle of torch's ten-byte magic number


def read_torch(path: Path) -> dict[str, Tensor]:
    """The tensors of a saved state dict, each mapped only while it is in use."""
    with path.open("rb") as file:
        if file.read(4) == _LEGACY_START:
            raise JaxModelsError(
                f"{path.name} is in the format from before torch 1.6, which isn't supported: "
                "open the model with transformers and pass it to jm.load"
            )
    try:
        with zipfile.ZipFile(path) as archive:
            (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            with archive.open(name) as data:
                state = _Unpickler(data, path, archive, name.removesuffix(".pkl")).load()
    except JaxModelsError:
        raise
    except Exception as error:  # unpickling damaged bytes can raise nearly anything
        raise JaxModelsError(
            f"{path.name} is cut off or damaged ({error}): fetch it again"
        ) from None
    if not isinstance(state, dict) or not all(isinstance(v, Tensor) for v in state.values()):
        raise JaxModelsError(f"{path.name} holds something other than a dict of named tensors")
    return {str(name): tensor for name, tensor in state.items()}


@dataclass(frozen=True)
class _Storage:
    path: Path
    dtype: np.dtype
    start: int
    count: int


def _rebuild_tensor(
    storage: _Storage, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: Any
) -> Tensor:
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if not all(is_int(n, 0) for n in (offset, *shape, *strides)) or last >= storage.count > 0:
        raise ValueError("a tensor reaches outside its storage")

    def read() -> np.ndarray:
        size = storage.dtype.itemsize
        data = np.memmap(storage.path, np.uint8, "r", storage.start, storage.count * size)
        return np.ndarray(shape, storage.dtype, data, offset * size, [s * size for s in strides])

    return Tensor(tuple(shape), storage.dtype, read)


class _Unpickler(pickle.Unpickler):
    """Resolves the few names that a state dict needs, and imports nothing."""

    def __init__(self, data: IO[bytes], path: Path, archive: zipfile.ZipFile, prefix: str) -> None:
        super().__init__(data)
        self.path, self.archive, self.prefix = path, archive, prefix

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda *args: _rebuild_tensor(*args)  # a pickle can alter what it's given
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch", "Size":
                return tuple
            case "torch", _ if name in _STORAGES:
                return _STORAGES[name]
        raise JaxModelsError(
            f"{self.path.name} asks to run {module}.{name}, and code in a checkpoint is never "
            "run: save the model's state_dict() alone"
        )

    def persistent_load(self, pid: Any) -> _Storage:
        _, dtype_name, key, _device, count = pid
        entry, dtype = self.archive.getinfo(f"{self.prefix}/{key}"), jnp.dtype(dtype_name)
        if entry.compress_type != zipfile.ZIP_STORED:
            raise JaxModelsError(f"{self.path.name} has been compressed: use the original file")
        with self.path.open("rb") as file:
            file.seek(entry.header_offset + 26)  # the lengths of the entry's name and extra field
            start = entry.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
        if (
            not 0
            <= count * dtype.itemsize
            <= min(entry.file_size, self.path.stat().st_size - start)
        ):
            raise ValueError(f"storage {key} is smaller than its stated size")
        return _Storage(self.path, dtype, start, count)
