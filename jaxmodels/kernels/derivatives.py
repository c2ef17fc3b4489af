"""Giving a hand-written kernel the JAX transformations that it lacks.

Each wrapper takes the `kernel`, and a `plain` function in ordinary JAX that computes the same:

| wrapper                  | evaluated | `grad`           | `jvp`, higher | `vmap`            |
| ------------------------ | --------- | ---------------- | ------------- | ----------------- |
| `only_when_evaluated`    | kernel    | plain, both ways | plain         | plain             |
| `with_plain_derivatives` | kernel    | plain, backwards | plain         | kernel, in a loop |
| `with_own_gradient`      | kernel    | kernel           | plain         | kernel, in a loop |
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
from jax.custom_batching import custom_vmap, sequential_vmap
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.tree_util import PyTreeDef

PyTree = Any
Result = TypeVar("Result")
Arguments = tuple[PyTree, ...]
# Takes a pytree of floating-point inputs, and another of constants, such as masks.
Function = Callable[[PyTree, PyTree], Result]


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def only_when_evaluated(
    kernel: Callable[..., jax.Array], plain: Callable[..., jax.Array], *args: PyTree
) -> jax.Array:
    """`kernel(*args)`, for a kernel of a few rows. `grad` and `vmap` get `plain` in its place."""
    mappable = custom_vmap(kernel)

    @mappable.def_vmap
    def mapped(size: int, is_mapped: PyTree, *args: PyTree) -> tuple[jax.Array, bool]:
        if size > 1:
            in_axes = jax.tree.map(lambda mapped: 0 if mapped else None, is_mapped)
            return jax.vmap(plain, in_axes)(*args), True
        # A pipeline maps over a device's one stage, which should still get the kernel.
        unmapped = jax.tree.map(lambda x, mapped: x[0] if mapped else x, list(args), is_mapped)
        return mappable(*unmapped)[None], True

    return mappable(*args)


@only_when_evaluated.defjvp
def _only_when_evaluated_jvp(
    kernel: Callable[..., jax.Array],
    plain: Callable[..., jax.Array],
    primals: Arguments,
    tangents: Arguments,
) -> tuple[jax.Array, jax.Array]:
    return jax.jvp(plain, primals, tangents)


def with_plain_derivatives(
    kernel: Callable[..., Result], plain: Callable[..., Result], *args: PyTree
) -> Result:
    """`kernel(*args)`, all of whose derivatives are those of `plain`."""
    result = sequential_vmap(kernel)(*jax.lax.stop_gradient(args))
    return _differentiated_as(plain, result, args)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def with_own_gradient(
    kernel: Function[Result], plain: Function[Result], inputs: PyTree, constants: PyTree
) -> Result:
    """`kernel(inputs, constants)`. Its gradient by `inputs` is from the kernel's backward pass."""
    return sequential_vmap(kernel)(inputs, constants)


@with_own_gradient.defjvp
def _with_own_gradient_jvp(
    kernel: Function[Result], plain: Function[Result], primals: Arguments, tangents: Arguments
) -> tuple[Result, Result]:
    """JAX finds `grad` by transposing this rule, so the tangent is left as a `_tangent_p`."""
    # A pullback is a pytree. Its arrays pass through `vmap`, and its structure is kept here.
    pullback_structures = []

    def forward(inputs: PyTree, constants: PyTree) -> tuple[Result, list[jax.Array]]:
        result, pullback = jax.vjp(lambda inputs: kernel(inputs, constants), inputs)
        residuals, structure = jax.tree.flatten(pullback)
        pullback_structures.append(structure)
        return result, residuals

    def kernel_backward(primals: Arguments, residuals: list[jax.Array], gradient: Result) -> PyTree:
        pullback = jax.tree.unflatten(pullback_structures[0], residuals)
        return pullback(gradient)[0]

    def plain_backward(primals: Arguments, residuals: list[jax.Array], gradient: Result) -> PyTree:
        inputs, constants = primals
        _, pullback = jax.vjp(lambda inputs: plain(inputs, constants), inputs)
        return pullback(gradient)[0]

    def push_forward(primals: Arguments, input_tangents: PyTree) -> Result:
        inputs, constants = primals
        return jax.jvp(lambda inputs: plain(inputs, constants), (inputs,), (input_tangents,))[1]

    result, residuals = sequential_vmap(forward)(*jax.lax.stop_gradient(primals))
    arrays, structure = jax.tree.flatten(_Operands(result, primals, residuals, tangents[0]))
    pull_back = partial(with_plain_derivatives, kernel_backward, plain_backward)
    tangent = _tangent_p.bind(*arrays, linear_map=_LinearMap(structure, push_forward, pull_back))
    result_structure = jax.tree.structure(result)
    return _differentiated_as(plain, result, primals), jax.tree.unflatten(result_structure, tangent)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _differentiated_as(plain: Callable[..., Result], result: Result, args: Arguments) -> Result:
    """`result`, which is `plain(*args)` computed in another way."""
    return result


