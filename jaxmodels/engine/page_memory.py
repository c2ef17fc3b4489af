"""The bookkeeping of one replica's cache: which pages hold each sequence's tokens.

Layers that have the same window share a pool of pages, and give back those that fall out of it.
A full page is published under the text that leads up to it, where `lookup` finds it for any later
sequence that begins alike. That is the prefix cache.

The scheduler calls `lookup` and `admit` to start a sequence, `reserve` and `span` to advance it,
and `retire` when it ends or is preempted. The books are always as they will be once the queued
steps have run. The device runs those in order, so whatever is given back can be reused at once.
"""

import sys
from collections.abc import Mapping
from typing import NamedTuple

from jaxmodels.engine.prefix_pool import PrefixPool, Tokens, digest
from jaxmodels.engine.schedule import Span
from jaxmodels.engine.sequence import Sequence
from jaxmodels.layers.state.paged import NO_WINDOW, PoolSpec


class Prefix(NamedTuple):
    """The start of a sequence that the cache holds, so that it needn't be computed."""

    length: int
    full_pages: dict[int, list[int]]  # by window: the last of them, as many as it sees
    partial_page: dict[int, int]  # by window: one that begins with the rest, and must be copied
    # Only for a model that has per-sequence state.
    state_slot: int | None = None  # the snapshot from which it goes on
    paged_length: int = 0  # how far the pages match, which may be past that snapshot
    source_pages: tuple[int, ...] = ()  # for an encoder-decoder: all of the source's, or none


