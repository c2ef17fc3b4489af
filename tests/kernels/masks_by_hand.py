"""Rows with padding, documents and spans, and who sees whom in them, pair by pair in NumPy."""

import numpy as np

from jaxmodels.kernels.attention import TokenSlots


def padded_rows(seq, *, packed=False, spans=False, seed=1):
    """Two rows with padding here and there. The second also starts with some."""
    is_real = np.random.default_rng(seed).random((2, seq)) > 0.2
    is_real[1, : seq // 3] = False
    slots = np.int32(is_real.cumsum(axis=1) - is_real)
    documents = np.int32(np.arange(seq) // np.array([[1 + seq // 3], [1 + seq // 2]]))
    run, indices = runs(seq), np.arange(seq)
    is_ahead = (run[:, :, None] == run[:, None]) & (indices[:, None] < indices) & is_real[:, None]
    ahead = np.int32(is_ahead.sum(axis=2) * (run % 2) * is_real)
    return TokenSlots(is_real, slots, documents if packed else None, ahead if spans else None)


def runs(seq):
    """The number of each token's run. The odd ones are the spans of `padded_rows`."""
    return np.arange(seq) // np.array([[1 + seq // 7], [1 + seq // 5]])


def who_sees_whom(tokens, pattern):
    """Of shape (batch, seq, keys). Padding sees nothing, and isn't seen."""

    def same(labels):
        return labels[:, :, None] == labels[:, None]

    is_real, slots, documents, ahead = tokens
    distance = slots[:, :, None] - slots[:, None]
    indices = np.arange(slots.shape[1])
    in_row = indices[:, None] - indices + 0 * distance  # an encoder's window counts padding
    sees = np.abs(distance if pattern.is_causal else in_row) < (pattern.window or np.inf)
    if pattern.is_causal:
        sees &= distance >= 0
    if ahead is not None:
        run = runs(len(indices))
        sees |= same(run) & (run % 2 == 1)[:, None] & (distance < 0)
    in_document = is_real[:, None] & same(0 * slots if documents is None else documents)
    if pattern.chunk:
        position = (in_document & (distance > 0)).sum(axis=2)
        sees &= same(position // pattern.chunk)
    return sees & in_document & is_real[:, :, None]
