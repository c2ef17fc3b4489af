"""Which keys each query sees, described without an array of queries by keys.

A token's *slot* is the number of real tokens before it, so padding takes up none. Whatever a model
asks for (causality, a window, chunks, packed documents, bidirectional spans), a query sees one
unbroken range of slots. `key_ranges` works those out, and the kernels only compare with them.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, Shaped

from jaxmodels.pytrees import tuple_pytree

# What a hidden key's score gets. It is finite, so that a query that sees nothing gives no NaN.
MASKED = -1e30
NO_SLOT = -1  # the slot of a key that is padding, which is in no query's range


@tuple_pytree()
class TokenSlots(NamedTuple):
    """Where a call's tokens stand in their texts."""

    token_mask: Bool[Array, "batch seq"]  # false for padding
    slots: Int[Array, "batch seq"]  # how many real tokens come before each, cached ones included
    # In a packed row, each run of equal numbers is a document, and sees no other.
    documents: Int[Array, "batch seq"] | None = None
    # How many later tokens each sees too: the rest of its bidirectional span, such as a picture.
    # In an engine's step, those may be in later rows. A window still limits how far back it sees.
    ahead: Int[Array, "batch seq"] | None = None

    def with_spans(self, is_in_span: Bool[Array, "batch seq"]) -> "TokenSlots":
        """These tokens, where each run that `is_in_span` sees itself both ways."""
        ahead = _ranges_of_runs(self, is_in_span).last - self.slots
        return self._replace(ahead=jnp.where(is_in_span & self.token_mask, ahead, 0))


@dataclass(frozen=True)
class Pattern:
    """What a layer lets a token see, as far as that is known when it is compiled."""

    is_causal: bool = True
    # A token sees the `window - 1` before it, and if not causal as many after it.
    window: int | None = None
    chunk: int | None = None  # a text is cut into chunks of this length, which see no other

    @property
    def has_two_sided_window(self) -> bool:
        return self.window is not None and not self.is_causal


@tuple_pytree()
class KeyRanges(NamedTuple):
    """Each query sees the slots from `first` to `last`. One that sees nothing has 0 and -1."""

    first: Int[Array, "batch seq"]
    last: Int[Array, "batch seq"]

    @property
    def is_empty(self) -> Bool[Array, "batch seq"]:
        return self.last < self.first

    def contain(self, slots: Int[Array, "#batch keys"]) -> Bool[Array, "batch seq keys"]:
        slots = slots[..., None, :]
        return (self.first[..., None] <= slots) & (slots <= self.last[..., None])

    def earliest(self, axis: int | None = None) -> jax.Array:
        """The lowest slot that any query along `axis` sees, or 0 if none sees any."""
        lowest = self.first.min(axis, where=~self.is_empty, initial=jnp.iinfo(jnp.int32).max)
        return jnp.minimum(lowest, self.latest(axis))

    def latest(self, axis: int | None = None) -> jax.Array:
        """The highest slot that any query along `axis` sees, or 0 if none sees any."""
        return self.last.max(axis, initial=0)


@tuple_pytree(static=2)
class Mask(NamedTuple):
    """The mask as a kernel gets it. `ranges` and `key_slots` say it all.

    The other fields are for kernels that have masks built in, and are faster with those. They
    serve a *band*: tokens that attend to each other as `pattern` says, within their `segments`.
    """

    ranges: KeyRanges
    key_slots: Int[Array, "batch keys"] | None  # None for a cache, whose key `i` is in slot `i`
    segments: Int[Array, "batch seq"] | None  # a number for each document or chunk
    pattern: Pattern
    is_band: bool

    @classmethod
    def among(cls, tokens: TokenSlots, pattern: Pattern) -> "Mask":
        """For tokens that attend to each other."""
        segment = _segment_ranges(tokens, pattern)
        segments = None if segment is None else segment.first
        ranges = key_ranges(tokens, pattern)
        return cls(ranges, _key_slots(tokens), segments, pattern, is_band=tokens.ahead is None)

    @classmethod
    def over_cache(cls, tokens: TokenSlots, pattern: Pattern) -> "Mask":
        """For tokens that attend to a cache, which already holds their keys."""
        mask = cls.among(tokens, pattern)
        return mask._replace(key_slots=None, is_band=mask.is_band and pattern.is_causal)

    @classmethod
    def across(cls, queries: TokenSlots, keys: TokenSlots) -> "Mask":
        """For tokens that see the whole of another sequence."""
        last = jnp.where(queries.token_mask, _last_slot(keys), -1)
        ranges = KeyRanges(jnp.zeros_like(last), last)
        return cls(ranges, _key_slots(keys), None, Pattern(is_causal=False), is_band=False)

    @property
    def is_over_cache(self) -> bool:
        return self.key_slots is None

    @property
    def is_only_padding(self) -> bool:
        """Whether every query sees every real key, as in a plain encoder."""
        is_limited = self.pattern.is_causal or self.pattern.window is not None
        return self.is_band and not is_limited and self.segments is None

    def for_queries(self, ranges: KeyRanges) -> "Mask":
        """For some of the queries, over all the keys."""
        return self._replace(ranges=ranges, segments=None, is_band=False)

    def slots_of_keys(self, length: int) -> Int[Array, "batch keys"]:
        if self.key_slots is not None:
            return self.key_slots
        return jnp.broadcast_to(jnp.arange(length), (len(self.ranges.first), length))

    def dense(self, length: int) -> Bool[Array, "batch seq_or_1 keys"]:
        """Whether each query sees each of the `length` keys."""
        key_slots = self.slots_of_keys(length)
        if self.is_only_padding:
            return key_slots[:, None] != NO_SLOT
        return self.ranges.contain(key_slots)


