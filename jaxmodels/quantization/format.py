"""A quantized weight on the devices: its arrays, and the way into them and out of them."""

import math
from collections.abc import Callable, Collection, Iterable
from functools import cache, partial
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, struct
from jax.typing import DTypeLike

from jaxmodels.quantization.scheme import Scheme
from jaxmodels.quantization.shards import Shares
from jaxmodels.quantization.tensor import Arrays, QuantizedTensor
from jaxmodels.sharding.hosts import transposed
from jaxmodels.sharding.layout import FSDP, Layout, pad_to
from jaxmodels.sharding.parameters import Part, Region
from jaxmodels.sharding.stacking import abstract_one_of, grown
from jaxmodels.sharding.tensors import EncodedWeight, Sources, assemble, entry, gather

Names = tuple[str, ...]


class Quantized(struct.PyTreeNode, EncodedWeight):
    """Stands in for a padded weight of (*outputs, *inputs), with the arrays that its scheme has.

    Each array's first axis runs over the inputs, one device's share after another. FSDP splits
    those of `by_output` further, along that same axis. Only `__getitem__`, `filled` and `tensor`
    take the whole mesh's arrays. The other methods are for one device's, under `jax.shard_map`.
    In a stacked parameter the arrays have leading axes too, and the fields describe one entry.
    """

    by_output: dict[str, Any]  # codes, scales and zeros, each with a column for each output
    by_input: dict[str, Any]  # group_index, gains and input_scale
    shares: Shares = struct.field(pytree_node=False)
    shape: tuple[int, ...] = struct.field(pytree_node=False)
    dtype: np.dtype = struct.field(pytree_node=False)
    axes: tuple[Names, Names] = struct.field(pytree_node=False)  # of the inputs and the outputs
    outputs: tuple[int, ...] = struct.field(pytree_node=False)  # their shape, as a product has it
    fsdp_axes: Names = struct.field(pytree_node=False)

    @classmethod
    def abstract(cls, weight: nnx.Param, layout: Layout, scheme: Scheme) -> "Quantized":
        if stacks := weight.declaration.stacks:
            one = cls.abstract(abstract_one_of(weight), layout, scheme)
            return jax.tree.map(partial(grown, stack=stacks[0], layout=layout), one)
        (outputs, inputs), count = weight.declaration.groups, len(weight.declaration.groups[0])
        axes = weight.axes[count:], weight.axes[:count]
        in_use = [layout.share(axis) * layout.shards(axis.name) for axis in (*outputs, *inputs)]
        devices = layout.shards(axes[0])
        shares = Shares.of(scheme, [axis.size for axis in inputs], in_use[count:], devices)
        is_split = FSDP in layout.stored_names(weight.declaration.axes)
        fsdp_axes, pieces = (layout.fsdp_axes, layout.shards(FSDP)) if is_split else ((), 1)
        empty = cls({}, {}, shares, weight.shape, weight.dtype, axes, (*in_use[:count],), fsdp_axes)

        def matrix(name: str, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
            rows = shares.length(name) + -shares.length(name) % pieces
            shape = devices * rows, math.prod(empty.outputs)
            return jax.ShapeDtypeStruct(shape, dtype, sharding=layout.sharding(*empty.matrix_axes))

        def vector(name: str, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
            shape = (devices * shares.length(name),)
            return jax.ShapeDtypeStruct(shape, dtype, sharding=layout.sharding(axes[0]))

        matrices = {"codes": scheme.code_dtype, "scales": jnp.dtype(scheme.scale_dtype)}
        vectors = {}
        if scheme.zero_points:
            matrices["zeros"] = jnp.dtype("int8")
        if shares.is_indexed:
            vectors["group_index"] = jnp.int32
        if scheme.gains:
            vectors["gains"] = jnp.bfloat16
        if scheme.activations and scheme.activations.static:
            vectors["input_scale"] = jnp.float32
        return empty.replace(
            by_output={name: matrix(name, dtype) for name, dtype in matrices.items()},
            by_input={name: vector(name, dtype) for name, dtype in vectors.items()},
        )

    @property
    def scheme(self) -> Scheme:
        return self.shares.scheme

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def codes(self) -> jax.Array:
        return self.by_output["codes"]

    @property
    def is_cast_and_scaled(self) -> bool:
        """Whether a device's weight is just its codes times one scale for each output."""
        return self.scheme.bits == 8 and self.shares.groups == 1 and not self.scheme.zero_points

    @property
    def matrix_axes(self) -> tuple[Names, Names]:
        return (*self.axes[0], FSDP) if self.fsdp_axes else self.axes[0], self.axes[1]

    @property
    def arrays(self) -> list:
        return jax.tree.leaves(self)

    @property
    def array_axes(self) -> list[tuple]:
        return [self.matrix_axes] * len(self.by_output) + [self.axes[:1]] * len(self.by_input)

    def holding(self, arrays: Iterable[Any]) -> "Quantized":
        return jax.tree.unflatten(jax.tree.structure(self), arrays)

    def map(self, change: Callable[[jax.Array], jax.Array]) -> "Quantized":
        """With each array that has a column for each output changed."""
        return self.replace(by_output=jax.tree.map(change, self.by_output))

    def columns(self, start: Any, count: int) -> "Quantized":
        return self.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, count, axis=1))

    def gathered(self) -> "Quantized":
        """Under FSDP, all of the device's share. It travels as codes."""
        if not self.fsdp_axes:
            return self
        gather = partial(jax.lax.all_gather, axis_name=self.fsdp_axes, tiled=True)
        return self.map(partial(gather, axis=self.codes.ndim - 2)).trimmed()

    def trimmed(self) -> "Quantized":
        """Without the rows that made it divide for FSDP."""
        rows = {name: x[..., : self.shares.length(name), :] for name, x in self.by_output.items()}
        return self.replace(by_output=rows)

    def levels(self, codes: jax.Array) -> list[jax.Array]:
        """Those of the one or two codes in each byte."""
        if self.scheme.bits == 8:
            return [codes.astype(jnp.float32)]
        wide = codes.astype(jnp.int32)
        halves = (wide << 28) >> 28, wide >> 4
        if self.scheme.type == "nf4":
            return [_look_up(self.scheme.codebook, half) for half in halves]
        return [half.astype(jnp.float32) for half in halves]

    def decode(self, dtype: DTypeLike) -> jax.Array:
        """The (inputs, outputs) that it stands for."""
        width, index = self.codes.shape[1], self.by_input.get("group_index")

        def for_each_slot(array: jax.Array) -> jax.Array:
            return array[:, None] if index is None else array.take(index, 0, mode="clip")[:, None]

        scales = for_each_slot(self.by_output["scales"].astype(jnp.float32))
        values = jnp.stack(self.levels(self.codes), axis=1).reshape(len(scales), -1, width)
        if self.scheme.zero_points:
            values -= for_each_slot(self.by_output["zeros"])
        values = (values * scales).reshape(-1, width)
        if self.scheme.gains:
            values *= self.by_input["gains"][:, None]
        return values[: self.shares.size].astype(dtype)

    def __getitem__(self, index: Any) -> jax.Array:
        devices = len(self.shares.spans)
        apart = jax.tree.map(lambda x: x.reshape(devices, -1, *x.shape[1:]), self)
        values = jax.vmap(lambda share: share.trimmed().decode(self.dtype))(apart)
        values = values.reshape(-1, values.shape[-1]).T
        whole = values.reshape(*self.outputs, -1, *self.shape[len(self.outputs) + 1 :])
        return pad_to(whole, self.shape)[index]

    def filled(self, sources: Sources) -> "Quantized":
        modules: dict[tuple, list[tuple[Part, Any]]] = {}  # several, if it is stacked
        for part, tensor in sources:
            assert isinstance(tensor, QuantizedTensor)
            assert tensor.scheme == self.scheme
            modules.setdefault(part.index, []).append((part.in_its_module, tensor))
        encoded: dict[tuple, list[Arrays]] = {}  # only of the modules that this host holds

        @cache
        def shared(index: tuple) -> Arrays:
            return modules[index][0][1].by_input()

        def vector(name: str, index: tuple, region: Region) -> np.ndarray:
            return self._read_vector(name, shared(index).get(name), region)

        def matrix(name: str, index: tuple, region: Region) -> np.ndarray:
            if index not in encoded:
                encoded[index] = [tensor.by_output() for _, tensor in modules[index]]
            places = [self._columns(part) for part, _ in modules[index]]
            return self._read_matrix(name, places, [own[name] for own in encoded[index]], region)

        def array(read: Callable, name: str, spec: Any) -> jax.Array:
            whole = assemble(spec, partial(_read_modules, partial(read, name), modules, spec.dtype))
            for own in (own for each in encoded.values() for own in each):
                own.pop(name, None)
            return whole

        return self.replace(
            by_input={name: array(vector, name, spec) for name, spec in self.by_input.items()},
            by_output={name: array(matrix, name, spec) for name, spec in self.by_output.items()},
        )

    def tensor(self, part: Part) -> QuantizedTensor:
        def pieces(array: Any) -> list[np.ndarray]:
            """Each device's, with the inputs last."""
            own = transposed(gather(entry(array, part.index)))
            return np.split(own, len(self.shares.spans), axis=-1)

        def by_output() -> Arrays:
            rows = self._columns(part.in_its_module)
            return {n: self.shares.join(n, pieces(x))[rows] for n, x in self.by_output.items()}

        def by_input() -> Arrays:
            stored = [n for n in self.by_input if n != "group_index" or self.scheme.act_order]
            return {name: self.shares.join(name, pieces(self.by_input[name])) for name in stored}

        return QuantizedTensor.of(part.file_shape, self.scheme, by_output, by_input, self.dtype)

    def _columns(self, part: Part) -> np.ndarray:
        """Where each of a part's rows goes, in ascending order."""
        numbers = np.arange(math.prod(self.outputs)).reshape(self.outputs)
        return numbers[part.region[: len(self.outputs)]].ravel()

    def _read_vector(self, name: str, whole: Any, region: Region) -> np.ndarray:
        device = region[0].start // (length := self.shares.length(name))
        if name == "group_index":
            return self.shares.group_index(whole, device).astype(np.int32)
        own = self.shares.cut(name, whole, device)
        return np.pad(own, (0, length - len(own))).astype(self.by_input[name].dtype)

    def _read_matrix(
        self, name: str, places: list[np.ndarray], parts: list[np.ndarray], region: Region
    ) -> np.ndarray:
        (rows, columns), spec = region, self.by_output[name]
        device, skipped = divmod(rows.start, spec.shape[-2] // len(self.shares.spans))
        # It is built as files have it, since a transfer to a device transposes faster than NumPy.
        block = np.zeros((columns.stop - columns.start, rows.stop - rows.start), spec.dtype)
        for place, part in zip(places, parts, strict=True):
            used = slice(*np.searchsorted(place, [columns.start, columns.stop]))
            own = self.shares.cut(name, part[used], device)[:, skipped : skipped + block.shape[1]]
            if name == "codes" and own.shape == block.shape and min(own.shape) > 1:
                return own.T
            block[place[used] - columns.start, : own.shape[1]] = own
        return block.T


def _read_modules(
    read: Callable, modules: Collection[tuple], dtype: np.dtype, region: Region
) -> np.ndarray:
    """A region of an array, from `read(index, region)` for each of the modules stacked in it."""
    if not (depth := len(next(iter(modules)))):
        return read((), region)
    block = np.zeros([span.stop - span.start for span in region], dtype)
    indices = product(*(range(span.start, span.stop) for span in region[:depth]))
    for place, index in zip(np.ndindex(block.shape[:depth]), indices, strict=True):
        if index in modules:
            block[place] = read(index, region[depth:])
    return block


def _look_up(codebook: np.ndarray, codes: jax.Array) -> jax.Array:
    """By one bit after another. Unlike a gather, selects fuse and vectorize everywhere."""
    levels: list = list(codebook)
    for bit in (1, 2, 4, 8):
        pairs = zip(levels[::2], levels[1::2], strict=True)
        levels = [jnp.where(codes & bit != 0, high, low) for low, high in pairs]
    return levels[0]
