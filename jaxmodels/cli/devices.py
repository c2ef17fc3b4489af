"""From the mesh flags to a mesh: joining other hosts, and emulating devices on a CPU."""

import math
import os
import sys
from argparse import Namespace
from pathlib import Path

import jax
from jax.sharding import Mesh

from jaxmodels.cli.output import say
from jaxmodels.errors import JaxModelsError, require_int
from jaxmodels.sharding.axes import MESH_AXES
from jaxmodels.sharding.mesh import emulate_devices, make_mesh

_MESH_SIZE = "The product of --tp, --dp and the other axes"


def start_devices(args: Namespace) -> Mesh:
    """Start JAX with enough devices for --tp and the other axes."""
    sizes = _axis_sizes(args)
    num_hosts = _join_other_hosts(args)
    devices_per_host, left_over = divmod(math.prod(sizes.values()), num_hosts)
    if left_over:
        raise JaxModelsError(f"{_MESH_SIZE} must cover the devices of all {num_hosts} hosts.")
    if jax.config.values["jax_num_cpu_devices"] < devices_per_host:
        emulate_devices(devices_per_host)

    mesh = make_mesh(**sizes, devices=None)
    if jax.process_count() > 1 and mesh.size < jax.device_count():
        raise JaxModelsError(f"{_MESH_SIZE} must be {jax.device_count()}, to use every host.")
    if jax.process_index() > 0:  # all hosts have the same results, so only the first prints them
        sys.stdout = Path(os.devnull).open("w")  # noqa: SIM115
    if jax.default_backend() == "cpu" and devices_per_host > 1:
        say(f"No accelerator found, so the CPU is emulating {devices_per_host} devices.")
    return mesh


def _axis_sizes(args: Namespace) -> dict[str, int]:
    sizes = {name: getattr(args, name) for name in reversed(MESH_AXES)}
    for name, size in sizes.items():
        require_int(f"--{name}", size, 1)
    if args.sequence_parallel and args.tp == 1:
        raise JaxModelsError(
            "--sequence-parallel splits tokens over --tp, so that must be above 1."
        )
    return sizes


def _join_other_hosts(args: Namespace) -> int:
    """Returns the number of hosts. Asking JAX for that would start it with one CPU device."""
    given = [value is not None for value in (args.coordinator, args.hosts, args.host_index)]
    if not any(given) and not args.distributed:
        return 1
    if any(given) and not (all(given) and 0 <= args.host_index < args.hosts):
        raise JaxModelsError("Pass --coordinator, --hosts and a --host-index below that together.")
    try:
        jax.distributed.initialize(args.coordinator, args.hosts, args.host_index)
    except (ValueError, RuntimeError) as error:
        raise JaxModelsError(
            f"Joining the other hosts failed: {error}\n"
            "Outside Slurm and TPU slices, pass --coordinator, --hosts and --host-index."
        ) from None
    return args.hosts or int(os.environ.get("SLURM_NTASKS", 1))
