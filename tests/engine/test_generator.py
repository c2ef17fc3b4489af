import jax
import numpy as np
import pytest
import torch
from flax import nnx

import jaxmodels as jm
from jaxmodels.engine.runner import Runner
from tests.common import assert_close, byte_tokenizer, mesh, token_ids
from tests.engine.common import compilations
from tests.marks import exhaustive, slow
from tests.references import build, greedy, run, tiny

PROMPTS = [token_ids(length, seed=length).tolist() for length in (5, 1, 12, 3, 40)]


def generated(generator, prompts=PROMPTS, **options):
    return [result.token_ids for result in generator.generate(prompts, **options)]


def watch(monkeypatch, events):
    """Note the kind of each step that is queued."""
    forward = Runner.forward

    def noting(runner, step):
        events.append("prefill" if step.width > 1 else "decode")
        return forward(runner, step)

    monkeypatch.setattr(Runner, "forward", noting)


@pytest.fixture(scope="module")
def generator():
    return jm.Generator(jm.load(tiny(), mesh=mesh(2)))


@pytest.fixture
def talker():
    return jm.Generator(jm.load(tiny(vocab_size=259), mesh=mesh(2, 2)), byte_tokenizer())


@pytest.mark.slow
def test_several_samples_of_each_prompt_come_in_a_row_and_share_its_prefill(generator):
    options = {"max_new_tokens": 6, "temperature": 1.0, "seed": 3, "logprobs": True}
    results = generator.generate(PROMPTS[3:], num_return_sequences=3, **options)
    assert len({tuple(result.token_ids) for result in results}) == 6
    assert [result.cached_tokens >= 32 for result in results[3:]] == [False, True, True]
    for number, result in enumerate(results):
        logits = run(tiny(), [PROMPTS[3 + number // 3] + result.token_ids[:-1]]).logits[0, -6:]
        assert_close(result.logprobs, logits.log_softmax(-1)[range(6), result.token_ids])
    with pytest.raises(jm.JaxModelsError, match="the same completion 2 times"):
        generator.generate(PROMPTS, num_return_sequences=2)


@pytest.mark.parametrize(
    ("tp", "dp"), [exhaustive(1, 1), exhaustive(3, 1), slow(4, 2), slow(8, 1), exhaustive(1, 4)]
)
def test_greedy_batches_equal_transformers_one_prompt_at_a_time(tp, dp, multi_step):
    generator = jm.Generator(jm.load(tiny(), mesh=mesh(tp, dp)), batch_size=4)
    assert generated(generator, max_new_tokens=12) == [greedy(tiny(), p, 12) for p in PROMPTS]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "options",
    [
        {"family": "mistral", "sliding_window": 4},
        {"family": "qwen3", "tie_word_embeddings": True, "num_key_value_heads": 1},
    ],
)
def test_other_variants_decode_as_transformers_does(options):
    generator = jm.Generator(jm.load(tiny(**options), mesh=mesh(4)))
    expected = [greedy(tiny(**options), prompt, 12) for prompt in PROMPTS]
    assert generated(generator, max_new_tokens=12) == expected


@pytest.mark.exhaustive
def test_dynamic_rotary_scaling_generates_past_the_trained_length():
    reference = build(max_position_embeddings=8, rope_scaling={"type": "dynamic", "factor": 4.0})
    result = generated(jm.Generator(jm.load(reference)), PROMPTS[:1], max_new_tokens=20)
    assert result == [greedy(reference, PROMPTS[0], 20)]


@pytest.mark.slow
def test_the_cache_grows_during_a_long_answer(generator):
    (tokens,) = generated(generator, PROMPTS[:1], max_new_tokens=400)
    logits = run(tiny(), [PROMPTS[0] + tokens[:-1]]).logits[0, 4:]
    assert_close(logits[range(400), tokens], logits.amax(-1))  # the best, ties aside


def test_each_row_stops_at_its_own_first_eos(generator):
    eos = [greedy(tiny(), PROMPTS[0], 2)[-1], greedy(tiny(), PROMPTS[2], 5)[-1]]
    for options in ({}, {"min_new_tokens": 6, "repetition_penalty": 1.3}):
        results = generator.generate(PROMPTS, max_new_tokens=10, eos_token_id=eos, **options)
        expected = [greedy(tiny(), p, 10, eos_token_id=eos, **options) for p in PROMPTS]
        assert [result.token_ids for result in results] == expected
        reasons = ["eos" if tokens[-1] in eos else "length" for tokens in expected]
        assert [result.finish_reason for result in results] == reasons


def test_log_probabilities_are_the_models_own(generator):
    options = {"temperature": 2, "top_k": 5, "repetition_penalty": 1.5, "seed": 0}
    results = generator.generate(PROMPTS, max_new_tokens=6, logprobs=True, **options)
    for prompt, result in zip(PROMPTS, results, strict=True):
        logits = run(tiny(), [prompt + result.token_ids[:-1]]).logits[0, -6:]
        assert_close(result.logprobs, logits.log_softmax(-1)[range(6), result.token_ids])


@pytest.mark.slow
def test_a_seed_gives_the_same_tokens_on_any_mesh_and_in_any_batching():
    options = {"max_new_tokens": 10, "temperature": 0.9, "top_p": 0.9, "top_k": 40, "min_p": 0.01}
    alone = jm.Generator(jm.load(tiny()))
    expected = generated(alone, seed=7, **options)
    for devices, batch_size in [(mesh(2), 3), (mesh(4, 2), 8), (mesh(8), 8)]:
        generator = jm.Generator(jm.load(tiny(), mesh=devices), batch_size=batch_size)
        assert generated(generator, seed=7, **options) == expected
    assert generated(alone, seed=8, **options) != expected
    assert generated(alone, **options) != generated(alone, **options)
    assert len(set(map(tuple, generated(alone, PROMPTS[:1] * 5, seed=7, **options)))) == 5


@pytest.mark.slow
def test_defaults_come_from_the_checkpoint_and_options_override_them():
    reference, prompt = build(eos_token_id=50), PROMPTS[:1]
    expected = greedy(tiny(), prompt[0], 6)
    reference.generation_config.update(
        do_sample=True, temperature=50.0, max_new_tokens=6, eos_token_id=[expected[3]]
    )
    generator = jm.Generator(jm.load(reference))
    assert generated(generator, prompt, seed=0) != [expected[:4]]
    for as_greedy in ({"temperature": 0}, {"top_k": 1}, {"do_sample": False}):
        assert generated(generator, prompt, **as_greedy) == [expected[:4]]
    assert generated(generator, prompt, temperature=0, eos_token_id=[]) == [expected]


@pytest.mark.slow
def test_a_checkpoints_sampling_options_are_idle_until_sampling_is_on():
    model = jm.load(tiny())
    model.generation_config = {"temperature": 50.0, "max_length": 11, "typical_p": 0.5}
    generator, expected = jm.Generator(model), [greedy(tiny(), PROMPTS[0], 6)]
    assert generated(generator, PROMPTS[:1]) == expected
    with pytest.raises(jm.JaxModelsError, match=r"typical_p=0\.5, which isn't supported"):
        generator.generate(PROMPTS[:1], do_sample=True)
    model.generation_config = {"temperature": 50.0, "max_length": 11, "top_k": -1}
    assert generated(generator, PROMPTS[:1], top_p=0.99, seed=0) != expected
    model.generation_config = {"max_new_tokens": "5"}
    with pytest.raises(jm.JaxModelsError, match=r"Correct generation_config\.json"):
        generator.generate(PROMPTS[:1])


@pytest.mark.slow
def test_many_lengths_and_option_values_need_few_compilations(all_programs):
    generator = jm.Generator(jm.load(tiny(num_hidden_layers=1), mesh=mesh(2)))
    with compilations() as compiled:
        for n in range(1, 51):
            generator.generate([[5] * n], max_new_tokens=2 + n % 3, temperature=n / 10, top_k=n + 1)
    assert compiled.count("jit(forward)") == 2  # sizes of prefill
    assert compiled.count("jit(multi_step)") == 1
    assert len(compiled) <= 6


def test_the_next_step_is_queued_before_a_token_is_read(talker, monkeypatch):
    events, read = [], jax.device_get
    watch(monkeypatch, events)
    monkeypatch.setattr(jax, "device_get", lambda x: events.append("read") or read(x))
    list(talker.stream("Hi", max_new_tokens=4, stop_strings="never"))
    assert events == ["prefill", *["decode", "read"] * 3, "read"]  # prefill's token is read first


@pytest.mark.slow
def test_a_finished_rows_slot_goes_to_the_next_prompt(generator, monkeypatch):
    prompts, events = [token_ids(3 + n, seed=n).tolist() for n in range(8)], []
    options = {"eos_token_id": list(range(3, 101, 7)), "repetition_penalty": 1.2}
    expected = [greedy(tiny(), prompt, 30, **options) for prompt in prompts]
    watch(monkeypatch, events)
    batched = jm.Generator(generator.model, batch_size=2)
    assert generated(batched, prompts, max_new_tokens=30, **options) == expected
    free_at = [0, 0]  # longest prompt first, each to the slot that is free soonest
    for tokens in reversed(expected):
        free_at[free_at.index(min(free_at))] += len(tokens)
    assert events.count("decode") <= max(free_at)


@pytest.mark.slow
def test_long_prompts_are_read_in_chunks(monkeypatch):
    reference, events = tiny(max_position_embeddings=1024, num_hidden_layers=1), []
    prompts = [token_ids(length, seed=length).tolist() for length in (700, 20, 300)]
    watch(monkeypatch, events)
    generator = jm.Generator(jm.load(reference), batch_size=4)
    assert generated(generator, prompts, max_new_tokens=3) == [
        greedy(reference, p, 3) for p in prompts
    ]
    assert events == [
        *["prefill"] * 3,
        "decode",
        "prefill",
        "decode",
        "prefill",
        "decode",
        "decode",
    ]


@pytest.mark.slow
def test_prompt_lookup_changes_no_token_and_saves_steps(monkeypatch):
    reference, events = tiny(vocab_size=7, num_hidden_layers=1), []  # so it soon repeats itself
    prompts = [[3, 4, 5, 6, 3, 4], [5], [5, 6, 5, 6, 5]]
    watch(monkeypatch, events)
    talker = jm.Generator(jm.load(reference, mesh=mesh(2, 2)), batch_size=2)
    expected = greedy(reference, prompts[0], 60)
    assert generated(talker, prompts[:1], max_new_tokens=60, prompt_lookup_num_tokens=4) == [
        expected
    ]
    assert len(events) < 45

    options = {"temperature": 0.3, "seed": 1, "repetition_penalty": 1.1, "logprobs": True}
    plain, guessing = (
        talker.generate(prompts, max_new_tokens=30, prompt_lookup_num_tokens=n, **options)
        for n in (0, 4)
    )
    assert [each.token_ids for each in guessing] == [each.token_ids for each in plain]
    assert_close(*([each.logprobs for each in results] for results in (guessing, plain)))


def test_streaming_gives_the_same_text_and_stop_strings_cut_it(talker):
    ids = greedy(tiny(vocab_size=259), talker.tokenizer.encode("Hello"), 30)
    text = talker.tokenizer.decode(ids, skip_special_tokens=True)
    stream = talker.stream("Hello", max_new_tokens=30)
    assert "".join(stream) == stream.completion.text == text
    stop = next(text[i : i + 2] for i in range(5, 25) if "\ufffd" not in text[i : i + 2])
    result, _ = talker.generate(["Hello", "x"], max_new_tokens=30, stop_strings=stop)
    assert (result.text, result.finish_reason) == (text[: text.index(stop)], "stop")


@pytest.mark.slow
def test_chat_reuses_the_cache_and_answers_as_if_it_had_not(talker):
    def check(messages):
        ids = talker.tokenizer.apply_chat_template(messages, add_generation_prompt=True)[
            "input_ids"
        ]
        assert ids.count(1) == 1  # one BOS
        result = talker.chat(messages, max_new_tokens=8, repetition_penalty=1.2)
        assert result.token_ids == greedy(tiny(vocab_size=259), ids, 8, repetition_penalty=1.2)
        return result

    messages = [{"role": "user", "content": "Hi"}]
    first = check(messages)
    assert first.cached_tokens == 0
    messages += [{"role": "assistant", "content": first.text}]
    messages += [{"role": "user", "content": "A question that needs a larger cache. " * 4}]
    second = check(messages)
    assert second.cached_tokens >= first.prompt_tokens
    assert check(messages).cached_tokens == second.prompt_tokens - 1

    abandoned = talker.stream(messages, max_new_tokens=20)
    next(abandoned)
    del abandoned
    messages[0] = {"role": "user", "content": "Ho" + " long" * 9}
    assert check(messages).cached_tokens == len("_user: H")


@pytest.mark.slow
def test_only_a_chats_cache_outlives_its_call(talker):
    def held():
        return sum(x.nbytes for x in talker._engine._runner.pool)

    talker.chat([{"role": "user", "content": "Hi"}], max_new_tokens=2)
    assert held() > 0
    talker.generate([[5] * 300] * 4, max_new_tokens=1)
    assert held() == 0


def test_streams_can_be_interleaved(talker):
    prompts = [[{"role": "user", "content": text}] for text in ("One", "Two")]
    expected = [result.text for result in talker.generate(prompts, max_new_tokens=12)]
    first, second = (talker.stream(prompt, max_new_tokens=12) for prompt in prompts)
    start = next(first)
    assert ["".join(second), start + "".join(first)] == expected[::-1]


def test_a_single_prompt_and_arrays_are_understood(generator):
    expected = [greedy(tiny(), PROMPTS[0], 2)]
    for prompts in (
        PROMPTS[0],
        np.array(PROMPTS[:1]),
        [torch.tensor(PROMPTS[0])],
        iter(PROMPTS[:1]),
    ):
        assert generated(generator, prompts, max_new_tokens=2) == expected
    assert generator.generate([]) == []


@pytest.mark.slow
def test_with_no_limit_given_an_answer_ends_at_the_context(generator):
    (result,) = generator.generate([[5] * 509])
    assert (len(result.token_ids), result.finish_reason) == (3, "length")


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([[1]], {"temprature": 1}, "did you mean 'temperature'"),
        ([[1]], {"top_p": 2, "temperature": -1}, r"(?s)temperature must be.*top_p must be"),
        ([[1]], {"temperature": float("nan")}, "temperature must be"),
        ([[1]], {"max_new_tokens": 0}, "max_new_tokens must be"),
        ([[1]], {"seed": 2**40}, "seed must be"),
        ([[1]], {"do_sample": False, "top_k": 5}, "would ignore top_k"),
        ([[1]], {"eos_token_id": 500}, "token id 500"),
        ([[1]], {"stop_strings": [""]}, "non-empty"),
        ([[1]], {"stop_strings": "."}, "needs a tokenizer"),
        (["text"], {}, "needs a tokenizer"),
        ([[1], []], {}, "Prompt 2 is empty"),
        ([[1], [101]], {}, "Prompt 2 holds the token id 101"),
        ([[1.5]], {}, "must be one text, list of token ids"),
        (None, {}, "not a NoneType"),
        ([[1] * 500], {"max_new_tokens": 13}, "context of 512. Ask for at most 12 new"),
        ([[1] * 512], {}, "Shorten it"),
    ],
)
def test_bad_requests_are_refused(generator, prompts, options, message):
    with pytest.raises(jm.JaxModelsError, match=message):
        generator.generate(prompts, **options)


