"""The round trip: what a published template writes for a message parses back to that message."""

import json
import random
from itertools import combinations, groupby, pairwise

import pytest

import jaxmodels as jm
from jaxmodels.text.chat import ChatEncoder
from jaxmodels.text.conversation import Conversation
from jaxmodels.text.replies.pieces import joined
from jaxmodels.text.replies.reading import FormatParser
from tests.marks import exhaustive, slow
from tests.text.published import KINDS, NAMES, QUESTION, call, tokenizer_of, tool, written
from tests.text.scripts import ids_of, scripted, started
from tests.text.templates import assistant, result, spelled, user

STRING = {"type": "string"}
TOOLS = [
    tool(
        "get_weather",
        city=STRING,
        zip=STRING,
        code=STRING,
        days={"type": "integer"},
        hot={"type": "boolean"},
        within={"type": "number"},
        places={"type": "array", "items": {"type": "object"}},
    ),
    tool("now"),
]
SIMPLE = call("get_weather", city="Rome")
HARD = call(
    "get_weather",
    city='São "Paulo", 日本 🙂',
    zip="00100",
    code="if a < b and c['d']:\n    print('\\n', {\"e\": 1})",
    days=3,
    hot=False,
    within=-2.5,
    places=[{"name": "a\n'b'", "visited": True, "rank": None}, {}],
)
THOUGHT, CONTENT = (
    "Air <b>scatters</b>.\n\nSo: light",
    'Blue, as in {"a": [1]}.\n\n    Indented <i>',
)
ANSWERS = [
    assistant(CONTENT),
    assistant(CONTENT, reasoning_content=THOUGHT),
    assistant("", tool_calls=[HARD]),
    assistant("", tool_calls=[call("now")]),
    assistant("", tool_calls=[SIMPLE, call("now", "abcde5678"), {**HARD, "id": "abcde9012"}]),
    assistant(CONTENT, tool_calls=[SIMPLE]),
    assistant("", reasoning_content=THOUGHT, tool_calls=[SIMPLE]),
    assistant(CONTENT, reasoning_content=THOUGHT, tool_calls=[SIMPLE, call("now", "abcde5678")]),
]


def essence(message):
    calls = [each["function"] for each in message.get("tool_calls", ())]
    return (
        message.get("reasoning_content", ""),
        message["content"],
        json.dumps(calls, sort_keys=True),
    )


def as_far_as_written(answer, text, tokenizer):
    calls = answer.get("tool_calls", [])
    if calls and text.count("get_weather") + text.count("now") == 0:
        calls = []
    elif len(calls) > 1 and "now" not in text:
        calls = calls[:1]
    thought = THOUGHT if "scatters" in text else ""
    content = CONTENT if "Indented" in text else ""
    as_a_thought = written(tokenizer, answer | {"content": "", "reasoning_content": CONTENT}, TOOLS)
    if content and as_a_thought == text:  # the template makes no difference between the two
        thought, content = content, ""
    return assistant(content, reasoning_content=thought, tool_calls=calls)


@pytest.mark.parametrize("name", ["qwen3", "llama3_2", "mistral_7b_v0_3", "gptoss", "glm4moe"])
@pytest.mark.parametrize("count", [1, 2])
def test_what_follows_calls_is_how_transformers_ends_that_conversation(name, count):
    tokenizer = tokenizer_of(name)
    ends = ["<|im_end|>", "<|eot_id|>", "</s>", "<|call|>", "<|observation|>"]
    ends = [id for token, id in tokenizer.get_added_vocab().items() if token in ends]
    calls = [call("now", id=f"abcde123{number}") for number in range(count)]
    results = [{"role": "tool", "name": "now", "content": f"{hour} h"} for hour in range(count)]
    chats = ChatEncoder(tokenizer)
    prompt = chats.prompt(Conversation.parse(QUESTION, TOOLS))
    if count > 1 and name in ("llama3_2", "gptoss"):  # which take one call in a turn
        with pytest.raises(jm.JaxModelsError, match="and then their results"):
            chats.after_calls(prompt, calls, results, ends)
        return
    answered = [each | {"tool_call_id": f"abcde123{n}"} for n, each in enumerate(results)]
    messages = [*QUESTION, assistant("", tool_calls=calls), *answered]
    whole = tokenizer.apply_chat_template(messages, TOOLS, add_generation_prompt=True)["input_ids"]
    following = chats.after_calls(prompt, calls, results, ends).ids
    assert whole[-len(following) :] == following
    assert whole[-len(following) - 1] in ends
    assert "0 h" in tokenizer.decode(following)


