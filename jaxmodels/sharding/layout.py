"""A mesh and its rules, resolved into shardings and padded sizes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from jaxmodels.errors import JaxModelsError
from jaxmodels.sharding.axes import AnyMesh, Axis, Rules, check_axis_name, check_rules

Name = str | tuple[str, ...] | None  # of one axis, or of several that were flattened into one
T = TypeVar("T")


@dataclass(frozen=True)
class Layout:
    """Answers every question that a layer has about devices. With no mesh, there is one device."""

    mesh: AnyMesh | None = None
    table: tuple[tuple[str, tuple[str, ...]], ...] = ()  # named axis -> mesh axes

    @classmethod
    def resolve(cls, mesh: AnyMesh | None, rules: Rules, kv_heads: int, group: int) -> "Layout":
        """Apply `rules` to `mesh`, for attention with `group` query heads to each KV head."""
        check_rules(mesh, rules)
        if mesh is None:
            return cls()
        factors = {axis: {axis: size} for axis, size in mesh.shape.items()}
        table = {
            name: (axis,) for name, axis in asdict(rules).items() if mesh.shape.get(axis, 1) > 1
        }
        if table.pop("heads", None):
            axis = str(rules.heads)
            outer, inner = _share_devices(mesh.shape[axis], kv_heads, group)
            if inner > 1:
                # Viewing the axis as two lets a KV head be one stored value on several devices.
                # Copies in a larger array would each get their own gradient, and drift apart.
                factors[axis] = {f"{axis}.kv": outer, f"{axis}.q": inner}
                table = {name: tuple(factors[on]) for name, (on,) in table.items()}
                table |= {"kv_heads": (f"{axis}.kv",), "heads": (f"{axis}.q",)}
        shape = {name: size for parts in factors.values() for name, size in parts.items()}
        return cls(_auto_mesh(mesh, shape), tuple(table.items()))

    @property
    def platform(self) -> str:
        if isinstance(self.mesh, Mesh):
            return str(self.mesh.devices.flat[0].platform)
        return jax.default_backend()

    def mesh_axes(self, name: Name) -> tuple[str, ...]:
        if not isinstance(name, str):
            return tuple(axis for each in name or () for axis in self.mesh_axes(each))
        check_axis_name(name)
        return () if name == "embed" else dict(self.table).get(name, ())  # but see `storage`

    def shards(self, name: Name) -> int:
        """How many pieces the named axis is cut into."""
        sizes = {} if self.mesh is None else self.mesh.shape
        return math.prod(sizes[axis] for axis in self.mesh_axes(name))

    def padded(self, axis: Axis) -> int:
        return axis.size + -axis.size % self.shards(axis.name)

    def share(self, axis: Axis) -> int:
        """How much of the axis each device has, padding included."""
        return self.padded(axis) // self.shards(axis.name)

    def sharding(self, *names: Name) -> NamedSharding | None:
        spec = self._spec(*names)
        return None if self.mesh is None else NamedSharding(self.mesh, spec)

    def storage(self, axes: Sequence[Axis]) -> NamedSharding | None:
        """How a parameter is kept. Unlike its uses, this may also be split along `embed`."""
        names: list[Name] = [axis.name for axis in axes]
        if "embed" in names and "embed" in dict(self.table):
            dim, copies = names.index("embed"), self.shards("batch")
            if axes[dim].size % copies:
                raise JaxModelsError(
                    f"A width of {axes[dim].size} can't be fully sharded over {copies} copies. "
                    "Choose a dp that divides it."
                )
            names[dim] = "batch"
        return self.sharding(*names)

    def store(self, x: jax.Array, axes: Sequence[Axis]) -> jax.Array:
        """Pin `x` to the sharding in which a parameter with these axes is kept."""
        return x if self.mesh is None else jax.lax.with_sharding_constraint(x, self.storage(axes))

    def in_use(self, param: Any) -> jax.Array:
        """A parameter's value, gathered if it is stored fully sharded."""
        return (
            self.constrain(param[...], *param.axes) if "embed" in dict(self.table) else param[...]
        )

    def _spec(self, *names: Name) -> PartitionSpec:
        return PartitionSpec(*(self.mesh_axes(name) or None for name in names))

    def fitting(self, shape: Sequence[int], *names: Name) -> NamedSharding | None:
        """Like `sharding`, but an axis that was trimmed to an uneven size stays whole."""
        return self.sharding(*map(self.if_even, names, shape))

    def if_even(self, name: Name, size: int) -> Name:
        return name if size % self.shards(name) == 0 else None

    def on_each_device(
        self, function: Callable, inputs: Sequence[Sequence[Name]], output: Sequence[Name]
    ) -> Callable:
        """`jax.shard_map`, given the axis names of each argument and of the result.

        Gradients are summed over devices once, on the way out, even if `function` is a loop.
        """
        if (mesh := self.mesh) is None or mesh.size == 1:
            return function
        # Claiming the axes of one device spares a sum over them, which would copy each gradient.
        single = tuple(axis for axis, size in mesh.shape.items() if size == 1)

        def spec(names: Sequence[Name]) -> PartitionSpec:
            first, *rest = (tuple(a for a in self.mesh_axes(n) if a not in single) for n in names)
            return PartitionSpec(*(axes or None for axes in (single + first, *rest)))

        given, made = tuple(map(spec, inputs)), spec(output)
        mapped = jax.shard_map(function, mesh=mesh, in_specs=given, out_specs=made, check_vma=False)

        def call(*args: Any) -> Any:
            with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):  # whatever the ambient one is
                return mapped(*args)

        return call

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
        real = jax.lax.broadcasted_iota(jnp.int32, x.shape, dim % x.ndim) < axis.size
        return jnp.where(real, x, fill)

    def run(self, function: Callable[..., T], *args: Any) -> T:
        """Call `function`, which expects Auto axes, even if the caller works with Explicit ones."""
        return function(*args) if self.mesh is None else with_auto_axes(function, *args)


