"""Checking a conversation, and bringing its many spellings to the one that templates read."""

import base64
import inspect
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxmodels.errors import JaxModelsError, decode_json

Message = dict[str, Any]

ROLES = ("system", "user", "assistant", "tool")
# Templates and data sets use any of these names for the same thing.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# Unicode reserves this character for a program's own use. In a content, it stands for an image.
IMAGE = "\ufdd1"
IMAGE_SOURCES = ("image", "url", "path", "base64")  # the keys under which a part may have one
_MEDIA_KEYS = ("image", "images", "image_url", "audio", "audios", "video", "videos")
_CALL_KEYS = {"name", "arguments", "id", "type", "index"}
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


class Conversation(NamedTuple):
    """Plain JSON values only, since a template is a program from someone else."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None
    variables: dict[str, Any]  # transformers' `chat_template_kwargs`
    images: tuple[Any, ...] = ()  # as they were given. A template sees only where each is

    @classmethod
    def parse(
        cls, messages: Any, tools: Any = None, variables: Any = None, *, with_images: bool = False
    ) -> "Conversation":
        """A value of None counts as absent, since tables fill their gaps with it."""
        if not isinstance(messages, list | tuple) or not messages:
            raise JaxModelsError("Expected a list of messages, each with a role and a content.")
        variables = _parsed("The chat_template_kwargs", variables, dict)
        images: list[Any] | None = [] if with_images else None
        conversation = cls(
            [_message(f"Message {n}", each, images) for n, each in enumerate(messages, 1)],
            [_tool(each) for each in _parsed("The tools", tools, list)] or None,
            _present(_plain("The chat_template_kwargs", variables)),
            tuple(images or ()),
        )
        if images and sum(each["content"].count(IMAGE) for each in conversation.messages) > len(
            images
        ):
            raise JaxModelsError("A text has U+FDD1, which isn't a character. Remove it.")
        return conversation

    def images_before(self, index: int) -> tuple[Any, ...]:
        """Those in the messages before this one."""
        return self.images[: sum(each["content"].count(IMAGE) for each in self.messages[:index])]


class _Arguments(dict[str, Any]):
    """Most templates take a call's arguments as a dict, but some print them or add them to text."""

    def __str__(self) -> str:
        return json.dumps(self, ensure_ascii=False)

    def __add__(self, text: str) -> str:
        return str(self) + text

    def __radd__(self, text: str) -> str:
        return text + str(self)


def tool_call(name: Any, arguments: Any, id: Any = None) -> dict[str, Any]:
    """A call in the form that transformers' templates take."""
    if not isinstance(name, str) or not name:
        raise JaxModelsError(f'A tool call needs a "name", not {_shown(name):.40}.')
    arguments = _parsed(f"The arguments of {name}", arguments, dict)
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return call if id is None else {"id": id, **call}


def function_of(tool: Mapping[str, Any]) -> Any:
    """A tool or a call is written either bare, or inside {"type": "function", "function": ...}."""
    return tool.get("function") or tool


def _message(name: str, given: Any, images: list[Any] | None) -> Message:
    """Its images are added to `images`. Without that list, they are refused."""
    if hasattr(given, "model_dump"):  # as the openai client returns them
        given = given.model_dump()
    message = _present(given) if isinstance(given, Mapping) else {}
    if message.keys() == {"role", "content"} and {*map(type, message.values())} == {str}:
        return message
    for key, advice in _REFUSED_KEYS.items():
        if key in message and message[key] not in ([], ""):
            raise JaxModelsError(f"{name} has {key!r}, which isn't supported. {advice}")
    content = message.pop("content", None)
    message = _plain(name, message)
    calls = _parsed(f"{name}'s tool_calls", message.pop("tool_calls", None), list)
    reasoning = {_text(name, message.pop(key, "")) for key in REASONING_KEYS} - {""}
    if not isinstance(message.get("role"), str) or (content is None and not (calls or reasoning)):
        raise JaxModelsError(f'{name} needs a "role" and a "content": {_shown(given):.200}')
    if message.get("weight", 0) not in (0, 1):
        raise JaxModelsError(f"{name} has the weight {_shown(message['weight']):.40}. Use 0 or 1.")
    if len(reasoning) > 1:
        raise JaxModelsError(f'{name} has two texts as its reasoning. Keep "reasoning_content".')
    if (calls or reasoning) and message["role"] != "assistant":
        raise JaxModelsError(f'{name} has calls or reasoning, so its role must be "assistant".')
    if message["role"] == "assistant":
        images = None  # a model writes only text
    message["content"] = "" if content is None else _text(name, content, images)
    if calls:
        message["tool_calls"] = [_call(name, each) for each in calls]
    if reasoning:
        message |= dict.fromkeys(REASONING_KEYS, reasoning.pop())
    return message


