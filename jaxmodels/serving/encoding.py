"""What embedding and reranking share. Texts are checked beside the engine, and run in its gaps."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Generic, NamedTuple

import jax
import numpy as np
from tokenizers import Encoding

from jaxmodels.engine.options import TooLong
from jaxmodels.kernels.dispatch import platform_of
from jaxmodels.modeling.base import Model
from jaxmodels.serving.protocol import B
from jaxmodels.tasks.batching import Batch, Batcher

_LONGEST_COMPILED = 512  # at the start. Running a batch of a whole long context could take minutes


class Tokenized(NamedTuple):
    ids: list[int]
    type_ids: list[int]


class EncoderRoute(ABC, Generic[B]):
    """The route that gives one output for each text of a request. A model has one such route."""

    path: ClassVar[str]
    offer: ClassVar[str]  # what to tell a client that asks this model for something else
    body_class: type[B]

    def __init__(
        self, model: Model, forward: Callable[[Model, Batch], jax.Array], max_length: int
    ) -> None:
        self._forward, self.max_length, layout = forward, max_length, model.layout
        self._batcher = Batcher(model, max_length, None, fewest_shapes=True)
        self._tokens_at_once = 2 * platform_of(layout).tokens_per_batch * layout.shards("batch")

    @abstractmethod
    def rows(self, body: B) -> Iterator[Tokenized]: ...

    @abstractmethod
    def reply(self, body: B, outputs: list[np.ndarray]) -> dict[str, Any]:
        """All of it but the model's name and the usage."""

    def compile(self) -> None:
        for power in range(4, _LONGEST_COMPILED.bit_length()):
            zeros = [0] * min(2**power, self.max_length)
            self.compute([Tokenized(zeros, zeros)])

    def batches(self, body: B) -> list[list[Tokenized]]:
        """Its rows in order, in runs that are short enough for other requests to get a turn."""
        batches: list[list[Tokenized]] = []
        room = 0
        for row in self.rows(body):
            if len(row.ids) > room:
                batches.append([])
                room = self._tokens_at_once
            batches[-1].append(row)
            room -= len(row.ids)
        return batches

    def compute(self, rows: list[Tokenized]) -> list[np.ndarray]:
        return self._batcher.run(self._forward, rows, lambda count: None)

    def _fitting(self, name: str, encoding: Encoding) -> Tokenized:
        if len(encoding) > self.max_length:
            raise TooLong(f"{name} has {len(encoding)} tokens, and the limit is {self.max_length}.")
        return Tokenized(encoding.ids, encoding.type_ids)
