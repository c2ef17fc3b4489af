"""The meshes that a plan considers. Each is a dict of sizes by mesh axis."""

from jaxmodels.layers.experts import Experts
from jaxmodels.modeling.abstract import build_abstract
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.sizing import sample_layers
from jaxmodels.planning.sources import ModelSpec
from jaxmodels.planning.workload import Workload
from jaxmodels.sharding.layout import FSDP
from jaxmodels.sharding.parameters import find_nodes

MeshSizes = dict[str, int]

_WHAT_IT_SPLITS = {"tp": "mlp", "fsdp": FSDP, "ep": "expert", "cp": "sequence", "pp": "stage"}
_FEWEST_TOKENS = 4096  # of a row, on a device of cp. With fewer, its kernels are short of work
_FEWEST_BLOCKS = 4  # on a stage, which also holds the embedding matrix and the head


def mesh_of(model: Model) -> MeshSizes:
    """A model's own, in a plan's terms, whatever its axes are called."""
    sizes = {axis: model.layout.shards(name) for axis, name in _WHAT_IT_SPLITS.items()}
    return sizes | {"dp": model.layout.shards("batch") // (sizes["fsdp"] * sizes["ep"])}


def candidate_meshes(spec: ModelSpec, work: Workload, devices: int) -> list[MeshSizes]:
    """The ways to arrange this many `devices` that could serve.

    FSDP and `cp` are tried only for training. In generation the first would gather every weight
    for each token, and the second would leave devices idle.
    """
    sample = sample_layers(spec.model_class, spec.config)
    experts = find_nodes(build_abstract(spec.model_class, sample.config), Experts).values()
    largest_sizes = {
        "tp": devices,
        "fsdp": devices if work.train else 1,
        "ep": max((layer.count for layer in experts), default=1),
        "cp": work.sequence_length // _FEWEST_TOKENS if work.train else 1,
        "pp": len(sample.types) // _FEWEST_BLOCKS,
    }
    meshes = [{"dp": devices}]  # each axis in turn takes its devices from those left to dp
    for axis, largest in largest_sizes.items():
        meshes = [
            mesh | {axis: size, "dp": mesh["dp"] // size}
            for mesh in meshes
            for size in _divisors(mesh["dp"])
            if size <= max(largest, 1)
        ]
    return meshes


def roomier_meshes(work: Workload, devices: int) -> list[MeshSizes]:
    """Meshes of `devices` that spread the weights further than its own, the least changed first."""
    devices //= work.ep * work.cp * work.pp  # those axes stay as they are
    meshes = []
    for tp in _divisors(devices):
        if work.train:
            mesh = {"tp": tp, "dp": 1, "fsdp": devices // tp}
        else:
            mesh = {"tp": tp, "dp": devices // tp, "fsdp": 1}
        if tp >= work.tp and work.mesh | mesh != work.mesh:
            meshes.append(mesh)
    return meshes


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
