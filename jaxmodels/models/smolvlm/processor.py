"""What transformers' processor does with an image: cut it into tiles, and mark those in a text."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
from PIL import Image

from jaxmodels.errors import JaxModelsError, is_int, is_number, unknown
from jaxmodels.models.smolvlm.config import SmolVLMConfig

Size = tuple[int, int]  # width and height, as in Pillow

PREPROCESSOR, PROCESSOR = "preprocessor_config.json", "processor_config.json"
FILES = (PREPROCESSOR, PROCESSOR, "video_preprocessor_config.json")  # the last only to be saved
IMAGE, _AROUND, _WHOLE = "<image>", "<fake_token_around_image>", "<global-img>"

_LONGEST_EDGE = 4096
_LONGEST_GIVEN_EDGE = 2**20  # to scale an image, Pillow takes 48 bytes for each pixel of an edge
_CLASS_STEMS = {"idefics3": "Idefics3", "smolvlm": "SmolVLM"}
# Keys that change no pixel. An image is always RGB by then, and no tile needs padding.
_WITHOUT_EFFECT = (
    *("image_processor_type", "processor_class", "do_convert_rgb", "do_pad", "video_sampling"),
    *("return_row_col_info", "return_tensors", "data_format", "device", "disable_grouping"),
    *("default_to_square", "image_seq_length"),
)


@dataclass(frozen=True, kw_only=True)
class Tiler:
    """The settings of preprocessor_config.json, with transformers' defaults."""

    do_resize: bool = True
    size: Any = field(default_factory=lambda: {"longest_edge": 4 * 364})
    resample: int = Image.Resampling.LANCZOS
    do_image_splitting: bool = True
    max_image_size: Any = field(default_factory=lambda: {"longest_edge": 364})  # of a tile
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = True
    image_mean: Any = 0.5
    image_std: Any = 0.5

    @classmethod
    def of(cls, files: Mapping[str, Any], config: SmolVLMConfig) -> "Tiler":
        """From a checkpoint's side files. What it can't honour is refused."""
        if (stated := image_settings(files)) is None:
            raise JaxModelsError(
                f"This model came without a {PREPROCESSOR}, which says how to prepare images. "
                "Load a folder that has one, or assign its entries to model.preprocessor_config."
            )
        names, stated = [each.name for each in fields(cls)], _without_nulls(stated)
        tiler = cls(**{name: stated[name] for name in names if name in stated})
        problems = tiler._problems(config) + _processor_problems(files.get(PROCESSOR, {}), config)
        problems += [
            unknown("the setting", name, names)
            for name, value in stated.items()
            if name not in (*names, *_WITHOUT_EFFECT)
            and not name.startswith("_")
            and (name, value) != ("do_center_crop", False)
        ]
        stems = tuple(f"{stem}ImageProcessor" for stem in _CLASS_STEMS.values())
        if not str(kind := stated.get("image_processor_type", stems[0])).startswith(stems):
            problems.append(unknown("image_processor_type", kind, stems))
        if problems:
            raise JaxModelsError("The settings of this model's processor aren't usable:", problems)
        return tiler

    def grid(self, size: Size) -> Size:
        """The columns and rows of tiles that come before the whole image, which is one more."""
        if max(size) > _LONGEST_GIVEN_EDGE:
            raise JaxModelsError(
                f"An image is {size[0]:,} by {size[1]:,} pixels, and the limit for a side is "
                f"{_LONGEST_GIVEN_EDGE:,}. Crop it."
            )
        width, height = self._sizes(size)[-1]
        columns, rows = width // self._tile, height // self._tile
        return (columns, rows) if columns * rows > 1 else (0, 0)

    def pixel_values(self, image: Image.Image) -> np.ndarray:
        """The tiles of an RGB image, as (tiles, 3, size, size)."""
        (columns, rows), tile = self.grid(image.size), self._tile
        for size in self._sizes(image.size):
            image = image.resize(size, self.resample)
        corners = [(column * tile, row * tile) for row in range(rows) for column in range(columns)]
        tiles = [image.crop((x, y, x + tile, y + tile)) for x, y in corners]
        tiles.append(image.resize((tile, tile), self.resample))
        levels = np.stack([np.asarray(each) for each in tiles])
        pixels = (levels * self.rescale_factor if self.do_rescale else levels).astype(np.float32)
        if self.do_normalize:
            pixels = (pixels - np.float32(self.image_mean)) / np.float32(self.image_std)
        return np.moveaxis(pixels, -1, 1)

    @property
    def _tile(self) -> int:
        return self.max_image_size["longest_edge"]

    def _sizes(self, size: Size) -> list[Size]:
        """Those that an image is scaled to in turn. Each step rounds its pixels, so all count."""
        steps, tile = [], self._tile
        if self.do_resize and "longest_edge" not in (wanted := _without_nulls(self.size)):
            steps.append(size := (wanted["width"], wanted["height"]))
        elif self.do_resize:
            size = _scaled(size, wanted["longest_edge"], multiple=2)
            steps.append(
                size := _scaled(size, _LONGEST_EDGE) if max(size) > _LONGEST_EDGE else size
            )
        whole_tiles = _scaled(size, _round_up(max(size), tile), multiple=tile)
        return [*steps, whole_tiles if self.do_image_splitting else (tile, tile)]

    def _problems(self, config: SmolVLMConfig) -> list[str]:
        size, tile = _without_nulls(self.size), {"longest_edge": config.image_size}
        is_size = isinstance(size, dict) and sorted(size) in (["longest_edge"], ["height", "width"])
        demands = {
            "size": (
                is_size and all(is_int(n, 1) and n < 2**15 for n in size.values()),
                'pixels, as in {"longest_edge": 1024} or {"height": 512, "width": 1024}',
            ),
            "max_image_size": (
                _without_nulls(self.max_image_size) == tile and is_int(self._tile),
                f"{tile}, as the model's image_size is",
            ),
            "resample": (
                is_int(self.resample, 0) and self.resample <= 5,
                "one of Pillow's, 0 to 5",
            ),
            "rescale_factor": (is_number(self.rescale_factor, 1e-30), "above 0"),
            "image_mean": (_is_per_channel(self.image_mean), "a number, or three"),
            "image_std": (_is_per_channel(self.image_std, 1e-30), "a number above 0, or three"),
        }
        for name in (each.name for each in fields(self) if each.type is bool):
            demands[name] = isinstance(getattr(self, name), bool), "true or false"
        return [
            f"{name} must be {demand}, not {getattr(self, name)!r}"
            for name, (met, demand) in demands.items()
            if not met
        ]


