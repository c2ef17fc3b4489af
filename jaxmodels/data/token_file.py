"""Tokenizing all rows into a temporary memory-mapped file, so that memory doesn't grow with them.

`encode_rows` writes a `TokenFile`, and a `Dataset` reads it.
"""

import mmap
import warnings
import weakref
import zlib
from array import array
from collections.abc import Iterable
from contextlib import suppress
from tempfile import TemporaryFile, gettempdir
from typing import NamedTuple

import numpy as np

from jaxmodels.data.examples import Example, ExampleMaker, arrays_of
from jaxmodels.data.row_formats import NamedRow
from jaxmodels.errors import JaxModelsError

_BAD_ROWS_NAMED = 10
_READS_BETWEEN_RELEASES = 256


class Field(NamedTuple):
    """One of the arrays that every example has."""

    dtype: np.dtype
    ndim: int


class TokenFile:
    """Rows are appended first, and read afterwards. `tokens[row]` gives a row's examples.

    An example is its fields' bytes, one after another. Only their offsets stay in memory.

    Attributes:
        window: The length of a packed row, unless an example is longer.
        turn_ends: The tokens that end a text or an assistant's turn in these rows.
        fields: What each example has, by name.
        objects: Whatever else an example has, such as `images`, by its index. It stays in memory.
        row_names: Likewise, where each example that has such objects came from.
    """

    def __init__(self, window: int) -> None:
        self.window = window
        self.turn_ends: set[int] = set()
        self.fields: dict[str, Field] = {}
        self.objects: dict[int, Example] = {}
        self.row_names: dict[int, str] = {}
        self._offsets = array("q", [0])  # of each field of each example
        self._first_examples = array("q", [0])  # of each row
        self._file = TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._map: mmap.mmap | None = None
        self._reads = 0

    def __len__(self) -> int:
        """The number of rows."""
        return len(self._first_examples) - 1

    def __getitem__(self, row: int) -> list[Example]:
        indices = range(self._first_examples[row], self._first_examples[row + 1])
        return [self.example(index) for index in indices]

    @property
    def sequences(self) -> list[str]:
        """The fields that the model reads as ids: one, or two for a preference or a pair."""
        return [name for name in self.fields if name.endswith("input_ids")]

    def append(self, row_name: str, examples: list[Example]) -> None:
        """Add one row."""
        if examples and not self.fields:
            arrays = arrays_of(examples[0])
            self.fields = {name: Field(value.dtype, value.ndim) for name, value in arrays.items()}
        pieces = []
        for index, example in enumerate(examples, start=self._first_examples[-1]):
            if objects := {name: example[name] for name in example if name not in self.fields}:
                self.objects[index] = objects
                self.row_names[index] = row_name
            for name in self.fields:
                piece = example[name].tobytes()
                pieces.append(piece)
                self._offsets.append(self._offsets[-1] + len(piece))
        self._first_examples.append(self._first_examples[-1] + len(examples))
        self._write(b"".join(pieces))

    def example(self, index: int) -> Example:
        example: Example = {}
        for slot, (name, field) in enumerate(self.fields.items(), start=index * len(self.fields)):
            values = np.frombuffer(self._read(slot, slot + 1), field.dtype)
            example[name] = values if field.ndim else values[0]
        return example | self.objects.get(index, {})

    def examples_of(self, row_mask: np.ndarray) -> np.ndarray:
        """The indices of the examples in the rows for which `row_mask` is true."""
        return np.flatnonzero(np.repeat(row_mask, np.diff(self._first_examples)))

    def sequence_lengths(self, examples: np.ndarray) -> np.ndarray:
        """For these indices of examples, an array of shape (sequences, examples)."""
        offsets = np.frombuffer(self._offsets, np.int64)
        lengths = np.zeros((len(self.sequences), len(examples)), np.int32)
        for sequence, name in enumerate(self.sequences):
            slots = examples * len(self.fields) + list(self.fields).index(name)
            sizes = offsets[slots + 1] - offsets[slots]
            lengths[sequence] = sizes // self.fields[name].dtype.itemsize
        return lengths

    def lengths(self, examples: np.ndarray) -> np.ndarray:
        """How long a row of a batch must be, to hold each of these examples."""
        return self.sequence_lengths(examples).max(axis=0, initial=0)

    def checksum(self, examples: Iterable[int]) -> int:
        """Of the tokens and labels. Images may have moved, so they don't count."""
        checksum = 0
        width = len(self.fields)
        for index in examples:
            checksum = zlib.crc32(self._read(index * width, (index + 1) * width), checksum)
        return checksum

    def _write(self, data: bytes) -> None:
        try:
            while data:  # a full disk may take only a part, and then refuses the rest
                data = data[self._file.write(data) :]
        except OSError as error:
            raise JaxModelsError(
                f"Writing the tokens to {gettempdir()} failed: {error.strerror}. "
                "Set TMPDIR to a folder with more room."
            ) from None

    def _read(self, first_slot: int, end_slot: int) -> bytes:
        """A slot is one field of one example."""
        if self._map is None:
            self._map = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        self._reads += 1
        if self._reads % _READS_BETWEEN_RELEASES == 0:
            # Pages that were read count as this process's memory until they are given back.
            with suppress(AttributeError):  # Windows has no such call
                self._map.madvise(mmap.MADV_DONTNEED)
        return self._map[self._offsets[first_slot] : self._offsets[end_slot]]


class _Tally:
    """Counts the rows that have some fault, and keeps a line about each of the first few."""

    def __init__(self) -> None:
        self.count = 0
        self.lines: list[str] = []

    def add(self, line: str) -> None:
        self.count += 1
        if self.count <= _BAD_ROWS_NAMED:
            self.lines.append(line)


def encode_rows(maker: ExampleMaker, rows: Iterable[NamedRow]) -> TokenFile:
    """The examples of all rows. One error names the rows that are bad."""
    tokens = TokenFile(maker.window)
    bad_rows = _Tally()
    cut_rows = _Tally()
    for name, row in rows:
        try:
            examples = maker.encode(row)
        except JaxModelsError as error:
            is_sentence = str(error)[0].isupper()
            bad_rows.add(f"{name}: {error}" if is_sentence else f"{name} {error}")
            continue
        tokens.append(name, examples)
        if maker.was_cut:
            cut_rows.add(name)
    tokens.turn_ends = maker.turn_ends

    if bad_rows.count:
        unnamed = bad_rows.count - len(bad_rows.lines)
        advice = f"And so do {unnamed} more rows." if unnamed else ""
        raise JaxModelsError("The data has rows that can't be trained on:", bad_rows.lines, advice)
    if cut_rows.count:
        _report_cut_rows(maker, cut_rows, len(tokens))
    return tokens


def _report_cut_rows(maker: ExampleMaker, cut_rows: _Tally, total: int) -> None:
    """It is an error unless the user asked for rows to be cut."""
    rows = f"{cut_rows.count} of {total} rows"
    first = f"{cut_rows.lines[0]} is the first."
    if maker.max_length is None:
        raise JaxModelsError(
            f"{rows} are longer than the {maker.length} tokens that the model takes. {first} "
            f"Shorten them, or have them cut with max_length={maker.length} "
            f"(--max-length {maker.length})."
        )
    warnings.warn(f"{rows} were cut to {maker.length} tokens. {first}", stacklevel=4)
