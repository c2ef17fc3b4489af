"""Following weights through a compiled program, to see which of them it all-gathers.

Each value has its origins: the names of the weights that it is made of, and `ACTIVATION` if
anything else went into it or if it has been computed on.
"""

from collections.abc import Collection, Sequence
from typing import TypeAlias

from jaxmodels.analysis.hlo import Instruction, Program

ACTIVATION = ""
Origins = frozenset[str]
_Value: TypeAlias = "Origins | tuple[_Value, ...]"  # that of a tuple has one for each item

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


def gathered_origins(program: Program, weights: Collection[str]) -> dict[str, list[Origins]]:
    """For each all-gather, by its name, the origins of its operands."""
    entry = program.computations[program.entry].instructions
    arguments = {}
    for instruction in entry:
        if instruction.opcode == "parameter":
            origin = instruction.op_name if instruction.op_name in weights else ACTIVATION
            arguments[int(instruction.arguments)] = frozenset([origin])
    flow = _Flow(program)
    flow.run(program.entry, [arguments[number] for number in sorted(arguments)])
    return flow.gathered


class _Flow:
    """Runs a program on origins in place of arrays."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.gathered: dict[str, list[Origins]] = {}

    def run(self, name: str, arguments: Sequence[_Value]) -> _Value:
        computation = self.program.computations[name]
        values: dict[str, _Value] = {}
        for instruction in computation.instructions:
            if instruction.opcode == "parameter":
                values[instruction.name] = arguments[int(instruction.arguments)]
            else:
                operands = [values[operand] for operand in instruction.operands]
                values[instruction.name] = self._step(instruction, operands)
        return values[computation.root]

    def _step(self, instruction: Instruction, operands: list[_Value]) -> _Value:
        opcode = instruction.opcode.removesuffix("-start")
        if opcode == "all-gather":
            self.gathered[instruction.name] = list(map(_flat, operands))
        if opcode == "tuple":
            return tuple(operands)
        if opcode == "get-tuple-element" and isinstance(operands[0], tuple):
            return operands[0][int(instruction.attribute(r"index=(\d+)") or 0)]
        if opcode in ("opt-barrier", "copy", "dynamic-slice"):  # whatever may pick that slice
            return operands[0]
        if opcode == "while":
            return self._loop(instruction.called("body")[0], operands[0])
        if opcode == "conditional":
            branches = zip(instruction.callees, operands[1:], strict=True)
            return _join(*(self.run(branch, [operand]) for branch, operand in branches))
        if instruction.callees:
            return self.run(instruction.callees[0], operands)
        origins = _flat(tuple(operands))
        is_lookup = opcode == "gather" and bool(operands[1])  # by indices that aren't constant
        if origins and (opcode in _COMPUTING or is_lookup):
            return origins | {ACTIVATION}
        return origins

    def _loop(self, body: str, state: _Value) -> _Value:
        """Run the body until another turn adds no origin."""
        while True:
            next_state = _join(state, self.run(body, [state]))
            if next_state == state:
                return state
            state = next_state


def _flat(value: _Value) -> Origins:
    if isinstance(value, tuple):
        return frozenset().union(*map(_flat, value))
    return value


def _join(*values: _Value) -> _Value:
    """A value that may be any of these."""
    if all(isinstance(value, tuple) for value in values):
        return tuple(map(_join, *values))
    return _flat(values)
