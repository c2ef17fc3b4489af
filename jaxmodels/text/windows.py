"""Cutting a tokenized question and context into windows that fit a model."""

from collections.abc import Iterator
from typing import NamedTuple

from tokenizers import Encoding

from jaxmodels.errors import JaxModelsError

_DEFAULT_OVERLAP = 128  # tokens, or half of the room for the context if that is less


class Window(NamedTuple):
    """The whole question with a stretch of its context."""

    ids: list[int]
    type_ids: list[int]
    context: slice  # where that stretch is in `ids`
    skipped: int  # how many tokens of the context come before it


def question_windows(
    name: str, encoding: Encoding, length: int, overlap: int | None
) -> Iterator[Window]:
    """Windows of at most `length` tokens, of which neighbours share `overlap` of the context."""
    context = [index for index, sequence in enumerate(encoding.sequence_ids) if sequence == 1]
    if not context:
        raise JaxModelsError(f"{name} has a context with no tokens in it.")
    ids = encoding.ids
    type_ids = encoding.type_ids
    context_start = context[0]
    context_end = context[-1] + 1

    room = length - (len(ids) - len(context))
    if overlap is None:
        overlap = min(_DEFAULT_OVERLAP, max(room, 0) // 2)
    if room < len(context) and room <= overlap:
        raise JaxModelsError(
            f"{name} has a question that leaves {max(room, 0)} of a window's {length} tokens for "
            f"its context, with an overlap of {overlap}. Shorten it, or change those two."
        )

    for start in range(context_start, context_end, max(1, room - overlap)):
        end = min(start + room, context_end)
        yield Window(
            ids=ids[:context_start] + ids[start:end] + ids[context_end:],
            type_ids=type_ids[:context_start] + type_ids[start:end] + type_ids[context_end:],
            context=slice(context_start, context_start + end - start),
            skipped=start - context_start,
        )
        if end == context_end:
            return
