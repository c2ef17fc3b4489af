"""Speculative decoding by prompt lookup: drafts are what followed the last n-gram before."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def draft_tokens(ids: list[int], count: int) -> list[int]:
    """Up to `count` tokens. One matching token says too little to be worth a longer step."""
    text = np.array(ids)
    for length in range(min(3, len(ids) - 1), 1, -1):
        (starts,) = (sliding_window_view(text[:-1], length) == text[-length:]).all(axis=1).nonzero()
        if len(starts):
            return ids[starts[0] + length :][:count]
    return []
