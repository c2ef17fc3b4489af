"""What printing a model shows: a table of its weights, with one layer standing for all."""

import posixpath
from collections.abc import Iterable
from typing import TYPE_CHECKING

import jax
from flax import nnx

from jaxmodels.display import Table, any_layer, byte_size, counted
from jaxmodels.quantization.format import Quantized
from jaxmodels.sharding.axes import AnyMesh
from jaxmodels.sharding.layout import Layout
from jaxmodels.sharding.memory import device_bytes
from jaxmodels.sharding.parameters import Role, named_params, paths_with_role

if TYPE_CHECKING:
    from jaxmodels.modeling.base import Model

_COLUMNS = ("count", "name", "dtype", "axes (size/devices)", "on each device")


def summary(model: "Model") -> Table:
    # An image encoder has hundreds of weights, so they share a row.
    image_encoder = _common_prefix(paths_with_role(model, Role.IMAGE_ENCODER))
    rows = []
    for path, param in named_params(model).items():
        if param.declaration.role is Role.IMAGE_ENCODER:
            rows.append((f"{image_encoder}.*", "", "", ""))
        else:
            rows.append(_row(path, param, model.layout))

    name = type(model).__name__ + (" (abstract)" if model.is_abstract else "")
    title = (
        f"{name}: {model.num_parameters():,} parameters on {mesh_label(model.mesh)}, "
        f"{_size_on_a_device(model)} on each device"
    )
    return Table(title, _COLUMNS, counted((row, 1) for row in rows))


def mesh_label(mesh: AnyMesh | None) -> str:
    sizes = {} if mesh is None else mesh.shape
    return ", ".join(f"{name}={size}" for name, size in sizes.items() if size > 1) or "one device"


def _row(path: str, param: nnx.Variable, layout: Layout) -> tuple[str, str, str, str]:
    value, axes = param.get_value(), param.declaration.axes
    dtype = value.scheme.type if isinstance(value, Quantized) else getattr(value, "dtype", "")
    labels = []
    for axis, stored_name in zip(axes, layout.stored_names(axes), strict=True):
        shards = layout.shards(stored_name)
        labels.append(f"{axis.name} {axis.size}" + (f"/{shards}" if shards > 1 else ""))
    return any_layer(path), str(dtype), ", ".join(labels), _size_on_a_device(value)


def _size_on_a_device(tree: object) -> str:
    """It is unknown for a model whose leaves aren't arrays, such as a tree of labels."""
    if all(isinstance(leaf, jax.Array | jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(tree)):
        return byte_size(device_bytes(tree))
    return "?"


def _common_prefix(paths: Iterable[str]) -> str:
    as_folders = [path.replace(".", "/") for path in paths]
    return posixpath.commonpath(as_folders).replace("/", ".") if as_folders else ""
