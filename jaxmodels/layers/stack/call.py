"""Calling one block: giving it its state, and collecting what it returns and what it sows.

`call_block` is the pure function that does so. `run_block` wraps it in what a stack needs: a
dropout key, `jax.jit`, rematerialization and a named scope.
"""

from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxmodels.errors import JaxModelsError
from jaxmodels.kernels.attention import VisibleKeys
from jaxmodels.layers.context import Context
from jaxmodels.layers.dropout import Key, with_dropout_key
from jaxmodels.layers.feed_forward import Hidden
from jaxmodels.layers.intermediates import (
    AttentionWeights,
    ChosenExperts,
    CrossAttentionWeights,
    ForTheStack,
    SharedKeys,
    Sown,
    keep_sown,
    sown_in,
)
from jaxmodels.layers.linear import Switchable
from jaxmodels.layers.stack.rematerialization import rematerialized
from jaxmodels.layers.stack.split_convolution import guard_gradient
from jaxmodels.layers.state.base import BlockCache, State
from jaxmodels.layers.state.specs import Entry
from jaxmodels.sharding.layout import Layout
from jaxmodels.sharding.parameters import copied, find_nodes, map_nodes

# One block's entries of a cache, by the path of each state in the block. None without a cache.
BlockStates = dict[str, Entry] | None
LayerNumber = Int[Array | np.ndarray, ""]


class BlockInputs(NamedTuple):
    """All that a call of a block depends on, apart from its weights."""

    x: Hidden
    context: Context
    states: BlockStates
    layer: LayerNumber  # an array, so that like blocks share one trace
    # Under a scan, `states` holds all the loop's layers, and this says which is the block's.
    scan_index: Int[Array, ""] | None = None


class Record(NamedTuple):
    """What a caller may ask to see of one block. Each array begins with (batch, seq)."""

    block_input: Hidden
    router_logits: Float[Array, "batch seq experts"] | None
    chosen_experts: tuple[Int[Array, "batch seq top_k"], ...]
    attentions: tuple[Float[Array, "batch seq heads keys"], ...]
    cross_attentions: tuple[Float[Array, "batch seq heads keys"], ...]


class BlockResult(NamedTuple):
    """What a block returned, and what its layers left for the stack to collect."""

    x: Hidden
    states: BlockStates
    router_logits: Float[Array, "batch seq experts"] | None
    chosen_experts: tuple[Int[Array, "batch seq top_k"], ...]
    attentions: tuple[Float[Array, "batch seq heads keys"], ...]
    cross_attentions: tuple[Float[Array, "batch seq heads keys"], ...]
    shared_keys: dict[str, VisibleKeys]  # for later blocks to attend to, by name

    def record(self, block_input: Hidden) -> Record:
        attentions = self.attentions, self.cross_attentions
        return Record(block_input, self.router_logits, self.chosen_experts, *attentions)


# Runs a block, given the name of its scope in the compiled program.
RunBlock = Callable[[str, nnx.Module, BlockInputs], BlockResult]


def run_block(
    name: str,
    block: nnx.Module,
    inputs: BlockInputs,
    *,
    layout: Layout,
    key: Key,
    rematerialize: bool,
) -> BlockResult:
    """Call `block` in a scope called `name`. Like blocks are traced once, however many run."""
    keyed = with_layer_key(block, key, inputs.layer)
    # Under `nnx.capture`, jit would reuse a trace from before the block's methods were wrapped.
    is_capturing = bool(sown_in(block))
    call = call_block if is_capturing else jitted_call_block
    if rematerialize:
        call = rematerialized(call, layout)
    with jax.named_scope(name):
        result, sown = call(keyed, inputs)
    keep_sown(block, sown)
    return guard_gradient(layout, result, call, keyed, inputs)


def run_module(
    name: str, module: nnx.Module, x: jax.Array, *, layout: Layout, rematerialize: bool
) -> jax.Array:
    """As `run_block`, for a module that maps `x` to `y`, such as an image encoder's block."""
    call = _call_module if sown_in(module) else _jitted_call_module
    if rematerialize:
        call = rematerialized(call, layout)
    with jax.named_scope(name):
        y, sown = call(module, x)
    keep_sown(module, sown)
    return y


def with_layer_key(
    block: nnx.Module, key: Key, layer: LayerNumber, rows: jax.Array | None = None
) -> nnx.Module:
    """`block`, with dropout keys that depend on its number but not on how it is stored."""
    if key is None:
        return block
    return with_dropout_key(block, jax.random.fold_in(key, layer), rows)


def call_block(block: nnx.Module, inputs: BlockInputs) -> tuple[BlockResult, Sown]:
    """Call `block` without changing it, so that any JAX transformation can wrap this."""
    context = inputs.context.for_layer(inputs.layer)
    block = _prepared_copy(block, context)
    cache = None if inputs.states is None else BlockCache(inputs.states, inputs.scan_index)

    returned = cast(Callable[..., object], block)(inputs.x, context, cache)

    name = type(block).__name__
    if not (isinstance(returned, tuple | list) and len(returned) in (2, 3)):
        raise JaxModelsError(f"A {name} must return its output and its cache, as (x, cache).")
    result = BlockResult(
        x=returned[0],
        states=_updated_states(name, inputs.states, returned[1]),
        router_logits=returned[2] if len(returned) == 3 else None,
        chosen_experts=_left_in(block, ChosenExperts),
        attentions=_left_in(block, AttentionWeights),
        cross_attentions=_left_in(block, CrossAttentionWeights),
        shared_keys=_keys_shared_by(block),
    )
    return result, sown_in(block)


jitted_call_block = jax.jit(call_block)


def _prepared_copy(block: nnx.Module, context: Context) -> nnx.Module:
    """A copy to sow into, whose states know their paths, and whose LoRA knows each row's ranks."""
    block = map_nodes(lambda path, state: state.at(path), block, State)
    ranks = context.adapter_ranks
    if ranks is not None:
        block = map_nodes(lambda _, layer: layer.using(ranks), block, Switchable)
    return block


def _left_in(block: nnx.Module, kind: type[ForTheStack]) -> tuple[jax.Array, ...]:
    return tuple(variable.get_value() for variable in find_nodes(block, kind).values())


def _keys_shared_by(block: nnx.Module) -> dict[str, VisibleKeys]:
    shared_keys: dict[str, VisibleKeys] = {}
    for variable in find_nodes(block, SharedKeys).values():
        shared_keys |= variable.get_value()
    return shared_keys


def _updated_states(block_name: str, states: BlockStates, returned: object) -> BlockStates:
    """The entries of the cache that a block `returned`, which must have updated all `states`."""
    if not states:
        return states
    updated = returned.updated if isinstance(returned, BlockCache) else frozenset()
    stale = sorted(states.keys() - updated)
    if stale:
        raise JaxModelsError(
            f"A {block_name} must return the new cache that its layers return, each having been "
            f"given the cache from the one before. Its result lacks {' and '.join(stale)}."
        )
    assert isinstance(returned, BlockCache)
    return returned.entries


def _call_module(module: nnx.Module, x: jax.Array) -> tuple[jax.Array, Sown]:
    module = copied(module)  # sowing changes it, and a backward pass may call this again
    y = cast(Callable[[jax.Array], jax.Array], module)(x)
    return y, sown_in(module)


_jitted_call_module = jax.jit(_call_module)
