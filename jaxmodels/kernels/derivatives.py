"""Giving a fused kernel, which has only a backward pass, the rest of JAX's transformations.

`grad` uses the kernel's own backward pass. `jvp` and higher derivatives go through a plain form
of the same function, and `vmap` calls the kernel once for each entry.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax.custom_batching import custom_vmap, sequential_vmap
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

# Maps a tuple of floating-point arrays, and any others, to a result like the first of the tuple.
Form = Callable[[tuple[jax.Array, ...], Any], jax.Array]


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def only_when_evaluated(kernel: Callable, plain: Callable, *args: Any) -> Any:
    """`kernel(*args)`, for a kernel of a few rows. `grad` and `vmap` get `plain` in its place."""
    own = custom_vmap(kernel)

    @own.def_vmap
    def mapped(size: int, is_mapped: Any, *args: Any) -> tuple[jax.Array, bool]:
        if size > 1:
            return jax.vmap(plain, jax.tree.map(lambda m: 0 if m else None, is_mapped))(*args), True
        # As a pipeline maps over a device's one stage.
        only = jax.tree.map(lambda x, m: x[0] if m else x, list(args), is_mapped)
        return own(*only)[None], True

    return own(*args)


only_when_evaluated.defjvp(
    lambda kernel, plain, primals, tangents: jax.jvp(plain, primals, tangents)
)


def with_plain_derivatives(kernel: Callable, plain: Callable, *args: Any) -> Any:
    """`kernel(*args)`, all of whose derivatives are those of `plain`."""
    return _standing_for(plain, sequential_vmap(kernel)(*jax.lax.stop_gradient(args)), args)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def with_own_gradient(kernel: Form, plain: Form, inputs: tuple, others: Any) -> jax.Array:
    """`kernel(inputs, others)`. Only its gradient by `inputs` is the kernel's own."""
    return sequential_vmap(kernel)(inputs, others)


@with_own_gradient.defjvp
def _with_own_gradient_jvp(kernel: Form, plain: Form, primals: tuple, tangents: tuple) -> tuple:
    pullbacks = []  # a pullback is a pytree: its structure stays here, and its arrays are saved

    def forward(inputs: tuple, others: Any) -> tuple:
        result, pullback = jax.vjp(lambda inputs: kernel(inputs, others), inputs)
        saved, structure = jax.tree.flatten(pullback)
        pullbacks.append(structure)
        return result, saved

    def own_backward(_: tuple, saved: list, gradient: jax.Array) -> tuple:
        return jax.tree.unflatten(pullbacks[0], saved)(gradient)[0]

    def plain_backward(primals: tuple, _: list, gradient: jax.Array) -> tuple:
        return jax.vjp(lambda inputs: plain(inputs, primals[1]), primals[0])[1](gradient)[0]

    def push_forward(primals: tuple, _: list, changes: tuple) -> jax.Array:
        return jax.jvp(lambda inputs: plain(inputs, primals[1]), primals[:1], (changes,))[1]

    result, saved = sequential_vmap(forward)(*jax.lax.stop_gradient(primals))
    pull_back = partial(with_plain_derivatives, own_backward, plain_backward)
    arrays, structure = jax.tree.flatten((primals, saved, tangents[0]))
    tangent = _tangent.bind(*arrays, structure=structure, push=push_forward, pull=pull_back)
    return _standing_for(plain, result, primals), tangent


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _standing_for(plain: Callable, result: Any, args: tuple) -> Any:
    """`result`, which is `plain(*args)` computed in another way."""
    return result


@_standing_for.defjvp
def _standing_for_jvp(plain: Callable, primals: tuple, tangents: tuple) -> tuple:
    return _standing_for(plain, *primals), jax.jvp(plain, primals[1], tangents[1])[1]


# A linear map that is evaluated by `push` and transposed by `pull`. Which of the two is wanted
# isn't known when it is traced. JAX's `linear_call` is the same, but can't be mapped.
_tangent = Primitive("kernel_tangent")


def _push(*arrays: jax.Array, structure: Any, push: Callable, pull: Callable) -> jax.Array:
    return push(*structure.unflatten(arrays))


def _pull(gradient: Any, *arrays: Any, structure: Any, push: Callable, pull: Callable) -> list:
    primals, saved, changes = structure.unflatten(arrays)
    found = zip(changes, pull(primals, saved, ad.instantiate_zeros(gradient)), strict=True)
    constants = [None] * (len(arrays) - len(changes))
    return constants + [own if ad.is_undefined_primal(change) else None for change, own in found]


def _push_jvp(arrays: tuple, tangents: tuple, **params: Any) -> tuple:
    return jax.jvp(partial(_push, **params), (*arrays,), (*map(ad.instantiate_zeros, tangents),))


def _push_mapped(arrays: tuple, dims: tuple, **params: Any) -> tuple:
    return jax.vmap(partial(_push, **params), tuple(dims))(*arrays), 0


_tangent.def_impl(_push)
_tangent.def_abstract_eval(lambda first, *rest, **params: first)
mlir.register_lowering(_tangent, mlir.lower_fun(_push, multiple_results=False))
ad.primitive_transposes[_tangent] = _pull
ad.primitive_jvps[_tangent] = _push_jvp
batching.primitive_batchers[_tangent] = _push_mapped
