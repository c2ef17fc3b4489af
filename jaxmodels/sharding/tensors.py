"""Between padded, fused, sharded parameters and the plain named tensors that files hold.

`to_tensors` goes one way and `fill` the other. Loading, saving and resharding are all made of those
two. Both work a shard at a time, so that the host holds little at once.
"""

import math
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from types import EllipsisType
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import PyTree

from jaxmodels.sharding.hosts import to_host
from jaxmodels.sharding.parameters import Part, Region, map_nodes, named_params, with_value

M = TypeVar("M")
Bounds = tuple[tuple[int, int], ...]  # a region that can be hashed: a start and a stop on each axis


@dataclass(frozen=True)
class Tensor:
    """A tensor that is read on demand.

    `read` may return a view of a mapped file. For a part of a fused tensor, that view has its
    first axis as two, since joining them could copy it.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def astype(self, dtype: DTypeLike) -> "Tensor":
        """To be stored as `dtype`. Whoever reads it casts it, which needs no copy of the whole."""
        return replace(self, dtype=jnp.dtype(dtype))

    def in_memory(self) -> "Tensor":
        """A copy that no longer depends on where this one is read from."""
        return Tensor(self.shape, self.dtype, np.array(self.read(), self.dtype).view)

    def part(self, shape: tuple[int, ...], view: Callable[[np.ndarray], np.ndarray]) -> "Tensor":
        """The tensor of this `shape` that `view` picks out of this one."""
        return Tensor(shape, self.dtype, lambda: view(self.read()))


Sources = list[tuple[Part, Tensor]]  # the tensors that make up a parameter, and where each goes


class EncodedWeight(ABC):
    """A pytree of arrays that stands in for a parameter's value, such as codes and scales."""

    @abstractmethod
    def filled(self, sources: Sources) -> "EncodedWeight":
        """This abstract value, holding the tensors in `sources`, which are encoded as it is."""

    @abstractmethod
    def tensor(self, part: Part) -> Tensor:
        """One of its parts, still encoded."""

    @abstractmethod
    def __getitem__(self, index: Region | EllipsisType) -> jax.Array:
        """From the whole weight, decoded."""


