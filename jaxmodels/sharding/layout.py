"""A mesh and its rules, resolved into shardings and padded sizes.

A model has one `Layout`, and each of its layers keeps it. A layer speaks only of named axes, as in
`layout.constrain(x, "batch", None, "mlp")`, and so is the same code on every mesh.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from jaxmodels.sharding.axes import (
    AnyMesh,
    Axis,
    GatheredAxis,
    Rules,
    RuleTable,
    check_rules,
    default_rule,
    rule_table,
)

Name = str | tuple[str, ...] | None  # of one axis, or of several that were flattened into one
T = TypeVar("T")
# True while one block is traced for all the stages of a pipeline, under a `jax.vmap` over them.
over_stages = jax.make_user_context(False)
FSDP = "stored embed"  # the name of `embed` where it is split, which is never while it is in use
STACKING_AXES = ("layer", "stage", "expert")  # along which a parameter holds several modules


class DeviceType(NamedTuple):
    """What a mesh is made of, which is all that the choice of kernels may depend on."""

    platform: str
    kind: str = ""
    compute_capability: str = ""  # of a GPU, such as "9.0"


@dataclass(frozen=True)
class Layout:
    """Answers every question that a layer has about devices. With no mesh, there is one device."""

    mesh: AnyMesh | None = None
    table: tuple[tuple[str, tuple[str, ...]], ...] = ()  # named axis -> mesh axes
    device: DeviceType | None = None  # with no mesh, if it isn't JAX's default one

    @classmethod
    def resolve(cls, mesh: AnyMesh | None, rules: Rules, kv_heads: int, group: int) -> "Layout":
        """Apply `rules` to `mesh`, for attention with `group` query heads to each KV head."""
        check_rules(mesh, rules)
        if mesh is None:
            return cls()
        table = {
            name: tuple(axis for axis in mesh_axes if mesh.shape.get(axis, 1) > 1)
            for name, mesh_axes in rule_table(rules).items()
        }
        devices_of_heads = math.prod(mesh.shape[axis] for axis in table["heads"])
        sharing = _devices_per_kv_head(devices_of_heads, kv_heads, group)
        shape, table = _with_axes_for_query_heads(dict(mesh.shape), table, sharing)
        table["residual"] = table["sequence"] + table["residual"]
        return cls(_auto_mesh(mesh, shape), tuple(table.items()))

    @property
    def device_type(self) -> DeviceType:
        """Of the mesh's devices, which needn't be present. With none, of JAX's default device."""
        if self.device is not None:
            return self.device
        if isinstance(self.mesh, AbstractMesh) and self.mesh.abstract_device is not None:
            stated = self.mesh.abstract_device
            return DeviceType(stated.platform, stated.device_kind)
        if isinstance(self.mesh, Mesh):
            device = self.mesh.devices.flat[0]
        else:
            device = jax.local_devices()[0]
        capability = str(getattr(device, "compute_capability", ""))
        return DeviceType(device.platform, device.device_kind, capability)

    @property
    def local(self) -> "Layout":
        """For a module that runs within `on_each_device`, on one device's shard of its weights."""
        return Layout(device=self.device_type)

    @property
    def fsdp_axes(self) -> tuple[str, ...]:
        """The mesh axes that split stored weights along `embed`."""
        return dict(self.table).get("embed", ())

    def mesh_axes(self, name: Name) -> tuple[str, ...]:
        """Those that split the named axis while it is in use. `embed` is then always whole."""
        if name is None or name == "embed":
            return ()
        if not isinstance(name, str):
            return tuple(axis for flattened in name for axis in self.mesh_axes(flattened))
        if name == FSDP:
            return self.fsdp_axes
        default = self.mesh_axes(default_rule(name))
        return dict(self.table).get(name, default)

    def shards(self, name: Name) -> int:
        """How many pieces the named axis is cut into."""
        sizes = {} if self.mesh is None else self.mesh.shape
        return math.prod(sizes[axis] for axis in self.mesh_axes(name))

    def padded(self, axis: Axis) -> int:
        """The size of the axis in an array: the next that its shards divide."""
        name = FSDP if isinstance(axis, GatheredAxis) else axis.name
        return axis.size + -axis.size % self.shards(name)

    def shard_size(self, axis: Axis) -> int:
        """How much of the axis each device works on, padding included."""
        return -(-axis.size // self.shards(axis.name))

    def sharding(self, *names: Name) -> NamedSharding | None:
        """For an array with these named axes. None without a mesh."""
        spec = PartitionSpec(*(self.mesh_axes(name) or None for name in names))
        return None if self.mesh is None else NamedSharding(self.mesh, spec)

    def stored_names(self, axes: Sequence[Axis]) -> tuple[str, ...]:
        """What splits each axis of a parameter where it is kept. Vectors aren't worth gathering."""
        names = [axis.name for axis in axes]
        is_matrix = sum(name not in STACKING_AXES for name in names) > 1
        if self.fsdp_axes and is_matrix and "embed" in names:
            dim = names.index("embed")
            if self.padded(axes[dim]) % self.shards(FSDP) == 0:
                names[dim] = FSDP
        return tuple(names)

    def storage(self, axes: Sequence[Axis]) -> NamedSharding | None:
        """How a parameter is kept. Unlike its uses, this may also be split along `embed`."""
        return self.sharding(*self.stored_names(axes))

    def store(self, x: jax.Array, axes: Sequence[Axis]) -> jax.Array:
        """Pin `x` to the sharding in which a parameter with these axes is kept."""
        return x if self.mesh is None else jax.lax.with_sharding_constraint(x, self.storage(axes))

    def fitting(self, shape: Sequence[int], *names: Name) -> NamedSharding | None:
        """Like `sharding`, but an axis that was trimmed to an uneven size stays whole."""
        return self.sharding(*map(self.if_even, names, shape))

    def if_even(self, name: Name, size: int) -> Name:
        """`name` if its shards divide `size`, and otherwise None, which keeps an axis whole."""
        return name if size % self.shards(name) == 0 else None

    def on_each_device(
        self,
        function: Callable[..., T],
        inputs: Sequence[Sequence[Name]],
        output: Sequence[Name],
        *,
        check_vma: bool = False,
    ) -> Callable[..., T]:
        """`jax.shard_map`, given the axis names of each argument and of the result.

        Gradients are summed over devices once, on the way out, even if `function` is a loop.
        With `check_vma` they are summed where they arise, over the devices on which they differ.
        In a block, `function` must take all traced values as arguments, for a pipeline's sake.
        """
        mesh = self.mesh
        if mesh is None or mesh.size == 1:
            return function
        if over_stages.value and not check_vma:
            function = _on_its_own_stage(function)
        mapped = jax.shard_map(
            function,
            mesh=mesh,
            in_specs=tuple(self._manual_spec(mesh, names) for names in inputs),
            out_specs=self._manual_spec(mesh, output),
            check_vma=check_vma,
        )

        def call(*args: PyTree) -> T:
            with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):  # whatever the ambient one is
                return mapped(*args)

        return call

    def _manual_spec(self, mesh: AnyMesh, names: Sequence[Name]) -> PartitionSpec:
        """For `shard_map`. The first dimension also claims each mesh axis that has one device.

        That spares a sum over those axes, which would copy each gradient.
        """
        of_one_device = tuple(axis for axis, size in mesh.shape.items() if size == 1)
        dims = [
            tuple(axis for axis in self.mesh_axes(name) if axis not in of_one_device)
            for name in names
        ]
        dims[0] = of_one_device + dims[0]
        return PartitionSpec(*(mesh_axes or None for mesh_axes in dims))

    def constrain(self, x: jax.Array, *names: Name) -> jax.Array:
        """Pin the sharding of `x`. Its axes past `names` stay whole."""
        sharding = self.fitting(x.shape, *names)
        return x if sharding is None else jax.lax.with_sharding_constraint(x, sharding)

    def trim(self, x: jax.Array, batch: int) -> jax.Array:
        """Drop the rows that were added to make a batch divide."""
        return x if len(x) == batch else self.constrain(x[:batch], "batch")

    def mask_padding(self, x: jax.Array, axis: Axis, dim: int, fill: float = 0) -> jax.Array:
        """Overwrite the padded entries of `axis`, which is dimension `dim` of `x`."""
        if x.shape[dim] == axis.size:
            return x
        is_real = jax.lax.broadcasted_iota(jnp.int32, x.shape, dim % x.ndim) < axis.size
        return jnp.where(is_real, x, fill)

    def run(self, function: Callable[..., T], *args: PyTree) -> T:
        """Call `function`, which expects Auto axes, even if the caller works with Explicit ones."""
        return function(*args) if self.mesh is None else with_auto_axes(function, *args)


