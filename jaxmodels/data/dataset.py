"""The batch that each step of a run gets."""

import warnings
from contextlib import suppress
from datetime import datetime
from typing import Any

import numpy as np

from jaxmodels.data.causal import CausalExamples
from jaxmodels.data.encoders import EncoderExamples
from jaxmodels.data.examples import Example
from jaxmodels.data.packing import best_fit_decreasing, packed_batch, require_packable
from jaxmodels.data.row_formats import NamedRows
from jaxmodels.data.token_file import TokenFile
from jaxmodels.errors import JaxModelsError
from jaxmodels.layers.serialized.loss import IGNORED
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.tasks import may_be_binary, predicts_next_token
from jaxmodels.training.batches import padding_value
from jaxmodels.training.state import require_trainable

_NAMED_PROBLEMS = 10


def encode_rows(
    model: Any, tokenizer: Any, rows: NamedRows, max_length: int | None, now: datetime | None = None
) -> TokenFile:
    """The examples of all rows, as of the date `now`. One error names the rows that are bad."""
    require_trainable(model)
    maker = (CausalExamples if predicts_next_token(model) else EncoderExamples)(
        model, tokenizer, max_length
    )
    tokens = TokenFile(maker.window)
    possible_ends: set[int] = set()
    if isinstance(maker, CausalExamples):
        maker.now, tokens.turn_ends = now, maker.turn_ends
        possible_ends = _possible_ends(maker)
    problems, bad, cut, first_cut = list[str](), 0, 0, None
    for name, row in rows:
        try:
            examples = maker.encode(row)
            tokens.require_alike(examples)
        except JaxModelsError as error:
            if (bad := bad + 1) <= _NAMED_PROBLEMS:
                problems.append(f"{name}{': ' if str(error)[0].isupper() else ' '}{error}")
            continue
        tokens.append(examples)
        for end in possible_ends - tokens.turn_ends:
            if any(end in example["labels"][1:] for example in examples):
                tokens.turn_ends.add(end)
        if maker.was_cut:
            cut, first_cut = cut + 1, first_cut or name
    if problems:
        more = f"And so do {bad - len(problems)} more rows." if bad > len(problems) else ""
        raise JaxModelsError("The data has rows that can't be trained on:", problems, more)
    if cut and max_length is None:
        raise JaxModelsError(
            f"{cut} of {len(tokens)} rows are longer than the {maker.length} tokens that the model "
            f"takes. {first_cut} is the first. Shorten them, or have them cut with "
            f"max_length={maker.length} (--max-length {maker.length})."
        )
    if cut:
        warnings.warn(
            f"{cut} of {len(tokens)} rows were cut to {maker.length} tokens. "
            f"{first_cut} is the first.",
            stacklevel=4,
        )
    return tokens


def _possible_ends(maker: CausalExamples) -> set[int]:
    """The tokens that end a text or a turn. A row of ids doesn't say which those are."""
    ends = [maker.tokenizer.eos_token_id]
    with suppress(JaxModelsError):  # there may be no chat template
        ends.append(maker.chats.turn_end())
    return {end for end in ends if end is not None}


def has_binary_labels(model: Model, tokens: TokenFile) -> bool:
    """Whether a classifier with one output has only 0 and 1 to learn, as a reranker does."""
    labels = (example["labels"] for row in range(len(tokens)) for example in tokens[row])
    return may_be_binary(model) and all(label in (0, 1, IGNORED) for label in labels)


def hold_out(rows: int, fraction: float, seed: int) -> np.ndarray:
    """For each row, whether it is held out. So the examples of one row stay together."""
    held = np.zeros(rows, bool)
    held[_rng(seed, 0, 0).permutation(rows)[: round(fraction * rows)]] = True
    return held


