"""Choosing a platform's forms by the devices of the mesh, and running them on it."""

from functools import partial

from jaxmodels.kernels.attention import (
    HEAD_AXES,
    KV_AXES,
    Heads,
    KeyValues,
    Scoring,
    TokenSlots,
    dense_attention,
)
from jaxmodels.kernels.cpu import Cpu
from jaxmodels.kernels.gpu import Gpu
from jaxmodels.kernels.reference import Platform
from jaxmodels.kernels.tpu import Tpu
from jaxmodels.sharding.layout import Layout

_PLATFORMS = {"cpu": Cpu, "gpu": Gpu, "tpu": Tpu}


def platform_of(layout: Layout) -> Platform:
    """The mesh's own, so that compiling for an absent device gets that device's forms."""
    device = layout.device_type
    return _PLATFORMS.get(device.platform, Platform)(device)


def causal_attention(
    layout: Layout,
    scoring: Scoring,
    q: Heads,
    new: KeyValues,
    cached: KeyValues | None,
    tokens: TokenSlots,
) -> Heads:
    """Each token sees those before it. `cached` already holds the `new` keys and values."""
    rows, capacity = -(-len(q) // layout.shards("batch")), 0 if cached is None else cached.length
    form = platform_of(layout).causal_attention(q, rows, capacity, scoring)
    if form is None:
        return dense_attention(scoring, q, new, cached, tokens)
    axes = [HEAD_AXES, KV_AXES, KV_AXES, ("batch",)]
    return layout.on_each_device(partial(form, scoring), axes, HEAD_AXES)(q, new, cached, tokens)
