"""State whose size doesn't grow with the text: that of a recurrence, or a convolution's inputs.

A layer gives its `SequenceState` a function from a state and some tokens to the next state. All
else is done here: skipping padding, starting again at each document of a packed row, and finding
the state in a plain cache or in an engine's pool.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Int

from jaxmodels.errors import JaxModelsError, require_int
from jaxmodels.kernels.dispatch import platform_of
from jaxmodels.layers.context import Context, StateSlots
from jaxmodels.layers.state.base import BlockCache, State
from jaxmodels.layers.state.specs import SequenceStateSpec
from jaxmodels.pytrees import tuple_pytree
from jaxmodels.sharding.axes import Axis, axis_list
from jaxmodels.sharding.parameters import Builder

Arrays = Any  # an array, or a pytree of them, whose first axis is the batch


@tuple_pytree()
class Chunk(NamedTuple):
    """The tokens that `SequenceState.advance` takes a state through.

    Attributes:
        lengths: (batch,). How many of a row's tokens are real. Padding follows them, and must
            leave the state as it is.
        is_first: (batch, seq). Whether a token begins a document, and so must start from zeros.
    """

    lengths: Int[Array, " batch"]
    is_first: Bool[Array, "batch seq"]


Step = Callable[[jax.Array, Arrays], tuple[jax.Array, Arrays]]
Advance = Callable[[jax.Array, Arrays, Chunk], tuple[jax.Array, Arrays]]


class SequenceState(State):
    """An array that a layer carries from each token to the next. A text starts with zeros.

    Make it an attribute of the layer, and call `scan` or `advance` once in each pass. The layer
    then works with caches, padding, packed rows and the engine, on any mesh.

    Args:
        make: The builder that `declare` was given.
        axes: Those of one sequence's state. They are split and padded as a parameter's are.
        dtype: What it is kept in, whatever the model computes in.
        chunk_size: For `jm.plan`, how many tokens the function that `advance` is given takes at
            once on an accelerator. Training then keeps a state for each chunk, and not each token.
    """

    def __init__(
        self,
        make: Builder,
        axes: Sequence[Axis],
        dtype: DTypeLike = "float32",
        *,
        chunk_size: int = 1,
    ) -> None:
        require_int("chunk_size", chunk_size, 1)
        self.chunk_size = chunk_size
        self.layout = make.layout
        self.axes = axis_list(axes)
        self.state_dtype = jnp.dtype(dtype)

    def spec(self) -> SequenceStateSpec:
        dtype = platform_of(self.layout).cache_dtype(self.state_dtype)
        return SequenceStateSpec(axes=self.axes, dtype=dtype)

    def scan(
        self, step: Step, inputs: Arrays, context: Context, cache: BlockCache | None
    ) -> tuple[Arrays, BlockCache | None]:
        """Run a recurrence one token at a time. Returns its outputs, and the new cache.

        Args:
            step: Maps `(state, inputs)` to `(state, outputs)` for one token of each row, as for
                `jax.lax.scan`. The state has the shape (batch, *axes). It may use the layer's
                weights, but apply any `jm.Linear` before or after, and pass whatever differs
                between rows through `inputs`.
            inputs: An array of shape (batch, seq, ...), or a tuple or dict of them.
            context: The block's.
            cache: The block's.
        """
        return self.advance(partial(_token_by_token, step), inputs, context, cache)

    def advance(
        self, function: Advance, inputs: Arrays, context: Context, cache: BlockCache | None
    ) -> tuple[Arrays, BlockCache | None]:
        """As `scan`, for a recurrence that has a faster form over many tokens at once.

        Args:
            function: Maps `(state, inputs, chunk)` to `(state, outputs)`, with inputs and outputs
                of shape (batch, seq, ...). It must return the state after each row's first
                `chunk.lengths` tokens, and start again from zeros wherever `chunk.is_first`.
            inputs: An array of shape (batch, seq, ...), or a tuple or dict of them.
            context: The block's.
            cache: The block's.
        """
        token_mask = context.tokens.token_mask
        if context.padding_is_last or token_mask.shape[1] == 1:
            outputs, cache = self._advance(function, inputs, context, cache)
        else:  # move each row's padding to its end, and put the outputs back in order afterwards
            real_first = jnp.argsort(~token_mask, axis=1)
            inputs = _reordered(inputs, real_first)
            context = context._replace(tokens=_reordered(context.tokens, real_first))
            outputs, cache = self._advance(function, inputs, context, cache)
            outputs = _reordered(outputs, jnp.argsort(real_first, axis=1))
        # Zero the outputs at padding: with left padding, the last predicts the first real token.
        return jax.tree.map(lambda output: _select(token_mask, output, 0), outputs), cache

    def _advance(
        self, function: Advance, inputs: Arrays, context: Context, cache: BlockCache | None
    ) -> tuple[Arrays, BlockCache | None]:
        """`advance`, for rows whose padding is all at the end."""
        rows = _Rows(inputs, _chunk_of(context), context.tokens.slots[:, 0])
        advance_rows = partial(self._advance_rows, function)
        if cache is None:
            shape = len(rows.starts), *map(self.layout.padded, self.axes)
            _, outputs = advance_rows(jnp.zeros(shape, self.state_dtype), rows)
            return outputs, None

        entry = cache.entries[self.path]
        assert isinstance(entry, jax.Array)
        # Without a scan, treat the entry as a stack of one layer, so that one path serves both.
        states = entry[:, None] if cache.scan_index is None else entry
        layer = jnp.int32(0) if cache.scan_index is None else cache.scan_index
        if context.state_slots is None:
            new_states, outputs = advance_rows(states[:, layer], rows)
            states = states.at[:, layer].set(new_states)
            states = self.layout.constrain(states, "batch", "layer", *self._axis_names)
        else:
            # Or the read of one row's slot is fused into its users, and XLA copies the whole pool.
            advance_rows = partial(platform_of(self.layout).unfused, advance_rows)
            states, outputs = _advance_in_pool(
                advance_rows, states, layer, rows, context.state_slots
            )
            states = self.layout.constrain(states, "batch", "layer", None, *self._axis_names)
        return outputs, cache.with_entry(self.path, states.reshape(entry.shape))

    def _advance_rows(
        self, function: Advance, stored: jax.Array, rows: "_Rows"
    ) -> tuple[jax.Array, Arrays]:
        """Take each row's `stored` state through its tokens. Returns new states, and outputs."""
        # A text starts from zeros, whatever an earlier text has left in the cache.
        state = _select(rows.starts > 0, stored, 0).astype(self.state_dtype)
        state = self.layout.constrain(state, "batch", *self._axis_names)
        new_state, outputs = function(state, rows.inputs, rows.chunk)
        _require_same_shape(state, new_state)
        new_state = new_state.astype(self.state_dtype).astype(stored.dtype)
        return _select(rows.chunk.lengths > 0, new_state, stored), outputs

    @property
    def _axis_names(self) -> list[str]:
        return [axis.name for axis in self.axes]


