"""What transformers' processor does with an image: cut it into tiles, and mark those in a text."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from jaxmodels.errors import JaxModelsError, Json, JsonObject, is_int, is_number, unknown
from jaxmodels.models.smolvlm.config import SmolVLMConfig

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Size = tuple[int, int]  # width and height, as in Pillow
Files = Mapping[str, Json]  # a checkpoint's side files, by name

PREPROCESSOR = "preprocessor_config.json"
PROCESSOR = "processor_config.json"
FILES = (PREPROCESSOR, PROCESSOR, "video_preprocessor_config.json")  # the last only to be saved

IMAGE = "<image>"
_AROUND = "<fake_token_around_image>"
_WHOLE = "<global-img>"

_LONGEST_EDGE = 4096
_LONGEST_GIVEN_EDGE = 2**20  # to scale an image, Pillow takes 48 bytes for each pixel of an edge
_CLASS_STEMS = {"idefics3": "Idefics3", "smolvlm": "SmolVLM"}
_IMAGE_PROCESSORS = tuple(f"{stem}ImageProcessor" for stem in _CLASS_STEMS.values())
# Keys that change no pixel. An image is always RGB by then, and no tile needs padding.
_WITHOUT_EFFECT = (
    "image_processor_type",
    "processor_class",
    "do_convert_rgb",
    "do_pad",
    "video_sampling",
    "return_row_col_info",
    "return_tensors",
    "data_format",
    "device",
    "disable_grouping",
    "default_to_square",
    "image_seq_length",
)


@dataclass(frozen=True, kw_only=True)
class Tiler:
    """The settings of preprocessor_config.json, with transformers' defaults."""

    do_resize: bool = True
    size: Mapping[str, int] = field(default_factory=lambda: {"longest_edge": 4 * 364})
    resample: int = Image.Resampling.LANCZOS
    do_image_splitting: bool = True
    max_image_size: Mapping[str, int] = field(default_factory=lambda: {"longest_edge": 364})
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = True
    image_mean: float | Sequence[float] = 0.5
    image_std: float | Sequence[float] = 0.5

    @classmethod
    def of(cls, files: Files, config: SmolVLMConfig) -> "Tiler":
        """From a checkpoint's side files. What it can't honour is refused."""
        settings = _without_nulls(image_settings(files))
        if settings is None:
            raise JaxModelsError(
                f"This model came without a {PREPROCESSOR}, which says how to prepare images. "
                "Load a folder that has one, or assign its entries to model.preprocessor_config."
            )
        names = [spec.name for spec in fields(cls)]
        tiler = cls(**{name: settings[name] for name in names if name in settings})
        problems = [
            *tiler._problems(config),
            *_processor_problems(files.get(PROCESSOR, {}), config),
            *_unknown_settings(settings, names),
        ]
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
        columns, rows = self.grid(image.size)
        for size in self._sizes(image.size):
            image = image.resize(size, self.resample)

        side = self._tile
        corners = [(column * side, row * side) for row in range(rows) for column in range(columns)]
        tiles = [image.crop((x, y, x + side, y + side)) for x, y in corners]
        tiles.append(image.resize((side, side), self.resample))

        levels = np.stack([np.asarray(tile) for tile in tiles])
        pixels = (levels * self.rescale_factor if self.do_rescale else levels).astype(np.float32)
        if self.do_normalize:
            mean = np.asarray(self.image_mean, np.float32)
            pixels = (pixels - mean) / np.asarray(self.image_std, np.float32)
        return np.moveaxis(pixels, -1, 1)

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
        wanted = _without_nulls(self.size)
        if "longest_edge" not in wanted:
            return wanted["width"], wanted["height"]
        size = _scaled(size, wanted["longest_edge"], multiple=2)
        return _scaled(size, _LONGEST_EDGE) if max(size) > _LONGEST_EDGE else size

    def _problems(self, config: SmolVLMConfig) -> Iterator[str]:
        def must_be(name: str, wording: str) -> str:
            return f"{name} must be {wording}, not {getattr(self, name)!r}"

        if not _is_size_setting(self.size):
            examples = '{"longest_edge": 1024} or {"height": 512, "width": 1024}'
            yield must_be("size", f"pixels, as in {examples}")
        tile = {"longest_edge": config.image_size}
        if _without_nulls(self.max_image_size) != tile or not is_int(self._tile):
            yield must_be("max_image_size", f"{tile}, as the model's image_size is")
        if not (is_int(self.resample, 0) and self.resample <= 5):
            yield must_be("resample", "one of Pillow's, 0 to 5")
        if not is_number(self.rescale_factor, 1e-30):
            yield must_be("rescale_factor", "above 0")
        if not _is_per_channel(self.image_mean):
            yield must_be("image_mean", "a number, or three")
        if not _is_per_channel(self.image_std, 1e-30):
            yield must_be("image_std", "a number above 0, or three")
        for spec in fields(self):
            if spec.type is bool and not isinstance(getattr(self, spec.name), bool):
                yield must_be(spec.name, "true or false")


