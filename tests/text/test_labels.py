"""Which tokens of a conversation are learned, and after which others."""

import json
import random
from datetime import datetime
from itertools import groupby

import numpy as np
import pytest

import jaxmodels as jm
from jaxmodels.data.causal import CausalExamples
from jaxmodels.data.preferences import PreferenceExamples
from jaxmodels.engine.requests import RequestBuilder
from tests.common import SIZES, SMOL
from tests.text.templates import (
    FAMILIES,
    GEMMA,
    GRANITE,
    LLAMA,
    MISTRAL,
    QWEN,
    TOOLS,
    WORDS,
    assistant,
    call,
    closing_with_eos,
    reference_prompt,
    result,
    spelled,
    system,
    tokenizer_for,
    user,
)

CONFIG = jm.LlamaConfig(**SIZES | {"vocab_size": 49152, "max_position_embeddings": 2048})
MODEL = jm.LlamaForCausalLM(CONFIG, rngs=None)
CHAT = [system("Say Yes"), user("Yes"), assistant("Yes"), user("No"), assistant("No")]
HI = [user("Hi"), assistant("Yes")]


def encode(tokenizer, row, max_length=None):
    examples = PreferenceExamples if "chosen" in row else CausalExamples
    return examples(MODEL, tokenizer, max_length).encode(row)


def turns_in(examples, prefix=""):
    """For each stretch of learned tokens, the ids before it and its own."""
    for example in examples:
        ids, labels = (example[prefix + name].tolist() for name in ("input_ids", "labels"))
        for is_learned, places in groupby(range(len(ids)), lambda i: labels[i] != -100):  # noqa: B023
            if is_learned:
                start, *rest = places
                turn = slice(start, start + len(rest) + 1)
                assert labels[turn] == ids[turn]
                yield ids[:start], ids[turn]


def learned(tokenizer, row, prefix="", **options):
    turns = turns_in(encode(tokenizer, row, **options), prefix)
    return [spelled(tokenizer, ids) for _, ids in turns]


def random_conversation(rng, family):
    """Every role draws on the same few words, so that no text tells whose it is."""

    def text():
        words = [rng.choice(WORDS[:9]), *rng.choices(WORDS, k=rng.randrange(4))]
        return "".join(rng.sample(words, len(words)))

    def answer(content, **more):
        if family is QWEN and rng.random() < 0.5:
            more["reasoning_content"] = text()
        return assistant(content, **more, **rng.choice([{}, {}, {}, {"weight": 0}, {"weight": 1}]))

    messages = [system(text())] * rng.randrange(2)
    tools = TOOLS if family.tools and rng.random() < 0.6 else None
    for _ in range(rng.randint(1, 3)):
        messages.append(user(text()))
        while tools and rng.random() < 0.4:
            calls = [call(city=text()) for _ in range(rng.randint(1, 2))]
            content = rng.choice(["", text()]) if family.content_with_calls else ""
            messages += [answer(content, tool_calls=calls), *(result(text()) for _ in calls)]
        messages.append(answer(text()))
    messages[-1].pop("weight", None)
    return messages + [user(text())] * (rng.random() < 0.2), tools


def check_random_conversations(family, tokenizer, count):
    rng, maker = random.Random(0), CausalExamples(MODEL, tokenizer, 2048)
    requests = RequestBuilder(MODEL, tokenizer)
    for _ in range(count):
        messages, tools = random_conversation(rng, family)
        turns = list(turns_in(maker.encode({"messages": messages, "tools": tools})))
        answers = [
            i for i, m in enumerate(messages) if m["role"] == "assistant" and m.get("weight", 1)
        ]
        for index, (context, ids) in zip(answers, turns, strict=True):
            assert spelled(tokenizer, ids) == family.answer(messages[index])
            assert context == reference_prompt(tokenizer, messages[:index], tools=tools)
        assert context == requests.prepare([messages[:index]], {"tools": tools})[0].prompt.ids


