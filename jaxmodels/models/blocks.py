"""Running a stack of like blocks."""

from typing import Any

import jax


def run_block(name: str, block: Any, x: jax.Array, *args: Any, rematerialize: bool) -> Any:
    """Call one block of a stack. They are traced once, however many there are."""
    with jax.named_scope(name):
        return (_forgetful_call if rematerialize else _call)(block, x, args)


@jax.jit
def _call(block: Any, x: jax.Array, args: tuple) -> Any:
    return block(x, *args)


@jax.jit
def _call_again(inputs: tuple, gradients: Any) -> tuple:
    """The backward pass of a block that kept only its inputs.

    `jax.checkpoint` holds the second call back with a barrier. XLA's CPU backend drops that, and
    then computes every block early and saves nothing. It can't drop a true dependence.
    """
    block, x, args = inputs
    first = jax.tree.leaves(gradients)[0][(slice(None), *[slice(1)] * (x.ndim - 1))]
    return jax.vjp(_call, block, x + 0 * first, args)[1](gradients)


_forgetful_call = jax.custom_vjp(lambda *inputs: _call(*inputs))
_forgetful_call.defvjp(lambda *inputs: (_call(*inputs), inputs), _call_again)
