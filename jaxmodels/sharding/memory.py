"""How many bytes a device holds, and how many it has room for."""

import math
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax


def device_bytes(tree: Any) -> int:
    """Of real or abstract arrays. Shares are padded to one size, so every device holds as much."""

    def share(x: Any) -> int:
        sharding = getattr(x, "sharding", None)
        shape = x.shape if sharding is None else sharding.shard_shape(x.shape)
        return math.prod(shape) * x.dtype.itemsize

    return sum(map(share, jax.tree.leaves(tree)))


def free_memory(devices: list[Any], *, shared: bool) -> float:
    """What each of these local devices can still take, or infinity if they don't tell.

    `shared` ones use their host's memory.
    """
    if shared:
        return host_memory() / len(devices)
    stats = [device.memory_stats() or {} for device in devices]
    return min((s.get("bytes_limit") or math.inf) - s.get("bytes_in_use", 0) for s in stats)


def host_memory() -> float:
    """With swap, and within a container's limit, where Linux tells of those."""
    if not hasattr(os, "sysconf"):
        return math.inf
    size, swap = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), 0
    with suppress(OSError, ValueError):
        size = min(size, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    with suppress(OSError, IndexError):
        swap = int(re.findall(r"SwapTotal: *(\d+)", Path("/proc/meminfo").read_text())[0]) * 1024
    return size + swap
