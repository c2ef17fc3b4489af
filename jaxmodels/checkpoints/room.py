"""Refusing a model whose weights can't fit, before they are downloaded or read."""

from dataclasses import replace
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh

from jaxmodels.checkpoints.source import Checkpoint
from jaxmodels.display import byte_size
from jaxmodels.errors import JaxModelsError
from jaxmodels.models.advice import Options, advice
from jaxmodels.models.packing import Packing
from jaxmodels.sharding.axes import Rules
from jaxmodels.sharding.hosts import from_every_host, spans_hosts
from jaxmodels.sharding.memory import at_depth, room_on


def require_room(
    checkpoint: Checkpoint,
    packing: Packing,
    mesh: Mesh | None,
    rules: Rules | None,
    dtype: Any,
    hint: str = "",
) -> None:
    """A `hint` takes the place of the advice, for a caller that chooses the dtype itself."""
    devices = jax.local_devices()[:1] if mesh is None else list(mesh.local_devices)
    if not devices:
        raise JaxModelsError(
            "This host has no device in the mesh. Make one over those of all hosts."
        )
    shallow = replace(checkpoint, config=checkpoint.config.with_one_layer())
    axis = (rules or Rules()).mlp or "tp"
    sizes = {axis: 1} | ({} if mesh is None else dict(mesh.shape))

    def needs(options: Options) -> int:
        shape = sizes | {axis: options.get("tp", sizes[axis])}
        placement = {"mesh": AbstractMesh(tuple(shape.values()), tuple(shape)), "rules": rules}
        model = shallow.outline(
            Packing(options["quantize"], packing.serialize), dtype=options["dtype"], **placement
        )
        return at_depth(checkpoint.config.num_hidden_layers, model)

    options: dict[str, Any] = {"dtype": str(dtype), "quantize": packing.quantize}
    if devices[0].platform != "cpu":  # more emulated devices would bring no more memory
        options["tp"] = sizes[axis]
    needed, room = needs(options), min(room_on(devices), 2**50)
    if spans_hosts(mesh):  # so that all refuse, or none
        room = min(from_every_host(room // 2**20)) * 2**20
    if needed <= room:
        return
    remark = hint or "`jaxmodels plan` also counts the cache and the activations."
    if devices[0].platform == "gpu":
        remark += " JAX takes 75% of a GPU, unless XLA_PYTHON_CLIENT_MEM_FRACTION says otherwise."
    raise JaxModelsError(
        f"{checkpoint.name} doesn't fit: in {packing.quantize or dtype} its weights need "
        f"{byte_size(needed)} on each device, and there is room for {byte_size(int(room))}.",
        [] if hint else advice(options, needs, room),
        remark,
    )
