"""Rounding plain weights to 8 or 4 bits on the host, a block of rows at a time on every core."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxmodels.quantization.scheme import Scheme
from jaxmodels.quantization.tensor import Arrays, QuantizedTensor
from jaxmodels.sharding.hosts import host_device
from jaxmodels.sharding.tensors import Tensor, row_blocks, row_reader

T = TypeVar("T")
Pair = tuple[jax.Array, jax.Array]
# Rounds its first argument, a block of rows, into the other two: their codes and their scales.
Encoder = Callable[[np.ndarray, np.ndarray, np.ndarray], None]

GROUP = 32
INT8 = Scheme("int8")
INT4 = Scheme("int4", GROUP, "bfloat16")
# The code that a group's largest weight gets. Each is tried, and the best is kept.
_LARGEST_LEVELS = (7.2, 7.8, 8.4)
_ROWS = 128  # that are rounded to four bits at once: always as many, so that a width compiles once
_CACHED_VALUES = 2**17  # that stay in a core's cache between NumPy's passes over them
_MOST_THREADS = 8  # each holds a block in memory


def rounded(tensors: Sequence[Tensor], scheme: Scheme, dtype: np.dtype) -> list[QuantizedTensor]:
    """Round matrices that take the same inputs, and so share their gains. Nothing is read yet."""

    @cache
    def by_input() -> Arrays:
        return {"gains": _gains(tensors)} if scheme.gains else {}

    def by_output(tensor: Tensor) -> Arrays:
        if scheme.bits == 8:
            return _encode(tensor, scheme, partial(_to_int8, dtype), row_blocks(tensor.shape))
        inputs = tensor.shape[1]
        gains = by_input().get("gains", np.ones(inputs)).astype(np.float32)
        blocks = row_blocks(tensor.shape, _ROWS * inputs)
        return _encode(tensor, scheme, partial(_to_int4, 1 / gains), blocks)

    return [
        QuantizedTensor.of(tensor.shape, scheme, partial(by_output, tensor), by_input, dtype)
        for tensor in tensors
    ]


def int4_scales(weight: np.ndarray) -> np.ndarray:
    """Those that rounding a matrix to the nearest codes would choose."""
    (tensor,) = rounded([Tensor(weight.shape, weight.dtype, weight.view)], INT4, weight.dtype)
    return tensor.by_output()["scales"]


def _encode(tensor: Tensor, scheme: Scheme, encoder: Encoder, blocks: Iterator[slice]) -> Arrays:
    outputs, inputs = tensor.shape
    read = row_reader(tensor)
    codes = np.empty((outputs, scheme.bytes_for(inputs)), np.int8)
    scales = np.empty((outputs, scheme.groups(inputs)), jnp.dtype(scheme.scale_dtype))
    _on_every_core(lambda rows: encoder(read(rows), codes[rows], scales[rows]), blocks)
    return {"codes": codes, "scales": scales}


def _gains(tensors: Sequence[Tensor]) -> np.ndarray:
    """Each input's norm. Dividing by it evens the inputs out, so no one sets its group's scale."""

    def squares(read: Callable[[slice], np.ndarray], rows: slice) -> np.ndarray:
        return np.asarray(sum(np.einsum("oi,oi->i", x, x) for _, x in _in_float32(read(rows))))

    total = np.zeros(tensors[0].shape[1])
    for tensor in tensors:
        total += sum(_on_every_core(partial(squares, row_reader(tensor)), row_blocks(tensor.shape)))
    return _nonzero(np.sqrt(total / _nonzero(total.max()))).astype(jnp.bfloat16)


def _to_int8(dtype: np.dtype, block: np.ndarray, codes: np.ndarray, scales: np.ndarray) -> None:
    for rows, x in _in_float32(block):
        # As `dtype` holds it, so that rounding the decoded values finds the same scale.
        largest = np.maximum(x.max(axis=1), -x.min(axis=1)).astype(dtype).astype(np.float32)
        scales[rows, 0] = largest / 127
        x /= _nonzero(scales[rows])
        codes[rows] = np.rint(x, out=x).clip(-127, 127, out=x)


def _to_int4(factors: np.ndarray, block: np.ndarray, codes: np.ndarray, scales: np.ndarray) -> None:
    """Each input is multiplied by its entry of `factors` first."""
    spare_rows = _ROWS - len(block)
    spare_inputs = -len(factors) % GROUP
    if spare_rows or spare_inputs:
        block = np.pad(block, ((0, spare_rows), (0, spare_inputs)))
        factors = np.pad(factors, (0, spare_inputs))
    block = block.astype(jax.dtypes.canonicalize_dtype(block.dtype), copy=False)
    fitted = _fit_int4(*jax.device_put((block.T, factors), host_device()))
    for target, padded in zip((codes, scales), fitted, strict=True):
        target[...] = np.asarray(padded)[: len(target), : target.shape[1]]


class _Candidate(NamedTuple):
    """One way to round each group."""

    quality: jax.Array  # the squared length of the weights' projection onto the codes
    inverse_step: jax.Array  # what the weights are multiplied by before they are rounded
    dot: jax.Array  # of the codes and the weights


@partial(
    jax.jit,
    compiler_options={"xla_cpu_prefer_vector_width": 512, "xla_cpu_enable_fast_min_max": True},
)
def _fit_int4(block: jax.Array, factors: jax.Array) -> Pair:
    """For (inputs, outputs): the codes that point most nearly the way each group does, and scales.

    A scale is signed, so that the side with the largest weight gets the longer range, of -8.
    """
    groups = block.reshape(-1, GROUP, _ROWS)
    factors = factors.reshape(-1, GROUP, 1)

    def fold_group(add: Callable[[Pair, jax.Array], Pair], zeros: jax.Array) -> Pair:
        # As a loop over whole arrays, this is twice as fast on a CPU as reductions are.
        def step(i: jax.Array, totals: Pair) -> Pair:
            return add(totals, groups[:, i] * factors[:, i])

        return jax.lax.fori_loop(0, GROUP, step, (zeros, zeros), unroll=4)

    def add_size(totals: Pair, x: jax.Array) -> Pair:
        extreme, squares = totals
        return jnp.where(abs(x) > abs(extreme), x, extreme), squares + x * x

    extreme, squares = fold_group(add_size, jnp.zeros((len(groups), _ROWS), jnp.float32))
    levels = np.array(_LARGEST_LEVELS, np.float32)[:, None, None]
    inverse_steps = -levels / jnp.where(extreme == 0, 1, extreme)

    def add_codes(totals: Pair, x: jax.Array) -> Pair:
        dots, norms = totals
        codes = _nearest_int4(x * inverse_steps)
        return dots + codes * x, norms + codes**2

    dots, norms = fold_group(add_codes, jnp.zeros_like(inverse_steps))
    best, *others = map(_Candidate, dots**2 / jnp.maximum(norms, 1), inverse_steps, dots)
    for other in others:
        best = jax.tree.map(partial(jnp.where, other.quality > best.quality), other, best)

    def codes_from(first: int) -> jax.Array:
        x = groups[:, first::2] * factors[:, first::2]
        return _nearest_int4(x * best.inverse_step[:, None]).astype(jnp.int32)

    packed = ((codes_from(0) & 15) | (codes_from(1) << 4)).astype(jnp.int8)
    # Not the least-squares scale, which shrinks every weight a little and costs more perplexity.
    scales = squares / jnp.where(best.dot == 0, 1, best.dot)
    return packed.reshape(-1, _ROWS).T, scales.astype(jnp.bfloat16).T


def _nearest_int4(x: jax.Array) -> jax.Array:
    return jax.lax.round(x, jax.lax.RoundingMethod.TO_NEAREST_EVEN).clip(-8, 7)


def _in_float32(block: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """Float32 copies of a few rows at a time."""
    for rows in row_blocks(block.shape, _CACHED_VALUES):
        if block.dtype == jnp.bfloat16:  # several times as fast as its own cast
            yield rows, np.left_shift(block[rows].view(np.uint16), 16, dtype=np.uint32).view("f4")
        else:
            yield rows, block[rows].astype(np.float32)


def _on_every_core(work: Callable[[slice], T], blocks: Iterator[slice]) -> list[T]:
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        return list(pool.map(work, blocks))


def _nonzero(x: np.ndarray) -> np.ndarray:
    return np.where(x == 0, 1, x)
