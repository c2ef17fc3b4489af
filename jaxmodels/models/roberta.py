"""RoBERTa (Liu et al., 2019), and XLM-RoBERTa, which is the same model with other tokens.

It is BERT with positions that start after the padding id, and a classifier of two layers.
"""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from flax import nnx

from jaxmodels.errors import is_int
from jaxmodels.layers.feed_forward import Hidden
from jaxmodels.modeling import encoder_heads as heads
from jaxmodels.modeling.encoder import Encoder
from jaxmodels.modeling.encoder_config import EncoderConfig
from jaxmodels.modeling.inputs import Inputs
from jaxmodels.modeling.outputs import Output
from jaxmodels.modeling.registry import register
from jaxmodels.models.bert import names as bert
from jaxmodels.models.bert.model import BertEmbeddings, PostNormEncoder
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
class RobertaConfig(EncoderConfig):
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

    def _problems_between_sizes(self) -> list[str]:
        found = super()._problems_between_sizes()
        if not is_int(pad := self.padding_idx, 0):
            found.append(f"positions start after pad_token_id, so it can't be {pad!r}")
        elif self.max_sequence_length < 1:
            found.append(f"positions start at {pad + 1}, so max_position_embeddings must be more")
        return found


class RobertaEmbeddings(BertEmbeddings):
    def __init__(self, make: Builder, config: EncoderConfig) -> None:
        super().__init__(make, config)
        self.position_embeddings.padding_idx = config.padding_idx

    def default_positions(self, inputs: Inputs) -> jax.Array:
        """The ids decide, and not the mask: a padding id has its own position and isn't counted."""
        tokens, pad = inputs.tokens, self.position_embeddings.padding_idx
        assert pad is not None
        counted = tokens != pad if tokens.ndim == 2 else jnp.ones((1, tokens.shape[1]), bool)
        return jnp.cumsum(counted, axis=1) * counted + pad


class ClassificationHead(nnx.Module):
    def __init__(self, make: Builder, config: EncoderConfig) -> None:
        self.input_dropout = heads.classifier_dropout(config)
        self.dense = heads.pooler(make, config)
        self.dropout = heads.classifier_dropout(config)
        self.out_proj = heads.scorer(make, config, len(config.labels))

    def __call__(self, x: Hidden) -> jax.Array:
        pooled = jnp.tanh(self.dense(self.input_dropout(x)))
        return self.out_proj(self.dropout(pooled), jnp.float32)


class ForSequenceClassification(heads.ForSequenceClassification):
    def declare(self, make: Builder) -> None:
        self._declare_base_model(make)
        self.classifier = ClassificationHead(make, self.config)

    def _classify(self, output: Output, inputs: Inputs) -> jax.Array:
        return self.classifier(heads.first_token(output.last_hidden_state, inputs))


class ForMaskedLM(heads.ForMaskedLM):
    head_activation = "gelu"


class Roberta(Encoder[EncoderConfig]):
    config_class = RobertaConfig
    checkpoint_names = NAMES


@register
class RobertaModel(Roberta, PostNormEncoder):
    embeddings_class = RobertaEmbeddings


class RobertaWithHead(Roberta, heads.WithHead):
    base_model_class = RobertaModel
    base_model_prefix = "roberta"


@register
class RobertaForMaskedLM(RobertaWithHead, ForMaskedLM): ...


@register
class RobertaForSequenceClassification(RobertaWithHead, ForSequenceClassification): ...


@register
class RobertaForTokenClassification(RobertaWithHead, heads.ForTokenClassification): ...


@register
class RobertaForQuestionAnswering(RobertaWithHead, heads.ForQuestionAnswering): ...


@dataclass(frozen=True, kw_only=True)
class XLMRobertaConfig(RobertaConfig):
    tokenizer_class = "XLMRobertaTokenizer"

    model_type: str = "xlm-roberta"
    vocab_size: int = 30522


@register
class XLMRobertaModel(RobertaModel):
    config_class = XLMRobertaConfig


class XLMRobertaWithHead(RobertaWithHead):
    config_class = XLMRobertaConfig
    base_model_class = XLMRobertaModel


@register
class XLMRobertaForMaskedLM(XLMRobertaWithHead, ForMaskedLM): ...


@register
class XLMRobertaForSequenceClassification(XLMRobertaWithHead, ForSequenceClassification): ...


@register
class XLMRobertaForTokenClassification(XLMRobertaWithHead, heads.ForTokenClassification): ...


@register
class XLMRobertaForQuestionAnswering(XLMRobertaWithHead, heads.ForQuestionAnswering): ...
