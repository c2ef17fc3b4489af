"""OpenAI's own client against a real server."""

import json
import random
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache
from itertools import islice

import numpy as np
import openai
import peft
import pydantic
import pytest
import torch

from tests.common import assert_close
from tests.references import build, greedy, run, tiny
from tests.serving.servers import OLD_ROUTE, serving
from tests.text.templates import QWEN, system, tokenizer_for, user

pytestmark = [pytest.mark.slow, OLD_ROUTE]
TOKENIZER = tokenizer_for(QWEN)
CONFIG = {"vocab_size": len(TOKENIZER), "eos_token_id": 1, "max_position_embeddings": 4096}
HELLO, GREEDY = [user("Hello")], {"model": "tiny", "temperature": 0}
UNIT = {"type": "object", "properties": {"unit": {"enum": ["C", "F"]}}, "required": ["unit"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": UNIT}}]
NO_THOUGHT = {"reasoning_effort": "none"}  # a random model would never end one
BATCH, QUEUE, CACHE = 4, 12, 768


def chat_ids(messages):
    return TOKENIZER.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def text_of(ids):
    return TOKENIZER.decode(ids, skip_special_tokens=True)


def answer(ids, count, reference=None):
    return text_of(greedy(reference or tiny(**CONFIG), ids, count))


@cache
def adapted():
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, init_lora_weights=False, target_modules=["o_proj"])
    return peft.get_peft_model(build(**CONFIG), config).eval()


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    tiny(**CONFIG).save_pretrained(folder := tmp_path_factory.mktemp("model"))
    TOKENIZER.save_pretrained(folder)
    adapted().save_pretrained(adapter := tmp_path_factory.mktemp("adapter"))
    adapted().save_pretrained(brief := tmp_path_factory.mktemp("brief"))
    (brief / "generation_config.json").write_text('{"do_sample": false, "max_new_tokens": 3}')
    return folder, f"--adapter=tuned={adapter}", f"--adapter=brief={brief}"


@pytest.fixture(scope="module")
def server(files):
    sizes = f"--batch-size={BATCH}", f"--max-queue={QUEUE}", f"--cache-tokens={CACHE}"
    with serving(*files, *sizes, key="secret") as running:
        yield running


@pytest.fixture
def chat(server):
    return server.client.chat.completions


def test_a_chat_is_answered_as_transformers_answers_it_whole_or_streamed(chat):
    ids = chat_ids([system("Be short."), *HELLO])
    asked = {"messages": [{"role": "developer", "content": "Be short."}, *HELLO], **GREEDY}
    whole = chat.create(**asked, max_tokens=9, user="me", logit_bias={})
    assert (whole.object, whole.model) == ("chat.completion", "tiny")
    (choice,) = whole.choices
    assert (choice.message.content, choice.finish_reason) == (answer(ids, 9), "length")
    assert (whole.usage.prompt_tokens, whole.usage.total_tokens) == (len(ids), len(ids) + 9)

    usage = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = chat.create(**asked, max_completion_tokens=9, **usage)
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(each.choices[0].delta.content or "" for each in chunks) == answer(ids, 9)
    assert [each.choices[0].finish_reason for each in chunks if each.choices[0].finish_reason] == [
        "length"
    ]
    assert (last.choices, last.usage.completion_tokens) == ([], 9)
    assert last.usage.prompt_tokens_details.cached_tokens == len(ids) - 1


def test_a_stream_ends_with_done(server):
    status, text = server.send("/v1/completions", {"prompt": "a", "stream": True})
    assert (status, text.endswith("\n\ndata: [DONE]\n\n")) == (200, True)


def test_a_chats_log_probabilities_spell_its_text(chat):
    ids = chat_ids(HELLO)
    new = greedy(tiny(**CONFIG), ids, 6)
    expected = run(tiny(**CONFIG), [ids + new[:-1]]).logits[0, -6:].log_softmax(-1).topk(3).values
    options = {"messages": HELLO, "max_tokens": 6, "logprobs": True, "top_logprobs": 3, **GREEDY}
    found = chat.create(**options).choices[0].logprobs.content
    assert_close([[top.logprob for top in each.top_logprobs] for each in found], expected)
    assert_close([each.logprob for each in found], expected[:, 0])
    spelt = b"".join(bytes(each.bytes) for each in found)
    assert spelt.decode(errors="replace") == TOKENIZER.decode(new)
    with chat.stream(**options) as stream:
        streamed = [
            each
            for event in stream
            if event.type == "logprobs.content.delta"
            for each in event.content
        ]
    assert [each.bytes for each in streamed] == [each.bytes for each in found]


def test_choices_differ_and_a_seed_repeats_them(chat):
    def texts(seed):
        reply = chat.create(model="tiny", messages=HELLO, max_tokens=8, n=3, seed=seed)
        assert [choice.index for choice in reply.choices] == [0, 1, 2]
        assert reply.usage.prompt_tokens == len(chat_ids(HELLO))
        return [choice.message.content for choice in reply.choices]

    assert texts(-7) == texts(-7) != texts(8)
    assert len(set(texts(8))) == 3


@pytest.mark.parametrize("count", [0, 1])
def test_echo_scores_prompts_as_an_evaluation_harness_needs(server, count):
    prompts = [TOKENIZER.encode(text) for text in ("Yes é日 No" * 9, "7")]
    reply = server.client.completions.create(
        prompt=prompts, echo=True, logprobs=1, max_tokens=count, **GREEDY
    )
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        ids = prompt + greedy(tiny(**CONFIG), prompt, 1)[:count]
        expected, found = run(tiny(**CONFIG), [ids]).logits[0, :-1].log_softmax(-1), choice.logprobs
        assert (found.token_logprobs[0], found.top_logprobs[0]) == (None, None)
        assert_close(found.token_logprobs[1:], expected[range(len(ids) - 1), ids[1:]])
        assert_close([max(top.values()) for top in found.top_logprobs[1:]], expected.amax(-1))
        assert choice.text == TOKENIZER.decode(prompt) + text_of(ids[len(prompt) :])
        for token, offset in zip(found.tokens, found.text_offset, strict=True):
            assert token.startswith("bytes:") or choice.text.startswith(token, offset)
    assert reply.usage.completion_tokens == 2 * count


def test_a_completion_stops_at_a_string_and_streams_the_same_text(server):
    text = answer(TOKENIZER.encode("Yes"), 30)
    stop = next(text[i] for i in range(4, 30) if text[i] not in text[:i] + "\ufffd")
    options = {"prompt": "Yes", "max_tokens": 30, "stop": [stop], "echo": True, **GREEDY}
    (choice,) = server.client.completions.create(**options).choices
    assert (choice.text, choice.finish_reason) == ("Yes" + text.partition(stop)[0], "stop")
    chunks = server.client.completions.create(**options, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == choice.text


def test_a_required_tool_is_called_and_its_result_goes_back(chat):
    options = {"model": "tiny", "messages": HELLO, "tools": TOOLS, "seed": 0} | NO_THOUGHT
    (choice,) = chat.create(**options, tool_choice="required").choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert json.loads(call.function.arguments) in ({"unit": "C"}, {"unit": "F"})

    named = {"type": "function", "function": {"name": "weather"}}
    deltas = [
        each.choices[0].delta for each in chat.create(**options, tool_choice=named, stream=True)
    ]
    assert not any(delta.content for delta in deltas)
    pieces = [each.function.arguments for d in deltas for each in d.tool_calls or ()]
    assert "".join(pieces) == call.function.arguments

    result = {"role": "tool", "tool_call_id": call.id, "content": "7"}
    reply = chat.create(messages=[*HELLO, choice.message, result], max_tokens=4, **GREEDY)
    function = {"name": "weather", "arguments": json.loads(call.function.arguments)}
    made = {"role": "assistant", "content": "", "tool_calls": [{"function": function}]}
    assert reply.choices[0].message.content == answer(chat_ids([*HELLO, made, result]), 4)


def test_a_response_format_gives_an_object_that_the_client_parses(chat):
    class Light(pydantic.BaseModel):
        on: bool
        level: int = pydantic.Field(ge=0, le=9)

    reply = chat.parse(model="tiny", messages=HELLO, response_format=Light, **NO_THOUGHT)
    assert 0 <= reply.choices[0].message.parsed.level <= 9
    any_object = chat.create(
        messages=HELLO, response_format={"type": "json_object"}, max_tokens=3, **GREEDY | NO_THOUGHT
    )
    assert any_object.choices[0].message.content.startswith("{")


def test_an_adapter_is_asked_for_as_a_model(server, chat):
    assert [each.id for each in server.client.models.list()] == ["tiny", "tuned", "brief"]
    assert server.client.models.retrieve("tuned").id == "tuned"
    reply = chat.create(model="tuned", messages=HELLO, max_tokens=8, temperature=0)
    expected = answer(chat_ids(HELLO), 8, adapted().base_model.model)
    assert reply.choices[0].message.content == expected != answer(chat_ids(HELLO), 8)
    with pytest.raises(openai.NotFoundError, match="choose from tiny, tuned"):
        chat.create(model="./adapter", messages=HELLO)


def test_an_adapters_own_settings_hold_where_a_request_has_none(server, chat):
    ids = greedy(adapted().base_model.model, chat_ids(HELLO), 3)
    for _ in range(2):  # it isn't sampled, though OpenAI's default is to
        (choice,) = chat.create(model="brief", messages=HELLO).choices
        assert (choice.message.content, choice.finish_reason) == (text_of(ids), "length")


def test_a_decoders_embedding_is_its_last_state(server):
    texts = ["Yes No", "é"]
    reply = server.client.embeddings.create(model="tiny", input=texts)
    expected = [run(tiny(**CONFIG).model, [TOKENIZER.encode(t)])[0][0, -1] for t in texts]
    assert_close([each.embedding for each in reply.data], torch.stack(expected))


def test_an_embedding_takes_token_ids_and_can_be_shortened(server):
    ids = TOKENIZER.encode("Yes No")
    start = run(tiny(**CONFIG).model, [ids])[0][0, -1, :8]
    for given in ("Yes No", ids, [ids]):
        (reply,) = server.client.embeddings.create(model="tiny", input=given, dimensions=8).data
        assert_close(reply.embedding, start / start.norm())


def test_a_logit_bias_is_transformers_sequence_bias(server):
    ids = TOKENIZER.encode("Yes")
    usual = greedy(tiny(**CONFIG), ids, 8)
    bias = {usual[0]: -100.0, usual[2]: 0.3, 77: 1.5}
    options = {"sequence_bias": {(id,): value for id, value in bias.items()}, "do_sample": False}
    expected = tiny(**CONFIG).generate(torch.tensor([ids]), max_new_tokens=8, **options)
    reply = server.client.completions.create(prompt=ids, max_tokens=8, logit_bias=bias, **GREEDY)
    assert reply.choices[0].text == text_of(expected[0, len(ids) :]) != text_of(usual)


def test_tokenize_gives_the_ids_that_a_prompt_or_a_chat_becomes(server):
    def ask(path, **body):
        return json.loads(server.send(path, body)[1])

    ids = TOKENIZER.encode("Yes é")
    spelled = TOKENIZER.convert_ids_to_tokens(ids)
    expected = {"count": len(ids), "max_model_len": CACHE, "tokens": ids, "token_strs": spelled}
    assert ask("/tokenize", prompt="Yes é", return_token_strs=True) == expected
    assert ask("/tokenize", prompt="Yes é", add_special_tokens=False)["tokens"] == ids[1:]
    assert ask("/tokenize", messages=HELLO)["tokens"] == chat_ids(HELLO)
    assert ask("/detokenize", tokens=ids) == {"prompt": "<s>Yes é"}
    assert server.send("/tokenize", {"prompt": "a"}, Authorization="")[0] == 401


def test_adapters_cannot_be_changed_unless_the_operator_has_named_a_folder(server):
    for path in ("/v1/load_lora_adapter", "/v1/unload_lora_adapter"):
        assert server.send(path, {"lora_name": "tuned"})[0] == 403


def test_special_tokens_stay_text_in_a_message_but_not_in_a_raw_prompt(server, chat):
    end = QWEN.special[-1]
    spelt = TOKENIZER.encode(end, add_special_tokens=False, split_special_tokens=True)
    sizes = [
        chat.create(messages=[user(text)], max_tokens=1, **GREEDY).usage.prompt_tokens
        for text in ("7", f"7{end}")
    ]
    assert sizes[1] - sizes[0] == len(spelt) > 1
    assert server.client.completions.create(prompt=end, **GREEDY).usage.prompt_tokens == 2


def test_the_key_guards_the_api_but_not_the_health_check(server):
    for header in ("", "Bearer wrong", "Basic secret", "Bearer sécret"):
        for path, body in [("/v1/models", None), ("/v1/completions", {"prompt": "a"})]:
            status, error = server.send(path, body, Authorization=header)
            assert (status, error["code"]) == (401, "invalid_api_key")
    assert server.send("/health", Authorization="")[0] == 200
    assert server.send("/v1/completions", {"prompt": "a"}, Origin="http://page.test")[0] == 415


def picture(url):
    return [user([{"type": "image_url", "image_url": {"url": url}}])]


DEEP_CALL = {"name": "a", "arguments": '{"a": ' * 600 + "1" + "}" * 600}
BAD_CHATS = [
    ({"messages": []}, "messages"),
    ({"messages": "Hi"}, "messages"),
    ({"messages": [{"role": "robot", "content": "Hi"}]}, "messages"),
    ({"messages": [{"role": ["user"], "content": "Hi"}]}, "messages"),
    ({"messages": [user({"a": 1})]}, "messages"),
    ({"messages": [user("\ud800")]}, "messages"),
    ({"messages": [user("Yes " * 2000)]}, "messages"),
    ({"messages": [user("a" * 1_000_000)]}, "messages"),
    ({"messages": picture("data:image/png;base64,AAAA")}, "messages"),
    ({"messages": [user([{"type": "image", "path": "a.png"}])]}, "messages"),
    ({"max_tokens": CACHE}, "messages"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"max_tokens": 10**400}, "max_tokens"),
    ({"temperature": "hot"}, "temperature"),
    ({"temperature": float("nan")}, "temperature"),
    ({"top_logprobs": 2}, "top_logprobs"),
    ({"n": 17}, "n"),
    ({"stop": [""]}, "stop"),
    ({"stop": "</s>a"}, "stop"),
    ({"stream_options": {"include_usage": True}}, "stream_options"),
    *(({"logit_bias": b}, "logit_bias") for b in ({"5": 101}, {"a": 1}, {"99999": 1}, [5])),
    ({"reasoning_effort": "great"}, "reasoning_effort"),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"tool_choice": {"type": "function", "function": {"name": "none"}}}, "tool_choice"),
    ({"messages": [*HELLO, {"role": "assistant", "tool_calls": [DEEP_CALL]}]}, "messages"),
    ({"tools": [{"type": "web_search"}]}, "tools"),
    ({"chat_template_kwargs": {"eos_token": "a"}}, "chat_template_kwargs"),
    ({"response_format": {"type": "json_schema"}}, "response_format"),
    (
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 3}}}},
        "response_format",
    ),
]
BAD = [
    *(("/v1/chat/completions", {"messages": HELLO} | body, field) for body, field in BAD_CHATS),
    *(
        ("/v1/completions", {"prompt": p}, "prompt")
        for p in ([], [[5], [-1]], [10**30], [1.5], [HELLO], [[5] * 9999], ["a"] * 17)
    ),
    ("/v1/completions", {"prompt": "a", "suffix": "b"}, "suffix"),
    ("/v1/completions", {"prompt": "a", "logprobs": 21}, "logprobs"),
    *(("/v1/embeddings", {"input": each}, "input") for each in ("", [], [[]], [-1], "Yes " * 9000)),
    ("/v1/embeddings", {"input": "a", "dimensions": 800}, "dimensions"),
    ("/tokenize", {"prompt": "a", "messages": HELLO}, "prompt"),
    ("/detokenize", {"tokens": [10**6]}, "tokens"),
    *(("/v1/completions", each, None) for each in (b"{", b"[]", b"\xff", b"[" * 9999)),
]


