"""Reading a safetensors file one slice at a time."""

import json
from functools import partial
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxmodels.errors import JaxModelsError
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
    try:
        with safe_open(path, "numpy"):
            pass
    except SafetensorError as error:
        raise JaxModelsError(
            f"{path.name} is cut off or damaged ({error}): fetch it again"
        ) from None
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise JaxModelsError(f"{path.name} holds {entry['dtype']} values, which can't be read")
        dtype, shape = jnp.dtype(_DTYPES[entry["dtype"]]), tuple(entry["shape"])
        offset = 8 + length + entry["data_offsets"][0]
        tensors[name] = Tensor(shape, dtype, partial(np.memmap, path, dtype, "r", offset, shape))
    return tensors
