"""DistilBERT (Sanh et al., 2019): BERT at half the depth, without token types or a pooler."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmodels.layers.dropout import Dropout
from jaxmodels.modeling import encoder_heads as heads
from jaxmodels.modeling.config import Shapes, fixed
from jaxmodels.modeling.encoder import Encoder
from jaxmodels.modeling.encoder_config import EncoderConfig
from jaxmodels.modeling.inputs import Inputs
from jaxmodels.modeling.outputs import Output
from jaxmodels.modeling.registry import register
from jaxmodels.models.bert import names as bert
from jaxmodels.models.bert.model import BertBlock, BertEmbeddings, PostNormEncoder
from jaxmodels.sharding.layout import pad_to
from jaxmodels.sharding.parameters import Builder

NAMES = replace(
    bert.NAMES,
    prefix="distilbert.",
    head="vocab_projector.weight",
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
    twins={},
)
# transformers also reads these under their usual names, which then win.
_SIZES = {"hidden_size": "dim", "num_attention_heads": "n_heads", "num_hidden_layers": "n_layers"}


@dataclass(frozen=True, kw_only=True)
class DistilBertConfig(EncoderConfig):
    tokenizer_class = "DistilBertTokenizer"
    json_names: ClassVar[Mapping[str, str]] = _SIZES | {
        "intermediate_size": "hidden_dim",
        "hidden_act": "activation",
        "hidden_dropout_prob": "dropout",
        "attention_probs_dropout_prob": "attention_dropout",
    }
    dropout_names = (*EncoderConfig.dropout_names, "qa_dropout", "seq_classif_dropout")

    model_type: str = "distilbert"
    num_hidden_layers: int = 6
    sinusoidal_pos_embds: bool = False
    qa_dropout: float = 0.1
    seq_classif_dropout: float = 0.2
    add_pooling_layer: bool = False
    type_vocab_size: int = fixed(0)
    layer_norm_eps: float = fixed(1e-12)
    classifier_dropout: None = fixed(None)

    @classmethod
    def from_dict(cls, entries: Mapping[str, Any]) -> Self:
        rest = dict(entries)
        sizes = {key: rest.pop(name) for name, key in _SIZES.items() if name in rest}
        return super().from_dict(rest | sizes)

    def for_tensors(self, shapes: Shapes) -> Self:
        return self

    def _problems(self) -> list[str]:
        found = super()._problems()
        return [*found, "DistilBERT has no pooler to add"] if self.add_pooling_layer else found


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
    def __init__(self, make: Builder, config: EncoderConfig) -> None:
        super().__init__(make, config)
        self.attention.dropout = Dropout(0.0)  # only the feed-forward's output has any


class DistilBert(Encoder[Any]):
    config_class = DistilBertConfig
    checkpoint_names = NAMES

    config: DistilBertConfig


@register
class DistilBertModel(DistilBert, PostNormEncoder):
    embeddings_class = DistilBertEmbeddings
    block_class = DistilBertBlock

    def _attention_mask(self, inputs: Inputs) -> jax.Array:
        """In transformers, its positions never pack a row."""
        return inputs.bidirectional_mask()


class DistilBertWithHead(DistilBert, heads.WithHead):
    base_model_class = DistilBertModel
    base_model_prefix = "distilbert"


@register
class DistilBertForMaskedLM(DistilBertWithHead, heads.ForMaskedLM): ...


@register
class DistilBertForSequenceClassification(DistilBertWithHead, heads.ForSequenceClassification):
    def declare(self, make: Builder) -> None:
        self._declare_base_model(make)
        self.pre_classifier = heads.pooler(make, self.config)
        self.dropout = Dropout(self.config.seq_classif_dropout)
        self.classifier = heads.scorer(make, self.config, len(self.config.labels))

    def _classify(self, output: Output, inputs: Inputs) -> jax.Array:
        first = heads.first_token(output.last_hidden_state, inputs)
        return self.classifier(self.dropout(jax.nn.relu(self.pre_classifier(first))), jnp.float32)


@register
class DistilBertForTokenClassification(DistilBertWithHead, heads.ForTokenClassification): ...


@register
class DistilBertForQuestionAnswering(DistilBertWithHead, heads.ForQuestionAnswering):
    def declare(self, make: Builder) -> None:
        super().declare(make)
        self.dropout = Dropout(self.config.qa_dropout)
