"""`jm.analyze`: trace and compile a function, without running it, and describe the result.

The trace gives the operations and the saved tensors. The compiled program gives the shardings, the
collectives and the cost.
"""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import jax
from flax import nnx
from jax.extend import core
from jax.sharding import AbstractMesh, Mesh, NamedSharding, Sharding
from jaxtyping import PyTree

from jaxmodels.analysis.collectives import Collective, find_collectives
from jaxmodels.analysis.operations import count_operations, equations, graph
from jaxmodels.analysis.report import Memory, Report, Variable
from jaxmodels.analysis.saved import saved_tensors
from jaxmodels.errors import JaxModelsError, is_int

Positions = int | Sequence[int]


class _Input(NamedTuple):
    """One array among a function's arguments."""

    name: str  # as JAX spells it
    aval: jax.core.ShapedArray
    position: int  # of its argument
    variable: nnx.Variable | None  # that holds it


def analyze(
    fn: Callable[..., object],
    *args: PyTree,
    wrt: Positions | None = None,
    variables: Positions | None = None,
) -> Report:
    """Report on a function's variables, operations, collectives, saved tensors and cost.

    Args:
        fn: Any function that `jax.jit` can trace. One that is already jitted keeps its shardings,
            donation and static arguments. An NNX module counts as its own first argument.
        args: Real arrays and models, or abstract ones such as `jax.ShapeDtypeStruct`.
        wrt: The positions of the arguments to differentiate, to see what is saved for the
            backward pass. The rest of the report still describes `fn` alone.
        variables: The positions of the arguments that are weights. By default they are the NNX
            variables, or every argument if there are none. Positions skip static arguments.
    """
    name = getattr(fn, "__name__", type(fn).__name__)
    if isinstance(fn, nnx.Module):
        fn, args = type(fn).__call__, (fn, *args)
    traced = _trace(fn, args)
    closed, inputs = traced.jaxpr, _inputs(traced)
    names = [_tidy(array.name) for array in inputs]
    saved = None
    if wrt is not None:
        saved = saved_tensors(closed, names, _at_positions("wrt", wrt, inputs, traced))

    if variables is None:
        is_weight = [array.variable is not None for array in inputs]
    else:
        is_weight = _at_positions("variables", variables, inputs, traced)
    are_weights_known = variables is not None or any(is_weight)
    if not are_weights_known:
        is_weight = [True] * len(inputs)

    compiled = traced.lower().compile()
    shardings = _input_shardings(compiled, args)
    described = list(map(_describe, inputs, shardings))
    meshes = _meshes([*shardings, *jax.tree.leaves(compiled.output_shardings)], closed)
    weights = [array.name for array in compress(inputs, is_weight)]
    text = compiled.as_text() or ""
    collectives = find_collectives(text, meshes, weights, declared=are_weights_known)
    return Report(
        name=name,
        variables=list(compress(described, is_weight)),
        inputs=list(compress(described, (not chosen for chosen in is_weight))),
        operations=dict(count_operations(closed.jaxpr).most_common()),
        graph=graph(closed.jaxpr, names),
        collectives=list(map(_with_tidy_names, collectives)),
        saved=saved,
        flops=(compiled.cost_analysis() or {}).get("flops"),
        memory=_memory(compiled),
        notes=_notes(closed),
    )


def _trace(fn: Callable[..., object], args: Sequence[PyTree]) -> jax.stages.Traced:
    if not callable(fn):
        raise JaxModelsError(f"jm.analyze takes a function first, not a {type(fn).__name__}.")
    for leaf in jax.tree.leaves(args):
        is_array = hasattr(leaf, "dtype") or isinstance(leaf, int | float | complex)
        if not is_array and not isinstance(fn, jax.stages.Wrapped):  # which may take it as static
            raise JaxModelsError(f"{leaf!r:.60} isn't an array. Bind it with functools.partial.")
        sharding = leaf.sharding if isinstance(leaf, jax.ShapeDtypeStruct) else None
        if isinstance(getattr(sharding, "mesh", None), AbstractMesh):
            raise JaxModelsError(
                "Compiling needs a mesh of devices. jm.emulate_devices can supply them."
            )
    jitted = fn if isinstance(fn, jax.stages.Wrapped) else jax.jit(fn)
    return jitted.trace(*args)


