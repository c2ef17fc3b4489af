"""Packing: filling each row of a batch with whole examples, in place of padding.

A packed batch has `position_ids` and no attention mask. The model starts a new document at each
position 0, in every kind of layer, so nothing here knows how a model mixes its tokens.
"""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxmodels.data.examples import Example
from jaxmodels.data.padding import HostBatch
from jaxmodels.data.token_file import TokenFile
from jaxmodels.errors import JaxModelsError
from jaxmodels.layers.serialized.loss import IGNORED
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.encoder_decoder import EncoderDecoder
from jaxmodels.modeling.tasks import predicts_next_token


class Packing(NamedTuple):
    """Row r holds the examples `order[starts[r] : starts[r + 1]]`."""

    order: np.ndarray
    starts: np.ndarray


def require_packable(model: Model, tokens: TokenFile) -> None:
    if "document_input_ids" in tokens.fields:
        raise JaxModelsError("An embedder's texts are packed wherever they can be. Omit packing.")
    if isinstance(model, EncoderDecoder):
        reason = "each target would see the others' sources"
    elif not model.config.is_causal or "position_ids" not in model.input_names:
        reason = f"a {type(model).__name__} would let them attend to each other"
    elif not predicts_next_token(model):
        reason = "a classifier has one label for each row"
    elif len(tokens.sequences) > 1:
        reason = "a preference's loss needs a row for each answer"
    else:
        return
    raise JaxModelsError(f"These examples can't be packed, since {reason}. Leave out packing.")


def best_fit_decreasing(lengths: np.ndarray, capacity: int) -> Packing:
    """Longest first, each example goes to the fullest row that has room (Ding et al., 2024)."""
    row_of_example = np.zeros(len(lengths), np.int64)
    row_count = 0
    rows_by_room: dict[int, list[int]] = defaultdict(list)
    rooms: list[int] = []  # each number of free tokens that some row has, in order

    for example in np.argsort(-lengths, kind="stable"):
        length = int(lengths[example])
        tightest = bisect_left(rooms, length)
        if tightest == len(rooms):  # no row has room, so start one
            row = row_count
            room = capacity
            row_count += 1
        else:
            room = rooms[tightest]
            row = rows_by_room[room].pop()
            if not rows_by_room[room]:
                del rooms[tightest]
        row_of_example[example] = row

        room_left = room - length
        if room_left:
            if not rows_by_room[room_left]:
                insort(rooms, room_left)
            rows_by_room[room_left].append(row)

    order = np.argsort(row_of_example, kind="stable")
    return Packing(order, starts=np.append(0, np.bincount(row_of_example).cumsum()))


def packed_batch(
    examples_of_each_row: Sequence[Sequence[Example]], rows: int, length: int
) -> HostBatch:
    """What is left of a row is filled with documents of one token, which have no label."""
    ids = np.zeros((rows, length), np.int32)
    positions = np.zeros_like(ids)
    labels = np.full_like(ids, IGNORED)
    for row, examples in enumerate(examples_of_each_row):
        start = 0
        for example in examples:
            end = start + len(example["input_ids"])
            ids[row, start:end] = example["input_ids"]
            positions[row, start:end] = np.arange(end - start)
            # Without the first label, which would be predicted from the document before.
            labels[row, start + 1 : end] = example["labels"][1:]
            start = end
    return {"input_ids": ids, "position_ids": positions, "labels": labels}
