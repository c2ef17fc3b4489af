"""The message that a scripted reply becomes."""

import re

import numpy as np
import pytest

import jaxmodels as jm
from tests.text.scripts import answered, ids_of, scripted, started
from tests.text.templates import (
    GEMMA,
    GRANITE,
    LLAMA,
    MISTRAL,
    OPENS,
    QWEN,
    TOOLS,
    assistant,
    call,
    result,
    tokenizer_for,
    user,
)

ROME = '{"name": "weather", "arguments": {"city": "Rome"}}'
BLUE = assistant("Blue.", reasoning_content="air")


def reply(tokenizer, text, messages=None, **options):
    return scripted(tokenizer, text, messages, **{"tools": TOOLS} | options)


def writing_calls_as(expression):
    return re.sub(r"'<tool_call>.*</tool_call>'", lambda _: expression, QWEN.template)


# Thoughts


@pytest.mark.parametrize(
    ("family", "template", "text"),
    [
        (QWEN, None, "<think>\nair\n</think>\n\nBlue.<|im_end|>"),
        (GEMMA, None, "<think>\nair\n</think>\n\nBlue.</turn>"),
        (QWEN, OPENS, "air\n</think>\n\nBlue.<|im_end|>"),
        (QWEN, OPENS, "<think>\nair</think>Blue.<|im_end|>"),
        (QWEN, OPENS.replace("think>", "thought>"), "air\n</thought>\n\nBlue.<|im_end|>"),
        (
            QWEN,
            QWEN.template.replace("<think>\\n", "Notes: ").replace(
                "\\n</think>", "\\nFinal answer:"
            ),
            "Notes: air\nFinal answer: Blue.<|im_end|>",
        ),
    ],
)
def test_a_thought_is_told_from_the_content(family, template, text):
    tokenizer = tokenizer_for(family, template)
    completion = scripted(tokenizer, text)
    assert completion.message == BLUE
    ids = completion.token_ids
    for given in (ids, ids[:-1], np.array(ids + ids)):
        assert jm.parse_reply(tokenizer, [user("Rome?")], given) == BLUE


def test_a_mark_that_is_spelled_in_other_tokens_is_text():
    tokenizer = tokenizer_for(QWEN, OPENS)
    ids = [id for text in ("a</th", "ink>b</think>c") for id in ids_of(tokenizer, text)]
    assert jm.parse_reply(tokenizer, [user("A")], ids) == assistant(
        "c", reasoning_content="a</think>b"
    )


def test_a_reply_that_is_cut_off_in_its_thought_has_no_content():
    completion = scripted(tokenizer_for(QWEN, OPENS), "Yes No Yes", max_new_tokens=1)
    assert completion.message == assistant("", reasoning_content="Yes")
    assert completion.reasoning_tokens == 1


@pytest.mark.parametrize("ids", ["Blue", [[1, 2]], [1.5], [-1], None])
def test_what_is_not_one_replys_ids_is_refused(ids):
    with pytest.raises(jm.JaxModelsError, match="token_ids must be"):
        jm.parse_reply(tokenizer_for(QWEN), [user("A")], ids)


@pytest.mark.parametrize(
    ("stop", "content"),
    [("Q:", "Grey."), ("\n", "Grey. Q: more"), ("ey", "Gr"), ("</think>", ""), ("salt", None)],
)
@pytest.mark.parametrize("has_response_template", [False, True])
def test_a_stop_string_counts_only_after_the_thought(stop, content, has_response_template):
    tokenizer = tokenizer_for(QWEN, OPENS)
    if has_response_template:
        tokenizer.response_template = RESPONSE_TEMPLATE
    text = "Q: salt\n</think>\n\nGrey. Q: more\nend<|im_end|>"
    completion = scripted(tokenizer, text, stop_strings=stop)
    expected = "Grey. Q: more\nend" if content is None else content
    assert completion.message == assistant(expected, reasoning_content="Q: salt")
    assert completion.stop_string == (None if content is None else stop)


def test_min_new_tokens_counts_from_the_end_of_the_thought():
    tokenizer = tokenizer_for(QWEN, OPENS)
    script, (seven, end) = ids_of(tokenizer, "a b c d</think>\n\n"), ids_of(tokenizer, "7</s>")
    sequence = started(tokenizer, min_new_tokens=3)

    def eager_to_end(allowed):
        return end if end in allowed else script.pop(0) if script else seven

    assert answered(sequence, eager_to_end).message == assistant("777", reasoning_content="a b c d")


@pytest.mark.parametrize("budget", [0, 4])
@pytest.mark.parametrize("closing", ["think>", "thought>"], ids=["a token", "text"])
def test_a_thought_is_closed_at_its_budget(budget, closing):
    tokenizer = tokenizer_for(QWEN, OPENS.replace("think>", closing))
    sequence = started(tokenizer, thinking_token_budget=budget, max_new_tokens=30)
    (seven,) = ids_of(tokenizer, "7")
    message = answered(sequence, lambda allowed: seven if seven in allowed else allowed[0]).message
    assert (message.get("reasoning_content", ""), set(message["content"])) == ("7" * budget, {"7"})


