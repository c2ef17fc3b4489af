"""The task heads that encoders share. Each gives float32 logits."""

from dataclasses import replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx

from jaxmodels.layers.dropout import Dropout, Key
from jaxmodels.layers.embedding import Embedding
from jaxmodels.layers.feed_forward import Hidden, activate
from jaxmodels.layers.head import Head
from jaxmodels.layers.linear import Linear
from jaxmodels.layers.norms import LayerNorm
from jaxmodels.modeling import tasks
from jaxmodels.modeling.encoder import Encoder
from jaxmodels.modeling.encoder_config import EncoderConfig
from jaxmodels.modeling.inputs import Inputs
from jaxmodels.modeling.outputs import Output
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import Builder, Role


def first_token(x: Hidden, inputs: Inputs) -> Hidden:
    """Each row's first real token, which stands for the row, as a sequence of one."""
    return jnp.take_along_axis(x, inputs.first[:, None, None], axis=1)


def pooler(make: Builder, config: EncoderConfig) -> Linear:
    """The dense layer between the first token and a classifier. New labels keep it."""
    embed = Axis("embed", config.hidden_size)
    return Linear(make.with_role(Role.POOLER), [embed], [embed], bias=True)


def scorer(make: Builder, config: EncoderConfig, count: int, role: Role = Role.TASK_HEAD) -> Linear:
    embed = Axis("embed", config.hidden_size)
    return Linear(make.with_role(role), [embed], [Axis("label", count)], bias=True)


def classifier_dropout(config: EncoderConfig) -> Dropout:
    rate = config.classifier_dropout
    return Dropout(config.hidden_dropout_prob if rate is None else rate)


class WithHead(Encoder[EncoderConfig]):
    """A family names its bare model's class, and the attribute that holds it in checkpoints."""

    base_model_class: ClassVar[type[Encoder]]
    base_model_prefix: ClassVar[str]

    @property
    def base_model(self) -> Any:
        """This model without its head."""
        return getattr(self, self.base_model_prefix)

    def _declare_base_model(self, make: Builder, *, pooled: bool = False) -> None:
        config = replace(self.config, add_pooling_layer=pooled)
        setattr(self, self.base_model_prefix, self.nested(self.base_model_class, make, config))


class TokenPredictions(nnx.Module):
    """One more dense layer, and the weights of the head that follows it."""

    def __init__(self, make: Builder, config: EncoderConfig, activation: str) -> None:
        embed, vocab = Axis("embed", config.hidden_size), Axis("vocab", config.vocab_size)
        self.dense = Linear(make.auxiliary(), [embed], [embed], bias=True)
        self.norm = LayerNorm(make, embed, config.layer_norm_eps)
        self.decoder = None if config.tie_word_embeddings else Embedding(make, vocab, embed)
        self.bias = make.constant(0, [vocab])
        self.activation = activation

    def __call__(self, x: Hidden) -> Hidden:
        return self.norm(activate(self.activation, self.dense(x)))


class WithTokenHead(WithHead):
    predictions: TokenPredictions

    def transform(self, x: Hidden) -> Hidden:
        """Hidden states as `head` takes them."""
        return self.predictions(x)

    @property
    def head(self) -> Head:
        """The output head, for `jm.serialized_cross_entropy` or to call on `transform`'s result."""
        own, tied = self.predictions.decoder, self.base_model.embeddings.word_embeddings
        return Head(tied if own is None else own, self.predictions.bias, self.config.vocab_size)


class ForMaskedLM(WithTokenHead):
    task = tasks.MaskedToken()
    head_activation: ClassVar[str | None] = None  # where it isn't the config's `hidden_act`

    def declare(self, make: Builder) -> None:
        self._declare_base_model(make)
        activation = self.head_activation or self.config.hidden_act
        self.predictions = TokenPredictions(make, self.config, activation)

    def forward(self, inputs: Inputs, key: Key) -> Output:
        output = self.base_model.forward(inputs, key)
        return output.replace(logits=self.head(self.transform(output.last_hidden_state)))


class ForSequenceClassification(WithHead):
    """Families differ in the layers between the first token and the logits."""

    task = tasks.SequenceClassification()

    def forward(self, inputs: Inputs, key: Key) -> Output:
        output = self.base_model.forward(inputs, key)
        return output.replace(logits=self._classify(output, inputs)[:, 0])

    def _classify(self, output: Output, inputs: Inputs) -> jax.Array:
        """The logits, as (batch, 1, labels)."""
        raise NotImplementedError


class ForTokenClassification(WithHead):
    task = tasks.TokenClassification()

    def declare(self, make: Builder) -> None:
        self._declare_base_model(make)
        self.dropout = classifier_dropout(self.config)
        self.classifier = scorer(make, self.config, len(self.config.labels))

    def forward(self, inputs: Inputs, key: Key) -> Output:
        output = self.base_model.forward(inputs, key)
        logits = self.classifier(self.dropout(output.last_hidden_state), jnp.float32)
        return output.replace(logits=logits)


class ForQuestionAnswering(WithHead):
    task = tasks.QuestionAnswering()

    def declare(self, make: Builder) -> None:
        self._declare_base_model(make)
        self.dropout = Dropout(0.0)  # most families have none here
        self.qa_outputs = scorer(make, self.config, 2)

    def forward(self, inputs: Inputs, key: Key) -> Output:
        output = self.base_model.forward(inputs, key)
        logits = self.qa_outputs(self.dropout(output.last_hidden_state), jnp.float32)
        return output.replace(start_logits=logits[..., 0], end_logits=logits[..., 1])
