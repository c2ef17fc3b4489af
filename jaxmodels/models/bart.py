"""BART (Lewis et al., 2020): the first Transformer's post-norm blocks, with learned positions."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxmodels.errors import JaxModelsError, Json
from jaxmodels.layers.attention import Attention
from jaxmodels.layers.context import Context
from jaxmodels.layers.cross_attention import CrossAttention
from jaxmodels.layers.dropout import Dropout, Key, with_dropout_key
from jaxmodels.layers.embedding import Embedding
from jaxmodels.layers.feed_forward import FeedForward, Hidden
from jaxmodels.layers.linear import Linear
from jaxmodels.layers.norms import LayerNorm
from jaxmodels.layers.stack.block_list import BlockList
from jaxmodels.layers.state.base import BlockCache
from jaxmodels.modeling.decoder import Decoder
from jaxmodels.modeling.encoder_decoder import EncoderDecoder, Seq2SeqLM, SourceEncoder
from jaxmodels.modeling.encoder_decoder_config import EncoderDecoderConfig
from jaxmodels.modeling.field_types import Size
from jaxmodels.modeling.inputs import Inputs
from jaxmodels.modeling.names import CheckpointNames
from jaxmodels.modeling.registry import register
from jaxmodels.modeling.tasks import SequenceClassification
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.hosts import to_host
from jaxmodels.sharding.parameters import Builder, Role

_EPSILON = 1e-5
_FIRST_POSITION = 2  # the table's earlier rows are never used


@dataclass(frozen=True, kw_only=True)
class BartConfig(EncoderDecoderConfig):
    """The architecture, under transformers' common names. The defaults are bart-large's."""

    tokenizer_class = "RobertaTokenizer"
    json_names: ClassVar[Mapping[str, str]] = {
        "hidden_size": "d_model",
        "intermediate_size": "decoder_ffn_dim",
        "num_hidden_layers": "decoder_layers",
        "num_attention_heads": "decoder_attention_heads",
        "hidden_act": "activation_function",
        "initializer_range": "init_std",
    }

    model_type: str = "bart"
    vocab_size: int = 50265
    hidden_size: int = 1024
    encoder_layers: int = 12
    encoder_attention_heads: Size = 16
    encoder_ffn_dim: Size = 4096
    num_hidden_layers: int = 12
    num_attention_heads: int = 16
    intermediate_size: int = 4096
    hidden_act: str = "gelu"
    max_position_embeddings: int = 1024
    scale_embedding: bool = False
    pad_token_id: int | None = 1
    eos_token_id: int | tuple[int, ...] | None = 2
    decoder_start_token_id: int = 2

    @classmethod
    def from_dict(cls, entries: Mapping[str, Json]) -> Self:
        """Read the contents of a config.json. A classifier has three labels by default."""
        is_stated = entries.get("id2label") is not None
        return super().from_dict(entries if is_stated else {"num_labels": 3, **entries})

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.hidden_size % self.encoder_attention_heads:
            yield (
                f"hidden_size ({self.hidden_size}) must be a multiple of encoder_attention_heads "
                f"({self.encoder_attention_heads})"
            )
        if not self.tie_word_embeddings:
            yield "tie_word_embeddings must be true: BART has one embedding matrix for all uses"


_RENAMES = {
    r"^model\.embed_tokens\.": "shared.",
    r"^model\.": "decoder.",
    r"\.embeddings\.": ".",
    r"\.o_proj\.": ".out_proj.",
    r"\.mlp\.up_proj\.": ".fc1.",
    r"\.mlp\.down_proj\.": ".fc2.",
}
BARE_NAMES = CheckpointNames(
    embedding="shared.weight",
    leftovers=r"coder\.version$",
    old_spellings={r"^(en|de)coder\.embed_tokens\.": "shared."},
    renames=_RENAMES,
)
NAMES = replace(
    BARE_NAMES,
    renames=_RENAMES | {r"^(?=shared|encoder|decoder)": "model."},
    fresh={"head": r"^classification_head\."},
)


class BartEmbeddings(nnx.Module):
    """Adds each position's embedding, and normalizes."""

    def __init__(self, make: Builder, config: BartConfig) -> None:
        embed = Axis("embed", config.hidden_size)
        positions = Axis("position", _FIRST_POSITION + config.max_position_embeddings)
        self.embed_positions = Embedding(make, positions, embed)
        self.layernorm_embedding = LayerNorm(make, embed, _EPSILON)
        self.dropout = Dropout(config.dropout_rate("dropout", 0.1))

    def __call__(self, embeds: Hidden, positions: jax.Array) -> Hidden:
        x = embeds + self.embed_positions(_FIRST_POSITION + positions)
        return self.dropout(self.layernorm_embedding(x))