def _inputs(traced: jax.stages.Traced) -> list[_Input]:
    closed, (arguments, _) = traced.jaxpr, traced.args_info
    names_and_avals = zip(closed.jaxpr.debug_info.arg_names, closed.in_avals, strict=True)
    inputs = []
    for position, argument in enumerate(arguments):
        for node in jax.tree.leaves(argument, is_leaf=lambda x: isinstance(x, nnx.Variable)):
            variable = node if isinstance(node, nnx.Variable) else None
            for _ in jax.tree.leaves(node):
                name, aval = next(names_and_avals)
                inputs.append(_Input(name, aval, position, variable))
    return inputs


def _at_positions(
    option: str, positions: Positions, inputs: list[_Input], traced: jax.stages.Traced
) -> list[bool]:
    """Whether each of the `inputs` is in an argument that this `option` names."""
    count = len(traced.args_info[0])
    named = list(positions) if isinstance(positions, list | tuple | range) else [positions]
    if not all(is_int(position, 0) and position in range(count) for position in named):
        raise JaxModelsError(f"{option} takes positions of arguments, from 0 to {count - 1}.")
    return [array.position in named for array in inputs]


def _tidy(name: str) -> str:
    """`self.layers[3].norm.weight.value` becomes `layers.3.norm.weight`."""
    return re.sub(r"\[(\d+)\]", r".\1", name).removesuffix(".value").removeprefix("self.")


def _with_tidy_names(collective: Collective) -> Collective:
    return replace(collective, gathered_weights=tuple(map(_tidy, collective.gathered_weights)))


def _input_shardings(
    compiled: jax.stages.Compiled, args: Sequence[PyTree]
) -> list[Sharding | None]:
    """As compiled. An unused argument has none there, so it shows the one that it came with."""
    structure: PyTree = jax.tree.structure(compiled.args_info)
    shardings = structure.flatten_up_to(compiled.input_shardings)
    leaves = jax.tree.leaves(args)
    if len(leaves) != len(shardings):  # some are static
        return shardings
    return [
        sharding or getattr(leaf, "sharding", None)
        for sharding, leaf in zip(shardings, leaves, strict=True)
    ]


def _describe(array: _Input, sharding: Sharding | None) -> Variable:
    aval = array.aval
    mesh_axes: list[tuple[str, ...]] = [()] * aval.ndim
    for dim, entry in zip(range(aval.ndim), getattr(sharding, "spec", ()), strict=False):
        mesh_axes[dim] = (entry,) if isinstance(entry, str) else tuple(entry or ())
    shard_shape = aval.shape if sharding is None else sharding.shard_shape(aval.shape)
    axes = getattr(array.variable, "axes", None)
    return Variable(
        name=_tidy(array.name),
        shape=aval.shape,
        dtype=str(aval.dtype),
        axes=tuple(axes) if axes is not None and len(axes) == aval.ndim else None,
        mesh_axes=tuple(mesh_axes),
        bytes=math.prod(shard_shape) * aval.dtype.itemsize,
    )


def _meshes(shardings: list[Sharding | None], closed: core.ClosedJaxpr) -> list[dict[str, int]]:
    """The shape of each mesh that these shardings or the function's own operations name."""
    params = [value for equation in equations(closed.jaxpr) for value in equation.params.values()]
    values = [x.mesh if isinstance(x, NamedSharding) else x for x in (*shardings, *params)]
    meshes = dict.fromkeys(value for value in values if isinstance(value, Mesh | AbstractMesh))
    return [dict(mesh.shape) for mesh in meshes if mesh.shape]


def _memory(compiled: jax.stages.Compiled) -> Memory | None:
    stats = compiled.memory_analysis()
    if stats is None:
        return None
    arguments, outputs = stats.argument_size_in_bytes, stats.output_size_in_bytes
    temporary, donated = stats.temp_size_in_bytes, stats.alias_size_in_bytes
    total = arguments + outputs + temporary - donated
    return Memory(
        arguments=arguments, outputs=outputs, temporary=temporary, donated=donated, total=total
    )


def _notes(closed: core.ClosedJaxpr) -> list[str]:
    kinds = {equation.primitive.name for equation in equations(closed.jaxpr)}
    constants = sum(getattr(var.aval, "size", 0) for var in closed.jaxpr.constvars)
    notes = []
    if kinds & {"scan", "while"}:
        notes.append("XLA counts the FLOPs of a loop's body once.")
    if "while" in kinds:
        notes.append(
            "The operations in a while loop are counted once, since its length isn't known."
        )
    if "cond" in kinds:
        notes.append(
            "A cond counts its busiest branch for operations, and every branch for collectives."
        )
    if constants > 1024:
        notes.append(
            f"The function closes over {constants:,} values, which are compiled in as constants. "
            "Pass weights as arguments to see them as variables."
        )
    return notes
