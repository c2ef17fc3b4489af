"""A short convolution along the sequence, as hybrid models have beside or before a recurrence."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from jaxmodels.errors import require_int
from jaxmodels.kernels.dot import for_each_token
from jaxmodels.layers.context import Context
from jaxmodels.layers.state.base import BlockCache
from jaxmodels.layers.state.per_sequence import Chunk, SequenceState
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import Builder
from jaxmodels.sharding.tokens import sequence_name

Channels = Float[Array, "batch seq *channels"]


class CausalConvolution(nnx.Module):
    """Mixes each channel over a token and the few before it. It also returns the new cache.

    Its weights are those of a torch `Conv1d` that has a group for each channel.

    Args:
        make: The builder that `declare` was given.
        channels: The last axis of its input and output, or several last ones. They may be split.
        kernel_size: How many tokens it spans.
        bias: Whether it adds one to each channel.
    """

    def __init__(
        self, make: Builder, channels: Axis | Sequence[Axis], kernel_size: int, *, bias: bool
    ) -> None:
        require_int("kernel_size", kernel_size, 2)
        axes = [channels] if isinstance(channels, Axis) else channels
        self.weight = make.normal(axes, [Axis("channel", 1)], [Axis("kernel", kernel_size)])
        self.bias = make.constant(0, axes) if bias else None
        self.last_inputs = SequenceState(make, [Axis("kernel", kernel_size - 1), *axes])
        self.layout = make.layout

    @jax.named_scope("convolution")
    def __call__(
        self, x: Channels, context: Context, cache: BlockCache | None = None
    ) -> tuple[Channels, BlockCache | None]:
        return self.last_inputs.advance(self._convolve, x, context, cache)

    def _convolve(
        self, last_inputs: Channels, x: Channels, chunk: Chunk
    ) -> tuple[Channels, Channels]:
        seq, history = x.shape[1], last_inputs.shape[1]
        last_inputs = last_inputs.astype(x.dtype)
        spans = self.layout.shards(sequence_name(self.layout, seq))
        if spans > 1 and seq // spans >= history:
            return self._convolve_spans(spans, last_inputs, x, chunk)
        inputs = jnp.concatenate([last_inputs, x], axis=1)
        is_first = jnp.pad(chunk.is_first, [(0, 0), (history, 0)])
        return self._convolve_with_history(inputs, is_first, chunk.lengths)

    def _convolve_spans(
        self, count: int, last_inputs: Channels, x: Channels, chunk: Chunk
    ) -> tuple[Channels, Channels]:
        """Under `cp`. Each device has a span of the row, and needs the end of the one before."""
        batch, length, history = len(x), x.shape[1] // count, last_inputs.shape[1]
        channel_names = [axis.name for axis in self.last_inputs.axes[1:]]

        def with_history(array: jax.Array, before_the_row: jax.Array) -> jax.Array:
            spans = array.reshape(batch, count, length, *array.shape[2:])
            names = ("batch", "sequence", None, *channel_names)[: spans.ndim]
            spans = self.layout.constrain(spans, *names)
            is_first_span = jnp.expand_dims(jnp.arange(count) == 0, range(1, spans.ndim - 1))
            ends = jnp.roll(spans[:, :, -history:], 1, axis=1)
            before = jnp.where(is_first_span, before_the_row[:, None], ends)
            return self.layout.constrain(jnp.concatenate([before, spans], axis=2), *names)

        inputs = with_history(x, last_inputs)
        is_first = with_history(chunk.is_first, jnp.zeros((batch, history), bool))
        lengths = chunk.lengths[:, None] - length * jnp.arange(count)
        ends, y = jax.vmap(self._convolve_with_history, 1, 1)(inputs, is_first, lengths)

        has_last_token = jnp.expand_dims((lengths > 0) & (lengths <= length), range(2, ends.ndim))
        return jnp.where(has_last_token, ends, 0).sum(axis=1), jax.lax.collapse(y, 1, 3)

    def _convolve_with_history(
        self, inputs: Channels, is_first: Bool[Array, "batch seq"], lengths: Int[Array, " batch"]
    ) -> tuple[Channels, Channels]:
        """As a sum of shifted inputs, in which each document can be cut off from the one before.

        `inputs` and `is_first` begin with the earlier tokens that the first new one sees.
        """
        # The last tap is for the token itself.
        taps = jnp.moveaxis(self.weight[...][..., 0, :], -1, 0).astype(jnp.float32)
        history = len(taps) - 1
        batch, seq = len(inputs), inputs.shape[1] - history
        channel_dims = range(2, inputs.ndim)

        y = jnp.zeros((batch, seq, *inputs.shape[2:]), jnp.float32)
        in_same_document = jnp.ones((batch, seq), bool)
        for tap in reversed(range(history + 1)):
            shifted = slice(tap, tap + seq)
            is_seen = jnp.expand_dims(in_same_document, channel_dims)
            y += jnp.where(is_seen, inputs[:, shifted], 0) * for_each_token(taps[tap], y)
            in_same_document &= ~is_first[:, shifted]
        if self.bias is not None:
            y += for_each_token(self.bias[...], y)

        last_real = jnp.expand_dims(lengths[:, None] + jnp.arange(history), channel_dims)
        return jnp.take_along_axis(inputs, last_real, axis=1, mode="clip"), y.astype(inputs.dtype)