def key_ranges(tokens: TokenSlots, pattern: Pattern) -> KeyRanges:
    """What each token sees of its own row."""
    slots = tokens.slots
    first = jnp.zeros_like(slots)
    last = slots if pattern.is_causal else jnp.broadcast_to(_last_slot(tokens), slots.shape)
    segment = _segment_ranges(tokens, pattern)
    if not pattern.is_causal and pattern.window is None and segment is None:
        return KeyRanges(first, last)  # even padding sees the whole text, as in transformers

    has_keys = tokens.token_mask
    if pattern.window is not None and pattern.is_causal:
        first = jnp.maximum(first, slots - min(pattern.window - 1, 2**30))
    elif pattern.window is not None:
        first, last = _two_sided_window(tokens, pattern.window)
        has_keys = first <= last  # padding too sees the text near it, as in transformers
    if tokens.ahead is not None:
        last = jnp.maximum(last, slots + tokens.ahead)
    if segment is not None:
        first = jnp.maximum(first, segment.first)
        last = jnp.minimum(last, segment.last)
    return KeyRanges(jnp.where(has_keys, first, 0), jnp.where(has_keys, last, -1))


def _two_sided_window(tokens: TokenSlots, window: int) -> KeyRanges:
    """The real tokens near each. As in an encoder's positions, padding counts in the distance."""
    seq = tokens.slots.shape[1]
    indices, reach = np.arange(seq), min(window - 1, seq)
    first = tokens.slots[:, np.maximum(indices - reach, 0)]
    end = (tokens.slots + tokens.token_mask)[:, np.minimum(indices + reach, seq - 1)]
    return KeyRanges(first, end - 1)


def _segment_ranges(tokens: TokenSlots, pattern: Pattern) -> KeyRanges | None:
    """The slots of each token's document, or of its chunk of that. None if there are neither."""
    document = None if tokens.documents is None else _ranges_of_runs(tokens, tokens.documents)
    if pattern.chunk is None:
        return document
    text_first, text_last = (0, _last_slot(tokens)) if document is None else document
    first = tokens.slots - (tokens.slots - text_first) % pattern.chunk
    return KeyRanges(first, jnp.minimum(first + pattern.chunk - 1, text_last))


def _ranges_of_runs(tokens: TokenSlots, labels: Shaped[Array, "batch seq"]) -> KeyRanges:
    """The slots of the run of equal `labels` that each token is in."""
    changes = labels[:, 1:] != labels[:, :-1]
    starts_a_run = jnp.pad(changes, [(0, 0), (1, 0)], constant_values=True)
    ends_a_run = jnp.pad(changes, [(0, 0), (0, 1)], constant_values=True)
    last_so_far = tokens.slots + tokens.token_mask - 1
    first = jax.lax.cummax(jnp.where(starts_a_run, tokens.slots, 0), axis=1)
    last = jax.lax.cummin(jnp.where(ends_a_run, last_so_far, last_so_far[:, -1:]), 1, reverse=True)
    return KeyRanges(first, last)


def _last_slot(tokens: TokenSlots) -> Int[Array, "batch 1"]:
    return (tokens.slots + tokens.token_mask)[:, -1:] - 1


def _key_slots(tokens: TokenSlots) -> Int[Array, "batch seq"]:
    return jnp.where(tokens.token_mask, tokens.slots, NO_SLOT)
