"""One server, which takes pictures and schemas, outlives whatever its clients send."""

import base64
import http.client
import io
import json
import random
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import cache

import psutil
import pytest
from PIL import Image

from tests import smolvlm_reference as smolvlm
from tests.serving.servers import serving

pytestmark = pytest.mark.slow
CHAT, BATCH = "/v1/chat/completions", 4
HELLO = [{"role": "user", "content": "Hello"}]
PYTHON_WORDS = re.compile(
    r"jm\.|max_new_tokens|min_new_tokens|stop_strings|cache_tokens|do_sample|json\.dumps|\bdict"
    r"|instance of|Generator|Pillow|Path\(|sys\.|tokenizer\.|=(True|False)|constrained-|<class"
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    smolvlm.reference().save_pretrained(folder := tmp_path_factory.mktemp("model"))
    smolvlm.processor().save_pretrained(folder)
    flags = [f"--batch-size={BATCH}", "--cache-tokens=1024"]
    with serving(folder, *flags, few_shapes=True) as running:
        yield running
        assert "Traceback" not in running.process.errors()


def following(schema, **fields):
    form = {"type": "json_schema", "json_schema": {"schema": schema}}
    return {"messages": HELLO, "response_format": form, "max_tokens": 24} | fields


def after_a_key(schema):
    """So that it is reached only in the middle of a reply."""
    return {"type": "object", "properties": {"a": schema}, "required": ["a"]}


def file_of(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


@cache
def blank_png(width, height):
    return file_of(Image.new("1", (width, height)))


def showing(*files, **fields):
    urls = ("data:image/png;base64," + base64.b64encode(file).decode() for file in files)
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return {"messages": [{"role": "user", "content": parts}], "max_tokens": 2} | fields


def post_without_reading(server, body):
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    connection.request("POST", CHAT, json.dumps(body))
    return closing(connection)


def sandbox_copies(server):
    copies = []
    for sandbox in psutil.Process(server.process.pid).children():
        with suppress(psutil.NoSuchProcess):
            copies += sandbox.children()
    return copies


LOOP = after_a_key({"$ref": "#/$defs/loop"}) | {"$defs": {"loop": {"$ref": "#/$defs/loop"}}}
OPTIONAL_LETTERS = after_a_key({"type": "string", "pattern": "^" + "a?" * 500 + "b$"})
# It is within every limit on size, but llguidance copies all of the names for each alternative.
COSTLY = {
    "type": "object",
    "required": [f"{number:x}" for number in range(9000)],
    "anyOf": [{"required": [f"key{number}"]} for number in range(300)],
}


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        (LOOP, "a $ref leads only to itself"),
        (OPTIONAL_LETTERS, "too complex"),
        ({"type": "string", "pattern": "a?" * 45_000}, "90,000 characters, and the limit is 2,000"),
        ({"type": "string", "pattern": "(?=a)"}, "a pattern isn't supported: look-around"),
        ({"properties": dict.fromkeys(map(str, range(7000)), True)}, "the limit is"),
    ],
    ids=["loop", "optional-letters", "long-pattern", "look-ahead", "many-properties"],
)
def test_a_schema_that_cannot_be_followed_gets_a_400(server, schema, reason):
    status, error = server.send(CHAT, following(schema))
    assert (status, error["param"]) == (400, "response_format")
    assert reason in error["message"]


def test_a_stream_that_has_begun_ends_with_its_schemas_error(server):
    status, text = server.send(CHAT, following(LOOP, stream=True))
    first, *_, last, done = (event.removeprefix("data: ") for event in text.strip().split("\n\n"))
    assert (status, done) == (200, "[DONE]")
    assert json.loads(first)["choices"][0]["delta"]["role"] == "assistant"
    assert json.loads(last)["error"]["param"] == "response_format"


def test_a_costly_schema_is_stopped_at_its_budget(server):
    status, error = server.send(CHAT, following(COSTLY))
    assert (status, "too much time or memory" in error["message"]) == (400, True)