def image_ids(grid: Size, tokenizer: Any, config: SmolVLMConfig) -> list[int]:
    """Each tile after the name of its place, a row of them to a line, and then the whole image."""
    if tokenizer is None:
        raise JaxModelsError("This model puts text around each image, so it needs a tokenizer.")
    known = tokenizer.get_added_vocab()
    if known.get(IMAGE) != config.image_token_id or _AROUND not in known:
        raise JaxModelsError(
            f"The tokenizer must have the tokens {_AROUND} and {IMAGE}, the second with the id "
            f"{config.image_token_id}. Use the model's own."
        )
    (columns, rows), tile = grid, IMAGE * config.tokens_per_image
    lines = [
        "".join(f"{_AROUND}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns))
        for row in range(rows)
    ]
    whole = f"{_AROUND}{_WHOLE}{tile}{_AROUND}"
    text = "\n".join([*lines, "", whole]) if lines else whole
    # It starts and ends with a special token, so the text around it changes none of its ids.
    options = {"add_special_tokens": False, "split_special_tokens": False, "verbose": False}
    return tokenizer.encode(text, **options)


def image_settings(files: Mapping[str, Any]) -> dict[str, Any] | None:
    """transformers 5 nests them in the processor's file, which then wins over the older one."""
    nested = files.get(PROCESSOR, {}).get("image_processor")
    if not isinstance(nested, dict | None):
        raise JaxModelsError(f"image_processor in {PROCESSOR} must be an object, not {nested!r}.")
    return files.get(PREPROCESSOR) if nested is None else nested


def with_image_settings(
    files: Mapping[str, Any], settings: Mapping[str, Any], config: SmolVLMConfig
) -> dict[str, Any]:
    """The side files, laid out so that both transformers 4 and 5 read these settings."""
    stem = _CLASS_STEMS[config.model_type]
    named = {"processor_class": f"{stem}Processor"}
    rest = {k: v for k, v in files.get(PROCESSOR, {}).items() if k != "image_processor"}
    return {
        **files,
        PREPROCESSOR: {**named, "image_processor_type": f"{stem}ImageProcessor", **settings},
        PROCESSOR: {**named, **rest, "image_seq_len": config.tokens_per_image},
    }


def _processor_problems(stated: Mapping[str, Any], config: SmolVLMConfig) -> list[str]:
    found, tokens = [], config.tokens_per_image
    if (length := stated.get("image_seq_len", tokens)) != tokens:
        found.append(f"image_seq_len must be {tokens}, the tokens of one tile, not {length!r}")
    if stated.get("chat_template") is not None:
        found.append(f"the chat_template in {PROCESSOR} must move to chat_template.jinja")
    return found


def _scaled(size: Size, longest: int, multiple: int = 1) -> Size:
    """With its longer side at `longest`, and the other rounded as transformers rounds it."""
    width, height = size
    ratio = width / height
    if width >= height:
        return longest, max(_round_up(int(longest / ratio), multiple), 1)
    return max(_round_up(int(longest * ratio), multiple), 1), longest


def _round_up(length: int, multiple: int) -> int:
    return length + -length % multiple


def _is_per_channel(value: Any, minimum: float = -math.inf) -> bool:
    values = value if isinstance(value, list | tuple) else [value] * 3
    return len(values) == 3 and all(is_number(each, minimum) for each in values)


def _without_nulls(entries: Any) -> Any:
    if not isinstance(entries, Mapping):
        return entries
    return {name: value for name, value in entries.items() if value is not None}
