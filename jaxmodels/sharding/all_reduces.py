"""The all-reduces that a function needs, from its trace alone.

A product or a reduction across a split axis leaves each device with one term of the result, and
XLA's partitioner then adds an all-reduce. `needed_all_reduces` finds those places by following
which dimensions are split, from the arguments and from each sharding constraint. It needs no device
and no compiler, so plans can ask it about any block, and `jm.verify` can hold the compiler to it.
"""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace

import jax
from jax.extend import core
from jax.sharding import NamedSharding, PartitionSpec

from jaxmodels.sharding.axes import AnyMesh

Splits = tuple[frozenset[str], ...]  # for each dimension of an array, the mesh axes that split it
_WHOLE: frozenset[str] = frozenset()
_REDUCTIONS = ("reduce_sum", "reduce_max", "reduce_min", "reduce_prod", "argmax", "argmin")
_EXPLICIT_ALL_REDUCES = ("psum", "psum_invariant", "pmax", "pmin")


@dataclass(frozen=True)
class AllReduce:
    """One place in a function that needs an all-reduce."""

    scope: str  # the `jax.named_scope`s around it
    size: int  # how many values it has on one device
    count: int  # how often it runs, within scans
    feeds_norm: bool = False  # whether a norm follows it before any other all-reduce does


def needed_all_reduces(
    function: Callable[..., object], args: Sequence[object], mesh: AnyMesh, over: Collection[str]
) -> list[AllReduce]:
    """Those of `function(*args)` over any of the mesh axes `over`, in order."""
    jaxpr = jax.make_jaxpr(function)(*args).jaxpr
    shardings = [getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(args)]
    inputs = [
        _splits_of(sharding.spec if isinstance(sharding, NamedSharding) else (), variable)
        for sharding, variable in zip(shardings, jaxpr.invars, strict=True)
    ]
    finder = _Finder(mesh, frozenset(axis for axis in over if mesh.shape[axis] > 1))
    finder.visit(jaxpr, inputs, _Place(scope="", count=1))
    return finder.all_reduces


@dataclass(frozen=True)
class _Place:
    """Where an equation stands in the whole function."""

    scope: str
    count: int


