"""Attention: softmax(q k * scale + mask) v, by the fastest kernel that a platform has for it.

A layer calls `dispatch.attend`. Read `interface.py` and `masks.py` first, for what every kernel
takes and returns. The other modules are the kernels:

- In XLA, for any platform: `plain`, `explicit` and `paged`, built from `softmax`.
- For a CPU: `native`.
- For a GPU: `cudnn` and `split_decode`. For a TPU: `splash` and `tpu_paged`. `fused` has what cuDNN
  and splash share.
- `context_parallel` runs one of those on each device's part of a row.
"""

from jaxmodels.kernels.attention.interface import (
    FEW_QUERIES,
    KV_AXES,
    MASK_CHUNK,
    QUERY_CHUNK,
    STACKED_KV_AXES,
    Attended,
    Heads,
    KeyValues,
    Scoring,
    StackedLayer,
    VisibleKeys,
    unstacked,
)
from jaxmodels.kernels.attention.masks import MASKED, Pattern, TokenSlots
from jaxmodels.kernels.attention.softmax import soft_cap

__all__ = [
    "FEW_QUERIES",
    "KV_AXES",
    "MASKED",
    "MASK_CHUNK",
    "QUERY_CHUNK",
    "STACKED_KV_AXES",
    "Attended",
    "Heads",
    "KeyValues",
    "Pattern",
    "Scoring",
    "StackedLayer",
    "TokenSlots",
    "VisibleKeys",
    "soft_cap",
    "unstacked",
]
