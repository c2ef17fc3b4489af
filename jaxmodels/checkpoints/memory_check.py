"""Refusing a model whose weights can't fit, before they are downloaded or read."""

import math
from dataclasses import replace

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

_MIB = 2**20
_UNLIMITED = 2**50  # bytes. In MiB, it still fits the 32 bits that hosts exchange


def require_memory(
    checkpoint: Checkpoint,
    storage: WeightStorage,
    mesh: Mesh | None,
    rules: Rules | None,
    dtype: str,
) -> None:
    """Raise unless the weights fit on each device, and say with which options they would."""
    platform = platform_of(Layout(mesh))
    room = _room_on_a_device(mesh, platform.shares_host_memory)
    sizer = _Sizer(checkpoint, storage.serialize, mesh, rules)
    options = sizer.mesh_options | {"dtype": dtype, "quantize": storage.quantize}
    needed = sizer.bytes_on_a_device(options)
    if needed <= room:
        return

    # More emulated devices would bring no more memory.
    device_count = (
        0 if platform.shares_host_memory else jax.device_count(_devices(mesh)[0].platform)
    )
    precision = storage.quantize or " and ".join(sizer.stored_types()) or dtype
    remark = "`jaxmodels plan` also counts the cache, the activations and what training needs."
    raise JaxModelsError(
        f"{checkpoint.name} doesn't fit: in {precision} its weights need "
        f"{byte_size(needed)} on each device, and there is room for {byte_size(int(room))}.",
        advice(options, sizer.bytes_on_a_device, room, sizer.wider_meshes(device_count)),
        f"{remark} {platform.memory_advice}".strip(),
    )


def _devices(mesh: Mesh | None) -> list[jax.Device]:
    """Those of this host that will hold weights."""
    devices = jax.local_devices()[:1] if mesh is None else list(mesh.local_devices)
    if not devices:
        raise JaxModelsError(
            "This host has no device in the mesh. Make one over those of all hosts."
        )
    return devices


def _room_on_a_device(mesh: Mesh | None, shares_host_memory: bool) -> float:
    room = min(free_memory(_devices(mesh), shared=shares_host_memory), _UNLIMITED)
    if spans_hosts(mesh):  # so that all refuse, or none
        return min(from_every_host(room // _MIB)) * _MIB
    return room


class _Sizer:
    """Sizes a checkpoint's weights under other options, from a sample of its layers."""

    def __init__(
        self, checkpoint: Checkpoint, serialize: int | None, mesh: Mesh | None, rules: Rules | None
    ) -> None:
        self.serialize = serialize
        self.rules = rules
        self.sample = sample_layers(checkpoint.model_class, checkpoint.config)
        self.shallow = replace(checkpoint, config=self.sample.config)
        table = rule_table(rules or Rules())
        self.stage_axes = table["stage"]
        # Options call the tensor-parallel axis "tp", whatever the mesh calls it.
        self.tp_axis = table["mlp"][0] if table["mlp"] else "tp"
        self.mesh_shape = {self.tp_axis: 1} | ({} if mesh is None else dict(mesh.shape))

    @property
    def mesh_options(self) -> dict[str, object]:
        others = {name: size for name, size in self.mesh_shape.items() if name != self.tp_axis}
        return {**others, "tp": self.mesh_shape[self.tp_axis]}

    def bytes_on_a_device(self, options: Options) -> int:
        shape = {name: options["tp" if name == self.tp_axis else name] for name in self.mesh_shape}
        # The sample may have too few layers for a pipeline, so it counts a stage's share itself.
        stages = math.prod(shape.pop(name, 1) for name in self.stage_axes)
        shape |= dict.fromkeys(self.stage_axes, 1)
        mesh = AbstractMesh(tuple(shape.values()), tuple(shape))
        storage = WeightStorage(options["quantize"], self.serialize)
        model = self.shallow.abstract_model(storage, mesh, self.rules, options["dtype"])
        return self.sample.on_a_stage(stages).total(model)

    def wider_meshes(self, device_count: int) -> list[Options]:
        """Meshes within `device_count` that have more tensor parallelism, and nothing else."""
        sizes = range(self.mesh_shape[self.tp_axis] + 1, device_count + 1)
        others = {name: 1 for name in self.mesh_options if name != "tp"}
        return [{"tp": tp, **others} for tp in sizes if device_count % tp == 0]

    def stored_types(self) -> list[str]:
        """The types that the files' weights are quantized to, if any."""
        schemes = schemes_of(self.shallow.abstract_model())
        return sorted({scheme.type for scheme in schemes.values()})
