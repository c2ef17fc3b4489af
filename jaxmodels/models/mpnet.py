"""MPNet (Song et al., 2020): RoBERTa without token types, and with a relative position bias."""

from dataclasses import dataclass, replace
from typing import Annotated

from jaxmodels.errors import is_int
from jaxmodels.layers.context import ScoreBias
from jaxmodels.layers.relative_bias import RelativeBias
from jaxmodels.modeling.config import fixed
from jaxmodels.modeling.encoder import PerToken
from jaxmodels.modeling.encoder_heads import QuestionAnswerer
from jaxmodels.modeling.field_types import Rule
from jaxmodels.modeling.registry import register
from jaxmodels.models import roberta
from jaxmodels.models.bert.shared_heads import PostNormTokenClassifier, PostNormWithHead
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


@register
class MPNetModel(roberta.RobertaEncoder):
    config: MPNetConfig
    config_class = MPNetConfig
    checkpoint_names = NAMES

    def declare(self, make: Builder) -> None:
        super().declare(make)
        heads, rows = self.config.num_attention_heads, self.config.relative_attention_num_buckets
        self.relative_attention_bias = RelativeBias(
            make, heads, _BUCKETS, _FARTHEST, is_causal=False, rows=rows
        )

    def attention_bias(self, seq: int) -> ScoreBias:
        """Distances are those in the row. As in transformers, `position_ids` don't change them."""
        return self.relative_attention_bias.among(seq)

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