def round_trips(name, tags):
    """None if the template writes neither calls nor thoughts. False if it refuses tools."""
    tokenizer, is_rich = tokenizer_of(name, tags), False
    for variables in [{}, {"enable_thinking": True}][
        : 1 + ("enable_think" in tokenizer.chat_template)
    ]:
        for answer in ANSWERS:
            tools = TOOLS if "tool_calls" in answer else None
            text = written(tokenizer, answer, tools, **variables)
            if text is None:
                continue
            expected = as_far_as_written(answer, text, tokenizer)
            if not expected["tool_calls"] and (tools or not expected["content"]):
                continue
            is_rich |= bool(expected["tool_calls"] or expected["reasoning_content"])
            try:
                message = jm.parse_reply(
                    tokenizer,
                    QUESTION,
                    ids_of(tokenizer, text),
                    tools,
                    chat_template_kwargs=variables,
                )
            except jm.JaxModelsError as error:
                if "can be read back" not in str(error):
                    raise
                return False
            assert essence(message) == essence(expected), (name, text)
    return is_rich or None


@pytest.mark.parametrize(
    ("tags", "names"),
    [
        slow("tokens", [name for name in NAMES if not name.endswith("_training")], id="published"),
        *(exhaustive(tags, NAMES, id=tags) for tags in ("tokens", "special", "text")),
    ],
)
def test_what_a_template_writes_parses_back_or_its_tools_are_refused(tags, names):
    outcomes = {name: round_trips(name, tags) for name in names}
    refused = [name for name in names if outcomes[name] is False]
    num_rich = sum(outcome is not None for outcome in outcomes.values())
    print(
        f"{num_rich - len(refused)} of {num_rich} round trip, of {len(names)}. Refused: {refused}"
    )
    assert num_rich > 50
    assert len(refused) <= 0.05 * num_rich, refused


@pytest.mark.slow
@pytest.mark.parametrize("tags", ["special", "text"])
def test_a_round_trip_holds_whether_or_not_the_tags_are_tokens(tags):
    assert [name for name in KINDS if not round_trips(name, tags)] == []


@pytest.mark.parametrize("names", [slow(KINDS, id="kinds"), exhaustive(NAMES, id="all")])
def test_what_training_learns_parses_back_and_can_be_sent_back(names):
    for name in names:
        tokenizer = tokenizer_of(name)
        encoder = ChatEncoder(tokenizer)
        for answer in ANSWERS:
            tools = TOOLS if "tool_calls" in answer else None
            conversation = Conversation.parse([*QUESTION, answer], tools)
            try:
                (transcript,) = encoder.transcripts(conversation, [1])
            except jm.JaxModelsError as error:
                may_refuse = answer is not ANSWERS[0] and (
                    answer is not ANSWERS[2] or name not in KINDS
                )
                assert may_refuse, (name, error)  # noqa: PT017
                continue
            (turn,) = transcript.turns
            assert transcript.ids[: turn.start] == started(tokenizer, QUESTION, tools=tools).tokens
            ids = transcript.ids[turn.start : turn.stop]
            expected = as_far_as_written(answer, spelled(tokenizer, ids), tokenizer)
            message = jm.parse_reply(tokenizer, QUESTION, ids, tools)
            if "gptoss" not in name or not answer["content"] or not tools:
                assert essence(message) == essence(expected) == essence(answer), (name, answer)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*KINDS, "mistral_nemo", "phi4_mini", "smollm3"])
@pytest.mark.parametrize("ids", [("abcde1234", "abcde5678"), ("call_1", "toolu_2"), (None, None)])
def test_any_reply_is_accepted_when_it_is_sent_back(name, ids):
    tokenizer = tokenizer_of(name)
    calls = [
        call("get_weather", id, city=city) for id, city in zip(ids, ("Rome", "Oslo"), strict=True)
    ]
    results = [
        result(text, tool_call_id=id) for id, text in zip(ids, ("Sunny", "Snowy"), strict=True)
    ]
    first = assistant("Wait", reasoning_content="Hm", tool_calls=calls)
    messages = [
        *QUESTION,
        first,
        *results,
        assistant("Mixed", reasoning_content="So"),
        user("Why?"),
    ]
    tools = [{"type": "function", "function": {"name": "get_weather"}}]
    prompt = tokenizer.decode(started(tokenizer, messages, tools=tools).tokens)
    assert all(word in prompt for word in ("Rome", "Oslo", "Sunny", "Snowy", "Mixed", "Why?"))
    assert prompt.index("Rome") < prompt.index("Sunny") < prompt.index("Snowy")


