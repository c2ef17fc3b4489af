"""DeBERTa's config, and the row of its relative embeddings that each distance has."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Literal, Self

import numpy as np

from jaxmodels.errors import Json, is_int
from jaxmodels.modeling.config import fixed
from jaxmodels.modeling.field_types import MAX_SIZE, Index, Rate, Rule
from jaxmodels.models.bert.config import PostNormConfig

SizeOrOff = Annotated[int, Rule("a whole number", is_int, limit=MAX_SIZE)]  # off unless positive
Nonlinearity = Literal["gelu", "tanh"]


@dataclass(frozen=True, kw_only=True)
class DebertaV2Config(PostNormConfig):
    """The architecture, under transformers' names. The defaults are transformers' too.

    Attributes:
        relative_attention: Whether the scores have terms for the distance between two tokens.
        pos_att_type: Which terms: "c2p" for a query's content, and "p2c" for a key's.
        share_att_key: Whether distances go through the same projections as the tokens.
        max_relative_positions: The farthest distance that is told apart. By default, it is
            `max_position_embeddings`.
        position_buckets: If positive, distances share this many embeddings in each direction.
        norm_rel_ebd: "layer_norm" normalizes those embeddings.
        position_biased_input: Whether absolute positions are added to the input too.
        conv_kernel_size: If positive, a convolution runs beside the first block.
        legacy: Whether files have the masked-token head under `cls`, or under `lm_predictions`.
    """

    tokenizer_class = "DebertaV2Tokenizer"
    tokenizer_gives_types = True

    model_type: str = "deberta-v2"
    vocab_size: int = 128100
    hidden_size: int = 1536
    intermediate_size: int = 6144
    num_hidden_layers: int = 24
    num_attention_heads: int = 24
    type_vocab_size: Index = 0
    layer_norm_eps: float = 1e-7
    relative_attention: bool = False
    pos_att_type: tuple[Literal["c2p", "p2c"], ...] = ()
    share_att_key: bool = False
    max_relative_positions: SizeOrOff = -1
    position_buckets: SizeOrOff = -1
    norm_rel_ebd: Literal["none", "layer_norm"] = "none"
    position_biased_input: bool = True
    conv_kernel_size: Index = 0
    conv_act: Nonlinearity = "tanh"
    conv_groups: Literal[1] = 1
    pooler_dropout: Rate = 0.0
    pooler_hidden_act: Nonlinearity = "gelu"
    cls_dropout: Rate | None = None
    legacy: bool = True
    classifier_dropout: None = fixed(None)
    add_pooling_layer: Literal[False] = False  # only the sequence classifier has a pooler

    @classmethod
    def from_dict(cls, entries: Mapping[str, Json]) -> Self:
        """Read the contents of a config.json, which may have "p2c|c2p" in place of a list."""
        terms = entries.get("pos_att_type") or []
        if isinstance(terms, str):
            names = (name.strip() for name in terms.lower().split("|"))
            terms = [name for name in names if name != "none"]
        return super().from_dict({**entries, "pos_att_type": terms})

    @property
    def farthest_distance(self) -> int:
        if self.max_relative_positions > 0:
            return self.max_relative_positions
        return self.max_position_embeddings

    @property
    def relative_rows(self) -> int:
        """How many relative embeddings there are."""
        return 2 * (self.position_buckets if self.position_buckets > 0 else self.farthest_distance)

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        implied = {
            "embedding_size": self.hidden_size,
            "pooler_hidden_size": self.hidden_size,
            "attention_head_size": self.head_dim,
        }
        for key, size in implied.items():
            if self.extra.get(key, size) != size:
                yield f"{key}={self.extra[key]!r} isn't supported: it must be {size}"
        if self.conv_kernel_size and self.conv_kernel_size % 2 == 0:
            yield f"conv_kernel_size must be odd, not {self.conv_kernel_size}"
        buckets = self.position_buckets
        if buckets > 0 and not 0 < buckets // 2 < self.farthest_distance - 1:
            yield f"position_buckets ({buckets}) must be from 2 to twice the farthest distance"


def relative_rows(offsets: np.ndarray, buckets: int, farthest: int) -> np.ndarray:
    """The embedding for queries this far after their keys.

    With `buckets`, near tokens get one each, and the farther ones widen geometrically.
    """
    if buckets <= 0:
        return np.clip(offsets + farthest, 0, 2 * farthest - 1)
    exact = buckets // 2
    # In float32, as the model was trained: a distance at a bucket's edge depends on the rounding.
    distance = np.maximum(np.abs(offsets), exact).astype(np.float32)
    log_fraction = np.log(distance / np.float32(exact)) / np.log(np.float32((farthest - 1) / exact))
    far_bucket = exact + np.ceil(log_fraction * np.float32(exact - 1)).astype(int)
    bucket = np.where(np.abs(offsets) <= exact, offsets, np.sign(offsets) * far_bucket)
    return np.clip(bucket + buckets, 0, 2 * buckets - 1)
