"""OLMo 2 (Team OLMo, 2024): Llama's sublayers, normalized on their way out and not on their way in.

Queries and keys are normalized too, each over all of its heads together.
"""

from dataclasses import dataclass
from functools import partial

from flax import nnx

from jaxmodels.layers.attention import Attention
from jaxmodels.layers.context import Context
from jaxmodels.layers.feed_forward import Hidden
from jaxmodels.layers.norms import RMSNorm
from jaxmodels.layers.state.base import BlockCache
from jaxmodels.modeling.config import fixed
from jaxmodels.modeling.decoder import CausalLM
from jaxmodels.modeling.registry import register
from jaxmodels.models.llama.config import LlamaLikeConfig
from jaxmodels.models.llama.model import LlamaLikeDecoder, attention, feed_forward
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import Builder


@dataclass(frozen=True, kw_only=True)
class Olmo2Config(LlamaLikeConfig):
    """The architecture, under transformers' names. The defaults are transformers' too."""

    model_type: str = "olmo2"
    vocab_size: int = 50304
    rms_norm_eps: float = 1e-5
    sliding_window: int | None = fixed(None)
    layer_types: tuple[str, ...] | None = fixed(None)
    mlp_bias: bool = fixed(False)
    pad_token_id: int | None = 1
    bos_token_id: int | None = None
    eos_token_id: int | tuple[int, ...] | None = 50279

    @property
    def scalar_sums_in_a_block(self) -> int:
        """One for the keys' norm, and one for each of the two axes of the queries' heads."""
        return 3


def normalize_across_heads(make: Builder, attn: Attention, eps: float) -> None:
    channels, one_key = Axis("head_dim", attn.head_dim), Axis("fused", 1)  # in each group
    attn.q_norm = RMSNorm(make, [attn.kv_heads, attn.heads, channels], eps)
    attn.k_norm = RMSNorm(make, [attn.kv_heads, one_key, channels], eps)


class Olmo2Block(nnx.Module):
    """Attention and then feed-forward, each normalized and then added to the stream."""

    def __init__(self, make: Builder, config: Olmo2Config, index: int) -> None:
        norm = partial(RMSNorm, make, eps=config.rms_norm_eps)
        embed = Axis("embed", config.hidden_size)
        self.self_attn = attention(make, config, index)
        normalize_across_heads(make, self.self_attn, config.rms_norm_eps)
        self.post_attention_layernorm = norm(embed)
        self.mlp = feed_forward(make, config)
        self.post_feedforward_layernorm = norm(embed)

    def __call__(
        self, x: Hidden, context: Context, cache: BlockCache | None
    ) -> tuple[Hidden, BlockCache | None]:
        attended, cache = self.self_attn(x, context, cache)
        x = x + self.post_attention_layernorm(attended)
        return x + self.post_feedforward_layernorm(self.mlp(x)), cache


class Olmo2Model(LlamaLikeDecoder[Olmo2Config]):
    """OLMo 2 without a head: from tokens to hidden states."""

    config_class = Olmo2Config
    block_class = Olmo2Block


class Olmo2ForCausalLM(CausalLM[Olmo2Config]):
    """OLMo 2 as a language model. `model` is the bare `Olmo2Model`."""

    config_class = Olmo2Config
    decoder_class = Olmo2Model


for cls in (Olmo2ForCausalLM, Olmo2Model):
    register(cls)