@pytest.mark.parametrize("name", FAMILIES)
def test_exactly_the_answers_are_learned_each_after_the_prompt_that_chat_builds(name):
    check_random_conversations(FAMILIES[name], tokenizer_for(FAMILIES[name]), 150)


@pytest.mark.slow
@pytest.mark.hub
def test_smollm2_learns_exactly_its_answers_in_the_tokens_that_transformers_gives():
    tokenizer = jm.load_tokenizer(SMOL)
    family = GEMMA._replace(answer=lambda message: message["content"] + "<|im_end|>")
    maker = CausalExamples(MODEL, tokenizer, None)
    (example,) = maker.encode({"messages": CHAT})
    assert example["input_ids"].tolist() == tokenizer.apply_chat_template(CHAT)["input_ids"]
    check_random_conversations(family, tokenizer, 100)
    with pytest.raises(jm.JaxModelsError, match="leaves out the tools"):
        maker.encode({"messages": CHAT, "tools": TOOLS})


@pytest.mark.parametrize(
    ("family", "count"), [(LLAMA, 1), (GEMMA, 1), (GRANITE, 1), (MISTRAL, 2), (QWEN, 2)]
)
def test_a_chat_is_one_example_unless_the_template_rewrites_its_past(family, count):
    tokenizer = tokenizer_for(family)
    examples = encode(tokenizer, {"messages": CHAT})
    assert len(examples) == count
    if family is not MISTRAL:  # whose whole text has lost the system message
        whole = tokenizer.apply_chat_template(CHAT)["input_ids"]
        assert examples[-1]["input_ids"].tolist() == whole


@pytest.mark.parametrize("content", [{}, {"content": None}, {"content": ""}, {"content": "Wait"}])
@pytest.mark.parametrize(
    "made",
    [
        call(city="Rome"),
        {"name": "weather", "arguments": {"city": "Rome"}},
        {"id": "1", "function": {"name": "weather", "arguments": '{"city": "Rome"}'}},
    ],
)
def test_a_call_is_learned_in_any_spelling_and_its_result_is_not(content, made):
    calling = {"role": "assistant", "tool_calls": [made], **content}
    messages = [user("Rome?"), calling, result("Sun"), assistant("Sun", tool_calls=None)]
    said = content.get("content") or ""
    assert learned(tokenizer_for(GRANITE), {"messages": messages, "tools": json.dumps(TOOLS)}) == [
        said + '<|call|>[{"name": "weather", "arguments": {"city": "Rome"}}]<|end|>',
        "Sun<|end|>",
    ]


@pytest.mark.parametrize("written", ["arguments", "'' + arguments", "arguments + ''"])
def test_a_template_that_takes_arguments_as_text_gets_their_json(written):
    written = written.replace("arguments", "c.function.arguments")
    template = QWEN.template.replace(
        "c.function | tojson", "c.function.name }}{{ " + written + "}}{{ ''"
    )
    row = {"messages": [user("A"), assistant("", tool_calls=[call(hot=True)])]}
    (turn,) = learned(tokenizer_for(QWEN, template), row)
    assert '<tool_call>\nweather{"hot": true}\n</tool_call>' in turn


def test_parts_of_text_are_joined_by_a_newline():
    parts = [{"type": "text", "text": "Y", "image": None}, {"type": "text", "text": "es"}]
    rows = [{"messages": [user(text), assistant(text)]} for text in (parts, "Y\nes")]
    np.testing.assert_equal(*(encode(tokenizer_for(GEMMA), row) for row in rows))


def test_the_template_gets_a_rows_variables():
    tokenizer = tokenizer_for(QWEN)
    row = {"messages": HI, "chat_template_kwargs": {"enable_thinking": False}}
    ((context, ids),) = turns_in(encode(tokenizer, row))
    assert context == reference_prompt(tokenizer, HI[:1], enable_thinking=False)
    assert spelled(tokenizer, ids) == "Yes<|im_end|>"


