"""The bodies of requests. A field that isn't here is refused, since it might change the result."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from jaxmodels.errors import decode_json
from jaxmodels.inference.options import MOST_TOP_LOGPROBS
from jaxmodels.serving.errors import ApiError

B = TypeVar("B", bound="Body")
Count = Annotated[int, Field(ge=0, lt=2**31)]
TopCount = Annotated[int, Field(ge=0, le=MOST_TOP_LOGPROBS)]
Stop = Annotated[str, Field(min_length=1, max_length=1000)]

# These are for OpenAI's own bookkeeping or speed, and don't change a reply.
_WITHOUT_EFFECT = (
    *("user", "metadata", "store", "service_tier", "prediction"),
    *("safety_identifier", "prompt_cache_key", "prompt_cache_retention"),
)
# These aren't supported, except with the value that turns them off.
_OFF = {"logit_bias": {}, "best_of": 1, "suffix": "", "modalities": ["text"]}


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class Body(_Strict):
    model: str | None = None


class StreamOptions(_Strict):
    include_usage: bool = False
    include_obfuscation: bool = False


class JsonSchema(_Strict):
    name: str = ""
    description: str | None = None
    strict: bool | None = None  # it always is
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class GenerationBody(Body):
    n: int = Field(1, ge=1, le=128)
    stream: bool = False
    stream_options: StreamOptions | None = None
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=32)] = []
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    response_format: ResponseFormat = ResponseFormat(type="text")
    # Beyond OpenAI's API, under the names that other servers use.
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=1e-3, le=1e3)
    min_tokens: Count | None = None
    ignore_eos: bool = False
    prompt_lookup_num_tokens: int | None = Field(None, ge=0, le=1024)


class Function(_Strict):
    name: str = Field(pattern=r"^[\w.-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(_Strict):
    type: Literal["function"]
    function: Function


class ChatBody(GenerationBody):
    messages: list[dict[str, Any]] = Field(min_length=1, max_length=10_000)
    max_tokens: int | None = Field(None, ge=1, lt=2**31)
    max_completion_tokens: int | None = Field(None, ge=1, lt=2**31)
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: list[Tool] = Field([], max_length=128)
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}


class CompletionBody(GenerationBody):
    prompt: str | list[Any]  # a text or its ids, or a list of either
    max_tokens: Count = 16
    echo: bool = False
    logprobs: TopCount | None = None

    @property
    def prompts(self) -> list[Any]:
        if isinstance(self.prompt, str) or all(type(each) is int for each in self.prompt[:1]):
            return [self.prompt]
        return self.prompt


class EmbeddingBody(Body):
    input: str | Annotated[list[str], Field(min_length=1, max_length=2048)]
    encoding_format: Literal["float", "base64"] = "float"


def parse_body(cls: type[B], data: bytes) -> B:
    """A field that is null counts as absent."""
    try:
        fields = decode_json(data)
    except ValueError as error:
        raise ApiError(f"The body isn't valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ApiError("The body must be a JSON object.")
    given = {
        name: value
        for name, value in fields.items()
        if value is not None and name not in _WITHOUT_EFFECT and value != _OFF.get(name)
    }
    try:
        return cls.model_validate(given)
    except ValidationError as error:
        # Of a union's complaints, the one that got furthest says the most.
        problems = error.errors(include_input=False)
        own = [each for each in problems if each["loc"][:1] == problems[0]["loc"][:1]]
        problem = max(own, key=lambda each: len(each["loc"]))
        field = str(problem["loc"][0])[:100] if problem["loc"] else None
        inner = "".join(f"{part!s:.100}: " for part in problem["loc"][1:][-1:])
        is_unknown = problem["type"] == "extra_forbidden"
        reason = "This server doesn't support it" if is_unknown else problem["msg"]
        raise ApiError(f"{inner}{reason}.", field) from None
