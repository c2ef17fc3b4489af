"""What transformers' processor does with an image: cut it into tiles, and mark those in a text."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from jaxmodels.errors import JsonObject, is_int
from jaxmodels.modeling.image_settings import (
    ImageSettings,
    Size,
    is_edges,
    require_scalable,
    without_nulls,
)
from jaxmodels.modeling.image_text import require_tokens
from jaxmodels.models.smolvlm.config import SmolVLMConfig

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

IMAGE = "<image>"
_AROUND = "<fake_token_around_image>"
_WHOLE = "<global-img>"

_LONGEST_EDGE = 4096
_CLASS_STEMS = {"idefics3": "Idefics3", "smolvlm": "SmolVLM"}


@dataclass(frozen=True, kw_only=True)
class Tiler(ImageSettings[SmolVLMConfig]):
    """The settings of preprocessor_config.json, with transformers' defaults."""

    image_processors = tuple(f"{stem}ImageProcessor" for stem in _CLASS_STEMS.values())
    without_effect = ("do_pad", "video_sampling", "return_row_col_info")  # no tile needs padding

    size: Mapping[str, int] = field(default_factory=lambda: {"longest_edge": 4 * 364})
    resample: int = Image.Resampling.LANCZOS
    do_image_splitting: bool = True
    max_image_size: Mapping[str, int] = field(default_factory=lambda: {"longest_edge": 364})

    @classmethod
    def class_names(cls, config: SmolVLMConfig) -> tuple[str, str]:
        stem = _CLASS_STEMS[config.model_type]
        return f"{stem}Processor", f"{stem}ImageProcessor"

    @classmethod
    def processor_entries(cls, config: SmolVLMConfig) -> JsonObject:
        return {"image_seq_len": config.tokens_per_image}

    def grid(self, size: Size) -> Size:
        """The columns and rows of tiles that come before the whole image, which is one more."""
        require_scalable(size)
        width, height = self._sizes(size)[-1]
        columns, rows = width // self._tile, height // self._tile
        return (columns, rows) if columns * rows > 1 else (0, 0)

    def pixel_values(self, image: Image.Image) -> np.ndarray:
        """The tiles of an RGB image, as (tiles, 3, size, size)."""
        columns, rows = self.grid(image.size)
        for size in self._sizes(image.size):
            image = image.resize(size, self.resample)

        side = self._tile
        corners = [(column * side, row * side) for row in range(rows) for column in range(columns)]
        tiles = [image.crop((x, y, x + side, y + side)) for x, y in corners]
        tiles.append(image.resize((side, side), self.resample))
        return self.normalized(np.stack([np.asarray(tile) for tile in tiles]))

    @property
    def _tile(self) -> int:
        """The side of a tile."""
        return self.max_image_size["longest_edge"]

    def _sizes(self, size: Size) -> list[Size]:
        """Those that an image is scaled to in turn. Each step rounds its pixels, so all count."""
        steps = []
        if self.do_resize:
            size = self._resized(size)
            steps.append(size)
        side = self._tile
        if self.do_image_splitting:
            return [*steps, _scaled(size, _round_up(max(size), side), multiple=side)]
        return [*steps, (side, side)]

    def _resized(self, size: Size) -> Size:
        wanted = without_nulls(self.size)
        if "longest_edge" not in wanted:
            return wanted["width"], wanted["height"]
        size = _scaled(size, wanted["longest_edge"], multiple=2)
        return _scaled(size, _LONGEST_EDGE) if max(size) > _LONGEST_EDGE else size

    def problems(self, config: SmolVLMConfig) -> Iterator[str]:
        if not is_edges(self.size):
            examples = '{"longest_edge": 1024} or {"height": 512, "width": 1024}'
            yield self.must_be("size", f"pixels, as in {examples}")
        tile = {"longest_edge": config.image_size}
        if without_nulls(self.max_image_size) != tile or not is_int(self._tile):
            yield self.must_be("max_image_size", f"{tile}, as the model's image_size is")
        yield from super().problems(config)


def image_ids(
    grid: Size, tokenizer: "PreTrainedTokenizerBase | None", config: SmolVLMConfig
) -> list[int]:
    """Each tile after the name of its place, a row of them to a line, and then the whole image."""
    tokenizer = require_tokens(tokenizer, {IMAGE: config.image_token_id, _AROUND: None})
    columns, rows = grid
    tile = IMAGE * config.tokens_per_image
    lines = [
        "".join(f"{_AROUND}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns))
        for row in range(rows)
    ]
    whole = f"{_AROUND}{_WHOLE}{tile}{_AROUND}"
    text = "\n".join([*lines, "", whole]) if lines else whole
    # It starts and ends with a special token, so the text around it changes none of its ids.
    return tokenizer.encode(
        text, add_special_tokens=False, split_special_tokens=False, verbose=False
    )


def _scaled(size: Size, longest: int, multiple: int = 1) -> Size:
    """With its longer side at `longest`, and the other rounded as transformers rounds it."""
    width, height = size
    ratio = width / height
    if width >= height:
        return longest, max(_round_up(int(longest / ratio), multiple), 1)
    return max(_round_up(int(longest * ratio), multiple), 1), longest


def _round_up(length: int, multiple: int) -> int:
    return length + -length % multiple
