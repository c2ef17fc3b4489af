"""Rows from Parquet files, and from other tables that Arrow holds."""

from collections.abc import Iterator
from typing import IO

from jaxmodels.errors import JaxModelsError, Json

_ROWS_PER_READ = 256


def parquet_rows(file: IO[bytes], name: str) -> Iterator[tuple[str, Json]]:
    """Each row with its place, like "Row 3 of a.parquet"."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise JaxModelsError(f"Reading {name} needs pyarrow: pip install pyarrow") from None
    try:
        # With a buffer, a row group is read a piece at a time, however large it is.
        table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        batches = table.iter_batches(_ROWS_PER_READ, use_threads=False)
        rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict"))
        for number, row in enumerate(rows, 1):
            cells = {column: without_nulls(cell) for column, cell in row.items()}
            yield f"Row {number} of {name}", cells
    except (pyarrow.ArrowException, OSError, KeyError, UnicodeError) as error:
        raise JaxModelsError(f"{name} isn't a whole Parquet file ({error!s:.200}).") from None


def without_nulls(value: Json) -> Json:
    """`value` without the keys whose values are None, at any depth.

    Arrow fills each dict in a column with all the keys that any of them has. A chat template would
    write those out.
    """
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return value
