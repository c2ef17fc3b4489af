"""Reading and writing a safetensors file one slice at a time.

A file is eight bytes that give the header's length, the header in JSON, and then the data.
"""

import json
import os
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxmodels.errors import JaxModelsError, JsonObject
from jaxmodels.locations.stamps import Stamp
from jaxmodels.sharding.tensors import Tensor

_DTYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def read_safetensors(path: Path) -> dict[str, Tensor]:
    """The file's tensors, each mapped only while it is in use.

    The safetensors library checks the file, but doesn't read it: it maps the file whole, and
    every page that was read then counts towards this process's memory until the end.
    """
    stamp = Stamp.of(path)
    try:
        with safe_open(path, "numpy"):
            pass
    except SafetensorError as error:
        raise JaxModelsError(
            f"{path.name} is cut off or damaged ({error}): fetch it again"
        ) from None
    with path.open("rb") as file:
        header_length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(header_length))
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise JaxModelsError(f"{path.name} holds {entry['dtype']} values, which can't be read")
        dtype = jnp.dtype(_DTYPES[entry["dtype"]])
        shape = tuple(entry["shape"])
        offset = 8 + header_length + entry["data_offsets"][0]
        tensors[name] = Tensor(shape, dtype, _Place(stamp, dtype, offset, shape))
    return tensors


@dataclass(frozen=True)
class _Place:
    """Where a tensor is in a file. Calling it maps that tensor."""

    stamp: Stamp
    dtype: np.dtype
    offset: int
    shape: tuple[int, ...]

    def __call__(self) -> np.ndarray:
        try:
            return np.memmap(self.stamp.path, self.dtype, "r", self.offset, self.shape)
        finally:  # afterwards, since a mapping keeps the file that it opened
            self.stamp.require_unchanged()


def lasting(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The same tensors, to be read even after their files have been replaced or deleted.

    A safetensors file is held open for that, which takes no memory. Other tensors are copied, and
    so are all on Windows, where an open file couldn't be replaced.
    """
    held_open = cache(_OpenFile)
    result = {}
    for name, tensor in tensors.items():
        place = tensor.read
        if isinstance(place, _Place) and os.name == "posix":
            read = partial(held_open(place.stamp).mapped, place)
            result[name] = Tensor(tensor.shape, tensor.dtype, read)
        else:
            result[name] = tensor.in_memory()
    return result


class _OpenFile:
    def __init__(self, stamp: Stamp) -> None:
        self.file = stamp.path.open("rb")
        weakref.finalize(self, self.file.close)
        stamp.require_unchanged()

    def mapped(self, place: _Place) -> np.ndarray:
        status = os.fstat(self.file.fileno())
        if (status.st_size, status.st_mtime_ns) != place.stamp.size_and_time:
            raise JaxModelsError(
                f"{place.stamp.path} has been written to since the model was loaded, and it held "
                "the parts that the model doesn't run. Load the model again, and give this one "
                "its side_files."
            )
        return np.memmap(self.file, place.dtype, "r", place.offset, place.shape)


def write_safetensors(
    path: Path, tensors: Mapping[str, Tensor], blocks: Iterator[np.ndarray]
) -> None:
    """`blocks` yields the contents of `tensors`, in order. The library would need all at once."""
    header = _header(tensors)
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        data_start = file.write(len(text).to_bytes(8, "little") + text)
        for name in tensors:
            start, end = header[name]["data_offsets"]
            file.seek(data_start + start)
            while file.tell() < data_start + end:
                file.write(next(blocks).reshape(-1).view(np.uint8).data)


def _header(tensors: Mapping[str, Tensor]) -> JsonObject:
    codes = {dtype: code for code, dtype in _DTYPES.items()}
    header: JsonObject = {"__metadata__": {"format": "pt"}}
    offset = 0
    # The widest types come first, which aligns every tensor.
    for name in sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize):
        tensor = tensors[name]
        header[name] = {
            "dtype": codes[tensor.dtype.name],
            "shape": tensor.shape,
            "data_offsets": (offset, offset + tensor.nbytes),
        }
        offset += tensor.nbytes
    return header
