"""Compiling our programs for accelerators that aren't there. That gives no values and no times."""

from functools import cache

import jax
from jax.experimental import topologies

import jaxmodels as jm
from jaxmodels.planning.resident import abstract_state
from jaxmodels.training.step import _step

# What XLA reads from an H100's driver, in the text form of its GpuTargetConfigProto.
H100 = {
    "threads_per_block_limit": 1024,
    "threads_per_warp": 32,
    "shared_memory_per_block": 49152,
    "shared_memory_per_core": 233472,
    "shared_memory_per_block_optin": 232448,
    "threads_per_core_limit": 2048,
    "core_count": 132,
    "fpus_per_core": 128,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 65535,
    "block_dim_limit_z": 65535,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 84_942_979_072,
    "registers_per_core_limit": 65536,
    "registers_per_block_limit": 65536,
    "cuda_compute_capability": "{major: 9 feature_extension: ACCELERATED_FEATURES}",
}


@cache
def h100s():
    device = " ".join(f"{name}: {value}" for name, value in H100.items())
    config = (
        f'gpu_device_info {{{device}}} platform_name: "CUDA" '
        'dnn_version_info {major: 9 minor: 10} device_description_str: "NVIDIA H100 80GB HBM3"'
    )
    return topologies.get_topology_desc(
        platform="cuda", topology="1x1x8", target_config=config
    ).devices


def on_h100s(cls, config, tp=1, dp=1, dtype="bfloat16"):
    return cls(config, rngs=None, mesh=jm.make_mesh(tp=tp, dp=dp, devices=h100s()), dtype=dtype)


def token_ids(model, rows, length):
    return jax.ShapeDtypeStruct(
        (rows, length), "int32", sharding=model.layout.fitting((rows,), "batch")
    )


def placed(model, tree):
    """Abstract arrays, with the shardings that a cache or a decode state has."""
    axes = {0: (), 1: ("batch",), 4: ("batch", "kv_heads")}
    return jax.tree.map(
        lambda x: x.update(sharding=model.layout.fitting(x.shape, *axes[x.ndim])), tree
    )


def prefill(model, rows, length):
    """Of a whole prompt at once."""
    cache = placed(model, jax.eval_shape(lambda: model.new_cache(rows, length)))
    return jm.analyze(
        jax.jit(jm.prefill, donate_argnums=2), model, token_ids(model, rows, length), cache
    )


def decode_step(model, rows, capacity):
    cache = placed(model, jax.eval_shape(lambda: model.new_cache(rows, capacity)))
    state = placed(model, jax.eval_shape(jm.prefill, model, token_ids(model, rows, 1), cache))
    return jm.analyze(jax.jit(jm.decode_step, donate_argnums=1), model, state)


def train_step(model, rows, length):
    """Of all weights, with AdamW."""
    state, ids = abstract_state(model, "all"), token_ids(model, rows, length)
    return jm.analyze(
        _step, state.replace(frozen=None), state.frozen, {"input_ids": ids, "labels": ids}, 1
    )
