"""What the reader of a `quant_method` provides, and the tensors that it is given."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import numpy as np

from jaxmodels.checkpoints.quantized.settings import Settings
from jaxmodels.errors import JaxModelsError
from jaxmodels.quantization.scheme import Scheme
from jaxmodels.sharding.tensors import Tensor

FLOATS = ("float32", "bfloat16", "float16")
Kind = Literal["projection", "embedding", "head"]
ShapePattern = tuple[int | None, ...]  # None is any size but 0


@dataclass(frozen=True)
class StoredModule:
    """One module's tensors in a checkpoint. A reader takes those that make up its weight.

    Attributes:
        remaining: All the checkpoint's tensors that no reader has taken, by their whole names.
        separator: What comes between the module's name and a tensor's suffix.
    """

    name: str
    kind: Kind
    remaining: dict[str, Tensor]
    separator: str = "."

    @property
    def weight_name(self) -> str:
        """What a checkpoint that isn't quantized calls its weight."""
        return f"{self.name}.weight" if self.separator == "." else self.name

    @property
    def parent(self) -> "StoredModule":
        return replace(self, name=self.name.rpartition(".")[0])

    def tensor_name(self, suffix: str) -> str:
        return f"{self.name}{self.separator}{suffix}"

    def has(self, suffix: str) -> bool:
        return self.tensor_name(suffix) in self.remaining

    def take(self, suffix: str, dtypes: tuple[str, ...], *shapes: ShapePattern) -> Tensor:
        """The tensor must have one of `dtypes` and one of `shapes`, where any are given."""
        name = self.tensor_name(suffix)
        tensor = self.remaining.pop(name, None)
        if tensor is None:
            raise JaxModelsError(f"{name} is missing")
        if dtypes and tensor.dtype.name not in dtypes:
            raise JaxModelsError(f"{name} is {tensor.dtype}, not {' or '.join(dtypes)}")
        if shapes and not any(_fits(tensor.shape, pattern) for pattern in shapes):
            wanted = str(shapes[0]).replace("None", "any")
            raise JaxModelsError(
                f"{name} has shape {tensor.shape}, but quantization_config implies {wanted}"
            )
        return tensor

    def take_group_index(self, suffix: str, inputs: int, scheme: Scheme) -> np.ndarray:
        index = np.array(self.take(suffix, ("int32", "int64"), (inputs,)).read(), np.int32)
        if index.min() < 0 or index.max() >= scheme.groups(inputs):
            raise JaxModelsError(f"{self.tensor_name(suffix)} names a group that has no scale")
        return index

    def take_input_scale(self, suffix: str) -> np.ndarray:
        return np.array(self.take(suffix, FLOATS, (1,), (), (1, 1)).read(), np.float32).reshape(1)

    def discard_weight(self) -> None:
        """Drop what is left of a weight that can't be read, so that it isn't also called unused."""
        for name in list(self.remaining):
            if name.startswith(self.tensor_name("")) and name != self.tensor_name("bias"):
                del self.remaining[name]


def _fits(shape: tuple[int, ...], pattern: ShapePattern) -> bool:
    if len(shape) != len(pattern) or 0 in shape:
        return False
    return all(wanted in (None, size) for size, wanted in zip(shape, pattern, strict=True))


class Method(ABC):
    """The reader of one `quant_method`. Making it notes in `settings` whatever it can't follow."""

    markers: ClassVar[tuple[str, ...]]  # the suffixes that only a quantized module's tensors have
    separator: ClassVar[str] = "."  # between a module's name and such a suffix

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def modules(self, tensor_names: Collection[str]) -> list[str]:
        """Those that are quantized, in a checkpoint with these tensors."""
        endings = [self.separator + marker for marker in self.markers]
        modules = (
            name.removesuffix(ending)
            for name in tensor_names
            for ending in endings
            if name.endswith(ending)
        )
        return list(dict.fromkeys(modules))

    @abstractmethod
    def expected(self, module: str, kind: Kind) -> Scheme | None:
        """A module's scheme, as far as the config tells. Its tensors have the last word."""

    @abstractmethod
    def read(self, module: StoredModule) -> dict[str, Tensor]:
        """Its weight as (outputs, inputs), by name. Only small tensors are read at once."""


def is_listed(module: str, names: list[str]) -> bool:
    """Whether it, or a module that holds it, is among `names`."""
    return any(f".{name}." in f".{module}." for name in names)


def sign_bits(bits: int) -> int:
    """The top bit of each code in a byte. Flipping it turns counts from the lowest level signed."""
    return 0x88 if bits == 4 else 0x80


def signed_codes(words: np.ndarray, bits: int) -> np.ndarray:
    """The bytes of int32 words whose codes count up from the lowest level, as signed codes."""
    return (np.asarray(words, order="C").view(np.uint8) ^ sign_bits(bits)).view(np.int8)


def unpacked_words(words: np.ndarray, bits: int) -> np.ndarray:
    """The unsigned numbers in each int32 of a matrix's rows, from the lowest bits up."""
    shifts = np.arange(0, 32, bits, dtype=np.int32)
    return ((words[..., None] >> shifts) & (2**bits - 1)).reshape(len(words), -1)


def for_each_output(scales: np.ndarray, outputs: int, scheme: Scheme) -> np.ndarray:
    """A row for each output, from one for the whole weight or for each block of outputs."""
    rows = np.array(scales).reshape(scales.shape[0] if scales.ndim else 1, -1)
    repeats = outputs if len(rows) == 1 else scheme.block_rows
    return np.repeat(rows, repeats, axis=0)[:outputs]
