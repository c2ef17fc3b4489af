"""Calling one of the handlers of the C++, on one device's arrays."""

from collections.abc import Sequence

import jax
import numpy as np

from jaxmodels.kernels.native.build import target_name

ABSENT = np.zeros(0, np.int32)  # what a handler gets for an optional array that isn't there


def call_handler(
    name: str,
    instruction_set: str,
    arrays: Sequence[jax.Array | np.ndarray],
    *,
    result_shapes: Sequence[tuple[int, ...]],
    **attributes: np.generic | np.ndarray,
) -> Sequence[jax.Array]:
    """Its results are float32. `instruction_set` is what `native_kernels` returns."""
    result_types = [jax.ShapeDtypeStruct(shape, np.float32) for shape in result_shapes]
    handler = jax.ffi.ffi_call(target_name(name, instruction_set), result_types)
    mesh_size = max(jax.sharding.get_abstract_mesh().size, 1)
    sharing_the_cores = min(mesh_size, jax.local_device_count())
    results = handler(*arrays, devices=np.int32(sharing_the_cores), **attributes)
    # Under `shard_map`, JAX would otherwise take the results to be the same on every device.
    varying = {axis for array in arrays for axis in jax.typeof(array).manual_axis_type.varying}
    return jax.lax.pcast(results, tuple(sorted(varying)), to="varying")
