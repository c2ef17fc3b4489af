"""Which pages of a cache are in use, and which hold a prefix that another request could use."""

import hashlib
from collections import OrderedDict
from collections.abc import Container, Hashable
from itertools import islice, takewhile
from operator import eq

Tokens = tuple[Hashable, ...]
_PARTIAL_CANDIDATES = 32  # thousands of pages may follow a popular prefix


def digest(prefix: bytes, tokens: Tokens) -> bytes:
    """Names a page's tokens together with all before them."""
    return hashlib.blake2b(prefix + repr(tokens).encode(), digest_size=16).digest()


class PagePool:
    """A page that nobody uses keeps its contents until it is needed. The oldest goes first."""

    def __init__(self, size: int) -> None:
        self._users: list[int] = []
        self._unused: OrderedDict[int, None] = OrderedDict()
        self._after: dict[bytes, dict[Tokens, int]] = {}  # the pages that follow each prefix
        self._contents: dict[int, tuple[bytes, Tokens]] = {}
        self.grow(size)

    @property
    def size(self) -> int:
        return len(self._users)

    @property
    def free(self) -> int:
        return len(self._unused)

    def grow(self, size: int) -> None:
        for page in range(self.size, size):
            self._users.append(1)
            self.release(page)

    def take(self) -> int:
        """A page to write to."""
        page = next(iter(self._unused))
        self._forget(page)
        return self.share(page)

    def share(self, page: int) -> int:
        self._users[page] += 1
        self._unused.pop(page, None)
        return page

    def release(self, page: int) -> None:
        self._users[page] -= 1
        if not self._users[page]:
            self._unused[page] = None
            self._unused.move_to_end(page, last=page in self._contents)

    def publish(self, page: int, prefix: bytes, tokens: Tokens) -> None:
        """Record that `page` holds these tokens, after those that `prefix` names."""
        if tokens not in self._after.setdefault(prefix, {}):
            self._after[prefix][tokens], self._contents[page] = page, (prefix, tokens)

    def find(self, prefix: bytes, tokens: Tokens) -> int | None:
        return self._after.get(prefix, {}).get(tokens)

    def closest(self, prefix: bytes, tokens: Tokens, excluded: Container[int]) -> tuple[int, int]:
        """The most of `tokens` with which a recent page after `prefix` begins, and that page."""
        recent = islice(reversed(self._after.get(prefix, {}).items()), _PARTIAL_CANDIDATES)
        matches = (
            (sum(takewhile(bool, map(eq, held, tokens))), page)
            for held, page in recent
            if page not in excluded
        )
        return max(matches, default=(0, 0))

    def _forget(self, page: int) -> None:
        if page in self._contents:
            prefix, tokens = self._contents.pop(page)
            del self._after[prefix][tokens]
            if not self._after[prefix]:
                del self._after[prefix]
