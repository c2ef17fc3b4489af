"""Schemas, strict tools and required calls, each in the model's own format."""

from typing import Literal

import jsonschema
import pydantic
import pytest

import jaxmodels as jm
from tests.marks import slow
from tests.text.published import KINDS, call, tokenizer_of, tool, written
from tests.text.scripts import NotAllowed, random_reply, scripted, started
from tests.text.templates import FAMILIES, OPENS, QWEN, assistant, tokenizer_for

NAMES = [KINDS[1], *map(slow, KINDS[:1] + KINDS[2:])]
CITY = {"type": "string", "enum": ["Oslo", "Lima"]}
STOP = {
    "type": "object",
    "properties": {"at": CITY},
    "required": ["at"],
    "additionalProperties": False,
}
PARAMETERS = {
    "city": CITY,
    "days": {"type": "integer", "minimum": 1, "maximum": 9},
    "hot": {"type": "boolean"},
    "note": {"type": "string"},
    "stops": {"type": "array", "items": STOP, "maxItems": 2},
    "zip": {"type": "string", "pattern": r"^\d{3}$"},
}
TOOLS = [tool("weather", strict=True, **PARAMETERS), tool("now")]
VALID = call("weather", city="Oslo", days=3, hot=True, note="a <b>\nc", zip="007")
NO_THOUGHT = {"thinking_token_budget": 0}


def functions(calls):
    return [each["function"] for each in calls]


def with_end(tokenizer, answer, tools=TOOLS):
    text = written(tokenizer, answer, tools)
    return text and text + "</s>"


@pytest.mark.parametrize("name", NAMES)
def test_a_required_call_is_one_that_parses_with_arguments_that_fit(name):
    tokenizer, keys = tokenizer_of(name), set()
    # A random model would hardly find the end of a free text.
    tools = [tool("weather", **PARAMETERS | {"note": {"type": "string", "maxLength": 3}}), TOOLS[1]]
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in tools}
    for seed, choice in enumerate(["required"] * 3 + ["weather"] * 9):
        reply = random_reply(tokenizer, seed, tools=tools, tool_choice=choice, **NO_THOUGHT)
        (made,) = functions(reply.tool_calls)
        assert (choice in ("required", made["name"]), reply.message["content"]) == (True, "")
        jsonschema.validate(
            made["arguments"], schemas[made["name"]] | {"additionalProperties": False}
        )
        keys |= made["arguments"].keys()
    assert keys > {"city"}


@pytest.mark.parametrize("name", NAMES)
def test_a_strict_tool_allows_what_its_template_writes_and_no_other_arguments(name):
    tokenizer = tokenizer_of(name)
    answers = [
        assistant("Blue, or <b>grey</b>."),
        assistant("Blue.", reasoning_content='I might say <tool_call>{"city": "Rome"}'),
        assistant("", tool_calls=[VALID]),
        assistant("Wait.", reasoning_content="Hm", tool_calls=[VALID, call("now", extra="x")]),
    ]
    for answer in answers:
        if text := with_end(tokenizer, answer):
            free = scripted(tokenizer, text, tools=[tool("weather", **PARAMETERS), TOOLS[1]])
            assert scripted(tokenizer, text, tools=TOOLS).message == free.message
    for arguments in [
        {"city": "Rome"},
        {"city": "Oslo", "days": 0},
        {"days": 3},
        {"city": "Oslo", "a": 1},
    ]:
        text = with_end(tokenizer, assistant("", tool_calls=[call("weather", **arguments)]))
        with pytest.raises(NotAllowed):
            scripted(tokenizer, text, tools=TOOLS)


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen", "granite"])
def test_a_strict_tool_holds_with_tokens_that_span_the_formats_texts(name):
    family = FAMILIES[name]
    tokenizer = tokenizer_for(family)
    valid, invalid = (assistant("", tool_calls=[call("weather", city=c)]) for c in ("Oslo", "Rome"))
    completion = scripted(tokenizer, family.answer(valid), tools=TOOLS)
    assert functions(completion.tool_calls) == functions(valid["tool_calls"])
    assert scripted(tokenizer, family.answer(assistant("Yes")), tools=TOOLS).message == assistant(
        "Yes"
    )
    with pytest.raises(NotAllowed, match=r'"city": "$'):
        scripted(tokenizer, family.answer(invalid), tools=TOOLS)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("llama3_2", '<think>Hm</think>\n{"name": "weather", "parameters": {"city": "Oslo"}}'),
        ("llama3_2", "[A link](to) Oslo"),
        (
            "qwen3",
            '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>\n\nAnd\n'
            '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>',
        ),
        (
            "qwen3_coder_v2",
            "<tool_call>\n<function=now>\n<parameter=a-b>\nc\n</parameter>\n</function>\n</tool_call>",
        ),
        ("lfm2", '<|tool_call|>[weather(city="Oslo")]'),
        ("gptoss", "<|channel|>commentary<|message|>Wait"),
    ],
    ids=["thought", "bracket", "text between", "odd key", "python", "remark"],
)
def test_a_strict_tool_leaves_a_model_its_other_habits(name, text):
    tokenizer = tokenizer_of(name)
    free = scripted(tokenizer, text + "</s>", tools=[tool("weather", **PARAMETERS), TOOLS[1]])
    assert scripted(tokenizer, text + "</s>", tools=TOOLS).message == free.message
    if '"Oslo"' in text:
        with pytest.raises(NotAllowed):
            scripted(tokenizer, text.replace("Oslo", "Rome") + "</s>", tools=TOOLS)


