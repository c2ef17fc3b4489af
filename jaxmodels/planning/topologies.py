"""Devices that aren't there. XLA compiles for them, which gives memory but no values or times."""

from functools import cache
from importlib.util import find_spec
from typing import Any

import jax
from jax.experimental import topologies

from jaxmodels.errors import JaxModelsError
from jaxmodels.planning.hardware import Chip, parse_hardware

_Options = dict[str, Any]  # keyword arguments, which differ between platforms

# For each platform, the modules that would have its compiler, and JAX's extra that installs one.
_COMPILERS = {
    "tpu": (["libtpu"], "tpu"),
    "gpu": (["jax_cuda13_plugin", "jax_cuda12_plugin"], "cuda13"),
}

# What XLA would read from a GPU's driver, by the names in its GpuTargetConfigProto.
_ANY_GPU = {
    "threads_per_block_limit": 1024,
    "threads_per_warp": 32,
    "threads_per_core_limit": 2048,
    "shared_memory_per_block": 48 * 1024,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 65535,
    "block_dim_limit_z": 65535,
    "registers_per_core_limit": 65536,
    "registers_per_block_limit": 65536,
    # Without these, XLA would keep branches out of its CUDA graphs.
    "driver_version": '"13.0.0"',
    "runtime_version": '"13.0.0"',
}
_AMPERE = _ANY_GPU | {
    "shared_memory_per_core": 164 * 1024,
    "shared_memory_per_block_optin": 163 * 1024,
    "core_count": 108,
    "fpus_per_core": 64,
    "l2_cache_size": 40 * 2**20,
    "clock_rate_ghz": 1.41,
    "cuda_compute_capability": "{major: 8}",
}
_HOPPER = _ANY_GPU | {
    "shared_memory_per_core": 228 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "core_count": 132,
    "fpus_per_core": 128,
    "l2_cache_size": 50 * 2**20,
    "clock_rate_ghz": 1.98,
    "cuda_compute_capability": "{major: 9 feature_extension: ACCELERATED_FEATURES}",
}
_GPUS = {
    "a100-40g": ("NVIDIA A100-SXM4-40GB", _AMPERE),
    "a100-80g": ("NVIDIA A100-SXM4-80GB", _AMPERE),
    "h100": ("NVIDIA H100 80GB HBM3", _HOPPER),
    "h200": ("NVIDIA H200", _HOPPER),
}


def has_compiler(hardware: str) -> bool:
    """Whether it is installed. This imports nothing, and so starts no device."""
    modules, _ = _COMPILERS[parse_hardware(hardware).chip.platform]
    return any(map(find_spec, modules))


def require_compiler(hardware: str) -> None:
    if not has_compiler(hardware):
        platform = parse_hardware(hardware).chip.platform
        raise JaxModelsError(
            f"Compiling for {hardware} needs XLA's {platform.upper()} compiler, though no device: "
            f'pip install "jax[{_COMPILERS[platform][1]}]=={jax.__version__}". Give it an '
            "environment of its own, since JAX looks for such a device wherever it is installed."
        )


def compiler_environment(hardware: str) -> dict[str, str]:
    """Variables that a process needs from its start, to compile without looking for a device."""
    machine = parse_hardware(hardware)
    if machine.chip.platform == "gpu":
        return {"JAX_PLATFORMS": "cpu"}
    return {
        "JAX_PLATFORMS": "cpu",
        # libtpu would otherwise ask the cloud's metadata server for the next two.
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_ACCELERATOR_TYPE": machine.name.replace("v5e", "v5litepod"),
        "TPU_WORKER_HOSTNAMES": "localhost",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }


def topology_arguments(hardware: str) -> _Options:
    """For JAX's `get_topology_desc`."""
    machine = parse_hardware(hardware)
    if machine.chip.platform == "gpu":
        config = _target_config(machine.chip)
        return {"platform": "cuda", "topology": machine.topology, "target_config": config}
    arguments: _Options = {"platform": "tpu"}
    arguments["topology_name"] = f"{machine.chip.name}:{machine.topology}"
    if machine.devices == 1:  # libtpu takes a host to have 2x2 chips, unless it is told otherwise
        arguments["chips_per_host_bounds"] = (1, 1, 1)
    return arguments


@cache
def absent_devices(hardware: str) -> tuple[jax.Device, ...]:
    """For `jm.make_mesh`, in a process that started with the `compiler_environment`."""
    require_compiler(hardware)
    return tuple(topologies.get_topology_desc(**topology_arguments(hardware)).devices)


def _target_config(gpu: Chip) -> str:
    description, fields = _GPUS[gpu.name]
    fields = fields | {"memory_bandwidth": int(gpu.bandwidth), "device_memory_size": gpu.memory}
    device = " ".join(f"{name}: {value}" for name, value in fields.items())
    return (
        f'gpu_device_info {{{device}}} platform_name: "CUDA" '
        f'dnn_version_info {{major: 9 minor: 10}} device_description_str: "{description}"'
    )
