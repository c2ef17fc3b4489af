"""Deciding what each step computes: continuous batching (Yu et al., 2022) with chunked prefill.

A step is either a prefill of some chunks of prompts, or a decode of every running sequence. While
there is work for both, they take turns. The oldest sequence always has the pages that it needs.
A sequence that decodes alone may take a burst of several tokens in one step.
"""

from collections import Counter, deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from jaxmodels.engine.kv_memory import KvMemory, PageCopy, Sequence

Shape = tuple[int, int]  # the rows on each data-parallel copy, and the tokens in each
Drafter = Callable[[Sequence], list[int]]
BURST_ROWS = 16


class Span(NamedTuple):
    """One row of a step: some tokens of a sequence, or one of its drafts."""

    sequence: Sequence
    start: int
    stop: int

    @property
    def is_awaited(self) -> bool:
        """Whether the token that this row chooses is its sequence's next."""
        return self.sequence.pending > 0 and self.stop == len(self.sequence.tokens)


class Step(NamedTuple):
    rows: list[Span | None]  # those of each copy in turn, with None for padding
    width: int  # 1 in a decode step
    copies: list[tuple[int, PageCopy]]  # to make first, each on one data-parallel copy
    is_burst: bool = False  # then its rows run in turn, each on the token that the last one chose


