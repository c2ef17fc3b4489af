"""The bookkeeping of one replica's cache, for a model that has per-sequence state.

Such a state can't be cut back to an earlier token as pages can, so it is kept in slots. Each span
reads the state from one slot and writes the next to another, or to the same one if nothing else
needs the old state. No state is ever copied:

- Each draft writes a slot of its own. The sequence goes on from that of the last draft that was
  accepted, and the others are given back.
- A snapshot is a slot that is published, as a page is. The prefix cache restarts only from these.

A sequence leaves snapshots where a later prompt is likely to part from it: where it parted from an
earlier text, as at the end of a system prompt; near the end of its prompt; and after its answer.
"""

from collections.abc import Iterator, Mapping

from jaxmodels.engine.page_memory import PageMemory, Prefix
from jaxmodels.engine.prefix_pool import PrefixPool, Tokens
from jaxmodels.engine.schedule import Span
from jaxmodels.engine.sequence import Sequence
from jaxmodels.layers.state.paged import PoolSpec

SLOTS_PER_SEQUENCE = 2  # a source and a target, so that every running sequence can always advance
# A chat template may end a prompt with a few tokens that it leaves out of earlier turns.
_GENERATION_PROMPT_TOKENS = 8


class RecurrentMemory(PageMemory):
    """Pages, and `state_slots` slots. A model without attention has pages too, for its ids."""

    def __init__(
        self, sizes: Mapping[int, int], page_size: int, state_slots: int, *, prefix_cache: bool
    ) -> None:
        super().__init__(sizes, page_size, prefix_cache=prefix_cache)
        self.slots = PrefixPool(state_slots)
        self._running: list[Sequence] = []

    def grow(self, spec: PoolSpec) -> None:
        super().grow(spec)
        self.slots.grow(spec.state_slots)

    def begin_step(self) -> None:
        """Give back the last step's sources, and the slots of its rejected drafts.

        They were held until now so that no row of that step could write what another reads. A
        draft model depends on that, since it runs the rows one at a time and then all again.
        """
        super().begin_step()
        for sequence in self._running:
            if len(sequence.state_slots) > 1:
                self._release_slots(sequence, keep=sequence.computed)

    def lookup(self, sequence: Sequence) -> Prefix:
        """The longest prefix for which the cache has both the pages and a snapshot."""
        paged_length = super().lookup(sequence).length
        for length, slot in sorted(self._snapshots(sequence, paged_length), reverse=True):
            prefix = self._paged_prefix(sequence, length)
            if prefix.length == length:
                return prefix._replace(state_slot=slot, paged_length=paged_length)
        return self._paged_prefix(sequence, 0)._replace(paged_length=paged_length)

    def admit(self, sequence: Sequence, prefix: Prefix, chunk: int, spare: int) -> bool:
        rows = sum(each.max_rows for each in (*self._running, sequence))
        if rows * SLOTS_PER_SEQUENCE > self.slots.size or self.slots.free < SLOTS_PER_SEQUENCE:
            return False
        if not super().admit(sequence, prefix, chunk, spare):
            return False
        self._running.append(sequence)
        if prefix.state_slot is not None:
            sequence.state_slots[prefix.length] = self.slots.share(prefix.state_slot)
        sequence.snapshot_lengths = self._snapshot_lengths(sequence, prefix)
        return True

    @property
    def spans_left(self) -> int:
        return self.slots.free

    def span(self, sequence: Sequence, start: int, stop: int) -> Span:
        source = sequence.state_slots.get(start)
        if source is None:  # the start of a text, where the device puts zeros for what it reads
            source = target = self.slots.take()
        elif sequence.drafts or self.slots.is_published(source) or self.slots.is_shared(source):
            target = self.slots.take()
        else:
            target = sequence.state_slots.pop(start)
        sequence.state_slots[stop] = target
        if stop in sequence.snapshot_lengths:
            self._publish_snapshot(sequence, stop)
        return Span(sequence, start, stop, source, target)

    def share(self, parent: Sequence, beam: Sequence) -> None:
        super().share(parent, beam)
        beam.state_slots = {parent.computed: self.slots.share(parent.state_slots[parent.computed])}

    def drop(self, beam: Sequence) -> None:
        self._release_slots(beam)
        super().drop(beam)

    def retire(self, sequence: Sequence) -> None:
        # After a multi-step decode, the state may have seen tokens that the text doesn't have.
        is_known = sequence.computed == sequence.known_computed
        if self.prefix_cache and is_known and sequence.computed in sequence.state_slots:
            self._publish_snapshot(sequence, sequence.computed)
        self._release_slots(sequence)
        self._running.remove(sequence)
        super().retire(sequence)

    def _snapshot_lengths(self, sequence: Sequence, prefix: Prefix) -> list[int]:
        """After how many tokens to take snapshots during its prefill.

        They are at the ends of pages, which others can share while the sequence still runs.
        """
        if not self.prefix_cache:
            return []
        is_chat = sequence.request.prompt.chat is not None
        near_the_end = sequence.prompt_length - (_GENERATION_PROMPT_TOKENS if is_chat else 1)
        lengths = {n - n % self.page_size for n in (prefix.paged_length, near_the_end)}
        return sorted(length for length in lengths if length > prefix.length)

    def _snapshots(self, sequence: Sequence, limit: int) -> Iterator[tuple[int, int]]:
        """The length and the slot of each snapshot within its first `limit` tokens."""
        for index in range(limit // self.page_size + 1):
            prefix, tokens = self._page_contents(sequence, index, limit)
            for snapshot_tokens, slot in self.slots.published_after(prefix):
                if snapshot_tokens == tokens[: len(snapshot_tokens)]:
                    yield index * self.page_size + len(snapshot_tokens), slot

    def _publish_snapshot(self, sequence: Sequence, length: int) -> None:
        prefix, tokens = self._page_contents(sequence, length // self.page_size, length)
        self._offer(self.slots, sequence.state_slots[length], prefix, tokens)

    def _offer(self, pool: PrefixPool, entry: int, prefix: bytes, tokens: Tokens) -> None:
        """In place of an older duplicate, which would be evicted first and leave a gap.

        Duplicates are common here: all that follows the last snapshot is computed again.
        """
        pool.evict(prefix, tokens)
        pool.publish(entry, prefix, tokens)

    def _release_slots(self, sequence: Sequence, keep: int | None = None) -> None:
        for length in list(sequence.state_slots):
            if length != keep:
                self.slots.release(sequence.state_slots.pop(length))
