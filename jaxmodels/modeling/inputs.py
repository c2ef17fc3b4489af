"""A model's checked arguments, and the `Context` that its blocks get from them."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxmodels.kernels.attention import MASKED, TokenSlots
from jaxmodels.layers.context import Context, ScoreBias, Source
from jaxmodels.layers.image_tokens import GridPositions, ImageTokens
from jaxmodels.layers.relative_bias import RelativeBias
from jaxmodels.layers.rotary import Rotary, Rotation, has_sections
from jaxmodels.layers.state.cache import Cache
from jaxmodels.layers.state.paged import PagedCache
from jaxmodels.pytrees import tuple_pytree
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.layout import Layout, pad_to


@tuple_pytree()
class Inputs(NamedTuple):
    tokens: jax.Array  # ids (batch, seq), or embeddings (batch, seq, embed)
    attention_mask: jax.Array | None  # (batch, seq) for padding, or 4-D for the scores
    position_ids: jax.Array | None
    cache: Cache | None
    token_type_ids: jax.Array | None = None
    images: ImageTokens | None = None
    source: Source | None = None

    def padded(self, layout: Layout) -> "Inputs":
        """With rows of padding added, so that the batch divides over the mesh."""
        batch = len(self.tokens)
        rows = layout.padded(Axis("batch", batch))

        def add_rows(array: jax.Array) -> jax.Array:
            if len(array) != batch:  # a single row that all share
                return array
            return layout.constrain(pad_to(array, [rows]), "batch")

        padded = jax.tree.map(add_rows, self._replace(cache=None))
        if self.cache is None:
            return padded
        # A cache's entries have those rows already.
        names = "lengths", "min_lengths", "shifts", "source_lengths"
        counts = {name: getattr(self.cache, name) for name in names}
        return padded._replace(cache=self.cache.replace(**jax.tree.map(add_rows, counts)))

    @property
    def has_padding_mask(self) -> bool:
        return self.attention_mask is not None and self.attention_mask.ndim == 2

    @property
    def token_mask(self) -> Bool[Array, "batch seq"]:
        """Which tokens aren't padding."""
        if self.attention_mask is None or not self.has_padding_mask:
            return jnp.ones(self.tokens.shape[:2], bool)
        return self.attention_mask != 0

    @property
    def slots(self) -> Int[Array, "batch seq"]:
        """How many real tokens come before each, cached ones included."""
        slots = jnp.cumsum(self.token_mask, axis=1, dtype=jnp.int32) - self.token_mask
        return slots if self.cache is None else slots + self.cache.lengths[:, None]

    @property
    def positions(self) -> Int[Array, "batch seq"]:
        """For a decoder's position embeddings. Padding is at position 0."""
        positions = self.slots if self.position_ids is None else self.position_ids
        return jnp.where(self.token_mask, positions, 0)

    @property
    def documents(self) -> Int[Array, "batch seq"] | None:
        """Which document of a packed row each token is in: each starts at a position of 0.

        As in transformers, a row is taken for packed only if it has no mask and no cache.
        """
        if self.position_ids is None or self.attention_mask is not None or self.cache is not None:
            return None
        return jnp.cumsum(self.positions == 0, axis=1, dtype=jnp.int32)

    @property
    def grid_positions(self) -> GridPositions | None:
        """For a rotary embedding with sections. None if no image can have come so far."""
        first_shift = None if self.cache is None else self.cache.next_shift
        places = None if self.images is None else self.images.places
        if places is None:
            if first_shift is None:
                return None
            places = jnp.zeros((*self.tokens.shape[:2], 4), jnp.int32)
        return GridPositions.of(places, first_shift, self.documents)

    @property
    def score_mask(self) -> ScoreBias | None:
        """The caller's 4-D mask, if there is one, as finite values to add to the scores."""
        mask = self.attention_mask
        if mask is None or self.has_padding_mask:
            return None
        if mask.dtype == bool:
            mask = jnp.where(mask, 0, MASKED)
        return jnp.maximum(mask.astype(jnp.float32), MASKED)

    def causal_context(self, rotaries: Sequence[Rotary]) -> Context:
        """For a decoder that has these rotary embeddings."""
        if isinstance(self.cache, PagedCache):
            return self._engine_context(rotaries, self.cache)
        tokens = TokenSlots(self.token_mask, self.slots, self.documents)
        if self.images is not None and self.images.is_bidirectional:
            tokens = tokens.with_spans(self.images.mask)
        return Context(
            tokens=tokens,
            rotations=self._rotations(rotaries),
            mask=self.score_mask,
            source=self._visible_source,
            padding_is_last=not self.has_padding_mask,
        )

    def with_relative_bias(self, context: Context, bias: RelativeBias) -> Context:
        """A decoder's `context`, with that bias in the form that suits its cache."""
        if isinstance(self.cache, PagedCache):
            return context._replace(distance_bias=bias.by_distance())
        if self.cache is None:
            return context._replace(bias=bias.among(self.tokens.shape[1]))
        return context._replace(bias=bias(self.slots, self.cache.capacity))

    @property
    def _visible_source(self) -> Source | None:
        if self.source is not None or self.cache is None or self.cache.source_lengths is None:
            return self.source
        return Source.cached(self.cache.source_lengths)

    def _engine_context(self, rotaries: Sequence[Rotary], cache: PagedCache) -> Context:
        lengths = jnp.maximum(cache.rotary_lengths[:, None], self.positions + 1)
        ahead = None if self.images is None else self.images.ahead
        return Context(
            tokens=TokenSlots(self.token_mask, self.slots, ahead=ahead),
            rotations=self._rotations(rotaries, lengths),
            page_tables=cache.tables,
            source=self._visible_source,
            source_table=cache.source_table,
            state_slots=cache.state_slots,
            adapter_ranks=cache.adapter_ranks,
            padding_is_last=True,
        )

    def _rotations(
        self, rotaries: Sequence[Rotary], lengths: Int[Array, "batch seq"] | None = None
    ) -> tuple[Rotation, ...]:
        grid = self.grid_positions if has_sections(tuple(rotaries)) else None
        offsets = None if grid is None else grid.offsets
        return tuple(
            rotary(self.positions, self.documents, lengths, offsets) for rotary in rotaries
        )
