"""What transformers' processor does with an image: scale it to whole tokens, and cut it up."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from jaxmodels.errors import JaxModelsError, Json, JsonObject, is_int
from jaxmodels.images import CLIP_DEVIATION, CLIP_MEAN
from jaxmodels.modeling.checks import as_array
from jaxmodels.modeling.image_settings import (
    ImageSettings,
    Size,
    require_scalable,
    without_nulls,
)
from jaxmodels.modeling.patches import PatchGrid, as_patch_grid, require_whole_tokens
from jaxmodels.models.qwen3_vl.config import QwenImageConfig

IMAGE = "<|image_pad|>"

_LONGEST_RATIO = 200
_MOST_PIXELS = 2**28


@dataclass(frozen=True, kw_only=True)
class QwenImageSettings(ImageSettings[QwenImageConfig]):
    """The settings of preprocessor_config.json, with transformers' defaults.

    Attributes:
        size: Despite their names, its two entries are the least and the most pixels in an image.
        min_pixels: An older name for the first, which wins.
        max_pixels: Likewise for the second.
    """

    processor = "Qwen3VLProcessor"
    image_processors = ("Qwen2VLImageProcessor",)

    size: Mapping[str, int] = field(
        default_factory=lambda: {"shortest_edge": 56**2, "longest_edge": 1280 * 28**2}
    )
    min_pixels: int | None = None
    max_pixels: int | None = None
    patch_size: int = 14
    temporal_patch_size: int = 2
    merge_size: int = 2
    image_mean: float | tuple[float, ...] = CLIP_MEAN
    image_std: float | tuple[float, ...] = CLIP_DEVIATION

    def token_grid(self, size: Size) -> tuple[int, int]:
        """The rows and columns of tokens nearest to an image's shape, within the limits."""
        side = self.patch_size * self.merge_size
        if not self.do_resize:
            return require_whole_tokens(size, side)
        require_scalable(size)
        width, height = size
        if max(size) / min(size) > _LONGEST_RATIO:
            raise JaxModelsError(
                f"An image is {width:,} by {height:,} pixels, and one side may be at most "
                f"{_LONGEST_RATIO} times the other. Crop it."
            )
        least, most = self._pixel_limits
        rows, columns = round(height / side), round(width / side)
        if rows * columns * side**2 > most:
            shrink = math.sqrt(height * width / most)
            return max(1, int(height / shrink / side)), max(1, int(width / shrink / side))
        if rows * columns * side**2 < least:
            grow = math.sqrt(least / (height * width))
            return math.ceil(height * grow / side), math.ceil(width * grow / side)
        return rows, columns

    def inputs(self, images: Iterable[Image.Image]) -> dict[str, np.ndarray]:
        """All the images' patches in one array, and each image's frames, rows and columns."""
        patches, sizes = [], []
        for image in images:
            rows, columns = (self.merge_size * count for count in self.token_grid(image.size))
            scaled = image.resize(
                (columns * self.patch_size, rows * self.patch_size), self.resample
            )
            pixels = self.normalized(np.asarray(scaled))
            grid = as_patch_grid(pixels, self.patch_size, self.merge_size)
            frames = grid.reshape(rows * columns, 3, 1, -1).repeat(self.temporal_patch_size, axis=2)
            patches.append(frames.reshape(rows * columns, -1))
            sizes.append((1, rows, columns))
        if not patches:
            return {}
        return {"pixel_values": np.concatenate(patches), "image_grid_thw": np.array(sizes)}

    def problems(self, config: QwenImageConfig) -> Iterator[str]:
        yield from super().problems(config)
        tower = config.vision_config
        for name, size in [
            ("patch_size", tower.patch_size),
            ("temporal_patch_size", tower.temporal_patch_size),
            ("merge_size", tower.spatial_merge_size),
        ]:
            if not is_int(getattr(self, name)) or getattr(self, name) != size:
                yield self.must_be(name, f"{size}, as the model's is")
        size = without_nulls(self.size)
        if not isinstance(size, dict) or size.keys() - {"shortest_edge", "longest_edge"}:
            yield self.must_be("size", 'as in {"shortest_edge": 65536, "longest_edge": 1048576}')
        elif not all(is_int(n, 1) and n <= _MOST_PIXELS for n in self._pixel_limits):
            yield (
                "size needs a shortest_edge and a longest_edge, or there must be min_pixels and "
                f"max_pixels. Each is from 1 to {_MOST_PIXELS:,}, not {self._pixel_limits}"
            )

    def idle_changes(self, changes: JsonObject, old: Mapping[str, Json]) -> Iterator[str]:
        yield from super().idle_changes(changes, old)
        size, old_size = changes.get("size", {}), old.get("size") or {}
        for edge, name in [("shortest_edge", "min_pixels"), ("longest_edge", "max_pixels")]:
            pixels = getattr(self, name)
            if pixels is not None and size.get(edge) not in (None, old_size.get(edge), pixels):
                yield f"size's {edge} gives way to {name}={pixels}. Change that, or set it to null"

    @property
    def _pixel_limits(self) -> tuple[int, int]:
        least = self.size.get("shortest_edge", 0) if self.min_pixels is None else self.min_pixels
        most = self.size.get("longest_edge", 0) if self.max_pixels is None else self.max_pixels
        return least, most


def patch_grids(inputs: Mapping[str, np.ndarray], merge: int, values: int) -> list[PatchGrid]:
    """The images in a result of `QwenImageSettings.inputs`."""
    sizes = np.asarray(
        as_array("image_grid_thw", inputs["image_grid_thw"], "images", 3, whole=True)
    )
    if (sizes[:, 0] != 1).any():
        raise JaxModelsError("Video isn't supported, so image_grid_thw must count one frame each.")
    if (sizes < 1).any() or (sizes[:, 1:] % merge).any():
        raise JaxModelsError(f"The sides in image_grid_thw must be positive multiples of {merge}.")
    ends = sizes.prod(axis=1).cumsum()
    patches = as_array("pixel_values", inputs["pixel_values"], int(ends[-1]), values)
    return [
        image.reshape(rows // merge, columns // merge, merge**2, values)
        for image, (_, rows, columns) in zip(np.split(patches, ends[:-1]), sizes, strict=True)
    ]