@pytest.mark.parametrize(
    "answer",
    [
        assistant("Yes", reasoning_content="Hm"),
        assistant("Yes", thinking="Hm"),
        assistant("<think>\nHm\n</think>\n\nYes"),
    ],
)
def test_reasoning_is_learned_in_every_turn_though_later_prompts_forget_it(answer):
    row = {"messages": [user("A"), answer, user("B"), answer]}
    assert learned(tokenizer_for(QWEN), row) == ["<think>\nHm\n</think>\n\nYes<|im_end|>"] * 2


def test_the_date_can_be_fixed_and_the_ends_of_turns_are_noted():
    tokenizer = tokenizer_for(LLAMA)
    maker = CausalExamples(MODEL, tokenizer, None)
    maker.now = datetime(2001, 2, 3)
    messages = [user("A"), assistant("", tool_calls=[call()]), result("B"), assistant("C")]
    (example,) = maker.encode({"messages": messages})
    assert "Today: 03 Feb 2001" in tokenizer.decode(example["input_ids"])
    assert maker.turn_ends == {*tokenizer.convert_tokens_to_ids(["<|eot|>", "<|eom|>"])}


def lines(message, prompt="assistant:", after=""):
    """A template with this text for each message `m`."""
    opening = "{% if add_generation_prompt %}" + prompt + "{% else %}" + after + "{% endif %}"
    return "{% for m in messages %}{{ m.role }}:" + message + "{% endfor %}" + opening


@pytest.mark.parametrize(
    ("template", "answer"),
    [
        (lines("{{ m.content }}<|end|>\n", after="</s>"), "{}<|end|>"),
        (lines("{{ m.content }}<|end|>", after="assistant:"), "{}<|end|>"),
        (lines(" {{ m.content }} </s>"), " {} </s>"),
        (lines(" {{ m.content }}</s>", prompt="assistant: "), "{}</s>"),
        (lines("{{ m.content }}</tool_call>\n"), "{}</tool_call>"),
        (lines("{{ m.content }}\n###\n"), "{}</s>"),
        (lines("{{ m.content | tojson(ensure_ascii=True) }}</s>"), '"{}"</s>'),
        (lines("{{ m.content }}</s>").replace("in messages", "in messages[-2:]"), "{}</s>"),
    ],
)
@pytest.mark.parametrize("spaces", ["bytes", "marked"])
def test_odd_templates_teach_each_answer_and_one_end(template, answer, spaces):
    tokenizer = tokenizer_for(GRANITE._replace(spaces=spaces), template)
    turns = list(turns_in(encode(tokenizer, {"messages": CHAT[1:]})))
    assert [spelled(tokenizer, ids) for _, ids in turns] == [*map(answer.format, ("Yes", "No"))]
    assert [ids for ids, _ in turns] == [reference_prompt(tokenizer, CHAT[1:n]) for n in (2, 4)]


