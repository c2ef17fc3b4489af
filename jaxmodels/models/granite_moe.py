"""Granite MoE (Granite Team, 2024): Granite and its multipliers, with experts."""

from dataclasses import dataclass

import jax

from jaxmodels.layers.context import Context
from jaxmodels.layers.experts import MixtureOfExperts
from jaxmodels.layers.feed_forward import Hidden
from jaxmodels.layers.state.base import BlockCache
from jaxmodels.modeling.config import fixed
from jaxmodels.modeling.registry import register
from jaxmodels.models.granite import (
    GraniteBlock,
    GraniteConfig,
    GraniteForCausalLM,
    GraniteModel,
    scaled,
)
from jaxmodels.models.mixture import MixtureConfig, MixtureNames, mixture
from jaxmodels.sharding.parameters import Builder

NAMES = MixtureNames(
    renames={
        r"\.mlp\.gate\.": ".block_sparse_moe.router.layer.",
        r"\.mlp\.experts\.": ".block_sparse_moe.",
        r"\.down_proj\.": ".output_linear.",
    },
    fused={"input_linear": ("gate_proj", "up_proj")},
    stacked=("block_sparse_moe",),
)


@dataclass(frozen=True, kw_only=True)
class GraniteMoeConfig(MixtureConfig, GraniteConfig):
    """The architecture, under transformers' names. The defaults are transformers' too."""

    model_type: str = "granitemoe"
    sliding_window: int | None = fixed(None)


class GraniteMoeBlock(GraniteBlock):
    """Attention and then the experts, each scaled before it is added to the stream."""

    def feed_forward(self, make: Builder, config: GraniteMoeConfig, index: int) -> MixtureOfExperts:
        return mixture(make, config)

    def __call__(  # type: ignore[override]
        self, x: Hidden, context: Context, cache: BlockCache | None
    ) -> tuple[Hidden, BlockCache | None, jax.Array]:
        attended, cache = self.self_attn(self.input_layernorm(x), context, cache)
        x = x + scaled(attended, self.residual_multiplier)
        fed, router_logits = self.mlp(self.post_attention_layernorm(x), context)
        return x + scaled(fed, self.residual_multiplier), cache, router_logits


class GraniteMoeModel(GraniteModel):
    """Granite MoE without a head: from tokens to hidden states."""

    config_class = GraniteMoeConfig
    block_class = GraniteMoeBlock
    checkpoint_names = NAMES


class GraniteMoeForCausalLM(GraniteForCausalLM):
    """Granite MoE as a language model. `model` is the bare `GraniteMoeModel`."""

    config_class = GraniteMoeConfig
    decoder_class = GraniteMoeModel
    checkpoint_names = NAMES


for cls in (GraniteMoeForCausalLM, GraniteMoeModel):
    register(cls)
