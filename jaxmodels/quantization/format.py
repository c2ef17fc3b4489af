"""A quantized weight on the devices: its arrays, and the way into them and out of them.

A `Quantized` is the value of an `nnx.Param`, in place of an array. `abstract` lays it out for a
mesh, `filled` loads it, and `kernels/quantized.py` multiplies by it.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from itertools import product
from types import EllipsisType

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, struct
from jax.typing import ArrayLike, DTypeLike

from jaxmodels.quantization.scheme import Scheme
from jaxmodels.quantization.shards import InputShards
from jaxmodels.quantization.tensor import Arrays, QuantizedTensor
from jaxmodels.sharding.hosts import transposed
from jaxmodels.sharding.layout import FSDP, Layout, pad_to
from jaxmodels.sharding.parameters import Part, Region
from jaxmodels.sharding.stacking import abstract_one_of, grown
from jaxmodels.sharding.tensors import EncodedWeight, Sources, assemble, entry, gather

Names = tuple[str, ...]
StackIndex = tuple[int, ...]  # of one module in a stacked parameter. Empty if it isn't stacked


class Quantized(struct.PyTreeNode, EncodedWeight):
    """Stands in for a padded weight of (*outputs, *inputs), with the arrays that its scheme has.

    Each array's first axis runs over the inputs, one device's shard after another. FSDP splits
    those of `by_output` further, along that same axis. Only `__getitem__`, `filled` and `tensor`
    take the whole mesh's arrays. The other methods are for one device's, under `jax.shard_map`.
    In a stacked parameter the arrays have leading axes too, and the fields describe one entry.

    Attributes:
        by_output: The codes, scales and zeros, each with a column for each output.
        by_input: The group_index, gains and input_scale.
        shards: How the inputs are cut up.
        shape: That of the plain weight.
        dtype: That of the plain weight.
        axes: The names of the input axes, and of the output axes.
        outputs: The shape of the outputs, as a product has it.
        fsdp_axes: The mesh axes that split it only while it is stored.
    """

    by_output: dict[str, jax.Array]
    by_input: dict[str, jax.Array]
    shards: InputShards = struct.field(pytree_node=False)
    shape: tuple[int, ...] = struct.field(pytree_node=False)
    dtype: np.dtype = struct.field(pytree_node=False)
    axes: tuple[Names, Names] = struct.field(pytree_node=False)
    outputs: tuple[int, ...] = struct.field(pytree_node=False)
    fsdp_axes: Names = struct.field(pytree_node=False)

    @classmethod
    def abstract(cls, weight: nnx.Param, layout: Layout, scheme: Scheme) -> "Quantized":
        """The shapes and shardings that the abstract `weight` has when it is quantized."""
        if stacks := weight.declaration.stacks:
            one_module = cls.abstract(abstract_one_of(weight), layout, scheme)
            return jax.tree.map(partial(grown, stack=stacks[0], layout=layout), one_module)

        outputs, inputs = weight.declaration.groups
        output_names = weight.axes[: len(outputs)]
        input_names = weight.axes[len(outputs) :]
        padded_outputs, padded_inputs = (
            tuple(layout.shard_size(axis) * layout.shards(axis.name) for axis in axes)
            for axes in (outputs, inputs)
        )
        true_inputs = [axis.size for axis in inputs]
        is_split = FSDP in layout.stored_names(weight.declaration.axes)
        empty = cls(
            by_output={},
            by_input={},
            shards=InputShards.of(scheme, true_inputs, padded_inputs, layout.shards(input_names)),
            shape=weight.shape,
            dtype=weight.dtype,
            axes=(input_names, output_names),
            outputs=padded_outputs,
            fsdp_axes=layout.fsdp_axes if is_split else (),
        )
        return empty._with_abstract_arrays(layout)

    def _with_abstract_arrays(self, layout: Layout) -> "Quantized":
        shards = self.shards
        scheme = self.scheme
        fsdp_devices = layout.shards(FSDP) if self.fsdp_axes else 1

        def matrix(name: str, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
            rows = shards.length(name) + -shards.length(name) % fsdp_devices
            shape = (shards.devices * rows, math.prod(self.outputs))
            return jax.ShapeDtypeStruct(shape, dtype, sharding=layout.sharding(*self.matrix_axes))

        def vector(name: str, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
            shape = (shards.devices * shards.length(name),)
            return jax.ShapeDtypeStruct(shape, dtype, sharding=layout.sharding(self.axes[0]))

        matrices = {"codes": scheme.code_dtype, "scales": jnp.dtype(scheme.scale_dtype)}
        if scheme.zero_points:
            matrices["zeros"] = jnp.dtype("int8")
        vectors = {}
        if shards.is_indexed:
            vectors["group_index"] = jnp.int32
        if scheme.gains:
            vectors["gains"] = jnp.bfloat16
        if scheme.activations and scheme.activations.static:
            vectors["input_scale"] = jnp.float32
        return self.replace(
            by_output={name: matrix(name, dtype) for name, dtype in matrices.items()},
            by_input={name: vector(name, dtype) for name, dtype in vectors.items()},
        )

    @property
    def scheme(self) -> Scheme:
        return self.shards.scheme

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def codes(self) -> jax.Array:
        return self.by_output["codes"]

    @property
    def float_scales(self) -> jax.Array:
        """The scales in float32."""
        scales = self.by_output["scales"]
        if self.scheme.has_exponent_scales:  # float32 has the same exponent, above its mantissa
            return (scales.astype(jnp.uint32) << 23).view(jnp.float32)
        return scales.astype(jnp.float32)

    @property
    def is_cast_and_scaled(self) -> bool:
        """Whether a device's weight is just its codes times one scale for each output."""
        return self.scheme.bits == 8 and self.shards.groups == 1 and not self.scheme.zero_points

    @property
    def matrix_axes(self) -> tuple[Names, Names]:
        """What splits the rows and the columns of the arrays in `by_output`."""
        inputs, outputs = self.axes
        return ((*inputs, FSDP) if self.fsdp_axes else inputs), outputs

    @property
    def arrays(self) -> list[jax.Array]:
        return jax.tree.leaves(self)

    @property
    def array_axes(self) -> list[tuple[Names, ...]]:
        """What splits each of `arrays`."""
        return [self.matrix_axes] * len(self.by_output) + [self.axes[:1]] * len(self.by_input)

    def holding(self, arrays: Iterable[jax.Array]) -> "Quantized":
        """With these in place of `arrays`."""
        return jax.tree.unflatten(jax.tree.structure(self), arrays)

    def map(self, change: Callable[[jax.Array], jax.Array]) -> "Quantized":
        """With each array in `by_output` changed."""
        return self.replace(by_output=jax.tree.map(change, self.by_output))

    def columns(self, start: ArrayLike, count: int) -> "Quantized":
        """Only some of its outputs."""
        return self.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, count, axis=1))

    def gathered(self) -> "Quantized":
        """Under FSDP, all of the device's shard. It travels as codes."""
        if not self.fsdp_axes:
            return self
        gather = partial(jax.lax.all_gather, axis_name=self.fsdp_axes, tiled=True)
        return self.map(partial(gather, axis=self.codes.ndim - 2)).trimmed()

    def trimmed(self) -> "Quantized":
        """Without the rows that made it divide for FSDP."""
        arrays = {name: x[..., : self.shards.length(name), :] for name, x in self.by_output.items()}
        return self.replace(by_output=arrays)

    def levels(self, codes: jax.Array) -> list[jax.Array]:
        """Those of the one or two codes in each byte."""
        if self.scheme.bits == 8:
            return [codes.astype(jnp.float32)]
        wide = codes.astype(jnp.int32)
        halves = ((wide << 28) >> 28, wide >> 4)
        if self.scheme.type == "int4":
            return [half.astype(jnp.float32) for half in halves]
        return [_look_up(self.scheme.codebook, half) for half in halves]

    def decode(self, dtype: DTypeLike) -> jax.Array:
        """The (inputs, outputs) that it stands for."""
        outputs = self.codes.shape[1]
        group_index = self.by_input.get("group_index")

        def for_each_slot(by_group: jax.Array) -> jax.Array:
            if group_index is None:
                return by_group[:, None]
            return by_group.take(group_index, axis=0, mode="clip")[:, None]

        scales = for_each_slot(self.float_scales)
        values = jnp.stack(self.levels(self.codes), axis=1).reshape(len(scales), -1, outputs)
        if self.scheme.zero_points:
            values -= for_each_slot(self.by_output["zeros"])
        values = (values * scales).reshape(-1, outputs)
        if self.scheme.gains:
            values *= self.by_input["gains"][:, None]
        return values[: self.shards.size].astype(dtype)

    def __getitem__(self, index: Region | EllipsisType) -> jax.Array:
        by_device = jax.tree.map(lambda x: x.reshape(self.shards.devices, -1, *x.shape[1:]), self)
        values = jax.vmap(lambda shard: shard.trimmed().decode(self.dtype))(by_device)
        matrix = values.reshape(-1, values.shape[-1]).T
        whole = matrix.reshape(*self.outputs, -1, *self.shape[len(self.outputs) + 1 :])
        return pad_to(whole, self.shape)[index]

    def filled(self, sources: Sources) -> "Quantized":
        reader = _Reader(self, sources)
        return self.replace(
            by_input={name: reader.load(name) for name in self.by_input},
            by_output={name: reader.load(name) for name in self.by_output},
        )

    def tensor(self, part: Part) -> QuantizedTensor:
        def on_host(name: str, array: jax.Array) -> np.ndarray:
            inputs_last = transposed(gather(entry(array, part.index)))
            return self.shards.join(name, np.split(inputs_last, self.shards.devices, axis=-1))

        def by_output() -> Arrays:
            rows = self.columns_of(part.in_its_module)
            return {name: on_host(name, array)[rows] for name, array in self.by_output.items()}

        def by_input() -> Arrays:
            arrays = dict(self.by_input)
            if not self.scheme.act_order:
                arrays.pop("group_index", None)  # only the mesh made it necessary
            return {name: on_host(name, array) for name, array in arrays.items()}

        return QuantizedTensor.of(part.file_shape, self.scheme, by_output, by_input, self.dtype)

    def columns_of(self, part: Part) -> np.ndarray:
        """The column in which each of a part's rows is kept, in ascending order."""
        numbers = np.arange(math.prod(self.outputs)).reshape(self.outputs)
        return numbers[part.region[: len(self.outputs)]].ravel()


