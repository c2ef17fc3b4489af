"""How many bytes a device holds, and how many it has room for."""

import math
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax

from jaxmodels.sharding.parameters import dotted


def device_bytes(tree: Any) -> int:
    """Of real or abstract arrays. Shares are padded to one size, so every device holds as much."""

    def share(x: Any) -> int:
        sharding = getattr(x, "sharding", None)
        shape = x.shape if sharding is None else sharding.shard_shape(x.shape)
        return math.prod(shape) * x.dtype.itemsize

    return sum(map(share, jax.tree.leaves(tree)))


def at_depth(layers: int, tree: Any, size: Callable[[Any], float] = device_bytes) -> int:
    """The bytes of `tree` if its one layer were that many. Building them all would be slow."""
    leaves = jax.tree.leaves_with_path(tree)
    return round(sum(size(x) * (layers if "layers.0." in dotted(p) else 1) for p, x in leaves))


def room_on(devices: list[Any]) -> float:
    """What each of these local devices can still take. CPU devices share their host's memory."""
    if devices[0].platform == "cpu":
        return host_memory() / len(devices)
    stats = [device.memory_stats() or {} for device in devices]
    return min(each.get("bytes_limit", math.inf) - each.get("bytes_in_use", 0) for each in stats)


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