class _Finder:
    """Walks a jaxpr, with the splits of each variable, and collects `all_reduces` on the way."""

    def __init__(self, mesh: AnyMesh, over: frozenset[str]) -> None:
        self.mesh = mesh
        self.over = over
        self.all_reduces: list[AllReduce] = []

    def visit(self, jaxpr: core.Jaxpr, inputs: Sequence[Splits], place: _Place) -> list[Splits]:
        """From the splits of a jaxpr's inputs to those of its outputs."""
        known = dict(zip(jaxpr.invars, inputs, strict=True))

        def read(variable: core.Var | core.Literal) -> Splits:
            if isinstance(variable, core.Literal) or variable not in known:
                return _splits_of((), variable)
            return known[variable]

        for equation in jaxpr.eqns:
            scope = f"{place.scope}/{equation.source_info.name_stack}".strip("/")
            operands = [read(variable) for variable in equation.invars]
            results = self._apply(equation, operands, replace(place, scope=scope))
            known.update(zip(equation.outvars, results, strict=True))
        return [read(variable) for variable in jaxpr.outvars]

    def _apply(
        self, equation: core.JaxprEqn, operands: list[Splits], place: _Place
    ) -> list[Splits]:
        """The splits of an equation's results."""
        name = equation.primitive.name
        if name == "shard_map":
            return self._shard_map(equation, place)
        if bodies := _bodies(equation):
            return self._call(equation, bodies, operands, place)
        if name == "dot_general":
            return [self._product(equation, operands, place)]
        if name in _REDUCTIONS:
            return [self._reduction(equation, operands[0], place)]
        if name == "gather":
            return [self._gather(equation, operands[0], place)]
        if name in _EXPLICIT_ALL_REDUCES:
            for result in equation.outvars:
                self._sum_over(equation.params["axes"], result, (), place)
        elif name == "rsqrt":
            self._note_norm(place)
        return [_moved(equation, operands, result) for result in equation.outvars]

    def _call(
        self,
        equation: core.JaxprEqn,
        bodies: list[core.Jaxpr],
        operands: list[Splits],
        place: _Place,
    ) -> list[Splits]:
        """Of a function, a loop or a branch. Each takes the last operands, in a scan sliced."""
        if equation.primitive.name == "scan":
            place = replace(place, count=place.count * equation.params["length"])
        for body in bodies:
            passed = operands[len(operands) - len(body.invars) :]
            results = self.visit(body, list(map(_aligned, passed, body.invars)), place)
        return list(map(_aligned, results, equation.outvars))

    def _shard_map(self, equation: core.JaxprEqn, place: _Place) -> list[Splits]:
        """Within it nothing is split, so only the collectives that it spells out count."""
        (body,) = core.jaxprs_in_params(equation.params)
        self.visit(body, [_splits_of((), variable) for variable in body.invars], place)
        return list(map(_splits_of, equation.params["out_specs"], equation.outvars))

    def _product(self, equation: core.JaxprEqn, operands: list[Splits], place: _Place) -> Splits:
        left, right = operands
        (left_summed, right_summed), (left_batch, right_batch) = equation.params[
            "dimension_numbers"
        ]
        batch = [left[i] | right[j] for i, j in zip(left_batch, right_batch, strict=True)]
        splits = (
            *batch,
            *_without(left, [*left_summed, *left_batch]),
            *_without(right, [*right_summed, *right_batch]),
        )
        summed = _WHOLE.union(*(left[i] for i in left_summed), *(right[j] for j in right_summed))
        self._sum_over(summed, equation.outvars[0], splits, place)
        return splits

    def _reduction(self, equation: core.JaxprEqn, operand: Splits, place: _Place) -> Splits:
        """The partitioner sums each split dimension with an all-reduce of its own."""
        splits = _without(operand, equation.params["axes"])
        for dim in equation.params["axes"]:
            self._sum_over(operand[dim], equation.outvars[0], splits, place)
        return splits

    def _gather(self, equation: core.JaxprEqn, operand: Splits, place: _Place) -> Splits:
        """To look rows up along a split dimension, each device gives those that it has."""
        numbers, (result,) = equation.params["dimension_numbers"], equation.outvars
        indexed = numbers.collapsed_slice_dims
        sliced = _without(operand, [*indexed, *numbers.operand_batching_dims])
        splits = _placed(sliced, numbers.offset_dims, result)
        self._sum_over(_WHOLE.union(*(operand[dim] for dim in indexed)), result, splits, place)
        return splits

    def _sum_over(
        self, mesh_axes: Iterable[str], result: core.Var, splits: Splits, place: _Place
    ) -> None:
        if self.over.isdisjoint(mesh_axes):
            return
        shards = math.prod(self.mesh.shape[axis] for axis in _WHOLE.union(*splits) - {*mesh_axes})
        size = -(-math.prod(_shape(result)) // shards)
        self.all_reduces.append(AllReduce(place.scope, size, place.count))

    def _note_norm(self, place: _Place) -> None:
        """Only a norm in the same outermost scope counts, which in a model is the same block."""
        if not self.all_reduces:
            return
        last = self.all_reduces[-1]
        if last.scope.partition("/")[0] == place.scope.partition("/")[0]:
            self.all_reduces[-1] = replace(last, feeds_norm=True)


def _bodies(equation: core.JaxprEqn) -> list[core.Jaxpr]:
    """The functions that give an equation's results. A scatter's scalar rule isn't one."""
    if equation.primitive.name == "while":
        return list(core.jaxprs_in_params({"body": equation.params["body_jaxpr"]}))
    return [
        body
        for body in core.jaxprs_in_params(equation.params)
        if len(body.outvars) == len(equation.outvars)
        and len(body.invars) <= len(equation.invars)
        and not equation.primitive.name.startswith(("scatter", "reduce", "pallas"))
    ]


def _moved(equation: core.JaxprEqn, operands: list[Splits], result: core.Var) -> Splits:
    """The splits of a result that only rearranges its operands, or combines them in place."""
    name, params = equation.primitive.name, equation.params
    if name == "sharding_constraint" and isinstance(params["sharding"], NamedSharding):
        return _splits_of(params["sharding"].spec, result)
    if name == "transpose":
        return tuple(operands[0][dim] for dim in params["permutation"])
    if name == "broadcast_in_dim":
        return _placed(operands[0], params["broadcast_dimensions"], result)
    if name in ("reshape", "squeeze"):
        return _reshaped(operands[0], _shape(equation.invars[0]), _shape(result))
    if name == "unstack":
        return _without(operands[0], [params["axis"]])
    rank = len(_shape(result))
    of_same_rank = [splits for splits in operands if len(splits) == rank]
    return tuple(_WHOLE.union(*(splits[dim] for splits in of_same_rank)) for dim in range(rank))


def _reshaped(splits: Splits, old_shape: Sequence[int], new_shape: Sequence[int]) -> Splits:
    """Each split goes to the new dimension in which its old one begins."""
    new_splits = [_WHOLE] * len(new_shape)
    for old_dim, mesh_axes in enumerate(splits):
        before = math.prod(old_shape[:old_dim])
        for new_dim in range(len(new_shape)):
            if math.prod(new_shape[: new_dim + 1]) > before:
                new_splits[new_dim] |= mesh_axes
                break
    return tuple(new_splits)


def _splits_of(spec: PartitionSpec | tuple[()], variable: core.Var | core.Literal) -> Splits:
    splits = [_WHOLE] * len(_shape(variable))
    for dim, entry in enumerate(spec):
        if isinstance(entry, str):
            splits[dim] = frozenset([entry])
        elif isinstance(entry, tuple):
            splits[dim] = frozenset(entry)
    return tuple(splits)


def _placed(splits: Splits, dims: Sequence[int], result: core.Var) -> Splits:
    """`splits` at these dimensions of `result`, whose others are whole."""
    by_dim = dict(zip(dims, splits, strict=True))
    return tuple(by_dim.get(dim, _WHOLE) for dim in range(len(_shape(result))))


def _aligned(splits: Splits, variable: core.Var) -> Splits:
    """For a `variable` that may have lost or gained a scan's leading dimension."""
    rank = len(_shape(variable))
    return ((_WHOLE,) * rank + splits)[len(splits) :]


def _without(splits: Splits, dims: Collection[int]) -> Splits:
    return tuple(mesh_axes for dim, mesh_axes in enumerate(splits) if dim not in dims)


def _shape(variable: core.Var | core.Literal) -> tuple[int, ...]:
    return getattr(variable.aval, "shape", ())
