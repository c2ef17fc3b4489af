"""Running a model's blocks: one after another, or as a loop that is compiled once."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxmodels.errors import JaxModelsError
from jaxmodels.layers.cache import LayerCache
from jaxmodels.sharding.parameters import map_nodes
from jaxmodels.sharding.stacking import as_one_layer, stacked

Caches = tuple[LayerCache, ...] | None


class Stack(nnx.Module):
    """Like blocks, as one whose parameters have a leading axis of layers."""

    def __init__(self, blocks: nnx.List) -> None:
        if len({jax.tree.structure(block) for block in blocks}) > 1:
            raise JaxModelsError(
                "scan_layers needs layers that are all alike, and only some of these have a "
                "sliding window. Load the model without it."
            )
        self.each = stacked(blocks[0], len(blocks))


def with_stacked_blocks(model: Any) -> Any:
    """The abstract `model`, with a `Stack` as its `layers`."""
    return map_nodes(
        lambda path, node: Stack(node) if path.split(".")[-1] == "layers" else node, model, nnx.List
    )


def run_block(name: str, block: Any, x: jax.Array, *args: Any, rematerialize: bool) -> Any:
    """Call one of several like blocks. They are traced once, however many there are."""
    with jax.named_scope(name):
        return (_forgetful_call if rematerialize else _call)(block, x, args)


def run_blocks(
    blocks: nnx.List | Stack,
    x: jax.Array,
    context: Any,
    caches: Caches = None,
    keys: jax.Array | None = None,
    *,
    rematerialize: bool,
) -> tuple[list[jax.Array], Caches]:
    """Each block's input and then the last one's output, and the new caches.

    A block maps `(x, context, cache)` to `(x, cache)`. With `keys`, it also gets one of those.
    """
    run = partial(run_block, rematerialize=rematerialize)
    if isinstance(blocks, Stack):
        return _scan(run, blocks.each, x, context, caches, keys)
    states, written = [x], []
    for index, block in enumerate(blocks):
        key = () if keys is None else (keys[index],)
        x, cache = run(f"layers.{index}", block, x, context, caches and caches[index], *key)
        states.append(x)
        written.append(cache)
    return states, caches and tuple(written)


def _scan(
    run: Any, blocks: Any, x: jax.Array, context: Any, caches: Caches, keys: jax.Array | None
) -> tuple[list[jax.Array], Caches]:
    def step(carry: tuple, each: tuple) -> tuple:
        # The cache is carried, since a loop's output would be a second one.
        (x, whole), (index, block, *key) = carry, each
        cache = jax.tree.map(lambda a: jax.lax.dynamic_index_in_dim(a, index, 1, False), whole)
        y, cache = run("layers.each", as_one_layer(block), x, context, cache, *key)
        put = partial(jax.lax.dynamic_update_index_in_dim, index=index, axis=1)
        return (y, jax.tree.map(put, whole, cache)), x

    each = jnp.arange(len(jax.tree.leaves(blocks)[0])), blocks, *([] if keys is None else [keys])
    start: Any = x, caches and caches[0]
    inputs: jax.Array
    (x, whole), inputs = jax.lax.scan(step, start, each)
    return [*jnp.unstack(inputs), x], caches and (whole,)


@jax.jit
def _call(block: Any, x: jax.Array, args: tuple) -> Any:
    return block(x, *args)


@jax.jit
def _call_again(inputs: tuple, gradients: Any) -> tuple:
    """The backward pass of a block that kept only its inputs.

    A barrier holds the second call back, as in `jax.checkpoint`. XLA's CPU backend drops that, and
    then interleaves all the blocks and saves nothing. But it does run a branch as a whole.
    """

    def backward(inputs: tuple, gradients: Any) -> tuple:
        found = jax.vjp(_call, *inputs)[1](gradients)
        return jax.tree.map(lambda x: None if x.dtype == jax.dtypes.float0 else x, found)

    def never(*both: Any) -> tuple:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(backward, *both))

    barrier = jax.lax.optimization_barrier
    return jax.lax.platform_dependent(
        inputs,
        gradients,
        cpu=lambda *both: jax.lax.cond(barrier(True), backward, never, *both),
        default=lambda *both: backward(*barrier(both)),
    )


_forgetful_call = jax.custom_vjp(lambda *inputs: _call(*inputs))
_forgetful_call.defvjp(lambda *inputs: (_call(*inputs), inputs), _call_again)
