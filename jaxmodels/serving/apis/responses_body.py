"""The body of /v1/responses, and the chat request that it comes to."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

from pydantic import Field, field_validator

from jaxmodels.errors import JsonObject
from jaxmodels.serving.apis.translation import (
    Messages,
    TranslatedBody,
    function_tool,
    image_part,
    text_part,
)
from jaxmodels.serving.errors import ApiError
from jaxmodels.serving.protocol import (
    ChatBody,
    Effort,
    JsonSchema,
    ListOf,
    Strict,
    ToolName,
    at_most,
)
from jaxmodels.text.conversation import Message

_MetadataKey = Annotated[str, Field(max_length=64)]
_MetadataValue = Annotated[str, Field(max_length=512)]


class _Text(Strict):
    ignored = ("annotations", "logprobs", "parsed")
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


class _Image(Strict):
    type: Literal["input_image"]
    image_url: str
    detail: str = "auto"


_Content = str | ListOf[Annotated[_Text | _Image, Field(discriminator="type")]]


class _Item(Strict):
    ignored: ClassVar[tuple[str, ...]] = (
        "id",
        "status",
        "phase",
        "caller",
        "parsed_arguments",
        "encrypted_content",
    )


class _MessageItem(_Item):
    type: Literal["message"]
    role: Literal["user", "assistant", "system", "developer"]
    content: _Content


class _ReasoningItem(_Item):
    type: Literal["reasoning"]
    content: ListOf[_Text] = []
    summary: ListOf[_Text] = []


class _CallItem(_Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class _ResultItem(_Item):
    ignored = (*_Item.ignored, "name")
    type: Literal["function_call_output"]
    call_id: str
    output: _Content


_AnyItem = Annotated[
    _MessageItem | _ReasoningItem | _CallItem | _ResultItem, Field(discriminator="type")
]


class _Tool(Strict):
    off_values = {"defer_loading": False, "allowed_callers": ["direct"]}
    type: Literal["function"]
    name: ToolName
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class _NamedTool(Strict):
    type: Literal["function"]
    name: ToolName


class _PlainFormat(Strict):
    type: Literal["text", "json_object"]


class _SchemaFormat(JsonSchema):
    type: Literal["json_schema"]


class _TextOptions(Strict):
    off_values = {"verbosity": "medium"}
    format: _PlainFormat | _SchemaFormat = Field(
        default=_PlainFormat(type="text"), discriminator="type"
    )


class _Reasoning(Strict):
    ignored = ("summary", "generate_summary")  # the whole thought is given
    off_values = {"context": "auto", "mode": "standard"}
    effort: Effort | None = None


class ResponsesBody(TranslatedBody):
    ignored = (*TranslatedBody.ignored, "stream_options", "max_tool_calls", "client_metadata")
    off_values = {"background": False, "truncation": "disabled", "top_logprobs": 0}
    field_names: ClassVar[Mapping[str, str]] = {
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "response_format": "text",
        "reasoning_effort": "reasoning",
    }

    input: str | Annotated[ListOf[_AnyItem], Field(max_length=10_000)] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: int | None = Field(None, ge=1, lt=2**31)
    tools: ListOf[_Tool] = Field([], max_length=128)
    tool_choice: Literal["auto", "none", "required"] | _NamedTool = "auto"
    parallel_tool_calls: bool = True
    text: _TextOptions = _TextOptions()
    reasoning: _Reasoning = _Reasoning()
    include: ListOf[Literal["reasoning.encrypted_content"]] = []  # a thought comes back as text
    store: bool = True
    metadata: Annotated[dict[_MetadataKey, _MetadataValue], at_most(16)] = {}

    @field_validator("input", mode="before")
    @classmethod
    def _with_types(cls, items: object) -> object:
        """A message may leave its type out."""
        if not isinstance(items, list):
            return items
        return [{"type": "message"} | item if isinstance(item, dict) else item for item in items]

    def conversation(self, earlier: list[Message]) -> list[Message]:
        """With its input after those. The instructions hold for one response, so aren't here."""
        messages = Messages(earlier)
        if isinstance(self.input, str):
            messages.add("user", self.input)
        else:
            for item in self.input:
                _add_item(messages, item)
        return messages.all()

    def chat_body(self, conversation: list[Message]) -> ChatBody:
        opening = Messages()
        if self.instructions:
            opening.add("system", self.instructions)
        if conversation and conversation[0]["role"] == "system":
            opening.add("system", conversation[0]["content"])
            conversation = conversation[1:]

        tool_choice: object = self.tool_choice
        if isinstance(self.tool_choice, _NamedTool):
            tool_choice = {"type": "function", "function": {"name": self.tool_choice.name}}
        format = self.text.format
        schema = {"schema": format.definition} if isinstance(format, _SchemaFormat) else None
        return self._chat_body(
            ChatBody,
            messages=opening.all() + conversation,
            max_tokens=self.max_output_tokens,
            tools=[
                function_tool(t.name, t.description, t.parameters, t.strict) for t in self.tools
            ],
            tool_choice=tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            response_format={"type": format.type, "json_schema": schema},
            reasoning_effort=self.reasoning.effort,
        )


def _add_item(messages: Messages, item: _AnyItem) -> None:
    match item:
        case _MessageItem(role="assistant"):
            for part in _parts(item.content):
                if part["type"] != "text":
                    raise ApiError("A message of the assistant's can't hold a picture.", "input")
                messages.add_to_answer("content", part["text"])
        case _MessageItem():
            messages.add("user" if item.role == "user" else "system", _parts(item.content))
        case _ReasoningItem():
            for text in item.content or item.summary:
                messages.add_to_answer("reasoning_content", text.text)
        case _CallItem():
            messages.add_call(item.call_id, item.name, item.arguments)
        case _ResultItem():
            messages.add_result(item.call_id, _parts(item.output))


def _parts(content: _Content) -> list[JsonObject]:
    if isinstance(content, str):
        return [text_part(content)]
    return [
        text_part(part.text) if isinstance(part, _Text) else image_part(part.image_url, part.detail)
        for part in content
    ]
