"""MPNet (Song et al., 2020): RoBERTa without token types, and with a relative position bias."""

from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from jaxmodels.errors import is_int
from jaxmodels.layers.context import Context
from jaxmodels.modeling import encoder_heads as heads
from jaxmodels.modeling.config import fixed
from jaxmodels.modeling.encoder import Encoder
from jaxmodels.modeling.inputs import Inputs
from jaxmodels.modeling.registry import register
from jaxmodels.models import roberta
from jaxmodels.models.bert.model import PostNormEncoder
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.layout import pad_to
from jaxmodels.sharding.parameters import Builder

NAMES = replace(
    roberta.NAMES,
    prefix="mpnet.",
    renames={
        r"attn\.([qkvo])_proj": r"attn.\1",
        r"attention\.norm": "attention.LayerNorm",
        r"relative_attention_bias": "encoder.relative_attention_bias",
        **roberta.NAMES.renames,
    },
)
_BUCKETS = 32  # that transformers uses, however many the config gives the table
_FARTHEST = 128  # tokens that are farther apart share the last bucket

Axis.define("relative_position")


@dataclass(frozen=True, kw_only=True)
class MPNetConfig(roberta.RobertaConfig):
    tokenizer_class = "MPNetTokenizer"

    model_type: str = "mpnet"
    vocab_size: int = 30527
    relative_attention_num_buckets: int = _BUCKETS
    type_vocab_size: int = fixed(0)
    classifier_dropout: None = fixed(None)

    @property
    def padding_idx(self) -> int:
        """As in transformers, whatever `pad_token_id` says."""
        return 1

    def _problems(self) -> list[str]:
        found = super()._problems()
        if not is_int(count := self.relative_attention_num_buckets, _BUCKETS):
            found.append(
                f"relative_attention_num_buckets must be at least {_BUCKETS}, not {count!r}"
            )
        return found


def relative_buckets(offsets: np.ndarray) -> np.ndarray:
    """For keys this far after their queries. Each direction has half (Raffel et al., 2020).

    Near tokens get a bucket each, and the farther buckets widen geometrically.
    """
    half, exact, distance = _BUCKETS // 2, _BUCKETS // 4, np.abs(offsets)
    stretch = np.log2(np.maximum(distance, exact) / exact) / np.log2(_FARTHEST / exact)
    far = np.minimum(exact + (stretch * (half - exact)).astype(int), half - 1)
    return np.where(distance < exact, distance, far) + half * (offsets > 0)


class RelativeAttentionBias(nnx.Module):
    """A score for each head and distance, which all layers share. It is split as the heads are."""

    def __init__(self, make: Builder, config: MPNetConfig) -> None:
        buckets = Axis("relative_position", config.relative_attention_num_buckets)
        self.weight = make.normal([buckets], [Axis("kv_heads", config.num_attention_heads)])
        self.layout = make.layout

    def __call__(self, seq: int) -> Float[Array, "1 padded_heads seq seq"]:
        by_offset = self.weight[...].astype(jnp.float32)[relative_buckets(np.arange(1 - seq, seq))]
        query, key = jnp.indices((seq, seq))
        return self.layout.constrain(by_offset.T[None, :, key - query + seq - 1], None, "kv_heads")


class MPNet(Encoder[Any]):
    config_class = MPNetConfig
    checkpoint_names = NAMES

    config: MPNetConfig


@register
class MPNetModel(MPNet, PostNormEncoder):
    embeddings_class = roberta.RobertaEmbeddings

    def declare(self, make: Builder) -> None:
        super().declare(make)
        self.relative_attention_bias = RelativeAttentionBias(make, self.config)

    def _context(self, inputs: Inputs) -> Context:
        """Distances are those in the row. As in transformers, `position_ids` don't change them."""
        mask = inputs.bidirectional_mask()
        bias = self.relative_attention_bias(inputs.tokens.shape[1])
        if mask.shape[1] > 1:  # the caller's own, with an entry for each head
            mask = pad_to(mask, [len(mask), bias.shape[1]])
        return super()._context(inputs)._replace(mask=mask, bias=bias)


class MPNetWithHead(MPNet, heads.WithHead):
    base_model_class = MPNetModel
    base_model_prefix = "mpnet"


@register
class MPNetForMaskedLM(MPNetWithHead, roberta.ForMaskedLM): ...


@register
class MPNetForSequenceClassification(MPNetWithHead, roberta.ForSequenceClassification): ...


@register
class MPNetForTokenClassification(MPNetWithHead, heads.ForTokenClassification): ...


@register
class MPNetForQuestionAnswering(MPNetWithHead, heads.ForQuestionAnswering): ...
