"""What the scheduler hands to a runner: a `Step`, in one of a few shapes."""

from collections.abc import Iterator
from typing import NamedTuple

from jaxmodels.engine.sequence import Sequence

MULTI_STEP_ROWS = 16  # the most tokens that one multi-step decode gives
MIN_DECODE_ROWS = 16  # a replica's decode step has room for this many drafts, whatever the batch


class Span(NamedTuple):
    """Some tokens of a sequence, or one of its drafts. Each row of a step is a span."""

    sequence: Sequence
    start: int
    stop: int
    # Where a model that has per-sequence state finds it before the span, and leaves it after.
    source_slot: int = 0
    target_slot: int = 0

    @property
    def is_awaited(self) -> bool:
        """Whether the token that is sampled after this span is its sequence's next."""
        return self.sequence.pending > 0 and self.stop == len(self.sequence.tokens)

    def in_rows_of(self, width: int) -> list["Span"]:
        """Cut into rows of up to `width` tokens, each of which goes on from the one before."""
        if self.stop - self.start <= width:
            return [self]
        rows: list[Span] = []
        for start in range(self.start, self.stop, width):
            source = self.target_slot if rows else self.source_slot
            stop = min(start + width, self.stop)
            rows.append(Span(self.sequence, start, stop, source, self.target_slot))
        return rows


class PageCopy(NamedTuple):
    """A page to duplicate in each of a replica's pools, for a sequence that shares part of it."""

    replica: int
    sources: dict[int, int]  # by window
    targets: dict[int, int]


class Step(NamedTuple):
    """One run of the model."""

    rows: list[Span | None]  # those of each replica in turn, with None for padding
    width: int  # the tokens in a row, which is 1 in a decode step
    page_copies: tuple[PageCopy, ...] = ()  # to make first
    in_order: bool = False  # whether a row may go on from the state that an earlier row leaves
    is_multi_step: bool = False  # whether each row runs on the token that the one before sampled

    @property
    def is_prefill(self) -> bool:
        return self.width > 1

    def spans(self) -> Iterator[tuple[int, Span]]:
        """Each row that isn't padding, with its number."""
        return ((row, span) for row, span in enumerate(self.rows) if span is not None)


class PrefillShape(NamedTuple):
    rows: int
    width: int


class StepShapes(NamedTuple):
    """The sizes that a step can have on each replica. Each is a program to compile."""

    prefills: list[PrefillShape]  # from the smallest
    decodes: list[int]  # rows, from the fewest

    @classmethod
    def of(cls, prefills: list[tuple[int, int]], decodes: list[int]) -> "StepShapes":
        shapes = [PrefillShape(rows, width) for rows, width in prefills]
        shapes.sort(key=lambda shape: (shape.rows * shape.width, shape.rows))
        return cls(shapes, sorted(set(decodes)))

    @property
    def chunk(self) -> int:
        """The most tokens that one replica prefills in a step."""
        largest = self.prefills[-1]
        return largest.rows * largest.width

    @property
    def max_rows(self) -> int:
        return max(*self.decodes, *(shape.rows for shape in self.prefills))