# Calls


@pytest.mark.parametrize("family", [LLAMA, MISTRAL, QWEN, GRANITE])
@pytest.mark.parametrize("count", [0, 1, 2])
def test_a_reply_gives_back_the_calls_that_the_template_writes(family, count):
    calls = [call(city='é</tool_call>"}', days=[1, None]), call()][:count]
    content = "Wait" if family.content_with_calls or not calls else ""
    completion = reply(tokenizer_for(family), family.answer(assistant(content, tool_calls=calls)))
    assert (completion.message["content"], completion.tool_calls) == (content, calls)


@pytest.mark.parametrize(
    "text",
    [
        '{"arguments":{"city":"Rome"},"name":"weather"}',
        '{\n  "name": "weather",\n  "parameters": {\n    "city": "R\\u006fme"\n  }\n}',
        '{"name": "weather", "arguments": "{\\"city\\": \\"Rome\\"}"}',
        f'{{"type": "function", "function": {ROME}}}',
        f"[{ROME}]",
    ],
)
def test_a_call_may_be_spelled_otherwise_than_its_template_spells_it(text):
    completion = reply(tokenizer_for(QWEN), f"<tool_call>{text}</tool_call></s>")
    assert completion.message == assistant("", tool_calls=[call(city="Rome")])


@pytest.mark.parametrize(
    ("family", "text"),
    [
        (QWEN, f"<tool_call>{ROME[:-1]}</tool_call>"),
        (QWEN, f"So <tool_call>{ROME[:-4]}"),
        (QWEN, '<tool_call>{"city": "Rome"}</tool_call>'),
        (QWEN, '<tool_call>{"name": "weather", "args": {"city": "Rome"}}</tool_call>'),
        (QWEN, '<tool_call>{"name": "weather", "arguments": {"a": NaN}}</tool_call>'),
        (QWEN, '<tool_call>{"name": "weather", "arguments": {"a": "\\ud800"}}</tool_call>'),
        (QWEN, '<tool_call>{"name": "weather", "arguments": {"a": ' + "[" * 1000),
        (QWEN, ROME),
        (LLAMA, '{"name": "Ann"}'),
        (LLAMA, f"{ROME} is how a call looks"),
        (LLAMA, f"{ROME}, for example, is a call"),
    ],
    ids=lambda value: str(value)[-30:] if isinstance(value, str) else "",
)
def test_what_is_not_a_whole_call_stays_in_the_content(family, text):
    assert reply(tokenizer_for(family), text + "</s>").message == assistant(text)


def test_a_call_that_is_only_thought_about_is_not_made():
    thought = f"<tool_call>{ROME}</tool_call>"
    completion = reply(tokenizer_for(QWEN), f"<think>{thought}</think>No</s>")
    assert completion.message == assistant("No", reasoning_content=thought)


def test_content_before_a_call_streams_once():
    text = f"\n</think>\n\nLet me look it up.\n<tool_call>\n{ROME}\n</tool_call></s>"
    expected = assistant("Let me look it up.", tool_calls=[call(city="Rome")])
    assert reply(tokenizer_for(QWEN, OPENS), text).message == expected


def test_a_call_can_be_begun_for_the_model_or_end_at_a_stop_string():
    tokenizer, expected = tokenizer_for(QWEN), [call(city="Rome")]
    begun = [user("Rome?"), assistant("<tool_call>" + ROME[:9])]
    assert reply(tokenizer, ROME[9:] + "</tool_call></s>", begun).tool_calls == expected
    stopped = reply(tokenizer, f"<tool_call>{ROME}</tool_call>No</s>", stop_strings="</tool_call>")
    assert stopped.message == assistant("", tool_calls=expected)


def test_a_calls_name_and_id_may_come_before_its_json():
    written = "'[CALLS]' + c.function.name + '[ID]' + c.id + '[ARGS]' + c.function.arguments|tojson"
    tokenizer = tokenizer_for(QWEN._replace(special=[*QWEN.special, "[CALLS]", "[ID]", "[ARGS]"]))
    tokenizer.chat_template = writing_calls_as(written)
    text = 'Wait[CALLS]weather[ID]abcde1234[ARGS]{"city": "Rome"}[CALLS]weather[ARGS]{}</s>'
    calls = [{"id": "abcde1234"} | call(city="Rome"), call()]
    assert reply(tokenizer, text).message == assistant("Wait", tool_calls=calls)


def test_a_template_may_name_a_call_only_in_its_id():
    written = "'<tool_call>' + c.id + '<args>' + c.function.arguments | tojson + '</tool_call>'"
    tokenizer = tokenizer_for(QWEN, writing_calls_as(written))
    text = '<tool_call>functions.weather:0<args>{"city": "Rome"}</tool_call>'
    for choice in ("auto", "required"):
        message = reply(tokenizer, text + "</s>", tool_choice=choice).message
        assert message["tool_calls"] == [{"id": "0"} | call(city="Rome")]
    assert text in tokenizer.decode(started(tokenizer, [user("A"), message, result("B")]).tokens)


