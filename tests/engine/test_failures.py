"""Whatever one request or one adapter does, the others finish as they would have alone."""

import random
from collections import defaultdict

import numpy as np
import peft
import pytest
import torch

import jaxmodels as jm
from jaxmodels.engine.failures import NotFinite
from jaxmodels.engine.runner import Runner
from jaxmodels.engine.sampling import argmax
from jaxmodels.engine.sequence import Sequence
from tests.common import byte_tokenizer, mesh, token_ids
from tests.engine.common import answers
from tests.marks import exhaustive, slow
from tests.references import build, greedy, tiny

TALKER = {"vocab_size": 259, "eos_token_id": 2}
GUILTY = [7] * 9
INNOCENT = [token_ids(length, seed=length).tolist() for length in (5, 12, 3)]


class Panic(BaseException):
    """As Rust libraries raise."""


@pytest.fixture(scope="module")
def model():
    return jm.load(tiny(**TALKER))


def error_beside_others(engine, reference, **options):
    """The guilty request's error. The others' streamed tokens must be transformers'."""
    before = [engine.add(prompt, max_new_tokens=10) for prompt in INNOCENT[:1]]
    guilty = engine.add(GUILTY, max_new_tokens=10, **options)
    after = [engine.add(prompt, max_new_tokens=10) for prompt in INNOCENT[1:]]
    updates = []
    while engine.is_busy:
        updates += engine.step()
    for id, prompt in zip(before + after, INNOCENT, strict=True):
        streamed = [token for update in updates if update.id == id for token in update.token_ids]
        assert streamed == greedy(reference, prompt, 10)
    assert sorted(update.id for update in updates if update.is_last) == [0, 1, 2, 3]
    assert engine.load.free_pages == engine.load.pages
    return next(update for update in updates if update.id == guilty and update.is_last).error


def fail_when(monkeypatch, cls, method, fails, error):
    original = getattr(cls, method)

    def failing(*args, **kwargs):
        if fails(*args):
            raise error
        return original(*args, **kwargs)

    monkeypatch.setattr(cls, method, failing)


def is_guilty(sequence):
    return sequence.request.prompt.ids == GUILTY


def has_guilty_row(step):
    return any(is_guilty(span.sequence) for _, span in step.spans())


@pytest.mark.parametrize("error", [KeyError("oops"), Panic("oops")], ids=["exception", "panic"])
@pytest.mark.parametrize(
    ("cls", "method", "fails"),
    [
        (Sequence, "allowed_tokens", lambda sequence, n, _: is_guilty(sequence) and n == 3),
        (Sequence, "append", lambda s, *_: is_guilty(s) and s.answer_length == 3),
        (Sequence, "take_update", is_guilty),
        (Sequence, "completion", is_guilty),
        (Runner, "_rows", lambda _, step: has_guilty_row(step) and step.width > 1),
        (Runner, "_rows", lambda _, step: has_guilty_row(step) and step.width == 1),
    ],
    ids=["mask", "detokenizing", "streaming", "parsing", "prefill", "decode"],
)
@pytest.mark.slow
def test_an_exception_ends_only_the_request_that_causes_it(
    model, monkeypatch, cls, method, fails, error
):
    fail_when(monkeypatch, cls, method, fails, error)
    engine = jm.Engine(model, byte_tokenizer(), batch_size=3, cache_tokens=256)
    assert "oops" in str(error_beside_others(engine, tiny(**TALKER)))


@pytest.mark.slow
def test_a_step_that_fails_once_through_no_requests_fault_ends_none(model, monkeypatch):
    calls = iter(range(1000))
    fail_when(monkeypatch, Runner, "sample", lambda *_: next(calls) == 4, MemoryError())
    engine = jm.Engine(model, byte_tokenizer(), batch_size=3, cache_tokens=256)
    assert error_beside_others(engine, tiny(**TALKER)) is None
    assert next(calls) > 4


@pytest.mark.parametrize(
    ("config", "sizes"),
    [
        slow(TALKER, {}),
        exhaustive({"family": "mixtral", "intermediate_size": 20}, {"ep": 2}),
        exhaustive({}, {"pp": 2, "dp": 2}),
    ],
    ids=str,
)
@pytest.mark.parametrize("options", [{}, {"prompt_lookup_num_tokens": 3}], ids=str)
def test_a_nan_ends_only_the_request_that_has_it(config, sizes, options):
    reference = build(**config)
    expected = [greedy(reference, prompt, 10) for prompt in INNOCENT]
    unused = set(greedy(reference, GUILTY, 8)) - {*np.concatenate([*INNOCENT, *expected])}
    reference.model.embed_tokens.weight.data[min(unused)] = np.nan
    model = jm.load(reference, mesh=mesh(**sizes) if sizes else None)
    engine = jm.Engine(model, batch_size=3, cache_tokens=256)
    assert isinstance(error_beside_others(engine, reference, **options), NotFinite)


@pytest.mark.slow
def test_a_nan_in_a_draft_that_would_be_rejected_is_no_fault(monkeypatch):
    reference = build(**TALKER)
    expected = greedy(reference, GUILTY, 10)
    poisoned = min({*range(8, 50)} - {*expected})
    reference.model.embed_tokens.weight.data[poisoned] = np.nan
    monkeypatch.setattr("jaxmodels.engine.speculation.look_up_drafts", lambda *_: [poisoned])
    engine = jm.Engine(jm.load(reference), batch_size=3, cache_tokens=256)
    (result,) = answers(engine, [GUILTY], max_new_tokens=10, prompt_lookup_num_tokens=1)
    assert result.token_ids == expected


