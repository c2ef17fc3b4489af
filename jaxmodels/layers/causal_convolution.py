"""A short convolution along the sequence, as hybrid models have beside or before a recurrence."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxmodels.errors import require_int
from jaxmodels.layers.context import Context
from jaxmodels.layers.state.base import BlockCache
from jaxmodels.layers.state.per_sequence import Chunk, SequenceState
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import Builder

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

    @jax.named_scope("convolution")
    def __call__(
        self, x: Channels, context: Context, cache: BlockCache | None = None
    ) -> tuple[Channels, BlockCache | None]:
        return self.last_inputs.advance(self._convolve, x, context, cache)

    def _convolve(
        self, last_inputs: Channels, x: Channels, chunk: Chunk
    ) -> tuple[Channels, Channels]:
        """As a sum of shifted inputs, in which each document can be cut off from the one before."""
        seq, history = x.shape[1], last_inputs.shape[1]
        inputs = jnp.concatenate([last_inputs.astype(x.dtype), x], axis=1)
        is_first = jnp.pad(chunk.is_first, [(0, 0), (history, 0)])
        # The last tap is for the token itself.
        taps = jnp.moveaxis(self.weight[...][..., 0, :], -1, 0).astype(jnp.float32)
        channel_dims = range(2, x.ndim)

        y = jnp.zeros(x.shape, jnp.float32)
        in_same_document = jnp.ones(chunk.is_first.shape, bool)
        for tap in reversed(range(history + 1)):
            shifted = slice(tap, tap + seq)
            is_seen = jnp.expand_dims(in_same_document, channel_dims)
            y += jnp.where(is_seen, inputs[:, shifted], 0) * taps[tap]
            in_same_document &= ~is_first[:, shifted]
        if self.bias is not None:
            y += self.bias[...]

        last_real = jnp.expand_dims(chunk.lengths[:, None] + jnp.arange(history), channel_dims)
        last_inputs = jnp.take_along_axis(inputs, last_real, axis=1, mode="clip")
        return last_inputs, y.astype(x.dtype)
