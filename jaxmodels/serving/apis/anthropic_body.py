"""The body of /v1/messages, and the chat request that it comes to."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

from pydantic import Field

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
    CappedChatBody,
    ChatBody,
    Count,
    Effort,
    ListOf,
    StopStrings,
    Strict,
    ToolName,
)


class _Block(Strict):
    # Here a cache's hint is kept, since the API counts cached tokens only for who has given one.
    cache_control: JsonObject | None = None


class _Text(_Block):
    ignored = ("citations", "parsed_output")
    type: Literal["text"]
    text: str


class _InlineSource(Strict):
    type: Literal["base64"]
    media_type: str
    data: str


class _LinkedSource(Strict):
    type: Literal["url"]
    url: str


class _Image(_Block):
    type: Literal["image"]
    source: _InlineSource | _LinkedSource = Field(discriminator="type")


class _Thinking(_Block):
    ignored = ("signature",)
    type: Literal["thinking"]
    thinking: str


class _RedactedThinking(_Block):
    """Another model's, which only that one could read."""

    ignored = ("data",)
    type: Literal["redacted_thinking"]


class _ToolUse(_Block):
    ignored = ("caller",)
    type: Literal["tool_use"]
    id: str
    name: str
    input: JsonObject


class _ToolResult(_Block):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | ListOf[Annotated[_Text | _Image, Field(discriminator="type")]] = ""
    is_error: bool = False


_AnyBlock = Annotated[
    _Text | _Image | _Thinking | _RedactedThinking | _ToolUse | _ToolResult,
    Field(discriminator="type"),
]


class _Message(Strict):
    role: Literal["user", "assistant", "system"]
    content: str | ListOf[_AnyBlock]


class _Tool(_Block):
    ignored = ("eager_input_streaming",)
    off_values = {"defer_loading": False, "allowed_callers": ["direct"], "input_examples": []}
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: JsonObject
    strict: bool | None = None


class _ToolChoice(Strict):
    type: Literal["auto", "any", "tool", "none"]
    name: ToolName | None = None
    disable_parallel_tool_use: bool = False


class _ThinkingOptions(Strict):
    ignored = ("display",)  # the whole thought is given
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None


class _OutputFormat(Strict):
    type: Literal["json_schema"]
    definition: JsonObject = Field(alias="schema")


class _OutputConfig(Strict):
    effort: Effort | None = None
    format: _OutputFormat | None = None


class _KeepThoughts(Strict):
    type: str = Field(pattern=r"^clear_thinking_\d+$")
    keep: Literal["all"]


class _ContextManagement(Strict):
    """Only edits that change nothing, which agents send unasked."""

    edits: ListOf[_KeepThoughts] = []


class CountTokensBody(TranslatedBody):
    ignored = (*TranslatedBody.ignored, "speed", "inference_geo")
    field_names: ClassVar[Mapping[str, str]] = {
        "stop": "stop_sequences",
        "response_format": "output_config",
        "reasoning_effort": "output_config",
    }

    messages: ListOf[_Message] = Field(min_length=1, max_length=10_000)
    max_tokens: int | None = None
    system: str | ListOf[_Text] = ""
    stop_sequences: StopStrings | None = None
    tools: ListOf[_Tool] = Field([], max_length=128)
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    thinking: _ThinkingOptions | None = None
    output_config: _OutputConfig = _OutputConfig()
    context_management: _ContextManagement | None = None
    cache_control: JsonObject | None = None

    @property
    def asks_for_caching(self) -> bool:
        contents = [self.system, self.tools, *(message.content for message in self.messages)]
        blocks = (
            block for content in contents if not isinstance(content, str) for block in content
        )
        return any(holder.cache_control is not None for holder in (self, *blocks))

    def chat_body(self) -> ChatBody:
        messages = Messages()
        if self.system:
            _add_message(messages, "system", self.system)
        for message in self.messages:
            _add_message(messages, message.role, message.content)
        format = self.output_config.format
        return self._chat_body(
            CappedChatBody,
            messages=messages.all(),
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            tools=[
                function_tool(t.name, t.description, t.input_schema, t.strict) for t in self.tools
            ],
            tool_choice=self._chat_tool_choice(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            response_format=format
            and {"type": "json_schema", "json_schema": {"schema": format.definition}},
            continue_final_message=self.messages[-1].role == "assistant",
            **self._thinking_fields(),
        )

    def _chat_tool_choice(self) -> object:
        choice = self.tool_choice
        if (choice.type == "tool") != (choice.name is not None):
            raise ApiError('A name goes with the type "tool".', "tool_choice")
        if choice.type == "tool":
            return {"type": "function", "function": {"name": choice.name}}
        return "required" if choice.type == "any" else choice.type

    def _thinking_fields(self) -> JsonObject:
        """Without `thinking`, the model thinks or doesn't, as its template has it."""
        thinking, effort = self.thinking, self.output_config.effort
        if thinking is None:
            return {"reasoning_effort": effort}
        if (thinking.type == "enabled") != (thinking.budget_tokens is not None):
            raise ApiError('budget_tokens goes with the type "enabled".', "thinking")
        if thinking.type == "disabled":
            return {"reasoning_effort": "none"}
        return {
            "reasoning_effort": effort,
            "thinking_token_budget": thinking.budget_tokens,
            "chat_template_kwargs": {"enable_thinking": True} | self.chat_template_kwargs,
        }


class MessagesBody(CountTokensBody):
    max_tokens: int = Field(ge=1, lt=2**31)


def _add_message(
    messages: Messages, role: str, content: str | ListOf[_AnyBlock] | ListOf[_Text]
) -> None:
    blocks = [_Text(type="text", text=content)] if isinstance(content, str) else content
    for block in blocks or [_Text(type="text", text="")]:
        match role, block:
            case "assistant", _Text(text=text):
                messages.add_to_answer("content", text)
            case "assistant", _Thinking(thinking=text):
                messages.add_to_answer("reasoning_content", text)
            case "assistant", _RedactedThinking():
                messages.add_to_answer("content", "")
            case "assistant", _ToolUse(id=id, name=name, input=arguments):
                messages.add_call(id, name, arguments)
            case "user" | "system", (_Text() | _Image()) as shown:
                messages.add(role, [_part(shown)])
            case "user", _ToolResult() as result:
                messages.add_result(result.tool_use_id, _result_parts(result))
            case _:
                raise ApiError(f"A message of the {role}'s can't hold a {block.type}.", "messages")


def _result_parts(result: _ToolResult) -> list[JsonObject]:
    """No template has a field for a failure, so the model is told in words."""
    content = result.content
    parts = [text_part(content)] if isinstance(content, str) else list(map(_part, content))
    return [text_part("Error:"), *parts] if result.is_error else parts


def _part(block: _Text | _Image) -> JsonObject:
    if isinstance(block, _Text):
        return text_part(block.text)
    source = block.source
    if isinstance(source, _LinkedSource):
        return image_part(source.url)
    return image_part(f"data:;base64,{source.data}")
