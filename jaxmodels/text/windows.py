"""Cutting a tokenized question and context into windows that fit a model."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxmodels.errors import JaxModelsError


class Window(NamedTuple):
    """The whole question with a stretch of its context."""

    ids: list[int]
    type_ids: list[int]
    context: slice  # where that stretch is in `ids`
    skipped: int  # how many tokens of the context come before it


def question_windows(
    name: str, encoding: Any, length: int, overlap: int | None
) -> Iterator[Window]:
    context = [i for i, sequence in enumerate(encoding.sequence_ids) if sequence == 1]
    if not context:
        raise JaxModelsError(f"{name} has a context with no tokens in it.")
    ids, types, first, stop = encoding.ids, encoding.type_ids, context[0], context[-1] + 1
    room = length - (len(ids) - len(context))
    shared = min(128, max(room, 0) // 2) if overlap is None else overlap
    if room < len(context) and room <= shared:
        raise JaxModelsError(
            f"{name} has a question that leaves {max(room, 0)} of a window's {length} tokens for "
            f"its context, with an overlap of {shared}. Shorten it, or change those two."
        )
    for start in range(first, stop, max(1, room - shared)):
        end = min(start + room, stop)
        row_ids, row_types = (each[:first] + each[start:end] + each[stop:] for each in (ids, types))
        yield Window(row_ids, row_types, slice(first, first + end - start), start - first)
        if end == stop:
            return
