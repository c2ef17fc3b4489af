"""An embedder's batches. Anchors, which are often far shorter, are packed apart from documents.

For each kind, under its prefix, a batch has:

    input_ids                       (rows, length), with several texts in a row if the model can
    position_ids or attention_mask  which tell those texts apart, or the one text from its padding
    starts, ends, pooling_starts    (rows, texts in a row): where each text lies
    slots                           (examples, texts of an example): each text's index in the
                                    flattened `starts`, or -1 if there is no such text
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

import jax.numpy as jnp
import numpy as np

from jaxmodels.data.examples import Example
from jaxmodels.data.packing import Packing, best_fit_decreasing
from jaxmodels.data.padding import HostBatch
from jaxmodels.data.pairs import documents_of
from jaxmodels.data.token_file import TokenFile
from jaxmodels.layers.user_code import has_users_code
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.causal_lm import without_head
from jaxmodels.modeling.encoder import Encoder

ANCHORS, DOCUMENTS = "anchor_", "document_"
_MOST_IN_A_ROW = 8  # texts. Pooling lays each out at the row's length
_TRIAL_BATCHES = 64


@dataclass(frozen=True)
class TextPacker:
    """Lays out one kind of text. Each shape is compiled, so nearly all batches get the usual one.

    Attributes:
        first_position: That of a text's first token, or None if a row can hold only one text.
        per_example: The most texts that an example has.
        longest: The length of the data's longest text.
    """

    first_position: int | None
    per_example: int
    longest: int
    usual_rows: int = 1
    usual_length: int = 1

    @classmethod
    def fitted(
        cls, lengths: Sequence[Sequence[int]], batch_size: int, first_position: int | None
    ) -> "TextPacker":
        """For data whose examples have texts of these lengths."""
        packer = cls(first_position, max(map(len, lengths)), max(chain(*lengths)))
        draws = np.random.RandomState(0).randint(len(lengths), size=(_TRIAL_BATCHES, batch_size))
        trials = [np.concatenate([lengths[i] for i in draw[: len(lengths)]]) for draw in draws]
        length = packer._row_length(int(np.percentile([trial.max() for trial in trials], 90)))
        packings = [packer._pack(trial, length) for trial in trials if trial.max() <= length]
        rows = max(len(packing.starts) - 1 for packing in packings)
        return replace(packer, usual_rows=rows, usual_length=length)

    def batch(self, texts: Sequence[Sequence[np.ndarray]], size: int, unpooled: int) -> HostBatch:
        """For each example's texts. The first `unpooled` tokens of each are a prompt."""
        places = [(example, i) for example, own in enumerate(texts) for i in range(len(own))]
        lengths = np.array([len(text) for text in chain(*texts)])
        length = self._row_length(int(lengths.max()))
        order, row_starts = self._pack(lengths, length)
        rows = len(row_starts) - 1
        rows = self.usual_rows if rows <= self.usual_rows else _rounded_up(rows)

        ids, positions, mask = np.zeros((3, rows, length), np.int32)
        starts, ends = np.zeros((2, rows, self._in_a_row), np.int32)
        slots = np.full((size, self.per_example), -1, np.int32)
        for row, indices in enumerate(np.split(order, row_starts[1:-1])):
            end = 0
            for slot, index in enumerate(indices):
                example, number = places[index]
                start, end = end, end + lengths[index]
                ids[row, start:end] = texts[example][number]
                positions[row, start:end] = np.arange(end - start)
                mask[row, start:end] = 1
                starts[row, slot], ends[row, slot] = start, end
                slots[example, number] = row * self._in_a_row + slot

        batch = {"input_ids": ids, "starts": starts, "ends": ends, "slots": slots}
        batch["pooling_starts"] = starts + unpooled
        if self.first_position is None:
            return batch | {"attention_mask": mask}
        return batch | {"position_ids": positions + self.first_position}

    @property
    def _in_a_row(self) -> int:
        return 1 if self.first_position is None else _MOST_IN_A_ROW

    def _row_length(self, longest: int) -> int:
        if longest <= self.usual_length:
            return self.usual_length
        return min(_rounded_up(longest), self.longest)

    def _pack(self, lengths: np.ndarray, row_length: int) -> Packing:
        least_room = -(-row_length // self._in_a_row)
        return best_fit_decreasing(np.maximum(lengths, least_room), row_length)


@dataclass(frozen=True)
class PairBatcher:
    """A `Batching.collate` for the examples of `PairExamples`."""

    anchors: TextPacker
    documents: TextPacker

    @classmethod
    def fitted(cls, model: Model, tokens: TokenFile, batch_size: int) -> "PairBatcher":
        first_position = _first_position_if_packed(model)
        # Where positions start after the padding id, it has its own, which would begin a text.
        padding_id = getattr(model.config, "padding_idx", None) if first_position else None
        anchors, documents = [], []
        for example in chain.from_iterable(tokens[row] for row in range(len(tokens))):
            anchors.append([len(example["input_ids"])])
            documents.append(example["document_lengths"].tolist())
            if padding_id in example["input_ids"] or padding_id in example["document_input_ids"]:
                first_position = None
        return cls(
            TextPacker.fitted(anchors, batch_size, first_position),
            TextPacker.fitted(documents, batch_size, first_position),
        )

    def __call__(self, examples: list[Example], size: int) -> HostBatch:
        unpooled = int(examples[0]["unpooled_tokens"])
        anchors = [[example["input_ids"]] for example in examples]
        documents = [documents_of(example) for example in examples]
        kinds = {
            ANCHORS: self.anchors.batch(anchors, size, unpooled),
            DOCUMENTS: self.documents.batch(documents, size, unpooled),
        }
        return {kind + name: array for kind in kinds for name, array in kinds[kind].items()}


def padded_pairs(limit: int, examples: list[Example], size: int) -> HostBatch:
    """For a user's loss: anchors as (rows, length), and documents as (rows, documents, length)."""
    anchors = _padded([[example["input_ids"]] for example in examples], size, limit)
    documents = _padded([documents_of(example) for example in examples], size, limit)
    batch = {name: array[:, 0] for name, array in anchors.items()}
    return batch | {DOCUMENTS + name: array for name, array in documents.items()}


def _padded(texts: list[list[np.ndarray]], size: int, limit: int) -> HostBatch:
    longest = max(map(len, chain(*texts)))
    length = max(longest, min(1 << (longest - 1).bit_length(), limit))  # each is compiled
    ids, mask = np.zeros((2, size, max(map(len, texts)), length), np.int32)
    for row, own in enumerate(texts):
        for place, text in enumerate(own):
            ids[row, place, : len(text)] = text
            mask[row, place, : len(text)] = 1
    return {"input_ids": ids, "attention_mask": mask}


def _first_position_if_packed(model: Model) -> int | None:
    """None if the model's positions don't keep a row's texts apart, as a user's layer's may not."""
    bare, one_token = without_head(model), jnp.ones((1, 1), jnp.int32)
    if has_users_code(bare) or "position_ids" not in bare.input_names:
        return None
    if not isinstance(bare, Encoder):
        return 0
    if bare.documents(one_token) is None:
        return None
    return int(bare.default_positions(None, one_token == 1)[0, 0])


def _rounded_up(count: int) -> int:
    """To a power of two, or half-way between two."""
    power = 1 << (count - 1).bit_length()
    half_way = power * 3 // 4
    return half_way if count <= half_way else power
