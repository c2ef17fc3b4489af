"""What differs when a mesh spans several processes. All of them must make the same calls."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxmodels.errors import JaxModelsError


def spans_hosts(mesh: Any) -> bool:
    return isinstance(mesh, jax.sharding.Mesh) and len(mesh.local_devices) < mesh.size


def to_host(tree: Any) -> Any:
    """`jax.device_get`, also for arrays of which this process holds only a part."""

    def fetch(x: Any) -> Any:
        if isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated):
            return multihost_utils.process_allgather(x, tiled=True)
        return x

    return jax.device_get(jax.tree.map(fetch, tree))


def from_every_host(numbers: Any) -> list[Any]:
    """What each process passes, in order: a number below 2**32, or lists of them."""
    return multihost_utils.process_allgather(np.array(numbers, np.uint32)).tolist()


def on_first_host(
    mesh: Any, work: Callable[[], Any], then: Callable[[], Any] = lambda: None
) -> None:
    """Run `work` in one of the mesh's processes, and `then` in all.

    They all wait for it, and fail if it does.
    """
    if not spans_hosts(mesh):
        work()
        then()
        return
    failed = True
    try:
        if jax.process_index() == 0:
            work()
        failed = False
    finally:
        then()
        failures = from_every_host(failed)
    if any(failures):
        raise JaxModelsError("The first process failed. Its output says why.")
