"""Refusing a gradient that XLA would get wrong.

Before JAX 0.12, if a convolution runs along an axis that some devices split while others hold
copies of the same spans, XLA's partitioner counts the kernel's gradient once for each copy.
"""

from collections.abc import Callable
from functools import partial
from typing import NoReturn, TypeVar

import jax
from jax.extend.core import Jaxpr, subjaxprs

from jaxmodels.errors import JaxModelsError
from jaxmodels.sharding.layout import Layout

T = TypeVar("T")


def guard_gradient(
    layout: Layout, result: T, call: Callable[..., object], block: object, *inputs: object
) -> T:
    """Return `result`, which came from `call(block, *inputs)`, with its values unchanged.

    If that call has such a convolution, then taking the gradient of `result` raises.
    """
    if jax.__version_info__ >= (0, 12) or not _has_copies_of_spans(layout):
        return result
    if not _convolves(jax.make_jaxpr(call)(block, *inputs).jaxpr):
        return result
    return _without_gradient(type(block).__name__, result)


def _has_copies_of_spans(layout: Layout) -> bool:
    """Whether a row's tokens are split, but over fewer devices than work on that row."""
    if layout.mesh is None:
        return False
    devices_of_a_row = layout.mesh.size // layout.shards("batch")
    return any(1 < layout.shards(name) < devices_of_a_row for name in ("sequence", "residual"))


def _convolves(jaxpr: Jaxpr) -> bool:
    names = {equation.primitive.name for equation in jaxpr.eqns}
    return "conv_general_dilated" in names or any(map(_convolves, subjaxprs(jaxpr)))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _without_gradient(block_name: str, result: T) -> T:
    return result


@_without_gradient.defjvp
def _refuse(block_name: str, primals: object, tangents: object) -> NoReturn:
    raise JaxModelsError(
        f"A {block_name} has a convolution, whose gradient JAX {jax.__version__} gets wrong on a "
        "mesh that splits the tokens and also has tp or pp. Use jm.CausalConvolution, train "
        "it without cp and sequence parallelism, or use JAX 0.12 or later."
    )