class PageMemory:
    """For a model whose state is all per token. `sizes` has the number of pages for each window."""

    def __init__(self, sizes: Mapping[int, int], page_size: int, *, prefix_cache: bool) -> None:
        self.pools = {window: PrefixPool(size) for window, size in sizes.items()}
        self.page_size = page_size
        self.prefix_cache = prefix_cache
        # Pages that the step being planned fills. It can read them, but copies come before it.
        self._unwritten: dict[int, set[int]] = {window: set() for window in sizes}

    def grow(self, spec: PoolSpec) -> None:
        for window, size in spec.pages:
            self.pools[window].grow(size)

    def begin_step(self) -> None:
        for pages in self._unwritten.values():
            pages.clear()

    def lookup(self, sequence: Sequence) -> Prefix:
        """The longest cached prefix. It never has the last token, whose logits are needed."""
        may_reuse = self.prefix_cache and sequence.reuses_prefix
        prefix = self._paged_prefix(sequence, len(sequence.tokens) - 1 if may_reuse else 0)
        while (cut := sequence.request.prompt.last_cut(prefix.length)) < prefix.length:
            prefix = self._paged_prefix(sequence, cut)  # a picture is computed whole or not at all
        return prefix

    def admit(self, sequence: Sequence, prefix: Prefix, chunk: int, spare: int) -> bool:
        """Start it after `prefix`, if its prompt fits in chunks with `spare` pages left over."""
        sequence.computed = prefix.length
        sequence.published_pages = prefix.length // self.page_size
        for window, pool in self.pools.items():
            sequence.pages[window] = [pool.share(page) for page in prefix.full_pages[window]]
            sequence.first_page[window] = sequence.published_pages - len(sequence.pages[window])

        def fits(window: int) -> bool:
            needed = self._missing_pages(sequence, window, sequence.length)
            if window != NO_WINDOW:
                held = len(sequence.pages[window])
                needed = min(needed, window_pages(window, chunk, self.page_size) - held)
            return needed + spare <= self.pools[window].free

        if all(map(fits, self.pools)):
            return True
        self._release_pages(sequence)
        return False

    def reserve(self, sequence: Sequence, length: int) -> bool:
        """Get the pages for its tokens up to `length`, if there are enough."""
        self.publish(sequence)
        for window, pages in sequence.pages.items():
            while sequence.first_page[window] < self._first_seen_page(window, sequence.computed):
                self.pools[window].release(pages.pop(0))
                sequence.first_page[window] += 1
        missing = {window: self._missing_pages(sequence, window, length) for window in self.pools}
        must_copy = self._shares_unfilled_page(sequence)
        if any(missing[window] + must_copy > pool.free for window, pool in self.pools.items()):
            return False
        for window, pool in self.pools.items():
            pages = sequence.pages[window]
            if must_copy:
                sequence.pages_to_copy[window] = pages[-1]
                pool.release(pages.pop())
            pages += [pool.take() for _ in range(missing[window] + must_copy)]
        return True

    def share(self, parent: Sequence, beam: Sequence) -> None:
        """Give a new beam all that `parent` has computed. `reserve` copies a page if it must."""
        beam.first_page, beam.pages_to_copy = dict(parent.first_page), {}
        beam.pages = {
            window: [self.pools[window].share(page) for page in pages]
            for window, pages in parent.pages.items()
        }

    def drop(self, beam: Sequence) -> None:
        """Give back a beam's share. Its last page isn't offered: others may go on writing to it."""
        self._release_pages(beam)

    @property
    def spans_left(self) -> int:
        """How many more times `span` may be called for this step."""
        return sys.maxsize

    def span(self, sequence: Sequence, start: int, stop: int) -> Span:
        """The work of computing these tokens, whose pages are reserved."""
        return Span(sequence, start, stop)

    def publish(self, sequence: Sequence) -> None:
        """Offer its full pages to other sequences."""
        self._publish_pages(sequence, sequence.known_computed // self.page_size)

    def retire(self, sequence: Sequence) -> None:
        """Offer all that it has computed, its last page too, and give everything back."""
        self._publish_pages(sequence, -(-sequence.known_computed // self.page_size))
        self._release_pages(sequence)

    def _shares_unfilled_page(self, sequence: Sequence) -> bool:
        """Whether it is a beam whose next token would go where another's does."""
        if sequence.root is sequence or sequence.computed % self.page_size == 0:
            return False
        return self.pools[NO_WINDOW].is_shared(sequence.pages[NO_WINDOW][-1])

    def _publish_pages(self, sequence: Sequence, count: int) -> None:
        if not self.prefix_cache:
            return
        for index in range(sequence.published_pages, count):
            prefix, tokens = self._page_contents(sequence, index, sequence.known_computed)
            for window, pages in sequence.pages.items():
                page = pages[index - sequence.first_page[window]]
                self._offer(self.pools[window], page, prefix, tokens)
                self._unwritten[window].add(page)
        sequence.published_pages = count

    def _offer(self, pool: PrefixPool, entry: int, prefix: bytes, tokens: Tokens) -> None:
        pool.publish(entry, prefix, tokens)

    def _release_pages(self, sequence: Sequence) -> None:
        for window, pages in sequence.pages.items():
            for page in reversed(pages):  # so that a prefix outlasts what follows it
                self.pools[window].release(page)
        sequence.pages = {}
        sequence.computed = 0

    def _paged_prefix(self, sequence: Sequence, limit: int) -> Prefix:
        """The longest prefix, of up to `limit` tokens, after which every layer has what it sees."""
        best = Prefix(0, {window: [] for window in self.pools}, {})
        # For each window, the pages that have matched since the last that didn't.
        matched: dict[int, list[int]] = {window: [] for window in self.pools}
        for index in range(limit // self.page_size + 1):
            prefix, tokens = self._page_contents(sequence, index, limit)
            pages = {window: pool.find(prefix, tokens) for window, pool in self.pools.items()}
            if len(tokens) < self.page_size or None in pages.values():
                best = self._prefix_ending_in(index, prefix, tokens, matched) or best
            if pages[NO_WINDOW] is None:
                break
            for window, page in pages.items():
                if page is None:  # a sliding layer can do without it, further on
                    matched[window].clear()
                else:
                    matched[window].append(page)
        return best

    def _prefix_ending_in(
        self, index: int, prefix: bytes, tokens: Tokens, matched: dict[int, list[int]]
    ) -> Prefix | None:
        """The one that ends within page `index`, or None if a layer lacks a page that it sees."""
        closest = {
            window: pool.closest(prefix, tokens, self._unwritten[window])
            for window, pool in self.pools.items()
        }
        in_last_page = min(self.page_size - 1, *(match.length for match in closest.values()))
        length = index * self.page_size + in_last_page
        full_pages = {}
        for window, pages in matched.items():
            seen = index - self._first_seen_page(window, length)
            if seen > len(pages):
                return None
            full_pages[window] = pages[len(pages) - seen :]
        if not in_last_page:
            return Prefix(length, full_pages, {})
        partial_page = {window: match.entry for window, match in closest.items()}
        return Prefix(length, full_pages, partial_page)

    def _missing_pages(self, sequence: Sequence, window: int, length: int) -> int:
        covered = sequence.first_page[window] + len(sequence.pages[window])
        return -(-length // self.page_size) - covered

    def _first_seen_page(self, window: int, position: int) -> int:
        """The first page that the token at `position` attends to."""
        if window == NO_WINDOW:
            return 0
        return max(position - window + 1, 0) // self.page_size

    def _page_contents(self, sequence: Sequence, index: int, stop: int) -> tuple[bytes, Tokens]:
        """The digest of all that comes before page `index`, and its tokens before `stop`."""
        size, digests = self.page_size, sequence.digests
        if not digests:
            digests.append(digest(sequence.salt, ()))
        for start in range((len(digests) - 1) * size, index * size, size):
            digests.append(digest(digests[-1], tuple(sequence.tokens[start : start + size])))
        tokens = sequence.tokens[index * size : min((index + 1) * size, stop)]
        return digests[index], tuple(tokens)


def window_pages(window: int, chunk: int, page_size: int) -> int:
    """The most that a sequence needs in a sliding layer, if it advances by up to `chunk` tokens."""
    return -(-(window + chunk) // page_size) + 1
