"""A stranger's messages, made safe for a chat template: no part of one names a file or a URL."""

import base64
from io import BytesIO
from typing import Any

from PIL import Image

from jaxmodels.errors import JaxModelsError, unknown
from jaxmodels.images import open_image
from jaxmodels.text.conversation import ROLES

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # for some others, Pillow runs a program
_MOST_PIXELS = 50_000_000  # in all of a request's pictures


def checked_messages(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """With their pictures opened."""
    pixels_left = _MOST_PIXELS

    def checked_part(name: str, part: Any) -> dict[str, Any]:
        nonlocal pixels_left
        kind = part.get("type") if isinstance(part, dict) else None
        if kind == "text":
            return part
        if kind != "image_url":
            raise JaxModelsError(f"{name} has a part that is neither text nor an image_url.")
        image = _inline_image(name, part.get("image_url"))
        if (pixels_left := pixels_left - image.width * image.height) < 0:
            raise JaxModelsError(f"The pictures have more than {_MOST_PIXELS:,} pixels together.")
        return {"type": "image", "image": open_image(f"The picture in {name.lower()}", image)}

    def checked(number: int, message: dict[str, Any]) -> dict[str, Any]:
        name, role, content = f"Message {number}", message.get("role"), message.get("content")
        if (role := "system" if role == "developer" else role) not in ROLES:
            raise JaxModelsError(unknown(f"{name}'s role", f"{role!s:.40}", ROLES))
        if isinstance(content, list):
            content = [checked_part(name, part) for part in content]
        return message | {"role": role, "content": content}

    return [checked(*each) for each in enumerate(messages, 1)]


def _inline_image(name: str, link: Any) -> Image.Image:
    """Only its header is read yet."""
    url = link.get("url") if isinstance(link, dict) else link
    header, _, data = url.partition(",") if isinstance(url, str) else ("", "", "")
    if not (header.startswith("data:") and header.endswith(";base64")):
        raise JaxModelsError(
            f"{name} links to a picture, and this server opens no URL or file. "
            'Send it inline, as "data:image/png;base64,...".'
        )
    if isinstance(link, dict) and link.get("detail") not in (None, "auto", "high"):
        raise JaxModelsError(f'{name} asks for a picture\'s detail, which can only be "auto".')
    try:
        return Image.open(BytesIO(base64.b64decode(data)), formats=_FORMATS)
    except Exception:  # each of Pillow's readers raises its own kinds
        kinds = ", ".join(_FORMATS)
        raise JaxModelsError(f"{name} has a picture that isn't valid base64 of {kinds}.") from None