class Dataset:
    """A batch depends on the seed and its step alone, so resuming needs no saved position."""

    def __init__(
        self,
        tokens: TokenFile,
        model: Any,
        tokenizer: Any,
        batch_size: int,
        *,
        rows: np.ndarray | None = None,
        seed: int = 0,
        packing: bool = False,
        filler: bool = True,
        binary_labels: bool = False,
    ) -> None:
        """`rows` says for each row of `tokens` whether it belongs here. By default, all do.

        With `filler`, blank rows make a short batch as large as the others. With `binary_labels`,
        a single output's labels are whole numbers, which makes its loss binary cross-entropy.
        """
        self.filler, self.binary_labels = filler, binary_labels
        self.tokens, self.model, self.batch_size, self.seed = tokens, model, batch_size, seed
        self.mask_token_id, self.packing = tokenizer.mask_token_id, packing
        self.examples = tokens.examples_of(np.ones(len(tokens), bool) if rows is None else rows)
        lengths = tokens.lengths(self.examples)
        self.longest, self.rows = int(lengths.max(initial=0)), len(self.examples)
        if packing:
            require_packable(model, tokens)
            # Shuffled, so that neighbours in the file don't share a row for that reason.
            shuffled = _rng(seed, 3, 0).permutation(len(lengths))
            capacity = max(tokens.max_length, self.longest)
            order, self._starts = best_fit_decreasing(lengths[shuffled], capacity)
            self._packed, self.rows = self.examples[shuffled[order]], len(self._starts) - 1
            self.longest = min(_bucket(int(lengths.sum())), capacity)
        self.steps_per_epoch = -(-self.rows // batch_size)
        self._order = (-1, np.arange(0))

    def checksum(self) -> int:
        return self.tokens.checksum(self.examples)

    def batch(self, step: int) -> dict[str, np.ndarray]:
        rows = [list(map(self.tokens.example, row)) for row in self._rows_at(step)]
        size = self.batch_size if self.filler else len(rows)
        if self.packing:
            return packed_batch(rows, size, self.longest)
        return self._collate([example for (example,) in rows], size, _rng(self.seed, 2, step))

    def count_tokens(self, step: int) -> int:
        """In that step's batch, without its padding."""
        return int(self.tokens.sequence_lengths(np.concatenate(self._rows_at(step))).sum())

    def _rows_at(self, step: int) -> list[np.ndarray]:
        """The examples in each row of a batch."""
        epoch, place = divmod(step, self.steps_per_epoch)
        if self._order[0] != epoch:
            self._order = epoch, _rng(self.seed, 1, epoch).permutation(self.rows)
        chosen = self._order[1][place * self.batch_size :][: self.batch_size]
        if self.packing:
            return [self._packed[self._starts[row] : self._starts[row + 1]] for row in chosen]
        return [self.examples[row : row + 1] for row in chosen]

    def _collate(
        self, examples: list[Example], size: int, rng: np.random.RandomState
    ) -> dict[str, np.ndarray]:
        sequences, images = self.tokens.sequences, [each.pop("images", ()) for each in examples]
        needed = max(len(each[name]) for each in examples for name in sequences)
        length = min(_bucket(needed), self.longest)
        masks = {name.replace("input_ids", "attention_mask"): name for name in sequences}
        rows = [
            each | {mask: np.ones_like(each[ids]) for mask, ids in masks.items()}
            for each in examples
        ]
        batch = {"pixel_values": self._pixel_values(images, size)} if any(images) else {}
        for name, first in rows[0].items():
            shape = (size, length)[: 1 + first.ndim]
            batch[name] = np.full(shape, padding_value(name, first.dtype), first.dtype)
            for place, row in enumerate(rows):
                batch[name][place, ...].flat[: row[name].size] = row[name]
        if "maskable" in batch:
            self._mask(batch, rng)
        if (labels := batch.get("labels")) is not None and labels.dtype.kind == "f":
            labels[labels == IGNORED] = np.nan
            if self.binary_labels:
                batch["labels"] = np.nan_to_num(labels, nan=IGNORED).astype(np.int32)
        return batch

    def _pixel_values(self, images: list[tuple], size: int) -> np.ndarray:
        """Each row's tiles and then zeros. Where no row has several, there is no axis for them."""
        rows = list(map(self.model.preprocess_images, images))
        most = max(map(len, rows))
        pixels = np.zeros((size, most, *rows[0].shape[1:]), np.float32)
        for place, tiles in enumerate(rows):
            pixels[place, : len(tiles)] = tiles
        return pixels[:, 0] if most == 1 else pixels

    def _mask(self, batch: dict[str, np.ndarray], rng: np.random.RandomState) -> None:
        """As in Devlin et al. (2018): of 15% of the tokens, hide 80%, swap 10% and leave 10%."""
        ids, maskable = batch["input_ids"], batch.pop("maskable") == 1
        draws, fate = (
            np.where(maskable, rng.random_sample(ids.shape), 1),
            rng.random_sample(ids.shape),
        )
        chosen = maskable & ((draws < 0.15) | (draws == draws.min(axis=1, keepdims=True)))
        others = np.where(
            fate < 0.8,
            self.mask_token_id,
            rng.randint(self.model.config.vocab_size, size=ids.shape),
        )
        batch["labels"] = np.where(chosen, ids, IGNORED)
        batch["input_ids"] = np.where(chosen & (fate < 0.9), others, ids).astype(np.int32)


def _bucket(length: int) -> int:
    """Each length is compiled, which takes as long as many steps, so there are only a few."""
    return max(32, 1 << (length - 1).bit_length())


def _rng(seed: int, use: int, number: int) -> np.random.RandomState:
    """The old generator, whose draws NumPy promises never to change. A resumed run needs that."""
    return np.random.RandomState([seed, use, number])
