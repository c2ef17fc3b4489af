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

    def _chat_body(self, **fields: object) -> ChatBody:
        """With the fields that every API has, and those of these that aren't None."""
        names = {*SampledBody.model_fields, *ChatSettings.model_fields}
        given = {name: value for name, value in fields.items() if value is not None}
        return validated(ChatBody, self.model_dump(include=names) | given)


class Messages:
    """Chat messages, gathered from an API in which one turn is several items or blocks."""

    def __init__(self, earlier: list[Message] | None = None) -> None:
        self.all = list(earlier or ())

    def add(self, role: str, content: str | list[JsonObject]) -> None:
        """Many templates take only one system message, and roles that take turns."""
        parts = [text_part(content)] if isinstance(content, str) else content
        if self.all and self.all[-1]["role"] == role:
            parts = self.all.pop()["content"] + parts
        self.all.append({"role": role, "content": joined_texts(parts)})

    def add_result(self, call_id: str, content: str | list[JsonObject]) -> None:
        parts = [text_part(content)] if isinstance(content, str) else content
        self.all.append({"role": "tool", "tool_call_id": call_id, "content": joined_texts(parts)})

    def add_to_answer(self, field: str, text: str) -> None:
        """Our own reply's texts already have the white space that was between them."""
        answer = self._answer()
        before = answer.get(field) or ""
        needs_space = before and text and not text[0].isspace()
        answer[field] = before + ("\n" if needs_space else "") + text

    def add_call(self, id: str, name: str, arguments: str | JsonObject) -> None:
        answer = self._answer()
        call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
        answer["tool_calls"] = [*answer.get("tool_calls", ()), call]

    def _answer(self) -> Message:
        if not self.all or self.all[-1]["role"] != "assistant":
            self.all.append({"role": "assistant", "content": ""})
        return self.all[-1]


def text_part(text: str) -> JsonObject:
    return {"type": "text", "text": text}


def image_part(url: str, detail: str | None = None) -> JsonObject:
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


def joined_texts(parts: list[JsonObject]) -> list[JsonObject]:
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