def test_a_schema_costs_nothing_once_its_client_has_left(server):
    def departures():
        text = server.send("/metrics")[1]
        return sum(map(float, re.findall(r'requests_total\{.*"499"\} (\S+)', text)))

    before, clients = departures(), 32
    with ExitStack() as connections:
        for _ in range(clients):
            connections.enter_context(post_without_reading(server, following(COSTLY)))
        server.wait_until(lambda _: sandbox_copies(server))
        assert server.send(CHAT, {"messages": HELLO, "max_tokens": 2})[0] == 200
    # One that had been worked on until its budget ran out would count as a 400.
    server.wait_until(lambda _: departures() >= before + clients / 2 and not sandbox_copies(server))


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        (lambda: [blank_png(49_000_000, 1)], "The limit is 65,535 for a side"),
        (lambda: [blank_png(8000, 8000)], "60,000,000 in all"),
        (lambda: [blank_png(7000, 7000)] * 5, "245,000,000 pixels together"),
        (lambda: [blank_png(1, 1)] * 501, "501 pictures, and the limit is 500"),
        (lambda: [file_of(smolvlm.WIDE)[:200]], "Picture 1 is damaged"),
        (lambda: [blank_png(1, 1), file_of(smolvlm.WIDE, "TIFF")], "Picture 2 isn't a PNG"),
    ],
    ids=["strip", "large", "together", "many", "cut", "tiff"],
)
def test_a_picture_beyond_the_limits_gets_a_400(server, files, reason):
    status, error = server.send(CHAT, showing(*files()))
    assert (status, error["param"]) == (400, "messages")
    assert reason in error["message"]


def test_a_picture_comes_inline_beside_a_text(server):
    processor, message = smolvlm.processor(), smolvlm.user(smolvlm.WIDE, "What?")
    ids = smolvlm.continuation(smolvlm.reference(), smolvlm.inputs_of(processor, [message]), 5)
    body = showing(file_of(smolvlm.WIDE), max_tokens=5, temperature=0)
    body["messages"][0]["content"].append({"type": "text", "text": "What?"})
    reply = server.client.chat.completions.create(model="tiny", **body)
    assert reply.choices[0].message.content == processor.decode(ids, skip_special_tokens=True)


def test_a_picture_is_turned_upright_and_the_longest_strip_is_answered(server):
    def reply(file):
        status, text = server.send(CHAT, showing(file, max_tokens=5, temperature=0))
        assert status == 200
        return json.loads(text)["choices"]

    exif = Image.Exif()
    exif[0x0112] = 6
    on_its_side = smolvlm.WIDE.transpose(Image.Transpose.ROTATE_90)
    assert reply(file_of(on_its_side, exif=exif)) == reply(file_of(smolvlm.WIDE))
    assert reply(file_of(on_its_side)) != reply(file_of(smolvlm.WIDE))
    assert reply(blank_png(65_535, 1))


def test_a_file_that_is_valid_in_two_formats_is_read_in_the_one_that_was_checked(server):
    def reply(file):
        return json.loads(server.send(CHAT, showing(file, temperature=0))[1])["choices"]

    webp = file_of(Image.new("RGB", (8, 8), "red"), "WEBP")
    also_photo_cd = webp.ljust(2048, b"\0") + b"PCD_" + bytes(800_000)
    assert reply(also_photo_cd) == reply(webp)


def test_waiting_requests_hold_their_files_and_not_their_pixels(server):
    memory, waiting = psutil.Process(server.process.pid).memory_info, 4
    ahead = {"messages": HELLO, "max_tokens": 1000, "ignore_eos": True, "n": 128}
    with ExitStack() as connections:
        connections.enter_context(post_without_reading(server, ahead))
        server.wait_until(lambda metrics: metrics["waiting"])
        before = memory().rss
        body = showing(blank_png(7000, 7000), n=32)
        for _ in range(waiting):
            connections.enter_context(post_without_reading(server, body))
        server.wait_until(lambda metrics: metrics["waiting"] > 128 + 32 * (waiting - 1))
        assert memory().rss - before < 7000 * 7000  # a byte for each pixel of just one
    server.wait_until_idle()


