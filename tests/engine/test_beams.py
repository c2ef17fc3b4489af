"""Beam search and the rules for tokens, beside transformers' `generate`."""

import numpy as np
import pytest

import jaxmodels as jm
from tests import encoder_decoders, references
from tests.common import assert_close, byte_tokenizer, mesh, token_ids
from tests.encoder_decoders import generated

PROMPTS = [token_ids(length, seed=length).tolist() for length in (5, 16, 37)]
ENDINGS = list(range(7, 100, 31))  # enough that answers end at many lengths


def assert_searches_as(reference, generator, prompts, **options):
    count = options["num_beams"]
    results = generator.generate(prompts, num_return_sequences=count, **options)
    for place, prompt in enumerate(prompts):
        answers, scores = generated(reference, prompt, num_return_sequences=count, **options)
        own = results[place * count : (place + 1) * count]
        assert [result.token_ids for result in own] == answers
        assert_close([result.beam_score for result in own], scores)


def finish(engine):
    updates = []
    while engine.is_busy:
        updates += engine.step()
    return {update.id: update.error or update.completion for update in updates if update.is_last}


@pytest.fixture(scope="module")
def llama():
    return jm.load(references.tiny(), progress=False)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"length_penalty": 2.0, "early_stopping": True, "min_new_tokens": 6},
        {"length_penalty": -0.5, "repetition_penalty": 1.4},
        {"early_stopping": "never", "no_repeat_ngram_size": 2, "forced_eos_token_id": 7},
    ],
)
def test_a_decoders_beams(llama, options):
    options = {"num_beams": 4, "max_new_tokens": 24, "eos_token_id": ENDINGS} | options
    assert_searches_as(references.tiny(), jm.Generator(llama), PROMPTS, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"no_repeat_ngram_size": 1, "max_new_tokens": 30},
        {"min_length": 22, "max_length": 45},
        {"suppress_tokens": list(range(0, 90, 2)), "begin_suppress_tokens": list(range(60))},
        {"forced_bos_token_id": 9, "begin_suppress_tokens": list(range(10, 90))},
        {"forced_eos_token_id": 7, "min_new_tokens": 20},
    ],
)
def test_rules_without_beams(llama, options):
    prompts = [[5], *PROMPTS[:2]]
    options = {"eos_token_id": ENDINGS} | options
    options = options if "max_length" in options else {"max_new_tokens": 12} | options
    expected = [generated(references.tiny(), prompt, **options)[0][0] for prompt in prompts]
    generator = jm.Generator(llama)
    assert [result.token_ids for result in generator.generate(prompts, **options)] == expected
    assert generator.generate([5], **options)[0].token_ids == expected[0]  # several steps at once


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options", "where"),
    [
        ("mistral", {"sliding_window": 9}, {"tp": 2, "dp": 2}),
        (
            "lfm2",
            {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
            {},
        ),
    ],
)
def test_beams_share_every_kind_of_state(family, options, where):
    reference = references.build(family, **options)
    generator = jm.Generator(jm.load(reference, mesh=mesh(**where), progress=False))
    assert_searches_as(
        reference, generator, PROMPTS, num_beams=3, max_new_tokens=40, eos_token_id=7
    )


def test_a_generation_config_is_followed_whole():
    settings = {"num_beams": 3, "length_penalty": 2.0, "early_stopping": True, "min_length": 9}
    settings |= {"max_length": 21, "no_repeat_ngram_size": 2, "forced_bos_token_id": 0}
    reference = encoder_decoders.build("bart")
    reference.generation_config.update(**settings)
    prompts = [[0, *prompt, 2] for prompt in PROMPTS]
    generator = jm.Generator(jm.load(reference, progress=False))
    for prompt, result in zip(prompts, generator.generate(prompts), strict=True):
        (answer,), (score,) = generated(reference, prompt)
        assert result.token_ids == answer
        assert_close(result.beam_score, score)
    (shorter,) = generator.generate(prompts[0], length_penalty=-1.0)
    assert [shorter.token_ids] == generated(reference, prompts[0], length_penalty=-1.0)[0]
    # A method that the caller asks for replaces the checkpoint's.
    (sampled,) = generator.generate(prompts[0], top_k=1)
    assert [sampled.token_ids] == generated(reference, prompts[0], num_beams=1)[0]


