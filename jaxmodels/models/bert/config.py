"""BERT's config, and what its relatives share of it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self

from jaxmodels.errors import Json, JsonObject, unknown
from jaxmodels.modeling.encoder_config import EncoderConfig
from jaxmodels.modeling.field_types import NonNegative, Rate, Size


@dataclass(frozen=True, kw_only=True)
class PostNormConfig(EncoderConfig):
    """An encoder with learned positions and post-norm blocks, by default of BERT base's size."""

    vocab_size: int = 30522
    hidden_size: int = 768
    intermediate_size: int = 3072
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    hidden_act: str = "gelu"
    max_position_embeddings: int = 512
    type_vocab_size: Size = 2
    layer_norm_eps: NonNegative = 1e-12
    hidden_dropout_prob: Rate = 0.1
    attention_probs_dropout_prob: Rate = 0.1
    classifier_dropout: Rate | None = None
    tie_word_embeddings: bool = True
    pad_token_id: int | None = 0
    add_pooling_layer: bool = True

    @classmethod
    def from_dict(cls, entries: Mapping[str, Json]) -> Self:
        # Only the tensors say whether there is a pooler.
        return super().from_dict({k: v for k, v in entries.items() if k != "add_pooling_layer"})

    def to_dict(self) -> JsonObject:
        entries = super().to_dict()
        del entries["add_pooling_layer"]
        return entries

    @property
    def padding_idx(self) -> int | None:
        """The token whose embedding isn't trained."""
        return self.pad_token_id

    @property
    def classifier_dropout_prob(self) -> float:
        """The dropout before a classifier: `classifier_dropout`, or else the hidden layers'."""
        if self.classifier_dropout is None:
            return self.hidden_dropout_prob
        return self.classifier_dropout

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.model_type != type(self).model_type:
            yield unknown("model_type", self.model_type, [type(self).model_type])
        position_type = self.extra.get("position_embedding_type")
        if position_type not in (None, "absolute"):
            yield unknown("position_embedding_type", position_type, ["absolute"])


@dataclass(frozen=True, kw_only=True)
class BertConfig(PostNormConfig):
    """The architecture, under transformers' names. The defaults are BERT base's.

    Attributes:
        labels: The classes of a classification head, in order: `id2label` in a config.json.
        add_pooling_layer: Whether the bare model has a pooler. Heads decide that for themselves.
    """

    tokenizer_class = "BertTokenizer"

    model_type: str = "bert"