def image_ids(
    grid: Size, tokenizer: "PreTrainedTokenizerBase | None", config: SmolVLMConfig
) -> list[int]:
    """Each tile after the name of its place, a row of them to a line, and then the whole image."""
    if tokenizer is None:
        raise JaxModelsError("This model puts text around each image, so it needs a tokenizer.")
    known = tokenizer.get_added_vocab()
    if known.get(IMAGE) != config.image_token_id or _AROUND not in known:
        raise JaxModelsError(
            f"The tokenizer must have the tokens {_AROUND} and {IMAGE}, the second with the id "
            f"{config.image_token_id}. Use the model's own."
        )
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


def image_settings(files: Files) -> JsonObject | None:
    """transformers 5 nests them in the processor's file, which then wins over the older one."""
    nested = files.get(PROCESSOR, {}).get("image_processor")
    if not isinstance(nested, dict | None):
        raise JaxModelsError(f"image_processor in {PROCESSOR} must be an object, not {nested!r}.")
    return files.get(PREPROCESSOR) if nested is None else nested


def with_image_settings(
    files: Files, settings: Mapping[str, Json], config: SmolVLMConfig
) -> JsonObject:
    """The side files, laid out so that both transformers 4 and 5 read these settings."""
    stem = _CLASS_STEMS[config.model_type]
    named = {"processor_class": f"{stem}Processor"}
    rest = {k: v for k, v in files.get(PROCESSOR, {}).items() if k != "image_processor"}
    return {
        **files,
        PREPROCESSOR: {**named, "image_processor_type": f"{stem}ImageProcessor", **settings},
        PROCESSOR: {**named, **rest, "image_seq_len": config.tokens_per_image},
    }


def _processor_problems(settings: Mapping[str, Json], config: SmolVLMConfig) -> Iterator[str]:
    tokens = config.tokens_per_image
    stated = settings.get("image_seq_len", tokens)
    if stated != tokens:
        yield f"image_seq_len must be {tokens}, the tokens of one tile, not {stated!r}"
    if settings.get("chat_template") is not None:
        yield f"the chat_template in {PROCESSOR} must move to chat_template.jinja"


def _unknown_settings(settings: Mapping[str, Json], known: Sequence[str]) -> Iterator[str]:
    for name, value in settings.items():
        is_private = name.startswith("_")
        is_switched_off = (name, value) == ("do_center_crop", False)
        if not (name in known or name in _WITHOUT_EFFECT or is_private or is_switched_off):
            yield unknown("the setting", name, known)
    processor_type = settings.get("image_processor_type", _IMAGE_PROCESSORS[0])
    if not str(processor_type).startswith(_IMAGE_PROCESSORS):
        yield unknown("image_processor_type", processor_type, _IMAGE_PROCESSORS)


def _is_size_setting(value: Json) -> bool:
    size = _without_nulls(value)
    if not isinstance(size, dict) or sorted(size) not in (["longest_edge"], ["height", "width"]):
        return False
    return all(is_int(pixels, 1) and pixels < 2**15 for pixels in size.values())


def _scaled(size: Size, longest: int, multiple: int = 1) -> Size:
    """With its longer side at `longest`, and the other rounded as transformers rounds it."""
    width, height = size
    ratio = width / height
    if width >= height:
        return longest, max(_round_up(int(longest / ratio), multiple), 1)
    return max(_round_up(int(longest * ratio), multiple), 1), longest


def _round_up(length: int, multiple: int) -> int:
    return length + -length % multiple


def _is_per_channel(value: Json, minimum: float = -math.inf) -> bool:
    values = value if isinstance(value, list | tuple) else [value] * 3
    return len(values) == 3 and all(is_number(channel, minimum) for channel in values)


def _without_nulls(entries: Json) -> Json:
    if not isinstance(entries, Mapping):
        return entries
    return {name: value for name, value in entries.items() if value is not None}
