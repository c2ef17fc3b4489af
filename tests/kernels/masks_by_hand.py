"""Rows with padding, documents and spans, and who sees whom in them, pair by pair in NumPy."""

import numpy as np

from jaxmodels.kernels.attention import TokenSlots


def padded_rows(seq, *, packed=False, spans=False, seed=1):
    """Two rows with padding here and there. The second also starts with some."""
    is_real = np.random.default_rng(seed).random((2, seq)) > 0.2
    is_real[1, : seq // 3] = False
    slots = np.int32(is_real.cumsum(axis=1) - is_real)
    documents = np.int32(np.arange(seq) // np.array([[1 + seq // 3], [1 + seq // 2]]))
    pictures = np.int32(np.arange(seq) // np.array([[1 + seq // 7], [1 + seq // 5]]) % 3)
    return TokenSlots(is_real, slots, documents if packed else None, pictures if spans else None)


def who_sees_whom(tokens, pattern):
    """Of shape (batch, seq, keys). Padding sees nothing, and isn't seen."""

    def same(labels):
        return labels[:, :, None] == labels[:, None]

    is_real, slots, documents, spans = tokens
    distance = slots[:, :, None] - slots[:, None]
    indices = np.arange(slots.shape[1])
    in_row = indices[:, None] - indices + 0 * distance  # an encoder's window counts padding
    sees = np.abs(distance if pattern.is_causal else in_row) < (pattern.window or np.inf)
    if pattern.is_causal:
        sees &= distance >= 0
    if spans is not None:
        run = (np.diff(spans, prepend=0) != 0).cumsum(axis=1)
        sees |= same(run) & (spans > 0)[:, None]
    in_document = is_real[:, None] & same(0 * slots if documents is None else documents)
    if pattern.chunk:
        position = (in_document & (distance > 0)).sum(axis=2)
        sees &= same(position // pattern.chunk)
    return sees & in_document & is_real[:, :, None]
