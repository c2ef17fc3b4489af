"""Deciding what each step computes: continuous batching (Yu et al., 2022) with chunked prefill.

A step is either a prefill of some chunks of prompts, or a decode of every running sequence. While
there is work for both, they take turns. When pages run out, the newest sequence is preempted, so
the oldest always has what it needs.

This is plain Python that knows nothing of models. `add` sequences, call `next_step` for work to
run, append the tokens that it gives to the sequences, and `remove` those that are over.

A beam search counts as one sequence, which decodes in several rows. It is admitted and preempted
whole, and its step must be read before the next is planned.

A step is a grid of *rows*, with the same number on each data-parallel replica. A decode's row is
one token, and a prefill's is up to `width` tokens of one prompt. A *chunk* is all that one prefill
takes of a prompt, and a *span* is a run of its tokens. Steps are planned before earlier ones have
been read, so a sequence's `computed` and `pending` count work that is only queued.

Where a picture's tokens see each other both ways, no chunk ends within one. A picture that is
longer than a chunk gets a larger step, with its replica to itself.
"""

from collections import Counter, deque
from collections.abc import Callable

from jaxmodels.engine.page_memory import PageMemory, Prefix
from jaxmodels.engine.schedule import MULTI_STEP_ROWS, PageCopy, Span, Step, StepShapes
from jaxmodels.engine.sequence import Sequence

ProposeDrafts = Callable[[Sequence], list[int]]


class _PrefillPlan:
    """A prefill step while it is being planned."""

    def __init__(self, replicas: int, rows: int) -> None:
        self.rows_left = [rows] * replicas  # on each replica
        self.spans: list[Span] = []
        self.page_copies: list[PageCopy] = []
        self.to_encode: list[Sequence] = []


