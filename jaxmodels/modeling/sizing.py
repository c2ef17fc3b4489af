"""Sizing a deep model from its first few layers, since building all of them each time is slow.

`sample_layers` gives a shallow config. Build a model from that on any mesh and in any format, and
`LayerSample.total` scales its bytes up to the whole model's.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache

import jax
from flax import nnx
from jaxtyping import PyTree

from jaxmodels.layers.stack.base import BlockStack, block_types
from jaxmodels.layers.stack.pipeline import require_stages, stage_slots
from jaxmodels.modeling.abstract import build_abstract
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.config import Config
from jaxmodels.modeling.encoder_decoder import EncoderDecoder
from jaxmodels.sharding.memory import device_bytes
from jaxmodels.sharding.parameters import dotted, find_nodes, named_params

ENCODER_BLOCKS = "encoder.layers"  # in an encoder-decoder


@dataclass(frozen=True)
class LayerSample:
    """A config that is just deep enough to have every type of block that the whole model has."""

    config: Config
    counts: tuple[int, ...]  # how many of the whole model's layers each sampled one stands for
    path: str  # of the blocks within the model
    types: tuple[int, ...]  # for each of the whole model's layers, the one that stands for it
    encoder_layers: int = 0  # an encoder-decoder's, of which a model with this config has all
    encoder_share: float = 1  # how many of those count

    def on_a_stage(self, stages: int) -> "LayerSample":
        """Standing for the blocks that a stage of a pipeline holds, empty slots included."""
        if stages == 1:
            return self
        require_stages(len(self.types), stages)
        counts = [0] * len(self.counts)
        for slot in stage_slots(self.types, stages):  # all the layers in a slot are of one type
            layer = next(layer for layer in slot if layer is not None)
            counts[self.types[layer]] += 1
        encoder_share = -(-self.encoder_layers // stages) / max(self.encoder_layers, 1)
        return replace(self, counts=tuple(counts), encoder_share=encoder_share)

    def total(self, tree: PyTree, size: Callable[[PyTree], float] = device_bytes) -> int:
        """The bytes of a tree with this model's paths, if it had the whole model's layers."""
        leaves = jax.tree.leaves_with_path(tree)
        return round(sum(size(leaf) * self._repeats(dotted(path)) for path, leaf in leaves))

    def blocks(self, model: Model) -> dict[int, nnx.Module]:
        """The blocks of a model with this config that stand for any, by their numbers."""
        blocks = find_nodes(model, BlockStack)[self.path].single_blocks
        return {number: block for number, block in enumerate(blocks) if self.counts[number]}

    def _repeats(self, path: str) -> float:
        if self.encoder_layers and re.search(rf"(?:^|\.){re.escape(ENCODER_BLOCKS)}\.", path):
            return self.encoder_share
        in_a_block = re.search(rf"(?:^|\.){re.escape(self.path)}\.(\d+)\.", path)
        return self.counts[int(in_a_block[1])] if in_a_block else 1


@lru_cache(maxsize=16)
def sample_layers(cls: type[Model], config: Config) -> LayerSample:
    whole = build_abstract(cls, config)
    stacks = {path: stack.single_blocks for path, stack in find_nodes(whole, BlockStack).items()}
    if not any(stacks.values()):  # a user's class may loop over its blocks itself
        return LayerSample(config, counts=(), path="", types=())
    # An image encoder has a stack too.
    candidates = [path for path in stacks if path != ENCODER_BLOCKS] or list(stacks)
    path = max(candidates, key=lambda path: len(stacks[path]) == config.num_hidden_layers)
    types = tuple(block_types(stacks[path]))
    depth = max(types) + 1
    if _begins_the_same(whole, path, depth):
        config = config.with_layers(depth)
    else:
        depth = len(types)
    counts = tuple(types.count(layer) for layer in range(depth))
    encoder_layers = whole.config.encoder_layers if isinstance(whole, EncoderDecoder) else 0
    return LayerSample(config, counts, path, types, encoder_layers)


def _begins_the_same(whole: Model, path: str, depth: int) -> bool:
    """Whether the model of this `depth` is the `whole` one without its later blocks."""

    def structure(model: Model, block_count: int | None) -> object:
        blocks = find_nodes(model, BlockStack)[path].single_blocks[:block_count]
        params = named_params(model).items()
        others = {name: param.shape for name, param in params if not name.startswith(f"{path}.")}
        return jax.tree.structure(blocks), others

    try:
        shallow = type(whole)(whole.config.with_layers(depth), rngs=None)
        return structure(shallow, None) == structure(whole, depth)
    except Exception:  # a user's class may depend on its depth, and refuse another in any way
        return False
