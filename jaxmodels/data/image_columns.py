"""The images of a row, which data sets keep in its messages or in a column beside them."""

from collections.abc import Callable, Mapping
from typing import Any

from jaxmodels.data.row_formats import Row, form_of, is_empty
from jaxmodels.errors import JaxModelsError
from jaxmodels.locations.paths import AnyPath, has_scheme
from jaxmodels.text.conversation import IMAGE_SOURCES

_BARE = {"type": "image"}
_NOT_RELATIVE = ("~", "/", "data:")
_WITH_PATHS = {"image", "url", "path", "image_url"}


def with_paths_from(folder: AnyPath, row: dict[str, Any]) -> dict[str, Any]:
    """A path in a data file starts from that file's folder."""

    def located(image: Any) -> Any:
        if isinstance(image, list):
            return list(map(located, image))
        if isinstance(image, dict):  # as Parquet holds an image, or the OpenAI API a link
            return image | {key: located(image[key]) for key in image.keys() & {"path", "url"}}
        if not isinstance(image, str) or not image or image.startswith(_NOT_RELATIVE):
            return image
        if has_scheme(image):
            return image
        return str(folder / image.replace("\\", "/"))

    def relocate(part: Any) -> Any:
        if not isinstance(part, dict) or part.get("type") not in ("image", "image_url"):
            return part
        return part | {key: located(part[key]) for key in part.keys() & _WITH_PATHS}

    columns = {key: located(row[key]) for key in row.keys() & {"image", "images"}}
    chats = {key: _map_parts(relocate, row[key]) for key in row.keys() & {"messages", "prompt"}}
    return row | columns | chats


def with_images_in_place(given: Row, placeholder: str) -> Row:
    """A chat whose column `image` or `images` has been worked into its messages.

    They go to the image parts that have no source, or else to where a text spells `placeholder`,
    or else to the start of the user's first message.
    """
    form = form_of(given)
    key = {"chat": "messages", "completion": "prompt"}.get(form or "")
    columns = [name for name in ("images", "image") if not is_empty(given.get(name))]
    if form in ("text", "label") and columns:
        raise JaxModelsError(
            f"has the key {columns[0]!r}, which a plain text can't show. Name that text "
            f"'caption', beside one 'image', or leave the key out (--drop-column {columns[0]})"
        )
    if key is None or not isinstance(given[key], list) or not columns:
        return given
    row = dict(given)
    images = row.pop(columns[0])
    images = list(images) if isinstance(images, list | tuple) else [images]
    messages = row[key]
    if not _count_bare(messages):
        messages = [_split_at(placeholder, message) for message in messages]
    if not _count_bare(messages):
        messages = _before_the_first_question(messages, len(images))
    if (places := _count_bare(messages)) != len(images):
        raise JaxModelsError(f"has {len(images)} image(s), and its messages have {places} place(s)")
    left = dict(enumerate(images))

    def fill(part: Any) -> Any:
        if not _is_bare(part):
            return part
        index = min(left) if part.get("index") is None else part["index"]
        if not isinstance(index, int) or index not in left:
            raise JaxModelsError(f"must show each image once, but a part has the index {index!r}")
        return {**part, "index": None, "image": left.pop(index)}

    return row | {key: _map_parts(fill, messages)}


def _is_bare(part: Any) -> bool:
    is_image = isinstance(part, Mapping) and part.get("type") == "image"
    return is_image and all(part.get(key) is None for key in IMAGE_SOURCES)


def _count_bare(messages: list[Any]) -> int:
    return sum(_is_bare(part) for message in messages for part in _parts(message))


def _split_at(placeholder: str, message: Any) -> Any:
    parts: list[Any] = []
    for part in _parts(message):
        text = part.get("text") if isinstance(part, Mapping) else None
        if not isinstance(text, str) or placeholder not in text:
            parts.append(part)
            continue
        first, *rest = ({**part, "text": piece} for piece in text.split(placeholder))
        parts += [first, *(each for piece in rest for each in (_BARE, piece))]
    return {**message, "content": parts} if parts else message


def _before_the_first_question(messages: list[Any], count: int) -> list[Any]:
    for index, message in enumerate(messages):
        if (parts := _parts(message)) and message.get("role") == "user":
            shown = {**message, "content": [*[_BARE] * count, *parts]}
            return [*messages[:index], shown, *messages[index + 1 :]]
    return messages


def _parts(message: Any) -> list[Any]:
    """Nothing is refused here: whatever isn't a message is named when the chat is parsed."""
    content = message.get("content") if isinstance(message, Mapping) else None
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return list(content) if isinstance(content, list | tuple) else []


def _map_parts(function: Callable[[Any], Any], messages: Any) -> Any:
    def change(message: Any) -> Any:
        if isinstance(message, Mapping) and isinstance(message.get("content"), list | tuple):
            return {**message, "content": list(map(function, message["content"]))}
        return message

    return list(map(change, messages)) if isinstance(messages, list) else messages
