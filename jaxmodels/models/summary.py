"""A model as a table of its weights, with one layer standing for all."""

from typing import Any

import jax

from jaxmodels.display import Table, any_layer, byte_size, counted
from jaxmodels.sharding.memory import device_bytes
from jaxmodels.sharding.parameters import named_params
from jaxmodels.sharding.quantized import Quantized


def summary(model: Any) -> Table:
    def row(path: str, param: Any) -> tuple[str, ...]:
        if ".enc." in path:  # MAGMA's ResNet has hundreds
            return path.partition(".enc.")[0] + ".enc.*", "", "", ""
        value, axes = param.get_value(), param.declaration.axes
        kind = f"int{value.bits}" if isinstance(value, Quantized) else getattr(value, "dtype", "")
        cuts = [model.layout.shards(axis.name) for axis in axes]
        shape = (f"{a.name} {a.size}" + f"/{n}" * (n > 1) for a, n in zip(axes, cuts, strict=True))
        return any_layer(path), str(kind), ", ".join(shape), held(value)

    def held(tree: Any) -> str:
        known = all(isinstance(x, jax.Array | jax.ShapeDtypeStruct) for x in jax.tree.leaves(tree))
        return byte_size(device_bytes(tree)) if known else "?"

    title = (
        f"{type(model).__name__}{' (abstract)' * model.is_abstract}: "
        f"{model.num_parameters():,} parameters on {mesh_label(model.mesh)}, "
        f"{held(model)} on each device"
    )
    rows = counted((row(*each), 1) for each in named_params(model).items())
    return Table(title, ("count", "name", "dtype", "axes (size/devices)", "on each device"), rows)


def mesh_label(mesh: Any) -> str:
    sizes = {} if mesh is None else mesh.shape
    return ", ".join(f"{name}={n}" for name, n in sizes.items() if n > 1) or "one device"