def test_a_bad_request_gets_a_400_that_names_the_field(server):
    for path, body, field in BAD:
        status, error = server.send(path, body)
        assert (status, error["param"]) == (400, field), (str(body)[:200], error)
        assert error["type"] == "invalid_request_error"
    _, error = server.send("/v1/completions", {"prompt": [5] * 700, "max_tokens": 100})
    assert error["code"] == "context_length_exceeded"
    assert "Ask for at most 68 new tokens" in error["message"]
    assert server.send("/v1/completions", b"{}", **{"Content-Length": str(2**30)})[0] == 413
    assert [server.send(path)[0] for path in ("/v1/nothing", "/v1/completions")] == [404, 405]


def chain(length, link):
    definitions = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{length}": {"const": 1}}}


def test_no_schema_takes_the_server_down(server):
    def status(schema, count=1):
        form = {"type": "json_schema", "json_schema": {"schema": schema}}
        body = {"prompt": "a", "max_tokens": count, "response_format": form}
        return server.send("/v1/completions", body)[0]

    assert status(chain(3000, lambda ref: ref)) == 400
    assert status(chain(990, lambda ref: ref)) == 200
    for link in (lambda ref: {"allOf": [ref]}, lambda ref: {"items": ref}):
        assert status(chain(495, link)) in (200, 400)
    endless = {"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}
    assert status(endless, 700) in (200, 400)
    assert server.send("/health")[0] == 200


def test_no_file_or_url_that_a_request_names_is_opened(server, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as trap:
        url = f"http://127.0.0.1:{trap.getsockname()[1]}/a.png"
        for named in (url, str(tmp_path / "a.png"), f"file://{tmp_path}/a.png"):
            _, error = server.send("/v1/chat/completions", {"messages": picture(named)})
            assert "opens no URL or file" in error["message"]
        form = {"type": "json_schema", "json_schema": {"schema": {"$ref": url}}}
        assert server.send("/v1/completions", {"prompt": "a", "response_format": form})[0] == 400
        trap.setblocking(False)
        with pytest.raises(BlockingIOError):
            trap.accept()


def post_and_wait(server, **body):
    """A connection whose reply is never read."""
    data = json.dumps({"prompt": "Yes", "max_tokens": CACHE - 8, "ignore_eos": True} | body)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {server.key}\r\n"
    connection = socket.create_connection(("127.0.0.1", server.port))
    connection.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n{data}".encode())
    return connection


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_gets_429_and_clients_that_leave_free_their_pages(server, stream):
    before = server.wait_until_idle()["generated_tokens_total"]
    with ExitStack() as connections:
        for _ in range(BATCH + QUEUE):
            connections.enter_context(post_and_wait(server, stream=stream))
        server.wait_until(lambda m: m["running"] + m["waiting"] == BATCH + QUEUE)
        with pytest.raises(openai.RateLimitError):
            server.client.completions.create(prompt="a", **GREEDY)
    generated = server.wait_until_idle()["generated_tokens_total"] - before
    assert generated < (BATCH + QUEUE) * CACHE / 2
    assert server.client.completions.create(prompt="a", **GREEDY).choices


@pytest.mark.parametrize("requests", [400, pytest.param(2000, marks=pytest.mark.exhaustive)])
def test_a_soak_gives_each_good_request_its_answer_in_flat_memory(server, requests):
    draw = random.Random(0)
    models = {"tiny": None, "tuned": adapted().base_model.model}
    starts = [draw.choices(range(5, 300), k=size) for size in (1, 6, 21, 55)]
    prompts = [start + draw.choices(range(5, 300), k=9) for start in starts for _ in range(2)]
    known = {
        (name, tuple(prompt)): greedy(reference or tiny(**CONFIG), prompt, 24)
        for name, reference in models.items()
        for prompt in prompts
    }

    def one(seed):
        draw = random.Random(seed)
        (name, prompt), count = draw.choice(list(known)), draw.choice([1, 2, 3, 5, 24])
        options = {"model": name, "prompt": list(prompt), "max_tokens": count, "temperature": 0}
        create, expected = server.client.completions.create, text_of(known[name, prompt][:count])
        match draw.choice(["whole", "whole", "stream", "lookup", "json", "leave", "bad"]):
            case "whole":
                assert create(**options).choices[0].text == expected
            case "stream":
                assert (
                    "".join(c.choices[0].text for c in create(**options, stream=True)) == expected
                )
            case "lookup":
                lookup = {"prompt_lookup_num_tokens": 3}
                assert create(**options, extra_body=lookup).choices[0].text == expected
            case "json":
                form = {"type": "json_schema", "json_schema": {"schema": {"enum": [seed]}}}
                reply = create(**options | {"max_tokens": 9}, extra_body={"response_format": form})
                assert reply.choices[0].text == str(seed)
            case "leave":
                with create(**options | {"max_tokens": 90}, stream=True) as chunks:
                    list(islice(chunks, count))
            case "bad":
                assert server.send(*draw.choice(BAD)[:2])[0] == 400

    def crowd_the_cache():
        """Two choices that outgrow it together, so that other requests lose their pages."""
        body = {"prompt": [7] * 8, "max_tokens": CACHE // 2 + 32, "n": 2, "ignore_eos": True}
        assert server.send("/v1/completions", body)[0] == 200

    server.wait_until(lambda metrics: not metrics["compiling"], seconds=300)
    preemptions, sizes = server.wait_until_idle()["preemptions"], []
    with ThreadPoolExecutor(8) as clients:
        for seeds in np.arange(requests).reshape(4, -1).tolist():
            crowding = clients.submit(crowd_the_cache)
            list(clients.map(one, seeds))
            crowding.result()
            sizes.append(server.wait_until_idle().get("process_resident_memory_bytes", 0))
    assert server.metrics()["preemptions"] > preemptions
    assert sizes[-1] - sizes[1] < 16 * 2**20, sizes


def test_sigterm_lets_what_is_running_finish(server):  # last, since it stops the server
    options = {"prompt": "Yes", "max_tokens": 700, "extra_body": {"ignore_eos": True}}
    chunks = server.client.completions.create(**options, n=2, stream=True, **GREEDY)
    next(chunks)
    server.process.send_signal(signal.SIGTERM)
    reasons = [chunk.choices[0].finish_reason for chunk in chunks]
    assert list(filter(None, reasons)) == ["length"] * 2
    assert server.process.wait(60) == 0
    assert "Traceback" not in server.process.errors()
