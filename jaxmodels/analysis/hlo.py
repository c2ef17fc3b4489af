"""Reading the text of a compiled XLA program. JAX has no public structured form of it."""

import math
import re
from dataclasses import dataclass

import numpy as np

_NAME = r"%([\w.\-]+)"
_COMPUTATION = re.compile(rf"^(ENTRY )?{_NAME} [^\n]*\{{\n(.*?)^\}}", re.M | re.S)
# As in `ROOT %sum = f32[8]{0} add(%x, %y), metadata={...}`.
_INSTRUCTION = re.compile(
    r"\s+(?P<root>ROOT )?%(?P<name>[\w.\-]+) = (?P<shape>\(.*?\)|\S+) "
    r"(?P<opcode>[a-z][\w\-]*)\((?P<rest>.*)"
)
# The three ways in which XLA spells groups of devices.
_LISTED_GROUPS = r"(?:replica_groups|source_target_pairs)=\{(\{[\d,{} ]*\})\}"
_COUNTED_GROUPS = r"replica_groups=\[([\d,]+)\]<=(\[[\d,]+\](?:T\(.*?\))?)"
_MESH_GROUPS = r"replica_groups=mesh\[(.*?)\](?:, device_ids=\((.*?)\))? \{(.*?)\}"


@dataclass(frozen=True)
class Instruction:
    name: str
    shape: str
    opcode: str
    arguments: str  # what stands between the opcode's brackets
    attributes: str

    @property
    def operands(self) -> list[str]:
        return re.findall(_NAME, self.arguments)

    def attribute(self, pattern: str) -> str | None:
        """What the one group of `pattern` matches."""
        match = re.search(pattern, self.attributes)
        return match[1] if match else None

    def called(self, *keys: str) -> list[str]:
        """The computations that these attributes name."""
        values = (self.attribute(rf"\b{key}=(\{{.*?\}}|\S+)") or "" for key in keys)
        return [name for value in values for name in re.findall(_NAME, value)]

    @property
    def callees(self) -> list[str]:
        """The computations that it runs in place, as a call or as a conditional's branches."""
        if self.opcode == "conditional":
            return self.called("branch_computations", "true_computation", "false_computation")
        if self.opcode in ("fusion", "call", "async-start"):
            return self.called("calls", "to_apply")
        return []

    @property
    def op_name(self) -> str:
        """JAX's name for the operation, with the scopes around it."""
        return (self.attribute(r'op_name="((?:\\.|[^"\\])*)"') or "").replace("\\", "")

    @property
    def nbytes(self) -> int:
        """Of the result, summed over a tuple."""
        total = 0
        for dtype, dims in re.findall(r"([a-z]\w*)\[([\d,<=]*)\]", self.shape):
            total += -(-_bits(dtype) * math.prod(_numbers(dims)) // 8)
        return total

    @property
    def groups(self) -> list[list[int]] | None:
        """Which devices talk to which, by place in the mesh. None means all with all."""
        if listed := self.attribute(_LISTED_GROUPS):
            return [_numbers(group) for group in re.findall(r"\{(.*?)\}", listed)]
        if counted := re.search(_COUNTED_GROUPS, self.attributes):
            return _iota(counted[2]).reshape(_numbers(counted[1])).tolist()
        if by_mesh := re.search(_MESH_GROUPS, self.attributes):
            return _mesh_groups(*by_mesh.groups())
        return None


@dataclass(frozen=True)
class Computation:
    instructions: list[Instruction]  # each after its operands
    root: str


class Program:
    """Its `computations` by name, of which `entry` runs first."""

    def __init__(self, text: str) -> None:
        self.computations: dict[str, Computation] = {}
        for is_entry, name, body in _COMPUTATION.findall(text):
            self.computations[name] = _parse_computation(body)
            if is_entry:
                self.entry = name
        self._sources = _sources_by_frame(text)

    def source(self, instruction: Instruction) -> str | None:
        """The line of Python that an instruction came from."""
        return self._sources.get(instruction.attribute(r"stack_frame_id=(\d+)") or "")


def _parse_computation(body: str) -> Computation:
    instructions, root = [], None
    for line in filter(None, map(_INSTRUCTION.match, body.splitlines())):
        arguments, attributes = _split_arguments(line["rest"])
        instructions.append(
            Instruction(line["name"], line["shape"], line["opcode"], arguments, attributes)
        )
        if line["root"]:
            root = line["name"]
    return Computation(instructions, root or instructions[-1].name)


def _sources_by_frame(text: str) -> dict[str, str]:
    """From the tables at the top: a frame has a location, and a location a file and a line."""
    file_table = re.search(r"^FileNames\n(.*?)\n\n", text, re.M | re.S)
    files = dict(re.findall(r'(\d+) "(.*)"', file_table[1] if file_table else ""))
    location_rows = re.findall(r"^(\d+) \{file_name_id=(\d+) \S+ line=(\d+)", text, re.M)
    locations = {location: f"{files[file]}:{line}" for location, file, line in location_rows}
    frames = re.findall(r"^(\d+) \{file_location_id=(\d+)", text, re.M)
    return {frame: locations[location] for frame, location in frames}


def _bits(dtype: str) -> int:
    """Of a name such as `bf16`. A `token` takes none."""
    if width := re.search(r"\d+", dtype):
        return int(width[0])
    return 8 if dtype == "pred" else 0


def _split_arguments(rest: str) -> tuple[str, str]:
    """Split at the bracket that closes an argument list."""
    depth = 1
    for bracket in re.finditer(r"[()]", rest):
        depth += 1 if bracket[0] == "(" else -1
        if depth == 0:
            return rest[: bracket.start()], rest[bracket.end() :]
    return rest, ""


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


def _iota(text: str) -> np.ndarray:
    """`[2,4]T(1,0)` counts up through a 2 by 4 array and then transposes it."""
    dims, _, order = text.partition("T")
    shape = _numbers(dims)
    counted = np.arange(np.prod(shape)).reshape(shape)
    return (counted.transpose(_numbers(order)) if order else counted).ravel()


def _mesh_groups(axes: str, device_ids: str | None, used: str) -> list[list[int]]:
    """Groups given as axes of a mesh. `'x':(2)4` is the 4-wide part of x after a part of 2."""
    sizes = {name: int(size) for name, size in re.findall(r"'(.*?)'=(\d+)", axes)}
    count = math.prod(sizes.values())
    ids = np.arange(count)
    if device_ids:
        ids = _iota(device_ids) if "[" in device_ids else np.array(_numbers(device_ids))
    # Move each device to the start of the axes in use. Those that then coincide are one group.
    place = dict(zip(sizes, np.unravel_index(np.arange(count), tuple(sizes.values())), strict=True))
    for name, before, width in re.findall(r"'(.*?)'(?::\((\d+)\)(\d+))?", used):
        width = int(width or sizes[name])
        step = sizes[name] // (int(before or 1) * width)
        place[name] = place[name] - place[name] // step % width * step
    keys = np.ravel_multi_index(tuple(place.values()), tuple(sizes.values()))
    return [ids[keys == key].tolist() for key in np.unique(keys)]
