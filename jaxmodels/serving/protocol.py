"""The bodies of requests. A field that isn't here is refused, since it might change the result."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator
from pydantic_core import PydanticCustomError

from jaxmodels.engine.options import MOST_BEAMS, MOST_BIASES, MOST_TOP_LOGPROBS
from jaxmodels.errors import Json, JsonObject
from jaxmodels.text.conversation import CACHE_HINTS

MAX_BODY_BYTES = 16 * 2**20

T = TypeVar("T")
# Otherwise pydantic would describe every bad item, which takes gigabytes for a few megabytes.
ListOf = Annotated[list[T], Field(fail_fast=True)]
BodyT = TypeVar("BodyT", bound="Strict")
Count = Annotated[int, Field(ge=0, lt=2**31)]
TopCount = Annotated[int, Field(ge=0, le=MOST_TOP_LOGPROBS)]
StopString = Annotated[str, Field(min_length=1, max_length=1000)]
StopStrings = Annotated[ListOf[StopString], Field(max_length=32)]
ToolName = Annotated[str, Field(pattern=r"^[\w.-]{1,128}$")]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
_Bias = Annotated[float, Field(ge=-100, le=100)]


def at_most(limit: int) -> BeforeValidator:
    """For an object's entries. pydantic's own limit comes after it has described each bad one."""

    def check(given: object) -> object:
        if isinstance(given, dict) and len(given) > limit:
            raise PydanticCustomError("too_many", f"It has over {limit:,} entries")
        return given

    return BeforeValidator(check)


class Strict(BaseModel):
    """A field that is null counts as absent."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)
    ignored: ClassVar[tuple[str, ...]] = ()  # fields that can't change a reply
    off_values: ClassVar[Mapping[str, Json]] = {}  # those that are taken only with these values

    @model_validator(mode="before")
    @classmethod
    def _keep_one_unknown_field(cls, given: object) -> object:
        """One is enough to refuse, and pydantic would describe them all."""
        if not isinstance(given, dict):
            return given
        known = {field.alias or name for name, field in cls.model_fields.items()}
        harmless = {*cls.ignored, *CACHE_HINTS} - known
        given = {
            name: value
            for name, value in given.items()
            if value is not None and name not in harmless and value != cls.off_values.get(name)
        }
        first_unknown = next((name for name in given if name not in known), None)
        return {name: given[name] for name in given if name in known or name == first_unknown}


class Body(Strict):
    # These are for a provider's own bookkeeping or speed.
    ignored: ClassVar[tuple[str, ...]] = (
        *("user", "metadata", "store", "service_tier", "prediction", "safety_identifier"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
    )
    model: str | None = None


class StreamOptions(Strict):
    include_usage: bool = False
    include_obfuscation: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(Strict):
    name: Annotated[str, Field(max_length=200)] = ""
    description: Annotated[str, Field(max_length=10_000)] | None = None
    strict: bool | None = None  # replies always follow the schema, so this changes nothing
    definition: JsonObject = Field(alias="schema")


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class SampledBody(Body):
    """What every API for generation takes. Most is beyond theirs, under other servers' names."""

    stream: bool = False
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = None
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=1e-3, le=1e3)
    logit_bias: Annotated[dict[_TokenId, _Bias], at_most(MOST_BIASES)] = {}
    min_tokens: Count | None = None
    ignore_eos: bool = False
    prompt_lookup_num_tokens: int | None = Field(None, ge=0, le=1024)
    cache_salt: str | None = Field(None, min_length=1, max_length=1000)


class ChatSettings(Strict):
    """The same for every API that takes a conversation."""

    chat_template_kwargs: JsonObject = {}
    thinking_token_budget: Count | None = None


class GenerationBody(SampledBody):
    off_values = {"best_of": 1, "suffix": "", "modalities": ["text"], "verbosity": "medium"}
    n: int = Field(1, ge=1, le=128)
    num_beams: int | None = Field(None, ge=1, le=MOST_BEAMS)
    stream_options: StreamOptions | None = None
    stop: StopStrings | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop


class Function(Strict):
    name: ToolName
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class Tool(Strict):
    type: Literal["function"]
    function: Function


class ChatBody(GenerationBody, ChatSettings):
    messages: ListOf[JsonObject] = Field(min_length=1, max_length=10_000)
    max_tokens: int | None = Field(None, ge=1, lt=2**31)
    max_completion_tokens: int | None = Field(None, ge=1, lt=2**31)
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: ListOf[Tool] = Field([], max_length=128)
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None  # which goes without saying


class CappedChatBody(ChatBody):
    """For an API in which `max_tokens` is required, so that clients send it as a mere cap."""


class CompletionBody(GenerationBody):
    prompt: str | list[Json]  # a text or its ids, or a list of either
    max_tokens: Count = 16
    echo: bool = False
    logprobs: TopCount | None = None

    @property
    def prompts(self) -> list[Json]:
        return one_or_several(self.prompt)


class EmbeddingBody(Body):
    input: str | Annotated[list[Json], Field(min_length=1)]  # as a completion's prompt
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)


class TokenizeBody(Body):
    prompt: str | None = None
    add_special_tokens: bool = True  # for a prompt. A template writes its own
    messages: Annotated[ListOf[JsonObject], Field(min_length=1, max_length=10_000)] | None = None
    tools: ListOf[Tool] = Field([], max_length=128)
    chat_template_kwargs: JsonObject = {}
    reasoning_effort: Effort | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    return_token_strs: bool = False

    def chat_body(self) -> ChatBody:
        shared = ChatBody.model_fields.keys() & TokenizeBody.model_fields.keys()
        return ChatBody(**{name: getattr(self, name) for name in shared})


class DetokenizeBody(Body):
    tokens: ListOf[Count]


class UnloadAdapterBody(Strict):
    lora_name: str = Field(pattern=r"^[\w./:@+-]{1,200}$")


class LoadAdapterBody(UnloadAdapterBody):
    lora_path: str | None = Field(None, max_length=1000)  # by default, the name


class Document(Strict):
    text: str


class RerankBody(Body):
    query: str
    documents: ListOf[str | Document] = Field(min_length=1, max_length=2048)
    top_n: Count = 0  # 0 for all
    return_documents: bool = True

    @property
    def texts(self) -> list[str]:
        return [doc if isinstance(doc, str) else doc.text for doc in self.documents]


def one_or_several(given: str | list[Json]) -> list[Json]:
    """From a text, its token ids, or a list of either."""
    if isinstance(given, str):
        return [given]
    is_token_ids = not given or type(given[0]) is int
    return [given] if is_token_ids else given
