"""Checking a conversation, and bringing its many spellings to the one that templates read.

`Conversation.parse` takes messages as transformers, the OpenAI API or a data set writes them. In
the result, every content is a text, every call has its arguments as a dict, and reasoning is
under all of its names. The functions below take `name`, such as "Message 3", for their errors.
"""

import base64
import inspect
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxmodels.errors import JaxModelsError, Json, JsonObject, decode_json

Message = JsonObject
Tool = JsonObject  # its JSON schema
ToolCall = JsonObject
ImageSource = Any  # a path, pixels or a file's bytes. Only `jaxmodels.images` looks inside

ROLES = ("system", "user", "assistant", "tool")
# Templates and data sets use any of these names for the same thing.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# Unicode reserves this character for a program's internal use. In a content, it marks an image.
IMAGE = "\ufdd1"
IMAGE_SOURCES = ("image", "url", "path", "base64")  # the keys under which a part may have one
_MEDIA_KEYS = ("image", "images", "image_url", "audio", "audios", "video", "videos")
_CALL_KEYS = {"name", "arguments", "id", "type", "index", "parsed_arguments"}
# These only tell another server what to cache.
CACHE_HINTS = ("cache_control", "prompt_cache_breakpoint")
# A template would ignore these keys, though they are meant to change the result. With each fix.
_REFUSED_KEYS = {
    **dict.fromkeys(_MEDIA_KEYS, "A message holds only text, or parts in its content."),
    **dict.fromkeys(
        ("train", "training", "train_detail", "loss", "loss_mask", "loss_weight", "mask", "masked"),
        'Give "weight": 0 to an answer that is only context.',
    ),
    "function_call": 'Put the call in a list under "tool_calls".',
    "tool_call": 'Put the call in a list under "tool_calls".',
    "refusal": 'Put its text under "content".',
}


class ImageTexts(NamedTuple):
    """What a model's processor writes for each image, where the template has its `placeholder`."""

    placeholder: str
    texts: tuple[str, ...]

    def written_into(self, rendered: str) -> str:
        """A placeholder too many gets the last text again, so that a count still finds it."""
        texts = iter(self.texts)
        return re.sub(re.escape(self.placeholder), lambda _: next(texts, self.texts[-1]), rendered)


class Conversation(NamedTuple):
    """Plain JSON values only, since a template is a program from someone else."""

    messages: list[Message]
    tools: list[Tool] | None
    variables: JsonObject  # transformers' `chat_template_kwargs`
    images: tuple[ImageSource, ...] = ()  # as they were given. A template sees only their places
    image_texts: ImageTexts | None = None

    @classmethod
    def parse(
        cls,
        messages: object,
        tools: object = None,
        variables: object = None,
        *,
        with_images: bool = False,
    ) -> "Conversation":
        """A value of None counts as absent, since tables fill their gaps with it."""
        if not isinstance(messages, list | tuple) or not messages:
            raise JaxModelsError("Expected a list of messages, each with a role and a content.")
        given_variables = _as_dict("The chat_template_kwargs", variables)
        images: list[ImageSource] = []
        parsed_messages = [
            _parse_message(f"Message {number}", message, images if with_images else None)
            for number, message in enumerate(messages, 1)
        ]
        parsed_tools = [_parse_tool(tool) for tool in _as_list("The tools", tools)]
        parsed_variables = _without_none(_as_json("The chat_template_kwargs", given_variables))
        if images and _count_images(parsed_messages) > len(images):
            raise JaxModelsError("A text has U+FDD1, which isn't a character. Remove it.")
        return cls(parsed_messages, parsed_tools or None, parsed_variables, tuple(images))

    def images_before(self, index: int) -> tuple[ImageSource, ...]:
        """The images in the messages before the one at `index`."""
        return self.images[: _count_images(self.messages[:index])]


def tool_call(name: object, arguments: object, id: object = None) -> ToolCall:
    """A call in the form that transformers' templates take."""
    if not isinstance(name, str) or not name:
        raise JaxModelsError(f'A tool call needs a "name", not {_quoted(name):.40}.')
    function = {"name": name, "arguments": _as_dict(f"The arguments of {name}", arguments)}
    call = {"type": "function", "function": function}
    return call if id is None else {"id": id, **call}


