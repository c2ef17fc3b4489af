"""Meshes, and CPU devices that stand in for accelerators."""

import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

from jaxmodels.errors import JaxModelsError, require_int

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
    require_int("The number of devices", count, 1)
    try:
        jax.config.update("jax_num_cpu_devices", count)
    except RuntimeError:
        if (started := len(jax.local_devices(backend="cpu"))) == count:
            return
        raise JaxModelsError(
            f"JAX has already started with {started} CPU device(s), so it can't have {count}. "
            f"Restart Python or the notebook kernel and call jm.emulate_devices({count}) first."
        ) from None
    given = os.environ.get("XLA_FLAGS", "")
    wanted = CPU_COMPILER_OPTIONS | _PATIENT_COLLECTIVES
    added = [f"--{flag}={value}" for flag, value in wanted.items() if flag not in given]
    os.environ["XLA_FLAGS"] = " ".join([given, *added]).strip()


def make_mesh(*, tp: int = 1, dp: int = 1, devices: Sequence[Any] | None = None) -> Mesh:
    """A mesh of `dp` copies of a model, each spread over `tp` devices.

    It takes the first `tp * dp` of `devices`, which defaults to all that JAX has.
    """
    require_int("tp", tp, 1)
    require_int("dp", dp, 1)
    devices = jax.devices() if devices is None else list(devices)
    needed = tp * dp
    if needed > len(devices):
        emulate = f"call jm.emulate_devices({needed}) before JAX first computes"
        if jax.default_backend() != "cpu":
            emulate = "set JAX_PLATFORMS=cpu to work on emulated devices"
        raise JaxModelsError(
            f"tp={tp} and dp={dp} need {needed} devices, but only {len(devices)} can be used. "
            f"Ask for fewer, or {emulate}."
        )
    devices, axes = devices[:needed], (("dp", "tp"), (AxisType.Auto,) * 2)
    try:
        return jax.make_mesh((dp, tp), *axes, devices=devices)  # which follows a TPU's links
    except (AssertionError, NotImplementedError, ValueError):
        # It refuses GPUs on several nodes, and shapes that don't suit a TPU's torus.
        return Mesh(np.reshape(devices, (dp, tp)), *axes)
