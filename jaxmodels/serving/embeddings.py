"""Embeddings for the server: checked beside the engine, and computed between its steps."""

import base64
from typing import Any, NamedTuple

import numpy as np

from jaxmodels.errors import JaxModelsError, require_utf8
from jaxmodels.inference.options import TooLong
from jaxmodels.inference.tasks.batching import Batcher
from jaxmodels.inference.tasks.embedding import Embedder
from jaxmodels.kernels.dispatch import platform_of
from jaxmodels.models.decoder import without_head
from jaxmodels.serving.errors import blaming
from jaxmodels.serving.intake import require_short
from jaxmodels.serving.protocol import EmbeddingBody

_LONGEST_COMPILED = 512  # at the start. Running a batch of a whole long context could take minutes


class Tokenized(NamedTuple):
    ids: list[int]
    type_ids: list[int]


class Embeddings:
    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._embedder, layout = Embedder(model, tokenizer), model.layout
        self._max_length = self._embedder.source.max_length
        self._batcher = Batcher(without_head(model), self._max_length, None, fewest_shapes=True)
        self._tokens_at_once = 2 * platform_of(layout).tokens_per_batch * layout.shards("batch")

    def compile(self) -> None:
        for power in range(4, _LONGEST_COMPILED.bit_length()):
            zeros = [0] * min(2**power, self._max_length)
            self.compute([Tokenized(zeros, zeros)])

    def batches(self, body: EmbeddingBody) -> list[list[Tokenized]]:
        """Its texts in order, in runs that are short enough for other requests to get a turn."""
        texts = [body.input] if isinstance(body.input, str) else body.input
        batches: list[list[Tokenized]] = []
        room = 0
        for number, text in enumerate(texts, 1):
            with blaming("input"):
                row = self._tokenized(f"Input {number}", text)
            if (room := room - len(row.ids)) < 0:
                batches.append([])
                room = self._tokens_at_once - len(row.ids)
            batches[-1].append(row)
        return batches

    def compute(self, rows: list[Tokenized]) -> list[np.ndarray]:
        return self._batcher.run(self._embedder.forward, rows, lambda count: None)

    def _tokenized(self, name: str, text: str) -> Tokenized:
        require_utf8(name, text)
        require_short([text], self._max_length)
        (encoding,) = self._embedder.source.backend.encode_batch([self._embedder.prompted(text)])
        if not text or not encoding.ids:
            raise JaxModelsError(f"{name} is empty.")
        if len(encoding) > self._max_length:
            raise TooLong(
                f"{name} has {len(encoding)} tokens, and the limit is {self._max_length}."
            )
        return Tokenized(encoding.ids, encoding.type_ids)


def embedding_reply(
    body: EmbeddingBody, model: str, vectors: list[np.ndarray], tokens: int
) -> dict[str, Any]:
    def encoded(vector: np.ndarray) -> Any:
        if body.encoding_format == "float":
            return vector.tolist()
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()

    data = [
        {"object": "embedding", "index": index, "embedding": encoded(vector)}
        for index, vector in enumerate(vectors)
    ]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"object": "list", "model": model, "data": data, "usage": usage}
