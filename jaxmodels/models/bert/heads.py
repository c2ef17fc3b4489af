"""BERT's task heads. Each has the bare model as `bert`, and gives float32 logits."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import nnx

from jaxmodels.layers.dropout import Key, dropout, split_key
from jaxmodels.layers.embedding import Embedding
from jaxmodels.layers.feed_forward import Hidden, activate
from jaxmodels.layers.head import Head
from jaxmodels.layers.linear import Linear
from jaxmodels.layers.norms import LayerNorm
from jaxmodels.models.bert.config import BertConfig
from jaxmodels.models.bert.model import Bert, BertModel
from jaxmodels.models.inputs import Inputs
from jaxmodels.models.outputs import Output
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import Builder


class BertWithHead(Bert):
    def _encoder(self, make: Builder, *, pooler: bool) -> BertModel:
        return self.nested(BertModel, make, replace(self.config, add_pooling_layer=pooler))

    def _scorer(self, make: Builder, count: int) -> Linear:
        return Linear(
            make, [Axis("embed", self.config.hidden_size)], [Axis("label", count)], bias=True
        )

    def _drop(self, x: jax.Array, key: Key) -> jax.Array:
        rate = self.config.classifier_dropout
        return dropout(x, self.config.hidden_dropout_prob if rate is None else rate, key)


class TokenPredictions(nnx.Module):
    """One more dense layer, and then the product with the token table or with its own."""

    def __init__(self, make: Builder, config: BertConfig) -> None:
        embed, vocab = Axis("embed", config.hidden_size), Axis("vocab", config.vocab_size)
        self.dense = Linear(make, [embed], [embed], bias=True)
        self.norm = LayerNorm(make, embed, config.layer_norm_eps)
        self.decoder = None if config.tie_word_embeddings else Embedding(make, vocab, embed)
        self.bias = make.constant(0, [vocab])
        self.activation = config.hidden_act

    def __call__(self, x: Hidden, table: Embedding) -> jax.Array:
        return self.head(table)(self.transform(x))

    def transform(self, x: Hidden) -> Hidden:
        return self.norm(activate(self.activation, self.dense(x)))

    def head(self, table: Embedding) -> Head:
        return Head(table if self.decoder is None else self.decoder, self.bias, table.rows.size)


class BertForMaskedLM(BertWithHead):
    """BERT with `logits` over the vocabulary at each position."""

    def declare(self, make: Builder) -> None:
        self.bert = self._encoder(make, pooler=False)
        self.predictions = TokenPredictions(make, self.config)

    def forward(self, inputs: Inputs, key: Key) -> Output:
        output = self.bert.forward(inputs, key)
        logits = self.predictions(output.last_hidden_state, self.bert.embeddings.word_embeddings)
        return output.replace(logits=logits)


class BertForPreTraining(BertWithHead):
    """BERT with `prediction_logits` for masked tokens and `seq_relationship_logits` for pairs."""

    def declare(self, make: Builder) -> None:
        self.bert = self._encoder(make, pooler=True)
        self.predictions = TokenPredictions(make, self.config)
        self.seq_relationship = self._scorer(make, 2)

    def forward(self, inputs: Inputs, key: Key) -> Output:
        output, table = self.bert.forward(inputs, key), self.bert.embeddings.word_embeddings
        return output.replace(
            prediction_logits=self.predictions(output.last_hidden_state, table),
            seq_relationship_logits=self.seq_relationship(_pooled(output), jnp.float32)[:, 0],
        )


class BertForSequenceClassification(BertWithHead):
    """BERT with `logits` over `config.labels` for each row."""

    def declare(self, make: Builder) -> None:
        self.bert = self._encoder(make, pooler=True)
        self.classifier = self._scorer(make, len(self.config.labels))

    def forward(self, inputs: Inputs, key: Key) -> Output:
        encoder_key, head_key = split_key(key, 2)
        output = self.bert.forward(inputs, encoder_key)
        logits = self.classifier(self._drop(_pooled(output), head_key), jnp.float32)
        return output.replace(logits=logits[:, 0])


class BertForTokenClassification(BertWithHead):
    """BERT with `logits` over `config.labels` at each position."""

    def declare(self, make: Builder) -> None:
        self.bert = self._encoder(make, pooler=False)
        self.classifier = self._scorer(make, len(self.config.labels))

    def forward(self, inputs: Inputs, key: Key) -> Output:
        encoder_key, head_key = split_key(key, 2)
        output = self.bert.forward(inputs, encoder_key)
        logits = self.classifier(self._drop(output.last_hidden_state, head_key), jnp.float32)
        return output.replace(logits=logits)


class BertForQuestionAnswering(BertWithHead):
    """BERT with `start_logits` and `end_logits` for where an answer lies."""

    def declare(self, make: Builder) -> None:
        self.bert = self._encoder(make, pooler=False)
        self.qa_outputs = self._scorer(make, 2)

    def forward(self, inputs: Inputs, key: Key) -> Output:
        output = self.bert.forward(inputs, key)
        logits = self.qa_outputs(output.last_hidden_state, jnp.float32)
        return output.replace(start_logits=logits[..., 0], end_logits=logits[..., 1])


def _pooled(output: Output) -> Hidden:
    """The pooler's output as a sequence of one."""
    assert output.pooler_output is not None
    return output.pooler_output[:, None]