def test_a_generators_batch_size_cannot_be_changed(generator):
    with pytest.raises(AttributeError, match="batch_size"):
        generator.batch_size = 2


def test_bad_conversations_are_refused(talker):
    with pytest.raises(jm.JaxModelsError, match="chat takes messages"):
        talker.chat("Hi")
    with pytest.raises(jm.JaxModelsError, match='Message 1 needs a "role" and a "content"'):
        talker.chat([{"role": "user", "text": "Hi"}])
    talker.tokenizer.chat_template = "{{ raise_exception('Roles must alternate') }}"
    with pytest.raises(jm.JaxModelsError, match="Roles must alternate"):
        talker.chat([{"role": "user", "content": "Hi"}])


@pytest.mark.slow
def test_an_overflow_is_an_error_and_not_a_run_of_zeros():
    reference = build()
    reference.model.layers[0].mlp.down_proj.weight.data *= 1e5
    with pytest.raises(jm.JaxModelsError, match="bfloat16 or float32"):
        jm.Generator(jm.load(reference, dtype="float16")).generate(PROMPTS[0])


@pytest.mark.slow
@pytest.mark.parametrize("temperature", [0, 1])
def test_nan_in_one_logit_is_an_error(temperature):
    reference = build()
    reference.lm_head.weight.data[70] = np.nan
    with pytest.raises(jm.JaxModelsError, match="aren't finite"):
        jm.Generator(jm.load(reference, mesh=mesh(2))).generate([[5]], temperature=temperature)