@pytest.mark.parametrize("name", ["qwen3", "llama3_2"])
def test_results_are_shown_in_the_order_of_their_calls(name):
    tokenizer = tokenizer_of(name)
    calling = assistant("", tool_calls=[call("now", "a", n=1), call("now", "b", n=2)])
    results = [result("First", tool_call_id="a"), result("Second", tool_call_id="b")]
    prompts = [
        started(tokenizer, [*QUESTION, calling, *each], tools=TOOLS).tokens
        for each in (results, results[::-1])
    ]
    assert prompts[0] == prompts[1]
    unanswered = started(tokenizer, [*QUESTION, calling, user("Stop.")], tools=TOOLS).tokens
    assert '"n": 2' in tokenizer.decode(unanswered)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "spec"),
    [
        ("qwen3", "qwen3"),
        ("qwen3_6", "qwen3_5"),
        ("glm4moe", "glm4moe"),
        ("llama3_2", "llama3"),
        ("gptoss", "gptoss"),
    ],
)
def test_a_published_response_template_gives_whole_calls_and_no_others(name, spec):
    from trl import chat_template_utils

    tokenizer = tokenizer_of.__wrapped__(name)
    tokenizer.response_template = getattr(chat_template_utils, f"{spec}_template")
    answer = assistant("", tool_calls=[call("get_weather", city="Rome", zip="00100")])
    text = written(tokenizer, answer, TOOLS)
    assert essence(scripted(tokenizer, text + "</s>", QUESTION, tools=TOOLS).message) == essence(
        answer
    )
    cut = jm.parse_reply(tokenizer, QUESTION, ids_of(tokenizer, text.partition("100")[0]), TOOLS)
    assert ("tool_calls" in cut, "Rome" in cut["content"]) == (False, True)


def test_a_stop_string_leaves_the_newline_before_a_thought_alone():
    text = "\n<think>air</think>\nBlue.\nMore"
    completion = scripted(tokenizer_of("glm4moe"), text, stop_strings="\n")
    assert completion.message == assistant("Blue.", reasoning_content="air")


def test_an_argument_whose_closing_tag_is_forgotten_ends_at_the_next():
    answer = assistant("", tool_calls=[call("get_weather", city="Rome", zip="1")])
    text = written(tokenizer_of("qwen3_6"), answer, TOOLS).replace("</parameter>\n", "", 1)
    assert essence(scripted(tokenizer_of("qwen3_6"), text, tools=TOOLS).message) == essence(answer)


def test_a_name_that_the_format_cannot_hold_is_refused():
    with pytest.raises(jm.JaxModelsError, match="'a/b' couldn't be read back"):
        started(tokenizer_of("gptoss"), tools=[tool("a/b")])


def test_training_refuses_a_text_that_the_template_would_lose_before_a_thought():
    conversation = Conversation.parse([*QUESTION, assistant("Sure. <think>air</think>Blue.")])
    with pytest.raises(jm.JaxModelsError, match="leaves out the text before a thought"):
        ChatEncoder(tokenizer_of("qwen3_thinking_2507")).transcripts(conversation, [1])


def pieces_after_cutting(prompt, marked, cuts):
    parser = FormatParser(prompt.format, TOOLS, prompt.prompted)
    pieces = []
    for start, end in pairwise([0, *cuts, len(marked)]):
        parser.add_text(marked[start:end])
        pieces += parser.take_pieces()
    parser.finish()
    pieces += parser.take_pieces()
    assert {"role": "assistant"} | joined(pieces) == parser.message()
    return [(kind, "".join(p.text for p in run)) for kind, run in groupby(pieces, lambda p: p.kind)]


def garbled(rng, text):
    """As a weak model might write it: with a stretch lost or said twice, or cut off."""
    start = rng.randrange(len(text))
    end = start + rng.choice([1, 1, 3, 20])
    return rng.choice([text[:start] + text[end:], text[:end] + text[start:], text[:start]])


