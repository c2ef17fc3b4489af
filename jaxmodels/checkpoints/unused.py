"""Which of a checkpoint's unused tensors may be left out, and which would change the result."""

import re
from collections.abc import Collection
from typing import NamedTuple

from jaxmodels.checkpoints.weights import Weights
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.names import CheckpointNames

# Buffers that old files of any family hold, and the scales for a kind of cache that we don't keep.
_LEFTOVERS = re.compile(r"(rotary_emb\.(inv_freq|(cos|sin)_cached)|position_ids|\.(k|v|kv)_scale)$")
# Where no prefix sets the bare model apart, only their names show which modules are heads.
_HEADS = re.compile(r"(cls|(pre_)?classifier|score|qa_outputs|(\w+_)?head)\.")


class Unused(NamedTuple):
    other_heads: list[str]  # they read the model's outputs, and so can't change them
    within_the_model: list[str]  # such as a bias, a scale or a layer that the config doesn't have


def sort_unused(
    model: Model,
    weights: Weights,
    names: CheckpointNames,
    used: Collection[str],
    unused: Collection[str],
) -> Unused:
    """`used` and `unused` name tensors of `weights`. Those that mean nothing are left out."""
    # A tied head has no tensor of its own, but a bias under its name would still be its bias.
    in_use = [*used, names.head] if hasattr(model, "head") else used
    modules_in_use = tuple({names.plain(name).rpartition(".")[0] + "." for name in in_use})
    has_prefix = names.prefix != "" and any(
        name.startswith(names.prefix) for name in weights.tensors
    )

    def is_of_another_head(name: str) -> bool:
        plain = names.plain(name)
        if plain.startswith(modules_in_use) or "." not in plain:
            return False
        if plain.startswith("pooler."):
            return True
        if has_prefix:
            return not name.startswith(names.prefix)
        return _HEADS.match(plain) is not None

    result = Unused([], [])
    for name in unused:
        if names.is_leftover(name) or _LEFTOVERS.search(name):
            continue
        if is_of_another_head(name):
            result.other_heads.append(name)
        elif not _is_zero_bias(name, weights):
            result.within_the_model.append(name)
    return result


def _is_zero_bias(name: str, weights: Weights) -> bool:
    """Some files have a bias of zeros where the model has none, as AutoGPTQ's used to."""
    return name.endswith((".bias", "_bias")) and not weights.tensors[name].read().any()
