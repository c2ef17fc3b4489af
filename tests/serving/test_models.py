"""Servers for other kinds of model, on two hosts, and those that refuse to start."""

import json
import signal
import socket

import openai
import pytest
import torch

from jaxmodels.cli import main
from tests.common import assert_close, byte_tokenizer
from tests.references import build_bert, greedy, run, tiny, word_tokenizer, words
from tests.serving.servers import OLD_ROUTE, Server, serving, started

pytestmark = OLD_ROUTE
TOKENIZER = byte_tokenizer()


@pytest.fixture
def talker(tmp_path):
    tiny(vocab_size=259).save_pretrained(tmp_path)
    TOKENIZER.save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.slow
def test_an_encoder_gives_embeddings_and_nothing_else(tmp_path):
    reference = build_bert(vocab_size=259).base_model
    reference.save_pretrained(tmp_path)
    TOKENIZER.save_pretrained(tmp_path)
    texts = ["a" * (1 + 7 * n % 60) for n in range(70)]  # more than one turn's work
    expected = torch.stack([run(reference, [TOKENIZER.encode(t)])[0][0].mean(0) for t in texts])
    with serving(tmp_path, "--tp=2") as server:
        for form in ({}, {"encoding_format": "float"}):
            reply = server.client.embeddings.create(model="tiny", input=texts, **form)
            assert_close([each.embedding for each in reply.data], expected)
        assert reply.usage.prompt_tokens == sum(1 + len(text) for text in texts)
        with pytest.raises(openai.BadRequestError, match="only embeddings"):
            server.client.completions.create(model="tiny", prompt="a")


@pytest.mark.slow
def test_a_cross_encoder_reranks_and_says_so_when_asked_for_embeddings(tmp_path):
    reference = build_bert("BertForSequenceClassification", num_labels=1)
    reference.save_pretrained(tmp_path)
    (tokenizer := word_tokenizer()).save_pretrained(tmp_path)
    query, documents = words(2), [words(count, seed=count) for count in (1, 7, 3, 5)]
    pairs = [tokenizer(query, document, return_tensors="pt") for document in documents]
    scores = [reference(**pair).logits.sigmoid().item() for pair in pairs]
    best = sorted(range(4), key=lambda index: -scores[index])[:3]
    with serving(tmp_path) as server:
        given = [{"text": documents[0]}, *documents[1:]]
        _, text = server.send("/v1/rerank", {"query": query, "documents": given, "top_n": 3})
        results, usage = (json.loads(text)[key] for key in ("results", "usage"))
        assert [result["index"] for result in results] == best
        assert [result["document"]["text"] for result in results] == [documents[i] for i in best]
        assert_close([result["relevance_score"] for result in results], [scores[i] for i in best])
        assert usage["total_tokens"] == sum(pair.input_ids.numel() for pair in pairs)
        for bad in ([], [3], ["a " * 99]):
            status, error = server.send("/v1/rerank", {"query": query, "documents": bad})
            assert (status, error["param"]) == (400, "documents")
        with pytest.raises(openai.BadRequestError, match="Use /v1/rerank"):
            server.client.embeddings.create(model="tiny", input="a")


@pytest.mark.slow
def test_the_first_of_two_hosts_takes_requests_and_both_step(talker):
    with socket.create_server(("127.0.0.1", 0)) as free:
        flags = [f"--coordinator=127.0.0.1:{free.getsockname()[1]}", "--hosts=2"]
    flags += ["--tp=2", "--dp=2", "--dtype=float32", "--name=tiny", "--cache-tokens=1024"]
    flags += ["--batch-size=4"]
    with (
        started(talker, *flags, "--host-index=0", few_shapes=True, JAX_PLATFORMS="cpu") as first,
        started(talker, *flags, "--host-index=1", few_shapes=True, JAX_PLATFORMS="cpu") as second,
    ):
        server, prompts = Server(first, None), ["One", "Two, and more than a page of it", "3"]
        create = server.client.completions.create
        with create(model="tiny", prompt="a", max_tokens=400, stream=True) as abandoned:
            next(abandoned)
        reply = create(model="tiny", prompt=prompts, temperature=0, echo=True, logprobs=1)
        for prompt, choice in zip(prompts, reply.choices, strict=True):
            ids = greedy(tiny(vocab_size=259), TOKENIZER.encode(prompt), 16)
            assert choice.text == prompt + TOKENIZER.decode(ids, skip_special_tokens=True)
        form = {
            "response_format": {"type": "json_schema", "json_schema": {"schema": {"const": 42}}}
        }
        assert create(model="tiny", prompt="a", extra_body=form).choices[0].text == "42"
        loop = {"type": "array", "minItems": 1, "items": {"$ref": "#/items"}}
        form["response_format"]["json_schema"]["schema"] = loop
        with pytest.raises(openai.BadRequestError, match="to its end"):  # on both hosts at once
            create(model="tiny", prompt="a", extra_body=form)
        assert len(server.client.embeddings.create(model="tiny", input="a").data[0].embedding) == 72
        server.wait_until_idle()
        for process in (second, first):
            process.send_signal(signal.SIGTERM)
        assert [first.wait(60), second.wait(60)] == [0, 0]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--port=70000", "--port is 70000"),
        ("--port={taken}", "Choose another --host or --port"),
        ("--api-key=", "not empty"),
        ("--adapter=./folder", "takes NAME=FOLDER"),
        ("--adapter=a={model}", "isn't a PEFT adapter"),
        ("--num-assistant-tokens=2", "needs an --assistant-model"),
    ],
)
def test_a_mistake_stops_it_before_the_weights_are_read(talker, flag, message, capsys, monkeypatch):
    (talker / "model.safetensors").unlink()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flag = flag.format(taken=taken.getsockname()[1], model=talker)
        with pytest.raises(SystemExit, match="2"):
            main(["serve", str(talker), "--port=0", flag])
    assert message in capsys.readouterr().err
