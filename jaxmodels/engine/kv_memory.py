"""The bookkeeping of one data-parallel copy's cache: which pages hold each sequence's tokens.

Layers that have the same window share a pool, and give back the pages that fall out of it.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxmodels.engine.pages import PagePool, Tokens, digest


@dataclass(eq=False)
class Sequence:
    """One request, as far as scheduling goes."""

    tokens: list[Hashable]  # its prompt, and the new ones that the host has read
    end: int  # the most tokens that it can reach
    salt: bytes = b""  # whatever else its keys depend on, such as an adapter
    reuses_prefix: bool = True

    pending: int = 0  # tokens that a queued step chooses, and that the host has yet to read
    drafts: list[int] = field(default_factory=list)  # guesses at the next ones, which it checks
    computed: int = 0  # how many tokens the cache holds, once the queued steps have run
    cached: int | None = None  # how many it found there when it first ran
    copy: int | None = None  # where it runs, unless it is waiting
    pages: dict[int, list[int]] = field(default_factory=dict)  # by window, with its first at...
    first_page: dict[int, int] = field(default_factory=dict)  # ...this place in the sequence
    published: int = 0  # pages
    digests: list[bytes] = field(default_factory=list)  # of all that comes before each page

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def length(self) -> int:
        return len(self.tokens) + self.pending

    def append(self, token: int) -> None:
        """Take a pending token. If it was drafted, the same step has also chosen the next."""
        self.tokens.append(token)
        if self.drafts[:1] == [token]:
            self.drafts, self.computed = self.drafts[1:], self.computed + 1
        else:
            self.drafts, self.pending = [], self.pending - 1


class Prefix(NamedTuple):
    """The start of a sequence that the cache holds."""

    length: int
    whole: dict[int, list[int]]  # by window: the last of the full pages, as many as it sees
    partial: dict[int, int]  # by window: a page that begins with the rest, to be copied


class PageCopy(NamedTuple):
    sources: dict[int, int]  # by window
    targets: dict[int, int]


class KvMemory:
    """`sizes` has the pages for each window. A window of 0 sees everything."""

    def __init__(self, sizes: Mapping[int, int], page_size: int, *, prefix_cache: bool) -> None:
        self.pools = {window: PagePool(size) for window, size in sizes.items()}
        self.page_size, self.prefix_cache = page_size, prefix_cache
        # Pages that the step being planned fills. It can read them, but copies come before it.
        self.unwritten: dict[int, set[int]] = {window: set() for window in sizes}

    def begin_step(self) -> None:
        for pages in self.unwritten.values():
            pages.clear()

    def lookup(self, sequence: Sequence) -> Prefix:
        """All but its last token at most, since that one's logits are needed."""
        size, best = self.page_size, Prefix(0, {window: [] for window in self.pools}, {})
        runs: dict[int, list[int]] = {window: [] for window in self.pools}  # of pages with no gap
        usable = len(sequence.tokens) - 1 if self.prefix_cache and sequence.reuses_prefix else 0
        for index in range(usable // size + 1):
            prefix, tokens = self._page(sequence, index, usable)
            found = {w: pool.find(prefix, tokens) for w, pool in self.pools.items()}
            is_whole = len(tokens) == size and None not in found.values()
            near = {
                w: (0, 0) if is_whole else pool.closest(prefix, tokens, self.unwritten[w])
                for w, pool in self.pools.items()
            }
            count = min(min(count for count, _ in near.values()), size - 1)
            seen = {w: index - self._first_page(w, index * size + count) for w in runs}
            if not is_whole and all(len(runs[w]) >= seen[w] for w in runs):
                whole = {w: run[len(run) - seen[w] :] for w, run in runs.items()}
                partial = {w: page for w, (_, page) in near.items() if count}
                best = Prefix(index * size + count, whole, partial)
            if found[0] is None:
                break
            for window, page in found.items():
                runs[window] = [] if page is None else runs[window]
                runs[window] += [] if page is None else [page]
        return best

    def admit(self, sequence: Sequence, prefix: Prefix, chunk: int, spare: int) -> bool:
        """Start it after `prefix`, if its prompt fits in chunks with `spare` pages left over."""
        sequence.computed, sequence.published = prefix.length, prefix.length // self.page_size
        for window, pool in self.pools.items():
            sequence.pages[window] = list(map(pool.share, prefix.whole[window]))
            sequence.first_page[window] = sequence.published - len(prefix.whole[window])

        def fits(window: int) -> bool:
            needed = self._missing(sequence, window, sequence.length)
            if window:
                held = len(sequence.pages[window])
                needed = min(needed, window_pages(window, chunk, self.page_size) - held)
            return needed + spare <= self.pools[window].free

        if all(map(fits, self.pools)):
            return True
        self.release(sequence)
        return False

    def copy_partial(self, sequence: Sequence, prefix: Prefix) -> PageCopy:
        """Give a sequence that has just started its own copy of the page that it shares in part."""
        self.reserve(sequence, prefix.length)
        return PageCopy(prefix.partial, {w: pages[-1] for w, pages in sequence.pages.items()})

    def reserve(self, sequence: Sequence, length: int) -> bool:
        """Get the pages for its tokens up to `length`, if there are enough."""
        self.publish(sequence)
        for window, pages in sequence.pages.items():
            while sequence.first_page[window] < self._first_page(window, sequence.computed):
                self.pools[window].release(pages.pop(0))
                sequence.first_page[window] += 1
        missing = {window: self._missing(sequence, window, length) for window in self.pools}
        if any(missing[window] > pool.free for window, pool in self.pools.items()):
            return False
        for window, pool in self.pools.items():
            sequence.pages[window] += [pool.take() for _ in range(missing[window])]
        return True

    def publish(self, sequence: Sequence, *, partial: bool = False) -> None:
        """Offer its full pages to others, and with `partial` its last one too."""
        known = min(sequence.computed, len(sequence.tokens))
        count = -(-known // self.page_size) if partial else known // self.page_size
        for index in range(sequence.published, count if self.prefix_cache else 0):
            for window, pool in self.pools.items():
                page = sequence.pages[window][index - sequence.first_page[window]]
                pool.publish(page, *self._page(sequence, index, known))
                self.unwritten[window].add(page)
        sequence.published = count

    def release(self, sequence: Sequence) -> None:
        for window, pages in sequence.pages.items():
            for page in reversed(pages):  # so that a prefix outlasts what follows it
                self.pools[window].release(page)
        sequence.pages, sequence.computed, sequence.copy = {}, 0, None

    def _missing(self, sequence: Sequence, window: int, length: int) -> int:
        held = sequence.first_page[window] + len(sequence.pages[window])
        return -(-length // self.page_size) - held

    def _first_page(self, window: int, position: int) -> int:
        """The first that the token at `position` sees."""
        return max(position - window + 1, 0) // self.page_size if window else 0

    def _page(self, sequence: Sequence, index: int, stop: int) -> tuple[bytes, Tokens]:
        """The name of all that comes before a page, and its own tokens before `stop`."""
        size, digests, tokens = self.page_size, sequence.digests, sequence.tokens
        digests += [] if digests else [digest(sequence.salt, ())]
        for start in range((len(digests) - 1) * size, index * size, size):
            digests.append(digest(digests[-1], tuple(tokens[start : start + size])))
        return digests[index], tuple(tokens[index * size : min((index + 1) * size, stop)])


def window_pages(window: int, chunk: int, page_size: int) -> int:
    """The most that a sequence needs in a sliding layer, if it advances by up to `chunk` tokens."""
    return -(-(window + chunk) // page_size) + 1
