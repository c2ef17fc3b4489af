"""What differs when a mesh spans several processes. All of them must make the same calls."""

import json
import secrets
from collections.abc import Callable

import jax
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import PyTree

from jaxmodels.errors import JaxModelsError, Json
from jaxmodels.sharding.axes import AnyMesh


class OtherHostError(JaxModelsError):
    """Work that all processes do has failed in another one."""


def spans_hosts(mesh: AnyMesh | None) -> bool:
    return isinstance(mesh, jax.sharding.Mesh) and len(mesh.local_devices) < mesh.size


def to_host(tree: PyTree) -> PyTree:
    """`jax.device_get`, also for arrays of which this process holds only a part."""

    def fetch(x: object) -> object:
        if isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated):
            return multihost_utils.process_allgather(x, tiled=True)
        return x

    return jax.device_get(jax.tree.map(fetch, tree))


def host_device() -> jax.Device:
    """For work on the host's own arrays: its CPU, unless JAX was told to leave that out."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return jax.local_devices()[0]


def transposed(array: np.ndarray) -> np.ndarray:
    """A contiguous transpose. JAX's transfers make one several times as fast as NumPy does."""
    return np.asarray(jax.device_put(array.T, host_device()))


def from_every_host(numbers: PyTree) -> list[PyTree]:
    """What each process passes, in order: a number below 2**32, or lists of them."""
    return multihost_utils.process_allgather(np.array(numbers, np.uint32)).tolist()


def from_first_host(data: bytes) -> bytes:
    """What the first process passes. Its size is rounded up, so that few are compiled."""
    size = int(multihost_utils.broadcast_one_to_all(np.int32(len(data))))
    if size == 0:
        return b""
    power_of_four = 4 ** max(6, (size.bit_length() + 1) // 2)
    padded = np.frombuffer(data.ljust(power_of_four, b"\0"), np.int32)
    return multihost_utils.broadcast_one_to_all(padded).tobytes()[:size]


def shared_seed(mesh: AnyMesh | None) -> int:
    """A new random one, which is the same in all the mesh's processes."""
    seed = secrets.randbits(32)
    return from_every_host(seed)[0] if spans_hosts(mesh) else seed


def as_on_first_host(mesh: AnyMesh | None, work: Callable[[], Json]) -> Json:
    """Run `work` in every process, since it may use the devices, and give all the first's result.

    They all fail if any does.
    """
    if not spans_hosts(mesh):
        return work()
    failed = True
    try:
        result = json.dumps(work())
        failed = False
    finally:
        failures = from_every_host(failed)
    if any(failures):
        raise OtherHostError(f"Process {failures.index(True)} failed. Its output says why.")
    return json.loads(from_first_host(result.encode()))


def on_first_host(
    mesh: AnyMesh | None, work: Callable[[], object], then: Callable[[], object] = lambda: None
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
