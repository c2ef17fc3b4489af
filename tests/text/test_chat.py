"""The prompt that a conversation becomes, and the message that a scripted reply becomes."""

import re

import pytest

import jaxmodels as jm
from jaxmodels.engine.requests import RequestBuilder
from jaxmodels.engine.sequence import Sequence
from jaxmodels.text.chat import ChatEncoder
from jaxmodels.text.conversation import Conversation
from tests.common import SIZES, byte_tokenizer
from tests.text.templates import (
    FAMILIES,
    GEMMA,
    GRANITE,
    LLAMA,
    MISTRAL,
    QWEN,
    TOOLS,
    assistant,
    call,
    closing_with_eos,
    reference_prompt,
    system,
    tokenizer_for,
    user,
)

MODEL = jm.LlamaForCausalLM(jm.LlamaConfig(**SIZES | {"vocab_size": 400}), rngs=None)
ROME = '{"name": "weather", "arguments": {"city": "Rome"}}'


def prompt(tokenizer, messages, **options):
    return RequestBuilder(MODEL, tokenizer).prepare([messages], options)[0].prompt.ids


def reply(tokenizer, text, messages=None, **options):
    """The completion of a model that writes `text`, whose last token is its EOS."""
    ids = tokenizer.encode("<s>" + text, add_special_tokens=False)[1:]
    options = {"tools": TOOLS, "eos_token_id": ids[-1], **options}
    (request,) = RequestBuilder(MODEL, tokenizer).prepare([messages or [user("Rome?")]], options)
    row = Sequence(request, tokenizer)
    for id in ids:
        if row.finish_reason is None:
            row.append(id)
    return row.completion()


@pytest.mark.parametrize("role", ["USER", "user.", "human"])
def test_a_role_that_the_template_only_copies_gives_a_warning(role):
    tokenizer, messages = tokenizer_for(QWEN), [{"role": role, "content": "Hi"}]
    with pytest.warns(UserWarning, match=f"doesn't name the role '{role}'"):
        assert prompt(tokenizer, messages) == reference_prompt(tokenizer, messages)


@pytest.mark.filterwarnings("error")
def test_a_role_that_the_template_names_gives_none():
    tokenizer, messages = tokenizer_for(QWEN), [{"role": "ipython", "content": "4"}]
    tokenizer.chat_template += "{% if messages[-1].role == 'ipython' %}So{% endif %}"
    assert prompt(tokenizer, messages) == reference_prompt(tokenizer, messages)


def test_tools_and_variables_reach_the_template():
    def weather(city: str):
        """Tell the weather.

        Args:
            city: Where.
        """

    for family, variables in [(QWEN, {"enable_thinking": False}), (GRANITE, {"documents": [{}]})]:
        tokenizer = tokenizer_for(family)
        assert prompt(
            tokenizer, [user("Hi")], tools=[weather], chat_template_kwargs=variables
        ) == reference_prompt(tokenizer, [user("Hi")], tools=[weather], **variables)


def test_a_template_for_tools_is_chosen_from_several():
    tokenizer = tokenizer_for(QWEN, {"default": GEMMA.template, "tool_use": QWEN.template})
    for tools in (None, TOOLS):
        expected = reference_prompt(tokenizer, [user("Hi")], tools=tools)
        assert prompt(tokenizer, [user("Hi")], tools=tools) == expected


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("start", ["It is", "It is "])
def test_a_last_answer_is_continued_as_in_transformers(name, start):
    tokenizer, messages = tokenizer_for(FAMILIES[name]), [user("Hi"), assistant(start)]
    continued = reference_prompt(tokenizer, messages, continue_final_message=True)
    assert prompt(tokenizer, messages) == continued
    answered = reference_prompt(tokenizer, messages)
    assert prompt(tokenizer, messages, continue_final_message=False) == answered
    asked = reference_prompt(tokenizer, messages[:1], continue_final_message=True)
    assert prompt(tokenizer, messages[:1], continue_final_message=True) == asked