def test_a_body_of_very_many_fields_is_refused_before_it_is_parsed(server):
    fields = ",".join(f'"{number:x}":0' for number in range(1_400_000))
    status, error = server.send(CHAT, f"{{{fields}}}".encode())
    assert (status, "over 250,000 strings" in error["message"]) == (400, True)
    punctuation = {"messages": HELLO, "max_tokens": 1, "user": '[{\\",' * 1_000_000}
    assert server.send(CHAT, punctuation)[0] == 200


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"stop": ["a"] * 33}, "stop: It has 33 items, and the limit is 32."),
        ({"stop": ["a" * 999] * 3}, "stop: It has 2,997 characters, and the limit is 2,000."),
        ({"response_format": "json"}, "response_format: It must be an object."),
        ({"tools": [{"type": "function"}]}, "tools: 0.function: It is required."),
        ({"stream_options": {"a": 1, "b": 2}}, "stream_options: a: This server doesn't support"),
        (following({}, min_tokens=2), "a minimum number of tokens"),
        ({"messages": [{"role": "assistant"}]}, '{"role": "assistant", "content": null}'),
        ({"messages": [{"role": "assistant", "tool_calls": [None]}]}, "the tool call null"),
    ],
)
def test_a_refusal_speaks_of_the_requests_own_fields(server, fields, message):
    status, error = server.send(CHAT, {"messages": HELLO} | fields)
    assert status == 400
    assert message in error["message"]


def test_a_prompt_that_names_a_file_is_only_text(server, tmp_path):
    smolvlm.WIDE.save(file := tmp_path / "my photo.png")
    for prompt in (str(file), "missing.png"):
        assert server.send("/v1/completions", {"prompt": prompt, "max_tokens": 1})[0] == 200


