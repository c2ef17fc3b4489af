"""A model as a table of its weights, with one layer standing for all."""

import posixpath
from typing import Any

import jax

from jaxmodels.display import Table, any_layer, byte_size, counted
from jaxmodels.quantization.format import Quantized
from jaxmodels.sharding.memory import device_bytes
from jaxmodels.sharding.parameters import Role, named_params, paths_with_role


def summary(model: Any) -> Table:
    image_encoder = [path.replace(".", "/") for path in paths_with_role(model, Role.IMAGE_ENCODER)]

    def row(path: str, param: Any) -> tuple[str, ...]:
        if param.declaration.role is Role.IMAGE_ENCODER:  # it has hundreds
            return posixpath.commonpath(image_encoder).replace("/", ".") + ".*", "", "", ""
        value, axes = param.get_value(), param.declaration.axes
        kind = value.scheme.type if isinstance(value, Quantized) else getattr(value, "dtype", "")
        cuts = map(model.layout.shards, model.layout.stored_names(axes))
        shape = (
            f"{a.name} {a.size}/{n}" if n > 1 else f"{a.name} {a.size}"
            for a, n in zip(axes, cuts, strict=True)
        )
        return any_layer(path), str(kind), ", ".join(shape), held(value)

    def held(tree: Any) -> str:
        known = all(isinstance(x, jax.Array | jax.ShapeDtypeStruct) for x in jax.tree.leaves(tree))
        return byte_size(device_bytes(tree)) if known else "?"

    title = (
        f"{type(model).__name__}{' (abstract)' if model.is_abstract else ''}: "
        f"{model.num_parameters():,} parameters on {mesh_label(model.mesh)}, "
        f"{held(model)} on each device"
    )
    rows = counted((row(*each), 1) for each in named_params(model).items())
    return Table(title, ("count", "name", "dtype", "axes (size/devices)", "on each device"), rows)


def mesh_label(mesh: Any) -> str:
    sizes = {} if mesh is None else mesh.shape
    return ", ".join(f"{name}={n}" for name, n in sizes.items() if n > 1) or "one device"
