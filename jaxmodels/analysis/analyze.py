"""`jm.analyze`: trace and compile a function, without running it, and describe the result."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from jaxmodels.analysis.collectives import find_collectives
from jaxmodels.analysis.operations import count_operations, equations, graph
from jaxmodels.analysis.report import Memory, Report, Variable
from jaxmodels.analysis.saved import saved_tensors
from jaxmodels.errors import JaxModelsError, is_int

Positions = int | Sequence[int]


def analyze(
    fn: Callable[..., Any],
    *args: Any,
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
    closed, owners = traced.jaxpr, _owners(traced.args_info)
    count = len(traced.args_info[0])
    differentiated = None if wrt is None else _chosen("wrt", wrt, owners, count)
    is_weight = [node is not None for _, node in owners]
    if variables is not None:
        is_weight = _chosen("variables", variables, owners, count)
    declared = variables is not None or any(is_weight)
    is_weight = is_weight if declared else [True] * len(owners)

    compiled = traced.lower().compile()
    raw_names = list(closed.jaxpr.debug_info.arg_names)
    names = list(map(_tidy, raw_names))
    shardings = _input_shardings(compiled, args, len(names))
    avals = closed.in_avals
    arrays = [
        _describe(*each)
        for each in zip(names, avals, shardings, [n for _, n in owners], strict=True)
    ]
    meshes = _meshes([*shardings, *jax.tree.leaves(compiled.output_shardings)], closed)
    weights = [name for name, chosen in zip(raw_names, is_weight, strict=True) if chosen]
    collectives = find_collectives(compiled.as_text(), meshes, weights, declared=declared)
    return Report(
        name=name,
        variables=[a for a, chosen in zip(arrays, is_weight, strict=True) if chosen],
        inputs=[a for a, chosen in zip(arrays, is_weight, strict=True) if not chosen],
        operations=dict(count_operations(closed.jaxpr).most_common()),
        graph=graph(closed.jaxpr, names),
        collectives=[
            replace(c, gathered_weights=tuple(map(_tidy, c.gathered_weights))) for c in collectives
        ],
        saved=None
        if differentiated is None
        else saved_tensors(closed, avals, names, differentiated),
        flops=(compiled.cost_analysis() or {}).get("flops"),
        memory=_memory(compiled.memory_analysis()),
        notes=_notes(closed),
    )


def _trace(fn: Any, args: tuple[Any, ...]) -> Any:
    if not callable(fn):
        raise JaxModelsError(f"jm.analyze takes a function first, not a {type(fn).__name__}.")
    is_jitted = isinstance(fn, jax.stages.Wrapped)
    for leaf in jax.tree.leaves(args):
        if not (is_jitted or hasattr(leaf, "dtype") or isinstance(leaf, int | float | complex)):
            raise JaxModelsError(f"{leaf!r:.60} isn't an array. Bind it with functools.partial.")
        if isinstance(leaf, jax.ShapeDtypeStruct) and isinstance(
            getattr(leaf.sharding, "mesh", None), AbstractMesh
        ):
            raise JaxModelsError(
                "Compiling needs a mesh of devices. jm.emulate_devices can supply them."
            )
    return (fn if is_jitted else jax.jit(fn)).trace(*args)


def _owners(args_info: Any) -> list[tuple[int, nnx.Variable | None]]:
    """For each array, its argument's position and the NNX variable around it, if any."""
    owners: list[tuple[int, nnx.Variable | None]] = []
    for position, argument in enumerate(args_info[0]):
        for node in jax.tree.leaves(argument, is_leaf=lambda x: isinstance(x, nnx.Variable)):
            owner = node if isinstance(node, nnx.Variable) else None
            owners += [(position, owner)] * len(jax.tree.leaves(node))
    return owners


def _chosen(name: str, positions: Any, owners: list[tuple[int, Any]], count: int) -> list[bool]:
    positions = list(positions) if isinstance(positions, list | tuple | range) else [positions]
    if not all(is_int(position, 0) and position < count for position in positions):
        raise JaxModelsError(f"{name} takes positions of arguments, from 0 to {count - 1}.")
    return [position in positions for position, _ in owners]


def _tidy(name: str) -> str:
    """`self.layers[3].norm.weight.value` becomes `layers.3.norm.weight`."""
    return re.sub(r"\[(\d+)\]", r".\1", name).removesuffix(".value").removeprefix("self.")


def _input_shardings(compiled: Any, args: tuple[Any, ...], count: int) -> list[Any]:
    """As compiled. An unused argument has none there, so it shows the one that it came with."""
    structure: Any = jax.tree.structure(compiled.args_info)
    found = structure.flatten_up_to(compiled.input_shardings)
    given = jax.tree.leaves(args)
    if len(given) != count:  # some are static
        return found
    return [s or getattr(leaf, "sharding", None) for s, leaf in zip(found, given, strict=True)]


def _describe(name: str, aval: Any, sharding: Any, owner: Any) -> Variable:
    spec = [*getattr(sharding, "spec", ()), *[None] * aval.ndim][: aval.ndim]
    local = aval.shape if sharding is None else sharding.shard_shape(aval.shape)
    axes = getattr(owner, "axes", None)
    return Variable(
        name=name,
        shape=aval.shape,
        dtype=str(aval.dtype),
        axes=tuple(axes) if axes is not None and len(axes) == aval.ndim else None,
        mesh_axes=tuple((on,) if isinstance(on, str) else tuple(on or ()) for on in spec),
        bytes=math.prod(local) * aval.dtype.itemsize,
    )


def _meshes(shardings: list[Any], closed: Any) -> list[dict[str, int]]:
    params = [value for each in equations(closed.jaxpr) for value in each.params.values()]
    found = [v.mesh if isinstance(v, NamedSharding) else v for v in (*shardings, *params)]
    meshes = dict.fromkeys(mesh for mesh in found if isinstance(mesh, Mesh | AbstractMesh))
    return [dict(mesh.shape) for mesh in meshes if mesh.shape]


def _memory(stats: Any) -> Memory | None:
    if stats is None:
        return None
    arguments, outputs = stats.argument_size_in_bytes, stats.output_size_in_bytes
    temporary, donated = stats.temp_size_in_bytes, stats.alias_size_in_bytes
    total = arguments + outputs + temporary - donated
    return Memory(
        arguments=arguments, outputs=outputs, temporary=temporary, donated=donated, total=total
    )


def _notes(closed: Any) -> list[str]:
    kinds = {equation.primitive.name for equation in equations(closed.jaxpr)}
    constants = sum(np.prod(var.aval.shape) for var in closed.jaxpr.constvars)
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
