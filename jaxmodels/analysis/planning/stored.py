"""The bytes that stay on a device. They are exact, since they come from the real declarations."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxmodels.analysis.planning.workload import Workload
from jaxmodels.models.decoder import CausalLM
from jaxmodels.models.sizing import at_depth
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.layout import Layout
from jaxmodels.sharding.memory import device_bytes
from jaxmodels.sharding.parameters import named_params
from jaxmodels.training.state import mirrored_param
from jaxmodels.training.trainable import join_trainable, split_trainable


def stored_bytes(model: Any, layers: int, work: Workload) -> dict[str, int]:
    """By the names of `Plan`'s fields, for a `model` with one layer that stands for `layers`."""
    layout, config = model.layout, model.config
    trainable: dict[str, Any] = {}
    state, cache, cache_padding = None, 0, 0.0
    if work.train:
        trainable, frozen = split_trainable(model, work.train)  # of shapes, not arrays
        trainable = {name: _wide(x) for name, x in trainable.items()}
        model, state = join_trainable(trainable, frozen), _optimizer_state(frozen, trainable, work)
    elif isinstance(model, CausalLM):
        axes = Axis("batch", work.batch_size), Axis("kv_heads", config.num_key_value_heads)
        heads = math.prod(layout.padded(axis) // layout.shards(axis.name) for axis in axes)
        cache = 2 * layers * heads * work.sequence_length * config.head_dim * model.dtype.itemsize
        cache_padding = cache * _padding(layout, axes)
    padding = {
        path: device_bytes(param) * _padding(layout, param.declaration.axes)
        for path, param in named_params(model).items()
    }
    return {
        "weights": at_depth(layers, model),
        "cache": cache,
        "gradients": at_depth(layers, trainable),
        "optimizer_state": at_depth(layers, state),
        "padding": at_depth(layers, padding, float) + round(cache_padding),
    }


def _wide(x: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, jnp.float32, sharding=x.sharding)


def _optimizer_state(frozen: Any, trainable: dict[str, Any], work: Workload) -> Any:
    params, layout = named_params(frozen), frozen.layout

    def place(path: tuple, leaf: Any) -> Any:
        param = mirrored_param(params, path, leaf, layout)
        sharding = None if param is None else layout.storage(param.declaration.axes)
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    optimizer = work.optimizer or optax.adamw(1e-4)
    return jax.tree.map_with_path(place, jax.eval_shape(optimizer.init, trainable))


def _padding(layout: Layout, axes: Any) -> float:
    """As a fraction of an array with these axes."""
    return 1 - math.prod(axis.size / layout.padded(axis) for axis in axes)
