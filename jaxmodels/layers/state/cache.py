"""The plain cache: a value that goes into a model, and comes back with the new tokens in it."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Int

from jaxmodels.kernels.dispatch import platform_of
from jaxmodels.layers.state.specs import (
    Entry,
    SequenceStateSpec,
    SourceStateSpec,
    StateSpec,
    TokenStateSpec,
    constrain_like,
)
from jaxmodels.sharding.layout import Layout, pad_to


class Cache(struct.PyTreeNode):
    """What a model's layers remember of the tokens that it has seen.

    Padding is never stored, so rows advance independently.

    Attributes:
        layers: An entry for each layer that has state: keys and values, or a recurrent state.
        lengths: How many tokens each row has seen. Lower it to forget a row's last tokens.
        min_lengths: How far `lengths` may be lowered, or None for all the way. A sliding layer has
            overwritten its oldest tokens, and a recurrent state can't go back at all.
        capacity: The most tokens that a row can have.
        shifts: If images take up fewer positions than tokens, by how much the position that
            follows each token differs from the number of tokens.
        source_lengths: In an encoder-decoder, how many of the encoder's tokens each row has seen.
            None until a call has had the encoder's input.
        source_capacity: How many of those it has room for.
    """

    layers: tuple[Entry, ...]
    lengths: Int[Array, " batch"]
    min_lengths: Int[Array, " batch"] | None
    capacity: int = struct.field(pytree_node=False)
    specs: tuple[StateSpec, ...] = struct.field(pytree_node=False)
    layout: Layout = struct.field(pytree_node=False)
    shifts: Int[Array, "batch capacity"] | None = struct.field(default=None, kw_only=True)
    source_lengths: Int[Array, " batch"] | None = struct.field(default=None, kw_only=True)
    source_capacity: int = struct.field(default=0, pytree_node=False, kw_only=True)

    @property
    def next_shift(self) -> Int[Array, " batch"] | None:
        """That of the position of each row's next token."""
        if self.shifts is None:
            return None
        last = jnp.take_along_axis(self.shifts, self.lengths[:, None] - 1, axis=1, mode="clip")
        return jnp.where(self.lengths > 0, last[:, 0], 0)

    def grown(self, capacity: int) -> "Cache":
        """The same contents with room for `capacity` tokens in each row."""
        if capacity <= self.capacity:
            return self
        return self.layout.run(partial(_grown, capacity=capacity), self)


def empty_cache(
    layout: Layout,
    specs: Sequence[StateSpec],
    batch: int,
    capacity: int,
    dtype: np.dtype,
    *,
    has_shifts: bool = False,
) -> Cache:
    """A cache of zeros, already sharded, for a model that computes in `dtype`."""
    abstract = abstract_entries(layout, specs, batch, capacity, dtype)
    leaves, structure = jax.tree.flatten(abstract)
    shapes = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
    zeros = jax.jit(_zeros, static_argnums=0, out_shardings=[leaf.sharding for leaf in leaves])

    def zero_counts(*row_shape: int) -> jax.Array:
        shape = batch, *row_shape
        return jax.device_put(np.zeros(shape, np.int32), layout.fitting(shape, "batch"))

    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):  # no ambient mesh
        layers = jax.tree.unflatten(structure, zeros(shapes))
        can_always_go_back = narrowest_window(specs) is None and not has_sequence_state(specs)
        min_lengths = None if can_always_go_back else zero_counts()
        cache = Cache(layers, zero_counts(), min_lengths, capacity, tuple(specs), layout)
        return cache.replace(shifts=zero_counts(capacity)) if has_shifts else cache


def abstract_entries(
    layout: Layout,
    specs: Sequence[StateSpec],
    batch: int,
    capacity: int,
    dtype: np.dtype,
    source_capacity: int = 0,
) -> tuple[Entry, ...]:
    """The shapes and shardings of `Cache.layers`."""
    dtype = platform_of(layout).cache_dtype(dtype)

    def entry(spec: StateSpec) -> Entry:
        if isinstance(spec, SourceStateSpec):
            return spec.abstract(layout, batch, source_capacity, dtype)
        if isinstance(spec, TokenStateSpec):
            return spec.abstract(layout, batch, spec.slots(capacity), dtype)
        assert isinstance(spec, SequenceStateSpec)
        return spec.abstract(layout, batch)

    return tuple(map(entry, specs))


