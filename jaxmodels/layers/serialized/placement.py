"""Pieces that live on single devices, in uneven numbers.

A sharding can't express that, and one jit refuses arguments that are on different devices. So
each device runs its own jitted function, and the activations are carried to it and back.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

import jax
import jax.numpy as jnp

from jaxmodels.errors import JaxModelsError, is_int
from jaxmodels.layers.serialized.layer_types import Layer

Pieces = dict[int, Layer]  # by their numbers within the whole layer


@dataclass(frozen=True)
class Placement:
    devices: tuple[jax.Device, ...]  # one for each piece
    home: jax.Device  # where results arrive

    @classmethod
    def of(
        cls, counts: Sequence[int], factor: int, devices: Sequence[jax.Device] | None
    ) -> "Placement":
        """`counts` says how many of the `factor` pieces each of `devices` gets."""
        devices = jax.local_devices() if devices is None else list(devices)
        if not isinstance(counts, list | tuple) or not all(is_int(n, 0) for n in counts):
            raise JaxModelsError(
                f"splits_per_device must list whole numbers, such as [3, 1], not {counts!r}."
            )
        if sum(counts) != factor:
            raise JaxModelsError(
                f"splits_per_device {list(counts)} adds up to {sum(counts)}, "
                f"but the layer has {factor} splits."
            )
        if len(counts) > len(devices):
            raise JaxModelsError(
                f"splits_per_device has {len(counts)} entries, but there are only {len(devices)} "
                "device(s). Shorten it, or on a CPU call jm.emulate_devices first."
            )
        if not all(isinstance(device, jax.Device) for device in devices):
            raise JaxModelsError("devices must be a list of JAX devices, as jax.devices() gives.")
        by_piece = [devices[index] for index, count in enumerate(counts) for _ in range(count)]
        return cls(tuple(by_piece), home=devices[0])

    def run(
        self,
        compute: Callable[[Pieces, jax.Array], list[jax.Array]],
        combine: Callable[[list[jax.Array]], jax.Array],
        pieces: Pieces,
        x: jax.Array,
    ) -> jax.Array:
        """Call `compute` on every device with its own pieces, and `combine` the results at home."""
        if isinstance(jnp.zeros(()) + 0, jax.core.Tracer):  # even constants are traced under jit
            raise JaxModelsError(
                "A layer that parallelize has placed can't run inside jit, which has no way to "
                "keep its pieces apart. Call it between jitted functions, or don't place it."
            )
        x = jax.device_put(x, self.home)
        results = []
        for device, numbers in groupby(pieces, key=lambda number: self.devices[number]):
            local_pieces = {number: pieces[number] for number in numbers}
            # Naming the source is what sends a gradient back the way that its value came.
            local_results = compute(local_pieces, jax.device_put(x, device, src=self.home))
            results += jax.device_put(local_results, self.home, src=device)
        return combine(results)
