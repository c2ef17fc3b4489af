"""The route /v1/embeddings."""

import base64
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from jaxmodels.errors import JaxModelsError, Json, JsonObject, require_utf8
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.causal_lm import without_head
from jaxmodels.serving.encoder_route import EncoderRoute, Tokenized
from jaxmodels.serving.errors import ApiError, blaming
from jaxmodels.serving.intake import checked_ids, require_short
from jaxmodels.serving.protocol import EmbeddingBody, one_or_several
from jaxmodels.tasks.embedding import Embedder

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_MOST_INPUTS = 2048


class Embeddings(EncoderRoute[EmbeddingBody]):
    path = "/v1/embeddings"
    offer = "Its encoder gives only embeddings, at /v1/embeddings."
    body_class = EmbeddingBody

    def __init__(self, model: Model, tokenizer: "PreTrainedTokenizerBase") -> None:
        embedder = Embedder(model, tokenizer)
        self._embedder = embedder
        self._vocab_size = model.config.vocab_size
        super().__init__(without_head(model), embedder.forward, embedder.source.max_length)

    def rows(self, body: EmbeddingBody) -> Iterator[Tokenized]:
        inputs = one_or_several(body.input)
        if len(inputs) > _MOST_INPUTS:
            message = f"It has {len(inputs):,} items, and the limit is {_MOST_INPUTS:,}."
            raise ApiError(message, "input")
        if (body.dimensions or 0) > self._embedder.width:
            raise ApiError(f"This model's vectors have only {self._embedder.width}.", "dimensions")
        for number, given in enumerate(inputs, 1):
            with blaming("input"):
                yield self._tokenized(f"Input {number}", given)

    def reply(self, body: EmbeddingBody, outputs: list[np.ndarray]) -> JsonObject:
        def encoded(vector: np.ndarray) -> list[float] | str:
            if body.dimensions is not None:
                vector = vector[: body.dimensions]
                vector = vector / max(np.linalg.norm(vector), 1e-12)
            if body.encoding_format == "float":
                return vector.tolist()
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()

        data = [
            {"object": "embedding", "index": index, "embedding": encoded(vector)}
            for index, vector in enumerate(outputs)
        ]
        return {"object": "list", "data": data}

    def _tokenized(self, name: str, text: Json) -> Tokenized:
        """Token ids are taken as they are, with no special token or prompt added."""
        if not isinstance(text, str):
            ids = checked_ids(name, text, self._vocab_size, self.max_length)
            if self._embedder.skipped_tokens:
                raise JaxModelsError("This model leaves its prompt out of a vector, so send texts.")
            if not ids:
                raise JaxModelsError(f"{name} is empty.")
            return Tokenized(ids, [0] * len(ids))
        require_utf8(name, text)
        require_short([text], self.max_length)
        (encoding,) = self._embedder.source.backend.encode_batch([self._embedder.prompted(text)])
        if not text or not encoding.ids:
            raise JaxModelsError(f"{name} is empty.")
        return self._within_limit(name, encoding)