class _Reader:
    """Loads the arrays of an abstract `Quantized`. It reads only the modules that this host has."""

    def __init__(self, weight: Quantized, sources: Sources) -> None:
        self.weight = weight
        self.parts: dict[StackIndex, list[Part]] = defaultdict(list)
        self.tensors: dict[StackIndex, list[QuantizedTensor]] = defaultdict(list)
        for part, tensor in sources:
            assert isinstance(tensor, QuantizedTensor)
            assert tensor.scheme == weight.scheme
            self.parts[part.index].append(part.in_its_module)
            self.tensors[part.index].append(tensor)
        self.stack_depth = len(sources[0][0].index)
        # A tensor reads or rounds all its arrays at once, so they wait here for their turns.
        self.by_output: dict[StackIndex, list[Arrays]] = {}
        self.by_input: dict[StackIndex, Arrays] = {}

    def load(self, name: str) -> jax.Array:
        like = (self.weight.by_output | self.weight.by_input)[name]
        spec = jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=like.sharding)
        array = assemble(spec, partial(self._read_stack, name, spec.dtype))
        for module in self.by_output.values():
            for arrays in module:
                arrays.pop(name, None)
        return array

    def _read_stack(self, name: str, dtype: np.dtype, region: Region) -> np.ndarray:
        """A region of the named array, which may span several stacked modules."""
        read = self._read_matrix if name in self.weight.by_output else self._read_vector
        depth = self.stack_depth
        if not depth:
            return read(name, (), region)
        block = np.zeros([span.stop - span.start for span in region], dtype)
        indices = product(*(range(span.start, span.stop) for span in region[:depth]))
        for place, index in zip(np.ndindex(block.shape[:depth]), indices, strict=True):
            if index in self.tensors:  # the others are padding
                block[place] = read(name, index, region[depth:])
        return block

    def _read_vector(self, name: str, index: StackIndex, region: Region) -> np.ndarray:
        if index not in self.by_input:
            self.by_input[index] = self.tensors[index][0].by_input()
        shards = self.weight.shards
        length = shards.length(name)
        device = region[0].start // length
        if name == "group_index":
            return shards.group_index(self.by_input[index].get(name), device).astype(np.int32)
        shard = shards.cut(name, self.by_input[index][name], device)
        return np.pad(shard, (0, length - len(shard))).astype(self.weight.by_input[name].dtype)

    def _read_matrix(self, name: str, index: StackIndex, region: Region) -> np.ndarray:
        if index not in self.by_output:
            self.by_output[index] = [tensor.by_output() for tensor in self.tensors[index]]
        shards = self.weight.shards
        spec = self.weight.by_output[name]
        rows, columns = region
        device, first_row = divmod(rows.start, spec.shape[-2] // shards.devices)
        # It is built as files have it, since a transfer to a device transposes faster than NumPy.
        block = np.zeros((columns.stop - columns.start, rows.stop - rows.start), spec.dtype)
        for part, arrays in zip(self.parts[index], self.by_output[index], strict=True):
            places = self.weight.columns_of(part)
            wanted = slice(*np.searchsorted(places, [columns.start, columns.stop]))
            shard = shards.cut(name, arrays[name][wanted], device)
            shard = shard[:, first_row : first_row + block.shape[1]]
            if name == "codes" and shard.shape == block.shape and min(shard.shape) > 1:
                return shard.T  # it fills the block by itself, so it needs no copy
            block[places[wanted] - columns.start, : shard.shape[1]] = shard
        return block.T


def _look_up(codebook: np.ndarray, codes: jax.Array) -> jax.Array:
    """`codebook[codes]`, by one bit after another. Unlike a gather, selects fuse and vectorize."""
    levels = list(codebook)
    for bit in (1, 2, 4, 8):
        pairs = zip(levels[::2], levels[1::2], strict=True)
        levels = [jnp.where(codes & bit != 0, high, low) for low, high in pairs]
    return levels[0]
