"""The bytes that stay on a device. They are exact, since they come from the real declarations."""

import math
from dataclasses import replace
from typing import NamedTuple, cast

import jax
from jaxtyping import PyTree

from jaxmodels.engine.budget import pool_specs, state_slot_count
from jaxmodels.kernels.dispatch import platform_of
from jaxmodels.kernels.platform import PREFILL_CHUNK
from jaxmodels.layers.state.cache import has_sequence_state
from jaxmodels.layers.state.specs import (
    SequenceStateSpec,
    SourceStateSpec,
    StateSpec,
    TokenStateSpec,
)
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.causal_lm import CausalLM
from jaxmodels.modeling.decoder import state_specs
from jaxmodels.modeling.encoder_decoder import EncoderDecoder
from jaxmodels.modeling.sizing import LayerSample
from jaxmodels.planning.workload import Workload
from jaxmodels.sharding.layout import Layout
from jaxmodels.sharding.memory import device_bytes
from jaxmodels.sharding.parameters import named_params
from jaxmodels.training.state import abstract_state


class Resident(NamedTuple):
    """The fields of `Plan` with these names."""

    weights: int
    padding: int
    cache: int = 0
    gradients: int = 0
    optimizer_state: int = 0


def resident_bytes(model: Model, sample: LayerSample, work: Workload) -> Resident:
    """For the whole model, of which `model` has only the layers of the `sample`."""
    if work.train:
        state = abstract_state(model, work.optimizer, train=work.train)
        return Resident(
            weights=sample.total(state.model),
            padding=_weight_padding(state.model, sample),
            gradients=sample.total(state.trainable),
            optimizer_state=sample.total(state.opt_state),
        )
    weights, padding = sample.total(model), _weight_padding(model, sample)
    if not isinstance(model, CausalLM):
        return Resident(weights, padding)
    cache, cache_padding = _cache_bytes(model, sample, work)
    return Resident(weights, padding + cache_padding, cache)


def _weight_padding(model: Model, sample: LayerSample) -> int:
    padding = {}
    for path, param in named_params(model).items():
        axes = param.declaration.axes
        real_fraction = math.prod(axis.size / model.layout.padded(axis) for axis in axes)
        padding[path] = device_bytes(param) * (1 - real_fraction)
    return sample.total(padding, size=float)


def _cache_bytes(model: CausalLM, sample: LayerSample, work: Workload) -> tuple[int, int]:
    """What the layers' declared states take in an engine, and how much of that is padding."""
    state_slots = _state_slots(model, sample, work)

    def arrays(spec: StateSpec, layout: Layout) -> PyTree:
        if isinstance(spec, SequenceStateSpec):
            return spec.abstract(layout, work.replicas * state_slots)
        assert isinstance(spec, TokenStateSpec)
        slots = spec.slots(work.sequence_length, spare=PREFILL_CHUNK)
        if isinstance(spec, SourceStateSpec):
            slots = cast(EncoderDecoder, model).source_length(work.sequence_length)
        return spec.abstract(layout, work.batch_size, slots, model.dtype)

    total, padding = 0, 0.0
    for spec in state_specs(model.model):
        padded, unpadded = arrays(spec, model.layout), arrays(spec, Layout())
        size = sample.counts[spec.block] * device_bytes(padded)
        total += size
        if size:
            padding += size * (1 - _value_count(unpadded) / _value_count(padded))
    return total, round(padding)


def _state_slots(model: CausalLM, sample: LayerSample, work: Workload) -> int:
    """How many per-sequence states an engine keeps on each replica. That depends on all layers."""
    specs = [spec for spec in state_specs(model.model) for _ in range(sample.counts[spec.block])]
    if not has_sequence_state(specs):
        return 0
    sequences = work.rows_on_a_device
    pages = sequences * -(-work.sequence_length // platform_of(model.layout).page_size)
    (pool,) = pool_specs([model], pages, sequences, int8=False)
    return state_slot_count([replace(pool, layers=tuple(specs), state_slots=0)], pages, sequences)


def _value_count(arrays: PyTree) -> int:
    return sum(array.size for array in jax.tree.leaves(arrays))