def test_a_continued_answer_keeps_its_system_text_and_its_next_space():
    tokenizer, messages = tokenizer_for(MISTRAL), [system("A"), user("B"), assistant("C")]
    assert tokenizer.decode(prompt(tokenizer, messages)) == "<s>[INST] A: B[/INST] C"
    completion = reply(tokenizer, " Yes</s>", messages)
    assert (completion.text, completion.message) == (" Yes", assistant("C Yes"))


@pytest.mark.parametrize(
    ("messages", "options", "reason"),
    [
        ([user("Hi")], {"tools": TOOLS}, "leaves out the tools"),
        ([user("Hi")], {"chat_template_kwargs": {"think": False}}, "no variable 'think'"),
        ([user("Hi")], {"chat_template_kwargs": "think"}, "must be an object"),
        ([user("Hi")], {"continue_final_message": "no"}, "True or False"),
        ([user("Hi")], {"tools": [len]}, "len can't be described"),
        ([user("A"), assistant("", tool_calls=[call()])], {}, "Add their results"),
        ([user("A"), assistant("B", tool_calls=[call()]), user("C")], {}, "leaves out the tool c"),
        ([user([{"type": "image_url", "image_url": {}}])], {}, "only parts like"),
        ("Hi", {"tools": TOOLS}, "isn't a list of messages, so tools"),
    ],
)
def test_what_the_model_would_not_see_is_refused(messages, options, reason):
    with pytest.raises(jm.JaxModelsError, match=reason):
        prompt(tokenizer_for(GEMMA), messages, **options)


def test_a_prompt_that_brings_its_bos_gets_no_second():
    tokenizer = tokenizer_for(LLAMA)
    assert prompt(tokenizer, "<s>Hi") == tokenizer.encode("Hi")
    tokenizer.backend_tokenizer.post_processor = None  # now both are the text's own
    assert prompt(tokenizer, "<s><s>Hi")[:2] == [tokenizer.bos_token_id] * 2


@pytest.mark.parametrize("family", [LLAMA, MISTRAL, QWEN, GRANITE])
@pytest.mark.parametrize("count", [0, 1, 2])
def test_a_reply_gives_back_the_calls_that_the_template_writes(family, count):
    calls = [call(city='é</tool_call>"}', days=[1, None]), call()][:count]
    content = "Wait" if family.content_with_calls or not calls else ""
    completion = reply(tokenizer_for(family), family.answer(assistant(content, tool_calls=calls)))
    assert completion.tool_calls == calls
    assert completion.message["content"].removeprefix("<think>\n\n</think>\n\n") == content


@pytest.mark.parametrize(
    ("family", "text"),
    [
        (QWEN, f"<tool_call>{ROME[:-1]}</tool_call>"),
        (QWEN, '<tool_call>{"city": "Rome"}</tool_call>'),
        (QWEN, '<tool_call>{"name": "weather", "args": {"city": "Rome"}}</tool_call>'),
        (QWEN, f"<think><tool_call>{ROME}</tool_call></think>No"),
        (QWEN, f"<think><tool_call>{ROME}</tool_call>"),
        (QWEN, ROME),
        (LLAMA, '{"name": "Ann"}'),
        (LLAMA, f"{ROME} is how a call looks"),
    ],
)
def test_what_is_not_a_whole_call_stays_in_the_content(family, text):
    completion = reply(tokenizer_for(family), text + "</s>")
    assert (completion.tool_calls, completion.message) == ([], assistant(text))


def test_a_call_can_be_begun_for_the_model_or_end_at_a_stop_string():
    tokenizer, expected = tokenizer_for(QWEN), [call(city="Rome")]
    begun = [user("Rome?"), assistant("<tool_call>" + ROME[:9])]
    assert reply(tokenizer, ROME[9:] + "</tool_call></s>", begun).tool_calls == expected
    stopped = reply(tokenizer, f"<tool_call>{ROME}</tool_call>No</s>", stop_strings="</tool_call>")
    assert stopped.message == assistant("", tool_calls=expected)


