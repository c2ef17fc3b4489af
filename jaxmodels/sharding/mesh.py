"""Meshes, and CPU devices that stand in for accelerators."""

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

from jaxmodels.errors import JaxModelsError, require_int
from jaxmodels.sharding.axes import MESH_AXES

# XLA's default CPU schedule widens every 16-bit weight before it uses any: three times the memory.
CPU_COMPILER_OPTIONS = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}

# Emulated devices take turns on the cores, and by default XLA aborts the process when one
# reaches a collective 40 seconds after another.
_PATIENT_COLLECTIVES = {
    "xla_cpu_collective_call_warn_stuck_timeout_seconds": "3600",
    "xla_cpu_collective_call_terminate_timeout_seconds": "86400",
    "xla_cpu_collective_timeout_seconds": "86400",
}


def emulate_devices(count: int) -> None:
    """Split the CPU into `count` devices. Call this before JAX computes anything.

    Accelerators, where there are any, remain JAX's default devices.
    """
    require_int("The number of devices", count, 1, limit=1024)
    try:
        jax.config.update("jax_num_cpu_devices", count)
    except RuntimeError:
        started = len(jax.local_devices(backend="cpu"))
        if started == count:
            return
        raise JaxModelsError(
            f"JAX has already started with {started} CPU device(s), so it can't have {count}. "
            f"Restart Python or the notebook kernel and call jm.emulate_devices({count}) first."
        ) from None
    given = os.environ.get("XLA_FLAGS", "")
    wanted = CPU_COMPILER_OPTIONS | _PATIENT_COLLECTIVES
    added = [f"--{flag}={value}" for flag, value in wanted.items() if flag not in given]
    os.environ["XLA_FLAGS"] = " ".join([given, *added]).strip()


def make_mesh(
    *,
    tp: int = 1,
    dp: int = 1,
    fsdp: int = 1,
    ep: int = 1,
    cp: int = 1,
    pp: int = 1,
    devices: Sequence[jax.Device] | None = None,
) -> Mesh:
    """A mesh of as many devices as the product of these sizes.

    It always has the axes "dp" and "tp", and the others only where they are above 1. `tp` gets
    the fastest links, and then `ep`, `cp`, `fsdp`, `dp` and `pp`, so it is the last of these that
    cross between hosts or slices.

    Args:
        tp: Tensor parallelism: how many devices share each matmul.
        dp: Data parallelism: how many replicas of the model split a batch.
        fsdp: Also splits the batch, and splits the stored weights with their optimizer state.
        ep: Expert parallelism: also splits the batch, and spreads a mixture's experts.
        cp: Context parallelism: how many devices split the tokens of each row.
        pp: Pipeline parallelism: how many stages divide the blocks among them.
        devices: The first of these are taken. By default, all that JAX has.
    """
    sizes = mesh_shape({"tp": tp, "dp": dp, "fsdp": fsdp, "ep": ep, "cp": cp, "pp": pp})
    devices = jax.devices() if devices is None else list(devices)
    needed = math.prod(sizes.values())
    if needed > len(devices):
        emulate = f"call jm.emulate_devices({needed}) before JAX first computes"
        if jax.default_backend() != "cpu":
            emulate = "set JAX_PLATFORMS=cpu to work on emulated devices"
        asked = " and ".join(f"{name}={size}" for name, size in reversed(sizes.items()))
        raise JaxModelsError(
            f"{asked} need {needed} devices, but only {len(devices)} can be used. "
            f"Ask for fewer, or {emulate}."
        )
    grid = device_grid(tuple(sizes.values()), devices[:needed])
    return Mesh(grid, tuple(sizes), (AxisType.Auto,) * len(sizes))


def mesh_shape(sizes: Mapping[str, int]) -> dict[str, int]:
    """The axes that `make_mesh` gives a mesh of these sizes, in their order."""
    for name, size in sizes.items():
        require_int(name, size, 1)
    shape = {axis: sizes.get(axis, 1) for axis in MESH_AXES}
    return {axis: size for axis, size in shape.items() if size > 1 or axis in ("dp", "tp")}


def device_grid(shape: tuple[int, ...], devices: Sequence[jax.Device]) -> np.ndarray:
    """`devices` in this shape, with the first axes across slices or hosts and the last within."""

    def slice_of(device: jax.Device) -> int:
        return getattr(device, "slice_index", None) or 0

    devices = sorted(devices, key=lambda device: (slice_of(device), device.process_index))
    slices = len({*map(slice_of, devices)})
    # Each axis is some devices within a slice, times some slices. The first axes take the slices.
    across: list[int] = []
    for size in shape:
        across.append(math.gcd(size, slices // math.prod(across)))
    within = [size // spanned for size, spanned in zip(shape, across, strict=True)]
    # These follow a TPU's links, and refuse a shape that doesn't suit its torus.
    with suppress(AssertionError, NotImplementedError, ValueError):
        if slices > 1:
            return mesh_utils.create_hybrid_device_mesh(within, across, devices)
        if devices[0].platform == "tpu":
            return mesh_utils.create_device_mesh(shape, devices)
    return np.array(devices).reshape(shape)