@pytest.mark.slow
def test_weights_updated_in_place_are_used_and_the_chat_cache_is_not(talker):
    messages, other = [{"role": "user", "content": "Hi"}], build(vocab_size=259)
    other.model.embed_tokens.weight.data *= -1
    talker.chat(messages, max_new_tokens=4)
    nnx.update(talker.model, nnx.state(jm.load(other, mesh=mesh(2, 2))))
    result = talker.chat(messages, max_new_tokens=4)
    ids = talker.tokenizer.encode("user: Hi</s>assistant: ")
    assert (result.token_ids, result.cached_tokens) == (greedy(other, ids, 4), 0)


@pytest.mark.slow
def test_a_special_token_can_be_a_stop_string():
    reference, tokenizer = tiny(vocab_size=259), byte_tokenizer()
    ids = greedy(reference, [5, 6], 4)
    stop = tokenizer.convert_ids_to_tokens(ids[-1])
    tokenizer.add_special_tokens({"extra_special_tokens": [stop]})
    generator = jm.Generator(jm.load(reference, mesh=mesh(2, 2)), tokenizer)
    (result,) = generator.generate([[5, 6]], max_new_tokens=9, stop_strings=stop)
    assert (result.token_ids, result.finish_reason) == (ids[: ids.index(ids[-1]) + 1], "stop")
    with pytest.raises(jm.JaxModelsError, match="can never match"):
        generator.generate([[5, 6]], stop_strings="</s>user")
