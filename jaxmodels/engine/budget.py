"""How large an engine's pools of pages are."""

import math
from bisect import bisect_left
from typing import Any

import jax
import numpy as np

from jaxmodels.display import byte_size
from jaxmodels.engine.kv_memory import window_pages
from jaxmodels.errors import JaxModelsError
from jaxmodels.kernels.dispatch import platform_of
from jaxmodels.layers.state.cache import windows_of
from jaxmodels.layers.state.paged import NO_WINDOW, PoolSpec
from jaxmodels.modeling.decoder import context_length, state_specs
from jaxmodels.sharding.hosts import from_every_host, spans_hosts
from jaxmodels.sharding.memory import device_bytes, free_memory

# Of the free memory. The rest is for a step's activations, or on a CPU for other programs.
_ACCELERATOR_SHARE, _HOST_SHARE = 0.75, 0.1


def pool_specs(models: list[Any], pages: int, sequences: int, *, int8: bool) -> list[PoolSpec]:
    """For `pages` and that many `sequences` on each copy. A draft model shares the page tables."""
    layout = models[0].layout
    platform = platform_of(layout)
    layers = [state_specs(model.model) for model in models]
    chunk, size = max(rows * width for rows, width in platform.prefill_shapes), platform.page_size
    sizes = [(NO_WINDOW, pages)] + [
        (window, min(pages, sequences * (window_pages(window, chunk, size) + 1)))
        for window in windows_of([spec for own in layers for spec in own])
    ]
    width = min(pages, -(-context_length(models[0]) // size))

    def spec(model: Any, own: tuple) -> PoolSpec:
        dtype = np.dtype("int8") if int8 else platform.page_dtype(model.dtype)
        return PoolSpec(model.layout, own, dtype, size, tuple(sizes), width)

    return list(map(spec, models, layers))


def choose_pages(models: list[Any], cache_tokens: int | None, sequences: int, *, int8: bool) -> int:
    """On each copy. By default, enough for full contexts, or what a share of the memory holds."""
    layout = models[0].layout
    platform, copies = platform_of(layout), layout.shards("batch")
    devices = jax.local_devices()[:1] if layout.mesh is None else layout.mesh.local_devices
    free = free_memory(devices, shared=platform.shares_host_memory)

    def size(pages: int) -> int:
        specs = pool_specs(models, pages, sequences, int8=int8)
        return device_bytes([spec.abstract() for spec in specs])

    if cache_tokens is not None:
        pages = -(-cache_tokens // (copies * platform.page_size))
        if size(pages) > free:
            raise JaxModelsError(
                f"{cache_tokens:,} cache_tokens take {byte_size(size(pages))} on a device, "
                f"which has {byte_size(int(free))}. Ask for fewer, or for an int8 cache."
            )
        return pages
    room = free * (_HOST_SHARE if platform.shares_host_memory else _ACCELERATOR_SHARE)
    context = -(-context_length(models[0]) // platform.page_size)
    # A device that doesn't tell its memory gets room for one full context, which requests share.
    most = context if math.isinf(free) else sequences * context
    pages = 1 + bisect_left(range(2, most + 1), True, key=lambda pages: size(pages) > room)
    return min(from_every_host(pages)) if spans_hosts(layout.mesh) else pages