@pytest.mark.parametrize("name", [KINDS[1], *map(slow, KINDS[:1] + KINDS[2:])])
def test_the_pieces_are_the_same_however_a_reply_is_cut(name):
    tokenizer, rng = tokenizer_of(name, "text"), random.Random(0)
    prompt = ChatEncoder(tokenizer).prompt(Conversation.parse(QUESTION, TOOLS))
    texts = [text for answer in ANSWERS if (text := written(tokenizer, answer, TOOLS))]
    for text in texts + [garbled(rng, rng.choice(texts)) for _ in range(40)]:
        marked = prompt.format.marks.mark(text)
        places = range(1, len(marked))
        whole = pieces_after_cutting(prompt, marked, [])
        "".join(piece for _, piece in whole).encode()  # no mark has got out
        for share in (1, 0.3, 0.05):
            cuts = [place for place in places if rng.random() < share]
            assert pieces_after_cutting(prompt, marked, cuts) == whole, text


@pytest.mark.slow
@pytest.mark.parametrize("text", ["a</t></think>", " <think> b", "<tool_call>{", "x\n<tool_cal"])
def test_the_pieces_are_the_same_for_every_way_to_cut_a_short_reply(text):
    tokenizer = tokenizer_of("qwen3_6" if text.endswith("</think>") else "qwen3", "text")
    prompt = ChatEncoder(tokenizer).prompt(Conversation.parse(QUESTION, TOOLS))
    whole = pieces_after_cutting(prompt, text, [])
    for count in range(len(text)):
        for cuts in combinations(range(1, len(text)), count):
            assert pieces_after_cutting(prompt, text, cuts) == whole


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS)
def test_a_long_argument_streams_as_it_comes(name):
    tokenizer, code = tokenizer_of(name), "some words " * 20 + "end"
    text = written(tokenizer, assistant("", tool_calls=[call("get_weather", code=code)]), TOOLS)
    sequence = started(tokenizer, QUESTION, tools=TOOLS)
    for id in ids_of(tokenizer, text[: text.index("end", text.index("some words"))]):
        sequence.append(id)
    pieces = sequence.take_update().pieces
    assert pieces[0] == ("call", "get_weather")
    assert "".join(piece.text for piece in pieces[1:]).rstrip() == '{"code": "' + code[:-4]


def test_a_channels_header_may_be_in_another_order_than_its_template_has():
    next_part = "<|end|><|start|>assistant"
    parts = [
        "<|channel|>analysis<|message|>Hm",
        "<|channel|>commentary<|message|>Wait",
        '<|channel|>commentary to=functions.get_weather<|constrain|>json<|message|>{"city":"Rome"}',
    ]
    completion = scripted(tokenizer_of("gptoss"), next_part.join(parts) + "<|call|>", tools=TOOLS)
    expected = assistant("Wait", reasoning_content="Hm", tool_calls=[SIMPLE])
    assert (essence(completion.message), completion.finish_reason) == (essence(expected), "eos")


@pytest.mark.parametrize(
    ("name", "effort", "variables", "budget"),
    [
        ("gptoss", "high", {"reasoning_effort": "high"}, None),
        ("gptoss", "max", {"reasoning_effort": "high"}, None),
        ("gptoss", "none", {"reasoning_effort": "low"}, 0),
        ("qwen3_8", "high", {"reasoning_effort": "xhigh"}, None),
        ("qwen3_8", "low", {"reasoning_effort": "low"}, None),
        ("qwen3_8", "none", {"enable_thinking": False}, 0),
        ("mistral_medium_3_5", "low", {"reasoning_effort": "high"}, None),
        ("gemma4_v5", "low", {"enable_thinking": True}, 1024),
        ("deepseekv3_v5", "high", {"thinking": True}, None),
        ("deepseek_r1_distill", "none", {}, 0),
    ],
)
def test_an_effort_is_the_templates_nearest_level_or_else_a_budget(name, effort, variables, budget):
    tokenizer = tokenizer_of(name)
    request = started(tokenizer, QUESTION, reasoning_effort=effort).request
    expected = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, **variables)
    assert (request.prompt.ids, request.thinking_budget) == (expected["input_ids"], budget)
