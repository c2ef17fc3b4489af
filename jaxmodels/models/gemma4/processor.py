"""What transformers' processor does with an image: scale it to a budget of tokens, and cut it up.

The result has each image's patches row by row, padded to the budget, and each one's column and row.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int
from PIL import Image

from jaxmodels.errors import JaxModelsError, Json, JsonObject, is_int
from jaxmodels.modeling.image_settings import ImageSettings, Size, require_scalable
from jaxmodels.modeling.patches import PatchGrid
from jaxmodels.models.gemma4.vision_config import Gemma4Config

BUDGETS = (70, 140, 280, 560, 1120)  # of tokens for an image: those that the model was trained with
_PADDING = -1  # both coordinates of a patch that only fills the budget


@dataclass(frozen=True, kw_only=True)
class Patcher(ImageSettings[Gemma4Config]):
    """The settings of preprocessor_config.json, with transformers' defaults."""

    processor = "Gemma4Processor"
    image_processors = ("Gemma4ImageProcessor",)
    without_effect = ("size",)

    do_normalize: bool = False
    image_mean: float | Sequence[float] = 0.0
    image_std: float | Sequence[float] = 1.0
    patch_size: int = 16
    pooling_kernel_size: int = 3
    max_soft_tokens: int = 280

    def token_grid(self, size: Size) -> tuple[int, int]:
        """The rows and columns of tokens that nearly fill the budget, in its proportions."""
        require_scalable(size)
        width, height = size
        side, budget = self.patch_size * self.pooling_kernel_size, self.max_soft_tokens
        scale = math.sqrt(budget * side**2 / (height * width))
        rows, columns = int(scale * height / side), int(scale * width / side)
        if not rows:
            return 1, min(width // height, budget)
        if not columns:
            return min(height // width, budget), 1
        return rows, columns

    def inputs(self, images: Iterator[Image.Image]) -> dict[str, np.ndarray]:
        """The arguments of a call, for some RGB images."""
        grids = [self._patches(image) for image in images]
        length = self.max_soft_tokens * self.pooling_kernel_size**2
        values = np.zeros((len(grids), length, 3 * self.patch_size**2), np.float32)
        positions = np.full((len(grids), length, 2), _PADDING, np.int64)
        for index, grid in enumerate(grids):
            rows, columns, _ = grid.shape
            values[index, : rows * columns] = grid.reshape(rows * columns, -1)
            positions[index, : rows * columns] = _positions(rows, columns)
        return {"pixel_values": values, "image_position_ids": positions}

    def problems(self, config: Gemma4Config) -> Iterator[str]:
        yield from super().problems(config)
        for name in ("patch_size", "pooling_kernel_size"):
            value = getattr(config.vision_config, name)
            if not is_int(getattr(self, name)) or getattr(self, name) != value:
                yield self.must_be(name, f"{value}, as the model's is")
        if not is_int(self.max_soft_tokens) or self.max_soft_tokens not in BUDGETS:
            yield self.must_be("max_soft_tokens", f"one of {', '.join(map(str, BUDGETS))}")
        if not self.do_resize:
            yield self.must_be("do_resize", "true, since an image's sides must be whole tokens")

    def idle_changes(self, changes: JsonObject, old: Mapping[str, Json]) -> Iterator[str]:
        for name, value in changes.items():
            if name not in ("size", "image_seq_length"):
                yield from super().idle_changes({name: value}, old)
            elif (name, value) != ("image_seq_length", self.max_soft_tokens):
                yield f"{name} isn't read for this model. Set max_soft_tokens instead"

    def _patches(self, image: Image.Image) -> Float[np.ndarray, "rows columns values"]:
        """A patch's values are (row, column, channel)."""
        patch = self.patch_size
        rows, columns = (
            tokens * self.pooling_kernel_size for tokens in self.token_grid(image.size)
        )
        scaled = image.resize((columns * patch, rows * patch), self.resample)
        pixels = self.normalized(np.asarray(scaled)).reshape(3, rows, patch, columns, patch)
        return pixels.transpose(1, 3, 2, 4, 0).reshape(rows, columns, -1)


def in_tokens(
    values: Float[np.ndarray, "patches values"], positions: Int[np.ndarray, "patches 2"], pool: int
) -> PatchGrid:
    """One image of the processor's result, with each square of `pool` patches a side together."""
    is_real = (positions != _PADDING).any(axis=1)
    columns, rows = (positions.max(axis=0, initial=0) + 1).tolist()
    is_whole = rows * columns == is_real.sum() and not (rows % pool or columns % pool)
    if not (is_whole and np.array_equal(positions[is_real], _positions(rows, columns))):
        raise JaxModelsError(
            "image_position_ids must have the column and row of each patch, row by row, of a grid "
            f"whose sides are multiples of {pool}. Make them with the model's preprocess_images."
        )
    squares = values[is_real].reshape(rows // pool, pool, columns // pool, pool, -1)
    return squares.swapaxes(1, 2).reshape(rows // pool, columns // pool, pool**2, -1)


def _positions(rows: int, columns: int) -> Int[np.ndarray, "patches 2"]:
    row, column = np.divmod(np.arange(rows * columns), columns)
    return np.stack([column, row], axis=1)