def with_auto_axes(function: Callable[..., T], *args: PyTree) -> T:
    """Call `function`. If that takes turning Explicit axes off, its results are replicated."""
    arrays = [leaf for leaf in jax.tree.leaves(args) if isinstance(leaf, jax.Array)]
    meshes = [jax.sharding.get_abstract_mesh(), *(_mesh_of(array) for array in arrays)]
    explicit = [mesh for mesh in meshes if mesh.explicit_axes]
    if not explicit:
        return function(*args)
    whole = NamedSharding(explicit[-1], PartitionSpec())
    return jax.jit(jax.sharding.auto_axes(function, out_sharding=whole))(*args)


def pad_to(x: jax.Array, shape: Sequence[int]) -> jax.Array:
    """Append zeros along each leading axis of `x`, up to `shape`."""
    margins = [(0, 0)] * x.ndim
    for dim, (new_size, size) in enumerate(zip(shape, x.shape, strict=False)):
        margins[dim] = 0, new_size - size
    return jnp.pad(x, margins) if any(after for _, after in margins) else x


def _on_its_own_stage(function: Callable[..., T]) -> Callable[..., T]:
    """A device has one stage. Mapped even over one, loops and branches would become selects."""
    unmapped = jax.custom_batching.custom_vmap(function)

    @unmapped.def_vmap
    def drop_the_axis(size: int, is_mapped: list[PyTree], *args: PyTree) -> tuple[PyTree, PyTree]:
        arrays = jax.tree.map(lambda x, mapped: x[0] if mapped else x, list(args), is_mapped)
        result = function(*arrays)
        return jax.tree.map(lambda x: x[None], result), jax.tree.map(lambda _: True, result)

    return unmapped


