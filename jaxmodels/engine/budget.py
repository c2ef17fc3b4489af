"""How large an engine's pool is. Plans ask the same functions as the engine does.

`choose_pages` settles the one free size, from `cache_tokens` or from the free memory. `pool_specs`
derives the others: the pages of sliding layers, and the slots for per-sequence state.
"""

import math
from bisect import bisect_left
from dataclasses import replace

import jax
import numpy as np

from jaxmodels.display import byte_size
from jaxmodels.engine.page_memory import window_pages
from jaxmodels.engine.recurrent_memory import SLOTS_PER_SEQUENCE
from jaxmodels.errors import JaxModelsError
from jaxmodels.kernels.dispatch import platform_of
from jaxmodels.layers.state.cache import has_sequence_state, windows_of
from jaxmodels.layers.state.paged import NO_WINDOW, PoolSpec
from jaxmodels.layers.state.specs import TokenStateSpec
from jaxmodels.modeling.causal_lm import CausalLM, context_length
from jaxmodels.modeling.decoder import state_specs
from jaxmodels.modeling.encoder_decoder import Seq2SeqLM
from jaxmodels.modeling.vision import longest_bidirectional_span
from jaxmodels.sharding.hosts import from_every_host, spans_hosts
from jaxmodels.sharding.memory import device_bytes, free_memory

# Of the free memory. The rest is for a step's activations, or on a CPU for other programs.
_MAX_FRACTION = 0.75
_HOST_FRACTION = 0.1
# Spare state slots serve for snapshots and drafts. If they are small, there are as many as take
# this fraction of the memory that the pages take.
_MIN_SPARE_SLOTS = 8
_SPARE_SLOTS_FRACTION = 0.25


def pool_specs(
    models: list[CausalLM],
    pages: int,
    sequences: int,
    *,
    int8: bool,
    source_pages: int | None = None,
) -> list[PoolSpec]:
    """A pool for each model, with `pages` and room for that many `sequences` on each replica.

    The models are one and its draft model. They share their page tables and slot numbers. An
    encoder-decoder has `source_pages` too. By default, those hold a full source for each full
    context that `pages` hold, and at least one.
    """
    platform = platform_of(models[0].layout)
    layers_by_model = [state_specs(model.model) for model in models]
    all_layers = [layer for layers in layers_by_model for layer in layers]

    chunk = max(rows * width for rows, width in platform.prefill_shapes)
    chunk = max(chunk, longest_bidirectional_span(models[0]))
    pages_by_window = [(NO_WINDOW, pages)]
    for window in windows_of(all_layers):
        per_sequence = window_pages(window, chunk, platform.page_size) + 1
        pages_by_window.append((window, min(pages, sequences * per_sequence)))

    longest_source = _source_pages(models[0])
    if source_pages is None:
        source_pages = max(longest_source, longest_source * pages // _context_pages(models[0]))

    specs = [
        PoolSpec(
            layout=model.layout,
            layers=layers,
            dtype=np.dtype("int8") if int8 else platform.page_dtype(model.dtype),
            page_size=platform.page_size,
            pages=tuple(pages_by_window),
            table_width=min(pages, _context_pages(models[0])),
            source_pages=source_pages,
            source_table_width=min(source_pages, longest_source),
        )
        for model, layers in zip(models, layers_by_model, strict=True)
    ]
    if not has_sequence_state(all_layers):
        return specs
    return _with_state_slots(specs, state_slot_count(specs, pages, sequences))


def choose_pages(
    models: list[CausalLM], cache_tokens: int | None, sequences: int, *, int8: bool
) -> int:
    """On each replica. By default, enough for full contexts, or what part of the memory holds."""
    layout = models[0].layout
    platform = platform_of(layout)
    devices = jax.local_devices()[:1] if layout.mesh is None else layout.mesh.local_devices
    free = free_memory(devices, shared=platform.shares_host_memory)

    def pool_bytes(pages: int) -> int:
        return _bytes_of(pool_specs(models, pages, sequences, int8=int8))

    state_bytes = 0  # what per-sequence state takes, however few the pages
    smallest = pool_specs(models, 1, sequences, int8=int8)
    if smallest[0].state_slots:
        state_bytes = _bytes_of(smallest)
        _require_room_for_state(state_bytes, free, sequences)

    if cache_tokens is not None:
        pages = -(-cache_tokens // (layout.shards("batch") * platform.page_size))
        if pool_bytes(pages) > free:
            raise JaxModelsError(
                f"{cache_tokens:,} cache_tokens take {byte_size(pool_bytes(pages))} on a device, "
                f"which has {byte_size(int(free))}. Ask for fewer, or for an int8 cache."
            )
        return pages

    room = free * _MAX_FRACTION
    if platform.shares_host_memory:
        room = min(room, state_bytes + free * _HOST_FRACTION)
    # Requests share one full context on a device that doesn't tell its memory. So they do if the
    # pages hold only ids, where the context may be so long that listing more would take seconds.
    has_keys = any(isinstance(layer, TokenStateSpec) for spec in smallest for layer in spec.layers)
    contexts = sequences if has_keys and math.isfinite(free) else 1
    max_pages = contexts * _context_pages(models[0])
    pages = 1 + bisect_left(range(2, max_pages + 1), True, key=lambda n: pool_bytes(n) > room)
    return min(from_every_host(pages)) if spans_hosts(layout.mesh) else pages


def state_slot_count(specs: list[PoolSpec], pages: int, sequences: int) -> int:
    """For pools that have none yet. More snapshots than pages would never be of use."""
    page_bytes = _bytes_of(specs)
    slot_bytes = _bytes_of(_with_state_slots(specs, 1)) - page_bytes
    affordable = min(pages, int(page_bytes * _SPARE_SLOTS_FRACTION / slot_bytes))
    return SLOTS_PER_SEQUENCE * sequences + max(_MIN_SPARE_SLOTS, sequences, affordable)


def _require_room_for_state(state_bytes: int, free: float, sequences: int) -> None:
    if state_bytes > free * _MAX_FRACTION:
        raise JaxModelsError(
            f"The recurrent state of {sequences:,} sequences takes {byte_size(state_bytes)} on a "
            f"device, which has {byte_size(int(free))}. Use a smaller batch size."
        )


def _with_state_slots(specs: list[PoolSpec], count: int) -> list[PoolSpec]:
    return [replace(spec, state_slots=count) for spec in specs]


def _bytes_of(specs: list[PoolSpec]) -> int:
    return device_bytes([spec.abstract() for spec in specs])


def _source_pages(model: CausalLM) -> int:
    if not isinstance(model, Seq2SeqLM):
        return 0
    return -(-model.config.max_source_length // platform_of(model.layout).page_size)


def _context_pages(model: CausalLM) -> int:
    return -(-context_length(model) // platform_of(model.layout).page_size)