def row_blocks(shape: tuple[int, ...], values: int = 2**20) -> Iterator[slice]:
    """Spans of the first axis, each with about that many values."""
    step = max(1, values // max(1, math.prod(shape[1:])))
    return (slice(start, start + step) for start in range(0, shape[0], step))


def row_reader(tensor: Tensor) -> Callable[[slice], np.ndarray]:
    """Reads a span of rows. A file is mapped anew for each, so that its pages don't add up."""

    def read() -> np.ndarray:
        return tensor.read().reshape(tensor.shape or (1,))

    whole = read()
    if getattr(whole, "filename", None):
        return lambda rows: np.asarray(read()[rows])
    return np.asarray(whole).__getitem__


def commonest_dtype(tensors: Mapping[str, Tensor]) -> np.dtype:
    nbytes: Counter[np.dtype] = Counter()
    for tensor in tensors.values():
        nbytes[tensor.dtype] += tensor.nbytes
    return nbytes.most_common(1)[0][0]


def named_parts(path: str, param: nnx.Param) -> dict[str, Part]:
    """The tensors in a parameter: `a.qkv_proj.weight` holds `a.q_proj.weight` and two more.

    A stacked `layers.each.a.weight` holds `layers.0.a.weight` and one for every other layer.
    """
    *parents, leaf = path.split(".")

    def name(part: Part) -> str:
        unfused = ".".join([*parents[:-1], part.module, leaf]) if part.module else path
        return numbered(unfused, part.numbers)

    return {name(part): part for part in param.declaration.parts}


def numbered(path: str, numbers: Iterable[int]) -> str:
    """The path of one module in a stacked parameter, with a number for each `each`."""
    for number in numbers:
        path = re.sub(r"\beach(_\d+)?\.", f"{number}.", path, count=1)
    return path


def parts_by_module(path: str, param: nnx.Param) -> list[list[str]]:
    """The names of its tensors, apart for each of the modules that are stacked in it."""
    names: dict[tuple[int, ...], list[str]] = {}
    for name, part in named_parts(path, param).items():
        names.setdefault(part.index, []).append(name)
    return [*names.values()]


def to_tensors(module: PyTree) -> dict[str, Tensor]:
    """Every tensor of `module` at its true shape. Nothing leaves the devices until it is read."""

    def tensor(value: jax.Array | EncodedWeight, part: Part) -> Tensor:
        if isinstance(value, EncodedWeight):
            return value.tensor(part)
        return Tensor(part.file_shape, value.dtype, partial(_gather_part, value, part))

    return {
        name: tensor(param.get_value(), part)
        for path, param in named_params(module).items()
        for name, part in named_parts(path, param).items()
    }


def initial_tensors(module: PyTree, names: Collection[str], seed: int) -> dict[str, Tensor]:
    """New values for some tensors of `module`, as their declarations ask. No mesh changes them."""
    numbers = {name: number for number, name in enumerate(sorted(names))}

    def draw(name: str, param: nnx.Param, part: Part) -> np.ndarray:
        key = jax.random.fold_in(jax.random.key(seed), numbers[name])
        return np.asarray(param.declaration.initializer(key, part.file_shape), param.dtype)

    return {
        name: Tensor(part.file_shape, param.dtype, partial(draw, name, param, part))
        for path, param in named_params(module).items()
        for name, part in named_parts(path, param).items()
        if name in numbers
    }


def fill(
    module: M,
    tensors: Mapping[str, Tensor],
    cast: Callable[[str], bool] = lambda path: False,
    advance: Callable[[int], None] = lambda nbytes: None,
) -> M:
    """A copy of `module` with `tensors` in the parameters that they belong to.

    They keep their dtypes, except in the parameters whose paths `cast` accepts.
    """
    params = named_params(module)
    previous = None
    # Largest first: the buffers that a tensor needs in passing then add least to the peak.
    for path in sorted(params, key=lambda path: -params[path].size):
        param = params[path]
        parts = named_parts(path, param)
        if parts.keys().isdisjoint(tensors):
            continue
        sources = [(part, tensors[name]) for name, part in parts.items()]
        stored_dtype = jax.dtypes.result_type(*(tensor.dtype for _, tensor in sources))
        array = _place(param.get_value(), sources, param.dtype if cast(path) else stored_dtype)
        # One was transferred while the next was read, but no more may pile up on the host.
        jax.block_until_ready(previous)
        previous = array
        params[path] = with_value(param, array)
        advance(sum(tensor.nbytes for _, tensor in sources))
    jax.block_until_ready(previous)
    return map_nodes(lambda path, _: params[path], module, nnx.Variable)


def _place(
    abstract: jax.ShapeDtypeStruct | EncodedWeight, sources: Sources, dtype: np.dtype
) -> jax.Array | EncodedWeight:
    if isinstance(abstract, EncodedWeight):
        return abstract.filled(sources)
    return assemble(abstract, lambda region: read_region(sources, region, dtype))


def read_region(sources: Sources, region: Region, dtype: np.dtype) -> np.ndarray:
    """A region of the parameter that `sources` make up, with zeros for its padding."""
    # Always a new buffer: a CPU device may keep using the one that it is handed.
    block = np.zeros([span.stop - span.start for span in region], dtype)
    for part, tensor in sources:
        if overlap := _overlap(region, part.region):
            in_block, in_part = overlap
            block[in_block] = tensor.read().reshape(part.shape)[in_part]
    return block


def assemble(abstract: jax.ShapeDtypeStruct, read: Callable[[Region], np.ndarray]) -> jax.Array:
    """An array like `abstract`, of which each distinct shard on this host is read once."""
    shape, sharding = abstract.shape, abstract.sharding
    if not isinstance(sharding, jax.sharding.NamedSharding):
        return jax.device_put(read(_whole(shape)))
    shards: list[jax.Array] = []
    for bounds, devices in holders(sharding, shape).items():
        local_devices = [device for device in devices if device in sharding.addressable_devices]
        if not local_devices:
            continue
        shard = read(tuple(slice(*span) for span in bounds))
        jax.block_until_ready(shards)  # so that slow transfers don't keep every shard on the host
        shards += [jax.device_put(shard, device) for device in local_devices]
    return jax.make_array_from_single_device_arrays(shape, sharding, shards)


def holders(
    sharding: jax.sharding.Sharding, shape: tuple[int, ...]
) -> dict[Bounds, list[jax.Device]]:
    """The devices that hold each distinct shard."""
    devices: dict[Bounds, list[jax.Device]] = {}
    for device, index in sharding.devices_indices_map(shape).items():
        bounds = tuple((span.start, span.stop) for span in _bounded(index, shape))
        devices.setdefault(bounds, []).append(device)
    return devices


def _gather_part(array: jax.Array, part: Part) -> np.ndarray:
    of_its_module = entry(array, part.index)
    return gather(of_its_module, part.in_its_module.region).reshape(part.file_shape)


def entry(array: jax.Array, index: tuple[int, ...]) -> jax.Array | np.ndarray:
    """`array[index]`, from the devices that hold it. Indexing would send every entry to all."""
    if not index:
        return array
    is_split = isinstance(getattr(array, "sharding", None), jax.sharding.NamedSharding)
    if not (is_split and array.is_fully_addressable):
        return array[index]
    depth = len(index)
    wanted = tuple(slice(position, position + 1) for position in index)
    whole = np.empty(array.shape[depth:], array.dtype)
    for shard in array.addressable_shards:
        region = _bounded(shard.index, array.shape)
        overlap = _overlap(wanted, region[:depth])
        if overlap and shard.replica_id == 0:
            _, in_shard = overlap
            whole[region[depth:]] = shard.data[tuple(span.start for span in in_shard)]
    return whole


def gather(array: jax.Array | np.ndarray, region: Region | None = None) -> np.ndarray:
    """A host copy of a region of `array`, or of all of it."""
    if region is None:
        region = _whole(array.shape)
    if isinstance(array, np.ndarray) or not array.is_fully_addressable:
        return to_host(array)[region].copy()
    tensor = np.empty([span.stop - span.start for span in region], array.dtype)
    for shard in array.addressable_shards:
        overlap = _overlap(region, _bounded(shard.index, array.shape))
        if overlap and shard.replica_id == 0:
            in_tensor, in_shard = overlap
            # JAX keeps the host copy of an array that it has read, so read a passing duplicate.
            duplicate = jax.device_put(shard.data, shard.device, may_alias=False)
            tensor[in_tensor] = np.asarray(duplicate)[in_shard]
    return tensor


def _whole(shape: tuple[int, ...]) -> Region:
    return tuple(slice(0, size) for size in shape)


def _bounded(index: Region, shape: tuple[int, ...]) -> Region:
    """With numbers in place of each None."""
    return tuple(slice(*span.indices(size)[:2]) for span, size in zip(index, shape, strict=True))


def _overlap(first: Region, second: Region) -> tuple[Region, Region] | None:
    """Where two regions meet, as an index into each."""
    in_first, in_second = [], []
    for a, b in zip(first, second, strict=True):
        start, stop = max(a.start, b.start), min(a.stop, b.stop)
        if start >= stop:
            return None
        in_first.append(slice(start - a.start, stop - a.start))
        in_second.append(slice(start - b.start, stop - b.start))
    return tuple(in_first), tuple(in_second)
