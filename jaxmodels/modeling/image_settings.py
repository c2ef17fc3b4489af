"""How a checkpoint says that its images are prepared: the settings of transformers' processor.

A family subclasses `ImageSettings` with its own fields and defaults, and with its way of scaling.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import ClassVar, Generic, Self

import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image

from jaxmodels.errors import JaxModelsError, Json, JsonObject, is_int, is_number, unknown
from jaxmodels.modeling.base import C
from jaxmodels.modeling.frozen_json import FrozenJson

Size = tuple[int, int]  # width and height, as in Pillow
Files = Mapping[str, Json]  # a checkpoint's side files, by name

PREPROCESSOR = "preprocessor_config.json"
PROCESSOR = "processor_config.json"
FILES = (PREPROCESSOR, PROCESSOR, "video_preprocessor_config.json")  # the last only to be saved

_LONGEST_GIVEN_EDGE = 2**20  # to scale an image, Pillow takes 48 bytes for each pixel of an edge
_CLASS_KEYS = ("image_processor_type", "processor_class")
# Keys that change no pixel. An image is always RGB by then.
_WITHOUT_EFFECT = (
    *_CLASS_KEYS,
    "do_convert_rgb",
    "return_tensors",
    "data_format",
    "device",
    "disable_grouping",
    "default_to_square",
    "image_seq_length",
)


@dataclass(frozen=True, kw_only=True)
class ImageSettings(Generic[C]):
    """The entries of preprocessor_config.json that every family has.

    Attributes:
        processor: transformers' name for the family's processor.
        image_processors: And those for its image processor, the usual one first. A file may add an
            ending, such as "Fast".
        without_effect: Further keys that files may have, and that change no pixel.
    """

    processor: ClassVar[str]
    image_processors: ClassVar[tuple[str, ...]]
    without_effect: ClassVar[tuple[str, ...]] = ()

    do_resize: bool = True
    resample: int = Image.Resampling.BICUBIC
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = True
    image_mean: float | Sequence[float] = 0.5
    image_std: float | Sequence[float] = 0.5

    @classmethod
    def of(cls, files: Files, config: C) -> Self:
        """From a checkpoint's side files. What it can't honour is refused."""
        entries = without_nulls(image_entries(files))
        if entries is None:
            raise JaxModelsError(
                f"This model came without a {PREPROCESSOR}, which says how to prepare images. "
                "Load a folder that has one, or assign its entries to model.preprocessor_config."
            )
        names = [spec.name for spec in fields(cls)]
        settings = cls(**{name: entries[name] for name in names if name in entries})
        problems = [
            *settings.problems(config),
            *cls._processor_problems(files.get(PROCESSOR, {}), config),
            *cls._unknown_entries(entries, names),
        ]
        if problems:
            raise JaxModelsError("The settings of this model's processor aren't usable:", problems)
        return settings

    @classmethod
    def in_files(cls, files: Files, entries: Mapping[str, Json], config: C) -> JsonObject:
        """The side files, laid out so that both transformers 4 and 5 read these `entries`."""
        processor, image_processor = cls.class_names(config)
        named = {"processor_class": processor}
        rest = {k: v for k, v in files.get(PROCESSOR, {}).items() if k != "image_processor"}
        return {
            **files,
            PREPROCESSOR: {**named, "image_processor_type": image_processor, **entries},
            PROCESSOR: {**named, **rest, **cls.processor_entries(config)},
        }

    @classmethod
    def class_names(cls, config: C) -> tuple[str, str]:
        """What files are to call the processor and the image processor."""
        return cls.processor, cls.image_processors[0]

    @classmethod
    def processor_entries(cls, config: C) -> JsonObject:
        """Those of processor_config.json that follow from the model's sizes."""
        return {}

    def problems(self, config: C) -> Iterator[str]:
        """What is wrong with these settings. A subclass also yields from `super()`."""
        if not (is_int(self.resample, 0) and self.resample <= 5):
            yield self.must_be("resample", "one of Pillow's, 0 to 5")
        if not is_number(self.rescale_factor, 1e-30):
            yield self.must_be("rescale_factor", "above 0")
        if not _is_per_channel(self.image_mean):
            yield self.must_be("image_mean", "a number, or three")
        if not _is_per_channel(self.image_std, 1e-30):
            yield self.must_be("image_std", "a number above 0, or three")
        for spec in fields(self):
            if spec.type is bool and not isinstance(getattr(self, spec.name), bool):
                yield self.must_be(spec.name, "true or false")

    def differences(self, other: Self) -> list[str]:
        """The names of the fields in which `other` differs."""
        ours, theirs = self._as_json(), other._as_json()
        return [name for name in ours if ours[name] != theirs[name]]

    def require_effect(self, old: Mapping[str, Json], new: Mapping[str, Json]) -> None:
        """Files may have keys that change no pixel, but whoever changes one expects it to.

        These settings are those of the `new` entries.
        """
        old, new = _as_json(old), _as_json(without_nulls(new))
        changes = {name: value for name, value in new.items() if value != old.get(name)}
        if problems := list(self.idle_changes(changes, old)):
            raise JaxModelsError("These image settings would have no effect:", problems)

    def idle_changes(self, changes: JsonObject, old: Mapping[str, Json]) -> Iterator[str]:
        """A problem for each of these `changes` to the `old` entries that does nothing."""
        for name, value in changes.items():
            is_true_anyway = name in _CLASS_KEYS or (name, value) == ("do_convert_rgb", True)
            if name in (*_WITHOUT_EFFECT, *self.without_effect) and not is_true_anyway:
                known = ", ".join(spec.name for spec in fields(self))
                yield f"{name} isn't read for this model. Leave it out, and choose from {known}"

    def _as_json(self) -> JsonObject:
        return _as_json({spec.name: getattr(self, spec.name) for spec in fields(self)})

    def must_be(self, name: str, wording: str) -> str:
        """The problem that the field `name` isn't as `wording` says."""
        return f"{name} must be {wording}, not {getattr(self, name)!r}"

    def normalized(
        self, levels: UInt8[np.ndarray, "*images height width 3"]
    ) -> Float[np.ndarray, "*images 3 height width"]:
        """Rescaled and normalized, with the roundings of transformers."""
        pixels = (levels * self.rescale_factor if self.do_rescale else levels).astype(np.float32)
        if self.do_normalize:
            mean = np.asarray(self.image_mean, np.float32)
            pixels = (pixels - mean) / np.asarray(self.image_std, np.float32)
        return np.moveaxis(pixels, -1, -3)

    @classmethod
    def _processor_problems(cls, entries: Mapping[str, Json], config: C) -> Iterator[str]:
        for name, value in cls.processor_entries(config).items():
            if entries.get(name, value) != value:
                yield f"{name} must be {value}, as the model's sizes imply, not {entries[name]!r}"
        if entries.get("chat_template") is not None:
            yield f"the chat_template in {PROCESSOR} must move to chat_template.jinja"

    @classmethod
    def _unknown_entries(cls, entries: Mapping[str, Json], known: Sequence[str]) -> Iterator[str]:
        accepted = {*known, *_WITHOUT_EFFECT, *cls.without_effect}
        for name, value in entries.items():
            is_private = name.startswith("_")
            is_switched_off = (name, value) == ("do_center_crop", False)
            if not (name in accepted or is_private or is_switched_off):
                yield unknown("the setting", name, known)
        processor_type = entries.get("image_processor_type", cls.image_processors[0])
        if not str(processor_type).startswith(cls.image_processors):
            yield unknown("image_processor_type", processor_type, cls.image_processors)


