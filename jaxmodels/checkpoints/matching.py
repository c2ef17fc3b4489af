"""Holding a checkpoint's tensors against the ones that a model declares."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxmodels.checkpoints.unused import sort_unused
from jaxmodels.checkpoints.weights import Weights
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.config import Config
from jaxmodels.modeling.file_layout import FileTensor, file_layout
from jaxmodels.modeling.names import CheckpointNames
from jaxmodels.quantization.tensor import QuantizedTensor
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import named_params
from jaxmodels.sharding.tensors import Tensor, named_parts, row_blocks, row_reader

# The config keys behind each named axis, to say which of them a wrong shape contradicts.
_CONFIG_KEYS = {
    "vocab": "vocab_size",
    "embed": "hidden_size",
    "mlp": "intermediate_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "position": "max_position_embeddings",
    "token_type": "type_vocab_size",
    "label": "labels",
}

AxisGroups = Sequence[Sequence[Axis]]  # for each dimension of a tensor in files, the axes in it


@dataclass(frozen=True)
class Match:
    tensors: dict[str, Tensor]  # under the model's paths
    problems: list[str]
    advice: str  # on how to mend those
    other_heads: list[str]  # unused, and harmless
    unused: list[str]  # the other unused ones, which could change the result
    # For each kind that `fresh` could create, the paths that the checkpoint lacks altogether.
    absent: dict[str, list[str]]


def head_differs_from_embedding(names: CheckpointNames, weights: Weights) -> bool:
    """Whether a checkpoint has both, unequal. transformers then unties them, and so do we."""
    tensors = {names.plain(name): tensor for name, tensor in weights.tensors.items()}
    table, head = tensors.get(names.embedding), tensors.get(names.head)
    return table is not None and head is not None and _differ(table, head)


def _differ(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return True
    if len(first.shape) != 2:
        return not np.array_equal(first.read(), second.read())
    read_first, read_second = row_reader(first), row_reader(second)
    blocks = row_blocks(first.shape)
    return not all(np.array_equal(read_first(rows), read_second(rows)) for rows in blocks)


def _unequal_copies(weights: Weights, names: CheckpointNames) -> list[str]:
    """Files may hold a shared tensor under each of its names. We read only one of them."""
    firsts: dict[str, str] = {}
    problems = []
    for name, tensor in weights.tensors.items():
        first = firsts.setdefault(names.plain(name), name)
        if first != name and _differ(weights.tensors[first], tensor):
            problems.append(f"{first} and {name} differ, but the model has one tensor for both")
    return problems


def match(model: Model, weights: Weights, names: CheckpointNames, fresh: str | None) -> Match:
    """Find each tensor of the abstract `model`, and describe all that doesn't fit."""
    unclaimed = _spellings(model.config, weights, names)
    quantized = {
        plain
        for plain, name in unclaimed.items()
        if isinstance(weights.tensors[name], QuantizedTensor)
    }
    layout = file_layout(model, names, quantized)
    stored: dict[str, Tensor] = {}
    tensors: dict[str, Tensor] = {}
    for name, expected in layout.items():
        if names.plain(name) in unclaimed:
            stored[name] = weights.tensors[unclaimed.pop(names.plain(name))]
            tensors |= expected.split(stored[name])

    axes = _axes_by_path(model)
    absent = _absent_paths(names, list(axes), tensors)
    excused_paths = set(absent.get(fresh or "", ()))
    already_reported = {names.plain(name) for name in weights.lost}
    problems, advice = _unequal_copies(weights, names), ""
    for name, expected in layout.items():
        path = next(iter(expected.members))
        if name in stored:
            mismatch = _mismatch(name, stored[name], expected, axes[path], model.config)
            if mismatch is not None:
                problems.append(mismatch.problem)
                advice = mismatch.advice or advice
        elif names.plain(name) not in already_reported and path not in excused_paths:
            problems.append(f"{name} is missing")
    for kind in absent.keys() - {fresh}:
        advice = f'It has no such {kind}. To train new ones, load with fresh="{kind}".'

    unused = sort_unused(model, weights, names, stored, unclaimed.values())
    return Match(
        tensors,
        fold_layers(problems),
        advice,
        other_heads=fold_layers(unused.other_heads),
        unused=fold_layers(unused.within_the_model),
        absent=absent,
    )


