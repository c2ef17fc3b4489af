"""What a traced function contains: counts of its operations, and its graph."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from jax.extend import core

# Primitives that only call a function. They aren't operations themselves.
CALLS = ("jit", "closed_call", "core_call", "checkpoint", "remat2", "shard_map", "custom_vmap_call")
CUSTOM_CALLS = ("custom_jvp_call", "custom_vjp_call")
# Those that rearrange a value and compute nothing.
VIEWS = ("reshape", "squeeze", "transpose", "sharding_constraint", "reshard", "copy", "pvary")


def bodies(equation: core.JaxprEqn) -> list[core.Jaxpr]:
    """The functions that an equation runs, except scalar rules such as a scatter's."""
    if equation.primitive.name in (*CALLS, *CUSTOM_CALLS, "scan", "while", "cond"):
        return list(core.jaxprs_in_params(equation.params))
    return []


def equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """Every equation at every depth, once."""
    for equation in jaxpr.eqns:
        yield equation
        for body in bodies(equation):
            yield from equations(body)


def count_operations(jaxpr: core.Jaxpr) -> Counter[str]:
    """How often each primitive runs, and each function with a derivative rule of its own.

    A scan counts for each of its steps and a `cond` for its busiest branch. The length of a
    `while` loop isn't known, so its body counts once.
    """
    counts: Counter[str] = Counter()
    for equation in jaxpr.eqns:
        kind = equation.primitive.name
        inner: Counter[str] = Counter()
        for body in map(count_operations, bodies(equation)):
            if kind == "cond":
                inner |= body  # the larger of each count
            else:
                inner += body
        steps = equation.params["length"] if kind == "scan" else 1
        counts.update({name: steps * count for name, count in inner.items()})
        if not _only_calls(equation):
            counts[operation_name(equation)] += 1
    return +counts  # without those that never run


def operation_name(equation: core.JaxprEqn) -> str:
    """A primitive's name, or `softmax()` for a function with a derivative rule of its own."""
    if equation.params.get("target_name", "").startswith("jaxmodels_matmul"):
        return "dot_general"  # so that a budget holds with the native kernels and without
    if equation.primitive.name not in CUSTOM_CALLS:
        return equation.primitive.name
    return f"{bodies(equation)[0].debug_info.func_name}()"


def _only_calls(equation: core.JaxprEqn) -> bool:
    return equation.primitive.name in CALLS or operation_name(equation) == "only_when_evaluated()"


@dataclass(frozen=True)
class Node:
    """An argument or an operation. `inputs` are the places of earlier nodes in the graph."""

    name: str
    shape: tuple[int, ...]
    inputs: tuple[int, ...] = ()
    is_argument: bool = False


def graph(jaxpr: core.Jaxpr, argument_names: list[str]) -> list[Node]:
    """The flow of data, without the operations that only move, convert or broadcast it."""
    shapes = [getattr(var.aval, "shape", ()) for var in jaxpr.invars]
    nodes = [Node(*pair, is_argument=True) for pair in zip(argument_names, shapes, strict=True)]

    def visit(jaxpr: core.Jaxpr, arguments: list[int | None]) -> list[int | None]:
        """From the nodes of a jaxpr's arguments to those of its results. A constant has None."""
        known: dict[core.Var, int | None] = dict(zip(jaxpr.invars, arguments, strict=True))

        def read(variables: Sequence[core.Var | core.Literal]) -> list[int | None]:
            return [None if isinstance(v, core.Literal) else known.get(v) for v in variables]

        for equation in jaxpr.eqns:
            kind, given = equation.primitive.name, read(equation.invars)
            inputs = tuple(dict.fromkeys(place for place in given if place is not None))
            if _only_calls(equation):
                results = visit(bodies(equation)[0], given)
            elif not inputs:
                results = [None] * len(equation.outvars)
            elif kind in (*VIEWS, "broadcast_in_dim", "convert_element_type"):
                results = [inputs[0]] * len(equation.outvars)
            else:
                shape = next((getattr(var.aval, "shape", ()) for var in equation.outvars), ())
                nodes.append(Node(operation_name(equation), shape, inputs))
                results = [len(nodes) - 1] * len(equation.outvars)
            known.update(zip(equation.outvars, results, strict=True))
        return read(jaxpr.outvars)

    visit(jaxpr, list(range(len(nodes))))
    return nodes
