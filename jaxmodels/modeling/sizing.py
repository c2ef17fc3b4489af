"""Sizing a deep model from its first few layers, since building all of them each time is slow."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import jax

from jaxmodels.layers.stack.base import BlockStack, block_types
from jaxmodels.layers.stack.pipeline import require_stages, stage_slots
from jaxmodels.modeling.abstract import outline_of
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.config import Config
from jaxmodels.sharding.memory import device_bytes
from jaxmodels.sharding.parameters import dotted, find_nodes, named_params


@dataclass(frozen=True)
class LayerSample:
    """A config that is just deep enough to have every type of block that the whole model has."""

    config: Config
    counts: tuple[int, ...]  # how many of the whole model's layers each of these stands for
    path: str  # of the blocks within the model
    types: tuple[int, ...]  # for each of the whole model's layers, which of these stands for it

    def on_a_stage(self, stages: int) -> "LayerSample":
        """Standing for the blocks that a stage of a pipeline holds, empty slots included."""
        if stages == 1:
            return self
        require_stages(len(self.types), stages)
        slots = stage_slots(self.types, stages)
        held = [self.types[next(n for n in slot if n is not None)] for slot in slots]
        return replace(self, counts=tuple(map(held.count, range(len(self.counts)))))

    def total(self, tree: Any, size: Callable[[Any], float] = device_bytes) -> int:
        """The bytes of a tree with this model's paths, if it had the whole model's layers."""

        def count(path: str) -> int:
            found = re.search(rf"(?:^|\.){re.escape(self.path)}\.(\d+)\.", path)
            return self.counts[int(found[1])] if found else 1

        return round(sum(size(x) * count(dotted(p)) for p, x in jax.tree.leaves_with_path(tree)))

    def blocks(self, model: Model) -> list[tuple[Any, int]]:
        """Each type of block in a model with this config, and how many the whole model has."""
        blocks = zip(find_nodes(model, BlockStack).get(self.path, ()), self.counts, strict=True)
        return [(block, count) for block, count in blocks if count]


@lru_cache(maxsize=16)
def sample_layers(cls: type[Model], config: Config) -> LayerSample:
    whole = outline_of(cls, config)
    stacks = find_nodes(whole, BlockStack)
    if not any(map(len, stacks.values())):  # a user's class may loop over its blocks itself
        return LayerSample(config, counts=(), path="", types=())
    path = max(stacks, key=lambda path: len(stacks[path]) == config.num_hidden_layers)
    types = block_types(stacks[path])
    depth = max(types) + 1

    def outline(model: Model, block_count: int | None) -> Any:
        """That many blocks, and the shapes of all that isn't a block."""
        params = named_params(model).items()
        others = {name: p.shape for name, p in params if not name.startswith(f"{path}.")}
        return jax.tree.structure(find_nodes(model, BlockStack)[path][:block_count]), others

    # A user's class may depend on its depth in any way, and refuse another in any way.
    with suppress(Exception):
        shallow = config.with_layers(depth)
        if outline(cls(shallow, rngs=None), None) == outline(whole, depth):
            return LayerSample(shallow, tuple(map(types.count, range(depth))), path, tuple(types))
    return LayerSample(config, tuple(map(types.count, range(len(types)))), path, tuple(types))
