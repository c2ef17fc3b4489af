"""A quantized matrix on the host, as no mesh has cut it. Files and devices both meet it here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxmodels.quantization.scheme import Scheme
from jaxmodels.sharding.tensors import Tensor, row_blocks

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class QuantizedTensor(Tensor):
    """A matrix of (outputs, inputs). `read` decodes it, so it serves wherever a plain one does.

    Attributes:
        by_output: Reads the codes, scales and any zeros, each with a row for each output.
        by_input: Reads any group_index, gains and input_scale.
    """

    scheme: Scheme
    by_output: Callable[[], Arrays]
    by_input: Callable[[], Arrays]

    @classmethod
    def of(
        cls,
        shape: tuple[int, ...],
        scheme: Scheme,
        by_output: Callable[[], Arrays],
        by_input: Callable[[], Arrays] = dict,
        dtype: DTypeLike = "float32",
    ) -> "QuantizedTensor":
        read = partial(_decode, shape, scheme, by_output, by_input, jnp.dtype(dtype))
        return cls(shape, jnp.dtype(dtype), read, scheme, by_output, by_input)

    def astype(self, dtype: DTypeLike) -> "QuantizedTensor":
        return self.of(self.shape, self.scheme, self.by_output, self.by_input, dtype)

    def decoded(self) -> Tensor:
        """As a plain tensor, which is stored as its values and not as codes."""
        return Tensor(self.shape, self.dtype, self.read)

    def part(
        self, shape: tuple[int, ...], view: Callable[[np.ndarray], np.ndarray]
    ) -> "QuantizedTensor":
        """Some of its rows. `view` must leave the columns alone."""

        def by_output() -> Arrays:
            arrays = self.by_output()
            return {name: view(array).reshape(shape[0], -1) for name, array in arrays.items()}

        return self.of(shape, self.scheme, by_output, self.by_input, self.dtype)


def can_fuse(tensors: Sequence[Tensor]) -> bool:
    """Whether all are quantized in one way, so that their rows make one quantized matrix."""
    quantized = [tensor for tensor in tensors if isinstance(tensor, QuantizedTensor)]
    if len(quantized) < len(tensors) or len({tensor.scheme for tensor in quantized}) > 1:
        return False
    return all(_equal(quantized[0].by_input(), other.by_input()) for other in quantized[1:])


def _equal(first: Arrays, second: Arrays) -> bool:
    return all(np.array_equal(first[name], second[name]) for name in first)


def pack(codes: np.ndarray) -> np.ndarray:
    """From four-bit codes in a byte each, along the last axis, to two in each."""
    codes = codes.view(np.uint8)
    packed = codes[..., ::2] & 15
    packed[..., : codes.shape[-1] // 2] |= codes[..., 1::2] << 4
    return packed.view(np.int8)


def unpack(packed: np.ndarray) -> np.ndarray:
    """The halves of each byte along the last axis, from 0 to 15."""
    packed = packed.view(np.uint8)
    return np.stack([packed & 15, packed >> 4], -1).reshape(*packed.shape[:-1], -1)


def code_columns(codes: np.ndarray, bits: int, start: int, stop: int) -> np.ndarray:
    """The codes of some inputs, which with four bits may begin or end inside a byte."""
    if bits == 8 or start % 2 == stop % 2 == 0:
        return codes[:, start * bits // 8 : stop * bits // 8]
    count = stop - start
    touched = codes[:, start // 2 : (stop + 1) // 2].view(np.uint8)
    shifted = touched >> (4 * (start % 2))
    if start % 2:
        shifted[:, :-1] |= touched[:, 1:] << 4
    if count % 2:
        shifted[:, count // 2] &= 15
    return shifted[:, : (count + 1) // 2].view(np.int8)


def _decode(
    shape: tuple[int, ...],
    scheme: Scheme,
    read_by_output: Callable[[], Arrays],
    read_by_input: Callable[[], Arrays],
    dtype: np.dtype,
) -> np.ndarray:
    """The formula in `scheme.py`, for a block of rows at a time."""
    by_output = read_by_output()
    by_input = read_by_input()
    inputs = shape[1]
    group_index = by_input.get("group_index", np.arange(inputs) // scheme.group(inputs))
    if scheme.groups(inputs) == 1:
        group_index = group_index[:1]  # which broadcasts
    scales = by_output["scales"]
    if scheme.has_exponent_scales:
        scales = scales.view(jnp.float8_e8m0fnu)

    result = np.empty(shape, dtype)
    for rows in row_blocks(shape):
        codes = by_output["codes"][rows]
        levels = scheme.codebook[unpack(codes)] if scheme.bits == 4 else codes.astype(np.float32)
        values = levels[:, :inputs]
        if scheme.zero_points:
            values -= by_output["zeros"][rows].take(group_index, axis=1)
        values *= scales[rows].astype(np.float32).take(group_index, axis=1)
        if scheme.gains:
            values *= by_input["gains"].astype(np.float32)
        result[rows] = values
    return result