class Scheduler:
    """Plans steps, and decides which sequences have room in the cache.

    Args:
        memories: The bookkeeping of each data-parallel replica's cache.
        batch_size: The most sequences that run at once, on all the replicas together.
        shapes: The sizes that a step may have.
    """

    def __init__(self, memories: list[PageMemory], batch_size: int, shapes: StepShapes) -> None:
        self.memories = memories
        self.batch_size = batch_size
        self.shapes = shapes
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # the oldest first
        self.preemptions = 0
        # Beam searches that don't fit even with a replica to themselves. Their owner must end them.
        self.too_large: list[Sequence] = []
        self._was_prefill = False

    @property
    def decoding(self) -> list[Sequence]:
        """The sequences that the next decode step is for."""
        return [sequence for sequence in self.running if sequence.can_decode]

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Forget a sequence, waiting or running, and give back its memory."""
        if sequence.replica is None:
            self.waiting.remove(sequence)
            return
        self.running.remove(sequence)
        self.replace_beams(sequence, {})
        self.memories[sequence.replica].retire(sequence)
        sequence.replica = None

    def replace_beams(self, search: Sequence, parents: dict[Sequence, Sequence]) -> None:
        """Give a search new beams, each with a share of the memory of the one that it continues."""
        memory = self._memory_of(search)
        for beam, parent in parents.items():
            memory.share(parent, beam)
        if parents and not search.beams:  # they take over what the prompt has
            memory.drop(search)
            search.computed = search.prompt_length
        for beam in search.beams:
            memory.drop(beam)
            beam.pending = 0  # so that whatever a queued step offers for it is ignored
        search.beams = list(parents)

    def preempt(self, sequence: Sequence) -> None:
        """Take its memory away. It computes its text again before any newer sequence starts."""
        self.remove(sequence)
        if sequence.is_search:
            sequence.forget_cache()
        self.waiting.appendleft(sequence)
        self.preemptions += 1

    def next_step(self, propose: ProposeDrafts | None = None, multi_step: int = 0) -> Step | None:
        """Plan a step, or return None if there is no work.

        Sequences count as advanced by it at once, except by drafts, which may yet be rejected.
        After a step with drafts or `multi_step`, append its tokens before planning another.

        Args:
            propose: Gives a sequence's drafts: guesses at its next tokens, for the step to check.
            multi_step: If not 0, the only sequence that is decoding gets up to this many tokens.
        """
        for memory in self.memories:
            memory.begin_step()

        if self._was_prefill:
            self._was_prefill = False
            return self._plan_decode(propose, multi_step) or self._plan_prefill()
        return self._plan_prefill() or self._plan_decode(propose, multi_step)

    def decode_step(self, spans: list[Span], *, in_order: bool = False) -> Step:
        """The smallest decode step that has a row for each of `spans`, which are of one token."""
        rows = self._rows_by_replica(spans, width=1)
        needed = max(map(len, rows))
        count = next(count for count in self.shapes.decodes if count >= needed)
        return Step(_padded(rows, count), width=1, in_order=in_order)

    # Decoding

    def _plan_decode(self, propose: ProposeDrafts | None, multi_step: int) -> Step | None:
        """A row for each decoding sequence's newest token, and one for each of its drafts."""
        if multi_step:
            return self._plan_multi_step(multi_step)
        sequences = [sequence for sequence in self.decoding if self._reserve_or_preempt(sequence)]
        if not sequences:
            return None
        if propose is not None:
            self._assign_drafts(sequences, propose)
        rows = [row for sequence in sequences for row in sequence.rows]
        spans = []
        for sequence in rows:
            memory = self._memory_of(sequence)
            for position in range(sequence.computed, sequence.length + len(sequence.drafts)):
                spans.append(memory.span(sequence, position, position + 1))
            sequence.computed += 1
            sequence.pending += 1
        has_drafts = len(spans) > len(rows)
        page_copies = tuple(_page_copy(row, row.pages_to_copy) for row in rows if row.pages_to_copy)
        return self.decode_step(spans, in_order=has_drafts)._replace(page_copies=page_copies)

    def _assign_drafts(self, sequences: list[Sequence], propose: ProposeDrafts) -> None:
        """The sequences on a replica share its spare rows equally."""
        sequences_on_replica = Counter(row.replica for each in sequences for row in each.rows)
        for sequence in sequences:
            drafts = propose(sequence)
            if not drafts:
                continue
            memory = self._memory_of(sequence)
            rows_on_replica = min(self.shapes.decodes[-1], memory.spans_left)
            rows = rows_on_replica // sequences_on_replica[sequence.replica]
            rows = min(rows, sequence.max_length - sequence.length)
            drafts = drafts[: rows - 1]  # its first row is for its newest token
            if drafts and memory.reserve(sequence, sequence.length + len(drafts)):
                sequence.drafts = drafts

    def _plan_multi_step(self, max_tokens: int) -> Step | None:
        (sequence,) = self.decoding
        if not self._reserve_or_preempt(sequence):
            return None
        memory = self._memory_of(sequence)
        start = sequence.computed
        count = min(max_tokens, sequence.max_length - sequence.length)
        if not memory.reserve(sequence, start + count):
            count = 1  # whose page is reserved already
        rows = memory.span(sequence, start, start + count).in_rows_of(1)
        sequence.computed += count
        sequence.pending += count
        return Step(_padded([rows], MULTI_STEP_ROWS), width=1, is_multi_step=True)

    def _reserve_or_preempt(self, sequence: Sequence) -> bool:
        """Find a page for a sequence's next token, by preempting the newest on its replica.

        Returns False if the sequence is preempted itself, now or by an earlier call.
        """
        while sequence.replica is not None:
            memory = self.memories[sequence.replica]
            if all(memory.reserve(row, row.length) for row in sequence.rows):
                return True
            neighbours = [other for other in self.running if other.replica == sequence.replica]
            if sequence.is_search and neighbours == [sequence]:
                self.too_large.append(sequence)
            self.preempt(neighbours[-1])
        return False

    # Prefilling

    def _plan_prefill(self) -> Step | None:
        """Go on with the prompts that have begun, and then start waiting ones while they fit."""
        # Fill the largest shape, and afterwards take the smallest that holds the result.
        prefill = _PrefillPlan(len(self.memories), self.shapes.prefills[-1].rows)
        for sequence in self.running:
            if sequence.computed < sequence.length and not sequence.is_decoding:
                self._add_chunk(prefill, sequence)
        while self.waiting and self._admit(prefill, self.waiting[0]):
            sequence = self.waiting.popleft()
            self.running.append(sequence)
            self._add_chunk(prefill, sequence)
        if not prefill.spans:
            if not self.running and self.waiting and self.waiting[0].is_search:
                self.too_large.append(self.waiting[0])
            return None
        self._was_prefill = True

        page_copies, to_encode = tuple(prefill.page_copies), tuple(prefill.to_encode)
        fits_a_decode = len(prefill.spans) <= self.shapes.decodes[-1]
        if fits_a_decode and all(map(_is_last_token, prefill.spans)):
            # As when the cache has the whole prompt. A prefill's rows would be nearly all padding.
            step = self.decode_step(prefill.spans, in_order=True)
            return step._replace(page_copies=page_copies, to_encode=to_encode)
        for shape in self.shapes.all_prefills:
            rows = self._rows_by_replica(prefill.spans, shape.width)
            if max(map(len, rows)) <= shape.rows:
                break
        return Step(
            _padded(rows, shape.rows),
            shape.width,
            page_copies,
            in_order=True,
            sees_ahead=any(span.sees_ahead for span in prefill.spans),
            to_encode=to_encode,
        )

    def _add_chunk(self, prefill: _PrefillPlan, sequence: Sequence) -> None:
        """Add as much of a sequence's text as fits the rows that are left on its replica."""
        memory = self._memory_of(sequence)
        replica = sequence.replica
        assert replica is not None
        width = self.shapes.prefills[-1].width
        stops = self._chunk_stops(sequence, prefill.rows_left[replica])[: memory.spans_left]
        if not stops or not memory.reserve(sequence, stops[-1]):
            # Close the replica for this step, or newer prompts would take the pages it waits for.
            prefill.rows_left[replica] = 0
            return
        for stop in stops:
            prefill.spans.append(memory.span(sequence, sequence.computed, stop))
            prefill.rows_left[replica] -= _rows_for(stop - sequence.computed, width)
            sequence.computed = stop
        is_last_chunk = sequence.computed == len(sequence.tokens)
        sequence.pending = 1 if is_last_chunk else 0  # the last chunk samples a token
        memory.publish(sequence)  # even the later rows of this step can share these pages
        if not is_last_chunk or prefill.rows_left[replica] < 0:
            prefill.rows_left[replica] = 0  # any rows that a picture has left are closed too

    def _chunk_stops(self, sequence: Sequence, rows: int) -> list[int]:
        """Where the spans of a sequence's next chunk end, if its replica has `rows` rows left."""
        largest = self.shapes.prefills[-1]
        if rows == largest.rows:
            for run in sequence.request.prompt.bidirectional_runs:
                if run.start == sequence.computed and len(run) > largest.tokens:
                    return [run.stop]
        return _span_stops(sequence, rows, largest.width)

    def _admit(self, prefill: _PrefillPlan, sequence: Sequence) -> bool:
        """Start a waiting sequence on the best replica that has room. Returns whether one had."""
        if sequence.pending:  # it was preempted, and the host has yet to read its newest token
            return False
        if len(self.running) >= self.batch_size or sequence in self.too_large:
            return False
        loads = Counter(other.replica for other in self.running)
        max_load = self.batch_size / len(self.memories)
        rows = Counter(other.replica for other in self.running for _ in range(other.max_rows))
        prefixes = {
            replica: memory.lookup(sequence)
            for replica, memory in enumerate(self.memories)
            if prefill.rows_left[replica]
            and loads[replica] < max_load
            and rows[replica] + sequence.max_rows <= self.shapes.decodes[-1]
        }

        def work(replica: int) -> int:
            """In tokens: a chunk for each running sequence, less what is cached of the new one."""
            cached = _cached_tokens(sequence, prefixes[replica])
            return loads[replica] * self.shapes.chunk - cached

        chunk = max([self.shapes.chunk, *map(len, sequence.request.prompt.bidirectional_runs)])
        for replica in sorted(prefixes, key=work):
            memory, prefix = self.memories[replica], prefixes[replica]
            # Leave a spare page for each sequence there, or their next tokens would preempt it.
            if memory.admit(sequence, prefix, chunk, spare=rows[replica]):
                self._start(prefill, sequence, replica, prefix)
                return True
        return False

    def _start(
        self, prefill: _PrefillPlan, sequence: Sequence, replica: int, prefix: Prefix
    ) -> None:
        sequence.replica = replica
        if sequence.cached_tokens is None:  # report its first start, and none after a preemption
            sequence.cached_tokens = _cached_tokens(sequence, prefix)
        if sequence.request.prompt.source is not None and not prefix.source_pages:
            prefill.to_encode.append(sequence)
        if prefix.partial_page:  # it will write to that page, so it needs its own
            self.memories[replica].reserve(sequence, prefix.length)
            prefill.page_copies.append(_page_copy(sequence, prefix.partial_page))

    def _memory_of(self, sequence: Sequence) -> PageMemory:
        assert sequence.replica is not None
        return self.memories[sequence.replica]

    def _rows_by_replica(self, spans: list[Span], width: int) -> list[list[Span]]:
        rows: list[list[Span]] = [[] for _ in self.memories]
        for span in spans:
            assert span.sequence.replica is not None
            rows[span.sequence.replica] += span.in_rows_of(width)
        return rows


