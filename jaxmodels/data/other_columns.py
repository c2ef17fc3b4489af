"""The columns of a row that its format doesn't read, which a user's own loss is handed.

Only numbers can enter a compiled step. So a batch gets each column that has, in every row, a
number, a list of one shape, or a list with a number for each of the row's `input_ids`.
"""

import zlib
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from jaxmodels.data.labels import as_number
from jaxmodels.data.row_formats import KEYS, TOKEN_MASKS, Row, is_read
from jaxmodels.errors import JaxModelsError, Json, decode_json

# These are about the model's own inputs and labels, so they are read or refused as usual.
_NEVER_HANDED_ON = ("input_ids", "labels", "seq_lengths", "answer_start", *TOKEN_MASKS)
_TRUTH_VALUES = {"true": True, "false": False}  # as a CSV has them


class Cell(NamedTuple):
    values: np.ndarray
    by_token: np.ndarray | None  # the same without padding, if there is one for each of its ids


Cells = dict[str, Cell]


def numeric_cells(row: Row, row_format: str, input_names: Collection[str]) -> Cells:
    """Those that neither `row_format` nor the model's `input_names` have a use for."""
    is_token = None
    if row_format == "tokenized":
        mask = _as_numbers(row.get("attention_mask"))
        ids = _as_numbers(row["input_ids"])
        if ids is not None and ids.ndim == 1:
            is_token = np.ones(len(ids), bool) if mask is None else mask == 1

    taken = {*_NEVER_HANDED_ON, *input_names}
    cells = {}
    for name, value in row.items():
        values = None if name in taken or is_read(row_format, name) else _as_numbers(value)
        if values is not None:
            is_by_token = is_token is not None and values.shape[:1] == is_token.shape
            cells[name] = Cell(values, values[is_token] if is_by_token else None)
    return cells


class OtherColumns:
    """Made from the cells of all examples, which decide each column's shape and dtype."""

    def __init__(self, examples: Sequence[Cells]) -> None:
        self._examples = examples
        self._dtypes: dict[str, np.dtype] = {}
        self._by_token: set[str] = set()
        for name in examples[0] if examples else ():
            if not all(name in cells for cells in examples):
                continue
            column = [cells[name] for cells in examples]
            if all(cell.by_token is not None for cell in column):
                self._by_token.add(name)
            shapes = {cell.values.shape[int(name in self._by_token) :] for cell in column}
            dtype = _dtype_for([cell.values for cell in column])
            if len(shapes) == 1 and dtype is not None:
                self._dtypes[name] = dtype
        # These would have been refused, had the loss not been expected to read them.
        for name in {name for cells in examples for name in cells if name in KEYS}:
            if name not in self._dtypes:
                raise JaxModelsError(
                    f"Your loss can't be handed {name!r}, since not all rows have numbers of one "
                    f"shape for it. Fill those in, or leave it out (--drop-column {name})."
                )

    def checksum(self) -> int | None:
        """Of all the values, or None if there is no column."""
        if not self._dtypes:
            return None
        checksum = 0
        for name, dtype in sorted(self._dtypes.items()):
            for cells in self._examples:
                checksum = zlib.crc32(cells[name].values.astype(dtype).tobytes(), checksum)
        return checksum

    def batch(
        self, rows: Sequence[Mapping[int, int]], shape: tuple[int, ...], *, is_packed: bool
    ) -> dict[str, np.ndarray]:
        """For ids of this `shape`. Each row maps its examples' indices to their lengths.

        A packed row has several examples, so there every column has a value for each token.
        """
        batch = {}
        for name, dtype in self._dtypes.items():
            is_by_token = name in self._by_token
            leading = shape if is_by_token or is_packed else shape[:1]
            trailing = self._examples[0][name].values.shape[int(is_by_token) :]
            batch[name] = array = np.zeros((*leading, *trailing), dtype)
            for row, lengths in enumerate(rows):
                start = 0
                for index, length in lengths.items():
                    values, by_token = self._examples[index][name]
                    if is_by_token and by_token is not None:
                        array[row, start : start + length] = by_token[:length]
                    elif is_packed:
                        array[row, start : start + length] = values
                    else:
                        array[row] = values
                    start += length
        return batch


def _as_numbers(value: Json) -> np.ndarray | None:
    with suppress(ValueError):  # as for a text that isn't JSON, or lists of uneven length
        if isinstance(value, str):
            value = _from_text(value.strip())
        values = np.asarray(value)
        if values.dtype.kind in "biuf":
            return values
    return None


def _from_text(text: str) -> Json:
    """A CSV has every cell as a text."""
    if text.startswith("["):
        return decode_json(text)
    if text.removeprefix("-").isdecimal():
        return int(text)
    return _TRUTH_VALUES.get(text.lower(), as_number(text))


def _dtype_for(cells: Sequence[np.ndarray]) -> np.dtype | None:
    """None for whole numbers that 32 bits can't hold, as some ids are."""
    kinds = {values.dtype.kind for values in cells if values.size}
    if "f" in kinds:
        return np.dtype(np.float32)
    if kinds == {"b"}:
        return np.dtype(bool)
    fits = all((values.astype(np.int32) == values).all() for values in cells)
    return np.dtype(np.int32) if fits else None
