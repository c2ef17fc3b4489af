"""A model's arguments, and what attention needs of them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxmodels.kernels.attention import MASKED, TokenSlots
from jaxmodels.layers.attention import AttentionContext
from jaxmodels.layers.cache import Cache
from jaxmodels.layers.paged_cache import PagedCache
from jaxmodels.layers.rotary import Rotary
from jaxmodels.pytrees import tuple_pytree
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.layout import Layout, pad_to


@tuple_pytree()
class Inputs(NamedTuple):
    tokens: jax.Array  # ids (batch, seq), or embeddings (batch, seq, embed)
    attention_mask: jax.Array | None
    position_ids: jax.Array | None
    cache: Cache | None
    token_type_ids: jax.Array | None = None

    def padded(self, layout: Layout) -> "Inputs":
        """With rows of padding added, so that the batch divides over the mesh."""
        batch = len(self.tokens)
        rows = layout.padded(Axis("batch", batch))

        def pad(x: Any) -> Any:
            if x is None or len(x) != batch:  # a single row that is broadcast
                return x
            return layout.constrain(pad_to(x, [rows]), "batch")

        cache = self.cache
        if cache is not None:
            cache = cache.replace(lengths=pad(cache.lengths), min_lengths=pad(cache.min_lengths))
        tokens, mask, positions = map(pad, (self.tokens, self.attention_mask, self.position_ids))
        return Inputs(tokens, mask, positions, cache, pad(self.token_type_ids))

    @property
    def token_mask(self) -> jax.Array:
        """Which tokens aren't padding."""
        mask = self.attention_mask
        return (
            jnp.ones(self.tokens.shape[:2], bool) if mask is None or mask.ndim == 4 else mask != 0
        )

    @property
    def first(self) -> jax.Array:
        """The index of each row's first real token."""
        return jnp.argmax(self.token_mask, axis=1)

    @property
    def slots(self) -> jax.Array:
        """How many real tokens come before each, cached ones included."""
        slots = jnp.cumsum(self.token_mask, axis=1, dtype=jnp.int32) - self.token_mask
        return slots if self.cache is None else slots + self.cache.lengths[:, None]

    @property
    def positions(self) -> jax.Array:
        """For a decoder's position embeddings. Padding is at position 0."""
        return jnp.where(
            self.token_mask, self.slots if self.position_ids is None else self.position_ids, 0
        )

    @property
    def documents(self) -> jax.Array | None:
        """Which document of a packed row each token is in: each starts at a position of 0.

        As in transformers, a row is taken for packed only if it has no mask and no cache.
        """
        if self.position_ids is None or self.attention_mask is not None or self.cache is not None:
            return None
        return jnp.cumsum(self.positions == 0, axis=1, dtype=jnp.int32)

    def causal_context(self, rotaries: Sequence[Rotary]) -> AttentionContext:
        tokens, cache = TokenSlots(self.token_mask, self.slots, self.documents), self.cache
        if not isinstance(cache, PagedCache):
            rotations = tuple(rotary(self.positions, self.documents) for rotary in rotaries)
            return AttentionContext(self._own_mask(), rotations, tokens)
        lengths = jnp.maximum(cache.rotary_lengths[:, None], self.positions + 1)
        rotations = tuple(rotary(self.positions, lengths=lengths) for rotary in rotaries)
        return AttentionContext(None, rotations, tokens, cache.tables, cache.adapter_ranks)

    def bidirectional_mask(self) -> jax.Array:
        mask = self._own_mask()
        return jnp.where(self.token_mask, 0, MASKED)[:, None, None] if mask is None else mask

    def _own_mask(self) -> jax.Array | None:
        """The caller's 4-D mask, as finite values to add."""
        if (mask := self.attention_mask) is None or mask.ndim == 2:
            return None
        mask = jnp.where(mask, 0, MASKED) if mask.dtype == bool else mask
        return jnp.maximum(mask.astype(jnp.float32), MASKED)