def _cached_tokens(sequence: Sequence, prefix: Prefix) -> int:
    """Of what its user gave as the prompt, which for an encoder-decoder is the source."""
    prompt = sequence.request.prompt
    if prompt.source is None:
        return prefix.length
    return prompt.source_length if prefix.source_pages else 0


def _page_copy(sequence: Sequence, sources: dict[int, int]) -> PageCopy:
    """To its last page in each window."""
    assert sequence.replica is not None
    targets = {window: pages[-1] for window, pages in sequence.pages.items()}
    return PageCopy(sequence.replica, sources, targets)


def _is_last_token(span: Span) -> bool:
    """Whether it is one token that follows others or a source, so that a decode step can run it."""
    prompt = span.sequence.request.prompt
    follows = span.start > 0 or prompt.source is not None
    return follows and span.start == len(span.sequence.tokens) - 1 and not prompt.images


def _span_stops(sequence: Sequence, rows: int, width: int) -> list[int]:
    """Those of a usual chunk, which may have `rows` rows of `width`.

    Usually there is one span. But a snapshot of recurrent state can be taken only at the end of a
    row, so each one ends a span.
    """
    stops = []
    start = sequence.computed
    for boundary in (*sequence.snapshot_lengths, len(sequence.tokens)):
        stop = sequence.request.prompt.last_cut(min(boundary, start + rows * width))
        if stop > start:
            stops.append(stop)
            rows -= _rows_for(stop - start, width)
            start = stop
    return stops


def _rows_for(tokens: int, width: int) -> int:
    return -(-tokens // width)


def _padded(rows_by_replica: list[list[Span]], count: int) -> list[Span | None]:
    """Each replica's rows in turn, filled up to `count` with None."""
    padded: list[Span | None] = []
    for rows in rows_by_replica:
        padded += rows
        padded += [None] * (count - len(rows))
    return padded