def function_of(tool: Mapping[str, Json]) -> Json:
    """A tool or a call is written either bare, or inside {"type": "function", "function": ...}."""
    return tool.get("function") or tool


class _Arguments(dict[str, Json]):
    """Most templates take a call's arguments as a dict, but some print them or add them to text."""

    def __str__(self) -> str:
        return json.dumps(self, ensure_ascii=False)

    def __add__(self, text: str) -> str:
        return str(self) + text

    def __radd__(self, text: str) -> str:
        return text + str(self)


def _count_images(messages: list[Message]) -> int:
    return sum(message["content"].count(IMAGE) for message in messages)


def _parse_message(name: str, given: object, images: list[ImageSource] | None) -> Message:
    """The message's images are appended to `images`. Without that list, they are refused."""
    if hasattr(given, "model_dump"):  # as the openai client returns them
        given = given.model_dump()
    message = _without_none(given) if isinstance(given, Mapping) else {}
    if _is_plain(message):
        return message
    for key, advice in _REFUSED_KEYS.items():
        if key in message and message[key] not in ([], ""):
            raise JaxModelsError(f"{name} has {key!r}, which isn't supported. {advice}")

    content = message.pop("content", None)  # first, since its images aren't JSON
    message = _as_json(name, message)
    calls = _as_list(f"{name}'s tool_calls", message.pop("tool_calls", None))
    reasoning = _pop_reasoning(name, message)
    role = message.get("role")
    if not isinstance(role, str) or (content is None and not calls and not reasoning):
        raise JaxModelsError(f'{name} needs a "role" and a "content": {_quoted(given):.200}')
    if message.get("weight", 0) not in (0, 1):
        raise JaxModelsError(f"{name} has the weight {_quoted(message['weight']):.40}. Use 0 or 1.")
    if (calls or reasoning) and role != "assistant":
        raise JaxModelsError(f'{name} has calls or reasoning, so its role must be "assistant".')

    if role == "assistant":
        images = None  # a model writes only text
    message["content"] = "" if content is None else _parse_content(name, content, images)
    if calls:
        message["tool_calls"] = [_parse_call(name, call) for call in calls]
    if reasoning:
        message |= dict.fromkeys(REASONING_KEYS, reasoning)
    return message


def _is_plain(message: Message) -> bool:
    """Whether it is only a role and a text, as most are. Such a message needs no more work."""
    if message.keys() != {"role", "content"}:
        return False
    return type(message["role"]) is str and type(message["content"]) is str


def _pop_reasoning(name: str, message: Message) -> str:
    """Remove the reasoning, under whichever keys it is, and return it. It may be empty."""
    texts = {_parse_content(name, message.pop(key, ""), None) for key in REASONING_KEYS}
    texts.discard("")
    if len(texts) > 1:
        raise JaxModelsError(f'{name} has two texts as its reasoning. Keep "reasoning_content".')
    return texts.pop() if texts else ""


def _parse_content(name: str, content: object, images: list[ImageSource] | None) -> str:
    """One text, with `IMAGE` in place of each image that is appended to `images`."""
    if isinstance(content, str):
        return str(content)
    if not isinstance(content, list | tuple):
        raise JaxModelsError(
            f"{name} needs a text as its content, not {_quoted(content):.40}. "
            "Write data as JSON text."
        )
    # As vLLM joins them. But the template of a model for images takes parts, and adds nothing.
    between_texts = "\n" if images is None else ""
    pieces = []
    for given in content:
        part = _without_none(given) if isinstance(given, Mapping) else {}
        part = {key: value for key, value in part.items() if key not in CACHE_HINTS}
        if part.get("type") == "text" and isinstance(part.get("text"), str) and len(part) == 2:
            pieces.append(part["text"])
        elif part.get("type") in ("image", "image_url") and images is not None:
            images.append(_parse_image(name, part))
            pieces.append(IMAGE)
        else:
            image_example = "" if images is None else ' and {"type": "image", "path": "a.jpg"}'
            raise JaxModelsError(
                f"{name} has the part {_quoted(given):.60}. With this model and role, it can "
                f'hold only parts like {{"type": "text", "text": "Hi"}}{image_example}.'
            )
    return between_texts.join(pieces)