@_differentiated_as.defjvp
def _differentiated_as_jvp(
    plain: Callable[..., Result],
    primals: tuple[Result, Arguments],
    tangents: tuple[Result, Arguments],
) -> tuple[Result, Result]:
    result, args = primals
    _, tangent = jax.jvp(plain, args, tangents[1])
    return _differentiated_as(plain, result, args), tangent


class _Operands(NamedTuple):
    """Those of `_tangent_p`, which is linear in the last."""

    result: PyTree  # only for its shapes, which are the tangent's too
    primals: Arguments
    residuals: list[jax.Array]
    input_tangents: PyTree


@dataclass(frozen=True)
class _LinearMap:
    """From the inputs' tangents to the result's. Each method is a rule of `_tangent_p`.

    Whether it will be evaluated or transposed isn't known when it is traced. JAX's `linear_call`
    does the same job, but can't be mapped.
    """

    structure: PyTreeDef  # of the `_Operands`
    push_forward: Callable[[Arguments, PyTree], PyTree]
    pull_back: Callable[[Arguments, list[jax.Array], PyTree], PyTree]

    def evaluate(self, *arrays: jax.Array) -> list[jax.Array]:
        operands = self.structure.unflatten(arrays)
        return jax.tree.leaves(self.push_forward(operands.primals, operands.input_tangents))

    def result_types(self, *types: jax.core.ShapedArray) -> list[jax.core.ShapedArray]:
        return list(types[: self._result_structure.num_leaves])

    def transpose(self, gradients: list[jax.Array], *arrays: jax.Array) -> list[jax.Array | None]:
        operands = self.structure.unflatten(arrays)
        gradient = self._result_structure.unflatten(map(ad.instantiate_zeros, gradients))
        pulled = jax.tree.leaves(self.pull_back(operands.primals, operands.residuals, gradient))
        # The tangents come last, and JAX wants a gradient only for those that are undefined.
        candidates = [None] * (len(arrays) - len(pulled)) + pulled
        return [
            candidate if ad.is_undefined_primal(array) else None
            for array, candidate in zip(arrays, candidates, strict=True)
        ]

    def jvp(
        self, arrays: Sequence[jax.Array], tangents: Sequence[jax.Array]
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        return jax.jvp(self.evaluate, tuple(arrays), tuple(map(ad.instantiate_zeros, tangents)))

    def vmap(
        self, arrays: Sequence[jax.Array], axes: Sequence[int | None]
    ) -> tuple[list[jax.Array], list[int]]:
        results = jax.vmap(self.evaluate, tuple(axes))(*arrays)
        return results, [0] * len(results)

    @property
    def _result_structure(self) -> PyTreeDef:
        return self.structure.children()[0]


def _rule(method: Callable[..., Result]) -> Callable[..., Result]:
    """JAX passes a primitive's parameters last, by keyword."""
    return lambda *args, linear_map: method(linear_map, *args)


_tangent_p = Primitive("kernel_tangent")
_tangent_p.multiple_results = True
_tangent_p.def_impl(_rule(_LinearMap.evaluate))
_tangent_p.def_abstract_eval(_rule(_LinearMap.result_types))
mlir.register_lowering(_tangent_p, mlir.lower_fun(_rule(_LinearMap.evaluate)))
ad.primitive_transposes[_tangent_p] = _rule(_LinearMap.transpose)
ad.primitive_jvps[_tangent_p] = _rule(_LinearMap.jvp)
batching.primitive_batchers[_tangent_p] = _rule(_LinearMap.vmap)
