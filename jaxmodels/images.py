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

# Whatever a user gave as an image: a path, a Pillow image, an array of any library, an `ImageFile`,
# or a dict with a file's `bytes` or `path`. `open_image` sorts them out, and refuses the rest.
ImageSource = Any

# What an `ImageFile` may be. For some other formats, Pillow runs a program.
FILE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_DEVIATION = (0.26862954, 0.26130258, 0.27577711)
_CHANNEL_COUNTS = (1, 3, 4)


@dataclass(frozen=True)
class ImageFile:
    """A file's bytes, with the size that it shows. It is decoded only for its pixels."""

    data: bytes = field(repr=False)
    size: tuple[int, int]  # width and height, once it is upright


def load_images(images: ImageSource | Iterable[ImageSource], size: int) -> np.ndarray:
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
    squares = [_centre_square(image, size) for image in open_images(images)]
    pixels = np.array(squares, np.float32).reshape(-1, size, size, 3) / 255
    mean, deviation = np.array([CLIP_MEAN, CLIP_DEVIATION], np.float32)
    return np.moveaxis((pixels - mean) / deviation, -1, 1)


def open_images(images: ImageSource | Iterable[ImageSource]) -> Iterator[Image.Image]:
    """One image or several, each opened as it is reached."""
    sources = [images] if _is_single(images) else list(images)
    for number, source in enumerate(sources, 1):
        yield open_image(f"Image {number}" if len(sources) > 1 else "The image", source)


def is_image(value: object) -> bool:
    """Whether a prompt holds `value` as an image. Tokenizers give 2-D arrays too, of wide ints."""
    ndim = getattr(value, "ndim", 0)
    if ndim == 2:
        return not str(getattr(value, "dtype", "")).endswith(("int32", "int64"))
    return ndim > 2 or isinstance(value, os.PathLike | Image.Image)


def image_size(name: str, source: ImageSource) -> tuple[int, int]:
    """The width and height of `open_image`'s result."""
    return source.size if isinstance(source, ImageFile) else open_image(name, source).size


def image_digest(name: str, source: ImageSource) -> bytes:
    """A hash that images with different pixels never share."""
    if isinstance(source, ImageFile):
        return hashlib.sha256(b"file" + source.data).digest()
    return _pixel_digest(open_image(name, source))


def unchanged_image(name: str, source: ImageSource, digest: bytes) -> ImageSource:
    """`source` in a form that its owner can't change, if it still has this `image_digest`."""
    if isinstance(source, ImageFile):
        return source
    image = open_image(name, source)
    if _pixel_digest(image) != digest:
        raise JaxModelsError(
            f"{name} has changed since it was given. Pass a copy, or leave its array or file "
            "as it is until the request has finished."
        )
    image.info.clear()  # so that opening it again can't turn it again
    return image


def open_image(name: str, source: ImageSource) -> Image.Image:
    """`source` upright and in RGB, as a viewer would show it. `name` is for errors."""
    if isinstance(source, ImageFile):  # bytes can be valid in two formats at once
        return _decode(name, BytesIO(source.data), FILE_FORMATS)
    if isinstance(source, Mapping):  # as Parquet holds an image
        if isinstance(source.get("bytes"), bytes):
            return _decode(name, BytesIO(source["bytes"]))
        source = source.get("path") or source

    if isinstance(source, str | os.PathLike):
        return _open_path(source)
    if hasattr(source, "ndim"):
        array = source.detach() if hasattr(source, "detach") else source  # torch's may need that
        return _decode(name, _from_array(name, np.asarray(array)))
    if not isinstance(source, Image.Image | BytesIO):
        raise JaxModelsError(
            f"{name} must be a path, a Pillow image or an array of pixels, not {source!r:.60}."
        )
    if isinstance(source, Image.Image) and not all(source.size):
        raise JaxModelsError(f"{name} has no pixels.")
    return _decode(name, source)


def _pixel_digest(image: Image.Image) -> bytes:
    return hashlib.sha256(repr(image.size).encode() + image.tobytes()).digest()


