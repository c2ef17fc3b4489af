"""BERT's task heads. Each has the bare model as `bert`, and gives float32 logits."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxmodels.layers.dropout import Key
from jaxmodels.layers.feed_forward import Hidden
from jaxmodels.modeling import encoder_heads as heads
from jaxmodels.modeling import tasks
from jaxmodels.modeling.inputs import Inputs
from jaxmodels.modeling.outputs import Output
from jaxmodels.modeling.registry import register
from jaxmodels.models.bert.model import Bert, BertModel
from jaxmodels.sharding.parameters import Builder, Role


class BertWithHead(Bert, heads.WithHead):
    base_model_class = BertModel
    base_model_prefix = "bert"

    bert: BertModel


class PreTraining(tasks.MaskedToken):
    """Masked tokens, and whether a row's second sentence followed its first."""

    row_forms = ()
    labels = ("labels", "next_sentence_label")

    def check_labels(self, model: Any, name: str, labels: Any, rows: int, seq: int) -> Any:
        if name == "next_sentence_label":
            return tasks.class_labels(name, labels, [rows], 2)
        return super().check_labels(model, name, labels, rows, seq)

    def terms_from(self, model: Any, output: Output, batch: tasks.Batch) -> list[tasks.Term]:
        logits = model.seq_relationship(_pooled(output), jnp.float32)[:, 0]
        next_sentence = tasks.cross_entropy_term(logits, batch["next_sentence_label"])
        return [*super().terms_from(model, output, batch), next_sentence]


@register
class BertForMaskedLM(BertWithHead, heads.ForMaskedLM):
    """BERT with `logits` over the vocabulary at each position."""


@register
class BertForPreTraining(BertWithHead, heads.WithTokenHead):
    """BERT with `prediction_logits` for masked tokens and `seq_relationship_logits` for pairs."""

    task = PreTraining()

    def declare(self, make: Builder) -> None:
        self._declare_base_model(make, pooled=True)
        self.predictions = heads.TokenPredictions(make, self.config, self.config.hidden_act)
        self.seq_relationship = heads.scorer(make, self.config, 2, Role.AUXILIARY)

    def forward(self, inputs: Inputs, key: Key) -> Output:
        output = self.bert.forward(inputs, key)
        return output.replace(
            prediction_logits=self.head(self.transform(output.last_hidden_state)),
            seq_relationship_logits=self.seq_relationship(_pooled(output), jnp.float32)[:, 0],
        )


@register
class BertForSequenceClassification(BertWithHead, heads.ForSequenceClassification):
    """BERT with `logits` over `config.labels` for each row."""

    def declare(self, make: Builder) -> None:
        self._declare_base_model(make, pooled=True)
        self.dropout = heads.classifier_dropout(self.config)
        self.classifier = heads.scorer(make, self.config, len(self.config.labels))

    def _classify(self, output: Output, inputs: Inputs) -> jax.Array:
        return self.classifier(self.dropout(_pooled(output)), jnp.float32)


@register
class BertForTokenClassification(BertWithHead, heads.ForTokenClassification):
    """BERT with `logits` over `config.labels` at each position."""


@register
class BertForQuestionAnswering(BertWithHead, heads.ForQuestionAnswering):
    """BERT with `start_logits` and `end_logits` for where an answer lies."""


def _pooled(output: Output) -> Hidden:
    """The pooler's output as a sequence of one."""
    assert output.pooler_output is not None
    return output.pooler_output[:, None]
