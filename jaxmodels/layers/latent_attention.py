"""Multi-head latent attention (Liu et al., 2024): all heads' keys and values come from one vector.

A token has a latent and a short rotary key, which all heads share, and a cache keeps only those.
`kv_b_proj` maps the latent to the rest of each head's key, and to its value. That is linear, so
there are two ways to attend:

- *Expanded*: apply it to every latent, and attend as usual. This is the cheaper for a whole text.
- *Folded*: apply its transpose to the queries, attend to the latents themselves, and apply it to
  the result. Nothing is computed again for old tokens, so this is the way to read a cache.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmodels.kernels.attention import Attended, Heads, KeyValues, VisibleKeys, unstacked
from jaxmodels.kernels.dot import precision_for
from jaxmodels.kernels.quantized import rounded_inputs
from jaxmodels.layers.attention import Attention
from jaxmodels.layers.context import Context
from jaxmodels.layers.dropout import Dropout
from jaxmodels.layers.feed_forward import Hidden
from jaxmodels.layers.linear import Factors, Linear
from jaxmodels.layers.norms import RMSNorm
from jaxmodels.layers.state.base import BlockCache
from jaxmodels.layers.state.per_token import TokenState
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import Builder, find_nodes

ByHead = Float[Array, "batch seq heads channels"]


class LatentSizes(NamedTuple):
    query_rank: int | None  # None if the queries come straight from the stream
    latent: int
    rotary: int  # the channels of a query or key that turn
    still: int  # and those that don't
    value: int


class LatentState(TokenState):
    """The rotary key in place of the keys, and the latent in place of the values.

    Every device that has some of the heads needs all of both. So a cache has a KV head for each of
    those devices, and they are all equal.
    """

    def __init__(self, make: Builder, sizes: LatentSizes) -> None:
        copies = make.layout.shards("kv_heads")
        super().__init__(make, kv_heads=copies, key_dim=sizes.rotary, value_dim=sizes.latent)

    def update(
        self, new: KeyValues, context: Context, cache: BlockCache | None
    ) -> tuple[VisibleKeys, BlockCache | None]:
        if cache is not None:
            new = jax.tree.map(lambda x: x.repeat(self.kv_heads, axis=1), new)
        return super().update(new, context, cache)


class LatentAttention(Attention):
    """An `Attention` whose rotary embedding must span `sizes.rotary` channels.

    With `bias`, the layers that read or write the stream have one, except for a `q_proj`.
    """

    def __init__(
        self,
        make: Builder,
        width: int,
        sizes: LatentSizes,
        *,
        num_heads: int,
        scale: float,
        norm_eps: float,
        bias: bool,
        dropout: float,
    ) -> None:
        self.sizes = sizes
        self.norm_eps = norm_eps
        super().__init__(
            make,
            width,
            num_heads=num_heads,
            num_kv_heads=num_heads,
            head_dim=sizes.rotary + sizes.still,
            value_dim=sizes.value,
            qkv_bias=bias,
            output_bias=bias,
            scale=scale,
            dropout=dropout,
        )
        self.state = LatentState(make, sizes)

    def declare_projections(self, make: Builder, embed: Axis, *, bias: bool) -> None:
        sizes = self.sizes
        queries = [self.kv_heads, Axis("head_dim", self.head_dim)]
        # The bottlenecks are named as the stream is, so that FSDP splits the matrices after them.
        if sizes.query_rank is None:
            self.q_proj = Linear(make, [embed], queries, bias=False)
        else:
            narrow = Axis("embed", sizes.query_rank)
            self.q_a_proj = Linear(make, [embed], [narrow], bias=bias)
            self.q_a_layernorm = RMSNorm(make, narrow, self.norm_eps)
            self.q_b_proj = Linear(make, [narrow], queries, bias=False)

        latent = Axis("embed", sizes.latent)
        with_rotary_key = Axis("embed", sizes.latent + sizes.rotary)
        keys_and_values = [self.kv_heads, Axis("head_dim", sizes.still + sizes.value)]
        self.kv_a_proj_with_mqa = Linear(make, [embed], [with_rotary_key], bias=bias)
        self.kv_a_layernorm = RMSNorm(make, latent, self.norm_eps)
        self.kv_b_proj = Linear(make, [latent], keys_and_values, bias=False)

    def project(self, x: Hidden) -> tuple[Heads, Heads, Heads]:
        """The queries with their rotary channels first, the rotary key, and the latent."""
        if self.sizes.query_rank is None:
            queries = self.q_proj(x)
        else:
            queries = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x)))
        queries = jnp.roll(queries, self.sizes.rotary, axis=-1)
        latent, rotary_key = jnp.split(self.kv_a_proj_with_mqa(x), [self.sizes.latent], axis=-1)
        # If `kv_b_proj` rounds its inputs, that must come before a fold can skip them.
        latent = rounded_inputs(self.kv_a_layernorm(latent), self.kv_b_proj.weight)
        return queries[:, :, :, None], rotary_key[:, :, None, None], latent[:, :, None, None]

    def attend(
        self, queries: Heads, visible: VisibleKeys, context: Context, *, log_sum_exp: bool = False
    ) -> Attended:
        if visible.cached is None:
            visible = visible._replace(new=self._expanded(visible.new))
        elif self._needs_each_heads_keys(context):
            visible = visible._replace(cached=self._expanded(unstacked(visible.cached)))
        else:
            return self._attend_folded(queries, visible, context, log_sum_exp=log_sum_exp)
        return super().attend(queries, visible, context, log_sum_exp=log_sum_exp)

    def _needs_each_heads_keys(self, context: Context) -> bool:
        has_dropout = any(dropout.is_on for dropout in find_nodes(self, Dropout).values())
        changes_scores = context.mask is not None or context.bias is not None
        return has_dropout or changes_scores or context.output_attentions

    def _expanded(self, stored: KeyValues) -> KeyValues:
        """Each head's keys and values, from the rotary keys and the latents."""
        rotary_keys, latents = stored.keys[:, :1], stored.values[:, 0]
        by_head = self.kv_b_proj(latents).swapaxes(1, 2)
        still_keys, values = jnp.split(by_head, [self.sizes.still], axis=-1)
        rotary_keys = jnp.broadcast_to(rotary_keys, (*by_head.shape[:-1], self.sizes.rotary))
        return KeyValues(jnp.concatenate([rotary_keys, still_keys], axis=-1), values)

    def _attend_folded(
        self, queries: Heads, visible: VisibleKeys, context: Context, *, log_sum_exp: bool
    ) -> Attended:
        sizes = self.sizes
        weight = self._gathered(self.kv_b_proj.factors, queries.dtype)
        turned, still = jnp.split(queries.squeeze(3), [sizes.rotary], axis=-1)
        for_latents = _times_transpose(weight, still, slice(sizes.still))
        folded = jnp.concatenate([turned, for_latents], axis=-1)

        # The heads on a device are the group of its one KV head.
        batch, seq, heads, width = folded.shape
        grouped = folded.reshape(batch, seq, self.layout.shards("kv_heads"), -1, width)
        latent_keys = visible._replace(is_latent=True)
        attended = super().attend(grouped, latent_keys, context, log_sum_exp=log_sum_exp)
        attended = jax.tree.map(lambda x: x.reshape(batch, seq, heads, 1, *x.shape[4:]), attended)

        values = _times(weight, attended.values.squeeze(3), slice(sizes.still, None))
        return attended._replace(values=values[:, :, :, None])

    def _gathered(self, weight: Factors, dtype: jnp.dtype) -> Factors:
        """In `dtype`, and without FSDP's split or its padding."""
        latent = self.sizes.latent
        matrix = self.layout.constrain(weight.matrix.astype(dtype), "kv_heads")[..., :latent]
        if weight.up is None or weight.down is None:
            return Factors(matrix)
        down = self.layout.constrain(weight.down.astype(dtype))[:, :latent]
        return Factors(matrix, weight.up.astype(dtype), down, weight.ranks)


