"""Examples in a temporary memory-mapped file, so that memory doesn't grow with the tokens."""

import mmap
import weakref
import zlib
from array import array
from collections.abc import Iterable
from contextlib import suppress
from tempfile import TemporaryFile, gettempdir

import numpy as np

from jaxmodels.data.examples import Example
from jaxmodels.errors import JaxModelsError

_READS_BETWEEN_RELEASES = 256


class TokenFile:
    """Rows are appended first, and read afterwards. `tokens[row]` gives a row's examples.

    An example is its arrays' bytes, one after another. Only their offsets stay in memory.
    """

    def __init__(self, max_length: int) -> None:
        self.max_length = max_length
        self.turn_ends: set[int] = set()  # the tokens that end an assistant's turn in these rows
        self.images: dict[int, tuple] = {}  # of the examples that have any
        self.fields: dict[str, tuple[np.dtype, int]] = {}  # each array's dtype and rank
        self._offsets = array("q", [0])  # of each field of each example
        self._first_examples = array("q", [0])  # of each row
        self._file = TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._map: mmap.mmap | None = None
        self._reads = 0

    def __len__(self) -> int:
        return len(self._first_examples) - 1

    def __getitem__(self, row: int) -> list[Example]:
        first, end = self._first_examples[row], self._first_examples[row + 1]
        return list(map(self.example, range(first, end)))

    @property
    def has_preferences(self) -> bool:
        return "rejected_input_ids" in self.fields

    @property
    def sequences(self) -> list[str]:
        """The fields that the model reads as ids: one, or two for a preference."""
        return [name for name in self.fields if name.endswith("input_ids")]

    def require_alike(self, examples: list[Example]) -> None:
        """A batch may hold any of the examples, so all must have the same fields."""
        if self.fields and any(each.keys() - {"images"} != {*self.fields} for each in examples):
            raise JaxModelsError(
                "is of another kind than the rows before it. Rows with chosen and rejected "
                "can't be mixed with others"
            )

    def append(self, examples: list[Example]) -> None:
        pieces = []
        for index, example in enumerate(examples, self._first_examples[-1]):
            if not self.fields:
                self.fields = {k: (v.dtype, v.ndim) for k, v in example.items() if k != "images"}
            if "images" in example:
                self.images[index] = example["images"]
            for name in self.fields:
                pieces.append(example[name].tobytes())
                self._offsets.append(self._offsets[-1] + len(pieces[-1]))
        self._first_examples.append(self._first_examples[-1] + len(examples))
        try:
            data = b"".join(pieces)
            while data:  # a full disk may take only a part, and then refuses the rest
                data = data[self._file.write(data) :]
        except OSError as error:
            raise JaxModelsError(
                f"Writing the tokens to {gettempdir()} failed: {error.strerror}. "
                "Set TMPDIR to a folder with more room."
            ) from None

    def example(self, index: int) -> Example:
        example: Example = {"images": self.images[index]} if index in self.images else {}
        for at, (name, (dtype, rank)) in enumerate(self.fields.items(), index * len(self.fields)):
            values = np.frombuffer(self._read(at, at + 1), dtype)
            example[name] = values if rank else values[0]
        return example

    def examples_of(self, rows: np.ndarray) -> np.ndarray:
        """The indices of the examples in the rows for which `rows` is true."""
        return np.flatnonzero(np.repeat(rows, np.diff(self._first_examples)))

    def sequence_lengths(self, examples: np.ndarray) -> np.ndarray:
        """Of shape (sequences, examples)."""
        offsets, names = np.frombuffer(self._offsets, np.int64), list(self.fields)
        lengths = np.zeros((len(self.sequences), len(examples)), np.int32)
        for own, name in zip(lengths, self.sequences, strict=True):
            at = examples * len(names) + names.index(name)
            own[:] = (offsets[at + 1] - offsets[at]) // self.fields[name][0].itemsize
        return lengths

    def lengths(self, examples: np.ndarray) -> np.ndarray:
        """How long a row of a batch must be, to hold each example."""
        return self.sequence_lengths(examples).max(axis=0, initial=0)

    def checksum(self, examples: Iterable[int]) -> int:
        """Of the tokens and labels. Images may have moved, so they don't count."""
        total, width = 0, len(self.fields)
        for index in examples:
            total = zlib.crc32(self._read(index * width, (index + 1) * width), total)
        return total

    def _read(self, first_field: int, end_field: int) -> bytes:
        if self._map is None:
            self._map = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        self._reads += 1
        if self._reads % _READS_BETWEEN_RELEASES == 0:
            # Pages that were read count as this process's memory until they are given back.
            with suppress(AttributeError):  # Windows has no such call
                self._map.madvise(mmap.MADV_DONTNEED)
        return self._map[self._offsets[first_field] : self._offsets[end_field]]
