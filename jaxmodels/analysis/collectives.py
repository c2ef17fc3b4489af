"""Finding every collective in a compiled program, and what it moves."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxmodels.analysis.hlo import Instruction, Program
from jaxmodels.analysis.weight_flow import ACTIVATION, Origins, gathered_origins

KINDS = (
    "all-reduce",
    "all-gather",
    "reduce-scatter",
    "all-to-all",
    "ragged-all-to-all",
    "collective-permute",
    "collective-broadcast",
)
# The scopes that JAX adds of its own accord.
_MACHINERY = r"|jit\(.*|while|body|cond|branch_\d+_fun|closed_call|checkpoint|shard_map"


@dataclass(frozen=True, kw_only=True)
class Collective:
    """One exchange between devices.

    Attributes:
        kind: As XLA names it, such as "all-reduce".
        axes: The mesh axes along which the devices in it differ.
        bytes: The size of its result on one device, for one execution.
        count: How often it executes. None inside a loop whose length isn't fixed.
        module: The `jax.named_scope`s around the operation that caused it.
        source: That operation's file and line.
        gathered_weights: The variables that it gathers, which usually means a bad sharding.
    """

    kind: str
    axes: tuple[str, ...]
    bytes: int
    count: int | None
    module: str
    source: str | None
    gathered_weights: tuple[str, ...]


def find_collectives(
    text: str, meshes: Sequence[Mapping[str, int]], weights: Sequence[str], *, declared: bool
) -> list[Collective]:
    """`weights` names the variables. Unless `declared`, they are a guess: every argument."""
    program = Program(text)
    gathered = gathered_origins(program, weights)
    return [
        Collective(
            kind=instruction.opcode.removesuffix("-start"),
            axes=_mesh_axes(instruction.groups, meshes),
            bytes=result.nbytes,
            count=count,
            module=_module(instruction.op_name),
            source=program.source(instruction),
            gathered_weights=_weights_among(gathered.get(instruction.name, []), declared=declared),
        )
        for instruction, result, count in _occurrences(program, program.entry, count=1)
    ]


def _weights_among(operands: list[Origins], *, declared: bool) -> tuple[str, ...]:
    weights: set[str] = set()
    for origins in operands:
        # What is made of several arguments is a weight only if they are all known to be.
        if ACTIVATION not in origins and (declared or len(origins) == 1):
            weights |= origins
    return tuple(sorted(weights))


def _module(op_name: str) -> str:
    """The named scopes in something like `jit(f)/transpose(jvp(head))/dot_general`."""
    first, *merged = op_name.removeprefix("(").split(":")  # XLA joins collectives, and their names
    transformations = r"^((jvp|transpose|vmap)\()+|\)+$"
    scopes = [re.sub(transformations, "", scope) for scope in first.split("/")[:-1]]
    path = "/".join(scope for scope in scopes if not re.fullmatch(_MACHINERY, scope))
    if "transpose(" in first:
        path += " (backward)"
    return (f"{path} and more" if merged else path).strip()


class _Occurrence(NamedTuple):
    instruction: Instruction
    result: Instruction  # the same one, or where an asynchronous collective ends
    runs: int | None


def _occurrences(program: Program, computation: str, count: int | None) -> Iterator[_Occurrence]:
    """The collectives in a computation that runs `count` times, and in all that it calls."""
    instructions = program.computations[computation].instructions
    next_steps = {
        instruction.operands[0]: instruction
        for instruction in instructions
        if instruction.opcode.endswith(("-done", "-update")) and instruction.operands
    }
    for instruction in instructions:
        if instruction.opcode.removesuffix("-start") in KINDS:
            result = instruction  # a start's own shape holds its operands too
            while result.opcode.endswith(("-start", "-update")) and result.name in next_steps:
                result = next_steps[result.name]
            yield _Occurrence(instruction, result, count)
        elif instruction.opcode == "while":
            yield from _occurrences_in_a_loop(program, instruction, count)
        else:
            for callee in instruction.callees:
                yield from _occurrences(program, callee, count)


def _occurrences_in_a_loop(
    program: Program, loop: Instruction, count: int | None
) -> Iterator[_Occurrence]:
    trips = loop.attribute(r"known_trip_count\W+n\W+(\d+)")
    of_body = of_condition = None
    if trips is not None and count is not None:
        of_body = count * int(trips)
        of_condition = of_body + count
    yield from _occurrences(program, loop.called("condition")[0], of_condition)
    yield from _occurrences(program, loop.called("body")[0], of_body)


def _mesh_axes(
    groups: list[list[int]] | None, meshes: Sequence[Mapping[str, int]]
) -> tuple[str, ...]:
    """Along which the devices of `groups` differ, in the mesh that describes them most exactly."""
    best_size, best_axes = math.inf, tuple[str, ...]()
    for mesh in meshes:
        devices = math.prod(mesh.values())
        members = groups or [list(range(devices))]
        if max(map(max, members)) >= devices:
            continue
        places = [np.unravel_index(group, tuple(mesh.values())) for group in members]
        axes = [axis for dim, axis in enumerate(mesh) if any(np.ptp(at[dim]) for at in places)]
        size = math.prod(mesh[axis] for axis in axes)
        if size < best_size:
            best_size, best_axes = size, _rejoined(axes, mesh)
    return best_axes


def _rejoined(axes: list[str], mesh: Mapping[str, int]) -> tuple[str, ...]:
    """An axis that a model views as `tp.kv` and `tp.q` is `tp` again when both take part."""
    partly_idle = {axis.partition(".")[0] for axis in mesh if mesh[axis] > 1 and axis not in axes}
    names = []
    for axis in axes:
        whole = axis.partition(".")[0]
        names.append(axis if whole in partly_idle else whole)
    return tuple(dict.fromkeys(names))
