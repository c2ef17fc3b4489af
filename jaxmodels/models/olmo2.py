"""OLMo 2 (Team OLMo, 2024): Llama's sublayers, normalized on their way out and not on their way in.

Queries and keys are normalized too, each over all of its heads together.
"""

from dataclasses import dataclass

from flax import nnx

from jaxmodels.layers.attention import Attention
from jaxmodels.layers.context import Context
from jaxmodels.layers.feed_forward import Hidden
from jaxmodels.layers.norms import RMSNorm
from jaxmodels.layers.state.base import BlockCache
from jaxmodels.modeling.causal_lm import CausalLM
from jaxmodels.modeling.config import fixed
from jaxmodels.modeling.registry import register
from jaxmodels.modeling.standard_decoder import (
    StandardConfig,
    StandardDecoder,
    attention,
    feed_forward,
    rms_norm,
)
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import Builder


@dataclass(frozen=True, kw_only=True)
class Olmo2Config(StandardConfig):
    """The architecture, under transformers' names. The defaults are transformers' too."""

    model_type: str = "olmo2"
    vocab_size: int = 50304
    rms_norm_eps: float = 1e-5
    sliding_window: None = fixed(None)
    layer_types: None = fixed(None)
    mlp_bias: bool = fixed(False)
    pad_token_id: int | None = 1
    bos_token_id: int | None = None
    eos_token_id: int | tuple[int, ...] | None = 50279


def normalize_across_heads(make: Builder, attn: Attention, eps: float) -> None:
    """Give `attn` one norm over all its query heads, and one over all its key heads."""
    channels = Axis("head_dim", attn.head_dim)
    one_key = Axis("fused", 1)  # where queries have the heads of a group
    attn.q_norm = RMSNorm(make, [attn.kv_heads, attn.heads, channels], eps)
    attn.k_norm = RMSNorm(make, [attn.kv_heads, one_key, channels], eps)


class Olmo2Block(nnx.Module):
    """Attention and then feed-forward, each normalized and then added to the stream."""

    def __init__(self, make: Builder, config: StandardConfig, self_attn: Attention) -> None:
        self.self_attn = self_attn
        normalize_across_heads(make, self.self_attn, config.rms_norm_eps)
        self.post_attention_layernorm = rms_norm(make, config)
        self.mlp = feed_forward(make, config)
        self.post_feedforward_layernorm = rms_norm(make, config)

    def __call__(
        self, x: Hidden, context: Context, cache: BlockCache | None
    ) -> tuple[Hidden, BlockCache | None]:
        attended, cache = self.self_attn(x, context, cache)
        x = x + self.post_attention_layernorm(attended)
        return x + self.post_feedforward_layernorm(self.mlp(x)), cache


@register
class Olmo2Model(StandardDecoder[Olmo2Config]):
    """OLMo 2 without a head: from tokens to hidden states."""

    config_class = Olmo2Config

    def block(self, make: Builder, layer: int) -> Olmo2Block:
        return Olmo2Block(make, self.config, attention(make, self.config, layer))


@register
class Olmo2ForCausalLM(CausalLM[Olmo2Config]):
    """OLMo 2 as a language model. `model` is the bare `Olmo2Model`."""

    config_class = Olmo2Config
    decoder_class = Olmo2Model
