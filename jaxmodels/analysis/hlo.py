"""Reading the text of a compiled XLA program. JAX has no public structured form of it."""

import re
from dataclasses import dataclass

import numpy as np

_INSTRUCTION = re.compile(r"\s+(ROOT )?%([\w.\-]+) = (\(.*?\)|\S+) ([a-z][\w\-]*)\((.*)")
_NAME = r"%([\w.\-]+)"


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
        found = re.search(pattern, self.attributes)
        return found[1] if found else None

    def called(self, *keys: str) -> list[str]:
        """The computations that these attributes name."""
        values = (self.attribute(rf"\b{key}=(\{{.*?\}}|\S+)") or "" for key in keys)
        return [name for value in values for name in re.findall(_NAME, value)]

    @property
    def op_name(self) -> str:
        """JAX's name for the operation, with the scopes around it."""
        return (self.attribute(r'op_name="((?:\\.|[^"\\])*)"') or "").replace("\\", "")

    @property
    def nbytes(self) -> int:
        """Of the result, summed over a tuple."""
        total = 0
        for dtype, dims in re.findall(r"([a-z]\w*)\[([\d,<=]*)\]", self.shape):
            width = re.search(r"\d+", dtype)
            bits = int(width[0]) if width else 8 * (dtype == "pred")
            total += -(-bits * int(np.prod(_numbers(dims), dtype=np.int64)) // 8)
        return total

    @property
    def groups(self) -> list[list[int]] | None:
        """Which devices talk to which, by place in the mesh. None means all with all."""
        if listed := self.attribute(r"(?:replica_groups|source_target_pairs)=\{(\{[\d,{} ]*\})\}"):
            return [_numbers(group) for group in re.findall(r"\{(.*?)\}", listed)]
        if iota := re.search(
            r"replica_groups=\[([\d,]+)\]<=(\[[\d,]+\](?:T\(.*?\))?)", self.attributes
        ):
            return _iota(iota[2]).reshape(_numbers(iota[1])).tolist()
        by_axes = r"replica_groups=mesh\[(.*?)\](?:, device_ids=\((.*?)\))? \{(.*?)\}"
        found = re.search(by_axes, self.attributes)
        return _mesh_groups(*found.groups()) if found else None


@dataclass(frozen=True)
class Computation:
    instructions: list[Instruction]  # each after its operands
    root: str


class Program:
    def __init__(self, text: str) -> None:
        self.computations: dict[str, Computation] = {}
        for entry, name, body in re.findall(
            rf"^(ENTRY )?{_NAME} [^\n]*\{{\n(.*?)^\}}", text, re.M | re.S
        ):
            lines = [found for line in body.splitlines() if (found := _INSTRUCTION.match(line))]
            instructions = [Instruction(m[2], m[3], m[4], *_close(m[5])) for m in lines]
            root = next((line[2] for line in lines if line[1]), instructions[-1].name)
            self.computations[name] = Computation(instructions, root)
            if entry:
                self.entry = name
        files = re.search(r"^FileNames\n(.*?)\n\n", text, re.M | re.S)
        self._files = dict(re.findall(r'(\d+) "(.*)"', files[1] if files else ""))
        places = re.findall(r"^(\d+) \{file_name_id=(\d+) \S+ line=(\d+)", text, re.M)
        self._places = {id: (file, line) for id, file, line in places}
        self._frames = dict(re.findall(r"^(\d+) \{file_location_id=(\d+)", text, re.M))

    def source(self, instruction: Instruction) -> str | None:
        """The line of Python that an instruction came from."""
        frame = self._frames.get(instruction.attribute(r"stack_frame_id=(\d+)") or "")
        if frame is None:
            return None
        file, line = self._places[frame]
        return f"{self._files[file]}:{line}"


def _close(rest: str) -> tuple[str, str]:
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
    count = int(np.prod(list(sizes.values())))
    ids = np.arange(count)
    if device_ids:
        ids = _iota(device_ids) if "[" in device_ids else np.array(_numbers(device_ids))
    place = dict(zip(sizes, np.unravel_index(np.arange(count), tuple(sizes.values())), strict=True))
    for name, before, width in re.findall(r"'(.*?)'(?::\((\d+)\)(\d+))?", used):
        width = int(width or sizes[name])
        step = sizes[name] // (int(before or 1) * width)
        place[name] = place[name] - place[name] // step % width * step
    keys = np.ravel_multi_index(tuple(place.values()), tuple(sizes.values()))
    return [ids[keys == key].tolist() for key in np.unique(keys)]
