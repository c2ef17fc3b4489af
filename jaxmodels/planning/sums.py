"""What tensor parallelism sums in a model's forward pass, from an abstract trace of the model."""

import re
from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxmodels.layers.context import Context, Source
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.causal_lm import context_length, without_head
from jaxmodels.modeling.config import Config
from jaxmodels.modeling.encoder_decoder import EncoderDecoder, blank_source
from jaxmodels.planning.workload import abstract_mesh
from jaxmodels.sharding.all_reduces import AllReduce, needed_all_reduces

_TRACED_TOKENS = 8


class Sums(NamedTuple):
    """How many values are all-reduced for each token, by one block or outside the blocks."""

    forward: float = 0
    recomputed: float = 0  # when the backward pass computes the block again


class ModelSums(NamedTuple):
    outside_blocks: Sums
    by_block: dict[int, Sums]


def model_sums(cls: type[Model], config: Config, tp: int, *, of_encoder: bool = False) -> ModelSums:
    """For a model of this class and config, or one half of an encoder-decoder, on `tp` devices."""
    if tp == 1:
        return ModelSums(Sums(), {})
    # All sizes need the same sums, so they share a trace. A factor pads only what `tp` pads too.
    smallest_factor = next(factor for factor in range(2, tp + 1) if tp % factor == 0)
    return _traced(cls, config, smallest_factor, of_encoder)


@lru_cache(maxsize=16)
def _traced(cls: type[Model], config: Config, tp: int, of_encoder: bool) -> ModelSums:
    model = cls(config, rngs=None, mesh=abstract_mesh({"tp": tp}))
    mesh, tokens = model.layout.mesh, min(_TRACED_TOKENS, context_length(model))
    assert mesh is not None
    if of_encoder:
        assert isinstance(model, EncoderDecoder)
        tokens = model.source_length(tokens)
    args = model, jax.ShapeDtypeStruct((1, tokens), "int32")
    forward = _encode if of_encoder else _run_blocks
    all_reduces = needed_all_reduces(forward, args, mesh, mesh.axis_names)

    outside_blocks, by_block = [], defaultdict(list)
    for all_reduce in all_reduces:
        if block := re.search(r"\blayers\.(\d+)", all_reduce.scope):
            by_block[int(block[1])].append(all_reduce)
        else:
            outside_blocks.append(all_reduce)
    return ModelSums(
        _for_each_token(outside_blocks, tokens),
        {number: _for_each_token(of_block, tokens) for number, of_block in by_block.items()},
    )


def _run_blocks(model: Model, ids: jax.Array) -> object:
    if not isinstance(model, EncoderDecoder):
        return without_head(model)(ids)
    hidden = jnp.zeros((*ids.shape, model.config.hidden_size), model.dtype)
    return model.model(
        ids, source=Source(hidden, Context.unpadded(*ids.shape, is_causal=False).tokens)
    )


def _encode(model: EncoderDecoder, ids: jax.Array) -> object:
    return model.encode(blank_source(model, *ids.shape))


def _for_each_token(all_reduces: list[AllReduce], tokens: int) -> Sums:
    sizes = [all_reduce.size * all_reduce.count / tokens for all_reduce in all_reduces]
    # No gradient needs the result of a block's last sum, unless a norm follows it.
    if all_reduces and not all_reduces[-1].feeds_norm:
        return Sums(forward=sum(sizes), recomputed=sum(sizes[:-1]))
    return Sums(forward=sum(sizes), recomputed=sum(sizes))
