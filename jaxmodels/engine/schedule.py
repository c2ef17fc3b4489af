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

    @property
    def sees_ahead(self) -> bool:
        """Whether it has tokens of a picture that see each other both ways."""
        runs = self.sequence.request.prompt.bidirectional_runs
        return any(run.start < self.stop and self.start < run.stop for run in runs)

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
    sees_ahead: bool = False  # whether any of its spans does
    to_encode: tuple[Sequence, ...] = ()  # whose sources an encoder must read first

    @property
    def is_prefill(self) -> bool:
        return self.width > 1

    def spans(self) -> Iterator[tuple[int, Span]]:
        """Each row that isn't padding, with its number."""
        return ((row, span) for row, span in enumerate(self.rows) if span is not None)


class PrefillShape(NamedTuple):
    rows: int
    width: int

    @property
    def tokens(self) -> int:
        return self.rows * self.width


class StepShapes(NamedTuple):
    """The sizes that a step can have on each replica. Each is a program to compile."""

    prefills: list[PrefillShape]  # from the smallest
    decodes: list[int]  # rows, from the fewest
    # Only for a picture that is longer than a chunk and can't be cut. From the smallest.
    long_prefills: tuple[PrefillShape, ...] = ()
    multi_step: int = 0  # the most tokens in a multi-step decode, or 0 if there is to be none
    sources: tuple[
        int, ...
    ] = ()  # the lengths that an encoder's input is padded to, from the least

    @classmethod
    def of(cls, prefills: list[tuple[int, int]], decodes: list[int]) -> "StepShapes":
        shapes = [PrefillShape(rows, width) for rows, width in prefills]
        shapes.sort(key=lambda shape: (shape.tokens, shape.rows))
        return cls(shapes, sorted(set(decodes)))

    def with_room_for(self, picture: int) -> "StepShapes":
        """With shapes for up to that many tokens that can't be cut, for half as many, and so on."""
        width = self.prefills[-1].width
        shapes: list[PrefillShape] = []
        while picture > self.chunk:
            shapes.insert(0, PrefillShape(-(-picture // width), width))
            picture = -(-picture // 2)
        return self._replace(long_prefills=tuple(shapes))

    def joined(self, other: "StepShapes") -> "StepShapes":
        """With the other's prefills, decodes, multi-step decode and sources too."""
        both = self.of([*self.prefills, *other.prefills], self.decodes + other.decodes)
        multi_step = max(self.multi_step, other.multi_step)
        sources = tuple(sorted({*self.sources, *other.sources}))
        return both._replace(
            long_prefills=self.long_prefills, multi_step=multi_step, sources=sources
        )

    @property
    def all_prefills(self) -> list[PrefillShape]:
        return [*self.prefills, *self.long_prefills]

    @property
    def chunk(self) -> int:
        """The most tokens that one replica prefills in a step, but for a longer picture."""
        return self.prefills[-1].tokens

    @property
    def max_rows(self) -> int:
        return max(*self.decodes, *(shape.rows for shape in self.all_prefills))