def _is_single(images: object) -> bool:
    if hasattr(images, "ndim"):
        return images.ndim < 4
    return isinstance(images, str | bytes | IOBase | Mapping) or not isinstance(images, Iterable)


def _open_path(path: str | os.PathLike[str]) -> Image.Image:
    # This brings in JAX, which the server's sandbox for pictures must do without.
    from jaxmodels.locations.paths import has_scheme, local_file

    name = os.fspath(path) if has_scheme(path) else os.path.expanduser(path)
    if name.startswith(("http:", "https:")):
        raise JaxModelsError(f"There is no file {name}. Download the image first.")
    return _decode(name, local_file(path))


def _decode(
    name: str,
    source: Image.Image | BytesIO | os.PathLike[str],
    formats: tuple[str, ...] | None = None,
) -> Image.Image:
    """Pillow reads lazily, so even an image that is already open can fail here."""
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
    is_16_bit = image.format == "PPM"  # Pillow scales those up, whatever the file's own range is
    image = _upright(image)
    if image.mode.startswith("I") or image.mode == "F":
        image = _as_8_bit_grey(image, is_16_bit=is_16_bit or image.mode.startswith("I;16"))
    if image.has_transparency_data:
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image.convert("RGBA"))
    return image.convert("RGB")


def _as_8_bit_grey(image: Image.Image, *, is_16_bit: bool) -> Image.Image:
    """For wide integers and floats, which Pillow's own conversion would clip and not scale."""
    levels = np.nan_to_num(np.asarray(image, np.float32))
    # Where the image states no range, take the least of the usual ones that holds its values.
    if is_16_bit or levels.max() > 255:
        white = 65535
    elif levels.max() > 1:
        white = 255
    else:
        white = 1
    levels = np.where(levels == image.info.get("transparency"), white, levels)
    return Image.fromarray((levels * (255 / white)).clip(0, 255).round().astype(np.uint8))


def _from_array(name: str, pixels: np.ndarray) -> Image.Image:
    shape = pixels.shape
    if pixels.ndim == 3 and shape[0] in _CHANNEL_COUNTS and shape[2] not in _CHANNEL_COUNTS:
        pixels = np.moveaxis(pixels, 0, -1)  # the channels came first, as in torch
    is_grey = pixels.ndim == 2
    has_channels = pixels.ndim == 3 and pixels.shape[2] in _CHANNEL_COUNTS
    if not (is_grey or has_channels) or not pixels.size:
        raise JaxModelsError(f"{name} has the shape {shape}, not (height, width, 1, 3 or 4).")

    white = _white_level(pixels.dtype)
    is_real_number = pixels.dtype.kind not in "OSUc"
    if not (is_real_number and 0 <= pixels.min() <= pixels.max() <= white):
        raise JaxModelsError(
            f"{name} is {pixels.dtype}, so its values must be from 0 to {white}. "
            "Pass pixels that haven't been normalized."
        )
    levels = (pixels.astype(np.float32) * (255 / white)).round().astype(np.uint8)
    return Image.fromarray(levels[..., 0] if levels.shape[2:] == (1,) else levels)


def _white_level(dtype: np.dtype) -> int:
    if dtype.name == "uint16":
        return 65535
    return 255 if dtype.kind in "iu" else 1


def _centre_square(image: Image.Image, size: int) -> np.ndarray:
    short = min(image.size)
    if max(image.size) > 16 * short:
        image = _middle_of_strip(image)
    width, height = (size * side // short for side in image.size)
    scaled = image.resize((width, height), Image.Resampling.BICUBIC)
    left = round((width - size) / 2)
    top = round((height - size) / 2)
    return np.asarray(scaled.crop((left, top, left + size, top + size)))


def _middle_of_strip(image: Image.Image) -> Image.Image:
    """All that the filter reaches from the centre. Scaling a whole strip could take gigabytes."""
    short = min(image.size)
    width, height = (min(side, 6 * short + side % 2) for side in image.size)
    left = (image.width - width) // 2
    top = (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))
