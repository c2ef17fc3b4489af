"""Refusing a model whose weights can't fit, before they are downloaded or read."""

import math
from dataclasses import replace
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh

from jaxmodels.checkpoints.source import Checkpoint
from jaxmodels.display import byte_size
from jaxmodels.errors import JaxModelsError
from jaxmodels.kernels.dispatch import platform_of
from jaxmodels.modeling.memory_advice import Options, advice
from jaxmodels.modeling.sizing import sample_layers
from jaxmodels.modeling.storage import WeightStorage
from jaxmodels.quantization.quantize import schemes_of
from jaxmodels.sharding.axes import Rules, rule_table
from jaxmodels.sharding.hosts import from_every_host, spans_hosts
from jaxmodels.sharding.layout import Layout
from jaxmodels.sharding.memory import free_memory


def require_memory(
    checkpoint: Checkpoint,
    storage: WeightStorage,
    mesh: Mesh | None,
    rules: Rules | None,
    dtype: Any,
) -> None:
    devices = jax.local_devices()[:1] if mesh is None else list(mesh.local_devices)
    if not devices:
        raise JaxModelsError(
            "This host has no device in the mesh. Make one over those of all hosts."
        )
    platform = platform_of(Layout(mesh))
    sample = sample_layers(checkpoint.model_class, checkpoint.config)
    shallow = replace(checkpoint, config=sample.config)
    table = rule_table(rules or Rules())
    axis = (*table["mlp"], "tp")[0]
    sizes = {axis: 1} | ({} if mesh is None else dict(mesh.shape))

    def needs(options: Options) -> int:
        shape = {name: options["tp" if name == axis else name] for name in sizes}
        stages = math.prod(shape.pop(name, 1) for name in table["stage"])
        shape |= dict.fromkeys(table["stage"], 1)
        placement = {"mesh": AbstractMesh(tuple(shape.values()), tuple(shape)), "rules": rules}
        model = shallow.abstract_model(
            WeightStorage(options["quantize"], storage.serialize),
            dtype=options["dtype"],
            **placement,
        )
        return sample.on_a_stage(stages).total(model)

    others = {name: size for name, size in sizes.items() if name != axis}
    options = others | {"tp": sizes[axis], "dtype": str(dtype), "quantize": storage.quantize}
    needed, room = (
        needs(options),
        min(free_memory(devices, shared=platform.shares_host_memory), 2**50),
    )
    if spans_hosts(mesh):  # so that all refuse, or none
        room = min(from_every_host(room // 2**20)) * 2**20
    if needed <= room:
        return
    # More emulated devices would bring no more memory.
    available = 0 if platform.shares_host_memory else jax.device_count(devices[0].platform)
    wider = [tp for tp in range(sizes[axis] + 1, available + 1) if available % tp == 0]
    meshes = [{"tp": tp} | dict.fromkeys(others, 1) for tp in wider]
    remark = "`jaxmodels plan` also counts the cache, the activations and what training needs."
    types = sorted({scheme.type for scheme in schemes_of(shallow.abstract_model()).values()})
    form = storage.quantize or " and ".join(types) or dtype
    raise JaxModelsError(
        f"{checkpoint.name} doesn't fit: in {form} its weights need "
        f"{byte_size(needed)} on each device, and there is room for {byte_size(int(room))}.",
        advice(options, needs, room, meshes),
        f"{remark} {platform.memory_advice}".strip(),
    )
