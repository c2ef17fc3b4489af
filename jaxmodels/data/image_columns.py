"""The images of a row, which data sets keep in its messages or in a column beside them.

A message's content is a list of *parts*, such as {"type": "image", "path": ...}. An image part that
has no source is a *slot*, which an image from the column fills.
"""

import re
from collections.abc import Callable, Mapping

from jaxmodels.data.row_formats import Row, format_of, is_empty
from jaxmodels.errors import JaxModelsError, Json, JsonObject
from jaxmodels.locations.paths import AnyPath, has_scheme
from jaxmodels.text.conversation import IMAGE_SOURCES

_SLOT = {"type": "image"}
_USUAL_PLACEHOLDER = "<image>"  # in data sets, whichever model they are for
_NOT_RELATIVE = ("~", "/", "data:")
_KEYS_WITH_PATHS = {"image", "url", "path", "image_url"}
_KEY_OF_MESSAGES = {"chat": "messages", "completion": "prompt"}


def with_paths_from(folder: AnyPath, row: JsonObject) -> JsonObject:
    """A row of a data file, whose relative paths to images and sounds start from its `folder`."""

    def locate_part(part: Json) -> Json:
        if not isinstance(part, dict) or part.get("type") not in ("image", "image_url"):
            return part
        return part | {key: _located(folder, part[key]) for key in part.keys() & _KEYS_WITH_PATHS}

    columns = {key: _located(folder, row[key]) for key in row.keys() & {"image", "images", "audio"}}
    chats = {key: _map_parts(locate_part, row[key]) for key in row.keys() & {"messages", "prompt"}}
    return row | columns | chats


def with_images_in_messages(row: Row, placeholder: str) -> Row:
    """A chat whose column `image` or `images` has been worked into its messages.

    They go to the slots, or else to where a text spells "<image>" or the model's `placeholder`, or
    else to the start of the user's first message.
    """
    row_format = format_of(row)
    column = next((name for name in ("images", "image") if not is_empty(row.get(name))), None)
    if column is None:
        return row
    if row_format in ("text", "label"):
        raise JaxModelsError(
            f"has the key {column!r}, which a plain text can't show. Name that text "
            f"'caption', beside one 'image', or leave the key out (--drop-column {column})"
        )
    key = _KEY_OF_MESSAGES.get(row_format or "")
    if key is None or not isinstance(row[key], list):
        return row

    images = list(row[column]) if isinstance(row[column], list | tuple) else [row[column]]
    messages = row[key]
    if not _count_slots(messages):
        messages = [_with_slots_at(placeholder, message) for message in messages]
    if not _count_slots(messages):
        messages = _with_slots_before_first_question(messages, len(images))
    other_columns = {name: value for name, value in row.items() if name != column}
    return other_columns | {key: _with_slots_filled(messages, images)}


def texts_around_image(prompt: str, placeholder: str | None) -> tuple[str, str]:
    """A caption's prompt before and after its image, whose place it may mark as a message does."""
    pieces = _spellings(placeholder).split(prompt)
    if len(pieces) > 2:
        raise JaxModelsError(f"has 1 image, and its prompt has {len(pieces) - 1} places")
    return (pieces[0], pieces[1]) if len(pieces) == 2 else ("", prompt)


def _spellings(placeholder: str | None) -> re.Pattern[str]:
    """What marks an image's place in a text."""
    spellings = [placeholder or _USUAL_PLACEHOLDER, _USUAL_PLACEHOLDER]
    return re.compile("|".join(map(re.escape, spellings)))


def _located(folder: AnyPath, image: Json) -> Json:
    if isinstance(image, list):
        return [_located(folder, item) for item in image]
    if isinstance(image, dict):  # as Parquet holds an image, or the OpenAI API a link
        return image | {key: _located(folder, image[key]) for key in image.keys() & {"path", "url"}}
    is_path = isinstance(image, str) and image != ""
    if not is_path or image.startswith(_NOT_RELATIVE) or has_scheme(image):
        return image
    return str(folder / image.replace("\\", "/"))


def _is_slot(part: Json) -> bool:
    is_image = isinstance(part, Mapping) and part.get("type") == "image"
    return is_image and all(part.get(key) is None for key in IMAGE_SOURCES)


def _count_slots(messages: list[Json]) -> int:
    return sum(_is_slot(part) for message in messages for part in _parts_of(message))


def _with_slots_at(placeholder: str, message: Json) -> Json:
    spelling = _spellings(placeholder)
    parts = []
    for part in _parts_of(message):
        text = part.get("text") if isinstance(part, Mapping) else None
        if not isinstance(text, str) or not spelling.search(text):
            parts.append(part)
            continue
        for index, piece in enumerate(spelling.split(text)):
            if index > 0:
                parts.append(_SLOT)
            parts.append({**part, "text": piece})
    return {**message, "content": parts} if parts else message


def _with_slots_before_first_question(messages: list[Json], count: int) -> list[Json]:
    for index, message in enumerate(messages):
        parts = _parts_of(message)
        if parts and message.get("role") == "user":
            question = {**message, "content": [_SLOT] * count + parts}
            return [*messages[:index], question, *messages[index + 1 :]]
    return messages


def _with_slots_filled(messages: list[Json], images: list[object]) -> list[Json]:
    """A slot takes the image that its `index` names, or else the first one that is left."""
    slots = _count_slots(messages)
    if slots != len(images):
        raise JaxModelsError(f"has {len(images)} image(s), and its messages have {slots} place(s)")
    unused = dict(enumerate(images))

    def fill(part: Json) -> Json:
        if not _is_slot(part):
            return part
        index = min(unused) if part.get("index") is None else part["index"]
        if not isinstance(index, int) or index not in unused:
            raise JaxModelsError(f"must show each image once, but a part has the index {index!r}")
        return {**part, "index": None, "image": unused.pop(index)}

    return _map_parts(fill, messages)


def _parts_of(message: Json) -> list[Json]:
    """Nothing is refused here: whatever isn't a message is named when the chat is parsed."""
    content = message.get("content") if isinstance(message, Mapping) else None
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return list(content) if isinstance(content, list | tuple) else []


def _map_parts(function: Callable[[Json], Json], messages: Json) -> Json:
    def change(message: Json) -> Json:
        if isinstance(message, Mapping) and isinstance(message.get("content"), list | tuple):
            return {**message, "content": [function(part) for part in message["content"]]}
        return message

    return [change(message) for message in messages] if isinstance(messages, list) else messages
