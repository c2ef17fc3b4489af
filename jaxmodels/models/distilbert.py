"""DistilBERT (Sanh et al., 2019): BERT at half the depth, without token types or a pooler."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxmodels.layers.dropout import Dropout
from jaxmodels.layers.feed_forward import Hidden
from jaxmodels.modeling.config import fixed
from jaxmodels.modeling.encoder import PerToken
from jaxmodels.modeling.encoder_heads import QuestionAnswerer, SequenceClassifier
from jaxmodels.modeling.field_types import Rate
from jaxmodels.modeling.names import CheckpointNames
from jaxmodels.modeling.registry import register
from jaxmodels.models.bert import names as bert
from jaxmodels.models.bert.config import PostNormConfig
from jaxmodels.models.bert.model import (
    BertBlock,
    BertEmbeddings,
    PostNormEncoder,
    pooler_projection,
)
from jaxmodels.models.bert.shared_heads import (
    PostNormMaskedLM,
    PostNormTokenClassifier,
    PostNormWithHead,
)
from jaxmodels.sharding.layout import pad_to
from jaxmodels.sharding.parameters import Builder

NAMES = CheckpointNames(
    prefix="distilbert.",
    embedding=bert.NAMES.embedding,
    head="vocab_projector.weight",
    leftovers=bert.NAMES.leftovers,
    old_spellings=bert.NAMES.old_spellings,
    renames={
        r"\blayers\.": "transformer.layer.",
        r"attn\.([qkv])_proj": r"\1_lin",
        r"attn\.o_proj": "out_lin",
        r"attention\.norm": "sa_layer_norm",
        r"mlp\.up_proj": "ffn.lin1",
        r"mlp\.down_proj": "ffn.lin2",
        r"(\d)\.norm": r"\1.output_layer_norm",
        r"embeddings\.norm": "embeddings.LayerNorm",
        r"^predictions\.dense": "vocab_transform",
        r"^predictions\.norm": "vocab_layer_norm",
        r"^predictions(\.decoder)?": "vocab_projector",
    },
    fresh={"head": r"^(pre_classifier|classifier|qa_outputs|predictions)"},
)


@dataclass(frozen=True, kw_only=True)
class DistilBertConfig(PostNormConfig):
    tokenizer_class = "DistilBertTokenizer"
    json_names: ClassVar[Mapping[str, str]] = {
        "hidden_size": "dim",
        "num_attention_heads": "n_heads",
        "num_hidden_layers": "n_layers",
        "intermediate_size": "hidden_dim",
        "hidden_act": "activation",
        "hidden_dropout_prob": "dropout",
        "attention_probs_dropout_prob": "attention_dropout",
    }

    model_type: str = "distilbert"
    num_hidden_layers: int = 6
    sinusoidal_pos_embds: bool = False
    qa_dropout: Rate = 0.1
    seq_classif_dropout: Rate = 0.2
    add_pooling_layer: bool = False
    type_vocab_size: int = fixed(0)
    layer_norm_eps: float = fixed(1e-12)
    classifier_dropout: None = fixed(None)

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.add_pooling_layer:
            yield "DistilBERT has no pooler to add"


def sinusoids(positions: int, width: int) -> np.ndarray:
    """Sines in the even channels and cosines in the odd ones (Vaswani et al., 2017)."""
    channels = np.arange(width)
    angles = np.arange(positions)[:, None] / 10000 ** (channels // 2 * 2 / width)
    return np.where(channels % 2, np.cos(angles), np.sin(angles))


class DistilBertEmbeddings(BertEmbeddings):
    """As in transformers, sinusoids are only where positions start. They are stored and trained."""

    def __init__(self, make: Builder, config: DistilBertConfig) -> None:
        super().__init__(make, config)
        if config.sinusoidal_pos_embds and make.rngs is not None:
            weight = self.position_embeddings.weight
            table = sinusoids(config.max_position_embeddings, config.hidden_size)
            padded = pad_to(jnp.asarray(table, make.dtype), weight.shape)
            weight.set_value(make.layout.store(padded, weight.declaration.axes))


class DistilBertBlock(BertBlock):
    def __init__(self, make: Builder, config: PostNormConfig) -> None:
        super().__init__(make, config)
        self.attention.dropout = Dropout(0.0)  # only the feed-forward's output has any


@register
class DistilBertModel(PostNormEncoder):
    config_class = DistilBertConfig
    checkpoint_names = NAMES
    embeddings_class = DistilBertEmbeddings
    block_class = DistilBertBlock

    def documents(self, position_ids: PerToken) -> None:
        """As in transformers, its positions never pack a row."""


class DistilBertWithHead(PostNormWithHead):
    config: DistilBertConfig
    encoder_class = DistilBertModel
    base_model_prefix = "distilbert"


@register
class DistilBertForMaskedLM(DistilBertWithHead, PostNormMaskedLM): ...


@register
class DistilBertForSequenceClassification(DistilBertWithHead, SequenceClassifier):
    def declare_transform(self, make: Builder) -> None:
        self.pre_classifier = pooler_projection(make, self.config)
        self.dropout = Dropout(self.config.seq_classif_dropout)

    def transform(self, x: Hidden) -> Hidden:
        return self.dropout(jax.nn.relu(self.pre_classifier(x)))


@register
class DistilBertForTokenClassification(DistilBertWithHead, PostNormTokenClassifier): ...


@register
class DistilBertForQuestionAnswering(DistilBertWithHead, QuestionAnswerer):
    def declare_transform(self, make: Builder) -> None:
        self.dropout = Dropout(self.config.qa_dropout)

    def transform(self, x: Hidden) -> Hidden:
        return self.dropout(x)