def _spellings(config: Config, weights: Weights, names: CheckpointNames) -> dict[str, str]:
    """By the plain name of each tensor that the files have, the name that they have it under."""
    spellings = {names.plain(name): name for name in weights.tensors}
    if config.tie_word_embeddings and names.head in spellings:
        spellings.setdefault(names.embedding, spellings.pop(names.head))  # either may be both
    for name, twin in names.twins.items():
        if twin in spellings:
            spellings[name] = spellings.pop(twin)
    return spellings


def _axes_by_path(model: Model) -> dict[str, AxisGroups]:
    return {
        path: param.declaration.groups
        for param_path, param in named_params(model).items()
        for path in named_parts(param_path, param)
    }


def _absent_paths(
    names: CheckpointNames, paths: list[str], stored: Mapping[str, Tensor]
) -> dict[str, list[str]]:
    """A head or an adapter is absent if all of it is. One that lacks only a part is broken."""
    absent = {}
    for kind, pattern in names.fresh.items():
        matches = {path: re.search(pattern, path) for path in paths}
        groups = {path: result[0] for path, result in matches.items() if result is not None}
        stored_groups = {group for path, group in groups.items() if path in stored}
        missing = [path for path, group in groups.items() if group not in stored_groups]
        if missing:
            absent[kind] = missing
    return absent


class _Mismatch(NamedTuple):
    problem: str
    advice: str = ""


def _mismatch(
    name: str, tensor: Tensor, expected: FileTensor, axes: AxisGroups, config: Config
) -> _Mismatch | None:
    if tensor.dtype.itemsize < 2 or not jnp.issubdtype(tensor.dtype, jnp.floating):
        return _Mismatch(f"{name} is {tensor.dtype}, but has no scales that the config describes")
    if tensor.shape == expected.shape:
        return None
    # Only a tensor that is stored just as it is declared shows which axis is wrong.
    keys = _keys_behind(config, axes, expected.shape, tensor.shape) if expected.is_plain else []
    cause = ", ".join(f"{key}={getattr(config, key)}" for key in keys) or "the config"
    problem = f"{name} has shape {tensor.shape}, but {cause} implies {expected.shape}"
    if keys == ["vocab_size"] and tensor.shape:
        return _Mismatch(problem, f"If you added tokens, set vocab_size to {tensor.shape[0]}.")
    return _Mismatch(problem)


def _keys_behind(
    config: Config, axes: AxisGroups, expected: tuple[int, ...], actual: tuple[int, ...]
) -> list[str]:
    """The config's keys that set the dimensions in which two shapes differ."""
    # An adapter's width and a longer head are on these axes too, but other keys set them.
    configured = {"mlp": config.intermediate_size, "vocab": config.vocab_size}
    axis_names = set()
    for dimension, group in enumerate(axes):
        if len(expected) != len(actual) or expected[dimension] != actual[dimension]:
            axis_names |= {
                axis.name for axis in group if configured.get(axis.name, axis.size) == axis.size
            }
    if "kv_heads" in axis_names:
        axis_names.add("heads")
    return [
        key for name, key in _CONFIG_KEYS.items() if name in axis_names and hasattr(config, key)
    ]


def fold_layers(lines: list[str]) -> list[str]:
    """Join lines that differ only in their layer number, as in `layers.{0-31}.mlp`."""
    layers: dict[tuple[str, str], list[int]] = defaultdict(list)
    for line in lines:
        numbered = re.fullmatch(r"(\S*?\.)(\d{1,9})(\..*)", line)
        if numbered is None:
            layers[line, ""] = []
        else:
            before, number, after = numbered.groups()
            layers[before, after].append(int(number))
    return [before + _spans(sorted(numbers)) + after for (before, after), numbers in layers.items()]


def _spans(numbers: list[int]) -> str:
    """As "{0-2,5}" for [0, 1, 2, 5]."""
    if len(numbers) < 2:
        return "".join(map(str, numbers))
    firsts = [number for number in numbers if number - 1 not in numbers]
    lasts = [number for number in numbers if number + 1 not in numbers]
    spans = [
        str(first) if first == last else f"{first}-{last}"
        for first, last in zip(firsts, lasts, strict=True)
    ]
    return "{" + ",".join(spans) + "}"
