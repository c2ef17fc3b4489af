"""How many bytes a device holds, and how many it has room for."""

import math
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import jax
from jaxtyping import PyTree


def device_bytes(tree: PyTree) -> int:
    """Of real or abstract arrays. Shards are padded to one size, so every device holds as much."""
    total = 0
    for array in jax.tree.leaves(tree):
        sharding = getattr(array, "sharding", None)
        shape = array.shape if sharding is None else sharding.shard_shape(array.shape)
        total += math.prod(shape) * array.dtype.itemsize
    return total


def free_memory(devices: Sequence[jax.Device], *, shared: bool) -> float:
    """What each of these local devices can still take, or infinity if they don't tell.

    `shared` ones use their host's memory.
    """
    if shared:
        return host_memory() / len(devices)
    return min(map(_free_on_an_accelerator, devices))


def _free_on_an_accelerator(device: jax.Device) -> float:
    stats = device.memory_stats() or {}
    return (stats.get("bytes_limit") or math.inf) - stats.get("bytes_in_use", 0)


def host_memory() -> float:
    """With swap, and within a container's limit, where Linux tells of those."""
    if not hasattr(os, "sysconf"):
        return math.inf
    size = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    swap = 0
    with suppress(OSError, ValueError):
        size = min(size, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    with suppress(OSError, IndexError):
        swap = int(re.findall(r"SwapTotal: *(\d+)", Path("/proc/meminfo").read_text())[0]) * 1024
    return size + swap