class _Rows(NamedTuple):
    """The rows of a batch, with their padding at the end."""

    inputs: Arrays
    chunk: Chunk
    starts: Int[Array, " batch"]  # how many tokens of its text come before each row


class _PoolRows(NamedTuple):
    """Rows, with the slots of the pool that each reads its state from and writes it to."""

    rows: _Rows
    sources: Int[Array, " batch"]
    targets: Int[Array, " batch"]


def _advance_in_pool(
    advance_rows: Callable[[jax.Array, _Rows], tuple[jax.Array, Arrays]],
    pool: jax.Array,
    layer: Int[Array, ""],
    rows: _Rows,
    slots: StateSlots,
) -> tuple[jax.Array, Arrays]:
    """The new `pool`, of shape (replicas, layers, slots, ...), and the outputs of the rows."""
    replicas, _, slot_count = pool.shape[:3]
    # A pipeline cuts a row into spans. Each but the first goes on from what the one before wrote.
    is_later_span = rows.starts > slots.starts[:, 0]
    sources = jnp.where(is_later_span, slots.targets[:, 0], slots.sources[:, 0])
    # A row of padding gets a target past the end, so that its write is dropped.
    targets = jnp.where(rows.chunk.lengths > 0, slots.targets[:, 0], slot_count)

    def by_replica(array: jax.Array) -> jax.Array:
        return array.reshape(replicas, -1, *array.shape[1:])

    def read(states: jax.Array, sources: jax.Array) -> jax.Array:
        return states.at[layer, sources].get(mode="clip")

    def write(states: jax.Array, targets: jax.Array, new_states: jax.Array) -> jax.Array:
        return states.at[layer, targets].set(new_states, mode="drop")

    def advance_together(pool: jax.Array, batch: _PoolRows) -> tuple[jax.Array, Arrays]:
        states = jax.lax.collapse(jax.vmap(read)(pool, by_replica(batch.sources)), 0, 2)
        new_states, outputs = advance_rows(states, batch.rows)
        return jax.vmap(write)(pool, by_replica(batch.targets), by_replica(new_states)), outputs

    batch = _PoolRows(rows, sources, targets)
    if not slots.in_order or len(sources) == replicas:
        return advance_together(pool, batch)
    # A row may need what the row before it writes, so each turn takes one row of every replica.
    turns = jax.tree.map(lambda array: by_replica(array).swapaxes(0, 1), batch)
    pool, outputs = jax.lax.scan(advance_together, pool, turns)
    return pool, jax.tree.map(lambda array: jax.lax.collapse(array.swapaxes(0, 1), 0, 2), outputs)


