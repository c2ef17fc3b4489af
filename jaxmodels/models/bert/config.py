"""BERT's config."""

from dataclasses import dataclass

from jaxmodels.modeling.encoder_config import EncoderConfig


@dataclass(frozen=True, kw_only=True)
class BertConfig(EncoderConfig):
    """The architecture, under transformers' names. The defaults are BERT base's.

    Attributes:
        labels: The classes of a classification head, in order: `id2label` in a config.json.
        add_pooling_layer: Whether the bare model has a pooler. Heads decide that for themselves.
    """

    tokenizer_class = "BertTokenizer"

    model_type: str = "bert"