@pytest.mark.parametrize(
    ("template", "row", "reason"),
    [
        (GEMMA, {"tools": TOOLS}, "leaves out the tools"),
        (GEMMA, [assistant("A", tool_calls=[call()])], "leaves out the tool calls of message 2"),
        (LLAMA, [assistant("A", tool_calls=[call()])], "leaves out the content of message 2"),
        (LLAMA, [assistant("A", reasoning="B")], "leaves out the reasoning of message 2"),
        (MISTRAL, [system("A"), assistant("B")], "leaves out the content of message 2"),
        (GEMMA, {"chat_template_kwargs": {"think": True}}, "no variable 'think'"),
        (GEMMA, {"chat_template_kwargs": {"messages": []}}, "no variable 'messages'"),
        (GEMMA, [user("A"), assistant("B")], "Take turns"),
        (GEMMA, [assistant("A", weight=0.5)], "weight 0.5"),
        (GEMMA, [assistant("A", weight=0)], "no answer to learn"),
        (GEMMA, [assistant("A"), user("B", weight=1)], "weight to message 3"),
        (GEMMA, [assistant("A", train=False)], "has 'train'"),
        (GEMMA, [assistant("A", function_call={"name": "f"})], "has 'function_call'"),
        (GEMMA, [assistant(" ")], "empty answer"),
        (GEMMA, [assistant([{"type": "image", "url": "a.png"}])], "only parts like"),
        (GEMMA, [assistant({"a": 1})], "as JSON text"),
        (GEMMA, [{"role": "model", "content": "A"}], "Message 2's role 'model'"),
        (GEMMA, [assistant("\udc80")], "bytes that aren't text"),
        (QWEN, [assistant("", tool_calls=[{"name": "f", "arguments": "{"}])], "arguments of f"),
        (QWEN, [assistant("", tool_calls=[{"name": "f", "args": {"a": 1}}])], "has the tool call"),
        (QWEN, {"tools": ["weather"]}, "A tool must be"),
        (
            QWEN,
            {
                "messages": [user("A"), assistant("B", reasoning_content="C")],
                "chat_template_kwargs": {"enable_thinking": False},
            },
            "could never write that turn",
        ),
        (lines("{{ m.content }}</s>", prompt="assistant: So"), {}, "could never write"),
        (lines("{{ messages[0].content }}{{ m.content }}</s>"), {}, "writes earlier messages"),
        ("{% if %}", {}, "can't be read"),
    ],
)
def test_what_cannot_be_learned_rightly_is_refused_with_the_reason(template, row, reason):
    is_text = isinstance(template, str)
    tokenizer = tokenizer_for(GRANITE, template) if is_text else tokenizer_for(template)
    row = {"messages": [user("Hi"), *row]} if isinstance(row, list) else {"messages": HI} | row
    with pytest.raises(jm.JaxModelsError, match=reason):
        encode(tokenizer, row)


@pytest.mark.parametrize(
    ("answer", "reply"),
    [
        (assistant("<think>\nair\n</think>\n\nBlue."), "air\n</think>\n\nBlue.</s>"),
        (assistant("Blue.", reasoning_content="air"), "air\n</think>\n\nBlue.</s>"),
        (assistant("Blue."), "\n</think>\n\nBlue.</s>"),
    ],
)
def test_a_thought_is_learned_though_the_template_opens_one_and_drops_them_all(answer, reply):
    template = lines("{{ m.content.split('</think>')[-1] }}</s>", prompt="assistant:<think>\n")
    tokenizer, messages = tokenizer_for(GRANITE, template), [user("A"), answer, user("B"), answer]
    turns = list(turns_in(encode(tokenizer, {"messages": messages})))
    assert [spelled(tokenizer, ids) for _, ids in turns] == [reply] * 2
    assert [ids for ids, _ in turns] == [reference_prompt(tokenizer, messages[:n]) for n in (1, 3)]


def long_chat(length, *, calls):
    if not calls:
        return [system("A")] + [
            role(f"Yes {n}") for n in range(length) for role in (user, assistant)
        ]
    rounds = [[assistant("", tool_calls=[call(n=n)]), result(f"No {n}")] for n in range(length)]
    return [user("A"), *(message for round in rounds for message in round), assistant("B")]


@pytest.mark.parametrize(
    ("family", "calls"), [(LLAMA, False), (GEMMA, False), (GRANITE, True), (MISTRAL, True)]
)
def test_a_chat_is_encoded_with_work_in_proportion_to_its_length(family, calls, monkeypatch):
    rendered = []  # every text that a template writes is checked
    monkeypatch.setattr(
        "jaxmodels.text.template.require_utf8", lambda _, t: rendered.append(len(t))
    )
    tokenizer, tools = tokenizer_for(family), TOOLS if calls else None

    def work(length):
        rendered.clear()
        messages = long_chat(length, calls=calls)
        (example,) = encode(tokenizer, {"messages": messages, "tools": tools}, max_length=2048)
        whole = tokenizer.apply_chat_template(messages, tools=tools)["input_ids"]
        assert example["input_ids"].tolist() == whole[:2048]
        return sum(rendered)

    work(1)  # the probes
    assert work(160) < 4.5 * work(40)


