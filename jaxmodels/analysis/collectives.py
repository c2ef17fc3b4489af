"""Finding every collective in a compiled program, and what it moves."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxmodels.analysis.hlo import Instruction, Program

KINDS = (
    "all-reduce",
    "all-gather",
    "reduce-scatter",
    "all-to-all",
    "ragged-all-to-all",
    "collective-permute",
    "collective-broadcast",
)
# What comes out of these is no longer a weight, even if only weights went in.
_COMPUTING = (
    "dot",
    "convolution",
    "reduce",
    "reduce-window",
    "custom-call",
    "all-reduce",
    "reduce-scatter",
)
_ACTIVATION = ""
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
    flow = _Flow(program)
    entry = program.computations[program.entry].instructions
    names = {int(i.arguments): i.op_name for i in entry if i.opcode == "parameter"}
    origins = [names[n] if names[n] in weights else _ACTIVATION for n in range(len(names))]
    flow.run(program.entry, [frozenset([origin]) for origin in origins])

    found = []
    for instruction, result, count in _walk(program, program.entry, 1):
        # Made of several arguments, it is a weight only if they are all known to be.
        moved = [s for s in flow.gathered.get(instruction.name, ()) if declared or len(s) == 1]
        collective = Collective(
            kind=instruction.opcode.removesuffix("-start"),
            axes=_axes(instruction.groups, meshes),
            bytes=result.nbytes,
            count=count,
            module=_module(instruction.op_name),
            source=program.source(instruction),
            gathered_weights=tuple(sorted({n for s in moved if _ACTIVATION not in s for n in s})),
        )
        found.append(collective)
    return found


def _module(op_name: str) -> str:
    """The named scopes in something like `jit(f)/transpose(jvp(head))/dot_general`."""
    first, *merged = op_name.removeprefix("(").split(":")  # XLA joins collectives, and their names
    scopes = [re.sub(r"^((jvp|transpose|vmap)\()+|\)+$", "", s) for s in first.split("/")[:-1]]
    path = "/".join(scope for scope in scopes if not re.fullmatch(_MACHINERY, scope))
    if "transpose(" in first:
        path += " (backward)"
    return (f"{path} and more" if merged else path).strip()


def _walk(
    program: Program, name: str, count: int | None
) -> Iterator[tuple[Instruction, Instruction, int | None]]:
    """Each collective, the instruction that has its result, and how often it runs."""
    instructions = program.computations[name].instructions
    ends = {
        i.operands[0]: i
        for i in instructions
        if i.opcode.endswith(("-done", "-update")) and i.operands
    }
    for instruction in instructions:
        if instruction.opcode.removesuffix("-start") in KINDS:
            result = instruction
            while result.opcode.endswith(("-start", "-update")) and result.name in ends:
                result = ends[result.name]  # a start's own shape holds its operands too
            yield instruction, result, count
        elif instruction.opcode == "while":
            trips = instruction.attribute(r"known_trip_count\W+n\W+(\d+)")
            for key, extra in [("condition", 1), ("body", 0)]:
                times = None if trips is None or count is None else count * (int(trips) + extra)
                yield from _walk(program, instruction.called(key)[0], times)
        else:
            for callee in _callees(instruction):
                yield from _walk(program, callee, count)


def _callees(instruction: Instruction) -> list[str]:
    if instruction.opcode == "conditional":
        return instruction.called("branch_computations", "true_computation", "false_computation")
    if instruction.opcode in ("fusion", "call", "async-start"):
        return instruction.called("calls", "to_apply")
    return []


class _Flow:
    """Follows which arguments each value is made of: a set of names, or a tuple of such values."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.gathered: dict[str, list[frozenset[str]]] = {}

    def run(self, name: str, arguments: list[Any]) -> Any:
        computation, values = self.program.computations[name], {}
        for instruction in computation.instructions:
            if instruction.opcode == "parameter":
                values[instruction.name] = arguments[int(instruction.arguments)]
            else:
                operands = [values[operand] for operand in instruction.operands]
                values[instruction.name] = self._step(instruction, operands)
        return values[computation.root]

    def _step(self, instruction: Instruction, operands: list[Any]) -> Any:
        opcode, callees = instruction.opcode.removesuffix("-start"), _callees(instruction)
        if opcode == "all-gather":
            self.gathered[instruction.name] = list(map(_flat, operands))
        if opcode == "tuple":
            return tuple(operands)
        if opcode == "get-tuple-element" and isinstance(operands[0], tuple):
            return operands[0][int(instruction.attribute(r"index=(\d+)") or 0)]
        if opcode in ("opt-barrier", "copy"):
            return operands[0]
        if opcode == "while":
            state, before = operands[0], None
            while state != before:
                before, state = (
                    state,
                    _join(state, self.run(instruction.called("body")[0], [state])),
                )
            return state
        if opcode == "conditional":
            return _join(*(self.run(c, [o]) for c, o in zip(callees, operands[1:], strict=True)))
        if callees:
            return self.run(callees[0], operands)
        if opcode == "dynamic-slice":  # whatever picks the slice, it is a slice of the first
            return operands[0]
        sources = _flat(tuple(operands))
        computed = opcode in _COMPUTING or (opcode == "gather" and operands[1])
        return sources | {_ACTIVATION} if computed and sources else sources


def _flat(value: Any) -> frozenset[str]:
    return frozenset().union(*map(_flat, value)) if isinstance(value, tuple) else value


def _join(*values: Any) -> Any:
    if all(isinstance(value, tuple) for value in values):
        return tuple(map(_join, *values))
    return _flat(values)


def _axes(groups: list[list[int]] | None, meshes: Sequence[Mapping[str, int]]) -> tuple[str, ...]:
    """By the mesh that describes `groups` most exactly."""
    options = []
    for mesh in meshes:
        count = int(np.prod(list(mesh.values())))
        members = groups or [list(range(count))]
        if max(map(max, members)) >= count:
            continue
        places = [np.unravel_index(group, tuple(mesh.values())) for group in members]
        axes = [axis for i, axis in enumerate(mesh) if any(np.ptp(p[i]) for p in places)]
        # An axis that a model views as `tp.kv` and `tp.q` is `tp` again when both take part.
        idle = {axis.partition(".")[0] for axis in mesh if mesh[axis] > 1 and axis not in axes}
        names = [axis if (whole := axis.partition(".")[0]) in idle else whole for axis in axes]
        options.append((np.prod([mesh[axis] for axis in axes]), tuple(dict.fromkeys(names))))
    return min(options, key=lambda option: option[0])[1] if options else ()
