"""What transformers' processor does with an image: squeeze it into a tile, and perhaps add crops.

With *pan and scan*, a long image is also cut along its length, and each crop is one more tile.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from jaxmodels.errors import JsonObject, is_int, is_number
from jaxmodels.modeling.image_settings import ImageSettings, Size, require_scalable, without_nulls
from jaxmodels.modeling.image_text import require_tokens
from jaxmodels.models.gemma3_vision.config import Gemma3Config

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Box = tuple[int, int, int, int]  # left, top, right and bottom, as in Pillow

START = "<start_of_image>"
_TOKEN = "<image_soft_token>"
_END = "<end_of_image>"

# Each tile is a paragraph. The model was trained with these words around an image that has crops.
BREAK = "\n\n"
BEFORE_ORIGINAL = "Here is the original image "
_BEFORE_CROPS = " and here are some crops to help you see better "


@dataclass(frozen=True, kw_only=True)
class PanAndScan(ImageSettings[Gemma3Config]):
    """The settings of preprocessor_config.json, with transformers' defaults."""

    processor = "Gemma3Processor"
    image_processors = ("Gemma3ImageProcessor",)

    size: Mapping[str, int] = field(default_factory=lambda: {"height": 224, "width": 224})
    resample: int = Image.Resampling.BILINEAR
    do_pan_and_scan: bool = False
    pan_and_scan_min_crop_size: int = 256
    pan_and_scan_max_num_crops: int = 4
    pan_and_scan_min_ratio_to_activate: float = 1.2

    @classmethod
    def processor_entries(cls, config: Gemma3Config) -> JsonObject:
        return {"image_seq_length": config.tokens_per_image}

    def crops(self, size: Size) -> list[Box]:
        """Those that follow the whole image: about square, and not too small."""
        require_scalable(size)
        long, short = max(size), min(size)
        if not self.do_pan_and_scan or long / short < self.pan_and_scan_min_ratio_to_activate:
            return []
        count = min(int(long / short + 0.5), long // self.pan_and_scan_min_crop_size)
        count = min(max(count, 2), self.pan_and_scan_max_num_crops)
        length = -(-long // count)
        if min(length, short) < self.pan_and_scan_min_crop_size:
            return []
        spans = [(start, min(start + length, long)) for start in range(0, count * length, length)]
        if size[0] == long:
            return [(start, 0, stop, short) for start, stop in spans]
        return [(0, start, short, stop) for start, stop in spans]

    def pixel_values(self, image: Image.Image) -> np.ndarray:
        """The tiles of an RGB image, as (tiles, 3, size, size)."""
        views = [image, *map(image.crop, self.crops(image.size))]
        tile = self.size["width"], self.size["height"]
        tiles = [np.asarray(view.resize(tile, self.resample)) for view in views]
        return self.normalized(np.stack(tiles))

    def problems(self, config: Gemma3Config) -> Iterator[str]:
        yield from super().problems(config)
        tile = {"height": config.image_size, "width": config.image_size}
        if without_nulls(self.size) != tile or not all(is_int(self.size[side]) for side in tile):
            yield self.must_be("size", f"{tile}, as the model's image_size is")
        if not self.do_resize:
            yield self.must_be("do_resize", "true, since the model reads tiles of one size")
        for name in ("pan_and_scan_min_crop_size", "pan_and_scan_max_num_crops"):
            if not is_int(getattr(self, name), 1):
                yield self.must_be(name, "a positive whole number")
        if not is_number(self.pan_and_scan_min_ratio_to_activate, 0):
            yield self.must_be("pan_and_scan_min_ratio_to_activate", "a number of 0 or more")


def image_ids(
    crops: int, tokenizer: "PreTrainedTokenizerBase | None", config: Gemma3Config
) -> list[int]:
    """From the start of the whole image to the end of its last crop."""
    ids = {START: config.boi_token_id, _TOKEN: config.image_token_id, _END: config.eoi_token_id}
    tokenizer = require_tokens(tokenizer, ids)
    text = tile = f"{START}{_TOKEN * config.tokens_per_image}{_END}"
    if crops:
        text += f"{BREAK}{_BEFORE_CROPS}{BREAK}" + f"{BREAK} {BREAK}".join([tile] * crops)
    # It starts and ends with a special token, so the text around it changes none of its ids.
    return tokenizer.encode(
        text, add_special_tokens=False, split_special_tokens=False, verbose=False
    )
