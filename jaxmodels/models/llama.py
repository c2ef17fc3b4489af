"""Llama (Touvron et al., 2023): pre-norm blocks of rotary attention and a gated feed-forward.

This file has its config and its classes. Its block is `PreNormBlock` and its layers are declared by
`StandardDecoder`, both in modeling/standard_decoder.py, since many families begin from them.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from jaxmodels.modeling.base import Preset
from jaxmodels.modeling.causal_lm import CausalLM
from jaxmodels.modeling.config import fixed
from jaxmodels.modeling.registry import register
from jaxmodels.modeling.standard_decoder import STANDARD_NAMES, StandardConfig, StandardDecoder


@dataclass(frozen=True, kw_only=True)
class LlamaConfig(StandardConfig):
    """The architecture, under transformers' names. The defaults are Llama 7B's."""

    tokenizer_class = "LlamaTokenizer"

    model_type: str = "llama"
    sliding_window: None = fixed(None)
    layer_types: None = fixed(None)

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.model_type != type(self).model_type:  # another family would silently run as Llama
            yield (
                f"model_type must be {type(self).model_type!r}, not {self.model_type!r}. Llama's "
                "relatives have classes of their own, such as jm.MistralConfig and jm.Qwen2Config"
            )


def _preset(
    name: str, dtype: str, width: int, mlp: int, layers: int, kv_heads: int, vocab: int, length: int
) -> Preset:
    config = LlamaConfig(
        hidden_size=width,
        intermediate_size=mlp,
        num_hidden_layers=layers,
        num_attention_heads=width // 128,
        num_key_value_heads=kv_heads,
        vocab_size=vocab,
        max_position_embeddings=length,
    )
    on_the_hub = rf"(meta-llama/)?(meta-)?{name}(-instruct)?(-chat)?(-hf)?"
    return Preset(name, config, dtype, aliases=on_the_hub)


# The sizes of Meta's gated checkpoints, so that `jm.plan` needs no access to them.
PRESETS = (
    # name, dtype, width, mlp, layers, kv_heads, vocab, length
    _preset("llama-2-7b", "float16", 4096, 11008, 32, 32, 32000, 4096),
    _preset("llama-2-13b", "float16", 5120, 13824, 40, 40, 32000, 4096),
    _preset("llama-2-70b", "float16", 8192, 28672, 80, 8, 32000, 4096),
    _preset("llama-3-8b", "bfloat16", 4096, 14336, 32, 8, 128256, 8192),
    _preset("llama-3-70b", "bfloat16", 8192, 28672, 80, 8, 128256, 8192),
    _preset("llama-3.1-8b", "bfloat16", 4096, 14336, 32, 8, 128256, 131072),
    _preset("llama-3.1-405b", "bfloat16", 16384, 53248, 126, 8, 128256, 131072),
)


@register
class LlamaModel(StandardDecoder[LlamaConfig]):
    """Llama without a head: from tokens to hidden states."""

    config_class = LlamaConfig
    checkpoint_names = STANDARD_NAMES


@register
class LlamaForCausalLM(CausalLM[LlamaConfig]):
    """Llama as a language model. `model` is the bare `LlamaModel`."""

    config_class = LlamaConfig
    decoder_class = LlamaModel
    checkpoint_names = STANDARD_NAMES
    presets = PRESETS
