"""Packing episodes into a batch whose shape is the same at every step.

Episodes differ in length, and their lengths change as the model learns. So a batch has room for
the longest that they could be, and the step skips the microbatches that stay blank.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxmodels.data.packing import best_fit_decreasing
from jaxmodels.data.padding import HostBatch
from jaxmodels.layers.serialized.loss import IGNORED
from jaxmodels.training.rollouts.episodes import Episode
from jaxmodels.training.rollouts.options import RolloutOptions

_LENGTH_STEP = 64
# Longer rows leave less room over, but an attention kernel may compute all of a row's scores.
_ROW_LENGTH = 2048


class BatchShape(NamedTuple):
    microbatches: int
    rows: int  # in each of them
    length: int

    @classmethod
    def holding(
        cls, episodes: int, longest: int, *, replicas: int, accumulate: int, budget: int
    ) -> "BatchShape":
        """A microbatch has up to `budget` tokens on each replica, or one row if that is longer."""
        on_a_replica = -(-episodes // (replicas * accumulate))
        tokens = max(longest, min(budget, on_a_replica * longest))
        rows = max(1, tokens // max(longest, _ROW_LENGTH))
        length = tokens // rows
        length += -length % _LENGTH_STEP
        episodes_at_least = replicas * rows * (length // longest)
        return cls(-(-episodes // episodes_at_least), replicas * rows, length)


def episode_batch(
    episodes: Sequence[Episode], advantages: np.ndarray, shape: BatchShape, options: RolloutOptions
) -> HostBatch:
    """Each entry has a value for each token.

    `train_step` gives microbatch i the rows `i::microbatches`. Those are filled one microbatch
    after another, so that the blank ones come last.
    """
    ids, positions, labels = np.zeros((3, shape.microbatches * shape.rows, shape.length), np.int32)
    labels[:] = IGNORED
    logprobs, token_advantages, token_weights = np.zeros((3, *ids.shape), np.float32)
    weights = _token_weights(episodes, options)

    lengths = np.array([len(episode.prompt.ids) + len(episode.ids) for episode in episodes])
    order, starts = best_fit_decreasing(lengths, shape.length)
    for number, indices in enumerate(np.split(order, starts[1:-1])):
        microbatch, place = divmod(number, shape.rows)
        row, end = place * shape.microbatches + microbatch, 0
        for index in indices:
            episode, start = episodes[index], end
            end += lengths[index]
            ids[row, start:end] = episode.prompt.ids + episode.ids
            positions[row, start:end] = np.arange(lengths[index])
            if weights[index]:
                sampled = np.array(episode.logprobs, float)  # with NaN for a tool's tokens
                learned = end - len(sampled) + np.flatnonzero(~np.isnan(sampled))
                labels[row, learned] = ids[row, learned]
                logprobs[row, learned] = sampled[~np.isnan(sampled)]
                token_advantages[row, learned] = advantages[index]
                token_weights[row, learned] = weights[index]
    return {
        "input_ids": ids,
        "position_ids": positions,
        "labels": labels,
        "sampler_logprobs": logprobs,
        "advantages": token_advantages,
        "token_weights": token_weights,
    }


def _token_weights(episodes: Sequence[Episode], options: RolloutOptions) -> np.ndarray:
    """How much each episode's tokens count in the loss, which is a mean over all learned tokens."""
    is_masked = [options.mask_truncated_completions and e.is_truncated for e in episodes]
    counts = np.where(is_masked, 0, [episode.sampled_length for episode in episodes])
    divisors = {
        "dapo": counts.sum(),  # Yu et al. (2025)
        "grpo": len(episodes) * counts,  # Shao et al. (2024)
        "dr_grpo": len(episodes) * options.max_new_tokens,  # Liu et al. (2025)
    }
    return (counts > 0) * counts.sum() / np.maximum(divisors[options.loss_type], 1)