def test_a_client_learns_nothing_of_anothers_prompt_from_the_cache(server):
    def cached(salt=None, **headers):
        body = {"prompt": "The password is swordfish.", "max_tokens": 1, "cache_salt": salt}
        usage = json.loads(server.send("/v1/completions", body, **headers)[1])["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    elsewhere = {"X-Forwarded-For": "127.0.0.2"}  # as a proxy on this machine says it
    assert cached() < cached()
    assert [cached(Authorization="Bearer other"), cached(**elsewhere), cached("ours")] == [0, 0, 0]
    assert cached("ours", **elsewhere) > 0


def test_a_web_page_cannot_reach_a_local_server_under_its_own_name(server):
    def status(host):
        headers = {"Host": host, "Origin": f"http://{host}", "Content-Type": "application/json"}
        return server.send(CHAT, {"messages": HELLO, "max_tokens": 1}, **headers)[0]

    assert [status(host) for host in ("page.test", "localhost:1", "[::1]:1")] == [403, 200, 200]


ODD_VALUES = [
    *(None, True, 0, -1, 1, 2, 2**31, 10**30, 1e-45, 1e308, 0.5, float("inf")),
    *("", "a", "\ud800", "<image>", "\ufdd1", "required", [], [[]], [""], [0], {}, {"type": []}),
]
FIELDS = [
    *("n", "seed", "stop", "temperature", "top_p", "top_k", "min_p", "min_tokens", "max_tokens"),
    *("presence_penalty", "repetition_penalty", "ignore_eos", "prompt_lookup_num_tokens"),
    *("logprobs", "top_logprobs", "tools", "tool_choice", "chat_template_kwargs", "cache_salt"),
    *("stream", "stream_options", "response_format", "messages", "model", "unheard_of"),
]
MESSAGE_KEYS = ["role", "content", "name", "tool_calls", "reasoning", "refusal", "image", "weight"]


def random_schema(draw, depth=3):
    def inner():
        return random_schema(draw, depth - 1)

    def pattern():
        atoms = draw.choices(["a?", ".*", "[ab]{9}", "(a|b?)+", r"\w", r"\p{L}", "(", "$"], k=3)
        return "".join(atoms) * draw.choice([1, 1, 30])

    leaves = [
        lambda: draw.choice([True, False, {"$ref": "#"}, {"$ref": "#/none"}, LOOP]),
        lambda: {"type": "string", "pattern": pattern()},
        lambda: {"type": "number", "minimum": draw.choice(ODD_VALUES), "multipleOf": 7},
        lambda: {draw.choice(["enum", "const", "format", "type"]): draw.choice(ODD_VALUES)},
    ]
    branches = [
        lambda: after_a_key(inner()),
        lambda: {"type": "array", "items": inner(), "minItems": draw.choice([0, 2, 10**9])},
        lambda: {draw.choice(["anyOf", "allOf", "oneOf"]): [inner(), inner()]},
    ]
    return draw.choice(leaves + 2 * branches if depth else leaves)()


def random_picture(draw):
    size = draw.choice([(1, 1), (40, 30), (3000, 1), (1, 3000)])
    mode, format = draw.choice([("RGB", "JPEG"), ("P", "GIF"), ("RGBA", "WEBP"), ("I;16", "PNG")])
    data = bytearray(file_of(smolvlm.picture(*size).convert("L").convert(mode), format))
    for _ in range(draw.choice([0, 1, 4])):
        data[draw.randrange(len(data))] = draw.randrange(256)
    return bytes(data)


def random_body(draw):
    match draw.choice(["schema", "picture", "fields", "message"]):
        case "schema":
            schema = {"allOf": [random_schema(draw)]}
            return following(schema, n=draw.choice([1, 3]), stream=draw.random() < 0.3, seed=0)
        case "picture":
            return showing(*(random_picture(draw) for _ in range(draw.choice([1, 2]))))
        case "fields":
            odd = {draw.choice(FIELDS): draw.choice(ODD_VALUES) for _ in range(draw.choice([1, 2]))}
            return {"messages": HELLO, "max_completion_tokens": 2} | odd
    message = {"role": draw.choice(["user", "assistant", "tool"]), "content": "a"}
    message[draw.choice(MESSAGE_KEYS)] = draw.choice(ODD_VALUES)
    return {"messages": [*HELLO, message], "max_tokens": 2}


@pytest.mark.parametrize(
    "seeds",
    [range(100), pytest.param(range(100, 2000), marks=pytest.mark.exhaustive)],
    ids=["some", "many"],
)
def test_whatever_others_send_a_plain_request_gets_its_answer(server, seeds):
    processor, question = smolvlm.processor(), smolvlm.user(smolvlm.SQUARE)
    ids = smolvlm.continuation(smolvlm.reference(), smolvlm.inputs_of(processor, [question]), 12)
    expected = processor.decode(ids, skip_special_tokens=True)
    plain = showing(file_of(smolvlm.SQUARE), max_tokens=12, temperature=0)

    def stranger(seed):
        draw = random.Random(seed)
        body = random_body(draw)
        if draw.random() < 0.1:
            with post_without_reading(server, body):
                return "left"
        status, reply = server.send(CHAT, body)
        assert status in (200, 400, 404), (seed, reply)
        if status == 200:
            assert "server_error" not in reply, seed
        else:
            assert not PYTHON_WORDS.search(reply["message"]), (seed, reply)
        return status

    with ThreadPoolExecutor(BATCH) as clients:
        outcomes = [clients.submit(stranger, seed) for seed in seeds]
        while not outcomes[-1].done():
            status, reply = server.send(CHAT, plain)
            assert status == 200, reply
            assert json.loads(reply)["choices"][0]["message"]["content"] == expected
    assert {200, 400, "left"} <= {outcome.result() for outcome in outcomes}
    server.wait_until_idle()
    server.wait_until(lambda _: not sandbox_copies(server))
