"""Computing a function again in the backward pass, in place of keeping its activations."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax

from jaxmodels.kernels.dispatch import platform_of
from jaxmodels.kernels.platform import Platform
from jaxmodels.sharding.fsdp import keep_gathered
from jaxmodels.sharding.layout import Layout

T = TypeVar("T")
PyTree = Any
Function = Callable[..., PyTree]


def rematerialized(function: Callable[..., T], layout: Layout) -> Callable[..., T]:
    """As `jax.checkpoint`, but the platform says how to keep the recomputation apart.

    Each compiler needs different barriers, or it keeps the activations all the same.
    """
    return partial(_call, platform_of(layout), function)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _call(platform: Platform, function: Function, *inputs: PyTree) -> PyTree:
    return function(*inputs)


def _forward(platform: Platform, function: Function, *inputs: PyTree) -> tuple[PyTree, PyTree]:
    return function(*inputs), inputs  # the backward pass is left only the inputs


@partial(jax.jit, static_argnums=(0, 1))
def _backward(platform: Platform, function: Function, inputs: PyTree, gradients: PyTree) -> PyTree:
    def pull_back(inputs: PyTree, gradients: PyTree) -> PyTree:
        with keep_gathered(True):  # under fsdp, gather the weights once for both passes
            _, vjp = jax.vjp(function, *inputs)
            input_gradients = vjp(gradients)
        return jax.tree.map(_none_for_integers, input_gradients)

    return platform.rematerialized(pull_back, inputs, gradients)


def _none_for_integers(gradient: jax.Array) -> jax.Array | None:
    return None if gradient.dtype == jax.dtypes.float0 else gradient


_call.defvjp(_forward, _backward)
