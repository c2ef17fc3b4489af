"""OLMoE (Muennighoff et al., 2024): many small experts, and OLMo 2's norms of queries and keys."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from jaxmodels.modeling.causal_lm import CausalLM
from jaxmodels.modeling.config import fixed
from jaxmodels.modeling.field_types import NonNegative
from jaxmodels.modeling.mixture import MixtureBlock, MixtureConfig, MixtureNames, softmax_mixture
from jaxmodels.modeling.registry import register
from jaxmodels.modeling.standard_decoder import StandardDecoder, attention
from jaxmodels.models.olmo2 import normalize_across_heads
from jaxmodels.sharding.parameters import Builder


@dataclass(frozen=True, kw_only=True)
class OlmoeConfig(MixtureConfig):
    """The architecture, under transformers' names. The defaults are transformers' too."""

    json_names: ClassVar[Mapping[str, str]] = {}

    model_type: str = "olmoe"
    vocab_size: int = 50304
    hidden_size: int = 2048
    intermediate_size: int = 2048
    num_hidden_layers: int = 16
    num_attention_heads: int = 16
    max_position_embeddings: int = 4096
    rms_norm_eps: float = 1e-5
    clip_qkv: NonNegative | None = None
    num_experts: int = 64
    num_experts_per_tok: int = 8
    norm_topk_prob: bool = False
    router_aux_loss_coef: float = 0.01
    sliding_window: int | None = fixed(None)
    pad_token_id: int | None = 1
    bos_token_id: int | None = None
    eos_token_id: int | tuple[int, ...] | None = 50279


@register
class OlmoeModel(StandardDecoder[OlmoeConfig]):
    """OLMoE without a head: from tokens to hidden states."""

    config_class = OlmoeConfig
    checkpoint_names = MixtureNames()

    def block(self, make: Builder, layer: int) -> MixtureBlock:
        config = self.config
        self_attn = attention(make, config, layer, clip=config.clip_qkv)
        normalize_across_heads(make, self_attn, config.rms_norm_eps)
        return MixtureBlock(make, config, self_attn, softmax_mixture(make, config))


@register
class OlmoeForCausalLM(CausalLM[OlmoeConfig]):
    """OLMoE as a language model. `model` is the bare `OlmoeModel`."""

    config_class = OlmoeConfig
    decoder_class = OlmoeModel
    checkpoint_names = MixtureNames()
