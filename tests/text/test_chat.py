"""The prompt that a conversation becomes."""

import pytest

import jaxmodels as jm
from jaxmodels.engine.requests import RequestBuilder
from jaxmodels.text.chat import ChatEncoder
from jaxmodels.text.conversation import Conversation
from tests.common import byte_tokenizer
from tests.text.scripts import MODEL, scripted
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


def prompt(tokenizer, messages, **options):
    return RequestBuilder(MODEL, tokenizer).prepare([messages], options)[0].prompt.ids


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
    completion = scripted(tokenizer, " Yes</s>", messages)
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


def test_a_switch_for_thinking_is_accepted_by_a_template_that_has_none():
    tokenizer, variables = tokenizer_for(GEMMA), {"enable_thinking": False}
    expected = reference_prompt(tokenizer, [user("Hi")])
    assert prompt(tokenizer, [user("Hi")], chat_template_kwargs=variables) == expected


@pytest.mark.parametrize(
    ("name", "end"), [("llama", "<|eot|>"), ("mistral", "</s>"), ("qwen", "<|im_end|>")]
)
def test_a_prompt_knows_the_token_that_will_end_its_answer(name, end):
    tokenizer = tokenizer_for(FAMILIES[name])
    (request,) = RequestBuilder(MODEL, tokenizer).prepare([[user("Hi")]], {})
    assert tokenizer.convert_tokens_to_ids(end) in request.options.sampling.eos_ids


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
    assert encoder.format().end_ids == (end,)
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
        return tokenizer.convert_ids_to_tokens(*prompt.format.end_ids)

    assert (turn_end("Hi"), turn_end("Hi", other=True)) == ("<|usual|>", "<|other|>")
    with monkeypatch.context() as patch:
        patch.setattr("jaxmodels.text.probes.bind_source", None)  # so another probe would fail
        assert (turn_end("Bye"), turn_end("Bye", other=True)) == ("<|usual|>", "<|other|>")
    tokenizer.chat_template = tokenizer.chat_template.replace("if other", "if not other")
    assert turn_end("Hi") == "<|other|>"