def with_auto_axes(function: Callable[..., T], *args: Any) -> T:
    """Call `function`. If that takes turning Explicit axes off, its results are replicated."""
    arrays = [leaf for leaf in jax.tree.leaves(args) if isinstance(leaf, jax.Array)]
    meshes = [jax.sharding.get_abstract_mesh(), *(_mesh_of(array) for array in arrays)]
    if not (explicit := [mesh for mesh in meshes if mesh.explicit_axes]):
        return function(*args)
    whole = NamedSharding(explicit[-1], PartitionSpec())
    return jax.jit(jax.sharding.auto_axes(function, out_sharding=whole))(*args)


def pad_to(x: jax.Array, shape: Sequence[int]) -> jax.Array:
    """Append zeros along each leading axis of `x`, up to `shape`."""
    extra = [(0, new - old) for new, old in zip(shape, x.shape, strict=False)]
    if not any(after for _, after in extra):
        return x
    return jnp.pad(x, extra + [(0, 0)] * (x.ndim - len(extra)))


def _mesh_of(array: jax.Array) -> AbstractMesh:
    return jax.typeof(array).sharding.mesh


def _share_devices(devices: int, kv_heads: int, group: int) -> tuple[int, int]:
    """Factor `devices` into those across KV heads and those across the heads of one group.

    No device holds two KV heads unless it must, and then the busiest has as few query heads as
    it can. Ties go to the larger first factor, which keeps q, k and v in one matmul.
    """
    outers = [n for n in range(devices, min(kv_heads, devices) - 1, -1) if devices % n == 0]
    outer = min(outers, key=lambda n: math.ceil(group / (devices // n)))
    return outer, devices // outer


def _auto_mesh(mesh: AnyMesh, shape: dict[str, int]) -> AnyMesh:
    names, sizes, types = tuple(shape), tuple(shape.values()), (AxisType.Auto,) * len(shape)
    if isinstance(mesh, AbstractMesh):
        return AbstractMesh(sizes, names, types)
    return Mesh(mesh.devices.reshape(sizes), names, types)