def test_a_calls_name_may_come_before_its_json():
    written = "'[CALLS]' + c.function.name + '[ARGS]' + c.function.arguments | tojson"
    template = re.sub(r"'<tool_call>.*</tool_call>'", written, QWEN.template)
    text = 'Wait[CALLS]weather[ARGS]{"city": "Rome"}[CALLS]weather[ARGS]{}[CALLS]weather[ARGS]{'
    assert reply(tokenizer_for(QWEN, template), text + "</s>").message == assistant(
        "Wait[CALLS]weather[ARGS]{", tool_calls=[call(city="Rome"), call()]
    )


def test_calls_that_are_not_json_need_a_response_template():
    template = QWEN.template.replace("c.function | tojson", "c.function.name")
    tokenizer, text = tokenizer_for(QWEN, template), "Wait<tool_call>weather</tool_call><|im_end|>"
    with pytest.raises(jm.JaxModelsError, match="response_template"):
        prompt(tokenizer, [user("Hi")], tools=TOOLS)
    if not hasattr(tokenizer, "get_response_parser"):
        pytest.skip("this version of transformers has no response templates")
    calls = {"open": "<tool_call>", "close": "</tool_call>", "repeats": True}
    calls["transform"] = {"type": "function", "function": {"name": "{content}", "arguments": {}}}
    fields = {"content": {}, "tool_calls": calls}
    tokenizer.response_template = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    assert reply(tokenizer, text).message == assistant("Wait", tool_calls=[call()])


@pytest.mark.parametrize(
    ("name", "end"), [("llama", "<|eot|>"), ("mistral", "</s>"), ("qwen", "<|im_end|>")]
)
def test_a_prompt_knows_the_token_that_will_end_its_answer(name, end):
    tokenizer = tokenizer_for(FAMILIES[name])
    (request,) = RequestBuilder(MODEL, tokenizer).prepare([[user("Hi")]], {})
    assert request.prompt.chat.turn_end == tokenizer.convert_tokens_to_ids(end)


@pytest.mark.parametrize("text", ["Yes", "<s>Yes", "Yes</s>", ""])
def test_a_prompt_gets_the_tokenizers_bos_and_not_its_eos(text):
    expected = tokenizer_for(LLAMA).encode(text.removeprefix("<s>"))
    assert prompt(closing_with_eos(tokenizer_for(LLAMA)), text) == expected


def test_a_token_that_also_closes_a_thought_does_not_end_the_turn():
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|part|>", "<|turn|>"]})
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}: "
        "{% if m.reasoning_content %}{{ m.reasoning_content }}<|part|>{% endif %}"
        "{{ m.content }}<|part|><|turn|>{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    encoder, end = ChatEncoder(tokenizer), tokenizer.convert_tokens_to_ids("<|turn|>")
    assert encoder.turn_end() == end
    (transcript,) = encoder.transcripts(Conversation.parse([user("Hi"), assistant("Yo")]), [1])
    assert transcript.ids[-1] == end


def test_the_end_of_a_turn_is_probed_once_for_a_template_and_its_variables(monkeypatch):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|usual|>", "<|other|>"]})
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.content }}{{ '<|other|>' if other else '<|usual|>' }}"
        "{% endfor %}"
    )

    def turn_end(text, **variables):
        prompt = ChatEncoder(tokenizer).prompt(Conversation.parse([user(text)], None, variables))
        return tokenizer.convert_ids_to_tokens(prompt.turn_end)

    assert (turn_end("Hi"), turn_end("Hi", other=True)) == ("<|usual|>", "<|other|>")
    with monkeypatch.context() as patch:
        patch.setattr("jaxmodels.text.probes.bind_source", None)  # so another probe would fail
        assert (turn_end("Bye"), turn_end("Bye", other=True)) == ("<|usual|>", "<|other|>")
    tokenizer.chat_template = tokenizer.chat_template.replace("if other", "if not other")
    assert turn_end("Hi") == "<|other|>"
