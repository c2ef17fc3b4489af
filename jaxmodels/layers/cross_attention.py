"""Cross-attention: queries from a decoder's tokens, and keys and values from an encoder's."""

from typing import Any

from jaxmodels.errors import JaxModelsError
from jaxmodels.kernels.attention.interface import Heads, KeyValues
from jaxmodels.layers.attention import Attention
from jaxmodels.layers.context import Context
from jaxmodels.layers.feed_forward import Hidden
from jaxmodels.layers.intermediates import CrossAttentionWeights
from jaxmodels.layers.linear import Linear
from jaxmodels.layers.state.base import BlockCache
from jaxmodels.layers.state.per_token import SourceState
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import Builder


class CrossAttention(Attention):
    """Attends to `context.source`. A cache keeps its keys and values, so they are projected once.

    It takes the arguments of `Attention`. Without `key_bias`, only the queries and values have the
    bias that `qkv_bias` asks for.
    """

    weights_type = CrossAttentionWeights

    def __init__(self, make: Builder, width: int, *, key_bias: bool = True, **options: Any) -> None:
        self.key_bias = key_bias
        super().__init__(make, width, **options)
        self.state = SourceState(
            make, kv_heads=self.kv_heads.size, key_dim=self.head_dim, value_dim=self.value_dim
        )

    def declare_projections(self, make: Builder, embed: Axis, *, bias: bool) -> None:
        key, value = Axis("head_dim", self.head_dim), Axis("head_dim", self.value_dim)
        self.q_proj = Linear(make, [embed], [self.kv_heads, self.heads, key], bias=bias)
        self.k_proj = Linear(make, [embed], [self.kv_heads, key], bias=bias and self.key_bias)
        self.v_proj = Linear(make, [embed], [self.kv_heads, value], bias=bias)

    def mix_tokens(
        self, x: Hidden, context: Context, cache: BlockCache | None
    ) -> tuple[Heads, BlockCache | None]:
        assert isinstance(self.state, SourceState)
        if context.source is None:
            raise JaxModelsError(
                "This decoder needs its encoder's output. Call the whole model with the encoder's "
                "input, which later calls with the same cache may leave out."
            )
        hidden = context.source.hidden
        if hidden is None:
            visible, cache = self.state.read(context, cache)
        else:
            new = KeyValues(self.k_proj(hidden).swapaxes(1, 2), self.v_proj(hidden).swapaxes(1, 2))
            visible, cache = self.state.update(new, context, cache)
        # Masks and biases are for the decoder's own tokens.
        across = context._replace(mask=None, bias=None, distance_bias=None, is_causal=False)
        return self._head_outputs(self.q_proj(x), visible, across), cache