def test_a_strict_tool_holds_under_a_header_in_the_models_own_order():
    tokenizer = tokenizer_of("gptoss")
    text = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>commentary"
    text += ' to=functions.weather <|constrain|>json<|message|>{"city": "Oslo"}<|call|>'
    made = scripted(tokenizer, text, tools=TOOLS).tool_calls
    assert functions(made) == functions([call("weather", city="Oslo")])
    with pytest.raises(NotAllowed):
        scripted(tokenizer, text.replace("Oslo", "Rome"), tools=TOOLS)


@pytest.mark.parametrize(
    ("template", "opening"), [(OPENS, ""), (QWEN.template, "<think>\n")], ids=["opens", "doesn't"]
)
@pytest.mark.parametrize("closing", ["think>", "thought>"], ids=["a token", "text"])
def test_a_thought_is_free_and_the_grammar_holds_after_it(template, opening, closing):
    tokenizer = tokenizer_for(QWEN, template.replace("think>", closing))
    thought = f"{opening}[2]? <tool_call>No\n</think>\n\n".replace("think>", closing)
    completion = scripted(tokenizer, thought + "[1]</s>", json_schema={"const": [1]})
    assert completion.message == assistant("[1]", reasoning_content="[2]? <tool_call>No")
    assert completion.text == "[1]"
    for options in ({"json_schema": {"const": [1]}}, {"tools": TOOLS, "tool_choice": "required"}):
        with pytest.raises(NotAllowed, match=r">\n\n$"):
            scripted(tokenizer, thought + "Blue</s>", **options)


def test_with_a_schema_and_tools_a_reply_is_either():
    tokenizer, options = tokenizer_for(QWEN), {"json_schema": {"const": [1]}, "tools": TOOLS}
    assert scripted(tokenizer, "[1]", **options).text == "[1]"
    assert scripted(tokenizer, QWEN.answer(assistant("", tool_calls=[VALID])), **options).tool_calls
    with pytest.raises(NotAllowed):
        scripted(tokenizer, "Blue", **options)


class Order(pydantic.BaseModel):
    sizes: set[Literal["S", "M", "L"]] = pydantic.Field(min_length=2)
    digits: set[pydantic.conint(ge=0, le=9)]
    stock: dict[Literal["red", "blue"], bool]


def test_pydantics_sets_and_dicts_with_literal_keys_are_followed():
    tokenizer, schema = tokenizer_for(FAMILIES["gemma"]), Order.model_json_schema()
    schema["additionalProperties"] = False
    texts = [random_reply(tokenizer, seed, json_schema=schema).text for seed in range(8)]
    orders = [Order.model_validate_json(text) for text in texts]
    assert any(order.stock for order in orders)


def test_a_keyword_that_the_models_syntax_cannot_follow_is_refused():
    tools = [tool("weather", strict=True, host={"type": "string", "format": "idn-hostname"})]
    with pytest.raises(jm.JaxModelsError, match="the format 'idn-hostname'"):
        started(tokenizer_of("qwen3_6"), tools=tools)
