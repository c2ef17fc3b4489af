"""The bodies of requests. A field that isn't here is refused, since it might change the result."""

from typing import Annotated, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from jaxmodels.engine.options import MOST_TOP_LOGPROBS
from jaxmodels.errors import Json, JsonObject

MAX_BODY_BYTES = 16 * 2**20

BodyT = TypeVar("BodyT", bound="Body")
Count = Annotated[int, Field(ge=0, lt=2**31)]
TopCount = Annotated[int, Field(ge=0, le=MOST_TOP_LOGPROBS)]
StopString = Annotated[str, Field(min_length=1, max_length=1000)]

# These are for OpenAI's own bookkeeping or speed, and don't change a reply.
IGNORED_FIELDS = (
    *("user", "metadata", "store", "service_tier", "prediction"),
    *("safety_identifier", "prompt_cache_key", "prompt_cache_retention"),
)
# These aren't supported, except with the value that turns them off.
OFF_VALUES = {"logit_bias": {}, "best_of": 1, "suffix": "", "modalities": ["text"]}


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _keep_one_unknown_field(cls, given: object) -> object:
        """One is enough to refuse, and pydantic would describe them all."""
        if not isinstance(given, dict):
            return given
        known = {field.alias or name for name, field in cls.model_fields.items()}
        first_unknown = next((name for name in given if name not in known), None)
        return {name: given[name] for name in given if name in known or name == first_unknown}


class Body(_Strict):
    model: str | None = None


class StreamOptions(_Strict):
    include_usage: bool = False
    include_obfuscation: bool = False


class JsonSchema(_Strict):
    name: str = ""
    description: str | None = None
    strict: bool | None = None  # replies always follow the schema, so this changes nothing
    definition: JsonObject = Field(alias="schema")


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class GenerationBody(Body):
    n: int = Field(1, ge=1, le=128)
    stream: bool = False
    stream_options: StreamOptions | None = None
    seed: int | None = None
    stop: list[StopString] | None = Field(None, max_length=32)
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
    cache_salt: str | None = Field(None, min_length=1, max_length=1000)

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop


class Function(_Strict):
    name: str = Field(pattern=r"^[\w.-]{1,128}$")
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class Tool(_Strict):
    type: Literal["function"]
    function: Function


class ChatBody(GenerationBody):
    messages: list[JsonObject] = Field(min_length=1, max_length=10_000)
    max_tokens: int | None = Field(None, ge=1, lt=2**31)
    max_completion_tokens: int | None = Field(None, ge=1, lt=2**31)
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: list[Tool] = Field([], max_length=128)
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: JsonObject = {}


class CompletionBody(GenerationBody):
    prompt: str | list[Json]  # a text or its ids, or a list of either
    max_tokens: Count = 16
    echo: bool = False
    logprobs: TopCount | None = None

    @property
    def prompts(self) -> list[Json]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        is_token_ids = not self.prompt or type(self.prompt[0]) is int
        return [self.prompt] if is_token_ids else self.prompt


class EmbeddingBody(Body):
    input: str | Annotated[list[str], Field(min_length=1, max_length=2048)]
    encoding_format: Literal["float", "base64"] = "float"


class Document(_Strict):
    text: str


class RerankBody(Body):
    query: str
    documents: list[str | Document] = Field(min_length=1, max_length=2048)
    top_n: Count = 0  # 0 for all
    return_documents: bool = True

    @property
    def texts(self) -> list[str]:
        return [doc if isinstance(doc, str) else doc.text for doc in self.documents]
