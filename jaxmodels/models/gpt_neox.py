"""GPT-NeoX (Black et al., 2022), which is also Pythia.

Attention and feed-forward usually run side by side, each behind a LayerNorm of its own. Only the
first channels of each head turn with the position.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import jax
from flax import nnx

from jaxmodels.errors import Json, JsonObject
from jaxmodels.layers.attention import Attention
from jaxmodels.layers.context import Context
from jaxmodels.layers.dropout import Dropout
from jaxmodels.layers.embedding import Embedding
from jaxmodels.layers.feed_forward import FeedForward, Hidden
from jaxmodels.layers.norms import LayerNorm
from jaxmodels.layers.partial_sums import PartialSum
from jaxmodels.layers.state.base import BlockCache
from jaxmodels.modeling.causal_lm import CausalLM
from jaxmodels.modeling.decoder import Decoder
from jaxmodels.modeling.decoder_config import RotaryConfig
from jaxmodels.modeling.field_types import NonNegative
from jaxmodels.modeling.names import CheckpointNames
from jaxmodels.modeling.registry import register
from jaxmodels.modeling.rope_formats import PARTIAL_FACTOR, RopeFormat
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import Builder


class GPTNeoXRopeFormat(RopeFormat):
    """Files call the base `rotary_emb_base`, and the part of a head that turns `rotary_pct`."""

    def pop(self, entries: JsonObject) -> Json:
        # Files may repeat those two under the usual names, which transformers passes over.
        entries.pop("rope_theta", None)
        entries[PARTIAL_FACTOR] = entries.pop("rotary_pct", None)
        return super().pop(entries)

    def complete(self, given: Mapping[str, Json]) -> JsonObject:
        return super().complete({PARTIAL_FACTOR: 0.25, **given})

    def entries(self, rope: Mapping[str, Json]) -> JsonObject:
        others = {name: value for name, value in rope.items() if name != PARTIAL_FACTOR}
        return {"rotary_pct": rope[PARTIAL_FACTOR]} | super().entries(others)


@dataclass(frozen=True, kw_only=True)
class GPTNeoXConfig(RotaryConfig):
    """The architecture, under transformers' names. The defaults are transformers' too."""

    tokenizer_class = "GPTNeoXTokenizer"
    rope_format = GPTNeoXRopeFormat(theta_key="rotary_emb_base")
    partial_rotary = True

    model_type: str = "gpt_neox"
    vocab_size: int = 50432
    hidden_size: int = 6144
    intermediate_size: int = 24576
    num_hidden_layers: int = 44
    num_attention_heads: int = 64
    hidden_act: str = "gelu"
    max_position_embeddings: int = 2048
    layer_norm_eps: NonNegative = 1e-5
    use_parallel_residual: bool = True
    attention_bias: bool = True
    bos_token_id: int | None = 0
    eos_token_id: int | tuple[int, ...] | None = 2

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.extra.get("head_dim") not in (None, self.head_dim):
            yield f"head_dim must be hidden_size / num_attention_heads ({self.head_dim})"


NAMES = CheckpointNames(
    prefix="gpt_neox.",
    embedding="embed_in.weight",
    head="embed_out.weight",
    leftovers=r"(\.attention\.(bias|masked_bias)|rotary_emb\.inv_freq)$",
    renames={
        r"^model\.": "gpt_neox.",
        r"^lm_head\.": "embed_out.",
        r"\bembed_tokens\.": "embed_in.",
        r"\bnorm\.": "final_layer_norm.",
        r"\bo_proj\.": "dense.",
        r"\bup_proj\.": "dense_h_to_4h.",
        r"\bdown_proj\.": "dense_4h_to_h.",
    },
    interleaved={"query_key_value": ("q_proj", "k_proj", "v_proj")},
    old_spellings={r"^lm_head\.": "embed_out."},  # as transformers 5 has it in memory
)


class GPTNeoXBlock(nnx.Module):
    """Attention and feed-forward, side by side with one all-reduce, or one after the other."""

    def __init__(self, make: Builder, config: GPTNeoXConfig) -> None:
        width, heads = config.hidden_size, config.num_attention_heads
        self.input_layernorm = LayerNorm(make, Axis("embed", width), config.layer_norm_eps)
        self.attention = Attention(
            make,
            width,
            num_heads=heads,
            num_kv_heads=heads,
            head_dim=config.head_dim,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            dropout=config.dropout_rate("attention_dropout"),
        )
        self.post_attention_layernorm = LayerNorm(make, Axis("embed", width), config.layer_norm_eps)
        self.mlp = FeedForward(make, width, config.intermediate_size, activation=config.hidden_act)
        self.attention_dropout = Dropout(config.dropout_rate("hidden_dropout"))
        self.mlp_dropout = Dropout(config.dropout_rate("hidden_dropout"))
        self.is_parallel = config.use_parallel_residual

    def __call__(
        self, x: Hidden, context: Context, cache: BlockCache | None
    ) -> tuple[Hidden, BlockCache | None]:
        attended, cache = self.attention.partial(self.input_layernorm(x), context, cache)
        attended = attended.dropped(self.attention_dropout)
        if self.is_parallel:
            return x + (attended + self._feed_forward(x)).total(), cache
        x = x + attended.total()
        return x + self._feed_forward(x).total(), cache

    def _feed_forward(self, x: Hidden) -> PartialSum:
        return self.mlp.partial(self.post_attention_layernorm(x)).dropped(self.mlp_dropout)


@register
class GPTNeoXModel(Decoder[GPTNeoXConfig]):
    """GPT-NeoX without a head: from tokens to hidden states."""

    config_class = GPTNeoXConfig
    checkpoint_names = NAMES

    def declare(self, make: Builder) -> None:
        config = self.config
        embed = Axis("embed", config.hidden_size)
        self.embed_tokens = Embedding(make, Axis("vocab", config.vocab_size), embed)
        self.dropout = Dropout(config.dropout_rate("hidden_dropout"))
        self.rotary = config.rotary
        self.layers = nnx.List(GPTNeoXBlock(make, config) for _ in range(config.num_hidden_layers))
        self.norm = LayerNorm(make, embed, config.layer_norm_eps)

    def embed_sequence(self, embeds: Hidden, positions: jax.Array) -> Hidden:
        return self.dropout(embeds)


@register
class GPTNeoXForCausalLM(CausalLM[GPTNeoXConfig]):
    """GPT-NeoX as a language model. `model` is the bare `GPTNeoXModel`."""

    config_class = GPTNeoXConfig
    decoder_class = GPTNeoXModel
    checkpoint_names = NAMES
