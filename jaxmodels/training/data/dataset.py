"""A list of examples, and the batch that each step of a run gets."""

import warnings
import zlib
from typing import Any

import numpy as np

from jaxmodels.errors import JaxModelsError
from jaxmodels.layers.serialized.loss import IGNORED
from jaxmodels.training.batches import padding_value
from jaxmodels.training.data.causal import CausalExamples
from jaxmodels.training.data.encoders import EncoderExamples
from jaxmodels.training.data.examples import Example
from jaxmodels.training.data.forms import Rows
from jaxmodels.training.state import require_trainable


def encode_rows(
    model: Any, tokenizer: Any, rows: Rows, max_length: int | None
) -> list[list[Example]]:
    """The examples that each row gives. One error names the rows that are bad."""
    require_trainable(model)
    maker = (CausalExamples if model.config.is_causal else EncoderExamples)(
        model, tokenizer, max_length
    )
    examples, problems = [], []
    for name, row in rows:
        try:
            examples.append(maker.encode(name, row))
        except JaxModelsError as error:
            problems.append(f"{name}{': ' if str(error)[0].isupper() else ' '}{error}")
    if problems:
        more = f"And so do {len(problems) - 10} more rows." if len(problems) > 10 else ""
        raise JaxModelsError("The data has rows that can't be trained on:", problems[:10], more)
    if cut := maker.cut_rows:
        warnings.warn(
            f"{len(cut)} of {len(rows)} rows were cut to {maker.length} tokens. "
            f"{cut[0]} is the first.",
            stacklevel=4,
        )
    return examples


class Dataset:
    """A batch depends on the seed and its step alone, so resuming needs no saved position."""

    def __init__(
        self, examples: list[Example], model: Any, tokenizer: Any, batch_size: int, seed: int
    ) -> None:
        self.examples, self.model, self.batch_size, self.seed = examples, model, batch_size, seed
        self.mask_token_id = tokenizer.mask_token_id
        self.steps_per_epoch = -(-len(examples) // batch_size)
        self.longest = max((len(each["input_ids"]) for each in examples), default=0)
        self._order = (-1, np.arange(0))

    def checksum(self) -> int:
        """Of the tokens and labels. Images may have moved, so they don't count."""
        total = 0
        for each in self.examples:
            for value in (value for name, value in each.items() if name != "image"):
                total = zlib.crc32(value.tobytes(), total)
        return total

    def batch(self, step: int) -> dict[str, np.ndarray]:
        epoch, place = divmod(step, self.steps_per_epoch)
        if self._order[0] != epoch:
            self._order = epoch, _rng(self.seed, 1, epoch).permutation(len(self.examples))
        chosen = self._order[1][place * self.batch_size :][: self.batch_size]
        return self._collate([self.examples[i] for i in chosen], _rng(self.seed, 2, step))

    def _collate(
        self, examples: list[Example], rng: np.random.RandomState
    ) -> dict[str, np.ndarray]:
        # Each length is compiled, which takes as long as many steps, so there are only a few.
        needed = max(len(each["input_ids"]) for each in examples)
        length = min(max(32, 1 << (needed - 1).bit_length()), self.longest)
        rows = [each | {"attention_mask": np.ones_like(each["input_ids"])} for each in examples]
        batch = {}
        for name, first in rows[0].items():
            if name == "image":
                pixels = self.model.preprocess_images([row[name] for row in rows])
                batch["pixel_values"] = np.resize(pixels, (self.batch_size, *pixels.shape[1:]))
                continue
            shape = (self.batch_size, length)[: 1 + first.ndim]
            batch[name] = np.full(shape, padding_value(name, first.dtype), first.dtype)
            for place, row in enumerate(rows):
                batch[name][place, ...].flat[: row[name].size] = row[name]
        if "maskable" in batch:
            self._mask(batch, rng)
        return batch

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


def hold_out(groups: list[list[Example]], fraction: float, seed: int) -> tuple[list, list]:
    """What is trained on, and what is held out. The examples of one row stay together."""
    held = set(_rng(seed, 0, 0).permutation(len(groups))[: round(fraction * len(groups))].tolist())
    return (
        [each for i, group in enumerate(groups) if i not in held for each in group],
        [each for i in sorted(held) for each in groups[i]],
    )


def _rng(seed: int, use: int, number: int) -> np.random.RandomState:
    """The old generator, whose draws NumPy promises never to change. A resumed run needs that."""
    return np.random.RandomState([seed, use, number])
