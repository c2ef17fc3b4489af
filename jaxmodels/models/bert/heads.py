"""BERT's task heads. Each has the bare model as `bert`, and gives float32 logits."""

import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike

from jaxmodels.layers.dropout import Dropout
from jaxmodels.layers.feed_forward import Hidden
from jaxmodels.modeling import tasks
from jaxmodels.modeling.encoder import TokenMask
from jaxmodels.modeling.encoder_heads import QuestionAnswerer, SequenceClassifier, label_projection
from jaxmodels.modeling.outputs import Output
from jaxmodels.modeling.registry import register
from jaxmodels.models.bert.model import BertModel
from jaxmodels.models.bert.shared_heads import (
    PostNormMaskedLM,
    PostNormTokenClassifier,
    PostNormWithHead,
)
from jaxmodels.sharding.parameters import Builder, Role


class BertWithHead(PostNormWithHead):
    encoder_class = BertModel
    base_model_prefix = "bert"

    bert: BertModel


@register
class BertForMaskedLM(BertWithHead, PostNormMaskedLM):
    """BERT with `logits` over the vocabulary at each position."""


class PreTraining(tasks.MaskedToken):
    """Masked tokens, and whether a row's second sentence followed its first."""

    row_formats = ()
    labels = ("labels", "next_sentence_label")

    def check_labels(
        self, model: "BertForPreTraining", name: str, labels: ArrayLike, rows: int, seq: int
    ) -> tasks.Labels:
        if name == "next_sentence_label":
            return tasks.class_labels(name, labels, [rows], 2)
        return super().check_labels(model, name, labels, rows, seq)

    def terms_from(
        self, model: "BertForPreTraining", output: Output, batch: tasks.Batch
    ) -> list[tasks.Term]:
        logits = model._next_sentence_logits(output)
        next_sentence = tasks.cross_entropy_term(logits, batch["next_sentence_label"])
        return [*super().terms_from(model, output, batch), next_sentence]


@register
class BertForPreTraining(BertWithHead, PostNormMaskedLM):
    """BERT with `prediction_logits` for masked tokens and `seq_relationship_logits` for pairs."""

    task = PreTraining()
    uses_pooler = True

    def declare(self, make: Builder) -> None:
        super().declare(make)
        self.seq_relationship = label_projection(make, self.config.hidden_size, 2, Role.AUXILIARY)

    def _next_sentence_logits(self, output: Output) -> jax.Array:
        assert output.pooler_output is not None
        return self.seq_relationship(output.pooler_output[:, None], jnp.float32)[:, 0]

    def _with_logits(self, output: Output, token_mask: TokenMask) -> Output:
        return output.replace(
            prediction_logits=super()._with_logits(output, token_mask).logits,
            seq_relationship_logits=self._next_sentence_logits(output),
        )


@register
class BertForSequenceClassification(BertWithHead, SequenceClassifier):
    """BERT with `logits` over `config.labels` for each row."""

    uses_pooler = True

    def declare_transform(self, make: Builder) -> None:
        self.dropout = Dropout(self.config.classifier_dropout_prob)

    def pool(self, output: Output, token_mask: TokenMask) -> jax.Array:
        assert output.pooler_output is not None
        return output.pooler_output

    def transform(self, x: Hidden) -> Hidden:
        return self.dropout(x)


@register
class BertForTokenClassification(BertWithHead, PostNormTokenClassifier):
    """BERT with `logits` over `config.labels` at each position."""


@register
class BertForQuestionAnswering(BertWithHead, QuestionAnswerer):
    """BERT with `start_logits` and `end_logits` for where an answer lies."""
