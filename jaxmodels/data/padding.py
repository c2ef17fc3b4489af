"""Padding: a batch with one example in each row, and BERT's masking of its tokens."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxmodels.data.examples import Example, arrays_of
from jaxmodels.layers.serialized.loss import IGNORED

HostBatch = dict[str, np.ndarray]


def padding_value(name: str, dtype: DTypeLike) -> float:
    """What pads this entry of a batch: for labels, the value that a loss ignores."""
    if "label" in name or name.endswith("_positions"):
        return np.nan if jnp.issubdtype(dtype, jnp.floating) else IGNORED
    return 0


def bucket(length: int) -> int:
    """The next power of two. Each length is compiled, which takes as long as many steps."""
    return max(32, 1 << (length - 1).bit_length())


def padded_batch(examples: Sequence[Example], rows: int, length: int) -> HostBatch:
    """The examples' arrays, padded on the right, with an attention mask for each sequence."""
    examples = [_with_attention_masks(example) for example in examples]
    batch = {}
    for name, first in examples[0].items():
        shape = (rows, length) if first.ndim else (rows,)
        batch[name] = np.full(shape, padding_value(name, first.dtype), first.dtype)
        for row, example in enumerate(examples):
            if first.ndim:
                batch[name][row, : len(example[name])] = example[name]
            else:
                batch[name][row] = example[name]
    return batch


def with_masked_tokens(
    batch: HostBatch, mask_token_id: int, vocab_size: int, rng: np.random.RandomState
) -> HostBatch:
    """Turn a batch's `maskable` into `labels`, as in Devlin et al. (2018).

    15% of the tokens are predicted, and at least one in each row. Of those, 80% are hidden, 10% are
    swapped for a random token, and 10% are left.
    """
    batch = dict(batch)
    ids = batch["input_ids"]
    is_maskable = batch.pop("maskable") == 1
    draws = np.where(is_maskable, rng.random_sample(ids.shape), 1)
    is_lowest_draw = draws == draws.min(axis=1, keepdims=True)
    is_predicted = is_maskable & ((draws < 0.15) | is_lowest_draw)

    fate = rng.random_sample(ids.shape)
    replacements = np.where(fate < 0.8, mask_token_id, rng.randint(vocab_size, size=ids.shape))
    batch["input_ids"] = np.where(is_predicted & (fate < 0.9), replacements, ids).astype(np.int32)
    batch["labels"] = np.where(is_predicted, ids, IGNORED)
    return batch


def _with_attention_masks(example: Example) -> Example:
    arrays = arrays_of(example)
    masks = {
        name.replace("input_ids", "attention_mask"): np.ones_like(ids)
        for name, ids in arrays.items()
        if name.endswith("input_ids")
    }
    return arrays | masks