def _times(weight: Factors, x: ByHead, rows: slice) -> ByHead:
    """Each head's `x` times these `rows` of its own part of the weight."""
    y = _product(x, weight.matrix[:, rows], summed_axis=-1)
    if weight.up is None or weight.down is None:
        return y
    narrow = _in_use(weight, _product(x, weight.down, summed_axis=-1))
    return y + _product(narrow, weight.up[:, rows], summed_axis=-1)


def _times_transpose(weight: Factors, y: ByHead, rows: slice) -> ByHead:
    x = _product(y, weight.matrix[:, rows], summed_axis=-2)
    if weight.up is None or weight.down is None:
        return x
    narrow = _in_use(weight, _product(y, weight.up[:, rows], summed_axis=-2))
    return x + _product(narrow, weight.down, summed_axis=-2)


def _in_use(weight: Factors, narrow: Float[Array, "batch seq heads rank"]) -> jax.Array:
    return narrow if weight.ranks is None else jnp.where(weight.ranks[:, :, None], narrow, 0)


def _product(x: ByHead, matrix: Float[Array, "*heads rows columns"], summed_axis: int) -> ByHead:
    """By one matrix, or one for each head. A CPU takes bfloat16 only with the heads first."""
    heads = (0,) * (matrix.ndim - 2)
    dims = ((3,), (summed_axis % matrix.ndim,)), (heads, heads)
    y = jax.lax.dot_general(
        jnp.moveaxis(x, 2, 0), matrix, dims, precision_for(x.dtype), jnp.float32
    )
    return jnp.moveaxis(y, 0, 2).astype(x.dtype)
