"""Examples for an embedder: an `anchor`, the `positive` that belongs to it, and any negatives."""

from collections.abc import Mapping
from datetime import datetime
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

from jaxmodels.checkpoints.embedding_recipe import Recipe
from jaxmodels.data.examples import Example, ExampleMaker, RowMethod, text_of
from jaxmodels.data.row_formats import NEGATIVES, Row, is_empty
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.causal_lm import context_length
from jaxmodels.modeling.checks import check_token_ids

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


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
