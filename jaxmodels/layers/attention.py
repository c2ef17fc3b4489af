"""The one attention: multi-head, grouped-query and multi-query, with or without a cache.

Query heads are kept as (kv_heads, heads): a group of `heads` for each KV head. Both axes can be
split and padded on their own, and a device always has the KV heads that its queries need.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxmodels.layers.attend import HEAD_AXES, Heads, attend, attend_causally
from jaxmodels.layers.cache import CACHE_AXES, LayerCache
from jaxmodels.layers.dropout import Key, dropout
from jaxmodels.layers.feed_forward import Hidden
from jaxmodels.layers.linear import Linear
from jaxmodels.layers.norms import RMSNorm
from jaxmodels.layers.partial_sums import PartialSum
from jaxmodels.layers.rotary import Rotation
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.layout import pad_to
from jaxmodels.sharding.parameters import Builder


class AttentionContext(NamedTuple):
    """What the layers of one forward pass share: where each token is, and what it may see."""

    mask: Float[Array, "#batch #all_heads #seq keys"] | None  # without one, attention is causal
    rotation: Rotation | None = None
    order: Any = None  # an `Order`, for causal attention and the cache


class Attention(nnx.Module):
    """Self-attention, called with a block's `context` and `cache`. It also returns the new cache.

    With `window`, a token sees itself and the `window - 1` before it. With `qk_norm_eps`, each
    query and key head is normalized.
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
        dropout: float = 0.0,
    ) -> None:
        embed, channels = Axis("embed", width), Axis("head_dim", head_dim)
        self.kv_heads = Axis("kv_heads", num_kv_heads)
        self.heads = Axis("heads", num_heads // num_kv_heads)
        self.layout = make.layout
        self.window = window
        self.dropout = dropout

        def project(heads: Axis) -> Linear:
            return Linear(make, [embed], [self.kv_heads, heads, channels], bias=qkv_bias)

        if make.layout.shards("heads") == 1:
            self.qkv_proj = project(Axis.fused(q_proj=self.heads.size, k_proj=1, v_proj=1))
        else:  # several devices share each KV head, so q is split in a way that k and v aren't
            self.q_proj = project(self.heads)
            self.kv_proj = project(Axis.fused(k_proj=1, v_proj=1))
        self.q_norm = None if qk_norm_eps is None else RMSNorm(make, channels, qk_norm_eps)
        self.k_norm = None if qk_norm_eps is None else RMSNorm(make, channels, qk_norm_eps)
        self.o_proj = Linear(make, [self.kv_heads, self.heads, channels], [embed], bias=output_bias)

    @jax.named_scope("attention")
    def __call__(
        self, x: Hidden, context: AttentionContext, cache: LayerCache | None = None, key: Key = None
    ) -> tuple[Hidden, LayerCache | None]:
        attended, cache = self._attend(x, context, cache, key)
        return self.o_proj(attended), cache

    @jax.named_scope("attention")
    def partial(
        self, x: Hidden, context: AttentionContext, cache: LayerCache | None = None
    ) -> tuple[PartialSum, LayerCache | None]:
        """The result before its all-reduce. Add others to it, and then take its `total()`."""
        attended, cache = self._attend(x, context, cache, None)
        return self.o_proj.partial(attended), cache

    def _attend(
        self, x: Hidden, context: AttentionContext, cache: LayerCache | None, key: Key
    ) -> tuple[Heads, LayerCache | None]:
        q, k, v = self._project(x)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        if context.rotation is not None:
            q, k = context.rotation(q), context.rotation(k)

        new = LayerCache(*(heads.squeeze(3).swapaxes(1, 2) for heads in (k, v)))
        if cache is not None:
            slots = jnp.where(context.order.real, context.order.slots, cache.keys.shape[2])
            written = cache.write(new, slots)
            cache = LayerCache(*(self.layout.constrain(a, *CACHE_AXES) for a in written))

        if context.mask is None:
            attended = attend_causally(q, new, cache, context.order, self.window, self.layout)
        else:
            bias = self._grouped(context.mask)
            attended = attend(q, cache or new, bias, partial(self._drop, key=key))
        # A padded query head still averages real values, which would give o_proj a gradient.
        attended = self.layout.mask_padding(attended, self.heads, 3)
        return self.layout.constrain(attended, *HEAD_AXES), cache

    def _project(self, x: Hidden) -> list[Heads]:
        if self.layout.shards("heads") == 1:
            return jnp.split(self.qkv_proj(x), [self.heads.size, self.heads.size + 1], axis=3)
        return [self.q_proj(x), *jnp.split(self.kv_proj(x), 2, axis=3)]

    def _drop(self, weights: jax.Array, key: Key) -> jax.Array:
        """A key for each head: the draws then stay on its device, and don't depend on padding."""
        if key is None:
            return weights

        def drop_head(weights: jax.Array, number: jax.Array) -> jax.Array:
            return dropout(weights, self.dropout, jax.random.fold_in(key, number))

        kv_head, head = jnp.indices(weights.shape[1:3])
        drop_group = jax.vmap(drop_head, (1, 0), 1)
        return jax.vmap(drop_group, (1, 0), 1)(weights, kv_head * self.heads.size + head)

    def _grouped(self, mask: jax.Array) -> jax.Array:
        """As (batch, kv_heads, heads, seq, keys), or broadcastable to that."""
        if mask.shape[1] == 1:
            return mask[:, None]
        grouped = mask.reshape(len(mask), self.kv_heads.size, self.heads.size, *mask.shape[2:])
        return pad_to(grouped, [len(mask), *map(self.layout.padded, (self.kv_heads, self.heads))])
