"""The route /v1/rerank, in the form that Cohere's, Jina's and vLLM's clients share."""

import secrets
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from jaxmodels.errors import JaxModelsError, JsonObject, require_utf8
from jaxmodels.modeling.base import Model
from jaxmodels.serving.encoder_route import EncoderRoute, Tokenized
from jaxmodels.serving.errors import blaming
from jaxmodels.serving.intake import require_short
from jaxmodels.serving.protocol import MAX_BODY_BYTES, RerankBody
from jaxmodels.tasks.reranking import Reranker, best_first

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Reranking(EncoderRoute[RerankBody]):
    path = "/v1/rerank"
    offer = "It is a cross-encoder, which scores documents against a query. Use /v1/rerank."
    body_class = RerankBody

    def __init__(self, model: Model, tokenizer: "PreTrainedTokenizerBase") -> None:
        reranker = Reranker(model, tokenizer)
        self._backend = reranker.source.backend
        super().__init__(model, reranker.forward, reranker.source.max_length)

    def rows(self, body: RerankBody) -> Iterator[Tokenized]:
        with blaming("query"):
            require_utf8("It", body.query)
            require_short([body.query], self.max_length)
            if len(body.query) * len(body.documents) > MAX_BODY_BYTES:
                raise JaxModelsError(
                    f"With a copy for each document, it has over {MAX_BODY_BYTES:,} characters."
                )
        for number, document in enumerate(body.texts, 1):
            with blaming("documents"):
                require_utf8(f"Document {number}", document)
                require_short([document], self.max_length)
                (encoding,) = self._backend.encode_batch([(body.query, document)])
                if not encoding.ids:
                    raise JaxModelsError(f"Document {number} and the query are empty.")
                yield self._within_limit(f"With the query, document {number}", encoding)

    def reply(self, body: RerankBody, outputs: list[np.ndarray]) -> JsonObject:
        ranking = best_first(map(float, outputs))
        if body.top_n:
            ranking = ranking[: body.top_n]
        texts = body.texts
        results = []
        for ranked in ranking:
            result: JsonObject = {"index": ranked.index, "relevance_score": ranked.score}
            if body.return_documents:
                result["document"] = {"text": texts[ranked.index]}
            results.append(result)
        return {"id": f"rerank-{secrets.token_hex(12)}", "results": results}