def _text(name: str, content: Any, images: list[Any] | None = None) -> str:
    if isinstance(content, str):
        return str(content)
    if not isinstance(content, list | tuple):
        raise JaxModelsError(
            f"{name} needs a text as its content, not {_shown(content):.40}. "
            "Write data as JSON text."
        )
    text = ""
    for given in content:
        part = _present(given) if isinstance(given, Mapping) else {}
        if part.get("type") == "text" and isinstance(part.get("text"), str) and len(part) == 2:
            text += part["text"]
        elif part.get("type") in ("image", "image_url") and images is not None:
            images.append(_image(name, part))
            text += IMAGE
        else:
            also = "" if images is None else ' and {"type": "image", "path": "a.jpg"}'
            raise JaxModelsError(
                f"{name} has the part {_shown(given):.60}. With this model and role, it can "
                f'hold only parts like {{"type": "text", "text": "Hi"}}{also}.'
            )
    return text


def _image(name: str, part: dict[str, Any]) -> Any:
    """From a part as transformers writes it, or as the OpenAI API does."""
    if part["type"] == "image_url" and "image_url" in part:
        link = part.pop("image_url")
        part |= _present(link) if isinstance(link, Mapping) else {"url": link}
        if part.get("detail") == "auto":
            del part["detail"]
    keys = sorted(map(str, part.keys() - {"type"}))
    if len(keys) != 1 or keys[0] not in IMAGE_SOURCES:
        raise JaxModelsError(
            f"{name} has an image part with the keys {keys}. "
            f"It needs exactly one of {', '.join(IMAGE_SOURCES)}."
        )
    source = part[keys[0]]
    if not isinstance(source, str) or not (keys == ["base64"] or source.startswith("data:")):
        return source
    try:
        return {"bytes": base64.b64decode(source.rpartition(",")[2])}
    except ValueError as error:
        raise JaxModelsError(f"{name} has an image that isn't valid base64: {error}.") from None


def _call(name: str, call: Any) -> dict[str, Any]:
    function = function_of(call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or _present(function).keys() - _CALL_KEYS:
        raise JaxModelsError(
            f"{name} has the tool call {_shown(call):.60}, "
            'and needs a "name" and "arguments" in each.'
        )
    call = tool_call(function.get("name"), function.get("arguments"), call.get("id"))
    call["function"]["arguments"] = _Arguments(call["function"]["arguments"])
    return call


def _tool(tool: Any) -> dict[str, Any]:
    if inspect.isroutine(tool):
        from transformers.utils import get_json_schema

        try:
            return get_json_schema(tool)
        except Exception as error:  # it has an exception of its own for each lack
            raise JaxModelsError(f"The tool {tool.__name__} can't be described: {error}") from None
    function = function_of(tool) if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise JaxModelsError(
            f'A tool must be a function, or a JSON schema with a "name", not {_shown(tool):.60}.'
        )
    return _plain("A tool", tool)


def _parsed(name: str, value: Any, kind: type) -> Any:
    """A list or a dict, which tables and the OpenAI API often hold as JSON text."""
    if value is None or (isinstance(value, str) and not value.strip()):
        return kind()
    try:
        parsed = decode_json(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, Mapping if kind is dict else list | tuple):
        wanted = "an object" if kind is dict else "a list"
        raise JaxModelsError(f"{name} must be {wanted} or its JSON text, not {_shown(value):.60}.")
    return kind(parsed)


def _shown(value: Any) -> str:
    """As JSON, in which HTTP clients and data files write their messages."""
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError):
        return repr(value)


def _present(entries: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in entries.items() if value is not None}


def _plain(name: str, value: Any) -> Any:
    def convert(other: Any) -> Any:
        if isinstance(other, Mapping):
            return dict(other)
        return other.tolist() if hasattr(other, "tolist") else str(other)

    try:
        return json.loads(json.dumps(value, default=convert)) if value else value
    except (TypeError, ValueError, RecursionError) as error:
        raise JaxModelsError(f"{name} must hold only JSON values: {error}") from None
