"""Clients' pictures. Each is decoded on trial in a sandbox, and then kept as it was sent.

A small file can hold a great many pixels, so a request that waits holds only the file. The engine
decodes it when its turn comes, at a cost that the trial has bounded.
"""

import asyncio
import math
import warnings
from io import BytesIO

from PIL import Image

from jaxmodels.errors import JaxModelsError
from jaxmodels.images import FILE_FORMATS, ImageFile, open_image
from jaxmodels.serving.sandbox import OverBudget, Sandbox

MAX_PICTURES = 500
MAX_SIDE = 65_535
MAX_PIXELS = 60_000_000
MAX_PIXELS_TOGETHER = 200_000_000
DECODE_SECONDS = 10
MEMORY_BYTES = 2 * 2**30  # WebP's decoder holds four copies of a picture


class Pictures:
    """Decoding a request's pictures takes one of `cpu_turns`."""

    def __init__(self, cpu_turns: asyncio.Semaphore) -> None:
        self._sandbox = Sandbox(PictureService, MEMORY_BYTES)
        self._cpu_turns = cpu_turns

    async def checked(self, files: list[bytes]) -> list[ImageFile]:
        """The files with their sizes, if all of them decode. Cancelling stops that at once."""
        if len(files) > MAX_PICTURES:
            raise JaxModelsError(
                f"It has {len(files):,} pictures, and the limit is {MAX_PICTURES}."
            )
        async with self._cpu_turns:
            process = self._sandbox.fork(DECODE_SECONDS)
            try:
                sizes = await asyncio.to_thread(process.call, PictureService.sizes, files)
            except OverBudget:
                raise JaxModelsError(
                    "Its pictures take too much time or memory to decode. Send smaller ones."
                ) from None
            finally:
                process.kill()
        return [ImageFile(data, size) for data, size in zip(files, sizes, strict=True)]

    def close(self) -> None:
        self._sandbox.close()


class PictureService:
    """What runs in the sandbox."""

    def __init__(self) -> None:
        Image.init()  # so that no child has to import the decoders
        Image.MAX_IMAGE_PIXELS = None  # our limit is lower, and names itself
        warnings.simplefilter("ignore")  # Pillow's warnings are about the client's file

    def sizes(self, files: list[bytes]) -> list[tuple[int, int]]:
        """Each picture's size once it is upright. All headers are checked before any pixels."""
        names = [f"Picture {number}" for number in range(1, len(files) + 1)]
        pictures = list(map(_with_stated_size, names, files))
        pixels = sum(math.prod(picture.size) for picture in pictures)
        if pixels > MAX_PIXELS_TOGETHER:
            raise JaxModelsError(
                f"Its pictures have {pixels:,} pixels together, and the limit is "
                f"{MAX_PIXELS_TOGETHER:,}."
            )
        return list(map(_decoded_size, names, pictures))


def _with_stated_size(name: str, data: bytes) -> ImageFile:
    try:
        width, height = Image.open(BytesIO(data), formats=FILE_FORMATS).size
    except Exception:  # each of Pillow's readers raises other exceptions
        raise JaxModelsError(f"{name} isn't a PNG, JPEG, WebP or GIF file.") from None
    if max(width, height) > MAX_SIDE or width * height > MAX_PIXELS:
        raise JaxModelsError(
            f"{name} is {width:,} by {height:,} pixels. The limit is {MAX_SIDE:,} for a side, "
            f"and {MAX_PIXELS:,} in all."
        )
    return ImageFile(data, (width, height))


def _decoded_size(name: str, picture: ImageFile) -> tuple[int, int]:
    """Decode as the engine will, so that all of the cost and the faults show here."""
    try:
        return open_image(name, picture).size
    except JaxModelsError as error:
        if isinstance(error.__context__, MemoryError):
            raise error.__context__ from None
        raise JaxModelsError(f"{name} is damaged or cut short.") from None
