"""OLMoE (Muennighoff et al., 2024): many small experts, and OLMo 2's norms of queries and keys."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from jaxmodels.errors import is_number
from jaxmodels.modeling.config import fixed
from jaxmodels.modeling.decoder import CausalLM
from jaxmodels.modeling.registry import register
from jaxmodels.models.llama.model import LlamaLikeDecoder
from jaxmodels.models.mixture import MixtureBlock, MixtureConfig, MixtureNames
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
    clip_qkv: float | None = None
    num_experts: int = 64
    num_experts_per_tok: int = 8
    norm_topk_prob: bool = False
    router_aux_loss_coef: float = 0.01
    sliding_window: int | None = fixed(None)
    pad_token_id: int | None = 1
    bos_token_id: int | None = None
    eos_token_id: int | tuple[int, ...] | None = 50279

    @property
    def scalar_sums_in_a_block(self) -> int:
        """One for the keys' norm, and one for each of the two axes of the queries' heads."""
        return 3

    def _problems(self) -> list[str]:
        found = super()._problems()
        if not (self.clip_qkv is None or is_number(self.clip_qkv, 0)):
            found.append(f"clip_qkv must be at least 0, or null, not {self.clip_qkv!r}")
        return found


class OlmoeBlock(MixtureBlock):
    def __init__(self, make: Builder, config: OlmoeConfig, index: int) -> None:
        super().__init__(make, config, index, clip=config.clip_qkv)
        normalize_across_heads(make, self.self_attn, config.rms_norm_eps)


class OlmoeModel(LlamaLikeDecoder[OlmoeConfig]):
    """OLMoE without a head: from tokens to hidden states."""

    config_class = OlmoeConfig
    block_class = OlmoeBlock
    checkpoint_names = MixtureNames()


class OlmoeForCausalLM(CausalLM[OlmoeConfig]):
    """OLMoE as a language model. `model` is the bare `OlmoeModel`."""

    config_class = OlmoeConfig
    decoder_class = OlmoeModel
    checkpoint_names = MixtureNames()


for cls in (OlmoeForCausalLM, OlmoeModel):
    register(cls)
