"""Holding a checkpoint's tensors against the ones that a model declares."""

import re
from collections import defaultdict
from dataclasses import dataclass, field

import jax.numpy as jnp
import numpy as np

from jaxmodels.checkpoints.unused import sort_unused
from jaxmodels.checkpoints.weights import Weights
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.config import Config
from jaxmodels.modeling.file_layout import file_layout
from jaxmodels.modeling.names import CheckpointNames
from jaxmodels.quantization.tensor import QuantizedTensor
from jaxmodels.sharding.parameters import named_params
from jaxmodels.sharding.tensors import Tensor, named_parts, row_blocks, row_reader

# The config keys behind each named axis, to say which of them a wrong shape contradicts.
_KEYS = {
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


@dataclass
class Match:
    tensors: dict[str, Tensor] = field(default_factory=dict)  # under the model's names
    problems: list[str] = field(default_factory=list)
    other_heads: list[str] = field(default_factory=list)  # unused, and harmless
    unused: list[str] = field(default_factory=list)  # the rest, which could change the result
    # What the checkpoint lacks altogether and could be made anew: its kind, and its paths.
    absent: dict[str, list[str]] = field(default_factory=dict)
    advice: str = ""


def head_differs_from_embedding(names: CheckpointNames, weights: Weights) -> bool:
    """Whether a checkpoint has both, unequal. transformers then unties them, and so do we."""
    tensors = {names.plain(name): tensor for name, tensor in weights.tensors.items()}
    table, head = tensors.get(names.embedding), tensors.get(names.head)
    if table is None or head is None or table.shape != head.shape or len(table.shape) != 2:
        return table is not None and head is not None
    one, other = row_reader(table), row_reader(head)
    return not all(np.array_equal(one(rows), other(rows)) for rows in row_blocks(table.shape))


def match(model: Model, weights: Weights, names: CheckpointNames, fresh: str | None) -> Match:
    """Find each tensor of the abstract `model`, and describe all that doesn't fit."""
    result = Match()
    left = {names.plain(name): name for name in weights.tensors}
    lost = {names.plain(name) for name in weights.lost}
    if model.config.tie_word_embeddings and (head := left.pop(names.head, None)):
        left.setdefault(names.embedding, head)  # either one may stand for both
    left |= {name: left.pop(twin) for name, twin in names.twins.items() if twin in left}

    quantized = {
        n for n, name in left.items() if isinstance(weights.tensors[name], QuantizedTensor)
    }
    layout = file_layout(model, names, quantized)
    stored = {
        name: weights.tensors[left.pop(bare)]
        for name in layout
        if (bare := names.plain(name)) in left
    }
    declarations = {
        own: param.declaration
        for path, param in named_params(model).items()
        for own in named_parts(path, param)
    }
    for name, tensor in stored.items():
        result.tensors |= layout[name].split(tensor)
    for kind, pattern in names.fresh.items():
        groups = {path: found[0] for path in declarations if (found := re.search(pattern, path))}
        begun = {group for path, group in groups.items() if path in result.tensors}
        if paths := [path for path, group in groups.items() if group not in begun]:
            result.absent[kind] = paths

    for name, wanted in layout.items():
        path = next(iter(wanted.members))
        if name in stored:
            # Only a tensor that is stored just as it is declared shows which axis is wrong.
            groups_of_axes = declarations[path].groups if wanted.is_plain else ()
            _compare(name, stored[name], wanted.shape, groups_of_axes, model.config, result)
        elif names.plain(name) not in lost and path not in result.absent.get(fresh or "", ()):
            result.problems.append(f"{name} is missing")
    for kind in result.absent.keys() - {fresh}:
        result.advice = f'It has no such {kind}. To train new ones, load with fresh="{kind}".'
    result.problems = fold_layers(result.problems)
    unused = sort_unused(model, weights, names, stored, left.values())
    result.other_heads, result.unused = map(fold_layers, unused)
    return result


def _compare(
    name: str, tensor: Tensor, shape: tuple, groups: tuple, config: Config, result: Match
) -> None:
    if tensor.dtype.itemsize < 2 or not jnp.issubdtype(tensor.dtype, jnp.floating):
        result.problems.append(
            f"{name} is {tensor.dtype}, but has no scales that the config describes"
        )
    elif tensor.shape != shape:
        keys = _keys_behind(config, groups, shape, tensor.shape)
        given = ", ".join(f"{key}={getattr(config, key)}" for key in keys) or "the config"
        result.problems.append(f"{name} has shape {tensor.shape}, but {given} implies {shape}")
        if keys == ["vocab_size"] and tensor.shape:
            result.advice = f"If you added tokens, set vocab_size to {tensor.shape[0]}."


def _keys_behind(config: Config, groups: tuple, wanted: tuple, found: tuple) -> list[str]:
    same_rank = len(wanted) == len(found)
    wrong = [g for dim, g in enumerate(groups) if not same_rank or wanted[dim] != found[dim]]
    # An adapter's width and a longer head are on these axes too, but other keys set them.
    usual = {"mlp": config.intermediate_size, "vocab": config.vocab_size}
    names = {a.name for group in wrong for a in group if usual.get(a.name, a.size) == a.size}
    if "kv_heads" in names:
        names.add("heads")
    return [key for name, key in _KEYS.items() if name in names]


def fold_layers(lines: list[str]) -> list[str]:
    """Join lines that differ only in their layer number, as in `layers.{0-31}.mlp`."""
    layers: dict[tuple[str, str], list[int]] = defaultdict(list)
    for line in lines:
        if found := re.fullmatch(r"(\S*?\.)(\d{1,9})(\..*)", line):
            layers[found[1], found[3]].append(int(found[2]))
        else:
            layers[line, ""] = []
    return [before + _spans(sorted(numbers)) + after for (before, after), numbers in layers.items()]


def _spans(numbers: list[int]) -> str:
    if len(numbers) < 2:
        return "".join(map(str, numbers))
    starts = [n for n in numbers if n - 1 not in numbers]
    ends = [n for n in numbers if n + 1 not in numbers]
    spans = (str(a) if a == b else f"{a}-{b}" for a, b in zip(starts, ends, strict=True))
    return "{" + ",".join(spans) + "}"