@pytest.mark.parametrize(
    "template",
    [
        lines(
            "{{ loop.index }}{{ m.content }}</s>", prompt="assistant:{{ messages | length + 1 }}"
        ),
        lines("{{ m.content }}{{ '!' if loop.index == 9 }}</s>"),
        lines("{{ m.content if loop.revindex < 8 or not loop.first }}</s>"),
    ],
    ids=["numbered", "one odd turn", "forgets its start"],
)
def test_a_long_chat_is_exact_where_excerpts_of_it_would_mislead(template):
    tokenizer, messages = tokenizer_for(GRANITE, template), long_chat(9, calls=False)
    turns = list(turns_in(encode(tokenizer, {"messages": messages})))
    prompts = [reference_prompt(tokenizer, messages[:n]) for n in range(2, len(messages), 2)]
    assert [ids for ids, _ in turns] == prompts


def test_turns_that_start_past_the_length_are_cut_with_the_row():
    maker = CausalExamples(MODEL, tokenizer_for(MISTRAL), 30)
    examples = maker.encode({"messages": [*CHAT[:3], user("x" * 40), assistant("No")]})
    assert (len(examples), maker.was_cut) == (1, True)
    with pytest.raises(jm.JaxModelsError, match="nothing to learn in its first 30 tokens"):
        maker.encode({"messages": [user("x" * 40), assistant("No")]})


@pytest.mark.parametrize("row", [{"text": "<s>Yes"}, {"prompt": "<s>Yes", "completion": "No"}])
def test_a_text_that_brings_its_bos_gets_no_second(row):
    tokenizer = tokenizer_for(LLAMA)
    assert encode(tokenizer, row)[0]["input_ids"].tolist().count(tokenizer.bos_token_id) == 1


@pytest.mark.parametrize(("prompt", "completion"), [("Y", "es"), ("No ", "Yes"), ("No", " Yes")])
def test_a_completion_follows_its_prompts_own_tokens_and_gains_no_space(prompt, completion):
    tokenizer = tokenizer_for(MISTRAL)
    ((context, ids),) = turns_in(encode(tokenizer, {"prompt": prompt, "completion": completion}))
    assert (context, spelled(tokenizer, ids)) == (tokenizer.encode(prompt), completion + "</s>")


@pytest.mark.parametrize(
    "row",
    [
        {"text": "Say Yes"},
        {"prompt": "Say", "completion": " Yes"},
        {"prompt": "Say", "chosen": " Yes", "rejected": " No"},
        {"chosen": "Say Yes", "rejected": "Say No"},
    ],
)
def test_a_post_processors_eos_comes_only_after_the_completion(row):
    tokenizer = closing_with_eos(tokenizer_for(GRANITE))
    (example,) = encode(tokenizer, row)
    assert example["input_ids"].tolist() == tokenizer.encode("Say Yes")
    assert learned(tokenizer, row)[0].endswith(" Yes</s>")


@pytest.mark.parametrize("key", ["messages", "chosen"])
@pytest.mark.parametrize("earlier", [[], HI])
def test_a_misspelt_role_is_refused_by_its_row_and_name(key, earlier):
    row = {key: [*earlier, user("No"), {"role": "assistent", "content": "No"}]}
    row |= {"rejected": HI} if key == "chosen" else {}
    reason = rf"Row 1: Message {len(earlier) + 2}'s role 'assistent'.*did you mean 'assistant'"
    with pytest.raises(jm.JaxModelsError, match=reason):
        jm.finetune(lambda abstract: MODEL, tokenizer_for(QWEN), [row])