def _mesh_of(array: jax.Array) -> AbstractMesh:
    return jax.typeof(array).sharding.mesh


def _devices_per_kv_head(devices: int, kv_heads: int, group: int) -> int:
    """How many of `devices` share one KV head, and split its group of query heads.

    No device holds two KV heads unless it must, and then the busiest has as few query heads as
    it can. Ties go to the least sharing, which keeps q, k and v in one matmul.
    """
    options = [
        sharing
        for sharing in range(1, devices + 1)
        if devices % sharing == 0 and devices // sharing >= min(kv_heads, devices)
    ]
    return min(options, key=lambda sharing: math.ceil(group / sharing))


def _with_axes_for_query_heads(
    shape: dict[str, int], table: RuleTable, sharing: int
) -> tuple[dict[str, int], RuleTable]:
    """View an axis such as `tp` as `tp.kv` and `tp.q`, so that `sharing` devices have a KV head.

    The KV head is then one stored value on several devices. Copies in a larger array would each
    get their own gradient, and drift apart.
    """
    views = {axis: {axis: size} for axis, size in shape.items()}
    query_axes: list[str] = []
    for axis in reversed(table["heads"]):
        size = math.gcd(sharing, shape[axis])
        if size > 1:
            views[axis] = {f"{axis}.kv": shape[axis] // size, f"{axis}.q": size}
            query_axes.append(f"{axis}.q")
            sharing //= size

    new_table = {
        name: tuple(viewed for axis in mesh_axes for viewed in views[axis])
        for name, mesh_axes in table.items()
    }
    new_table["heads"] = tuple(query_axes)
    new_table["kv_heads"] = tuple(axis for axis in new_table["kv_heads"] if axis not in query_axes)
    new_shape = {viewed: size for view in views.values() for viewed, size in view.items()}
    return new_shape, new_table


def _auto_mesh(mesh: AnyMesh, shape: dict[str, int]) -> AnyMesh:
    names, sizes, types = tuple(shape), tuple(shape.values()), (AxisType.Auto,) * len(shape)
    if isinstance(mesh, AbstractMesh):
        return AbstractMesh(sizes, names, types, abstract_device=mesh.abstract_device)
    return Mesh(mesh.devices.reshape(sizes), names, types)
