"""Rows from Parquet files, and from other tables that Arrow holds."""

from collections.abc import Iterator
from typing import IO, Any

from jaxmodels.errors import JaxModelsError


def parquet_rows(file: IO[bytes], name: str) -> Iterator[tuple[str, Any]]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise JaxModelsError(f"Reading {name} needs pyarrow: pip install pyarrow") from None
    try:
        # With a buffer, a row group is read a piece at a time, however large it is.
        table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        batches = table.iter_batches(256, use_threads=False)
        rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict"))
        for number, row in enumerate(rows, 1):
            yield f"Row {number} of {name}", {key: without_nulls(v) for key, v in row.items()}
    except (pyarrow.ArrowException, OSError, KeyError, UnicodeError) as error:
        raise JaxModelsError(f"{name} isn't a whole Parquet file ({error!s:.200}).") from None


def without_nulls(value: Any) -> Any:
    """Arrow gives each dict in a column all the keys that any has, which a template would write."""
    if isinstance(value, dict):
        return {key: without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value