def image_entries(files: Files) -> JsonObject | None:
    """transformers 5 nests them in the processor's file, which then wins over the older one."""
    nested = files.get(PROCESSOR, {}).get("image_processor")
    if not isinstance(nested, dict | None):
        raise JaxModelsError(f"image_processor in {PROCESSOR} must be an object, not {nested!r}.")
    return files.get(PREPROCESSOR) if nested is None else nested


def require_scalable(size: Size) -> None:
    if max(size) > _LONGEST_GIVEN_EDGE:
        raise JaxModelsError(
            f"An image is {size[0]:,} by {size[1]:,} pixels, and the limit for a side is "
            f"{_LONGEST_GIVEN_EDGE:,}. Crop it."
        )


def is_edges(value: Json) -> bool:
    """Whether a `size` states the longest edge, or else a height and a width."""
    size = without_nulls(value)
    if not isinstance(size, dict) or sorted(size) not in (["longest_edge"], ["height", "width"]):
        return False
    return all(is_int(pixels, 1) and pixels < 2**15 for pixels in size.values())


def without_nulls(entries: Json) -> Json:
    if not isinstance(entries, Mapping):
        return entries
    return {name: value for name, value in entries.items() if value is not None}


def _as_json(entries: Mapping[str, Json]) -> JsonObject:
    """For comparing: as a file would hold them, with lists for tuples and no nulls in a `size`."""
    return {name: without_nulls(value) for name, value in FrozenJson(entries).items()}


def _is_per_channel(value: Json, minimum: float = -math.inf) -> bool:
    values = value if isinstance(value, list | tuple) else [value] * 3
    return len(values) == 3 and all(is_number(channel, minimum) for channel in values)
