"""Holding a checkpoint's tensors against the ones that a model declares."""

import re
from collections import defaultdict
from dataclasses import dataclass, field

import jax.numpy as jnp
import numpy as np

from jaxmodels.checkpoints.weights import Weights
from jaxmodels.models.base import Model
from jaxmodels.sharding.parameters import named_params
from jaxmodels.sharding.tensors import Tensor, named_parts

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
    unused: list[str] = field(default_factory=list)
    advice: str = ""


def head_differs_from_table(model: Model, weights: Weights) -> bool:
    """Whether a checkpoint has both, unequal. transformers then unties them, and so do we."""
    names = model.checkpoint_names
    tensors = {names.plain(name): tensor for name, tensor in weights.tensors.items()}
    table, head = tensors.get(names.table), tensors.get(names.head)
    if table is None or head is None or table.shape != head.shape:
        return table is not None and head is not None
    rows = (slice(start, start + 1024) for start in range(0, table.shape[0], 1024))
    return not all(np.array_equal(table.read()[some], head.read()[some]) for some in rows)


def match(model: Model, weights: Weights) -> Match:
    """Find each tensor of the abstract `model`, and describe all that doesn't fit."""
    names, result = model.checkpoint_names, Match()
    left = {names.plain(name): name for name in weights.tensors}
    lost = {names.plain(name) for name in weights.lost}
    if model.config.tie_word_embeddings and (head := left.pop(names.head, None)):
        left.setdefault(names.table, head)  # either one may stand for both
    left |= {name: left.pop(twin) for name, twin in names.twins.items() if twin in left}

    for path, param in named_params(model).items():
        for own_name, part in named_parts(path, param).items():
            name = names.in_file(own_name)
            bare = names.plain(name)
            if bare not in left:
                result.problems += [] if bare in lost else [f"{name} is missing"]
                continue
            tensor = result.tensors[own_name] = weights.tensors[left.pop(bare)]
            if tensor.dtype.itemsize < 2 or not jnp.issubdtype(tensor.dtype, jnp.floating):
                result.problems.append(f"{name} is {tensor.dtype}: quantized weights can't be read")
            elif tensor.shape != part.file_shape:
                keys = _keys_behind(param.declaration.groups, part.file_shape, tensor.shape)
                given = ", ".join(f"{key}={getattr(model.config, key)}" for key in keys)
                result.problems.append(
                    f"{name} has shape {tensor.shape}, but {given} implies {part.file_shape}"
                )
                if keys == ["vocab_size"]:
                    result.advice = f"If you added tokens, set vocab_size to {tensor.shape[0]}."
    result.problems = _fold_layers(result.problems)
    result.unused = _fold_layers([name for name in left.values() if not names.is_leftover(name)])
    return result


def _keys_behind(groups: tuple, wanted: tuple[int, ...], found: tuple[int, ...]) -> list[str]:
    same_rank = len(wanted) == len(found)
    wrong = [g for dim, g in enumerate(groups) if not same_rank or wanted[dim] != found[dim]]
    names = {axis.name for group in wrong for axis in group}
    if "kv_heads" in names:
        names.add("heads")
    return [key for name, key in _KEYS.items() if name in names]


def _fold_layers(lines: list[str]) -> list[str]:
    """Join lines that differ only in their layer number, as in `layers.{0-31}.mlp`."""
    layers: dict[tuple[str, str], list[int]] = defaultdict(list)
    for line in lines:
        if found := re.fullmatch(r"([^\s\d]*\.)(\d+)(\..*)", line):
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
