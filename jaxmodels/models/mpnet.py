"""MPNet (Song et al., 2020): RoBERTa without token types, and with a relative position bias."""

from dataclasses import dataclass, replace
from typing import Annotated

import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxmodels.errors import is_int
from jaxmodels.layers.context import ScoreBias
from jaxmodels.modeling.config import fixed
from jaxmodels.modeling.encoder import PerToken
from jaxmodels.modeling.encoder_heads import QuestionAnswerer
from jaxmodels.modeling.field_types import Rule
from jaxmodels.modeling.registry import register
from jaxmodels.models import roberta
from jaxmodels.models.bert.shared_heads import PostNormTokenClassifier, PostNormWithHead
from jaxmodels.sharding.axes import Axis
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

BucketCount = Annotated[int, Rule(f"at least {_BUCKETS}", lambda count: is_int(count, _BUCKETS))]

Axis.define("relative_position")


@dataclass(frozen=True, kw_only=True)
class MPNetConfig(roberta.RobertaConfig):
    tokenizer_class = "MPNetTokenizer"

    model_type: str = "mpnet"
    vocab_size: int = 30527
    relative_attention_num_buckets: BucketCount = _BUCKETS
    type_vocab_size: int = fixed(0)
    classifier_dropout: None = fixed(None)

    @property
    def padding_idx(self) -> int:
        """As in transformers, whatever `pad_token_id` says."""
        return 1


def relative_buckets(offsets: np.ndarray) -> np.ndarray:
    """For keys this far after their queries. Each direction has half (Raffel et al., 2020).

    Near tokens get a bucket each, and the farther buckets widen geometrically.
    """
    per_direction = _BUCKETS // 2
    exact = per_direction // 2  # how many of those hold a single distance
    distance = np.abs(offsets)
    log_fraction = np.log2(np.maximum(distance, exact) / exact) / np.log2(_FARTHEST / exact)
    far_bucket = exact + (log_fraction * (per_direction - exact)).astype(int)
    bucket = np.where(distance < exact, distance, np.minimum(far_bucket, per_direction - 1))
    return bucket + per_direction * (offsets > 0)


class RelativeAttentionBias(nnx.Module):
    """A score for each head and distance, which all layers share. It is split as the heads are."""

    def __init__(self, make: Builder, config: MPNetConfig) -> None:
        buckets = Axis("relative_position", config.relative_attention_num_buckets)
        self.weight = make.normal([buckets], [Axis("kv_heads", config.num_attention_heads)])
        self.layout = make.layout

    def __call__(self, seq: int) -> ScoreBias:
        offsets = np.arange(1 - seq, seq)
        by_offset = self.weight[...].astype(jnp.float32)[relative_buckets(offsets)]
        query, key = jnp.indices((seq, seq))
        return self.layout.constrain(by_offset.T[None, :, key - query + seq - 1], None, "kv_heads")


@register
class MPNetModel(roberta.RobertaEncoder):
    config: MPNetConfig
    config_class = MPNetConfig
    checkpoint_names = NAMES

    def declare(self, make: Builder) -> None:
        super().declare(make)
        self.relative_attention_bias = RelativeAttentionBias(make, self.config)

    def attention_bias(self, seq: int) -> ScoreBias:
        """Distances are those in the row. As in transformers, `position_ids` don't change them."""
        return self.relative_attention_bias(seq)

    def documents(self, position_ids: PerToken) -> None:
        """As in transformers, its positions never pack a row."""


class MPNetWithHead(PostNormWithHead):
    encoder_class = MPNetModel
    base_model_prefix = "mpnet"


@register
class MPNetForMaskedLM(MPNetWithHead, roberta.RobertaMaskedLM): ...


@register
class MPNetForSequenceClassification(MPNetWithHead, roberta.RobertaSequenceClassifier): ...


@register
class MPNetForTokenClassification(MPNetWithHead, PostNormTokenClassifier): ...


@register
class MPNetForQuestionAnswering(MPNetWithHead, QuestionAnswerer): ...
