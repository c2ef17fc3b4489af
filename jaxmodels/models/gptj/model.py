"""GPT-J (Wang and Komatsuzaki, 2021): attention and feed-forward side by side, with adapters."""

from typing import ClassVar

import jax
from flax import nnx

from jaxmodels.layers.adapter import Adapter
from jaxmodels.layers.attention import Attention
from jaxmodels.layers.context import Context
from jaxmodels.layers.dropout import Dropout
from jaxmodels.layers.embedding import Embedding
from jaxmodels.layers.feed_forward import FeedForward, Hidden
from jaxmodels.layers.norms import LayerNorm
from jaxmodels.layers.state.base import BlockCache
from jaxmodels.modeling.base import Preset
from jaxmodels.modeling.causal_lm import CausalLM
from jaxmodels.modeling.decoder import Decoder
from jaxmodels.modeling.registry import register
from jaxmodels.models.gptj.config import GPTJConfig
from jaxmodels.models.gptj.names import NAMES
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import Builder


class GPTJBlock(nnx.Module):
    """Both sublayers read one normalized input, and their results cross devices as one sum."""

    def __init__(self, make: Builder, config: GPTJConfig) -> None:
        width, heads = config.hidden_size, config.num_attention_heads
        self.ln_1 = LayerNorm(make, Axis("embed", width), config.layer_norm_epsilon)
        self.attn = Attention(
            make,
            width,
            num_heads=heads,
            num_kv_heads=heads,
            head_dim=config.head_dim,
            dropout=config.dropout_rate("attn_pdrop"),
        )
        self.mlp = FeedForward(make, width, config.intermediate_size, activation=config.hidden_act)
        self.attn_dropout = Dropout(config.dropout_rate("resid_pdrop"))
        self.mlp_dropout = Dropout(config.dropout_rate("resid_pdrop"))
        adapters = {
            site: Adapter(make, width, options) for site, options in config.adapter_options.items()
        }
        self.attention_adapter = adapters.get("attention")
        self.mlp_adapter = adapters.get("mlp")

    def __call__(
        self, x: Hidden, context: Context, cache: BlockCache | None
    ) -> tuple[Hidden, BlockCache | None]:
        normed = self.ln_1(x)
        attended, cache = self.attn.partial(normed, context, cache)
        attended = attended.dropped(self.attn_dropout)
        transformed = self.mlp.partial(normed).dropped(self.mlp_dropout)
        if self.attention_adapter is not None:
            attended = self.attention_adapter(normed, attended)
        if self.mlp_adapter is not None:
            transformed = self.mlp_adapter(normed, transformed)
        return x + (attended + transformed).total(), cache


@register
class GPTJModel(Decoder[GPTJConfig]):
    """GPT-J without a head: from tokens to hidden states."""

    config_class = GPTJConfig
    checkpoint_names = NAMES

    def declare(self, make: Builder) -> None:
        config = self.config
        embed = Axis("embed", config.hidden_size)
        self.embed_tokens = Embedding(make, Axis("vocab", config.vocab_size), embed)
        self.dropout = Dropout(config.dropout_rate("embd_pdrop"))
        self.rotary = config.rotary
        self.layers = nnx.List(GPTJBlock(make, config) for _ in range(config.num_hidden_layers))
        self.norm = LayerNorm(make, embed, config.layer_norm_epsilon)

    def embed_sequence(self, embeds: Hidden, positions: jax.Array) -> Hidden:
        return self.dropout(embeds)


@register
class GPTJForCausalLM(CausalLM[GPTJConfig]):
    """GPT-J as a language model. `model` is the bare `GPTJModel`."""

    config_class: ClassVar[type[GPTJConfig]] = GPTJConfig
    checkpoint_names = NAMES
    presets: ClassVar[tuple[Preset, ...]] = (Preset("gpt-j-6b", GPTJConfig(), "float32"),)

    def declare(self, make: Builder) -> None:
        self._declare_language_model(make, self.config)

    def _declare_language_model(self, make: Builder, config: GPTJConfig) -> None:
        rows, embed = Axis("vocab", config.head_rows), Axis("embed", config.hidden_size)
        self.model = self.nested(GPTJModel, make, config)
        self.lm_head = None if config.tie_word_embeddings else Embedding(make, rows, embed)
        self.lm_head_bias = make.constant(0, [rows])


# A GPT-Neo loads only if it is finetuneanon's GPT-J, which `GPTJNames.check_config` sees to.
register(GPTJModel, model_type="gpt_neo", architecture="GPTNeoModel")
register(GPTJForCausalLM, model_type="gpt_neo", architecture="GPTNeoForCausalLM")
