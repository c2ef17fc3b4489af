"""Attention under context parallelism: each device has some of a row's queries, and all its keys.

Under a causal mask, later tokens see more keys. So a device keeps the first half of its queries,
and trades the second with the device at the opposite end of the row. All then have the same work.
"""

import jax
import jax.numpy as jnp

from jaxmodels.kernels.attention.interface import (
    KV_AXES,
    SPLIT_HEAD_AXES,
    Attended,
    Heads,
    Kernel,
    KeyValues,
    Scoring,
)
from jaxmodels.kernels.attention.masks import Mask
from jaxmodels.sharding.fsdp import gathering_again
from jaxmodels.sharding.layout import Layout

_SPLIT_KV_AXES = ("batch", "kv_heads", "sequence")


def context_parallel_attention(
    layout: Layout, kernel: Kernel, scoring: Scoring, q: Heads, kv: KeyValues, mask: Mask
) -> Attended:
    """Run `kernel` on each device. A cache is whole on every device. Other keys are gathered."""
    mesh_axes, devices = layout.mesh_axes("sequence"), layout.shards("sequence")
    half = q.shape[1] // devices // 2
    is_traded = mask.pattern.is_causal

    def trade_second_half(x: jax.Array) -> jax.Array:
        if not is_traded:
            return x
        opposites = [(device, devices - 1 - device) for device in range(devices)]
        return jnp.hstack([x[:, :half], jax.lax.ppermute(x[:, half:], mesh_axes, opposites)])

    def take_halves(whole_row: jax.Array) -> jax.Array:
        device = jax.lax.axis_index(mesh_axes)
        numbers = halves_of(device, devices) if is_traded else (2 * device, 2 * device + 1)
        halves = [jax.lax.dynamic_slice_in_dim(whole_row, n * half, half, 1) for n in numbers]
        return jnp.hstack(halves)

    def attend(q: Heads, kv: KeyValues, mask: Mask) -> Attended:
        if not mask.is_over_cache:
            kv = jax.lax.all_gather(kv, mesh_axes, axis=2, tiled=True)
        mask = mask.for_queries(jax.tree.map(take_halves, mask.ranges))
        mask = mask._replace(key_slots=mask.slots_of_keys(kv.length))
        attended = kernel(scoring, trade_second_half(q), kv, mask)
        return jax.tree.map(trade_second_half, attended)

    kv_axes = KV_AXES if mask.is_over_cache else _SPLIT_KV_AXES
    sharded = layout.on_each_device(attend, [SPLIT_HEAD_AXES, kv_axes, ("batch",)], SPLIT_HEAD_AXES)
    return gathering_again(sharded)(q, kv, mask)


def halves_of(device: jax.Array, devices: int) -> tuple[jax.Array, jax.Array]:
    """Which of a row's `2 * devices` pieces a device attends for, after the trade."""
    return 2 * device, 2 * (devices - 1 - device) + 1
