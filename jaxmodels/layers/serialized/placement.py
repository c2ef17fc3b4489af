"""Pieces that live on single devices, in uneven numbers.

A sharding can't express that, and one jit refuses arguments that are on different devices. So
each device runs its own jitted function, and the activations are carried to it and back.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import jax
import jax.numpy as jnp

from jaxmodels.errors import JaxModelsError, is_int


@dataclass(frozen=True)
class Placement:
    devices: tuple[Any, ...]  # one for each piece
    home: Any  # where results arrive

    @classmethod
    def of(cls, counts: Any, factor: int, devices: Sequence[Any] | None) -> "Placement":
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
        return cls(
            tuple(d for d, n in zip(devices, counts, strict=False) for _ in range(n)), devices[0]
        )

    def run(self, each: Callable, combine: Callable, pieces: dict[int, Any], x: Any) -> jax.Array:
        """Call `each` on every device with its own pieces, and `combine` the results at home."""
        if isinstance(jnp.zeros(()) + 0, jax.core.Tracer):  # even constants are traced under jit
            raise JaxModelsError(
                "A layer that parallelize has placed can't run inside jit, which has no way to "
                "keep its pieces apart. Call it between jitted functions, or don't place it."
            )
        x, results = jax.device_put(x, self.home), []
        for device, numbers in groupby(pieces, self.devices.__getitem__):
            # Naming the source is what sends a gradient back the way that its value came.
            there = each({n: pieces[n] for n in numbers}, jax.device_put(x, device, src=self.home))
            results += jax.device_put(there, self.home, src=device)
        return combine(results)
