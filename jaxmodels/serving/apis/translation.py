"""What the bodies that become a `ChatBody` share."""

from collections.abc import Mapping
from itertools import groupby
from typing import ClassVar

from jaxmodels.errors import JsonObject
from jaxmodels.serving.parsing import validated
from jaxmodels.serving.protocol import ChatBody, ChatSettings, SampledBody
from jaxmodels.text.conversation import Message


class TranslatedBody(SampledBody, ChatSettings):
    # Its own name for each field of a `ChatBody` that an error may blame, where they differ.
    field_names: ClassVar[Mapping[str, str]]

    def _chat_body(self, body_class: type[ChatBody], **fields: object) -> ChatBody:
        """With the fields that every API has, and those of these that aren't None."""
        names = {*SampledBody.model_fields, *ChatSettings.model_fields}
        given = {name: value for name, value in fields.items() if value is not None}
        return validated(body_class, self.model_dump(include=names) | given)


class Messages:
    """Chat messages, gathered from an API in which one turn is several items or blocks."""

    def __init__(self, earlier: list[Message] | None = None) -> None:
        self._earlier = earlier or []
        self._new: list[Message] = []  # whose contents and thoughts are lists, joined at the end

    def all(self) -> list[Message]:
        return [*self._earlier, *map(_joined, self._new)]

    def add(self, role: str, content: str | list[JsonObject]) -> None:
        """Many templates take only one system message, and roles that take turns."""
        self._last(role)["content"] += _parts(content)

    def add_result(self, call_id: str, content: str | list[JsonObject]) -> None:
        self._new.append({"role": "tool", "tool_call_id": call_id, "content": _parts(content)})

    def add_to_answer(self, field: str, text: str) -> None:
        """Our own reply's texts already have the white space that was between them."""
        texts = self._last("assistant").setdefault(field, [])
        if text:
            texts.append("\n" + text if texts and not text[0].isspace() else text)

    def add_call(self, id: str, name: str, arguments: str | JsonObject) -> None:
        call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._last("assistant").setdefault("tool_calls", []).append(call)

    def _last(self, role: str) -> Message:
        if not self._new or self._new[-1]["role"] != role:
            self._new.append({"role": role, "content": []})
        return self._new[-1]


def _parts(content: str | list[JsonObject]) -> list[JsonObject]:
    return [text_part(content)] if isinstance(content, str) else content


def _joined(message: Message) -> Message:
    if message["role"] != "assistant":
        return message | {"content": _joined_texts(message["content"])}
    fields = message.keys() & {"content", "reasoning_content"}
    return message | {field: "".join(message[field]) for field in fields}


def text_part(text: str) -> JsonObject:
    return {"type": "text", "text": text}


def image_part(url: str, detail: str | None = None) -> JsonObject:
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


def _joined_texts(parts: list[JsonObject]) -> list[JsonObject]:
    """Texts that follow each other are paragraphs, whatever the template does with parts."""
    joined: list[JsonObject] = []
    for is_text, run in groupby(parts, lambda part: part["type"] == "text"):
        group = list(run)
        joined += [text_part("\n".join(part["text"] for part in group))] if is_text else group
    return joined


def function_tool(
    name: str, description: str | None, parameters: JsonObject | None, strict: bool | None
) -> JsonObject:
    fields = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": fields}