def _parse_image(name: str, part: JsonObject) -> ImageSource:
    """From a part as transformers writes it, or as the OpenAI API does."""
    if part["type"] == "image_url" and "image_url" in part:
        link = part.pop("image_url")
        part |= _without_none(link) if isinstance(link, Mapping) else {"url": link}
        if part.get("detail") == "auto":
            del part["detail"]
    keys = sorted(map(str, part.keys() - {"type"}))
    if len(keys) != 1 or keys[0] not in IMAGE_SOURCES:
        raise JaxModelsError(
            f"{name} has an image part with the keys {keys}. "
            f"It needs exactly one of {', '.join(IMAGE_SOURCES)}."
        )
    (key,) = keys
    source = part[key]
    is_base64 = isinstance(source, str) and (key == "base64" or source.startswith("data:"))
    if not is_base64:
        return source
    try:
        return {"bytes": base64.b64decode(source.rpartition(",")[2])}
    except ValueError as error:
        raise JaxModelsError(f"{name} has an image that isn't valid base64: {error}.") from None


def _parse_call(name: str, given: Json) -> ToolCall:
    function = function_of(given) if isinstance(given, dict) else None
    if not isinstance(function, dict) or _without_none(function).keys() - _CALL_KEYS:
        raise JaxModelsError(
            f"{name} has the tool call {_quoted(given):.60}, "
            'and needs a "name" and "arguments" in each.'
        )
    call = tool_call(function.get("name"), function.get("arguments"), given.get("id"))
    call["function"]["arguments"] = _Arguments(call["function"]["arguments"])
    return call


def _parse_tool(tool: object) -> Tool:
    if inspect.isroutine(tool):
        from transformers.utils import get_json_schema

        try:
            return get_json_schema(tool)
        except Exception as error:  # transformers has a class for each thing that can be missing
            raise JaxModelsError(f"The tool {tool.__name__} can't be described: {error}") from None
    function = function_of(tool) if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise JaxModelsError(
            f'A tool must be a function, or a JSON schema with a "name", not {_quoted(tool):.60}.'
        )
    return _as_json("A tool", tool)


def _as_list(name: str, value: object) -> list[Json]:
    decoded = _decoded(value, if_absent=[])
    if not isinstance(decoded, list | tuple):
        raise JaxModelsError(f"{name} must be a list or its JSON text, not {_quoted(value):.60}.")
    return list(decoded)


def _as_dict(name: str, value: object) -> JsonObject:
    decoded = _decoded(value, if_absent={})
    if not isinstance(decoded, Mapping):
        raise JaxModelsError(
            f"{name} must be an object or its JSON text, not {_quoted(value):.60}."
        )
    return dict(decoded)


def _decoded(value: object, if_absent: object) -> object:
    """Tables and the OpenAI API often hold a list or a dict as JSON text. None if that is bad."""
    if value is None:
        return if_absent
    if not isinstance(value, str):
        return value
    try:
        return decode_json(value) if value.strip() else if_absent
    except ValueError:
        return None


def _as_json(name: str, value: object) -> Json:
    """A deep copy with only JSON's types. Arrays become lists, and other objects texts."""

    def convert(other: object) -> Json:
        if isinstance(other, Mapping):
            return dict(other)
        return other.tolist() if hasattr(other, "tolist") else str(other)

    try:
        return json.loads(json.dumps(value, default=convert)) if value else value
    except (TypeError, ValueError, RecursionError) as error:
        raise JaxModelsError(f"{name} must hold only JSON values: {error}") from None


def _without_none(entries: Mapping[str, Json]) -> JsonObject:
    return {key: value for key, value in entries.items() if value is not None}


def _quoted(value: object) -> str:
    """For an error. As JSON, in which HTTP clients and data files write their messages."""
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError):
        return repr(value)
