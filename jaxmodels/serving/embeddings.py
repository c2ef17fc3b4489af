"""The route /v1/embeddings."""

import base64
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from jaxmodels.errors import JaxModelsError, JsonObject, require_utf8
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.causal_lm import without_head
from jaxmodels.serving.encoder_route import EncoderRoute, Tokenized
from jaxmodels.serving.errors import blaming
from jaxmodels.serving.intake import require_short
from jaxmodels.serving.protocol import EmbeddingBody
from jaxmodels.tasks.embedding import Embedder

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Embeddings(EncoderRoute[EmbeddingBody]):
    path = "/v1/embeddings"
    offer = "Its encoder gives only embeddings, at /v1/embeddings."
    body_class = EmbeddingBody

    def __init__(self, model: Model, tokenizer: "PreTrainedTokenizerBase") -> None:
        embedder = Embedder(model, tokenizer)
        self._embedder = embedder
        super().__init__(without_head(model), embedder.forward, embedder.source.max_length)

    def rows(self, body: EmbeddingBody) -> Iterator[Tokenized]:
        texts = [body.input] if isinstance(body.input, str) else body.input
        for number, text in enumerate(texts, 1):
            with blaming("input"):
                yield self._tokenized(f"Input {number}", text)

    def reply(self, body: EmbeddingBody, outputs: list[np.ndarray]) -> JsonObject:
        def encoded(vector: np.ndarray) -> list[float] | str:
            if body.encoding_format == "float":
                return vector.tolist()
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()

        data = [
            {"object": "embedding", "index": index, "embedding": encoded(vector)}
            for index, vector in enumerate(outputs)
        ]
        return {"object": "list", "data": data}

    def _tokenized(self, name: str, text: str) -> Tokenized:
        require_utf8(name, text)
        require_short([text], self.max_length)
        (encoding,) = self._embedder.source.backend.encode_batch([self._embedder.prompted(text)])
        if not text or not encoding.ids:
            raise JaxModelsError(f"{name} is empty.")
        return self._within_limit(name, encoding)