def test_another_role_is_context_if_the_template_names_it_or_its_weight_is_zero():
    messages = [user("A"), {"role": "ipython", "content": "4"}, assistant("Yes")]
    naming = tokenizer_for(GRANITE, GRANITE.template + "{# 'ipython' #}")
    assert learned(naming, {"messages": messages}) == ["Yes<|end|>"]
    messages[1]["weight"] = 0
    assert learned(tokenizer_for(GRANITE), {"messages": messages}) == ["Yes<|end|>"]


def test_a_language_model_refuses_labels_that_it_would_not_learn():
    with pytest.raises(jm.JaxModelsError, match=r"has a label.*--drop-column label"):
        encode(tokenizer_for(LLAMA), {"text": "Yes", "label": 1})


def test_a_text_follows_split_special_tokens():
    tokenizer = tokenizer_for(LLAMA, split_special_tokens=True)
    (example,) = encode(tokenizer, {"text": "a<|eot|>b"})
    assert example["input_ids"].tolist() == [*tokenizer.encode("a<|eot|>b"), tokenizer.eos_token_id]


def test_tokenized_rows_keep_their_labels_and_lose_their_padding():
    tokenizer = tokenizer_for(LLAMA)
    row = {"input_ids": [0, 5, 6, 7], "labels": [0, -100, 6, 8], "attention_mask": [0, 1, 1, 1]}
    np.testing.assert_equal(
        encode(tokenizer, row), [{"input_ids": [5, 6, 7], "labels": [-100, 6, 8]}]
    )
    assert encode(tokenizer, {"input_ids": np.array([5, 6])})[0]["labels"].tolist() == [5, 6]
    for change, reason in [
        ({"labels": [1]}, "of one length"),
        ({"labels": [1, 2, 3, -1]}, "token id -1"),
        ({"labels": [-100] * 4}, "nothing to learn"),
        ({"input_ids": [[1], [2, 3]]}, "whole numbers"),
        ({"input_ids": [1.5, 2, 3, 4]}, "whole numbers"),
        ({"attention_mask": [1, 1, 2, 2]}, "only 0 and 1"),
    ]:
        with pytest.raises(jm.JaxModelsError, match=reason):
            encode(tokenizer, row | change)


@pytest.mark.parametrize(
    ("prompt", "chosen", "rejected", "ending"),
    [
        ("Say", " Yes", " No", " {}</s>"),
        (None, "Say Yes", "Say No", " {}</s>"),
        (CHAT[:4], [assistant("Yes")], [assistant("No")], "{}<|end|>\n"),
        (None, [*CHAT[:4], assistant("Yes")], CHAT, "{}<|end|>\n"),
        (CHAT[:4], [*CHAT[:4], assistant("Yes")], CHAT, "{}<|end|>\n"),
    ],
)
def test_a_preference_learns_what_follows_the_prompt(prompt, chosen, rejected, ending):
    tokenizer = tokenizer_for(GRANITE)
    examples = encode(tokenizer, {"prompt": prompt, "chosen": chosen, "rejected": rejected})
    is_text = isinstance(chosen, str)
    expected = tokenizer.encode("Say") if is_text else reference_prompt(tokenizer, CHAT[:4])
    for prefix, word in [("", "Yes"), ("rejected_", "No")]:
        ((context, ids),) = turns_in(examples, prefix)
        assert (context, spelled(tokenizer, ids)) == (expected, ending.format(word))


@pytest.mark.parametrize(
    ("chosen", "rejected", "reason"),
    [
        ("Yes", "Yes", "nothing to prefer"),
        (HI, HI, "nothing to prefer"),
        (HI, "No", "two texts, or two lists"),
        (HI, [user("Ho"), assistant("No")], "share their prompt"),
        ([*HI, *HI], [user("Hi"), assistant("No"), *HI], "one turn in each row"),
    ],
)
def test_a_preference_that_compares_nothing_or_other_prompts_is_refused(chosen, rejected, reason):
    with pytest.raises(jm.JaxModelsError, match=reason):
        encode(tokenizer_for(QWEN), {"chosen": chosen, "rejected": rejected})
