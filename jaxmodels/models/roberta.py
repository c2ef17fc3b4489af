"""RoBERTa (Liu et al., 2019), and XLM-RoBERTa, which is the same model with other tokens.

It is BERT with positions that start after the padding id, and a classifier of two layers.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxmodels.errors import is_int
from jaxmodels.layers.dropout import Dropout
from jaxmodels.layers.feed_forward import Hidden
from jaxmodels.modeling.encoder import PerToken, TokenMask
from jaxmodels.modeling.encoder_heads import QuestionAnswerer, SequenceClassifier, label_projection
from jaxmodels.modeling.registry import register
from jaxmodels.models.bert import names as bert
from jaxmodels.models.bert.config import PostNormConfig
from jaxmodels.models.bert.model import BertEmbeddings, PostNormEncoder, pooler_projection
from jaxmodels.models.bert.shared_heads import (
    PostNormMaskedLM,
    PostNormTokenClassifier,
    PostNormWithHead,
)
from jaxmodels.sharding.parameters import Builder

NAMES = replace(
    bert.NAMES,
    prefix="roberta.",
    head="lm_head.decoder.weight",
    renames={
        r"^predictions\.norm": "lm_head.layer_norm",
        r"^predictions": "lm_head",
        **bert.ENCODER_RENAMES,
    },
    fresh={"head": r"^(classifier(\.dense|\.out_proj)?|qa_outputs|predictions)|pooler"},
    twins={"lm_head.bias": "lm_head.decoder.bias"},
)


@dataclass(frozen=True, kw_only=True)
class RobertaConfig(PostNormConfig):
    tokenizer_class = "RobertaTokenizer"

    model_type: str = "roberta"
    vocab_size: int = 50265
    pad_token_id: int = 1

    @property
    def padding_idx(self) -> int:
        return self.pad_token_id

    @property
    def max_sequence_length(self) -> int:
        return self.max_position_embeddings - self.padding_idx - 1

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        padding_id = self.padding_idx
        if not is_int(padding_id, 0):
            yield f"positions start after pad_token_id, so it can't be {padding_id!r}"
        elif self.max_sequence_length < 1:
            yield f"positions start at {padding_id + 1}, so max_position_embeddings must be more"


class RobertaEmbeddings(BertEmbeddings):
    """The padding id has a position of its own, whose vector isn't trained."""

    def __init__(self, make: Builder, config: PostNormConfig) -> None:
        super().__init__(make, config)
        self.position_embeddings.padding_idx = config.padding_idx


class RobertaEncoder(PostNormEncoder):
    config: RobertaConfig
    embeddings_class = RobertaEmbeddings

    def default_positions(self, ids: PerToken | None, token_mask: TokenMask) -> PerToken:
        """The ids decide, and not the mask: a padding id has its own position and isn't counted."""
        padding_id = self.config.padding_idx
        if ids is None:
            return padding_id + 1 + jnp.arange(token_mask.shape[1])[None]
        is_counted = ids != padding_id
        return padding_id + jnp.cumsum(is_counted, axis=1) * is_counted


class RobertaMaskedLM(PostNormMaskedLM):
    head_activation = "gelu"


class ClassificationHead(nnx.Module):
    """A dense layer with tanh, and then the projection to the labels."""

    def __init__(self, make: Builder, config: PostNormConfig) -> None:
        self.input_dropout = Dropout(config.classifier_dropout_prob)
        self.dense = pooler_projection(make, config)
        self.dropout = Dropout(config.classifier_dropout_prob)
        self.out_proj = label_projection(make, config.hidden_size, len(config.labels))

    def __call__(self, x: Hidden, dtype: DTypeLike = jnp.float32) -> jax.Array:
        pooled = jnp.tanh(self.dense(self.input_dropout(x)))
        return self.out_proj(self.dropout(pooled), dtype)


class RobertaSequenceClassifier(SequenceClassifier[PostNormConfig]):
    def _declare_classifier(self, make: Builder) -> None:
        self.classifier = ClassificationHead(make, self.config)


@register
class RobertaModel(RobertaEncoder):
    config_class = RobertaConfig
    checkpoint_names = NAMES


class RobertaWithHead(PostNormWithHead):
    encoder_class = RobertaModel
    base_model_prefix = "roberta"


@register
class RobertaForMaskedLM(RobertaWithHead, RobertaMaskedLM): ...


@register
class RobertaForSequenceClassification(RobertaWithHead, RobertaSequenceClassifier): ...


@register
class RobertaForTokenClassification(RobertaWithHead, PostNormTokenClassifier): ...


@register
class RobertaForQuestionAnswering(RobertaWithHead, QuestionAnswerer): ...


@dataclass(frozen=True, kw_only=True)
class XLMRobertaConfig(RobertaConfig):
    tokenizer_class = "XLMRobertaTokenizer"

    model_type: str = "xlm-roberta"
    vocab_size: int = 30522


@register
class XLMRobertaModel(RobertaModel):
    config_class = XLMRobertaConfig


class XLMRobertaWithHead(RobertaWithHead):
    encoder_class = XLMRobertaModel


@register
class XLMRobertaForMaskedLM(XLMRobertaWithHead, RobertaMaskedLM): ...


@register
class XLMRobertaForSequenceClassification(XLMRobertaWithHead, RobertaSequenceClassifier): ...


@register
class XLMRobertaForTokenClassification(XLMRobertaWithHead, PostNormTokenClassifier): ...


@register
class XLMRobertaForQuestionAnswering(XLMRobertaWithHead, QuestionAnswerer): ...
