"""Telling from an optimizer's jaxpr whether it treats each value by itself, as AdamW does.

Such an optimizer gives the same result however the weights are fused, stacked or padded. The jaxpr
is run on formulas in place of arrays. Whatever isn't recognized counts as not elementwise, which
costs only speed.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var
from jax.tree_util import DictKey, KeyPath

Shapes = tuple[tuple[str, tuple[int, ...]], ...]
Rule = frozenset[tuple[str, int]]  # for each result that is shaped like a weight, its formula

_KEEPS_ZERO = {"abs", "add", "convert_element_type", "copy", "neg", "sqrt", "square", "sub"}
_ELEMENTWISE = _KEEPS_ZERO | {
    *("and", "clamp", "div", "eq", "exp", "ge", "gt", "integer_pow", "is_finite", "le", "log"),
    *("lt", "max", "min", "mul", "ne", "not", "or", "pow", "rsqrt", "select_n", "sign", "tanh"),
}


class _NotElementwiseError(Exception):
    pass


@dataclass(frozen=True)
class _Formula:
    """How a value is computed. Equal digests mean the same steps, whichever weight they are for."""

    digest: int
    weight: str | None = None  # the one that it is shaped like. With none, its values are all equal
    is_zero_in_padding: bool = False


@dataclass(frozen=True)
class _Sum:
    """Of one formula over all values of some weights, on the way to a global norm."""

    digest: int
    weights: int  # the sum of the hashes of their names


@lru_cache(maxsize=8)
def elementwise_rules(
    optimizer: optax.GradientTransformation, shapes: Shapes
) -> dict[str, Rule] | None:
    """What `optimizer` does to each weight of these shapes, or None if it isn't elementwise.

    It may use scalars, such as a schedule's rate or a norm over all the weights.
    """
    weights = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes}
    loss = jax.ShapeDtypeStruct((), jnp.float32)
    inputs = {"grads": weights, "params": weights, "loss": loss}
    inputs["state"] = jax.eval_shape(optimizer.init, weights)

    def start_and_update(given: dict) -> dict:
        updates, state = optax.with_extra_args_support(optimizer).update(
            given["grads"],
            given["state"],
            given["params"],
            value=given["loss"],
            grad=given["grads"],
            value_fn=_line_search,
        )
        return {"start": optimizer.init(given["params"]), "updates": updates, "state": state}

    interpreter = _Interpreter(dict(shapes))
    rules: dict[str, set[tuple[str, int]]] = {name: set() for name in weights}
    try:
        arguments = [interpreter.input(*leaf) for leaf in jax.tree.leaves_with_path(inputs)]
        jaxpr, outputs = jax.make_jaxpr(start_and_update, return_shape=True)(inputs)
        results = interpreter.run(jaxpr, arguments)
        for (path, leaf), result in zip(jax.tree.leaves_with_path(outputs), results, strict=True):
            formula, (role, weight) = interpreter.formula(result), interpreter.locate(path, leaf)
            if formula.weight not in (weight, None):
                return None
            if weight is not None:
                rules[weight].add((role, formula.digest))
    except _NotElementwiseError:
        return None
    return {name: frozenset(rule) for name, rule in rules.items()}


def _line_search(*_: object) -> NoReturn:
    raise _NotElementwiseError


class _Interpreter:
    def __init__(self, shapes: dict[str, tuple[int, ...]]) -> None:
        self.shapes = shapes
        self.all_weights = sum(map(hash, shapes))

    def locate(self, path: KeyPath, leaf: jax.ShapeDtypeStruct) -> tuple[str, str | None]:
        """What a leaf is, such as a first moment, and of which weight. A scalar is of none."""
        names = [key.key for key in path if isinstance(key, DictKey) and key.key in self.shapes]
        if not names and not leaf.shape:
            return jax.tree_util.keystr(path), None
        if names and path[-1] == DictKey(names[0]) and leaf.shape == self.shapes[str(names[0])]:
            return jax.tree_util.keystr(path[:-1]), str(names[0])
        raise _NotElementwiseError

    def input(self, path: KeyPath, leaf: jax.ShapeDtypeStruct) -> _Formula:
        role, weight = self.locate(path, leaf)
        return _Formula(hash(role), weight, path[0] in (DictKey("grads"), DictKey("params")))

    def run(
        self, closed: ClosedJaxpr, arguments: Sequence[_Formula | _Sum]
    ) -> list[_Formula | _Sum]:
        jaxpr = closed.jaxpr
        values: dict[Var, _Formula | _Sum] = dict(zip(jaxpr.invars, arguments, strict=True))
        values.update(zip(jaxpr.constvars, map(_constant, closed.consts), strict=True))

        def read(variable: Var | Literal) -> _Formula | _Sum:
            return _constant(variable.val) if isinstance(variable, Literal) else values[variable]

        for equation in jaxpr.eqns:
            results = self._apply(equation, [read(variable) for variable in equation.invars])
            values.update(zip(equation.outvars, results, strict=True))
        return [read(variable) for variable in jaxpr.outvars]

    def formula(self, value: _Formula | _Sum) -> _Formula:
        """A sum over only some weights, as in LAMB, depends on which values share an array."""
        if isinstance(value, _Formula):
            return value
        if value.weights != self.all_weights:
            raise _NotElementwiseError
        return _Formula(hash(("sum", value.digest)))

    def _apply(
        self, equation: JaxprEqn, operands: list[_Formula | _Sum]
    ) -> Sequence[_Formula | _Sum]:
        name = equation.primitive.name
        if name == "jit":
            return self.run(equation.params["jaxpr"], operands)
        if name == "add" and (total := _added_sums(operands)):
            return [total]

        formulas = [self.formula(operand) for operand in operands]
        weights = {formula.weight for formula in formulas} - {None}
        is_scalar = all(map(_is_scalar, [*equation.invars, *equation.outvars]))
        if name == "broadcast_in_dim" and not weights:
            return formulas
        if name == "reduce_sum" and weights and _is_scalar(equation.outvars[0]):
            if not formulas[0].is_zero_in_padding:
                raise _NotElementwiseError
            return [_Sum(formulas[0].digest, hash(formulas[0].weight))]
        if len(weights) > 1 or not (name in _ELEMENTWISE or is_scalar):
            raise _NotElementwiseError

        steps = (name, str(equation.params), *(formula.digest for formula in formulas))
        zeros = [formula.is_zero_in_padding for formula in formulas]
        is_zero = any(zeros) if name == "mul" else name in _KEEPS_ZERO and all(zeros)
        weight = weights.pop() if weights else None
        return [_Formula(hash((steps, n)), weight, is_zero) for n in range(len(equation.outvars))]


def _added_sums(operands: list[_Formula | _Sum]) -> _Sum | None:
    """Their total, if they are sums of the same formula, or one such and the zero it began at."""
    match operands:
        case [_Sum() as first, _Sum() as second] if first.digest == second.digest:
            return replace(first, weights=first.weights + second.weights)
        case [_Formula(weight=None, is_zero_in_padding=True), _Sum() as first]:
            return first
    return None


def _is_scalar(variable: Var | Literal) -> bool:
    return getattr(variable.aval, "shape", None) == ()


def _constant(value: jax.typing.ArrayLike) -> _Formula:
    if isinstance(value, jax.core.Tracer) or np.shape(value):
        raise _NotElementwiseError
    number: Hashable = np.asarray(value).item()
    return _Formula(hash(repr(number)), is_zero_in_padding=number == 0)
