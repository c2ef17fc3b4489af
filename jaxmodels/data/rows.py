"""The one reader of training data: from files or Python objects to named rows.

Whatever the source, a row comes out as a dict of plain values, with the columns that we know under
our own keys. Whether it can be learned from is checked later, when it is tokenized.
"""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain, islice

from jaxmodels.data.cells import from_csv_cells, with_nested_values, with_space_after_prompt
from jaxmodels.data.files.arrow import without_nulls
from jaxmodels.data.files.columns import find_column
from jaxmodels.data.files.data_file import DataFile
from jaxmodels.data.image_columns import with_paths_from
from jaxmodels.data.row_formats import DIALECTS, FORMATS, KEYS, NamedRow, Row, describe, format_of
from jaxmodels.errors import JaxModelsError, Json, JsonObject, unknown
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.encoder_decoder import EncoderDecoder

FilePath = str | os.PathLike
Source = FilePath | Iterable[FilePath] | Iterable[Row]

_ROWS_THAT_TELL_THE_FORMAT = 100


class Rows:
    """An iterable of rows, each with a name like "Line 3 of a.csv". Files are streamed."""

    def __init__(
        self,
        source: Source,
        noun: str = "Row",
        *,
        format: str | None = None,
        columns: Mapping[str, str] | None = None,
        dropped: Iterable[str] = (),
    ) -> None:
        """Check the source, without reading it.

        Args:
            source: A path, a list of paths, or any iterable of dicts.
            noun: What messages call a row that isn't in a file.
            format: Of the files, if their extensions don't tell.
            columns: For some of our keys, the name that the data has in its place.
            dropped: Columns to leave out.
        """
        self._noun = noun
        self._columns = dict(columns or {})
        self._dropped = tuple(dropped)
        for key in self._columns.keys() - KEYS:
            raise JaxModelsError(f"--column takes KEY=NAME. {unknown('The key', key, KEYS)}.")
        self._column_of_each_key = lru_cache(64)(self._match_columns)  # most rows have the same

        sources: Json = [source] if isinstance(source, FilePath) else source
        _require_iterable(sources)
        if isinstance(sources, list | tuple) and all(isinstance(s, FilePath) for s in sources):
            self._files = [self._open(path, format) for path in sources]
            self._objects: Iterable[Json] = ()
        else:
            self._files = []
            self._objects = sources
        self._started_pass: Iterator[NamedRow] | None = None
        self._in_memory: list[NamedRow] | None = None
        self._answers_follow_prompts = True

    @classmethod
    def of(cls, source: "Source | Rows", noun: str = "Row") -> "Rows":
        return source if isinstance(source, Rows) else cls(source, noun)

    def __iter__(self) -> Iterator[NamedRow]:
        if self._started_pass is not None:
            started_pass = self._started_pass
            self._started_pass = None
            return started_pass
        if self._in_memory is not None:
            return iter(self._in_memory)
        return chain(self._read_objects(), *map(self._read_file, self._files))

    def usual_format(self) -> str | None:
        """The commonest format among the first rows. The next pass still starts with those."""
        rest = iter(self)
        first_rows = list(islice(rest, _ROWS_THAT_TELL_THE_FORMAT))
        self._started_pass = chain(first_rows, rest)
        formats = Counter(
            format_of(row, tokenized=False) for _, row in first_rows if isinstance(row, Mapping)
        )
        return max(formats, key=formats.__getitem__, default=None)

    def keep_answers_apart(self) -> None:
        """For rewards, which are handed a row's answer as it was written. Call this first."""
        self._answers_follow_prompts = False

    def prepare_for(self, model: Model) -> None:
        """Call this first too. An encoder-decoder's answer doesn't go on from its prompt."""
        if isinstance(model, EncoderDecoder):
            self.keep_answers_apart()

    def allow_several_passes(self) -> None:
        """Keep the rows in memory if they come from a source that may give them only once."""
        if not isinstance(self._objects, Sized):
            self._in_memory = list(self)

    def _open(self, path: FilePath, format: str | None) -> DataFile:
        file = DataFile(path, format)
        if file.format is None:
            raise JaxModelsError(
                f"Say what {file.name} holds, with an extension (.jsonl, .json, .csv, .parquet or "
                ".txt) or with --format."
            )
        if file.format == "lines" and (self._columns or self._dropped):
            raise JaxModelsError("--column needs CSV, JSON or Parquet. Say which with --format.")
        return file

    def _read_objects(self) -> Iterator[NamedRow]:
        is_arrow = hasattr(self._objects, "column_names")  # as Hugging Face's datasets are
        for number, row in enumerate(self._objects, 1):
            name = f"{self._noun} {number}"
            if isinstance(row, Mapping):
                row = _with_arrays_as_lists(row)
                with _naming(name):
                    row = self._with_our_keys(without_nulls(row) if is_arrow else row)
            yield NamedRow(name, row)

    def _read_file(self, file: DataFile) -> Iterator[NamedRow]:
        has_rows = False
        for name, row in file.rows(self._require_known_format):
            if row is None:
                continue
            has_rows = True
            with _naming(name):
                row = self._from_file(file, row)
            yield NamedRow(name, row)
        if not has_rows:
            raise JaxModelsError(f"{file.name} holds no rows.")

    def _from_file(self, file: DataFile, row: Json) -> JsonObject:
        if file.format == "lines":
            return {"text": row}
        if not isinstance(row, dict):
            raise JaxModelsError(f"needs an object with keys, not {row!r:.40}")
        self._require_known_format(list(row))
        row = self._with_our_keys(row)
        if file.format == "csv":
            row = from_csv_cells(row)
            if self._answers_follow_prompts:
                row = with_space_after_prompt(row)
        return with_paths_from(file.path.parent, row)

    def _with_our_keys(self, row: Row) -> JsonObject:
        """The whole row but its nulls. Columns that we don't know keep their names."""
        columns = self._column_of_each_key(tuple(row))
        renamed = {key: row[column] for key, column in columns.items() if row[column] is not None}
        return with_nested_values(renamed)

    def _match_columns(self, names: tuple[str, ...]) -> dict[str, str]:
        """The column that each key is read from, in a row that has the columns `names`."""
        chosen = {}
        for key, wanted in self._columns.items():
            column = find_column(wanted, names)
            if column is None:
                raise JaxModelsError(f"has {[*names]!r:.120}, but --column names {wanted!r}")
            chosen[key] = column
        dropped = [find_column(wanted, names) for wanted in self._dropped]
        others = [name for name in names if name not in chosen.values() and name not in dropped]
        key_of_column = {
            column: key for key in KEYS if (column := find_column(key, others)) is not None
        }
        return {key_of_column.get(name, name): name for name in others} | chosen

    def _require_known_format(self, names: list[str]) -> None:
        keys = self._column_of_each_key(tuple(names)).keys()
        is_dialect = any(keys >= set(needed) for needed in DIALECTS.values())
        if format_of(keys) is None and not is_dialect and "prompt" not in keys:
            raise JaxModelsError(
                f"has {names!r:.120}, and no column 'text' or other that training needs: "
                f"{describe(FORMATS)}; or those of {' or '.join(DIALECTS)}. "
                "For other names, pass for example --column text=review"
            )


@contextmanager
def _naming(row_name: str) -> Iterator[None]:
    """Complete an error such as "has no text" with the row that it is about."""
    try:
        yield
    except JaxModelsError as error:
        raise JaxModelsError(f"{row_name} {error}.") from None


def _require_iterable(source: object) -> None:
    is_sequence = hasattr(source, "__len__") and hasattr(source, "__getitem__")
    if isinstance(source, Mapping | bytes) or not (isinstance(source, Iterable) or is_sequence):
        raise JaxModelsError(
            f"Expected a path, or a list of dicts with one for each row, not {source!r:.60}."
        )
    if hasattr(source, "iterrows"):
        raise JaxModelsError('For the rows of a DataFrame, pass frame.to_dict("records").')


def _with_arrays_as_lists(row: Row) -> JsonObject:
    """Arrays and tensors become lists, unless they are images."""
    converted = dict(row)
    for key, value in row.items():
        if hasattr(value, "tolist") and key not in ("image", "images"):
            converted[key] = value.tolist()
    return converted
