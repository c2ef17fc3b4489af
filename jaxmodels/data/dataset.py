"""The batch that each step of a run gets.

A batch depends only on the seed and on its step, so a run resumes without any saved position.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, cast

import numpy as np

from jaxmodels.data.examples import Example
from jaxmodels.data.other_columns import OtherColumns
from jaxmodels.data.packing import Packing, best_fit_decreasing, packed_batch, require_packable
from jaxmodels.data.padding import HostBatch, bucket, padded_batch, with_masked_tokens
from jaxmodels.data.token_file import TokenFile
from jaxmodels.layers.serialized.loss import IGNORED
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.vision import VisionLanguageModel

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Collate = Callable[[list[Example], int], HostBatch]


class _Stream(IntEnum):
    """The independent random streams that a seed gives. Saved runs depend on these numbers."""

    HOLDING_OUT = 0
    SHUFFLING = 1
    MASKING = 2
    PACKING = 3


@dataclass(frozen=True)
class Batching:
    """How examples become batches.

    Attributes:
        batch_size: The number of rows.
        seed: For the order of the examples, and for which tokens are masked.
        packing: Whether a row holds as many examples as fit, and not one.
        filler: Whether blank rows make an epoch's last batch as large as the others.
        binary_labels: Whether a single output's labels are given as whole numbers, which makes
            its loss binary cross-entropy.
        collate: What makes a batch of some examples and a number of rows, if not plain padding.
    """

    batch_size: int
    seed: int = 0
    packing: bool = False
    filler: bool = True
    binary_labels: bool = False
    collate: Collate | None = None


class Dataset:
    """Some of a `TokenFile`'s examples, dealt into batches. Each epoch has its own order.

    Attributes:
        examples: Their indices in the file.
        row_count: How many rows of batches they take.
        max_row_length: The length of the longest batch.
        other_columns: Those that its batches have for a user's own loss.
    """

    def __init__(
        self,
        tokens: TokenFile,
        model: Model,
        tokenizer: "PreTrainedTokenizerBase",
        batching: Batching,
        included: np.ndarray | None = None,
    ) -> None:
        """`included` says for each row of `tokens` whether it belongs here. By default, all do."""
        self.tokens = tokens
        self.batching = batching
        self._model = model
        self._mask_token_id = tokenizer.mask_token_id
        if included is None:
            included = np.ones(len(tokens), bool)
        self.examples = tokens.examples_of(included)

        self.other_columns = OtherColumns(
            [objects["cells"] for objects in tokens.objects.values() if "cells" in objects]
        )

        lengths = tokens.lengths(self.examples)
        longest = int(lengths.max(initial=0))
        if batching.packing:
            require_packable(model, tokens)
            capacity = max(tokens.window, longest)
            self._rows = self._pack(lengths, capacity)
            self.max_row_length = min(bucket(int(lengths.sum())), capacity)
        else:
            self._rows = Packing(self.examples, starts=np.arange(len(self.examples) + 1))
            self.max_row_length = longest

        self.row_count = len(self._rows.starts) - 1
        self.steps_per_epoch = -(-self.row_count // batching.batch_size)
        self._shuffled_epoch: int | None = None
        self._shuffled_rows = np.arange(0)

    def batch(self, step: int) -> HostBatch:
        """The batch for this step, counted from 0."""
        indices = self._rows_at(step)
        rows = [[self.tokens.example(index) for index in row] for row in indices]
        size = self.batching.batch_size if self.batching.filler else len(rows)
        if self.batching.packing:
            batch = packed_batch(rows, size, self.max_row_length)
        elif self.batching.collate is not None:
            batch = self.batching.collate([example for (example,) in rows], size)
            # Without either, it has a layout of the objective's own, with no other columns.
            if not batch.keys() & {"input_ids", "input_features"}:
                return batch
        else:
            batch = self._padded_batch([example for (example,) in rows], size, step)

        ids = "input_ids" if "input_ids" in batch else "decoder_input_ids"
        lengths = [
            {index: len(example[ids]) for index, example in zip(*row, strict=True)}
            for row in zip(indices, rows, strict=True)
        ]
        others = self.other_columns.batch(
            lengths, batch[ids].shape, is_packed=self.batching.packing
        )
        return others | batch | self._images(rows, size)

    def examples_at(self, step: int) -> np.ndarray:
        """The indices of those in that step's batch."""
        return np.concatenate(self._rows_at(step))

    def count_tokens(self, step: int) -> int:
        """In that step's batch, without its padding."""
        return int(self.tokens.sequence_lengths(self.examples_at(step)).sum())

    def checksum(self) -> int:
        return self.tokens.checksum(self.examples)

    def _pack(self, lengths: np.ndarray, capacity: int) -> Packing:
        # Shuffled, so that neighbours in the file don't share a row for that reason.
        shuffled = _rng(self.batching.seed, _Stream.PACKING).permutation(len(lengths))
        order, starts = best_fit_decreasing(lengths[shuffled], capacity)
        return Packing(self.examples[shuffled[order]], starts)

    def _rows_at(self, step: int) -> list[np.ndarray]:
        """The indices of the examples in each row of a step's batch."""
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        if epoch != self._shuffled_epoch:
            rng = _rng(self.batching.seed, _Stream.SHUFFLING, epoch)
            self._shuffled_rows = rng.permutation(self.row_count)
            self._shuffled_epoch = epoch
        first = step_in_epoch * self.batching.batch_size
        rows = self._shuffled_rows[first : first + self.batching.batch_size]
        order, starts = self._rows
        return [order[starts[row] : starts[row + 1]] for row in rows]

    def _padded_batch(self, examples: list[Example], size: int, step: int) -> HostBatch:
        longest = max(len(example[name]) for example in examples for name in self.tokens.sequences)
        batch = padded_batch(examples, size, min(bucket(longest), self.max_row_length))

        if "maskable" in batch:
            rng = _rng(self.batching.seed, _Stream.MASKING, step)
            vocab_size = self._model.config.vocab_size
            batch = with_masked_tokens(batch, self._mask_token_id, vocab_size, rng)
        if "labels" in batch and batch["labels"].dtype.kind == "f":
            batch["labels"] = self._single_output_labels(batch["labels"])
        return batch

    def _images(self, rows: list[list[Example]], size: int) -> HostBatch:
        images = [[image for example in row for image in example.get("images", ())] for row in rows]
        if not any(images):
            return {}
        model = cast(VisionLanguageModel, self._model)
        return model.image_format.batch(model, images, size, is_packed=self.batching.packing)

    def _single_output_labels(self, scores: np.ndarray) -> np.ndarray:
        """A loss ignores -100 among whole numbers, and NaN among floats."""
        if self.batching.binary_labels:
            return np.nan_to_num(scores, nan=IGNORED).astype(np.int32)
        return np.where(scores == IGNORED, np.nan, scores)


def hold_out(rows: int, fraction: float, seed: int) -> np.ndarray:
    """For each row of data, whether it is held out. So the examples of one row stay together."""
    shuffled = _rng(seed, _Stream.HOLDING_OUT).permutation(rows)
    is_held_out = np.zeros(rows, bool)
    is_held_out[shuffled[: round(fraction * rows)]] = True
    return is_held_out


def _rng(seed: int, stream: _Stream, number: int = 0) -> np.random.RandomState:
    """The old generator, whose draws NumPy promises never to change. A resumed run needs that."""
    return np.random.RandomState([seed, int(stream), number])
