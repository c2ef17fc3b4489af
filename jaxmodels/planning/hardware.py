"""Accelerators by the names that clouds sell them under, with the figures on the makers' sheets."""

import math
import os
import re
from dataclasses import dataclass

from jaxmodels.errors import JaxModelsError, over_limit

GIB, GIGA, TERA = 2**30, 1e9, 1e12
GPUS_IN_A_HOST = 8
MOST_DEVICES = 2**17
_USUAL_GPU_FRACTION = 0.75
_FRACTION_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")


@dataclass(frozen=True, kw_only=True)
class Chip:
    """One device. Rates are for each second, and those of links are for one direction."""

    name: str
    platform: str
    memory: int
    bandwidth: float  # of that memory
    flops: float  # of dense 16-bit products
    float32_flops: float  # at the full precision that our products ask for
    links: float  # all of them together: a TPU's ICI, or a GPU's NVLink within its host
    network: float | None = None  # a GPU's own adapter, to other hosts. ICI spans a whole slice

    @property
    def usable_memory(self) -> int:
        """What JAX will take of `memory`, in a process with this one's environment."""
        return int(self.memory * _gpu_fraction()) if self.platform == "gpu" else self.memory


def _gpu_fraction() -> float:
    """Turning preallocation off changes when JAX takes this fraction, and not its size."""
    if os.environ.get("XLA_PYTHON_CLIENT_ALLOCATOR", "").lower() == "platform":
        return 1.0  # it keeps no pool, and asks the driver for each array
    names = [name for name in _FRACTION_VARIABLES if os.environ.get(name)]
    if not names:
        return _USUAL_GPU_FRACTION
    if len(names) > 1:
        raise JaxModelsError(f"JAX refuses {names[0]} together with {names[1]}. Unset the second.")
    try:
        fraction = float(os.environ[names[0]])
    except ValueError:
        fraction = math.nan
    if not fraction > 0:
        raise JaxModelsError(
            f"{names[0]} must be a share of a GPU, such as 0.9, not {os.environ[names[0]]!r}."
        )
    return min(fraction, 1.0)


def _tpu(name: str, memory: int, bandwidth: float, flops: float, links: float) -> Chip:
    return Chip(
        name=name,
        platform="tpu",
        memory=memory * GIB,
        bandwidth=bandwidth * GIGA,
        flops=flops * TERA,
        float32_flops=flops * TERA / 6,  # a float32 product takes six passes in bfloat16
        links=links * GIGA,
    )


def _gpu(
    name: str, memory: int, bandwidth: float, flops: tuple[float, float], links: tuple[int, int]
) -> Chip:
    """`flops` are in 16 bits and in float32, and `links` within a host and between hosts."""
    return Chip(
        name=name,
        platform="gpu",
        memory=memory * GIB,
        bandwidth=bandwidth * GIGA,
        flops=flops[0] * TERA,
        float32_flops=flops[1] * TERA,
        links=links[0] * GIGA,
        network=links[1] * GIGA,
    )


# In GiB, GB/s and TFLOP/s. docs/planning.md names the sources.
CHIPS = {
    chip.name: chip
    for chip in [
        _tpu("v5e", memory=16, bandwidth=819, flops=197, links=200),
        _tpu("v5p", memory=95, bandwidth=2765, flops=459, links=600),
        _tpu("v6e", memory=32, bandwidth=1600, flops=918, links=400),
        _gpu("a100-40g", memory=40, bandwidth=1555, flops=(312, 19.5), links=(300, 25)),
        _gpu("a100-80g", memory=80, bandwidth=2039, flops=(312, 19.5), links=(300, 25)),
        _gpu("h100", memory=80, bandwidth=3350, flops=(989, 67), links=(450, 50)),
        _gpu("h200", memory=141, bandwidth=4800, flops=(989, 67), links=(450, 50)),
    ]
}

# The shape of each slice, by the number in its name. For a v5p that counts cores, two to a chip.
_SLICES_2D = {1: "1x1", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16"}
_SLICES = {
    "v5e": _SLICES_2D | {256: "16x16"},
    "v6e": _SLICES_2D | {256: "16x16"},
    "v5p": {8: "2x2x1", 16: "2x2x2", 32: "2x2x4", 64: "2x4x4"},
}
_CORES_IN_A_CUBE, _MOST_CUBES = 128, 96  # larger v5p slices are made of cubes of 4x4x4 chips


@dataclass(frozen=True)
class Hardware:
    """Some chips of one kind, as a cloud rents them out."""

    name: str
    chip: Chip
    devices: int
    topology: str  # a TPU slice's shape, or for GPUs 1 x hosts x GPUs in each


def parse_hardware(name: object) -> Hardware:
    """From a name such as "v5p-128" or "h100x8". A GPU's name alone means one."""
    text = name.strip().lower().replace("v5litepod", "v5e") if isinstance(name, str) else ""
    gpus = [chip.name for chip in CHIPS.values() if chip.platform == "gpu"]
    if tpu := re.fullmatch(rf"({'|'.join(_SLICES)})-(\d{{1,9}})", text):
        return _tpu_slice(CHIPS[tpu[1]], int(tpu[2]))
    if gpu := re.fullmatch(rf"({'|'.join(gpus)})b?(?:x(\d{{1,9}}))?", text):
        return _gpu_hosts(CHIPS[gpu[1]], int(gpu[2] or 1))
    known = [f"{tpu}-N" for tpu in _SLICES] + [f"{gpu}xN" for gpu in gpus]
    raise JaxModelsError(
        f"hardware {name!r} isn't known; choose from {', '.join(known)}, as in v5e-8 or h100x8. "
        "For any other, give devices and memory."
    )


def _tpu_slice(chip: Chip, number: int) -> Hardware:
    name, slices = f"{chip.name}-{number}", _SLICES[chip.name]
    sizes = ", ".join(map(str, slices))
    if chip.name != "v5p":
        if number not in slices:
            raise JaxModelsError(f"There is no {name}. A slice has {sizes} chips.")
        return Hardware(name, chip, number, slices[number])
    chips = number // 2
    if number in slices:
        return Hardware(name, chip, chips, slices[number])
    cubes, rest = divmod(number, _CORES_IN_A_CUBE)
    if rest or not 1 <= cubes <= _MOST_CUBES:
        raise JaxModelsError(
            f"There is no {name}. The number counts cores, two to a chip: {sizes}, or a multiple "
            f"of {_CORES_IN_A_CUBE} up to {_CORES_IN_A_CUBE * _MOST_CUBES}."
        )
    return Hardware(name, chip, chips, _cubes_topology(cubes))


def _cubes_topology(cubes: int) -> str:
    """The most compact box of that many cubes."""
    sides = [n for n in range(1, cubes + 1) if cubes % n == 0]
    boxes = [(x, y, cubes // (x * y)) for x in sides for y in sides if cubes % (x * y) == 0]
    return "x".join(str(4 * side) for side in min(boxes, key=sum))


def _gpu_hosts(chip: Chip, count: int) -> Hardware:
    if count > MOST_DEVICES:
        raise JaxModelsError(over_limit("The number of GPUs", count, MOST_DEVICES))
    name, hosts = f"{chip.name}x{count}", -(-count // GPUS_IN_A_HOST)
    if count == 0 or (hosts > 1 and count % GPUS_IN_A_HOST):
        raise JaxModelsError(
            f"There is no {name}. Ask for 1 to {GPUS_IN_A_HOST} GPUs, or for whole hosts of "
            f"{GPUS_IN_A_HOST}."
        )
    return Hardware(name, chip, count, f"1x{hosts}x{count // hosts}")
