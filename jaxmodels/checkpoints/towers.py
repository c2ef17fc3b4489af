"""The parts of a checkpoint that a model doesn't run, such as an audio encoder.

Loading sets their tensors aside unread, among the model's side files. Saving writes them back.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace

from jaxmodels.checkpoints.quantized.reading import (
    CONFIG_KEYS,
    quantization_method,
    quantized_weights,
)
from jaxmodels.checkpoints.safetensors_file import lasting
from jaxmodels.checkpoints.weights import Weights
from jaxmodels.errors import JaxModelsError, Json, is_int
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.config import Config
from jaxmodels.modeling.names import CheckpointNames
from jaxmodels.modeling.side_files import TOWERS, Towers
from jaxmodels.quantization.tensor import QuantizedTensor
from jaxmodels.sharding.tensors import Tensor

_LAYER = re.compile(r"(?:^|\.)layers\.(\d{1,9})\.")


def set_towers_aside(
    weights: Weights, names: CheckpointNames, config: Config, entries: Mapping[str, Json]
) -> Weights:
    """`weights` as the files have them, with the towers apart. `entries` are config.json's."""
    unwrapped = weights.unwrapped(names)
    in_towers = _tower_names(unwrapped.tensors, names, config)
    if not in_towers:
        return weights
    weights = unwrapped
    own = {name: tensor for name, tensor in weights.tensors.items() if name not in in_towers}
    kept = {name: tensor for name, tensor in weights.tensors.items() if name in in_towers}
    quantization = {key: entries[key] for key in CONFIG_KEYS if key in entries}
    towers = Towers(lasting(kept), quantization)
    problems = weights.problems + _weights_of(towers, names).problems  # now, and not in a save
    return replace(weights, tensors=own, towers=towers, problems=problems)


def tower_tensors(model: Model, names: CheckpointNames, *, encoded: bool) -> dict[str, Tensor]:
    """Those to write beside the model's own. Quantized ones stay `encoded`, or are decoded."""
    if TOWERS not in model.side_files:
        return {}
    tensors = _weights_of(model.side_files[TOWERS], names).tensors
    misplaced = tensors.keys() - _tower_names(tensors, names, model.config)
    if misplaced:
        raise JaxModelsError(
            f"This model keeps {min(misplaced)} from its checkpoint, and its config no longer has "
            "a place for that. To save it without the parts that it doesn't run, first set "
            f"model.side_files = {{k: v for k, v in model.side_files.items() if k != {TOWERS!r}}}."
        )
    if encoded:
        return tensors
    return {
        name: tensor.decoded().astype(model.dtype)
        if isinstance(tensor, QuantizedTensor)
        else tensor
        for name, tensor in tensors.items()
    }


def _weights_of(towers: Towers, names: CheckpointNames) -> Weights:
    """With each quantized weight as one tensor, since a save may write it in another format."""
    weights = Weights(dict(towers.tensors))
    method = quantization_method(towers.quantization)
    return weights if method is None else quantized_weights(method, weights, names)


def _tower_names(stored: Collection[str], names: CheckpointNames, config: Config) -> set[str]:
    towers = re.compile(names.towers_for(config))
    named = {name for name in stored if towers.search(name)}
    return named | _in_extra_layers(set(stored) - named, names, config)


def _in_extra_layers(stored: Collection[str], names: CheckpointNames, config: Config) -> set[str]:
    if names.extra_layers is None:
        return set()
    count: Json = getattr(config, names.extra_layers, config.extra.get(names.extra_layers))
    numbers = {name: int(found[1]) for name in stored if (found := _LAYER.search(name))}
    first = config.num_hidden_layers
    # With more layers than that, the config is of a shorter model, and these are ordinary ones.
    if not is_int(count, 1) or max(numbers.values(), default=0) >= first + count:
        return set()
    return {name for name, number in numbers.items() if number >= first}
