"""Telling from an optimizer's jaxpr whether it treats each value by itself, as AdamW does.

Such an optimizer gives the same result however the weights are fused, stacked or padded, so it can
run on the arrays as they are stored.

`elementwise_rules` interprets the jaxpr abstractly. In place of each array there is a `_Formula`,
a digest of the operations that made it. The only operation that may mix values is a sum over all
the weights, as in a global norm. Whatever isn't recognized counts as not elementwise, which costs
only speed.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var
from jax.tree_util import DictKey, KeyPath

Shapes = tuple[tuple[str, tuple[int, ...]], ...]  # each weight's name and shape
# What an optimizer does to one weight: the role and formula of each result that is shaped like it.
Rule = frozenset[tuple[str, int]]

# Operations whose result is zero where all their operands are.
_KEEPS_ZERO = {"abs", "add", "convert_element_type", "copy", "neg", "sqrt", "square", "sub"}
_ELEMENTWISE = _KEEPS_ZERO | {
    *("and", "clamp", "div", "eq", "exp", "ge", "gt", "integer_pow", "is_finite", "le", "log"),
    *("lt", "max", "min", "mul", "ne", "not", "or", "pow", "rsqrt", "select_n", "sign", "tanh"),
}


class _NotElementwiseError(Exception):
    """Ends the interpretation early."""


@dataclass(frozen=True)
class _Formula:
    """How an array is computed.

    Attributes:
        digest: Equal digests mean the same operations, whichever weight they are for.
        weight: The one that it is shaped like. With None, it is a scalar or a broadcast of one.
        is_zero_in_padding: Whether a sum over it is therefore the same on every mesh.
    """

    digest: int
    weight: str | None = None
    is_zero_in_padding: bool = False


@dataclass(frozen=True)
class _Sum:
    """Of one formula over all values of some weights, on the way to a global norm."""

    digest: int
    weights: int  # the sum of the hashes of their names


_Value = _Formula | _Sum


class _Leaf(NamedTuple):
    """One array among an optimizer's arguments or results."""

    role: str  # such as a first moment
    weight: str | None  # the one that it belongs to. A scalar belongs to none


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

    def start_and_update(given: dict[str, Any]) -> dict[str, Any]:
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
        leaves = jax.tree.leaves_with_path(inputs)
        arguments = [interpreter.input(path, leaf) for path, leaf in leaves]
        jaxpr, outputs = jax.make_jaxpr(start_and_update, return_shape=True)(inputs)
        results = interpreter.run(jaxpr, arguments)
        for (path, leaf), result in zip(jax.tree.leaves_with_path(outputs), results, strict=True):
            formula = interpreter.formula(result)
            role, weight = interpreter.locate(path, leaf)
            if formula.weight not in (weight, None):  # one weight's result comes from another's
                return None
            if weight is not None:
                rules[weight].add((role, formula.digest))
    except _NotElementwiseError:
        return None
    return {name: frozenset(rule) for name, rule in rules.items()}


def _line_search(*_: object) -> NoReturn:
    raise _NotElementwiseError


class _Interpreter:
    """Runs a jaxpr on formulas. It raises `_NotElementwiseError` at whatever mixes values."""

    def __init__(self, shapes: dict[str, tuple[int, ...]]) -> None:
        self.shapes = shapes
        self.all_weights = sum(map(hash, shapes))

    def locate(self, path: KeyPath, leaf: jax.ShapeDtypeStruct) -> _Leaf:
        """It must be a scalar, or be stored under a weight's name and have that weight's shape."""
        keys = [str(key.key) for key in path if isinstance(key, DictKey)]
        weight = next((key for key in keys if key in self.shapes), None)
        if weight is None and leaf.shape == ():
            return _Leaf(jax.tree_util.keystr(path), None)
        if weight is not None and path[-1] == DictKey(weight) and leaf.shape == self.shapes[weight]:
            return _Leaf(jax.tree_util.keystr(path[:-1]), weight)
        raise _NotElementwiseError

    def input(self, path: KeyPath, leaf: jax.ShapeDtypeStruct) -> _Formula:
        role, weight = self.locate(path, leaf)
        is_zero_in_padding = path[0] in (DictKey("grads"), DictKey("params"))
        return _Formula(hash(role), weight, is_zero_in_padding)

    def run(self, closed: ClosedJaxpr, arguments: Sequence[_Value]) -> list[_Value]:
        jaxpr = closed.jaxpr
        values: dict[Var, _Value] = dict(zip(jaxpr.invars, arguments, strict=True))
        values.update(zip(jaxpr.constvars, map(_constant, closed.consts), strict=True))

        def read(variable: Var | Literal) -> _Value:
            return _constant(variable.val) if isinstance(variable, Literal) else values[variable]

        for equation in jaxpr.eqns:
            results = self._apply(equation, [read(variable) for variable in equation.invars])
            values.update(zip(equation.outvars, results, strict=True))
        return [read(variable) for variable in jaxpr.outvars]

    def formula(self, value: _Value) -> _Formula:
        """A sum may be used only once it covers all the weights.

        One over only some, as in LAMB, depends on which values share an array.
        """
        if isinstance(value, _Formula):
            return value
        if value.weights != self.all_weights:
            raise _NotElementwiseError
        return _Formula(hash(("sum", value.digest)))

    def _apply(self, equation: JaxprEqn, operands: list[_Value]) -> Sequence[_Value]:
        primitive = equation.primitive.name
        if primitive == "jit":
            return self.run(equation.params["jaxpr"], operands)
        if primitive == "add" and (total := _added_sums(operands)):
            return [total]

        formulas = [self.formula(operand) for operand in operands]
        has_weight = any(formula.weight is not None for formula in formulas)
        if primitive == "broadcast_in_dim" and not has_weight:
            return formulas
        if primitive == "reduce_sum" and has_weight and _is_scalar(equation.outvars[0]):
            (summed,) = formulas
            if not summed.is_zero_in_padding:
                raise _NotElementwiseError
            return [_Sum(summed.digest, hash(summed.weight))]
        return _apply_elementwise(equation, formulas)


def _apply_elementwise(equation: JaxprEqn, operands: list[_Formula]) -> list[_Formula]:
    """Any operation on scalars counts as elementwise."""
    primitive = equation.primitive.name
    weights = {operand.weight for operand in operands} - {None}
    is_on_scalars = all(map(_is_scalar, [*equation.invars, *equation.outvars]))
    if len(weights) > 1 or not (primitive in _ELEMENTWISE or is_on_scalars):
        raise _NotElementwiseError

    zeros = [operand.is_zero_in_padding for operand in operands]
    keeps_zero = primitive in _KEEPS_ZERO and all(zeros)
    is_zero_in_padding = keeps_zero or (primitive == "mul" and any(zeros))
    operation = (primitive, str(equation.params), *(operand.digest for operand in operands))
    weight = weights.pop() if weights else None
    return [
        _Formula(hash((operation, output)), weight, is_zero_in_padding)
        for output in range(len(equation.outvars))
    ]


def _added_sums(operands: list[_Value]) -> _Sum | None:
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
