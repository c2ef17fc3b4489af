"""What the routes for embedding and reranking share.

The event loop's threads call `batches` to check and tokenize a body, the worker calls `compute` on
each batch between two steps of the engine, and `reply` writes the outputs as JSON.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import ClassVar, Generic, NamedTuple

import jax
import numpy as np
from tokenizers import Encoding

from jaxmodels.engine.options import TooLong
from jaxmodels.errors import JsonObject
from jaxmodels.kernels.dispatch import platform_of
from jaxmodels.modeling.base import Model
from jaxmodels.serving.protocol import BodyT
from jaxmodels.tasks.batching import Batch, Batcher

# The lengths that are compiled at the start. A batch of a whole long context could take minutes.
_PRECOMPILED_LENGTHS = (16, 32, 64, 128, 256, 512)


class Tokenized(NamedTuple):
    ids: list[int]
    type_ids: list[int]


class EncoderRoute(ABC, Generic[BodyT]):
    """The route that gives one output for each text of a request. A model has one such route."""

    path: ClassVar[str]
    offer: ClassVar[str]  # what to tell a client that asks this model for something else
    body_class: type[BodyT]

    def __init__(
        self, model: Model, forward: Callable[[Model, Batch], jax.Array], max_length: int
    ) -> None:
        self.max_length = max_length
        self._forward = forward
        self._batcher = Batcher(model, max_length, None, fewest_shapes=True)
        replicas = model.layout.shards("batch")
        self._tokens_per_turn = 2 * platform_of(model.layout).tokens_per_batch * replicas

    @abstractmethod
    def rows(self, body: BodyT) -> Iterator[Tokenized]:
        """The body's texts, checked and tokenized."""

    @abstractmethod
    def reply(self, body: BodyT, outputs: list[np.ndarray]) -> JsonObject:
        """The reply's JSON, without the model's name and the usage."""

    def compile(self) -> None:
        for length in _PRECOMPILED_LENGTHS:
            zeros = [0] * min(length, self.max_length)
            self.compute([Tokenized(zeros, zeros)])

    def batches(self, body: BodyT) -> list[list[Tokenized]]:
        """The rows in order, in batches small enough for other requests to get a turn between."""
        batches: list[list[Tokenized]] = []
        room = 0
        for row in self.rows(body):
            if len(row.ids) > room:
                batches.append([])
                room = self._tokens_per_turn
            batches[-1].append(row)
            room -= len(row.ids)
        return batches

    def compute(self, rows: list[Tokenized]) -> list[np.ndarray]:
        return self._batcher.run(self._forward, rows, lambda count: None)

    def _within_limit(self, name: str, encoding: Encoding) -> Tokenized:
        if len(encoding) > self.max_length:
            raise TooLong(f"{name} has {len(encoding)} tokens, and the limit is {self.max_length}.")
        return Tokenized(encoding.ids, encoding.type_ids)
