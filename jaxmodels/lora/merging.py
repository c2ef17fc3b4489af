"""Merging LoRA into one weight on the host, for a model that is never loaded whole."""

import numpy as np

from jaxmodels.sharding.tensors import Tensor

_ROWS = 256  # at a time, so that no float32 copy of the whole weight is made


def merged_tensor(
    weight: Tensor, a: Tensor, b: Tensor, lengths: Tensor | None, scale: float, dtype: np.dtype
) -> Tensor:
    """W + scale * B A in `dtype`. With DoRA's `lengths`, each row is then scaled to its length."""

    def read() -> np.ndarray:
        result = np.array(weight.read(), dtype, order="C").reshape(weight.shape)
        a_values = _float32(a)
        scaled_b = _float32(b) * np.float32(scale)
        for start in range(0, len(result), _ROWS):
            rows = slice(start, start + _ROWS)
            block = result[rows].astype(np.float32) + scaled_b[rows] @ a_values
            if lengths is not None:
                block *= (_float32(lengths)[rows] / np.linalg.norm(block, axis=1))[:, None]
            result[rows] = block
        return result

    return Tensor(weight.shape, dtype, read)


def _float32(tensor: Tensor) -> np.ndarray:
    return tensor.read().astype(np.float32).reshape(tensor.shape)
