"""The attention layer: multi-head, grouped-query and multi-query, with or without a cache.

A call goes through four steps. A variant is a subclass that overrides one or two of them.

1. `project` makes the queries, keys and values, which are then normalized and rotated.
2. The layer's `state` stores the keys and values, and returns all that the queries may see.
3. `attend` weighs the values.
4. `o_proj` joins the heads.

`mix_tokens` runs the first three, so start reading there.

Query heads are kept as (kv_heads, heads): a group of `heads` for each KV head. Where the devices
don't divide those axes, they are padded with heads whose weights are zero.
"""

from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx

from jaxmodels.errors import JaxModelsError
from jaxmodels.kernels.attention.dispatch import attend
from jaxmodels.kernels.attention.explicit import ScoreOptions
from jaxmodels.kernels.attention.interface import (
    SPLIT_HEAD_AXES,
    Attended,
    Heads,
    KeyValues,
    Scoring,
    VisibleKeys,
)
from jaxmodels.kernels.attention.masks import Pattern
from jaxmodels.kernels.attention.softmax import Bias, Scores
from jaxmodels.layers.context import Context, ScoreBias
from jaxmodels.layers.dropout import Dropout, dropout
from jaxmodels.layers.feed_forward import Hidden
from jaxmodels.layers.intermediates import AttentionWeights, ForTheStack
from jaxmodels.layers.linear import Linear
from jaxmodels.layers.norms import RMSNorm
from jaxmodels.layers.partial_sums import PartialSum
from jaxmodels.layers.state.base import BlockCache
from jaxmodels.layers.state.per_token import SharedTokenState, TokenState
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.layout import pad_to
from jaxmodels.sharding.parameters import Builder