def with_room_for_source(cache: Cache, token_mask: Bool[Array, "batch source_seq"]) -> Cache:
    """`cache`, before the pass that writes the keys of these tokens of an encoder."""
    source_capacity = max(cache.source_capacity, token_mask.shape[1])
    lengths = cache.layout.constrain(token_mask.sum(axis=1, dtype=jnp.int32), "batch")
    cache = cache.replace(source_capacity=source_capacity, source_lengths=lengths)
    return _grown(cache, cache.capacity)


def advanced(cache: Cache, layers: tuple[Entry, ...], lengths: Int[Array, " batch"]) -> Cache:
    """`cache` after a pass that has written `layers`, and brought its rows to `lengths`."""
    lengths = cache.layout.constrain(lengths, "batch")
    if cache.min_lengths is None:
        return cache.replace(layers=layers, lengths=lengths)
    if has_sequence_state(cache.specs):
        min_lengths = lengths
    else:
        # A sliding layer that has begun to overwrite its tokens can go back by only one: it holds
        # a whole window, and the next token needs one fewer than that.
        has_overwritten = lengths > windows_of(cache.specs)[0]
        min_lengths = jnp.maximum(cache.min_lengths, jnp.where(has_overwritten, lengths - 1, 0))
    # A row that was taken back too far stays wrong, however it grows afterwards.
    went_too_far = cache.lengths < cache.min_lengths
    min_lengths = jnp.where(went_too_far, jnp.iinfo(jnp.int32).max, min_lengths)
    min_lengths = cache.layout.constrain(min_lengths, "batch")
    return cache.replace(layers=layers, lengths=lengths, min_lengths=min_lengths)


def with_shifts(
    cache: Cache,
    shifts: Int[Array, "batch seq"],
    slots: Int[Array, "batch seq"],
    token_mask: Bool[Array, "batch seq"],
) -> Cache:
    """`cache`, with the `shifts` that follow the tokens in these `slots`."""
    assert cache.shifts is not None

    def write(stored: jax.Array, slots: jax.Array, shifts: jax.Array) -> jax.Array:
        return stored.at[slots].set(shifts, mode="drop")

    stored = jax.vmap(write)(cache.shifts, jnp.where(token_mask, slots, cache.capacity), shifts)
    return cache.replace(shifts=cache.layout.constrain(stored, "batch"))


def windows_of(specs: Sequence[StateSpec]) -> list[int]:
    """The different windows of the layers that keep only a window, from the narrowest."""
    per_token = (spec for spec in specs if isinstance(spec, TokenStateSpec))
    return sorted({spec.window for spec in per_token if spec.window is not None})


def narrowest_window(specs: Sequence[StateSpec]) -> int | None:
    return min(windows_of(specs), default=None)


def has_source_state(specs: Sequence[StateSpec]) -> bool:
    return any(isinstance(spec, SourceStateSpec) for spec in specs)


def has_sequence_state(specs: Sequence[StateSpec]) -> bool:
    return any(isinstance(spec, SequenceStateSpec) for spec in specs)


def _zeros(shapes: tuple[tuple[tuple[int, ...], np.dtype], ...]) -> list[jax.Array]:
    return [jnp.zeros(shape, dtype) for shape, dtype in shapes]


@partial(jax.jit, static_argnames="capacity")
def _grown(cache: Cache, capacity: int) -> Cache:
    # Only the shapes and shardings matter here, and not the dtype.
    batch, dtype = len(cache.lengths), np.dtype("float32")
    larger = abstract_entries(
        cache.layout, cache.specs, batch, capacity, dtype, cache.source_capacity
    )
    layers = jax.tree.map(lambda array, wanted: pad_to(array, wanted.shape), cache.layers, larger)
    shifts = cache.shifts
    if shifts is not None:
        shifts = cache.layout.constrain(pad_to(shifts, [batch, capacity]), "batch")
    return cache.replace(layers=constrain_like(layers, larger), capacity=capacity, shifts=shifts)
