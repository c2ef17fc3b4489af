"""A short convolution along the sequence, as hybrid models have beside or before a recurrence."""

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

Channels = Float[Array, "batch seq channels"]


class CausalConvolution(nnx.Module):
    """Mixes each channel over a token and the few before it. It also returns the new cache.

    Its weights are those of a torch `Conv1d` that has a group for each channel.

    Args:
        make: The builder that `declare` was given.
        channels: The last axis of its input and output, which may be split.
        kernel_size: How many tokens it spans.
        bias: Whether it adds one to each channel.
    """

    def __init__(self, make: Builder, channels: Axis, kernel_size: int, *, bias: bool) -> None:
        require_int("kernel_size", kernel_size, 2)
        self.weight = make.normal([channels], [Axis("channel", 1)], [Axis("kernel", kernel_size)])
        self.bias = make.constant(0, [channels]) if bias else None
        self.last_inputs = SequenceState(make, [Axis("kernel", kernel_size - 1), channels])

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
        taps = self.weight[...][:, 0].astype(jnp.float32).T  # the last is for the token itself

        y = jnp.zeros(x.shape, jnp.float32)
        in_same_document = jnp.ones(chunk.is_first.shape, bool)
        for tap in reversed(range(history + 1)):
            shifted = slice(tap, tap + seq)
            y += jnp.where(in_same_document[..., None], inputs[:, shifted], 0) * taps[tap]
            in_same_document &= ~is_first[:, shifted]
        if self.bias is not None:
            y += self.bias[...]

        last_real = chunk.lengths[:, None] + jnp.arange(history)
        last_inputs = jnp.take_along_axis(inputs, last_real[..., None], axis=1, mode="clip")
        return last_inputs, y.astype(x.dtype)
