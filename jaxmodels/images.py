"""Opening photos as people have them, and `jm.load_images`, which prepares them as CLIP does."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from io import BytesIO, IOBase
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from jaxmodels.errors import JaxModelsError, require_int

# What an `ImageFile` may be. For some other formats, Pillow runs a program.
FILE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_MEAN = np.array([0.48145466, 0.4578275, 0.40821073], np.float32)
_DEVIATION = np.array([0.26862954, 0.26130258, 0.27577711], np.float32)


@dataclass(frozen=True)
class ImageFile:
    """A file's bytes, with the size that it shows. It is decoded only for its pixels."""

    data: bytes = field(repr=False)
    size: tuple[int, int]  # width and height, once it is upright


def load_images(images: Any, size: int) -> np.ndarray:
    """Scale each image's short side to `size`, crop its centre, and normalize it as CLIP does.

    Args:
        images: One image or several. Each is a path, a Pillow image, or an array of (height,
            width) or with 1, 3 or 4 channels, holding whole numbers up to 255, uint16, or floats
            from 0 to 1.
        size: A model's `config.image_size`.

    Returns:
        Float32 `pixel_values` of shape (images, 3, size, size).
    """
    require_int("size", size, 1)
    squares = np.array([_centre(image, size) for image in open_images(images)], np.float32)
    return np.moveaxis((squares.reshape(-1, size, size, 3) / 255 - _MEAN) / _DEVIATION, -1, 1)


def open_images(images: Any) -> Iterator[Image.Image]:
    """One image or several, each opened as it is reached."""
    single = isinstance(images, str | bytes | IOBase | Mapping) or not isinstance(images, Iterable)
    images = [images] if single or getattr(images, "ndim", 4) < 4 else list(images)
    for number, image in enumerate(images, 1):
        yield open_image(f"Image {number}" if len(images) > 1 else "The image", image)


def is_image(value: Any) -> bool:
    """Whether a prompt holds `value` as an image. Tokenizers give 2-D arrays too, of wide ints."""
    if getattr(value, "ndim", 0) == 2:
        return not str(value.dtype).endswith(("int32", "int64"))
    return isinstance(value, os.PathLike | Image.Image) or getattr(value, "ndim", 0) > 2


def image_size(name: str, source: Any) -> tuple[int, int]:
    """The width and height of `open_image`'s result."""
    return source.size if isinstance(source, ImageFile) else open_image(name, source).size


def image_digest(name: str, source: Any) -> bytes:
    """A hash that images with different pixels never share."""
    if isinstance(source, ImageFile):
        return hashlib.sha256(b"file" + source.data).digest()
    image = open_image(name, source)
    return hashlib.sha256(repr(image.size).encode() + image.tobytes()).digest()


def open_image(name: str, source: Any) -> Image.Image:
    """`source` upright and in RGB, as a viewer would show it.

    It may also be a file's `bytes` or its `path` in a dict, which is how Parquet holds an image.
    """
    formats = None
    if isinstance(source, ImageFile):  # bytes can be valid in two formats at once
        source, formats = BytesIO(source.data), FILE_FORMATS
    if isinstance(source, Mapping):
        data = source.get("bytes")
        source = BytesIO(data) if isinstance(data, bytes) else source.get("path") or source
    if not isinstance(source, str | os.PathLike | Image.Image | BytesIO) and not hasattr(
        source, "ndim"
    ):
        raise JaxModelsError(
            f"{name} must be a path, a Pillow image or an array of pixels, not {source!r:.60}."
        )
    if hasattr(source, "ndim"):
        source = _from_array(
            name, np.asarray(source.detach() if hasattr(source, "detach") else source)
        )
    if isinstance(source, Image.Image) and not all(source.size):
        raise JaxModelsError(f"{name} has no pixels.")
    if isinstance(source, str | os.PathLike):
        # This brings in JAX, which the server's sandbox for pictures must do without.
        from jaxmodels.locations.paths import has_scheme, local_file

        name = os.fspath(source) if has_scheme(source) else os.path.expanduser(source)
        if name.startswith(("http:", "https:")):
            raise JaxModelsError(f"There is no file {name}. Download the image first.")
        source = local_file(source)
    try:
        if isinstance(source, Image.Image):
            return _as_rgb(source)
        with Image.open(source, formats=formats) as image:
            return _as_rgb(image)
    except FileNotFoundError:
        raise JaxModelsError(f"There is no file {name}.") from None
    except Image.UnidentifiedImageError:
        raise JaxModelsError(
            f"{name} isn't an image that Pillow reads. Convert it to JPEG or PNG."
        ) from None
    except Exception as error:  # each of Pillow's decoders raises its own kinds
        reason = getattr(error, "strerror", None) or str(error) or "it has been closed"
        raise JaxModelsError(f"{name} can't be read as an image: {reason}") from None


def _upright(image: Image.Image) -> Image.Image:
    """Decoded, and turned as its EXIF block says."""
    image.load()
    with suppress(Exception):  # a broken EXIF block costs only the rotation
        if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:  # otherwise, spare the copy
            return ImageOps.exif_transpose(image)
    return image


def _as_rgb(image: Image.Image) -> Image.Image:
    is_scaled = image.format == "PPM"  # to 16 bits, whatever the file's own range is
    image = _upright(image)
    if image.mode.startswith("I") or image.mode == "F":  # Pillow would clip these, not scale them
        levels = np.nan_to_num(np.asarray(image, np.float32))
        # These two modes state no range, so take the least that holds them.
        narrow = image.mode in ("I", "F") and not is_scaled
        white = next((n for n in (1, 255) if narrow and levels.max() <= n), 65535)
        levels = np.where(levels == image.info.get("transparency"), white, levels)
        image = Image.fromarray((levels * (255 / white)).clip(0, 255).round().astype(np.uint8))
    if image.has_transparency_data:
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image.convert("RGBA"))
    return image.convert("RGB")


def _from_array(name: str, pixels: np.ndarray) -> Image.Image:
    shape, channels = pixels.shape, (1, 3, 4)
    if pixels.ndim == 3 and shape[0] in channels and shape[2] not in channels:
        pixels = np.moveaxis(pixels, 0, -1)
    if pixels.ndim < 2 or pixels.shape[2:] not in [(), (1,), (3,), (4,)] or not pixels.size:
        raise JaxModelsError(f"{name} has the shape {shape}, not (height, width, 1, 3 or 4).")
    white = 65535 if pixels.dtype.name == "uint16" else 255 if pixels.dtype.kind in "iu" else 1
    if pixels.dtype.kind in "OSUc" or not 0 <= pixels.min() <= pixels.max() <= white:
        raise JaxModelsError(
            f"{name} is {pixels.dtype}, so its values must be from 0 to {white}. "
            "Pass pixels that haven't been normalized."
        )
    levels = (pixels.astype(np.float32) * (255 / white)).round().astype(np.uint8)
    return Image.fromarray(levels[..., 0] if levels.shape[2:] == (1,) else levels)


def _centre(image: Image.Image, size: int) -> np.ndarray:
    short = min(image.size)
    if max(image.size) > 16 * short:
        # Scaling all of a thin strip could take gigabytes. This keeps what the filter reaches.
        width, height = (min(side, 6 * short + side % 2) for side in image.size)
        left, top = (image.width - width) // 2, (image.height - height) // 2
        image = image.crop((left, top, left + width, top + height))
    width, height = (size * side // short for side in image.size)
    left, top = round((width - size) / 2), round((height - size) / 2)
    scaled = image.resize((width, height), Image.Resampling.BICUBIC)
    return np.asarray(scaled.crop((left, top, left + size, top + size)))
