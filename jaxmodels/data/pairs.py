"""Examples for an embedder: an `anchor`, the `positive` that belongs to it, and any negatives."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

from jaxmodels.checkpoints.embedding_recipe import Recipe
from jaxmodels.data.examples import Example, ExampleMaker, RowMethod, text_of
from jaxmodels.data.padding import HostBatch
from jaxmodels.data.row_formats import NEGATIVES, Row, is_empty
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.causal_lm import context_length
from jaxmodels.modeling.checks import check_token_ids

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_SHORTEST_BATCH = 16  # tokens


class PairExamples(ExampleMaker):
    """Makes the anchor's `input_ids`, and the ids of its documents, of which the positive is first.

    A text is prompted, lowered and cut as `jm.embed` would.
    """

    def __init__(
        self,
        model: Model,
        tokenizer: "PreTrainedTokenizerBase",
        max_length: int | None,
        now: datetime | None = None,
    ) -> None:
        recipe = Recipe.of(model)
        if max_length is None and recipe.cuts:
            limit = min(context_length(model), int(tokenizer.model_max_length))
            max_length = min(recipe.max_length or limit, context_length(model))
        super().__init__(model, tokenizer, max_length, now)
        recipe.apply_casing(self.backend)
        self._prompt = recipe.prompt(None)
        self._unpooled = recipe.unpooled_tokens(None, self.backend, tokenizer.all_special_ids)

    @cached_property
    def formats(self) -> list[str]:
        return ["pair"]

    def _row_methods(self) -> Mapping[str, RowMethod]:
        return {"pair": self._pair}

    def _pair(self, row: Row) -> list[Example]:
        texts = [text_of(row, "positive")]
        for name, value in row.items():
            if NEGATIVES.fullmatch(str(name)) and not is_empty(value):
                negatives = value if isinstance(value, list) else [value]
                texts += [text_of({name: negative}, name) for negative in negatives]
        documents = [self._encode(text) for text in texts]
        document_ids = list(chain(*documents))
        check_token_ids("It", np.array(document_ids), self.config.vocab_size)
        return [
            {
                "input_ids": self._encode(text_of(row, "anchor")),
                "document_input_ids": document_ids,
                "document_lengths": [len(ids) for ids in documents],
                "unpooled_tokens": np.int32(self._unpooled),
            }
        ]

    def _encode(self, text: str) -> list[int]:
        return self._encode_to_fit(self._prompt + text).ids


def documents_of(example: Example) -> list[np.ndarray]:
    return np.split(example["document_input_ids"], example["document_lengths"].cumsum()[:-1])


def pair_batch(examples: Sequence[Example], rows: int, *, documents: int, limit: int) -> HostBatch:
    """Anchors are (rows, length), and documents (rows, documents, length), with their masks.

    Anchors are often far shorter, so each kind has a length of its own, of at most `limit`.
    """
    anchors = _padded([[example["input_ids"]] for example in examples], (rows, 1), limit)
    others = _padded([documents_of(example) for example in examples], (rows, documents), limit)
    for texts in (anchors, others):  # a prompt may be read, but not pooled
        texts["pooling_mask"] = texts["attention_mask"].copy()
        texts["pooling_mask"][..., : examples[0]["unpooled_tokens"]] = 0
    batch = {name: array[:, 0] for name, array in anchors.items()}
    return batch | {f"document_{name}": array for name, array in others.items()}


def _padded(texts: list[list[np.ndarray]], shape: tuple[int, int], limit: int) -> HostBatch:
    length = min(_rounded_up(max(map(len, chain(*texts)))), limit)
    ids, mask = np.zeros((2, *shape, length), np.int32)
    for row, of_row in enumerate(texts):
        for place, text in enumerate(of_row):
            ids[row, place, : len(text)] = text
            mask[row, place, : len(text)] = 1
    return {"input_ids": ids, "attention_mask": mask}


def _rounded_up(length: int) -> int:
    """To a power of two, or half-way between two. Each length is compiled."""
    power = max(_SHORTEST_BATCH, 1 << (length - 1).bit_length())
    half_way = power * 3 // 4
    return half_way if _SHORTEST_BATCH < length <= half_way else power
