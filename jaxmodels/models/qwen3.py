"""Qwen3 (Yang et al., 2025): Qwen2 without its biases, and with a norm on each q and k head."""

from dataclasses import dataclass
from typing import Literal

from jaxmodels.modeling.causal_lm import CausalLM
from jaxmodels.modeling.registry import register
from jaxmodels.modeling.standard_decoder import (
    STANDARD_NAMES,
    PreNormBlock,
    StandardDecoder,
    attention,
    feed_forward,
)
from jaxmodels.models.qwen2 import QwenConfig
from jaxmodels.sharding.parameters import Builder


@dataclass(frozen=True, kw_only=True)
class Qwen3Config(QwenConfig):
    """The architecture, under transformers' names. The defaults are transformers' too."""

    model_type: Literal["qwen3"] = "qwen3"
    head_dim: int = 128


@register
class Qwen3Model(StandardDecoder[Qwen3Config]):
    """Qwen3 without a head: from tokens to hidden states."""

    config_class = Qwen3Config
    checkpoint_names = STANDARD_NAMES

    def block(self, make: Builder, layer: int) -> PreNormBlock:
        config = self.config
        self_attn = attention(make, config, layer, qk_norm_eps=config.rms_norm_eps)
        return PreNormBlock(make, config, self_attn, feed_forward(make, config))


@register
class Qwen3ForCausalLM(CausalLM[Qwen3Config]):
    """Qwen3 as a language model. `model` is the bare `Qwen3Model`."""

    config_class = Qwen3Config
    decoder_class = Qwen3Model
    checkpoint_names = STANDARD_NAMES
