"""Granite MoE (Granite Team, 2024): Granite and its multipliers, with experts."""

from dataclasses import dataclass

from flax import nnx

from jaxmodels.layers.context import Context
from jaxmodels.layers.experts import RouterLogits
from jaxmodels.layers.feed_forward import Hidden
from jaxmodels.layers.state.base import BlockCache
from jaxmodels.modeling.config import fixed
from jaxmodels.modeling.mixture import MixtureConfig, MixtureNames, softmax_mixture
from jaxmodels.modeling.names import CheckpointNames
from jaxmodels.modeling.registry import register
from jaxmodels.modeling.standard_decoder import attention, rms_norm
from jaxmodels.models.granite import GraniteConfig, GraniteForCausalLM, GraniteModel, scaled
from jaxmodels.sharding.parameters import Builder

NAMES = MixtureNames(
    renames={
        r"\.mlp\.gate\.": ".block_sparse_moe.router.layer.",
        r"\.mlp\.experts\.": ".block_sparse_moe.",
        r"\.down_proj\.": ".output_linear.",
    },
    fused={"input_linear": ("gate_proj", "up_proj")},
    stacked=("block_sparse_moe",),
    beside_joined_experts=CheckpointNames(),
)


@dataclass(frozen=True, kw_only=True)
class GraniteMoeConfig(MixtureConfig, GraniteConfig):
    """The architecture, under transformers' names. The defaults are transformers' too."""

    model_type: str = "granitemoe"
    sliding_window: None = fixed(None)
    layer_types: None = fixed(None)


class GraniteMoeBlock(nnx.Module):
    """Attention and then the experts, each scaled before it is added to the stream."""

    def __init__(self, make: Builder, config: GraniteMoeConfig, layer: int) -> None:
        self.input_layernorm = rms_norm(make, config)
        self.self_attn = attention(make, config, layer, scale=config.attention_multiplier)
        self.post_attention_layernorm = rms_norm(make, config)
        self.mlp = softmax_mixture(make, config)
        self.residual_multiplier = config.residual_multiplier

    def __call__(
        self, x: Hidden, context: Context, cache: BlockCache | None
    ) -> tuple[Hidden, BlockCache | None, RouterLogits]:
        attended, cache = self.self_attn(self.input_layernorm(x), context, cache)
        x = x + scaled(attended, self.residual_multiplier)
        transformed, router_logits = self.mlp(self.post_attention_layernorm(x), context)
        return x + scaled(transformed, self.residual_multiplier), cache, router_logits


@register
class GraniteMoeModel(GraniteModel):
    """Granite MoE without a head: from tokens to hidden states."""

    config_class = GraniteMoeConfig
    checkpoint_names = NAMES
    config: GraniteMoeConfig

    def block(self, make: Builder, layer: int) -> GraniteMoeBlock:
        return GraniteMoeBlock(make, self.config, layer)


@register
class GraniteMoeForCausalLM(GraniteForCausalLM):
    """Granite MoE as a language model. `model` is the bare `GraniteMoeModel`."""

    config_class = GraniteMoeConfig
    decoder_class = GraniteMoeModel
    checkpoint_names = NAMES
