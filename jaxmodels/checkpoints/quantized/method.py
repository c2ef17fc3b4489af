"""What the reader of a `quant_method` provides, and the tensors that it is given."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np

from jaxmodels.errors import JaxModelsError, is_int
from jaxmodels.quantization.scheme import Scheme
from jaxmodels.sharding.tensors import Tensor

FLOATS = ("float32", "bfloat16", "float16")
Kind = Literal["projection", "embedding", "head"]


@dataclass
class StoredModule:
    """One module's tensors in a checkpoint. A reader takes those that make up its weight."""

    name: str
    kind: Kind
    left: dict[str, Tensor]  # all that no reader has taken, by their whole names

    def has(self, suffix: str) -> bool:
        return f"{self.name}.{suffix}" in self.left

    @property
    def parent(self) -> "StoredModule":
        return StoredModule(self.name.rpartition(".")[0], self.kind, self.left)

    def discard(self, suffix: str) -> None:
        self.left.pop(f"{self.name}.{suffix}", None)

    def take(self, suffix: str, dtypes: tuple[str, ...], *shapes: tuple[int | None, ...]) -> Tensor:
        """It must have one of `shapes`, if any are given. In those, None is any size."""
        if (tensor := self.left.pop(name := f"{self.name}.{suffix}", None)) is None:
            raise JaxModelsError(f"{name} is missing")
        if dtypes and tensor.dtype.name not in dtypes:
            raise JaxModelsError(f"{name} is {tensor.dtype}, not {' or '.join(dtypes)}")

        def fits(shape: tuple[int | None, ...]) -> bool:
            sizes = zip(shape, tensor.shape, strict=False)
            return len(shape) == len(tensor.shape) and all(b and a in (None, b) for a, b in sizes)

        if shapes and not any(map(fits, shapes)):
            wanted = str(shapes[0]).replace("None", "any")
            raise JaxModelsError(
                f"{name} has shape {tensor.shape}, but quantization_config implies {wanted}"
            )
        return tensor

    def group_index(self, suffix: str, inputs: int, scheme: Scheme) -> np.ndarray:
        index = np.array(self.take(suffix, ("int32", "int64"), (inputs,)).read(), np.int32)
        if index.min() < 0 or index.max() >= scheme.groups(inputs):
            raise JaxModelsError(f"{self.name}.{suffix} names a group that has no scale")
        return index

    def input_scale(self, suffix: str) -> np.ndarray:
        return np.array(self.take(suffix, FLOATS, (1,), (), (1, 1)).read(), np.float32).reshape(1)


class Method(ABC):
    """A `quantization_config`. Making one adds to `problems` whatever about it we can't follow."""

    markers: ClassVar[tuple[str, ...]]  # the suffixes that only a quantized module's tensors have

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config = config
        self.problems: list[str] = []

    def modules(self, names: Collection[str]) -> list[str]:
        """Those that are quantized, in a checkpoint with these tensors."""
        pairs = ((name, f".{marker}") for name in names for marker in self.markers)
        return [*dict.fromkeys(name.removesuffix(end) for name, end in pairs if name.endswith(end))]

    @abstractmethod
    def expected(self, module: str, kind: Kind) -> Scheme | None:
        """A module's scheme, as far as the config tells. Its tensors have the last word."""

    @abstractmethod
    def read(self, module: StoredModule) -> Tensor:
        """Its weight as (outputs, inputs). Only small tensors are read at once."""

    def setting(self, key: str, default: Any, *supported: Any, of: Any = None) -> Any:
        """An entry of the config, or `of` a part of it. It must be one of `supported`."""
        value = (self.config if of is None else of).get(key)
        value = default if value is None else value.lower() if isinstance(value, str) else value
        if value not in supported:
            self.problems.append(f"{key}={value!r} isn't supported, only {_either(supported)}")
        return supported[supported.index(value) if value in supported else 0]

    def refuse(self, *keys: str, of: Any = None) -> None:
        entries = self.config if of is None else of
        self.problems += [f"{key} isn't supported" for key in keys if entries.get(key)]

    def group_size(self, default: int | None, of: Any = None) -> int | None:
        value = (self.config if of is None else of).get("group_size", default)
        if value not in (None, -1) and not is_int(value, 1):
            self.problems.append(f"group_size must be -1 or a positive number, not {value!r}")
        return value if is_int(value, 1) else None

    def block(self, key: str, value: Any) -> tuple[int, int]:
        if isinstance(value, list) and len(value) == 2 and all(is_int(n, 1) for n in value):
            return value[0], value[1]
        self.problems.append(f"{key} must be two positive numbers, not {value!r}")
        return 1, 1

    def names(self, key: str, of: Any = None) -> list[str]:
        value = (self.config if of is None else of).get(key) or []
        if isinstance(value, list) and all(isinstance(each, str) for each in value):
            return value
        self.problems.append(f"{key} must be a list of names")
        return []


def is_listed(module: str, names: list[str]) -> bool:
    """Whether it, or a module that holds it, is among `names`."""
    return any(f".{name}." in f".{module}." for name in names)


def signed_codes(words: np.ndarray, bits: int) -> np.ndarray:
    """The bytes of int32 words whose codes count up from the lowest level, as signed codes."""
    return (np.asarray(words, order="C").view(np.uint8) ^ (0x88 if bits == 4 else 0x80)).view("i1")


def unpacked_words(words: np.ndarray, bits: int) -> np.ndarray:
    """The unsigned numbers in each int32 of a matrix's rows, from the lowest bits up."""
    shifts = np.arange(0, 32, bits, dtype=np.int32)
    return ((words[..., None] >> shifts) & (2**bits - 1)).reshape(len(words), -1)


def for_each_output(scales: np.ndarray, outputs: int, scheme: Scheme) -> np.ndarray:
    """From one for the whole weight, or a row for each block of outputs."""
    rows = np.array(scales).reshape(scales.shape[0] if scales.ndim else 1, -1)
    return np.repeat(rows, outputs if len(rows) == 1 else scheme.block_rows, axis=0)[:outputs]


def _either(values: tuple) -> str:
    return " or ".join(map(repr, values))