class Attention(nnx.Module):
    """Self-attention, called with a block's `context` and `cache`. It also returns the new cache.

    Args:
        make: The builder that `declare` was given.
        width: The model's hidden size.
        num_heads: Query heads, a multiple of `num_kv_heads`.
        num_kv_heads: Key and value heads.
        head_dim: The channels of each head.
        value_dim: The channels of each value head, if they differ from `head_dim`.
        qkv_bias: Whether q, k and v have biases.
        output_bias: Whether the output projection has one.
        qk_norm_eps: Gives each query and key head an RMSNorm, before the rotary embedding. For
            another kind of norm, assign `q_norm` and `k_norm` afterwards.
        window: A token then sees itself and the `window - 1` before it. In an encoder, it also
            sees as many after it.
        chunk: Cuts each text into chunks of this many tokens, which don't see each other.
        scale: Multiplies the scores. By default, `head_dim ** -0.5`.
        softcap: Squashes the scores to within this, with tanh.
        clip: Keeps queries, keys and values within this of zero, after any norms.
        rotary: Which of the model's rotary embeddings to use, if it has several. None for none.
        dropout: Of the attention weights, in training. It rules the fused kernels out.
        shared_as: A name under which later blocks can read this layer's keys and values.
        keys_from: The name of the earlier layer whose keys and values this one reads. It then has
            no `k_proj`, `v_proj` or cache, and needs that layer's window, KV heads and sizes.
    """

    weights_type: ClassVar[type[ForTheStack]] = AttentionWeights

    def __init__(
        self,
        make: Builder,
        width: int,
        *,
        num_heads: int,
        num_kv_heads: int,
        head_dim: int,
        value_dim: int | None = None,
        qkv_bias: bool = False,
        output_bias: bool = False,
        qk_norm_eps: float | None = None,
        window: int | None = None,
        chunk: int | None = None,
        scale: float | None = None,
        softcap: float | None = None,
        clip: float | None = None,
        rotary: int | None = 0,
        dropout: float = 0.0,
        shared_as: str | None = None,
        keys_from: str | None = None,
    ) -> None:
        if num_heads % num_kv_heads:
            raise JaxModelsError(
                f"num_heads must be a multiple of num_kv_heads, not {num_heads} and {num_kv_heads}."
            )
        if window is not None and chunk is not None:
            raise JaxModelsError("An Attention takes a window or a chunk, but not both.")
        if shared_as is not None and keys_from is not None:
            raise JaxModelsError(
                f"An Attention with keys_from={keys_from!r} has no keys of its own to share. Let "
                "the later layers read from that same name."
            )
        self.layout = make.layout
        self.kv_heads = Axis("kv_heads", num_kv_heads)
        self.heads = Axis("heads", num_heads // num_kv_heads)
        self.head_dim = head_dim
        self.value_dim = head_dim if value_dim is None else value_dim
        self.window = window
        self.chunk = chunk
        self.scale = head_dim**-0.5 if scale is None else scale
        self.softcap = softcap
        self.clip = clip
        self.rotary = rotary
        self.dropout = Dropout(dropout)

        self.state: TokenState | SharedTokenState
        if keys_from is None:
            self.state = TokenState(
                make,
                kv_heads=num_kv_heads,
                key_dim=self.head_dim,
                value_dim=self.value_dim,
                window=window,
                shared_as=shared_as,
            )
        else:
            self.state = SharedTokenState(keys_from)

        def head_norm() -> RMSNorm | None:
            channels = Axis("head_dim", head_dim)
            return None if qk_norm_eps is None else RMSNorm(make, channels, qk_norm_eps)

        embed = Axis("embed", width)
        self.declare_projections(make, embed, bias=qkv_bias)
        # As data even when None, so that Flax lets a module be assigned later.
        self.q_norm = nnx.data(head_norm())
        self.k_norm = nnx.data(head_norm() if keys_from is None else None)
        value_axes = [self.kv_heads, self.heads, Axis("head_dim", self.value_dim)]
        self.o_proj = Linear(make, value_axes, [embed], bias=output_bias)

    @jax.named_scope("attention")
    def __call__(
        self, x: Hidden, context: Context, cache: BlockCache | None = None
    ) -> tuple[Hidden, BlockCache | None]:
        attended, cache = self.mix_tokens(x, context, cache)
        return self.o_proj(attended), cache

    @jax.named_scope("attention")
    def partial(
        self, x: Hidden, context: Context, cache: BlockCache | None = None
    ) -> tuple[PartialSum, BlockCache | None]:
        """The result before its all-reduce. Add others to it, and then take its `total()`."""
        attended, cache = self.mix_tokens(x, context, cache)
        return self.o_proj.partial(attended), cache

    def mix_tokens(
        self, x: Hidden, context: Context, cache: BlockCache | None
    ) -> tuple[Heads, BlockCache | None]:
        """Each head's output, before `o_proj`, and the new cache. Override it to gate the heads."""
        if isinstance(self.state, SharedTokenState):
            queries = self._prepare_queries(self.q_proj(x), context)
            visible = self._read_shared_keys(self.state, context)
            return self._head_outputs(queries, visible, context), cache
        return self.mix_heads(*self.project(x), context, cache)

    def mix_heads(
        self, queries: Heads, keys: Heads, values: Heads, context: Context, cache: BlockCache | None
    ) -> tuple[Heads, BlockCache | None]:
        """`mix_tokens` after `project`, for an override whose projections give more than those."""
        assert isinstance(self.state, TokenState)
        queries = self._prepare_queries(queries, context)
        new = self._prepare_keys_and_values(keys, values, context)
        visible, cache = self.state.update(new, context, cache)
        shared = self.state.shared(visible)
        if shared is not None:  # the stack hands these to the later blocks
            self.shared_keys = shared
        return self._head_outputs(queries, visible, context), cache

    def declare_projections(self, make: Builder, embed: Axis, *, bias: bool) -> None:
        """Make the layers that `project` uses. Override both for other kinds, such as a latent."""

        def projection(*heads: Axis, channels: int = self.head_dim) -> Linear:
            outputs = [self.kv_heads, *heads, Axis("head_dim", channels)]
            return Linear(make, [embed], outputs, bias=bias)

        # As many projections as can be are fused into one matrix product.
        if isinstance(self.state, SharedTokenState):
            self.q_proj = projection(self.heads)
        elif self.value_dim != self.head_dim:
            self.q_proj = projection(self.heads)
            self.k_proj = projection()
            self.v_proj = projection(channels=self.value_dim)
        elif self.layout.shards("heads") > 1:
            # Several devices share each KV head, so q is split in a way that k and v aren't.
            self.q_proj = projection(self.heads)
            self.kv_proj = projection(Axis.fused(k_proj=1, v_proj=1))
        else:
            self.qkv_proj = projection(Axis.fused(q_proj=self.heads.size, k_proj=1, v_proj=1))

    def project(self, x: Hidden) -> tuple[Heads, Heads, Heads]:
        """Queries, keys and values, each of shape (batch, seq, kv_heads, heads or 1, channels)."""
        if self.value_dim != self.head_dim:
            return self.q_proj(x), self.k_proj(x)[:, :, :, None], self.v_proj(x)[:, :, :, None]
        if self.layout.shards("heads") > 1:
            queries = self.q_proj(x)
            keys, values = jnp.split(self.kv_proj(x), 2, axis=3)
            return queries, keys, values
        group = self.heads.size
        queries, keys, values = jnp.split(self.qkv_proj(x), [group, group + 1], axis=3)
        return queries, keys, values

    def attend(
        self, queries: Heads, visible: VisibleKeys, context: Context, *, log_sum_exp: bool = False
    ) -> Attended:
        """Each query's weighted sum of the values that it sees.

        With `log_sum_exp`, the result also has that of the scores. An override can then add a sink
        to the softmax: `attended.scaled(jax.nn.sigmoid(attended.log_sum_exp - sinks))`.
        """
        scoring = Scoring(self.scale, self.softcap, returns_log_sum_exp=log_sum_exp)
        pattern = Pattern(context.is_causal, self.window, self.chunk)
        by_distance = context.distance_bias
        if by_distance is not None:
            by_distance = self._in_groups(by_distance.swapaxes(1, 2))[0, :, :, 0]
        options = ScoreOptions(
            mask=None if context.mask is None else self._in_groups(context.mask),
            bias=None if context.bias is None else self._in_groups(context.bias),
            distance_bias=by_distance,
            dropout=self._drop_weights if self.dropout.is_on else None,
            returns_weights=context.output_attentions,
        )
        return attend(self.layout, queries, visible, scoring, pattern, options)

    def _head_outputs(self, queries: Heads, visible: VisibleKeys, context: Context) -> Heads:
        attended = self.attend(queries, visible, context)

        if attended.weights is not None:  # the stack collects these, for `output_attentions`
            of_real_heads = attended.weights[:, :, : self.kv_heads.size, : self.heads.size]
            ungrouped = jax.lax.collapse(of_real_heads, 2, 4)
            self.weights = self.weights_type(ungrouped.astype(queries.dtype))
        # Zero the padded query heads. They average real values, and would give o_proj a gradient.
        output = self.layout.mask_padding(attended.values, self.heads, 3)
        return self.layout.constrain(output, *SPLIT_HEAD_AXES)

    def _prepare_queries(self, queries: Heads, context: Context) -> Heads:
        if self.q_norm is not None:
            queries = self.q_norm(queries)
        queries = self._clipped(queries)
        if context.rotations and self.rotary is not None:
            queries = context.rotations[self.rotary].of_queries(queries)
        return queries

    def _prepare_keys_and_values(self, keys: Heads, values: Heads, context: Context) -> KeyValues:
        if self.k_norm is not None:
            keys = self.k_norm(keys)
        keys = self._clipped(keys)
        values = self._clipped(values)
        if context.rotations and self.rotary is not None:
            keys = context.rotations[self.rotary](keys)
        # From (batch, seq, kv_heads, 1, channels) to a cache's (batch, kv_heads, seq, channels).
        return KeyValues(keys.squeeze(3).swapaxes(1, 2), values.squeeze(3).swapaxes(1, 2))

    def _clipped(self, heads: Heads) -> Heads:
        return heads if self.clip is None else heads.clip(-self.clip, self.clip)

    def _read_shared_keys(self, state: SharedTokenState, context: Context) -> VisibleKeys:
        visible = state.read(context)
        keys, values = visible.new
        _, kv_heads, _, key_dim = keys.shape
        shared = visible.window, kv_heads, key_dim, values.shape[-1]
        needed = self.window, self.layout.padded(self.kv_heads), self.head_dim, self.value_dim
        if shared != needed:  # a cache keeps only the sharing layer's window
            raise JaxModelsError(
                f"A layer that reads the keys shared as {state.name!r} needs the same window, KV "
                f"heads, head_dim and value_dim. Those are {shared}, and its own are {needed}."
            )
        return visible

    def _drop_weights(self, weights: Scores, first_query: jax.Array) -> Scores:
        """Apply dropout to the weights of the chunk of queries that begins at `first_query`.

        Each head has its own random key, so its draws stay on its device, whatever the padding.
        """
        assert self.dropout.key is not None
        chunk_key = jax.random.fold_in(self.dropout.key, first_query)

        def drop_head(weights: jax.Array, head_number: jax.Array) -> jax.Array:
            key = jax.random.fold_in(chunk_key, head_number)
            return dropout(weights, self.dropout.rate, key, rows=self.dropout.rows)

        kv_head, head = jnp.indices(weights.shape[1:3])
        drop_group = jax.vmap(drop_head, (1, 0), 1)
        return jax.vmap(drop_group, (1, 0), 1)(weights, kv_head * self.heads.size + head)

    def _in_groups(self, bias: ScoreBias) -> Bias:
        """`bias`, with its heads as a padded (kv_heads, heads). KV heads may come padded."""
        if bias.shape[1] == 1:
            return bias[:, None]
        grouped = bias.reshape(len(bias), -1, self.heads.size, *bias.shape[2:])
        padded_heads = self.layout.padded(self.kv_heads), self.layout.padded(self.heads)
        return pad_to(grouped, [len(bias), *padded_heads])
