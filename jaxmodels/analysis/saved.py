"""The tensors that a forward pass keeps for its backward pass."""

import math
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend import core, source_info_util

from jaxmodels.analysis.operations import CALLS, VIEWS, bodies, operation_name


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


def saved_tensors(
    closed: core.ClosedJaxpr, arguments: list[Any], names: list[str], differentiated: list[bool]
) -> list[SavedTensor]:
    """As JAX's differentiation leaves them. XLA may then fuse a few away, or recompute them."""
    function = core.jaxpr_as_fun(closed)

    def pullback(*given: Any) -> list[Any]:
        def of_chosen(*chosen: Any) -> Any:
            rest = iter(chosen)
            return function(
                *(next(rest) if d else a for a, d in zip(given, differentiated, strict=True))
            )

        chosen = [a for a, d in zip(given, differentiated, strict=True) if d]
        return jax.tree.leaves(jax.vjp(of_chosen, *chosen)[1])

    jaxpr = jax.make_jaxpr(pullback)(*arguments).jaxpr
    origins = _origins(jaxpr, [(name, None) for name in names])
    saved = {}
    for var, origin in zip(jaxpr.outvars, origins, strict=True):
        if origin is None:  # a literal, which is compiled in
            continue
        (name, equation), aval = origin, var.aval
        where = equation and source_info_util.summarize(equation.source_info)
        saved[id(origin)] = SavedTensor(
            shape=aval.shape,
            dtype=str(aval.dtype),
            bytes=math.prod(aval.shape) * aval.dtype.itemsize,
            origin=name,
            is_argument=equation is None,
            source=where.rpartition(" (")[0].rpartition(":")[0] if where else None,
        )
    return list(saved.values())


def _origins(jaxpr: core.Jaxpr, arguments: list[Any]) -> list[Any]:
    """A (name, equation) for each output. Views of one value share one, so it counts once."""
    known: dict[Any, Any] = dict(zip(jaxpr.invars, arguments, strict=True))
    known |= {var: (f"constant {i}", None) for i, var in enumerate(jaxpr.constvars)}

    def read(variables: Any) -> list[Any]:
        return [None if isinstance(var, core.Literal) else known[var] for var in variables]

    for equation in jaxpr.eqns:
        kind, given = equation.primitive.name, read(equation.invars)
        if kind in CALLS:
            results = _origins(bodies(equation)[0], given)
        elif kind in VIEWS or _keeps_its_value(equation):
            results = given[: len(equation.outvars)]
        else:
            results = [(operation_name(equation), equation) for _ in equation.outvars]
        known.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _keeps_its_value(equation: Any) -> bool:
    """JAX adds these to mark a saved value or to fix a weak type, and to add axes of size one."""
    if equation.primitive.name not in (
        "reduce_precision",
        "convert_element_type",
        "broadcast_in_dim",
        "name",
    ):
        return False
    before, after = equation.invars[0].aval, equation.outvars[0].aval
    return (before.size, before.dtype) == (after.size, after.dtype)
