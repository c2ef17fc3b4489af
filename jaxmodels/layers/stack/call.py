"""Calling one block: giving it its state, and collecting what it returns and what it sows."""

from collections.abc import Callable
from typing import NamedTuple

import jax
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxmodels.errors import JaxModelsError
from jaxmodels.kernels.attention import VisibleKeys
from jaxmodels.layers.context import Context
from jaxmodels.layers.dropout import Key, with_dropout_key
from jaxmodels.layers.feed_forward import Hidden
from jaxmodels.layers.intermediates import AttentionWeights, SharedKeys, Sown, keep_sown, sown_in
from jaxmodels.layers.linear import Switchable
from jaxmodels.layers.stack.rematerialization import rematerialized
from jaxmodels.layers.stack.split_convolution import guard_gradient
from jaxmodels.layers.state.base import BlockCache, State
from jaxmodels.layers.state.specs import Entry
from jaxmodels.sharding.layout import Layout
from jaxmodels.sharding.parameters import copied, find_nodes, map_nodes

BlockStates = dict[str, Entry] | None  # a block's entries of a cache, by path, if there is a cache


class BlockInputs(NamedTuple):
    x: Hidden
    context: Context
    states: BlockStates
    layer: Int[Array, ""]  # its number in the model
    scan_index: Int[Array, ""] | None = None  # its place among the layers in `states`, in a scan


class Record(NamedTuple):
    """What a caller may ask to see of one block. Each array begins with (batch, seq)."""

    block_input: Hidden
    router_logits: Float[Array, "batch seq experts"] | None
    attentions: tuple[Float[Array, "batch seq heads keys"], ...]


class BlockResult(NamedTuple):
    x: Hidden
    states: BlockStates
    router_logits: Float[Array, "batch seq experts"] | None
    attentions: tuple[Float[Array, "batch seq heads keys"], ...]
    shared_keys: dict[str, VisibleKeys]

    def record(self, block_input: Hidden) -> Record:
        return Record(block_input, self.router_logits, self.attentions)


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
    """Call one of several like blocks. They are traced once, however many there are."""
    keyed = with_layer_key(block, key, inputs.layer)
    # `nnx.capture` can wrap a block's methods, which a trace from before wouldn't show.
    call = call_block if sown_in(block) else jitted_call_block
    if rematerialize:
        call = rematerialized(call, layout)
    with jax.named_scope(name):
        result, sown = call(keyed, inputs)
    keep_sown(block, sown)
    return guard_gradient(layout, result, call, keyed, inputs)


def run_module(
    name: str, module: nnx.Module, x: jax.Array, *, layout: Layout, rematerialize: bool
) -> jax.Array:
    """The same for one of several like modules that take no context, as an image encoder has."""
    call = _call_module if sown_in(module) else _jitted_call_module
    if rematerialize:
        call = rematerialized(call, layout)
    with jax.named_scope(name):
        y, sown = call(module, x)
    keep_sown(module, sown)
    return y


def with_layer_key(
    block: nnx.Module, key: Key, layer: Int[Array, ""], rows: jax.Array | None = None
) -> nnx.Module:
    """`block`, with dropout keys that depend on its number but not on how it is stored."""
    if key is None:
        return block
    return with_dropout_key(block, jax.random.fold_in(key, layer), rows)


def call_block(block: nnx.Module, inputs: BlockInputs) -> tuple[BlockResult, Sown]:
    """A pure function of its arguments, which any transformation can take."""
    context = inputs.context.for_layer(inputs.layer)
    # This makes a copy, which the block is free to sow into.
    block = map_nodes(lambda path, state: state.at(path), block, State)
    if (ranks := context.adapter_ranks) is not None:
        block = map_nodes(lambda _, layer: layer.using(ranks), block, Switchable)
    cache = None if inputs.states is None else BlockCache(inputs.states, inputs.scan_index)

    returned = block(inputs.x, context, cache)  # type: ignore[operator]

    name = type(block).__name__
    if not (isinstance(returned, tuple | list) and len(returned) in (2, 3)):
        raise JaxModelsError(f"A {name} must return its output and its cache, as (x, cache).")
    shared_keys: dict[str, VisibleKeys] = {}
    for shared in find_nodes(block, SharedKeys).values():
        shared_keys |= shared.get_value()
    attentions = find_nodes(block, AttentionWeights).values()
    result = BlockResult(
        x=returned[0],
        states=_updated_states(name, inputs.states, returned[1]),
        router_logits=returned[2] if len(returned) == 3 else None,
        attentions=tuple(weights.get_value() for weights in attentions),
        shared_keys=shared_keys,
    )
    return result, sown_in(block)


jitted_call_block = jax.jit(call_block)


def _updated_states(block_name: str, states: BlockStates, returned: object) -> BlockStates:
    if not states:
        return states
    updated = returned.updated if isinstance(returned, BlockCache) else frozenset()
    if stale := sorted(states.keys() - updated):
        raise JaxModelsError(
            f"A {block_name} must return the new cache that its layers return, each having been "
            f"given the cache from the one before. Its result lacks {' and '.join(stale)}."
        )
    assert isinstance(returned, BlockCache)
    return returned.entries


def _call_module(module: nnx.Module, x: jax.Array) -> tuple[jax.Array, Sown]:
    module = copied(module)  # sowing changes it, and a backward pass may call this again
    return module(x), sown_in(module)  # type: ignore[operator]


_jitted_call_module = jax.jit(_call_module)