@pytest.mark.slow
def test_searches_share_pages_and_survive_a_crowded_cache(llama):
    options = {"max_new_tokens": 24, "eos_token_id": []}
    engine = jm.Engine(llama, batch_size=4, cache_tokens=16 * 15)
    prompt = token_ids(64).tolist()
    engine.add(prompt, num_beams=4, **options)
    for _ in range(8):
        engine.step()
    assert engine.load.pages - engine.load.free_pages <= 4 + 4  # the prompt's, and one for each
    finish(engine)

    asked = [(prompt, beams) for prompt in PROMPTS for beams in (4, 1, 3)]
    ids = [engine.add(prompt, num_beams=beams, **options) for prompt, beams in asked]
    cancelled = engine.add(prompt, num_beams=2, **options)
    for _ in range(5):
        engine.step()
    engine.cancel(cancelled)
    engine.cancel(ids.pop(0))
    engine.release_cache()
    results = finish(engine)
    assert engine.load.preemptions > 0
    assert engine.load.free_pages == engine.load.pages
    for id, (prompt, beams) in zip(ids, asked[1:], strict=True):
        answers, _ = generated(
            references.tiny(), prompt, num_beams=beams, max_new_tokens=24, eos_token_id=None
        )
        assert results[id].token_ids == answers[0]


@pytest.mark.slow
def test_a_search_that_outgrows_the_whole_cache_ends_alone(llama):
    engine = jm.Engine(llama, cache_tokens=64)
    with pytest.raises(jm.JaxModelsError, match="beams may need 85 tokens"):
        engine.add(PROMPTS[0], num_beams=4, max_new_tokens=20)
    engine._recover_from_error = pytest.fail
    search = engine.add(PROMPTS[0], num_beams=8, max_new_tokens=4)
    plain = engine.add(PROMPTS[0], max_new_tokens=4)
    results = finish(engine)
    assert "no room for 8 beams" in str(results[search])
    assert results[plain].token_ids == references.greedy(references.tiny(), PROMPTS[0], 4)


def test_a_searchs_text_and_logprobs():
    reference, tokenizer = references.tiny(vocab_size=300), byte_tokenizer()
    generator = jm.Generator(jm.load(reference, progress=False), tokenizer)
    stream = generator.stream(PROMPTS[0], num_beams=2, max_new_tokens=6, logprobs=True)
    text, result = "".join(stream), stream.completion
    assert text == result.text == tokenizer.decode(result.token_ids, skip_special_tokens=True)
    logits = references.run(reference, [PROMPTS[0] + result.token_ids[:-1]]).logits[0, 4:]
    assert_close(result.logprobs, logits.log_softmax(-1)[np.arange(6), result.token_ids])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_beams": 2, "temperature": 0.5}, "can't be combined with sampling"),
        ({"num_beams": 2, "top_logprobs": 2}, "can't be combined with top_logprobs"),
        ({"num_beams": 17}, "num_beams"),
        ({"num_beams": 16, "eos_token_id": [1, 2, 3, 4, 5]}, "at most 15"),
        ({"num_beams": 2, "num_return_sequences": 3}, "at most num_beams"),
        ({"length_penalty": 2.0}, "would be ignored"),
        ({"num_beams": 2, "early_stopping": "always"}, "early_stopping"),
        ({"suppress_tokens": [10**6]}, "suppress_tokens"),
        ({"max_length": 5}, "no room"),
        ({"decoder_input_ids": [1]}, "for an encoder-decoder"),
    ],
)
def test_options_that_cant_be_followed_are_refused(llama, options, message):
    with pytest.raises(jm.JaxModelsError, match=message):
        jm.Generator(llama).generate(PROMPTS[0], **options)