def _token_by_token(
    step: Step, state: jax.Array, inputs: Arrays, chunk: Chunk
) -> tuple[jax.Array, Arrays]:
    """The `Advance` that runs `step` for each token."""
    is_real = jnp.arange(chunk.is_first.shape[1]) < chunk.lengths[:, None]

    def next_state(
        state: jax.Array, token: tuple[Arrays, jax.Array, jax.Array]
    ) -> tuple[jax.Array, Arrays]:
        inputs, is_first, is_real = token
        new_state, outputs = step(_select(is_first, 0, state), inputs)
        _require_same_shape(state, new_state)
        return _select(is_real, new_state.astype(state.dtype), state), outputs

    def swap_rows_and_tokens(arrays: Arrays) -> Arrays:
        return jax.tree.map(lambda array: array.swapaxes(0, 1), arrays)

    tokens = swap_rows_and_tokens((inputs, chunk.is_first, is_real))
    state, outputs = jax.lax.scan(next_state, state, tokens)
    return state, swap_rows_and_tokens(outputs)


def _chunk_of(context: Context) -> Chunk:
    token_mask, documents = context.tokens.token_mask, context.tokens.documents
    lengths = token_mask.sum(axis=1, dtype=jnp.int32)
    if documents is None:
        return Chunk(lengths, jnp.zeros_like(token_mask))
    is_first = jnp.diff(documents, axis=1, prepend=documents[:, :1]) != 0
    return Chunk(lengths, is_first & token_mask)


def _reordered(arrays: Arrays, order: Int[Array, "batch seq"]) -> Arrays:
    take_rows = jax.vmap(partial(jnp.take, axis=0, mode="clip"))
    return jax.tree.map(lambda array: take_rows(array, order), arrays)


def _select(condition: jax.Array, if_true: jax.Array | int, if_false: jax.Array | int) -> jax.Array:
    """`jnp.where`, for a `condition` that has only the leading axes of the values."""
    trailing = max(jnp.ndim(if_true), jnp.ndim(if_false)) - condition.ndim
    return jnp.where(condition.reshape(*condition.shape, *[1] * trailing), if_true, if_false)


def _require_same_shape(state: jax.Array, new_state: object) -> None:
    if getattr(new_state, "shape", None) != state.shape:
        raise JaxModelsError(
            f"A jm.SequenceState's function must return (state, outputs), with a state of the "
            f"shape that it was given, {state.shape}, and not {jax.tree.map(jnp.shape, new_state)}."
        )
