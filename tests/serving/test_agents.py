"""The real clients of three APIs, at their defaults, against a server whose model has a script."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import agents
import anthropic
import openai
import peft
import pydantic
import pytest
import torch

from tests.references import build, greedy, tiny
from tests.serving.servers import OLD_ROUTE, serving
from tests.text.published import FOLDER, tokenizer_of
from tests.text.templates import assistant, result, system, user

pytestmark = [pytest.mark.slow, OLD_ROUTE]
TOKENIZER = tokenizer_of("qwen3")
CONFIG = {"vocab_size": len(TOKENIZER), "eos_token_id": 257, "max_position_embeddings": 2048}
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Tell the weather.", "parameters": CITY}
CHAT_TOOLS = [{"type": "function", "function": WEATHER}]
RESPONSES_TOOLS = [{"type": "function", **WEATHER}]
ANTHROPIC_TOOLS = [{"name": "weather", "description": "Tell the weather.", "input_schema": CITY}]
TINY = {"model": "tiny"}
BRIEF = TINY | {"max_tokens": 200}


class Light(pydantic.BaseModel):
    on: bool


def adapted(seed, **options):
    model = build(**CONFIG)
    torch.manual_seed(seed)
    return peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **options)).eval()


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="module")
def server(tmp_path_factory, adapters):
    tiny(**CONFIG).save_pretrained(folder := tmp_path_factory.mktemp("model"))
    TOKENIZER.save_pretrained(folder)
    (folder / "chat_template.jinja").write_text("{{ raise_exception('Replaced by a flag') }}")
    flags = [f"--chat-template={FOLDER / 'qwen3.jinja'}", f"--adapter-folder={adapters}"]
    setup = "from tests.serving.scripted import install; install()"
    with serving(folder, *flags, "--batch-size=4", key="secret", few_shapes=True, setup=setup) as s:
        yield s
        assert "Traceback" not in s.process.errors()


@pytest.fixture
def claude(server):
    return anthropic.Anthropic(base_url=server.url.removesuffix("/v1"), api_key=server.key)


def prompt_length(messages, tools=None, **variables):
    options = {"tools": tools, "add_generation_prompt": True, **variables}
    return len(TOKENIZER.apply_chat_template(messages, **options)["input_ids"])


def events_of(server, path, **body):
    status, text = server.send(path, body | {"stream": True})
    assert status == 200, text
    frames = [
        dict(line.split(": ", 1) for line in f.split("\n")) for f in text.strip().split("\n\n")
    ]
    events = [json.loads(frame["data"]) for frame in frames if frame["data"] != "[DONE]"]
    assert [frame.get("event") for frame in frames[: len(events)]] == [
        e.get("type") for e in events
    ]
    return events


LOOKED = assistant(
    "Let me look.",
    reasoning_content="Ask.",
    tool_calls=[{"function": {"name": "weather", "arguments": {"city": "Oslo"}}}],
)
SECOND_ROUND = prompt_length([user("Oslo?"), LOOKED, result("Snow in Oslo")], CHAT_TOOLS)


# Every field, by the clients' own types


@pytest.mark.parametrize("question", ["Sky?", "Oslo?", "Broken?"])
@pytest.mark.parametrize("limit", [200, 60])
def test_every_reply_and_event_is_valid_by_its_clients_types(server, question, limit):
    types = openai.types
    chat = {"messages": [user(question)], "max_tokens": limit}
    usage = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    for path, body, whole, event in [
        (
            "/v1/chat/completions",
            chat | {"tools": CHAT_TOOLS},
            types.chat.ChatCompletion,
            types.chat.ChatCompletionChunk,
        ),
        (
            "/v1/responses",
            {"input": question, "tools": RESPONSES_TOOLS, "max_output_tokens": limit},
            types.responses.Response,
            types.responses.ResponseStreamEvent,
        ),
        (
            "/v1/messages",
            chat | {"tools": ANTHROPIC_TOOLS},
            anthropic.types.Message,
            anthropic.types.RawMessageStreamEvent,
        ),
    ]:
        whole.model_validate_json(server.send(path, body)[1], strict=True)
        events = events_of(server, path, **body, **usage if "chat" in path else {})
        pydantic.TypeAdapter(list[event]).validate_json(json.dumps(events), strict=True)
        if path == "/v1/responses":
            assert [each["sequence_number"] for each in events] == list(range(len(events)))


# Chat completions


def essence(message):
    calls = [(each.function.name, each.function.arguments) for each in message.tool_calls or ()]
    return getattr(message, "reasoning_content", None), message.content or "", calls


@pytest.mark.parametrize(
    ("question", "options", "expected", "reason"),
    [
        ("Sky?", {"stop": ["Q:", "air"]}, ("air", "Blue.", []), "stop"),
        ("Sky?", {"max_tokens": 4}, ("ai", "", []), "length"),
        ("Sky?", {"extra_body": {"thinking_token_budget": 3}}, ("a", "", []), "stop"),
        ("Oslo?", {}, ("Ask.", "Let me look.", ['{"city": "Oslo"}']), "tool_calls"),
        ("Both?", {}, (None, "", ['{"city": "Oslo"}', '{"city": "Lima"}']), "tool_calls"),
        ("Both?", {"parallel_tool_calls": False}, (None, "", ['{"city": "Oslo"}']), "tool_calls"),
        ("Both?", {"max_tokens": 48}, (None, "", ['{"city": "Osl']), "length"),
        ("Broken?", {}, (None, "", ['{"city": "Oslo"']), "stop"),
    ],
)
def test_a_chat_streams_what_it_gives_whole_and_takes_it_back(
    server, question, options, expected, reason
):
    chat = server.client.chat.completions
    asked = {"messages": [user(question)], "tools": CHAT_TOOLS, **TINY}
    (whole,) = chat.create(**asked, **options).choices
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in chat.create(**asked, **options, stream=True):
        state.handle_chunk(chunk)
    (streamed,) = state.current_completion_snapshot.choices

    thought, content, arguments = expected
    for choice in (whole, streamed):
        assert essence(choice.message) == (thought, content, [("weather", a) for a in arguments])
        assert choice.finish_reason == reason
        results = [result("7", tool_call_id=call.id) for call in choice.message.tool_calls or ()]
        messages = [user(question), choice.message, *results, user("So?")]
        assert chat.create(**asked | {"messages": messages}).choices[0].message.content == "Yes."


def test_a_strict_tool_gets_arguments_that_fit_and_its_parsed_message_goes_back(server):
    class Place(pydantic.BaseModel):
        city: Literal["Oslo", "Lima"]

    chat = server.client.chat.completions
    asked = {
        "messages": [user("Rome?")],
        "tools": [openai.pydantic_function_tool(Place, name="weather")],
    }
    with chat.stream(**asked, **TINY) as stream:
        messages = [stream.get_final_completion().choices[0].message]
    messages.append(chat.parse(**asked, **TINY).choices[0].message)
    for message in [*messages, messages[0].model_dump()]:
        (call,) = messages[0].tool_calls
        assert call.function.parsed_arguments.city in ("Oslo", "Lima")
        history = [user("Rome?"), message, result("Snow in Lima", tool_call_id=call.id)]
        reply = chat.create(messages=history, tools=asked["tools"], **TINY)
        assert reply.choices[0].message.content == "It snows."


def test_hints_that_cannot_change_a_result_are_accepted(server):
    hint = {"cache_control": {"type": "ephemeral"}}
    parts = [{"type": "text", "text": text, **hint} for text in ("A", "B")]
    body = {"messages": [user(parts, **hint)], "tools": [CHAT_TOOLS[0] | hint], **hint}
    body["prompt_cache_options"] = {"mode": "implicit"}
    options = {"include_usage": True, "continuous_usage_stats": True}
    counts = [
        e["usage"]
        for e in events_of(server, "/v1/chat/completions", **body, stream_options=options)
    ]
    assert {usage["prompt_tokens"] for usage in counts} == {
        prompt_length([user("A\nB")], CHAT_TOOLS)
    }
    assert (counts[0]["completion_tokens"], counts[-1]["completion_tokens"]) == (1, 5)


# Responses


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_response_goes_on_from_its_id_or_from_its_items(server, is_streamed):
    responses = server.client.responses

    def create(**options):
        if not is_streamed:
            return responses.create(**options, tools=RESPONSES_TOOLS, **TINY)
        with responses.stream(**options, tools=RESPONSES_TOOLS, **TINY) as stream:
            deltas = [event.delta for event in stream if event.type.endswith(".delta")]
            response = stream.get_final_response()
        texts = [
            getattr(item, "arguments", None) or item.content[0].text for item in response.output
        ]
        assert ("".join(deltas), len(deltas) > len(texts)) == ("".join(texts), True)
        return response

    first = create(input="Oslo?", instructions="Only now.")
    thought, _, call = first.output
    assert (thought.content[0].text, first.output_text) == ("Ask.", "Let me look.")
    assert (call.name, call.arguments, first.status) == ("weather", '{"city": "Oslo"}', "completed")
    assert first.usage.input_tokens == prompt_length(
        [system("Only now."), user("Oslo?")], CHAT_TOOLS
    )
    assert first.usage.output_tokens_details.reasoning_tokens == len("\nAsk.\n") + 2
    assert responses.retrieve(first.id).output[2].call_id == call.call_id

    output = {"type": "function_call_output", "call_id": call.call_id, "output": "Snow in Oslo"}
    for second in (
        create(input=[output], previous_response_id=first.id),
        create(input=[user("Oslo?"), *first.output, output], store=False),
        create(
            input=[
                user("Oslo?"),
                *(item.model_dump(by_alias=True) for item in first.output),
                output,
            ],
            store=False,
        ),
    ):
        assert (second.usage.input_tokens, second.output[1].arguments) == (
            SECOND_ROUND,
            '{"city": "Lima"}',
        )

    responses.delete(first.id)
    for id in (first.id, second.id):
        with pytest.raises(openai.BadRequestError, match="no response") as raised:
            responses.create(input="So?", previous_response_id=id, **TINY)
        assert raised.value.code == "previous_response_not_found"


def test_a_response_is_parsed_after_its_thought_and_says_when_it_is_cut_off(server):
    parsed = server.client.responses.parse(input="Light?", text_format=Light, **TINY)
    assert (parsed.output[0].content[0].text, parsed.output_parsed) == ("On.", Light(on=True))
    cut = server.client.responses.create(input="Sky?", max_output_tokens=4, **TINY)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    quick = server.client.responses.create(input="So?", reasoning={"effort": "none"}, **TINY)
    assert quick.usage.input_tokens == prompt_length([user("So?")], enable_thinking=False)


def test_the_store_forgets_what_was_used_longest_ago():
    from jaxmodels.serving.apis.response_store import ResponseStore, Stored

    store, stored = ResponseStore(max_bytes=250), Stored({"text": "a" * 100}, [])
    store.put("a", stored)
    store.put("b", stored)
    store.get("a")
    store.put("c", stored)
    assert [store.get(id) for id in "abc"] == [stored, None, stored]


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("api", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
def test_an_agent_goes_two_rounds_with_a_tool(server, api, is_streamed):
    agents.set_tracing_disabled(True)
    asked = []

    @agents.function_tool
    def weather(city: str) -> str:
        """Tell the weather."""
        asked.append(city)
        return f"Snow in {city}"

    async def run():
        async with openai.AsyncOpenAI(base_url=server.url, api_key=server.key) as client:
            model = api("tiny", client)
            agent = agents.Agent(name="A", instructions="Help.", tools=[weather], model=model)
            if not is_streamed:
                return await agents.Runner.run(agent, "Oslo?")
            streamed = agents.Runner.run_streamed(agent, "Oslo?")
            assert len([event async for event in streamed.stream_events()]) > 50
            return streamed

    assert (asyncio.run(run()).final_output, asked) == ("It snows.", ["Oslo", "Lima"])


# Anthropic's messages


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_message_thinks_uses_a_tool_and_goes_back(claude, is_streamed):
    options = {"tools": ANTHROPIC_TOOLS, "thinking": {"type": "enabled", "budget_tokens": 100}}

    def create(messages):
        counted = claude.messages.count_tokens(messages=messages, **options, **TINY).input_tokens
        if is_streamed:
            with claude.messages.stream(messages=messages, **options, **BRIEF) as stream:
                message = stream.get_final_message()
        else:
            message = claude.messages.create(messages=messages, **options, **BRIEF)
        assert message.usage.input_tokens == counted
        return message

    first = create([user("Oslo?")])
    thought, text, use = first.content
    assert (thought.thinking, text.text, first.stop_reason) == ("Ask.", "Let me look.", "tool_use")
    assert (use.name, use.input) == ("weather", {"city": "Oslo"})
    output = {"type": "tool_result", "tool_use_id": use.id, "content": "Snow in Oslo"}
    for content in (first.content, [block.model_dump() for block in first.content]):
        second = create([user("Oslo?"), assistant(content), user([output])])
        assert (second.usage.input_tokens, second.content[1].input) == (
            SECOND_ROUND,
            {"city": "Lima"},
        )


def test_a_message_says_why_it_has_stopped(claude):
    def create(*messages, **options):
        return claude.messages.create(messages=messages, **BRIEF | options)

    stopped = create(user("Sky?"), stop_sequences=["air", "Q:"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "Q:")
    assert create(user("Sky?"), max_tokens=3).stop_reason == "max_tokens"
    assert create(user("Broken?"), tools=ANTHROPIC_TOOLS).stop_reason == "end_turn"
    continued = create(user("Sky?"), assistant("Blue"))
    assert ([block.text for block in continued.content], continued.stop_reason) == (
        [", mostly."],
        "end_turn",
    )
    forced = create(user("Rome?"), tools=ANTHROPIC_TOOLS, tool_choice={"type": "any"})
    assert forced.content[0].input["city"] in ("Oslo", "Lima")
    assert claude.messages.parse(
        messages=[user("Light?")], output_format=Light, **BRIEF
    ).parsed_output.on
    assert [model.id for model in claude.models.list()] == ["tiny"]


@pytest.mark.parametrize(("question", "limit"), [("Broken?", 200), ("Both?", 48)])
def test_a_broken_call_goes_back_through_the_other_apis_too(server, claude, question, limit):
    asked = {"tools": RESPONSES_TOOLS, **TINY}
    first = server.client.responses.create(input=question, max_output_tokens=limit, **asked)
    output = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "7"}
    items = [user(question), *first.output, output]
    assert server.client.responses.create(input=items, **asked).output_text == "Yes."

    asked = {"tools": ANTHROPIC_TOOLS, **BRIEF}
    first = claude.messages.create(messages=[user(question)], **asked | {"max_tokens": limit})
    uses = [block.id for block in first.content if block.type == "tool_use"]
    outputs = [{"type": "tool_result", "tool_use_id": id, "content": "7"} for id in uses]
    messages = [user(question), assistant(first.content), user(outputs or "So?")]
    assert claude.messages.create(messages=messages, **asked).content[0].text == "Yes."


def test_the_other_apis_enforce_a_named_tool_a_strict_one_and_none(server, claude):
    def calls_in_response(question, tools=RESPONSES_TOOLS, **options):
        options |= {"tools": tools, "max_output_tokens": 200, **TINY}
        output = server.client.responses.create(input=question, **options).output
        return [json.loads(item.arguments) for item in output if item.type == "function_call"]

    def calls_in_message(question, tools=ANTHROPIC_TOOLS, **options):
        message = claude.messages.create(messages=[user(question)], tools=tools, **options, **BRIEF)
        return [block.input for block in message.content if block.type == "tool_use"]

    for (arguments,) in (
        calls_in_response("Rome?", tool_choice={"type": "function", "name": "weather"}),
        calls_in_response("Rome?", [RESPONSES_TOOLS[0] | {"strict": True}]),
        calls_in_message("Rome?", tool_choice={"type": "tool", "name": "weather"}),
        calls_in_message("Rome?", [ANTHROPIC_TOOLS[0] | {"strict": True}]),
    ):
        assert arguments["city"] in ("Oslo", "Lima")
    assert not calls_in_response("Oslo?", tool_choice="none")
    assert not calls_in_message("Oslo?", tool_choice={"type": "none"})


def test_an_agents_large_cap_and_its_edits_that_change_nothing_are_accepted(server):
    edits = [{"type": "clear_thinking_20251015", "keep": "all"}]
    body = {
        "messages": [user("a" * 2020)],
        "max_tokens": 32000,
        "context_management": {"edits": edits},
    }
    message = json.loads(server.send("/v1/messages?beta=true", body | {"ignore_eos": True})[1])
    assert message["stop_reason"] == "model_context_window_exceeded"
    assert message["usage"]["input_tokens"] + message["usage"]["output_tokens"] == 2048


def test_a_list_of_bad_items_is_described_only_up_to_its_first():
    from jaxmodels.serving.apis.anthropic_body import MessagesBody
    from jaxmodels.serving.apis.responses_body import ResponsesBody
    from jaxmodels.serving.protocol import ChatBody, DetokenizeBody

    bad, entries = [-1] * 1000, dict.fromkeys(map(str, range(1000)), [])  # noqa: RUF024
    for cls, body in [
        (MessagesBody, {"messages": [user(bad), *bad], "system": bad, "tools": bad}),
        (ResponsesBody, {"input": [user(bad), *bad], "include": bad, "metadata": entries}),
        (ChatBody, {"messages": bad, "stop": bad, "tools": bad, "logit_bias": entries}),
        (DetokenizeBody, {"tokens": bad}),
    ]:
        with pytest.raises(pydantic.ValidationError) as raised:
            cls.model_validate(body)
        assert raised.value.error_count() < 10


def test_cached_tokens_are_counted_apart_for_a_client_that_asks_for_caching(claude):
    text = {"type": "text", "text": "Be brief. " * 9, "cache_control": {"type": "ephemeral"}}
    usages = [
        claude.messages.create(system=[text], messages=[user("A")], **BRIEF).usage for _ in "ab"
    ]
    total = prompt_length([system(text["text"]), user("A")])
    assert (usages[1].input_tokens, usages[1].cache_read_input_tokens) == (1, total - 1)


def test_bad_input_gets_its_apis_own_error(server, claude):
    for options, start in [
        ({"messages": [user([{"type": "document"}])]}, "messages: 0.content.0: Its type must be"),
        ({"messages": [user("a" * 3000)]}, "messages: The conversation has"),
        ({"stop_sequences": ["</s>a"]}, "stop_sequences: "),
        ({"thinking": {"type": "enabled"}}, "thinking: budget_tokens"),
        ({"tools": [{"type": "web_search_20250305", "name": "a"}]}, "tools: "),
    ]:
        with pytest.raises(anthropic.BadRequestError) as raised:
            claude.messages.create(**BRIEF | {"messages": [user("A")]} | options)
        error = anthropic.types.ErrorResponse.model_validate(raised.value.body).error
        assert (error.type, error.message[: len(start)]) == ("invalid_request_error", start)
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        claude.with_options(api_key="wrong").messages.create(messages=[user("A")], **BRIEF)
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        claude.messages.create(messages=[user("A")], **BRIEF | {"model": "other"})

    for body, param in [
        ({"input": []}, "input"),
        ({"input": "a" * 3000}, "input"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input"),
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"background": True}, "background"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": 3}}}}, "text"),
    ]:
        status, error = server.send("/v1/responses", {"input": "A"} | body)
        assert (status, error["param"]) == (400, param)


def test_a_stream_that_fails_ends_in_its_apis_own_error(server, claude):
    loop = {"type": "object", "properties": {"on": {"$ref": "#/$defs/a"}}, "required": ["on"]}
    format = {"type": "json_schema", "schema": loop | {"$defs": {"a": {"$ref": "#/$defs/a"}}}}
    asked = {"messages": [user("Light?")], "output_config": {"format": format}, **BRIEF}
    with pytest.raises(anthropic.APIStatusError, match="leads only to itself"):
        list(claude.messages.create(**asked, stream=True))
    with pytest.raises(openai.APIError, match="leads only to itself"):
        list(server.client.responses.create(input="Light?", text={"format": format}, stream=True))


# Adapters


def test_adapters_come_and_go_while_others_finish_as_they_would_have(server, adapters, tmp_path):
    def change(action, name, **more):
        return server.send(f"/v1/{action}_lora_adapter", {"lora_name": name, **more})

    def complete(name, count):
        options = {"prompt": [5, 6, 7], "temperature": 0, "extra_body": {"ignore_eos": True}}
        return (
            server.client.completions.create(model=name, max_tokens=count, **options)
            .choices[0]
            .text
        )

    def expected(model, count):
        return TOKENIZER.decode(greedy(model, [5, 6, 7], count), skip_special_tokens=True)

    first, second = adapted(1, r=2), adapted(2, r=4, target_modules=["o_proj"])
    first.save_pretrained(adapters / "first")
    TOKENIZER.save_pretrained(adapters / "first")
    assert change("load", "first")[0] == 200
    second.save_pretrained(adapters / "first")  # which must not change the one that is loaded
    alone = complete("first", 400)
    assert complete("first", 12) == expected(first.base_model.model, 12) != complete("tiny", 12)

    with ThreadPoolExecutor(1) as client:
        running = client.submit(complete, "first", 400)
        server.wait_until(lambda metrics: metrics["running"] or running.done())
        assert change("load", "second", lora_path="first")[0] == 200
        assert change("unload", "first")[0] == 200
        assert running.result() == alone
    assert [model.id for model in server.client.models.list()] == ["tiny", "second"]
    assert complete("second", 12) == expected(second.base_model.model, 12)

    second.save_pretrained(tmp_path)
    (adapters / "link").symlink_to(tmp_path)
    (adapters / "empty").mkdir()
    adapted(3, use_dora=True).save_pretrained(adapters / "dora")
    for path in (
        str(tmp_path),
        f"../{tmp_path.name}",
        "link",
        ".",
        "org/name",
        "\0",
        "empty",
        "dora",
    ):
        status, error = change("load", "third", lora_path=path)
        assert (status, error["param"], str(adapters) in error["message"]) == (
            400,
            "lora_path",
            False,
        )
    assert [
        change("load", "second")[0],
        change("unload", "tiny")[0],
        change("unload", "first")[0],
    ] == [400, 400, 404]
    assert complete("second", 12) == expected(second.base_model.model, 12)
