"""The heads that BERT and its relatives share. Each family mixes in its own encoder."""

from dataclasses import replace
from typing import ClassVar

from flax import nnx

from jaxmodels.layers.dropout import Dropout
from jaxmodels.layers.embedding import Embedding
from jaxmodels.layers.feed_forward import Hidden, activate
from jaxmodels.layers.head import Head
from jaxmodels.layers.linear import Linear
from jaxmodels.layers.norms import LayerNorm
from jaxmodels.modeling.encoder_heads import EncoderWithHead, MaskedLM, TokenClassifier
from jaxmodels.models.bert.config import PostNormConfig
from jaxmodels.sharding.axes import Axis
from jaxmodels.sharding.parameters import Builder


class PostNormWithHead(EncoderWithHead[PostNormConfig]):
    """The encoder has a pooler only under a head that reads it, whatever the config says."""

    uses_pooler: ClassVar[bool] = False

    @property
    def _encoder_config(self) -> PostNormConfig:
        return replace(self.config, add_pooling_layer=self.uses_pooler)


class TokenPredictions(nnx.Module):
    """One more dense layer, and the weights of the head that follows it."""

    def __init__(self, make: Builder, config: PostNormConfig, activation: str) -> None:
        embed = Axis("embed", config.hidden_size)
        vocab = Axis("vocab", config.vocab_size)
        self.dense = Linear(make.auxiliary(), [embed], [embed], bias=True)
        self.norm = LayerNorm(make, embed, config.layer_norm_eps)
        self.decoder = None if config.tie_word_embeddings else Embedding(make, vocab, embed)
        self.bias = make.constant(0, [vocab])
        self.activation = activation

    def __call__(self, x: Hidden) -> Hidden:
        return self.norm(activate(self.activation, self.dense(x)))


class PostNormMaskedLM(MaskedLM[PostNormConfig]):
    head_activation: ClassVar[str | None] = None  # where it isn't the config's `hidden_act`

    def _declare_head(self, make: Builder) -> None:
        activation = self.head_activation or self.config.hidden_act
        self.predictions = TokenPredictions(make, self.config, activation)

    def transform(self, x: Hidden) -> Hidden:
        """Hidden states as `head` takes them."""
        return self.predictions(x)

    @property
    def head(self) -> Head:
        """The output head, for `jm.serialized_cross_entropy` or to call on `transform`'s result."""
        table = self.predictions.decoder
        if table is None:
            table = self.base_model.embed_tokens
        return Head(table, self.predictions.bias, self.config.vocab_size)


class PostNormTokenClassifier(TokenClassifier[PostNormConfig]):
    def declare_transform(self, make: Builder) -> None:
        self.dropout = Dropout(self.config.classifier_dropout_prob)

    def transform(self, x: Hidden) -> Hidden:
        return self.dropout(x)
