"""What attention takes and returns, whichever kernel computes it.

Query heads are kept as (kv_heads, heads): a group of `heads` for each KV head. Both axes can be
split and padded on their own, and a device always has the KV heads that its queries need.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from jaxmodels.kernels.attention.masks import Mask, Pattern, TokenSlots
from jaxmodels.kernels.paged import PageTable
from jaxmodels.pytrees import tuple_pytree

Heads = Float[Array, "batch seq kv_heads heads head_dim"]
HEAD_AXES = ("batch", None, "kv_heads", "heads")
SPLIT_HEAD_AXES = ("batch", "sequence", "kv_heads", "heads")  # where `cp` splits the tokens
KV_AXES = ("batch", "kv_heads", None, "head_dim")
STACKED_KV_AXES = ("batch", "layer", "kv_heads", None, "head_dim")

# How many queries attend at once, to bound the memory.
QUERY_CHUNK = 512  # in a kernel that holds all their scores
MASK_CHUNK = 2048  # in one that holds only their mask
# Up to this many queries in a row, as in a decode step, the time goes on reading the cache.
FEW_QUERIES = 31


@tuple_pytree()
class KeyValues(NamedTuple):
    """The keys and the values of some tokens, or of all the slots of a cache."""

    keys: Float[Array, "batch kv_heads length key_dim"]
    values: Float[Array, "batch kv_heads length value_dim"]

    @property
    def length(self) -> int:
        """How many tokens these are the keys and values of."""
        return self.keys.shape[-2]

    def block(self, start: jax.Array | int, size: int) -> "KeyValues":
        """`size` tokens, from `start` on."""
        return jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, size, 2), self)


@tuple_pytree()
class StackedLayer(NamedTuple):
    """One layer of a scan's cache, read and written where it lies. Taking it out would copy it."""

    stack: KeyValues  # with an axis of layers after `batch`
    layer: Int[Array, ""]

    @property
    def length(self) -> int:
        return self.stack.length

    def block(self, start: jax.Array | int, size: int) -> KeyValues:
        """`size` of this layer's slots, from `start` on."""

        def take(stack: jax.Array) -> jax.Array:
            rows, _, kv_heads, _, channels = stack.shape
            corner = (0, self.layer, 0, start, 0)
            return jax.lax.dynamic_slice(stack, corner, (rows, 1, kv_heads, size, channels))[:, 0]

        return jax.tree.map(take, self.stack)


def unstacked(cached: KeyValues | StackedLayer) -> KeyValues:
    """One layer's keys and values, copied out of their stack if they are in one."""
    return cached.block(0, cached.length) if isinstance(cached, StackedLayer) else cached


@tuple_pytree(static=2)
class VisibleKeys(NamedTuple):
    """All that a call's tokens can attend to, as their layer's `TokenState` returns it.

    For cross-attention, make one: `VisibleKeys(key_values, context.tokens, source=tokens)`.
    """

    new: KeyValues  # of this call's tokens, or in cross-attention of `source`
    tokens: TokenSlots  # the queries' tokens. With a cache, their slots are numbered as the cache's
    cached: KeyValues | StackedLayer | None = None  # the cache's, with `new` already written in
    table: PageTable | None = None  # where each row's tokens are, if `cached` is a pool of pages
    source: TokenSlots | None = None  # in cross-attention, the other sequence, which is seen whole
    window: int | None = None  # for shared keys, that of the layer that stored them
    is_latent: bool = False  # as in `Scoring`


@dataclass(frozen=True)
class Scoring:
    """How a query scores the keys."""

    scale: float
    softcap: float | None = None
    returns_log_sum_exp: bool = False  # of the scores, beside the values
    # Whether the values are also the later channels of the keys, as a latent is, and stored once.
    # A query is then as wide as a key and a value together.
    is_latent: bool = False


@tuple_pytree()
class Attended(NamedTuple):
    """What attention gives each query.

    Attributes:
        values: The weighted sum of the values that it sees. Zeros if it sees none.
        log_sum_exp: Of its scores, in float32. None unless it was asked for.
        weights: After the softmax and dropout. None unless `output_attentions` asked for them.
    """

    values: Heads
    log_sum_exp: Float[Array, "batch seq kv_heads heads"] | None = None
    weights: Float[Array, "batch seq kv_heads heads keys"] | None = None

    def scaled(self, factor: Float[Array, "batch seq kv_heads heads"]) -> "Attended":
        """As if each of a query's weights had been multiplied by its `factor`."""
        values = (self.values * factor[..., None]).astype(self.values.dtype)
        weights = None if self.weights is None else self.weights * factor[..., None]
        return self._replace(values=values, weights=weights)


# A kernel runs on one device. For a query that sees nothing, it may return any finite values.
Kernel = Callable[[Scoring, Heads, KeyValues, Mask], Attended]


@dataclass(frozen=True, kw_only=True)
class Problem:
    """What a platform chooses a kernel by. The sizes are those on one device."""

    rows: int
    queries: int  # in each row
    key_dim: int
    value_dim: int
    dtype: np.dtype
    cache_length: int  # 0 without a cache
    scoring: Scoring
    pattern: Pattern
    is_band: bool  # as in `Mask`

    @property
    def head_dim(self) -> int:
        """For a kernel that takes keys and values of one width, to which the narrower is padded."""
        return max(self.key_dim, self.value_dim)
