"""The tensors that a forward pass keeps for its backward pass."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import cast

import jax
from jax.extend import core, source_info_util

from jaxmodels.analysis.operations import CALLS, VIEWS, bodies, operation_name

# JAX adds these to mark a saved value, to fix a weak type, or to add axes of size one.
_MAY_CHANGE_NOTHING = ("reduce_precision", "convert_element_type", "broadcast_in_dim", "name")


@dataclass(frozen=True, kw_only=True)
class SavedTensor:
    """One tensor that stays alive until the backward pass.

    Attributes:
        bytes: Of the whole tensor, over all devices.
        origin: The operation that made it, or the name of the argument that it is.
        is_argument: An argument is in memory anyway, so saving it costs nothing more.
        source: The file and line of that operation.
    """

    shape: tuple[int, ...]
    dtype: str
    bytes: int
    origin: str
    is_argument: bool
    source: str | None


@dataclass(frozen=True, eq=False)
class _Origin:
    """Where a value comes from. All views of one value have the same object, so it counts once."""

    name: str
    equation: core.JaxprEqn | None = None  # None for an argument or a constant

    @property
    def source(self) -> str | None:
        if self.equation is None:
            return None
        summary = source_info_util.summarize(self.equation.source_info)  # file:line:column (name)
        return summary.rpartition(" (")[0].rpartition(":")[0] or None


def saved_tensors(
    closed: core.ClosedJaxpr, names: list[str], is_differentiated: list[bool]
) -> list[SavedTensor]:
    """As JAX's differentiation leaves them. XLA may then fuse a few away, or recompute them."""
    jaxpr = _residuals(closed, is_differentiated)
    origins = _origins(jaxpr, [_Origin(name) for name in names])
    saved = {}
    for variable, origin in zip(jaxpr.outvars, origins, strict=True):
        if origin is None:  # a literal, which is compiled in
            continue
        aval = _array_type(variable)
        saved[origin] = SavedTensor(
            shape=aval.shape,
            dtype=str(aval.dtype),
            bytes=math.prod(aval.shape) * aval.dtype.itemsize,
            origin=origin.name,
            is_argument=origin.equation is None,
            source=origin.source,
        )
    return list(saved.values())


def _residuals(closed: core.ClosedJaxpr, is_differentiated: list[bool]) -> core.Jaxpr:
    """The function from the same arguments to all that `jax.vjp` keeps."""
    function = core.jaxpr_as_fun(closed)
    places = list(compress(range(len(is_differentiated)), is_differentiated))

    def residuals(*arguments: jax.Array) -> list[jax.Array]:
        def of_differentiated(*values: jax.Array) -> list[jax.Array]:
            by_place = dict(enumerate(arguments)) | dict(zip(places, values, strict=True))
            return function(*by_place.values())

        _, pullback = jax.vjp(of_differentiated, *(arguments[place] for place in places))
        return jax.tree.leaves(pullback)

    return jax.make_jaxpr(residuals)(*closed.in_avals).jaxpr


def _origins(jaxpr: core.Jaxpr, arguments: Sequence[_Origin | None]) -> list[_Origin | None]:
    """From the origins of a jaxpr's arguments to those of its results."""
    known = dict(zip(jaxpr.invars, arguments, strict=True))
    for number, variable in enumerate(jaxpr.constvars):
        known[variable] = _Origin(f"constant {number}")

    def read(variables: Sequence[core.Var | core.Literal]) -> list[_Origin | None]:
        return [None if isinstance(var, core.Literal) else known[var] for var in variables]

    for equation in jaxpr.eqns:
        kind, operands = equation.primitive.name, read(equation.invars)
        if kind in CALLS:
            results = _origins(bodies(equation)[0], operands)
        elif kind in VIEWS or _changes_nothing(equation):
            results = operands[: len(equation.outvars)]
        else:
            results = [_Origin(operation_name(equation), equation) for _ in equation.outvars]
        known.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _array_type(variable: core.Var | core.Literal) -> jax.core.ShapedArray:
    return cast(jax.core.ShapedArray, variable.aval)


def _changes_nothing(equation: core.JaxprEqn) -> bool:
    if equation.primitive.name not in _MAY_CHANGE_NOTHING:
        return False
    before, after = _array_type(equation.invars[0]), _array_type(equation.outvars[0])
    return (before.size, before.dtype) == (after.size, after.dtype)