NO_CALLS = re.sub(r"(?s)\{%- if m.tool_calls.*?endif %\}", "", GRANITE.template)
TOOLS_IN_SYSTEM = NO_CALLS.replace("if tools", "if false").replace(
    "m.content", "m.content ~ m.tools"
)


@pytest.mark.parametrize("template", [NO_CALLS, TOOLS_IN_SYSTEM], ids=["variable", "system"])
@pytest.mark.parametrize(
    "text",
    [f"<|call|>[{ROME}]", f"[{ROME}]", f"functools[{ROME}]", '<|call|>[weather(city="Rome")]'],
)
def test_a_template_that_writes_no_calls_has_them_read_after_its_token_for_calls(template, text):
    tokenizer = tokenizer_for(GRANITE, template)
    message = reply(tokenizer, text + "<|end|>").message
    assert message == assistant("", tool_calls=[call(city="Rome")])
    prompt = tokenizer.decode(
        started(tokenizer, [user("A"), message, result("B")], tools=TOOLS).tokens
    )
    assert '"parameters"' in prompt
    assert f"assistant<|/role|><|call|>[{ROME}]" in prompt


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "7", "7"),
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, '"a"', '"a"'),
        ({"type": "string"}, " a</p>\n b ", " a</p>\n b "),
        ({"type": "integer"}, "7.0", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "7", "7"),
        ({"enum": ["none", "low", None]}, "none", "none"),
        ({"enum": ["None", "low", None]}, "None", "None"),
        ({"enum": [1, 2]}, "1", 1),
        ({"$ref": "#/$defs/code"}, "7", "7"),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({}, "[1]", [1]),
    ],
)
def test_an_argument_gets_the_type_that_its_schema_gives(schema, written, value):
    template = writing_calls_as(
        "'<f=' + c.function.name + '>' }}{% for k, v in c.function.arguments.items() %}"
        "<p={{ k }}>{{ v }}</p>{% endfor %}{{ '</f>'"
    )
    parameters = {"properties": {"a": schema}, "$defs": {"code": {"type": "string"}}}
    tools = [{"name": "weather", "parameters": parameters}]
    text = f"<f=weather><p=a>{written}</p></f></s>"
    (made,) = reply(tokenizer_for(QWEN, template), text, tools=tools).tool_calls
    assert repr(made) == repr(call(a=value))


def test_json_arguments_get_their_schemas_types_too():
    properties = {"a": {"type": "integer"}, "b": {"type": "string"}}
    tools = [{"name": "weather", "parameters": {"properties": properties}}]
    text = '<tool_call>{"name": "weather", "arguments": {"a": "7", "b": 8}}</s>'
    assert reply(tokenizer_for(QWEN), text, tools=tools).tool_calls == [call(a=7, b="8")]


@pytest.mark.parametrize(
    "written",
    [
        "'<tool_call>' + c.function.name + '</tool_call>'",
        "'<tool_call>' + c.function.name + c.function.arguments | tojson | replace('<', '&lt;')",
    ],
    ids=["no arguments", "escaped"],
)
def test_tools_are_refused_if_their_calls_would_be_misread(written):
    tokenizer = tokenizer_for(QWEN, writing_calls_as(written))
    with pytest.raises(jm.JaxModelsError, match="response_template"):
        started(tokenizer, tools=TOOLS)
    with pytest.raises(jm.JaxModelsError, match="response_template"):
        jm.parse_reply(tokenizer, [user("A")], [5], TOOLS)


# Response templates

RESPONSE_TEMPLATE = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "thinking": {"open": "<think>", "close": "</think>"},
        "content": {},
        "score": {"open": "<score>", "close": "</score>", "content": "int"},
        "tool_calls": {
            "open": "<tool_call>",
            "close": "</tool_call>",
            "repeats": True,
            "content": "json",
            "transform": {
                "type": "function",
                "function": {"name": "weather", "arguments": "{content}"},
            },
        },
    },
}


@pytest.fixture
def templated():
    tokenizer = tokenizer_for(QWEN, OPENS)
    if not hasattr(tokenizer, "get_response_parser"):
        pytest.skip("this version of transformers has no response templates")
    tokenizer.response_template = RESPONSE_TEMPLATE
    return tokenizer


def test_a_response_template_is_used_and_its_texts_stream(templated):
    start = "air\n</think>\n\nBlue."
    text = start + '<score>7</score><tool_call>{"city": "Rome"}</tool_call><|im_end|>'
    assert reply(templated, text).message == BLUE | {"score": 7, "tool_calls": [call(city="Rome")]}
    sequence = started(templated)
    for id in ids_of(templated, start):
        sequence.append(id)
    assert "".join(piece.text for piece in sequence.take_update().pieces) == "airBlue."


def test_what_does_not_fit_a_response_template_stays_in_the_content(templated):
    content = "Blue. <tool_call>{</tool_call> So"
    assert reply(templated, f"air</think>{content}</s>").message == BLUE | {"content": content}
