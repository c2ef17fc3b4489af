"""The engine's thread outlives faults that no request is meant to be able to cause."""

from dataclasses import replace

import pytest

import jaxmodels as jm
from jaxmodels.engine.constraint import Constraint
from jaxmodels.engine.engine import requests_of
from jaxmodels.engine.failures import NotFinite
from jaxmodels.serving.errors import generation_failure
from jaxmodels.serving.worker import Generate, Stop, Worker
from tests.common import byte_tokenizer, seeded_llama

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def engine():
    return jm.Engine(seeded_llama(vocab_size=259), byte_tokenizer(), cache_tokens=256)


@pytest.fixture
def plain(engine):
    return requests_of(engine).prepare(["Hi"], {"max_new_tokens": 1})[0]


def last_results(engine, *requests):
    """Each request is sent once the one before it is over."""
    worker = Worker(engine, None, hosts=1)
    commands = (Generate(ticket, request) for ticket, request in enumerate(requests))
    results = []

    def send_next():
        worker.send(next(commands, Stop()))

    def deliver(delivered):
        results.extend(result for _, result in delivered)
        send_next()

    send_next()
    worker.run(deliver)
    return results


def fail(*arguments):
    raise OSError("/home/operator/secret")


def test_a_request_that_the_engine_cannot_take_fails_alone(engine, plain):
    broken = replace(plain, constraint=Constraint("no grammar", 259))
    refused, answered = last_results(engine, broken, plain)
    assert generation_failure(refused, plain.options).status == 400
    assert answered.completion.finish_reason == "length"


def test_a_failed_step_is_a_500_that_tells_only_the_operator_why(
    engine, plain, caplog, monkeypatch
):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine, "step", lambda: patch.undo() or fail())
        monkeypatch.setattr(engine, "compile", lambda: None)  # the devices are sound
        failed, answered = last_results(engine, plain, plain)
    assert answered.completion.finish_reason == "length"
    error = generation_failure(failed, plain.options)
    assert (error.status, "secret" in str(error.body), "secret" in caplog.text) == (
        500,
        False,
        True,
    )
    assert generation_failure(NotFinite(), plain.options).status == 500


def test_the_worker_stops_if_the_devices_are_lost(engine, plain, monkeypatch):
    monkeypatch.setattr(engine, "step", fail)
    monkeypatch.setattr(engine, "compile", fail)
    with pytest.raises(OSError, match="secret"):
        last_results(engine, plain)