@pytest.mark.parametrize("tp", [1, 2])
def test_an_infinite_logit_is_an_error_and_not_the_likeliest_token(tp):
    logits = np.float32([[0, np.inf, 1], [0, -np.inf, 1], [2, np.nan, 1], [0, 3, 3]])
    assert argmax(logits, jm.load(tiny(), mesh=mesh(tp)).head).tolist() == [-1, 2, -1, 1]


@pytest.mark.parametrize(("dtype", "value"), [("float32", np.nan), ("float16", 4e4)])
def test_an_adapter_that_would_make_every_row_non_finite_is_refused(tmp_path, dtype, value):
    config = peft.LoraConfig(r=2, lora_alpha=4, target_modules=["q_proj"])
    adapted = peft.get_peft_model(build(), config)
    with torch.no_grad():
        adapted.base_model.model.model.layers[1].self_attn.q_proj.lora_B.default.weight[0] = value
    adapted.save_pretrained(tmp_path)
    with pytest.raises(jm.JaxModelsError, match=f"'diverged' has values.*finite in {dtype}"):
        jm.Engine(jm.load(tiny(), dtype=dtype), adapters={"diverged": tmp_path})


@pytest.mark.parametrize("name", ["model", "tokenizer", "batch_size"])
def test_what_an_engine_was_built_from_cannot_be_replaced(model, name):
    engine = jm.Engine(model, cache_tokens=64)
    with pytest.raises(AttributeError, match=name):
        setattr(engine, name, getattr(engine, name))


@pytest.mark.slow
def test_requests_that_fail_only_together_finish_after_a_few_failures(model, monkeypatch, caplog):
    def is_crowded(_, step):
        return len({span.sequence for span in step.rows if span}) > 1

    fail_when(monkeypatch, Runner, "_rows", is_crowded, MemoryError("no room"))
    engine = jm.Engine(model, batch_size=3, cache_tokens=256)
    results = answers(engine, INNOCENT, max_new_tokens=30, eos_token_id=[])
    expected = [greedy(tiny(**TALKER), prompt, 30, eos_token_id=None) for prompt in INNOCENT]
    assert [result.token_ids for result in results] == expected
    assert 1 <= caplog.text.count("no room") <= 4  # for trials of 2, 4, 8 and 16 tokens


@pytest.mark.slow
def test_a_request_is_not_blamed_for_the_last_step_of_one_that_was_cancelled(model, monkeypatch):
    fail_when(monkeypatch, Runner, "score", lambda *_: True, KeyError("oops"))
    engine = jm.Engine(model, batch_size=3, cache_tokens=256)
    guilty = engine.add(GUILTY, prompt_logprobs=True)
    engine.step()  # which only queues its prefill
    engine.cancel(guilty)
    engine.add(INNOCENT[0], max_new_tokens=10)
    while engine.is_busy:
        updates = engine.step()
    assert updates[0].completion.token_ids == greedy(tiny(**TALKER), INNOCENT[0], 10)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("sizes", "has_assistant"),
    [({}, False), ({}, True), ({"dp": 2}, False)],
    ids=["multi-step", "assistant", "dp"],
)
def test_any_mix_of_faults_and_cancels_leaves_the_others_their_tokens(
    monkeypatch, sizes, has_assistant, all_programs
):
    """The cache is so small that requests preempt each other, and prompts share their starts."""
    poisoned, raising = 5, 6  # one token's embedding is NaN, and a step that has the other raises
    reference, rng = build(**TALKER), random.Random(0)
    prompts = [[9] * 20 + token_ids(length, seed=length).tolist() for length in range(1, 13)]
    prompts += [[9] * 20 + [bad] + [8] * after for bad in (poisoned, raising) for after in (0, 3)]
    expected = [greedy(reference, prompt, 24, eos_token_id=None) for prompt in prompts]
    reference.model.embed_tokens.weight.data[poisoned] = np.nan

    def has_raising_token(_, step):
        return any(span and raising in span.sequence.tokens for span in step.rows)

    fail_when(monkeypatch, Runner, "_rows", has_raising_token, KeyError("oops"))
    model = jm.load(reference, mesh=mesh(**sizes) if sizes else None)
    assistant = jm.load(tiny(**TALKER)) if has_assistant else None
    engine = jm.Engine(model, batch_size=4, cache_tokens=128, assistant_model=assistant)
    chosen, streamed, errors, cancelled = [], defaultdict(list), {}, set()
    for _ in range(20_000):
        if len(chosen) < 60 and rng.random() < 0.15:
            chosen.append(number := rng.randrange(len(prompts)))
            drafts = {"prompt_lookup_num_tokens": rng.choice([0, 3])}
            engine.add(prompts[number], max_new_tokens=24, eos_token_id=[], **drafts)
        if rng.random() < 0.03 and (unfinished := {*range(len(chosen))} - {*errors} - cancelled):
            cancelled.add(id := min(unfinished))
            engine.cancel(id)
        for update in engine.step():
            assert update.id not in {*errors, *cancelled}
            streamed[update.id] += update.token_ids
            if update.is_last:
                errors[update.id] = update.error
        if len(chosen) == 60 and not engine.is_busy:
            break

    assert {*errors, *cancelled} == {*range(60)}
    for id, error in errors.items():
        prompt, answer = prompts[chosen[id]], expected[chosen[id]]
        if {poisoned, raising} & {*prompt, *answer[:-1]}:
            assert isinstance(error, NotFinite | KeyError)
        else:
            assert (error, streamed[id]) == (None, answer)
    assert sum(error is None for error in errors.values()) > 10
    assert engine.load.preemptions or has_assistant  # with this seed, that case has none
    assert engine.load.free_pages == engine.load.pages
