"""The one reader of training data: from files or Python objects to named rows."""

import ast
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from jaxmodels.data.files.arrow import without_nulls
from jaxmodels.data.files.columns import find_column
from jaxmodels.data.files.data_file import DataFile
from jaxmodels.data.image_columns import with_paths_from
from jaxmodels.data.row_formats import DIALECTS, FORMS, KEYS, TOKEN_MASKS, describe, form_of
from jaxmodels.errors import JaxModelsError

Path = str | os.PathLike
Source = Path | Iterable[Path] | Iterable[Mapping[str, Any]]

# Tables often hold these as JSON text, since their shapes vary from row to row.
_NESTED = {"messages", "conversations", "history", "tools", "chat_template_kwargs", "answers"}
_NESTED |= {"images"}
_LISTS = {"tokens", "tags", "input_ids", "labels", "attention_mask", *TOKEN_MASKS}
_TEXTS_OR_MESSAGES = {"prompt", "completion", "chosen", "rejected"}


class Rows:
    """Each row with its name, like "Line 3 of a.csv". Files are read afresh at each pass."""

    def __init__(
        self,
        source: Source,
        word: str = "Row",
        *,
        format: str | None = None,
        columns: Mapping[str, str] | None = None,
        dropped: Iterable[str] = (),
    ) -> None:
        """`columns` gives keys their names in the data, and `word` names rows outside files."""
        self.word, self.columns, self.dropped = word, dict(columns or {}), tuple(dropped)
        self._keys_of = lru_cache(64)(self._find_keys)  # most rows have the same columns
        source = [source] if isinstance(source, Path) else source
        if isinstance(source, Mapping | bytes) or not _is_iterable(source):
            raise JaxModelsError(
                f"Expected a path, or a list of dicts with one for each row, not {source!r:.60}."
            )
        if hasattr(source, "iterrows"):
            raise JaxModelsError('For the rows of a DataFrame, pass frame.to_dict("records").')
        are_paths = isinstance(source, list | tuple) and all(isinstance(p, Path) for p in source)
        self.objects: Any = () if are_paths else source
        self.files = [self._open(path, format) for path in (source if are_paths else ())]

    @classmethod
    def of(cls, source: "Source | Rows", word: str = "Row") -> "Rows":
        return source if isinstance(source, Rows) else cls(source, word)

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        from_arrow = hasattr(self.objects, "column_names")  # as Hugging Face's datasets have
        for number, row in enumerate(self.objects, 1):
            name = f"{self.word} {number}"
            if isinstance(row, Mapping):
                # Arrays and tensors become lists.
                row = {k: v.tolist() if _is_array(k, v) else v for k, v in row.items()}
                row = self._keyed(name, without_nulls(row) if from_arrow else row)
            yield name, row
        for file in self.files:
            is_empty = True
            for name, row in file.rows(self._require_form):
                if row is not None:
                    is_empty = False
                    yield name, self._from_file(file, name, row)
            if is_empty:
                raise JaxModelsError(f"{file.name} holds no rows.")

    def _open(self, path: Any, format: str | None) -> DataFile:
        file = DataFile(path, format)
        if file.format is None:
            raise JaxModelsError(
                f"Say what {file.name} holds, with an extension (.jsonl, .json, .csv, .parquet or "
                ".txt) or with --format."
            )
        if file.format == "lines" and (self.columns or self.dropped):
            raise JaxModelsError("--column needs CSV, JSON or Parquet. Say which with --format.")
        return file

    def _from_file(self, file: DataFile, name: str, row: Any) -> dict[str, Any]:
        if file.format == "lines":
            return {"text": row}
        if not isinstance(row, dict):
            raise JaxModelsError(f"{name} needs an object with keys, not {row!r:.40}.")
        row = self._keyed(name, row, needs_form=True)
        if file.format == "csv":
            _read_cells(row)
        return with_paths_from(file.path.parent, row)

    def _keyed(self, name: str, row: dict[str, Any], needs_form: bool = False) -> dict[str, Any]:
        """The whole row, with the columns that we know under our keys."""
        try:
            if needs_form:
                self._require_form(list(row))
            keys = self._keys_of(tuple(row))
        except JaxModelsError as error:
            raise JaxModelsError(f"{name} {error}.") from None
        row = {key: row[column] for key, column in keys.items() if row[column] is not None}
        return row | {key: _parsed(row[key]) for key in row.keys() & _NESTED}

    def _find_keys(self, names: tuple[str, ...]) -> dict[str, str]:
        """The column that each key is read from."""
        keys = {}
        for key, wanted in self.columns.items():
            if (column := find_column(wanted, names)) is None:
                raise JaxModelsError(f"has {[*names]!r:.120}, but --column names {wanted!r}")
            keys[key] = column
        dropped = [find_column(each, names) for each in self.dropped]
        others = [name for name in names if name not in keys.values() and name not in dropped]
        known = {column: key for key in KEYS if (column := find_column(key, others)) is not None}
        return {known.get(name, name): name for name in others} | keys

    def _require_form(self, names: list[str]) -> None:
        keys = self._keys_of(tuple(names)).keys()
        if not form_of(keys) and not any(keys >= {*needed} for needed in DIALECTS.values()):
            raise JaxModelsError(
                f"has {names!r:.120}, and no column 'text' or other that training needs: "
                f"{describe(FORMS)}; or those of {' or '.join(DIALECTS)}. "
                "For other names, pass for example --column text=review"
            )


def _is_iterable(source: Any) -> bool:
    return isinstance(source, Iterable) or all(
        hasattr(source, m) for m in ("__len__", "__getitem__")
    )


def _is_array(key: str, value: Any) -> bool:
    return key not in ("image", "images") and hasattr(value, "tolist")


def _read_cells(row: dict[str, Any]) -> None:
    """A cell is trimmed text, so lists come as JSON, and what follows a prompt needs its space."""
    for key in row.keys() & (_LISTS | _TEXTS_OR_MESSAGES):
        if key in _LISTS or re.match(r"\[\s*\{\s*.(role|content|from)\b", row[key]):
            row[key] = _parsed(row[key])
    if isinstance(row.get("prompt"), str) and row["prompt"]:
        for key in row.keys() & {"completion", "caption", "chosen", "rejected"}:
            row[key] = f" {row[key]}" if row[key] and isinstance(row[key], str) else row[key]


def _parsed(value: Any) -> Any:
    if isinstance(value, str) and value.startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):  # pandas writes Python's quotes
            with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
                return parse(value)
    return value
