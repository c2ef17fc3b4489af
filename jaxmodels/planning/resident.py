"""The bytes that stay on a device. They are exact, since they come from the real declarations."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxmodels.kernels.reference import PREFILL_CHUNK
from jaxmodels.modeling.decoder import CausalLM, state_specs
from jaxmodels.modeling.sizing import LayerSample
from jaxmodels.planning.workload import Workload
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.layout import Layout
from jaxmodels.sharding.memory import device_bytes
from jaxmodels.sharding.parameters import named_params
from jaxmodels.training.optimizer import OnStoredArrays, on_stored_arrays
from jaxmodels.training.state import TrainState, mirrored_param
from jaxmodels.training.trainable import split_trainable


def resident_bytes(model: Any, layers: LayerSample, work: Workload) -> dict[str, int]:
    """By the names of `Plan`'s fields, for a `model` that has only the sampled `layers`."""
    layout = model.layout
    trainable: dict[str, Any] = {}
    state, cache, cache_padding = None, 0, 0.0
    if work.train:
        whole = abstract_state(model, work.train, work.optimizer)
        model, trainable, state = whole.model, whole.trainable, whole.opt_state
    elif isinstance(model, CausalLM):
        for spec in state_specs(model.model):
            count = layers.counts[spec.block]
            axes = Axis("batch", work.batch_size), Axis("kv_heads", spec.kv_heads)
            values = (
                math.prod(map(layout.share, axes))
                * spec.slots(work.sequence_length, spare=PREFILL_CHUNK)
                * (spec.key_dim + spec.value_dim)
            )
            size = count * values * model.dtype.itemsize
            cache, cache_padding = cache + size, cache_padding + size * _padding(layout, axes)
    padding = {
        path: device_bytes(param) * _padding(layout, param.declaration.axes)
        for path, param in named_params(model).items()
    }
    return {
        "weights": layers.total(model),
        "cache": cache,
        "gradients": layers.total(trainable),
        "optimizer_state": layers.total(state),
        "padding": layers.total(padding, float) + round(cache_padding),
    }


def abstract_state(model: Any, train: str, optimizer: Any = None) -> TrainState:
    """The shapes and shardings that `TrainState.create` would give. By default, for AdamW."""
    trainable, frozen = split_trainable(model, train)
    params, layout = named_params(frozen), model.layout
    optimizer = optimizer or OnStoredArrays.of(optax.adamw(1e-4))

    def start(trainable: dict[str, jax.Array]) -> tuple:
        wide = optax.tree.cast(trainable, jnp.float32)
        state = on_stored_arrays(optimizer, wide, frozen).init(wide)
        return wide, state, jnp.int32(0), jnp.uint32(0)

    def place(path: tuple, leaf: Any) -> Any:
        param = mirrored_param(params, path, leaf, layout)
        sharding = None if param is None else layout.storage(param.declaration.axes)
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    shapes = jax.eval_shape(start, jax.tree.map(lambda x: x.update(sharding=None), trainable))
    return TrainState(*jax.tree.map_with_path(place, shapes), frozen, optimizer)  # type: ignore[call-arg]


def _padding(layout: Layout, axes: Any) -> float:
    """As a fraction of an array with these axes."""
    return 1 - math.prod(axis.size / layout.padded(axis) for axis in axes)
