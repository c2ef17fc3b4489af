"""Reading the rows of a training file, in any of their forms."""

import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from jaxmodels.cli.files import Places, Records, find_columns, open_text
from jaxmodels.errors import JaxModelsError, unknown
from jaxmodels.training.data.forms import FORMS, KEYS, Rows, describe, form_of


def read_rows(path: str, format: str | None, renames: Sequence[str]) -> Rows:
    """`renames` are like "text=review". Images are found from the file's own folder."""
    columns = dict(zip(KEYS, KEYS, strict=True))
    for key, _, column in (rename.partition("=") for rename in renames):
        if key not in KEYS or not column:
            raise JaxModelsError(f"--column takes KEY=NAME. {unknown('The key', key, KEYS)}.")
        columns = {k: "" if c == column else c for k, c in columns.items()} | {key: column}
    name = "standard input" if path == "-" else path
    with open_text(path) as file:
        table = _Table(file, name, format, {k: c for k, c in columns.items() if c}, bool(renames))
        rows = table.named_rows()
    for _, row in rows:
        if isinstance(image := row.get("image"), str) and not image.startswith(("~", "http")):
            row["image"] = str(Path(path).parent / image.replace("\\", "/"))
    return Rows(rows)


class _Table(Records):
    def __init__(
        self, file: IO[str], name: str, format: str | None, columns: dict[str, str], named: bool
    ) -> None:
        if format is None and Path(name).suffix.lower() != ".txt" and not self.format_of(name):
            raise JaxModelsError(f"Say what {name} holds, with --format jsonl, csv or lines.")
        plain = (format or self.format_of(name) or "lines") == "lines"
        self.keys = ["text"] if plain else list(columns)
        self.renamed = [key for key, column in columns.items() if key != column]
        super().__init__(file, name, format, [columns[key] for key in self.keys], named=named)

    def named_rows(self) -> list[tuple[str, dict[str, Any]]]:
        rows = []
        for line, values in self._rows():
            if values is not None:
                row = {k: v for k, v in zip(self.keys, values, strict=True) if v is not None}
                rows.append(
                    (f"Line {line} of {self.name}", _cells(row) if self.format == "csv" else row)
                )
        return rows

    def _check(self, line: int, values: list[Any]) -> None:
        """What a value must be depends on the model, so that is checked with the tokens."""

    def _places(self, names: list[str]) -> Places | None:
        places = find_columns(self.columns, names)
        found = [key for key, place in zip(self.keys, places, strict=True) if place is not None]
        return places if form_of(found) and {*self.renamed} <= {*found} else None

    def _wanted(self) -> str:
        return "an object with keys"

    def _no_columns(self, line: int, found: list[str]) -> JaxModelsError:
        if self.renamed:
            wanted = " and ".join(repr(self.columns[self.keys.index(key)]) for key in self.renamed)
            return self._error(line, f"has {found!r:.120}, but --column names {wanted}")
        return self._error(
            line,
            f"has {found!r:.120}, but training needs {describe(FORMS)}. "
            "For other names, pass for example --column text=review",
        )


def _cells(row: dict[str, Any]) -> dict[str, Any]:
    """A cell is trimmed text, so lists come as JSON, and what follows a prompt needs its space."""
    for key in row.keys() & {"messages", "tokens", "tags", "answers", "prompt", "completion"}:
        if re.match(r"\[\s*\{.role" if key in ("prompt", "completion") else r"[\[{]", row[key]):
            row[key] = _parsed(row[key])
    for key in row.keys() & {"completion", "caption"} if row.get("prompt") else ():
        row[key] = f" {row[key]}" if row[key] and isinstance(row[key], str) else row[key]
    return row


def _parsed(cell: str) -> Any:
    for parse in (json.loads, ast.literal_eval):  # pandas writes Python's quotes
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return parse(cell)
    return cell
