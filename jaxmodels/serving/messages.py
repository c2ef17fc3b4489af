"""A client's messages, made safe for a chat template: no part of one names a file or a URL."""

import base64
from contextlib import suppress

from jaxmodels.errors import JaxModelsError, Json, JsonObject, decode_json, unknown
from jaxmodels.text.conversation import CACHE_HINTS, ROLES, Message

Part = JsonObject  # of a content: a text or a picture


def checked_messages(messages: list[Message]) -> list[Message]:
    """In the result, a picture's part holds its file's bytes, under "image"."""
    return [
        _checked_message(f"Message {number}", message) for number, message in enumerate(messages, 1)
    ]


def picture_parts(messages: list[Message]) -> list[Part]:
    """The parts of checked messages that are pictures, in order."""
    parts = []
    for message in messages:
        if isinstance(message["content"], list):
            parts += [part for part in message["content"] if part["type"] == "image"]
    return parts


def _checked_message(name: str, message: Message) -> Message:
    role = message.get("role")
    content = message.get("content")
    if role == "developer":  # OpenAI's newer name for it
        role = "system"
    if not isinstance(role, str):
        raise JaxModelsError(f'{name} needs a "role", which is one of {", ".join(ROLES)}.')
    if role not in ROLES:
        raise JaxModelsError(unknown(f"{name}'s role", f"{role:.40}", ROLES))
    may_be_empty = role == "assistant" and content is None
    if not (isinstance(content, str | list) or may_be_empty):
        raise JaxModelsError(f'{name} needs a "content", which is a string or a list of parts.')
    if isinstance(content, list):
        content = [_checked_part(name, role, part) for part in content]
    message = {key: value for key, value in message.items() if key not in CACHE_HINTS}
    if isinstance(message.get("tool_calls"), list):
        message["tool_calls"] = [_with_readable_arguments(call) for call in message["tool_calls"]]
    return message | {"role": role, "content": content}


def _with_readable_arguments(call: Json) -> Json:
    """A call that was cut off comes back as it was sent, and a template needs an object."""
    function = call.get("function") if isinstance(call, dict) else None
    arguments = function.get("arguments") if isinstance(function, dict) else None
    if not isinstance(arguments, str) or not arguments.startswith("{"):
        return call
    with suppress(ValueError):
        decode_json(arguments)
        return call
    return call | {"function": call["function"] | {"arguments": {"invalid_json": arguments}}}


def _checked_part(name: str, role: str, part: object) -> Part:
    if not isinstance(part, dict) or part.get("type") not in ("text", "image_url"):
        raise JaxModelsError(f"{name} has a part that is neither text nor an image_url.")
    if part["type"] == "image_url":
        if role == "assistant":
            raise JaxModelsError(f"{name} is the assistant's, so it can't hold a picture.")
        return {"type": "image", "image": _inline_file(name, part.get("image_url"))}
    keys = {key for key, value in part.items() if value is not None} - {*CACHE_HINTS}
    if keys != {"type", "text"} or not isinstance(part["text"], str):
        raise JaxModelsError(
            f'{name} has a text part that isn\'t {{"type": "text", "text": "..."}}.'
        )
    return part


def _inline_file(name: str, link: object) -> bytes:
    url = link.get("url") if isinstance(link, dict) else link
    if not isinstance(url, str):
        url = ""
    header, _, data = url.partition(",")
    if not (header.startswith("data:") and header.endswith(";base64")):
        raise JaxModelsError(
            f"{name} links to a picture, and this server opens no URL or file. "
            'Send it inline, as "data:image/png;base64,...".'
        )
    if isinstance(link, dict) and link.get("detail") not in (None, "auto", "high"):
        raise JaxModelsError(f'{name} asks for a picture\'s detail, which can only be "auto".')
    try:
        return base64.b64decode(data)
    except ValueError:
        raise JaxModelsError(f"{name} has a picture that isn't valid base64.") from None
