"""Refusing a model whose weights can't fit, before they are downloaded or read."""

from dataclasses import replace
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh

from jaxmodels.checkpoints.source import Checkpoint
from jaxmodels.display import byte_size
from jaxmodels.errors import JaxModelsError
from jaxmodels.models.packing import Packing
from jaxmodels.models.sizing import Options, advice, at_depth
from jaxmodels.sharding.axes import Rules
from jaxmodels.sharding.memory import room_on


def require_room(
    checkpoint: Checkpoint, packing: Packing, mesh: Mesh | None, rules: Rules | None, dtype: Any
) -> None:
    devices = jax.local_devices()[:1] if mesh is None else list(mesh.local_devices)
    shallow = replace(checkpoint, config=checkpoint.config.with_one_layer())
    axis = (rules or Rules()).mlp or "tp"
    sizes = {axis: 1} | ({} if mesh is None else dict(mesh.shape))

    def needs(options: Options) -> int:
        shape = sizes | {axis: options.get("tp", sizes[axis])}
        placement = {"mesh": AbstractMesh(tuple(shape.values()), tuple(shape)), "rules": rules}
        model = shallow.outline(Packing(options["quantize"]), dtype=options["dtype"], **placement)
        return at_depth(checkpoint.config.num_hidden_layers, model)

    options: dict[str, Any] = {"dtype": str(dtype), "quantize": packing.quantize}
    if devices[0].platform != "cpu":  # more emulated devices would bring no more memory
        options["tp"] = sizes[axis]
    if (needed := needs(options)) > (room := room_on(devices)):
        raise JaxModelsError(
            f"{checkpoint.name} doesn't fit: in {packing.quantize or dtype} its weights need "
            f"{byte_size(needed)} on each device, and there is room for {byte_size(int(room))}.",
            advice(options, needs, room),
            "`jaxmodels plan` also counts the cache and the activations.",
        )
