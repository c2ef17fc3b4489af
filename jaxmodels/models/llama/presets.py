"""The sizes of Meta's gated checkpoints, so that `jm.plan` needs no access to them."""

from jaxmodels.modeling.base import Preset
from jaxmodels.models.llama.config import LlamaConfig


def _preset(
    name: str,
    dtype: str,
    width: int,
    inner: int,
    layers: int,
    kv_heads: int,
    vocab: int,
    context: int,
) -> Preset:
    config = LlamaConfig(
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=width // 128,
        num_key_value_heads=kv_heads,
        vocab_size=vocab,
        max_position_embeddings=context,
    )
    on_the_hub = rf"(meta-llama/)?(meta-)?{name}(-instruct)?(-chat)?(-hf)?"
    return Preset(name, config, dtype, aliases=on_the_hub)


PRESETS = (
    _preset("llama-2-7b", "float16", 4096, 11008, 32, 32, 32000, 4096),
    _preset("llama-2-13b", "float16", 5120, 13824, 40, 40, 32000, 4096),
    _preset("llama-2-70b", "float16", 8192, 28672, 80, 8, 32000, 4096),
    _preset("llama-3-8b", "bfloat16", 4096, 14336, 32, 8, 128256, 8192),
    _preset("llama-3-70b", "bfloat16", 8192, 28672, 80, 8, 128256, 8192),
    _preset("llama-3.1-8b", "bfloat16", 4096, 14336, 32, 8, 128256, 131072),
    _preset("llama-3.1-405b", "bfloat16", 16384, 53248, 126, 8, 128256, 131072),
)
