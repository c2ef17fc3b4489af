"""Which entries of a cache are in use, and which hold something that another request could reuse.

An entry is a page of keys and values, or a slot of per-sequence state. Its contents are named by
the text that they were computed from: a digest of all the earlier pages, and the tokens since.
"""

import hashlib
from collections import OrderedDict
from collections.abc import Container, Iterable
from itertools import islice, takewhile
from operator import eq
from typing import NamedTuple

Token = int | bytes  # an id, or for a token of an image that image's fingerprint
Tokens = tuple[Token, ...]

_PARTIAL_CANDIDATES = 32  # thousands of pages may follow a popular prefix


def digest(prefix: bytes, tokens: Tokens) -> bytes:
    """A name for these tokens together with all those that `prefix` names."""
    return hashlib.blake2b(prefix + repr(tokens).encode(), digest_size=16).digest()


class Match(NamedTuple):
    length: int  # how many of the wanted tokens the entry begins with
    entry: int


class PrefixPool:
    """Counts the users of each of `size` numbered entries.

    An entry that nobody uses keeps its contents until it is taken again. Empty entries are taken
    first, and then the one that has been unused for longest.
    """

    def __init__(self, size: int) -> None:
        self._users: list[int] = []
        self._unused: OrderedDict[int, None] = OrderedDict()  # in the order in which to take them
        self._published: dict[bytes, dict[Tokens, int]] = {}  # by prefix, and then by tokens
        self._contents: dict[int, tuple[bytes, Tokens]] = {}  # the inverse
        self.grow(size)

    @property
    def size(self) -> int:
        return len(self._users)

    @property
    def free(self) -> int:
        return len(self._unused)

    def grow(self, size: int) -> None:
        for entry in range(self.size, size):
            self._users.append(1)
            self.release(entry)

    def take(self) -> int:
        """An entry to write to."""
        entry = next(iter(self._unused))
        self._forget(entry)
        return self.share(entry)

    def share(self, entry: int) -> int:
        self._users[entry] += 1
        self._unused.pop(entry, None)
        return entry

    def release(self, entry: int) -> None:
        self._users[entry] -= 1
        if not self._users[entry]:
            self._unused[entry] = None
            self._unused.move_to_end(entry, last=entry in self._contents)

    def is_shared(self, entry: int) -> bool:
        return self._users[entry] > 1

    def is_published(self, entry: int) -> bool:
        """Whether others may read it, so that it must not be overwritten."""
        return entry in self._contents

    def publish(self, entry: int, prefix: bytes, tokens: Tokens) -> None:
        """Offer `entry` to others, unless one with the same contents is on offer already."""
        siblings = self._published.setdefault(prefix, {})
        if tokens not in siblings:
            siblings[tokens] = entry
            self._contents[entry] = prefix, tokens

    def evict(self, prefix: bytes, tokens: Tokens) -> None:
        """Empty the entry that has these contents, if there is one and nobody uses it."""
        entry = self.find(prefix, tokens)
        if entry is not None and entry in self._unused:
            self._forget(entry)
            self._unused.move_to_end(entry, last=False)

    def find(self, prefix: bytes, tokens: Tokens) -> int | None:
        return self._published.get(prefix, {}).get(tokens)

    def published_after(self, prefix: bytes) -> Iterable[tuple[Tokens, int]]:
        """The entries that follow `prefix`, each after its tokens."""
        return self._published.get(prefix, {}).items()

    def closest(self, prefix: bytes, tokens: Tokens, excluded: Container[int]) -> Match:
        """Of the recent entries after `prefix`, the one that begins with the most of `tokens`."""
        recent = islice(reversed(self._published.get(prefix, {}).items()), _PARTIAL_CANDIDATES)
        matches = (
            Match(_common_length(held, tokens), entry)
            for held, entry in recent
            if entry not in excluded
        )
        return max(matches, default=Match(0, 0))

    def _forget(self, entry: int) -> None:
        if entry not in self._contents:
            return
        prefix, tokens = self._contents.pop(entry)
        del self._published[prefix][tokens]
        if not self._published[prefix]:
            del self._published[prefix]


def _common_length(first: Tokens, second: Tokens) -> int:
    return sum(takewhile(bool, map(eq, first, second)))
