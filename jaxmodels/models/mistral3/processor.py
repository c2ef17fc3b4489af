"""What transformers' processor does with an image: shrink it to fit, and round it to tokens."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from jaxmodels.errors import JaxModelsError, Json, JsonObject
from jaxmodels.images import CLIP_DEVIATION, CLIP_MEAN
from jaxmodels.modeling.checks import as_array
from jaxmodels.modeling.image_settings import (
    ImageSettings,
    Size,
    is_edges,
    require_scalable,
    without_nulls,
)
from jaxmodels.modeling.patches import PatchGrid, as_patch_grid, require_whole_tokens
from jaxmodels.models.mistral3.config import Mistral3Config

IMAGE, BREAK, END = "[IMG]", "[IMG_BREAK]", "[IMG_END]"
_TOKENS = {"image_token": IMAGE, "image_break_token": BREAK, "image_end_token": END}


@dataclass(frozen=True, kw_only=True)
class PixtralSettings(ImageSettings[Mistral3Config]):
    """The settings of preprocessor_config.json, with transformers' defaults."""

    processor = "PixtralProcessor"
    image_processors = ("PixtralImageProcessor",)
    without_effect = ("patch_size", "do_pad")  # the first gives way to the processor's own

    size: Mapping[str, int] = field(default_factory=lambda: {"longest_edge": 1024})
    image_mean: float | tuple[float, ...] = CLIP_MEAN
    image_std: float | tuple[float, ...] = CLIP_DEVIATION

    @classmethod
    def processor_entries(cls, config: Mistral3Config) -> JsonObject:
        return {
            "patch_size": config.vision_config.patch_size,
            "spatial_merge_size": config.spatial_merge_size,
        }

    def token_grid(self, size: Size, side: int) -> tuple[int, int]:
        """The rows and columns of tokens, each `side` pixels wide, that cover an image."""
        if not self.do_resize:
            return require_whole_tokens(size, side)
        require_scalable(size)
        width, height = size
        limits = without_nulls(self.size)
        longest = limits.get("longest_edge")
        excess = max(height / limits.get("height", longest), width / limits.get("width", longest))
        if excess > 1:
            width, height = max(1, int(width / excess)), max(1, int(height / excess))
        return -(-height // side), -(-width // side)

    def inputs(self, images: Iterable[Image.Image], side: int) -> dict[str, np.ndarray]:
        """The images in one array, padded with zeros, and each one's height and width."""
        normalized = []
        for image in images:
            rows, columns = self.token_grid(image.size, side)
            scaled = image.resize((columns * side, rows * side), self.resample)
            normalized.append(self.normalized(np.asarray(scaled)))
        if not normalized:
            return {}
        sizes = np.array([pixels.shape[1:] for pixels in normalized])
        padded = np.zeros((len(sizes), 3, *sizes.max(axis=0)), np.float32)
        for index, (height, width) in enumerate(sizes):
            padded[index, :, :height, :width] = normalized[index]
        return {"pixel_values": padded, "image_sizes": sizes}

    def problems(self, config: Mistral3Config) -> Iterator[str]:
        yield from super().problems(config)
        if not is_edges(self.size):
            examples = '{"longest_edge": 1024} or {"height": 512, "width": 1024}'
            yield self.must_be("size", f"pixels, as in {examples}")

    @classmethod
    def _processor_problems(
        cls, entries: Mapping[str, Json], config: Mistral3Config
    ) -> Iterator[str]:
        yield from super()._processor_problems(entries, config)
        for name, token in _TOKENS.items():
            if entries.get(name, token) != token:
                yield f"{name} must be {token!r}, as Mistral publishes it, not {entries[name]!r}"


def patch_grids(inputs: Mapping[str, np.ndarray], config: Mistral3Config) -> list[PatchGrid]:
    """The images in a result of `PixtralSettings.inputs`."""
    pixels = np.asarray(as_array("pixel_values", inputs["pixel_values"], "images", 3, "h", "w"))
    sizes = np.asarray(as_array("image_sizes", inputs["image_sizes"], len(pixels), 2, whole=True))
    if (sizes < 1).any() or (sizes % config.token_side).any() or (sizes > pixels.shape[2:]).any():
        raise JaxModelsError(
            f"image_sizes must be multiples of {config.token_side} that fit in pixel_values, and "
            f"not {sizes.tolist()!s:.80}."
        )
    patch, merge = config.vision_config.patch_size, config.spatial_merge_size
    return [
        as_patch_grid(image[:, :height, :width], patch, merge)
        for image, (height, width) in zip(pixels, sizes, strict=True)
    ]
