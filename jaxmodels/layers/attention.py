"""The one attention: multi-head, grouped-query and multi-query, with or without a cache.

Query heads are kept as (kv_heads, heads): a group of `heads` for each KV head. Both axes can be
split and padded on their own, and a device always has the KV heads that its queries need.
"""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxmodels.kernels.attention import (
    KV_AXES,
    MASKED,
    SPLIT_HEAD_AXES,
    Attended,
    Heads,
    KeyValues,
    Scoring,
    VisibleKeys,
    attention_with_dropout,
    biased_attention,
    explicit_attention,
    unstacked,
)
from jaxmodels.kernels.dispatch import causal_attention, paged_attention
from jaxmodels.layers.context import Context
from jaxmodels.layers.dropout import Dropout, dropout
from jaxmodels.layers.feed_forward import Hidden
from jaxmodels.layers.intermediates import AttentionWeights
from jaxmodels.layers.linear import Linear
from jaxmodels.layers.norms import RMSNorm
from jaxmodels.layers.partial_sums import PartialSum
from jaxmodels.layers.state.base import BlockCache
from jaxmodels.layers.state.per_token import TokenState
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
        qkv_bias: Whether q, k and v have biases.
        output_bias: Whether the output projection has one.
        qk_norm_eps: Gives each query and key head an RMSNorm, before the rotary embedding. For
            another kind of norm, assign `q_norm` and `k_norm` afterwards.
        window: A token then sees itself and the `window - 1` before it.
        scale: Multiplies the scores. By default, `head_dim ** -0.5`.
        softcap: Squashes the scores to within this, with tanh.
        clip: Keeps queries, keys and values within this of zero, after any norms.
        rotary: Which of the decoder's rotary embeddings to use, if it has several. None for none.
        dropout: Of the attention weights, in training. It rules the fused kernels out.
    """

    def __init__(
        self,
        make: Builder,
        width: int,
        *,
        num_heads: int,
        num_kv_heads: int,
        head_dim: int,
        qkv_bias: bool = False,
        output_bias: bool = False,
        qk_norm_eps: float | None = None,
        window: int | None = None,
        scale: float | None = None,
        softcap: float | None = None,
        clip: float | None = None,
        rotary: int | None = 0,
        dropout: float = 0.0,
    ) -> None:
        embed, channels = Axis("embed", width), Axis("head_dim", head_dim)
        self.kv_heads = Axis("kv_heads", num_kv_heads)
        self.heads = Axis("heads", num_heads // num_kv_heads)
        self.layout = make.layout
        self.head_dim, self.window, self.rotary = head_dim, window, rotary
        self.scale, self.softcap = head_dim**-0.5 if scale is None else scale, softcap
        self.clip, self.dropout = clip, Dropout(dropout)

        def project(heads: Axis) -> Linear:
            return Linear(make, [embed], [self.kv_heads, heads, channels], bias=qkv_bias)

        if make.layout.shards("heads") == 1:
            self.qkv_proj = project(Axis.fused(q_proj=self.heads.size, k_proj=1, v_proj=1))
        else:  # several devices share each KV head, so q is split in a way that k and v aren't
            self.q_proj = project(self.heads)
            self.kv_proj = project(Axis.fused(k_proj=1, v_proj=1))
        # As data even when None, so that Flax lets a module be assigned later.
        self.q_norm = nnx.data(
            None if qk_norm_eps is None else RMSNorm(make, channels, qk_norm_eps)
        )
        self.k_norm = nnx.data(
            None if qk_norm_eps is None else RMSNorm(make, channels, qk_norm_eps)
        )
        self.state = TokenState(
            make, kv_heads=num_kv_heads, key_dim=head_dim, value_dim=head_dim, window=window
        )
        self.o_proj = Linear(make, [self.kv_heads, self.heads, channels], [embed], bias=output_bias)

    @jax.named_scope("attention")
    def __call__(
        self, x: Hidden, context: Context, cache: BlockCache | None = None
    ) -> tuple[Hidden, BlockCache | None]:
        attended, cache = self._attend(x, context, cache)
        return self.o_proj(attended), cache

    @jax.named_scope("attention")
    def partial(
        self, x: Hidden, context: Context, cache: BlockCache | None = None
    ) -> tuple[PartialSum, BlockCache | None]:
        """The result before its all-reduce. Add others to it, and then take its `total()`."""
        attended, cache = self._attend(x, context, cache)
        return self.o_proj.partial(attended), cache

    def _attend(
        self, x: Hidden, context: Context, cache: BlockCache | None
    ) -> tuple[Heads, BlockCache | None]:
        q, k, v = self._project(x)
        q = q if self.q_norm is None else self.q_norm(q)
        k = k if self.k_norm is None else self.k_norm(k)
        if self.clip is not None:
            q, k, v = (heads.clip(-self.clip, self.clip) for heads in (q, k, v))
        if context.rotations and self.rotary is not None:
            rotate = context.rotations[self.rotary]
            q, k = rotate.of_queries(q), rotate(k)

        new = KeyValues(*(heads.squeeze(3).swapaxes(1, 2) for heads in (k, v)))
        is_plain = cache is None and context.mask is None and not self.dropout.is_on
        if self.layout.shards("sequence") > 1 and not is_plain:  # else the kernel gathers them
            new = KeyValues(*(self.layout.constrain(each, *KV_AXES) for each in new))
        visible, cache = self.state.update(new, context, cache)
        attended, _, weights = self.attend(q, visible, context)
        if weights is not None and context.output_attentions:
            weights = weights[:, :, : self.kv_heads.size, : self.heads.size]
            self.weights = AttentionWeights(jax.lax.collapse(weights, 2, 4).astype(q.dtype))
        if cache is None and context.mask is None and context.is_causal:
            # Forms differ in what padding sees, and on the left it predicts a row's first token.
            attended = jnp.where(visible.tokens.token_mask[:, :, None, None, None], attended, 0)
        # A padded query head still averages real values, which would give o_proj a gradient.
        attended = self.layout.mask_padding(attended, self.heads, 3)
        return self.layout.constrain(attended, *SPLIT_HEAD_AXES), cache

    def attend(
        self, queries: Heads, visible: VisibleKeys, context: Context, *, log_sum_exp: bool = False
    ) -> Attended:
        """Each query's weighted sum of the values that it sees."""
        q, new, tokens, cached, table = queries, *visible[:4]
        scoring = Scoring(self.scale, self.softcap, self.window)
        is_described = context.is_causal or context.mask is not None
        if log_sum_exp or context.output_attentions or context.bias is not None or not is_described:
            return self._attend_explicitly(scoring, q, visible, context)
        if table and cached:
            return Attended(paged_attention(self.layout, scoring, q, new, cached, tokens, table))
        if context.mask is not None:
            bias, drop = self._grouped(context.mask), self._drop
            return Attended(biased_attention(scoring, q, unstacked(cached or new), bias, drop))
        if self.dropout.is_on:
            cached = cached and unstacked(cached)
            return Attended(attention_with_dropout(self._drop, scoring, q, new, cached, tokens))
        return Attended(causal_attention(self.layout, scoring, q, new, cached, tokens))

    def _attend_explicitly(
        self, scoring: Scoring, q: Heads, visible: VisibleKeys, context: Context
    ) -> Attended:
        if visible.table is not None:
            raise NotImplementedError("A paged cache gives no log-sum-exp or weights.")
        kv, tokens = unstacked(visible.cached or visible.new), visible.tokens
        if visible.cached is not None:
            sees = tokens.causal_mask(jnp.arange(kv.length), self.window)
        elif context.is_causal:
            sees = tokens.sees(tokens, self.window)
        else:
            distance = abs(tokens.slots[:, :, None] - tokens.slots[:, None])
            sees = tokens.token_mask[:, None] & (distance < (self.window or kv.length + 1))
            if tokens.documents is not None:
                sees &= tokens.documents[:, :, None] == tokens.documents[:, None]
        bias = jnp.where(sees, 0, MASKED)[:, None, None]
        if context.mask is not None:
            bias = self._grouped(context.mask)
        if context.bias is not None:
            bias = bias + self._grouped(context.bias)
        return explicit_attention(scoring, q, kv, bias, self._drop)

    def _project(self, x: Hidden) -> list[Heads]:
        if self.layout.shards("heads") == 1:
            return jnp.split(self.qkv_proj(x), [self.heads.size, self.heads.size + 1], axis=3)
        return [self.q_proj(x), *jnp.split(self.kv_proj(x), 2, axis=3)]

    def _drop(self, weights: jax.Array, chunk: jax.Array | int = 0) -> jax.Array:
        """A key for each head: the draws then stay on its device, and don't depend on padding."""
        if not self.dropout.is_on:
            return weights
        key = jax.random.fold_in(self.dropout.key, chunk)  # type: ignore[arg-type]

        def drop_head(weights: jax.Array, number: jax.Array) -> jax.Array:
            own = jax.random.fold_in(key, number)
            return dropout(weights, self.dropout.rate, own, rows=self.dropout.rows)

        kv_head, head = jnp.indices(weights.shape[1:3])
        drop_group = jax.vmap(drop_head, (1, 0), 1)
        return jax.vmap(drop_group, (1, 0), 1)(weights, kv_head * self.heads.size + head)

    def _grouped(self, mask: jax.Array) -> jax.Array:
        """As (batch, kv_heads, heads, seq, keys), or broadcastable. KV heads may come padded."""
        if mask.shape[1] == 1:
            return mask[:, None]
        grouped = mask.reshape(len(mask), -1, self.heads.size, *mask.shape[2:])
        return pad_to(grouped, [len(mask), *map(self.layout.padded, (self.kv_heads, self.heads))])