class BartBlock(nnx.Module):
    """Self-attention, in the decoder cross-attention, and feed-forward. A norm follows each."""

    def __init__(self, make: Builder, config: BartConfig, *, is_decoder: bool) -> None:
        width, rate = config.hidden_size, config.dropout_rate("dropout", 0.1)
        heads = config.num_attention_heads if is_decoder else config.encoder_attention_heads
        embed = Axis("embed", width)

        def attention(cls: type[Attention]) -> Attention:
            return cls(
                make,
                width,
                num_heads=heads,
                num_kv_heads=heads,
                head_dim=width // heads,
                qkv_bias=True,
                output_bias=True,
                dropout=config.dropout_rate("attention_dropout"),
            )

        self.is_decoder = is_decoder
        self.self_attn = attention(Attention)
        self.self_attn_dropout = Dropout(rate)
        self.self_attn_layer_norm = LayerNorm(make, embed, _EPSILON)
        if is_decoder:
            self.encoder_attn = attention(CrossAttention)
            self.encoder_attn_dropout = Dropout(rate)
            self.encoder_attn_layer_norm = LayerNorm(make, embed, _EPSILON)
        self.mlp = FeedForward(
            make,
            width,
            config.intermediate_size if is_decoder else config.encoder_ffn_dim,
            activation=config.hidden_act,
            dropout=config.dropout_rate("activation_dropout"),
        )
        self.mlp_dropout = Dropout(rate)
        self.final_layer_norm = LayerNorm(make, embed, _EPSILON)

    def __call__(
        self, x: Hidden, context: Context, cache: BlockCache | None
    ) -> tuple[Hidden, BlockCache | None]:
        attended, cache = self.self_attn(x, context, cache)
        x = self.self_attn_layer_norm(x + self.self_attn_dropout(attended))
        if self.is_decoder:
            attended, cache = self.encoder_attn(x, context, cache)
            x = self.encoder_attn_layer_norm(x + self.encoder_attn_dropout(attended))
        return self.final_layer_norm(x + self.mlp_dropout(self.mlp(x))), cache


class BartEncoder(SourceEncoder):
    def __init__(self, make: Builder, config: BartConfig) -> None:
        self.embeddings = BartEmbeddings(make, config)
        blocks = (BartBlock(make, config, is_decoder=False) for _ in range(config.encoder_layers))
        self.layers = BlockList(blocks, make.layout)

    def embed_sequence(self, source: Hidden, positions: jax.Array) -> Hidden:
        return self.embeddings(source, positions)


class BartDecoder(Decoder[BartConfig]):
    config_class = BartConfig

    def declare(self, make: Builder) -> None:
        config = self.config
        vocab, embed = Axis("vocab", config.vocab_size), Axis("embed", config.hidden_size)
        self.embed_tokens = Embedding(make, vocab, embed, padding_idx=config.pad_token_id)
        self.embeddings = BartEmbeddings(make, config)
        self.rotary = None
        self.layers = nnx.List(
            BartBlock(make, config, is_decoder=True) for _ in range(config.num_hidden_layers)
        )
        self.norm = nnx.identity  # each block ends with one

    def embed_ids(self, ids: jax.Array) -> Hidden:
        embeds = self.embed_tokens(ids)
        return embeds * self.config.hidden_size**0.5 if self.config.scale_embedding else embeds

    def embed_sequence(self, embeds: Hidden, positions: jax.Array) -> Hidden:
        return self.embeddings(embeds, positions)


class Bart(EncoderDecoder[BartConfig]):
    config_class = BartConfig
    encoder_class = BartEncoder
    decoder_class: ClassVar[type[Decoder]] = BartDecoder
    checkpoint_names = NAMES

    def default_target(self, inputs: Inputs | None) -> tuple[jax.Array, jax.Array | None]:
        """The source again, one place later, as when BART was trained to restore texts."""
        if inputs is None:
            return super().default_target(inputs)
        is_first = inputs.slots == 0
        shifted = jnp.roll(inputs.tokens, 1, axis=1)
        ids = jnp.where(is_first, self.config.decoder_start_token_id, shifted)
        return ids, inputs.attention_mask


@register
class BartModel(Bart):
    """BART without a head."""

    checkpoint_names = BARE_NAMES


@register
class BartForConditionalGeneration(Bart, Seq2SeqLM[BartConfig]):  # type: ignore[misc]
    """BART with its language head."""


class BartClassificationHead(nnx.Module):
    def __init__(self, make: Builder, config: BartConfig) -> None:
        make, embed = make.with_role(Role.TASK_HEAD), Axis("embed", config.hidden_size)
        rate = config.dropout_rate("classifier_dropout")
        self.input_dropout = Dropout(rate)
        self.dense = Linear(make, [embed], [Axis("channel", config.hidden_size)], bias=True)
        self.dropout = Dropout(rate)
        labels = Axis("label", len(config.labels))
        self.out_proj = Linear(make, [Axis("channel", config.hidden_size)], [labels], bias=True)

    def __call__(self, x: Hidden) -> jax.Array:
        x = jnp.tanh(self.dense(self.input_dropout(x)))
        return self.out_proj(self.dropout(x), jnp.float32)


@register
class BartForSequenceClassification(Bart):
    """`logits` over `config.labels` for each row, from the decoder's output at its last EOS."""

    task = SequenceClassification()

    def declare(self, make: Builder) -> None:
        super().declare(make)
        self.classification_head = BartClassificationHead(make, self.config)

    def logits(self, hidden: Hidden, inputs: Inputs | None, key: Key) -> jax.Array:
        if inputs is None or inputs.tokens.shape != hidden.shape[:2]:
            raise JaxModelsError("A BART classifier needs input_ids, as long as the decoder's.")
        is_eos = jnp.isin(inputs.tokens, jnp.array(self.config.eos_token_id)) & inputs.token_mask
        lacks_eos = ~is_eos.any(axis=1) & inputs.token_mask.any(axis=1)
        if not isinstance(lacks_eos, jax.core.Tracer) and np.any(to_host(lacks_eos)):
            raise JaxModelsError("Each row must have an EOS token, as BART's tokenizer adds one.")
        head = with_dropout_key(self.classification_head, key)
        logits = self.layout.run(_classify, head, hidden, is_eos)
        return jnp.where(lacks_eos[:, None], jnp.nan, logits)  # under jit, nothing can be raised


@jax.jit
def _classify(head: BartClassificationHead, hidden: Hidden, is_eos: jax.Array) -> jax.Array:
    last = jnp.argmax(is_eos * jnp.arange(hidden.shape[1]), axis=1)
    return head(jnp.take_along_axis(hidden, last[:, None, None], axis=1))[:, 0]