class Scheduler:
    """Each of `memories` is a data-parallel copy. At most `slots` sequences run on all together."""

    def __init__(
        self, memories: list[KvMemory], slots: int, prefills: list[Shape], decodes: list[int]
    ) -> None:
        self.memories, self.slots = memories, slots
        self.prefills = sorted(prefills, key=lambda shape: (shape[0] * shape[1], shape[0]))
        self.decodes = sorted(decodes)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # the oldest first
        self.preemptions = 0
        self._was_prefill = False

    @property
    def chunk(self) -> int:
        return self.prefills[-1][0] * self.prefills[-1][1]

    @property
    def due(self) -> list[Sequence]:
        """The sequences that the next decode step is for."""
        return [each for each in self.running if _is_decoding(each) and each.length < each.end]

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence.copy is None:
            self.waiting.remove(sequence)
            return
        self.running.remove(sequence)
        memory = self.memories[sequence.copy]
        memory.publish(sequence, partial=True)
        memory.release(sequence)

    def preempt(self, sequence: Sequence) -> None:
        """Take its pages away. It computes them again before any newer sequence starts."""
        self.remove(sequence)
        self.waiting.appendleft(sequence)
        self.preemptions += 1

    def next_step(self, draft: Drafter = lambda sequence: [], burst: int = 0) -> Step | None:
        """Sequences count as advanced by it, except for their drafts.

        With `burst`, the only one that is due decodes up to that many tokens. They must be read
        before the step after.
        """
        decode = partial(self._burst, burst) if burst else partial(self._decode, draft)
        for memory in self.memories:
            memory.begin_step()
        first, second = (decode, self._prefill) if self._was_prefill else (self._prefill, decode)
        step = first() or second()
        self._was_prefill = step is not None and step.width > 1
        return step

    def decode_step(self, spans: list[Span]) -> Step:
        """With a row for each token of `spans`."""
        rows = self._by_copy(spans, 1)
        count = next(count for count in self.decodes if count >= max(map(len, rows)))
        return Step(_padded(rows, count), 1, [])

    def _decode(self, draft: Drafter) -> Step | None:
        ready, spans = list(filter(self._extend, self.due)), []
        loads = Counter(sequence.copy for sequence in ready)
        for sequence in ready:
            assert sequence.copy is not None
            rows = min(self.decodes[-1] // loads[sequence.copy], sequence.end - sequence.length)
            drafts, memory = draft(sequence)[: rows - 1], self.memories[sequence.copy]
            has_room = drafts and memory.reserve(sequence, sequence.length + len(drafts))
            sequence.drafts = drafts if has_room else []
            spans.append(Span(sequence, sequence.computed, sequence.length + len(sequence.drafts)))
            sequence.computed += 1
            sequence.pending += 1
        return self.decode_step(spans) if spans else None

    def _burst(self, most: int) -> Step | None:
        (sequence,), (memory,) = self.due, self.memories
        if not self._extend(sequence):
            return None
        count, start = min(most, sequence.end - sequence.length), sequence.computed
        if not memory.reserve(sequence, start + count):
            count = 1
        sequence.computed += count
        sequence.pending += count
        rows = self._by_copy([Span(sequence, start, start + count)], 1)
        return Step(_padded(rows, BURST_ROWS), 1, [], is_burst=True)

    def _extend(self, sequence: Sequence) -> bool:
        """Find a place for its next token, at the cost of newer sequences or else its own."""
        while (copy := sequence.copy) is not None:
            if self.memories[copy].reserve(sequence, sequence.length):
                return True
            self.preempt(next(each for each in reversed(self.running) if each.copy == copy))
        return False

    def _prefill(self) -> Step | None:
        most_rows, tile = self.prefills[-1]
        rows_left, spans = [most_rows] * len(self.memories), []
        copies: list[tuple[int, PageCopy]] = []

        def take_chunk(sequence: Sequence) -> None:
            copy = sequence.copy
            assert copy is not None
            start, memory = sequence.computed, self.memories[copy]
            stop = min(len(sequence.tokens), start + rows_left[copy] * tile)
            if start < stop and memory.reserve(sequence, stop):
                spans.append(Span(sequence, start, stop))
                sequence.computed, sequence.pending = stop, int(stop == len(sequence.tokens))
                memory.publish(sequence)  # even the same step's later rows can share these pages
                rows_left[copy] -= -(-(stop - start) // tile)
            else:
                rows_left[copy] = 0  # or newer prompts would take the pages that it waits for

        for sequence in self.running:
            if sequence.computed < sequence.length and not _is_decoding(sequence):
                take_chunk(sequence)
        while self.waiting and self._admit(self.waiting[0], rows_left, copies):
            self.running.append(self.waiting.popleft())
            take_chunk(self.running[-1])
        if not spans:
            return None
        laid_out = ((self._by_copy(spans, width), count, width) for count, width in self.prefills)
        rows, count, width = next(each for each in laid_out if max(map(len, each[0])) <= each[1])
        return Step(_padded(rows, count), width, copies)

    def _admit(self, sequence: Sequence, rows_left: list[int], copies: list) -> bool:
        """On the copy that has least to do, given how much of the prompt each has cached."""
        if sequence.pending or len(self.running) >= self.slots:
            return False
        loads = [
            sum(each.copy == copy for each in self.running) for copy in range(len(self.memories))
        ]
        prefixes = {
            copy: memory.lookup(sequence)
            for copy, memory in enumerate(self.memories)
            if rows_left[copy] and loads[copy] * len(loads) < self.slots
        }
        for copy in sorted(prefixes, key=lambda c: loads[c] * self.chunk - prefixes[c].length):
            memory, prefix = self.memories[copy], prefixes[copy]
            # With a spare page for each of the others, it isn't preempted at once.
            if memory.admit(sequence, prefix, self.chunk, spare=loads[copy]):
                sequence.copy = copy
                sequence.cached = prefix.length if sequence.cached is None else sequence.cached
                copies += [(copy, memory.copy_partial(sequence, prefix))] if prefix.partial else []
                return True
        return False

    def _by_copy(self, spans: list[Span], width: int) -> list[list[Span]]:
        rows: list[list[Span]] = [[] for _ in self.memories]
        for sequence, start, stop in spans:
            assert sequence.copy is not None
            starts = range(start, stop, width)
            rows[sequence.copy] += [Span(sequence, at, min(at + width, stop)) for at in starts]
        return rows


def _is_decoding(sequence: Sequence) -> bool:
    return sequence.prompt_length <= sequence.computed == sequence.length - 1


def _padded(rows: list[list[Span]], count: int) -> list[Span | None]:
    return [row for own in rows for row in (*own, *[None] * (count - len(own)))]
