import json
import threading
import weakref
from functools import partial

import jax
import numpy as np
import peft
import pytest
import torch
import transformers
from flax import nnx

import jaxmodels as jm
from jaxmodels.engine.engine import compile_gradually, is_compiling
from jaxmodels.engine.runner import Runner
from jaxmodels.engine.warm_up import GradualWarmUp
from tests.common import assert_close, byte_tokenizer, mesh, token_ids
from tests.engine.common import answers, compilations, finish, tokens
from tests.marks import exhaustive, slow
from tests.references import build, greedy, run, tiny

TOKENIZER, TALKER = byte_tokenizer(), {"vocab_size": 259, "eos_token_id": 2}
PROMPTS = [token_ids(length, seed=length).tolist() for length in (5, 70, 12, 33, 1)]


@pytest.fixture(scope="module")
def model():
    return jm.load(tiny(**TALKER))


@pytest.fixture
def engine(model, multi_step):
    return jm.Engine(model, TOKENIZER, batch_size=4, cache_tokens=512)


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    """By name, each one's folder and peft's model."""
    found = {}
    for name, options in {
        "a": {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj"]},
        "b": {"r": 3, "lora_alpha": 2, "target_modules": ["k_proj", "up_proj", "down_proj"]},
    }.items():
        torch.manual_seed(0)
        config = peft.LoraConfig(init_lora_weights=False, **options)
        adapted = peft.get_peft_model(build(**TALKER), config).eval()
        adapted.save_pretrained(folder := tmp_path_factory.mktemp(name))
        found[name] = folder, adapted.base_model.model
    return found


def test_requests_are_added_and_cancelled_between_any_steps(engine):
    ids, done = [], {}
    for number, prompt in enumerate(PROMPTS):
        ids.append(engine.add(prompt, max_new_tokens=6 + number))
        done |= {update.id: update for update in engine.step()}
    engine.cancel(ids[2])
    engine.cancel(ids[2])
    done |= finish(engine)
    assert not done[ids[2]].is_last
    for number in (0, 1, 3, 4):
        expected = greedy(tiny(**TALKER), PROMPTS[number], 6 + number)
        assert done[ids[number]].completion.token_ids == expected


@pytest.mark.parametrize(
    ("sizes", "loading", "config"),
    [
        exhaustive({}, {}, {}),
        slow({"tp": 2, "dp": 2}, {}, {"family": "gemma2", "sliding_window": 9}),
        exhaustive({"pp": 2, "tp": 2}, {}, {}),
        exhaustive({"cp": 2, "fsdp": 2}, {}, {}),
        exhaustive({"pp": 2, "dp": 2}, {"scan_layers": True}, {"num_hidden_layers": 5}),
        exhaustive({"tp": 3}, {"scan_layers": True}, {"family": "mistral", "sliding_window": 20}),
        exhaustive({"ep": 2}, {}, {"family": "mixtral", "intermediate_size": 20}),
    ],
    ids=str,
)
def test_with_too_few_pages_requests_wait_or_start_again_and_lose_nothing(
    sizes, loading, config, multi_step
):
    model = jm.load(reference := tiny(**config), mesh=mesh(**sizes), **loading)
    replicas = model.layout.shards("batch")
    engine = jm.Engine(model, batch_size=4 * replicas, cache_tokens=128 * replicas)
    prompts = [[*PROMPTS[1][:length], length] for length in (3, 20, 45, 7, 2, 69, 16, 31)]
    results = answers(engine, prompts, max_new_tokens=40, repetition_penalty=1.3)
    assert tokens(results) == [greedy(reference, p, 40, repetition_penalty=1.3) for p in prompts]
    assert engine.load.preemptions > 0
    assert any(each.cached_tokens for each in results)


@pytest.mark.slow
def test_dynamic_rotary_scaling_survives_chunks_preemption_and_shared_prefixes():
    options = {"max_position_embeddings": 24, "rope_scaling": {"type": "dynamic", "factor": 16.0}}
    prompts = [token_ids(300).tolist()[:length] for length in (300, 20, 40, 22)]
    engine = jm.Engine(jm.load(build(**options)), batch_size=4, cache_tokens=352)
    # transformers' model remembers the longest text that it has seen.
    expected = [greedy(build(**options), prompt, 40) for prompt in prompts]
    assert tokens(answers(engine, prompts, max_new_tokens=40)) == expected


@pytest.mark.parametrize("sizes", [slow({}), exhaustive({"tp": 2, "dp": 2})], ids=str)
def test_no_request_waits_for_a_program_while_others_compile(sizes, all_programs, monkeypatch):
    jax.clear_caches()
    model = jm.load(tiny(**TALKER), mesh=mesh(**sizes) if sizes else None)
    engine, may_compile = jm.Engine(model, batch_size=4, cache_tokens=1024), threading.Event()
    compile_the_rest, forward, rows = GradualWarmUp._compile, Runner.forward, []
    monkeypatch.setattr(
        GradualWarmUp, "_compile", lambda *args: may_compile.wait(300) and compile_the_rest(*args)
    )
    compile_gradually(engine)
    monkeypatch.setattr(
        Runner, "forward", lambda self, step: rows.append(len(step.rows)) or forward(self, step)
    )

    def sizes_of_steps(seed):
        rows.clear()
        prompts = [token_ids(length, seed=seed + length).tolist() for length in (5, 40, 90)]
        with compilations() as compiled:
            found = answers(engine, prompts, max_new_tokens=4)
            found += answers(engine, [prompts[0][::-1]], max_new_tokens=4)
        assert compiled == []
        expected = [greedy(tiny(**TALKER), prompt, 4) for prompt in [*prompts, prompts[0][::-1]]]
        assert tokens(found) == expected
        return {count // model.layout.shards("batch") for count in rows}

    try:
        assert sizes_of_steps(0) == {8, 16}  # the largest prefill and the largest decode step
        assert is_compiling(engine)
    finally:
        may_compile.set()
    engine._warm_up._thread.join()
    assert (min(sizes_of_steps(1)), is_compiling(engine)) == (1, False)


@pytest.mark.parametrize("sizes", [slow({}), exhaustive({"tp": 2, "dp": 2})], ids=str)
def test_each_request_has_its_own_options_and_none_of_them_compiles(sizes, adapters, all_programs):
    model = jm.load(tiny(**TALKER), mesh=mesh(**sizes) if sizes else None)
    folders = {name: folder for name, (folder, _) in adapters.items()}
    engine = jm.Engine(model, TOKENIZER, batch_size=8, cache_tokens=1024, adapters=folders)
    engine.compile()
    options = [
        {},
        {"temperature": 0.8, "seed": 1, "top_k": 5, "logprobs": True},
        {"temperature": 1.3, "seed": 2, "top_p": 0.7, "min_p": 0.05, "adapter": "b"},
        {"repetition_penalty": 1.5, "min_new_tokens": 9, "eos_token_id": list(range(100))},
        {"presence_penalty": 1.0, "frequency_penalty": -0.5, "top_logprobs": 3, "adapter": "a"},
        {"logit_bias": {0: -1.0, 258: 2.0}},
        {"prompt_logprobs": True, "stop_strings": ["a", "b"]},
        {"json_schema": {"type": "array", "items": {"type": "boolean"}}},
        {"prompt_lookup_num_tokens": 4},
    ]
    with compilations() as compiled:
        alone = [answers(engine, [PROMPTS[3]], max_new_tokens=12, **each)[0] for each in options]
        ids = [engine.add(PROMPTS[3], max_new_tokens=12, **each) for each in options]
        together = finish(engine)
        prompts = [token_ids(length, seed=length).tolist() for length in (40, 60, 90, 120, 250)]
        in_every_shape = [answers(engine, [prompt], max_new_tokens=2)[0] for prompt in prompts]
    assert compiled == []
    assert tokens(in_every_shape) == [greedy(tiny(**TALKER), prompt, 2) for prompt in prompts]
    assert tokens(together[id].completion for id in ids) == tokens(alone)
    assert len(set(map(tuple, tokens(alone)))) >= 6


@pytest.mark.parametrize(
    "loading",
    [
        exhaustive({}),
        slow({"mesh": mesh(2, pp=2)}),
        exhaustive({"mesh": mesh(8), "scan_layers": True}),
    ],
    ids=["plain", "pipeline", "scan"],
)
def test_each_row_of_a_batch_follows_its_own_adapter(adapters, loading):
    folders = {name: folder for name, (folder, _) in adapters.items()}
    engine = jm.Engine(
        jm.load(tiny(**TALKER), **loading), batch_size=4, cache_tokens=512, adapters=folders
    )
    references = {None: tiny(**TALKER)} | {name: own for name, (_, own) in adapters.items()}
    ids = {name: engine.add(PROMPTS[3], max_new_tokens=6, adapter=name) for name in references}
    done = finish(engine)
    for name, reference in references.items():
        assert done[ids[name]].completion.token_ids == greedy(reference, PROMPTS[3], 6)
    with pytest.raises(jm.JaxModelsError, match="adapter 'c' isn't supported; choose from a, b"):
        engine.add([5], adapter="c")


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"use_dora": True}, "uses DoRA"), ({"modules_to_save": ["lm_head"]}, "replaces whole")],
)
def test_an_adapter_that_cannot_share_a_batch_is_refused(model, tmp_path, options, reason):
    config = peft.LoraConfig(target_modules=["q_proj"], **options)
    peft.get_peft_model(build(**TALKER), config).save_pretrained(tmp_path)
    with pytest.raises(jm.JaxModelsError, match=f"'odd' {reason}.*as the model itself"):
        jm.Engine(model, adapters={"odd": tmp_path})


def test_a_request_gets_several_tokens_a_step_only_while_it_is_alone(engine):
    def counts(id, steps):
        return [len(u.token_ids) for _ in range(steps) for u in engine.step() if u.id == id]

    first = engine.add(PROMPTS[0], max_new_tokens=60, eos_token_id=[])
    assert counts(first, 3) == [1, 16]
    second = engine.add(PROMPTS[2], max_new_tokens=9, eos_token_id=[])
    assert counts(first, 4) == [16, 1, 1]
    done = finish(engine)
    for id, prompt, count in [(first, PROMPTS[0], 60), (second, PROMPTS[2], 9)]:
        expected = greedy(tiny(**TALKER), prompt, count, eos_token_id=None)
        assert done[id].completion.token_ids == expected


@pytest.mark.parametrize("length", [2, 7, 16, 17, 18])
def test_the_cache_holds_what_it_offers_after_a_multi_step_decode_ends_early(engine, length):
    prompt, options = PROMPTS[3], {"repetition_penalty": 50.0}
    answer = greedy(tiny(**TALKER), prompt, length, eos_token_id=None, **options)
    (first,) = answers(engine, [prompt], eos_token_id=answer[-1:], max_new_tokens=40, **options)
    assert first.token_ids == answer
    (second,) = answers(engine, [text := [*prompt, *answer, 9]], max_new_tokens=1, logprobs=True)
    assert second.cached_tokens >= len(text) - 2
    assert_close(
        second.logprobs[0], run(tiny(**TALKER), [text]).logits[0, -1].log_softmax(-1).max()
    )


def test_an_overflow_after_the_end_of_an_answer_is_no_fault(engine):
    reference = build(**TALKER)
    answer = greedy(reference, PROMPTS[0], 3)
    reference.model.embed_tokens.weight.data[answer[-1]] = np.nan
    engine.update_weights(jm.load(reference))
    assert tokens(answers(engine, PROMPTS[:1], eos_token_id=answer[-1:])) == [answer]
    id = engine.add(PROMPTS[0], max_new_tokens=9)
    assert "aren't finite" in str(finish(engine)[id].error)


@pytest.mark.slow
def test_a_multi_step_decode_widens_no_whole_weight(monkeypatch, multi_step):
    model, multi_step, sizes = (
        jm.load(tiny(vocab_size=20_000), dtype="bfloat16"),
        Runner.multi_step,
        [],
    )

    def measured(runner, *args):
        def program(*arrays):
            compiled = programs.multi_step.lower(*arrays).compile()
            sizes.append(compiled.memory_analysis().temp_size_in_bytes)
            return compiled(*arrays)

        programs = runner._programs
        runner._programs = programs._replace(multi_step=program)
        return multi_step(runner, *args)

    monkeypatch.setattr(Runner, "multi_step", measured)
    answers(jm.Engine(model, cache_tokens=64), PROMPTS[:1], max_new_tokens=2)
    assert sizes[0] < 2 * model.config.vocab_size * model.config.hidden_size


def test_the_pool_is_made_once_and_updated_in_place(engine):
    engine.add(PROMPTS[0], max_new_tokens=40)
    engine.add(PROMPTS[2], max_new_tokens=5)
    addresses = set()
    while engine.step() is not None and engine.is_busy:
        addresses.add(engine._runner.pool[0].unsafe_buffer_pointer())
    assert len(addresses) == 1


def test_presence_and_frequency_count_only_the_answers_tokens(engine):
    prompt, answer = PROMPTS[3], []
    for _ in range(20):
        logits = run(tiny(**TALKER), [prompt + answer]).logits[0, -1].detach().numpy()
        counts = np.bincount(np.int64(answer), minlength=259)
        answer.append(int((logits + 1.9 * (counts > 0) - 0.6 * counts).argmax()))
    options = {"presence_penalty": -1.9, "frequency_penalty": 0.6, "eos_token_id": []}
    assert tokens(answers(engine, [prompt], max_new_tokens=20, **options)) == [answer]
    assert len(set(answer)) < 20


def test_the_prompt_and_the_likeliest_tokens_are_scored_as_transformers_scores_them(engine):
    answers(engine, [prompt := PROMPTS[1]], max_new_tokens=1)  # its cached pages have no logits
    (result,) = answers(engine, [prompt], max_new_tokens=3, top_logprobs=4, prompt_logprobs=True)
    ids = prompt + result.token_ids
    expected = run(tiny(**TALKER), [ids[:-1]]).logits[0].log_softmax(-1)
    assert_close(result.prompt_logprobs + result.logprobs, expected[range(72), ids[1:]])
    top = result.prompt_top_logprobs + result.top_logprobs
    assert [list(each) for each in top] == expected.topk(4).indices.tolist()
    assert_close([list(each.values()) for each in top], expected.topk(4).values)


@pytest.mark.slow
def test_a_seed_draws_what_the_pure_steps_draw_from_it(engine, model):
    options = {"temperature": 0.9, "top_k": 30, "top_p": 0.9, "repetition_penalty": 1.2}
    sampling, key = jm.Sampling(**options), jax.random.key(2**32 - 5)
    prefill = jax.jit(partial(jm.prefill, sampling=sampling))
    state = prefill(model, np.array(PROMPTS[:1]), model.new_cache(1, 16), key=key)
    _, drawn = jax.lax.scan(lambda s, _: (jm.decode_step(model, s), s.token[0]), state, length=8)
    found = answers(engine, PROMPTS[:1], max_new_tokens=8, seed=2**32 - 5, **options)
    assert tokens(found) == [drawn.tolist()]


class Int8Cache(transformers.DynamicCache):
    def update(self, keys, values, *args, **kwargs):
        def rounded(x):
            step = x.abs().amax(-1, keepdim=True) / 127
            return (x / step).round() * step

        return super().update(rounded(keys), rounded(values), *args, **kwargs)


@pytest.mark.parametrize(
    "loading", [exhaustive({}), slow({"mesh": mesh(2, 2), "scan_layers": True})], ids=str
)
def test_an_int8_cache_rounds_each_head_of_each_token(loading):
    engine = jm.Engine(jm.load(tiny(), **loading), cache_tokens=256, cache_dtype="int8")
    answers(engine, [PROMPTS[0][:3]], max_new_tokens=1)  # so that a page and its scales are copied
    (result,) = answers(engine, PROMPTS[:1], max_new_tokens=6, logprobs=True)
    ids = [PROMPTS[0] + result.token_ids[:-1]]
    rounded, exact = (
        run(tiny(), ids, cache=cache).logits[0, -6:].log_softmax(-1).amax(-1)
        for cache in (Int8Cache(), None)
    )
    assert_close(result.logprobs, rounded)
    assert (rounded - exact).abs().max() > 1e-3


@pytest.mark.parametrize(
    ("sizes", "options"),
    [slow({}, {}), exhaustive({"tp": 2, "dp": 2}, {"temperature": 0.1, "seed": 0})],
    ids=str,
)
def test_a_draft_model_changes_no_token_and_saves_steps(monkeypatch, sizes, options):
    near = build(**TALKER)
    near.lm_head.weight.data[::5] *= 0.9
    model, *drafts = (
        jm.load(reference, mesh=mesh(**sizes) if sizes else None)
        for reference in (tiny(**TALKER), near, tiny("mistral", sliding_window=4, vocab_size=50))
    )
    expected = [greedy(tiny(**TALKER), prompt, 24) for prompt in PROMPTS[:2]]
    if options:
        expected = tokens(answers(jm.Engine(model), PROMPTS[:2], max_new_tokens=24, **options))
    forward, runs = Runner.forward, []
    monkeypatch.setattr(Runner, "forward", lambda r, s: runs.append(r.model) or forward(r, s))
    for draft, most in zip(drafts, (16, 30), strict=True):
        runs.clear()
        engine = jm.Engine(model, batch_size=4, cache_tokens=512, assistant_model=draft)
        assert tokens(answers(engine, PROMPTS[:2], max_new_tokens=24, **options)) == expected
        assert sum(each is model for each in runs) <= most


@pytest.mark.slow
def test_a_request_that_overflows_fails_alone_and_poisons_no_page(engine):
    reference = build(**TALKER)
    reference.model.embed_tokens.weight.data[2] = np.nan
    engine.update_weights(jm.load(reference))
    prompts = [PROMPTS[0], [5] * 18 + [2] + [5] * 5, [5] * 18, [7]]  # the third shares a page
    ids = [engine.add(prompt, max_new_tokens=8) for prompt in prompts]
    done = finish(engine)
    assert "aren't finite" in str(done[ids[1]].error)
    for number in (0, 2, 3):
        assert done[ids[number]].completion.token_ids == greedy(reference, prompts[number], 8)


def negated():
    reference = build(**TALKER)
    reference.model.embed_tokens.weight.data *= -1
    return reference


@pytest.mark.parametrize("how", ["update_weights", "in place"])
def test_new_weights_are_used_at_once_with_no_stale_prefix_and_no_compilation(multi_step, how):
    engine = jm.Engine(jm.load(tiny(**TALKER)), batch_size=4, cache_tokens=512)
    answers(engine, PROMPTS[2:4], max_new_tokens=20)
    answers(engine, PROMPTS[3:4], max_new_tokens=20)
    unfinished = engine.add(PROMPTS[2], max_new_tokens=30, eos_token_id=[])
    begun = [id for _ in range(2) for update in engine.step() for id in update.token_ids]
    new = jm.load(reference := negated())
    new.generation_config = {"max_new_tokens": 3}
    if how == "in place":
        nnx.update(engine.model, nnx.state(new))
        engine.model.generation_config = new.generation_config
    else:
        for array in jax.tree.leaves(engine.model):
            array.delete()  # as a training step does, to which they are donated
        engine.update_weights(new)
    with compilations() as compiled:
        added = engine.add(PROMPTS[3])
        done = finish(engine)
    assert compiled == []
    assert done[added].completion.token_ids == greedy(reference, PROMPTS[3], 3)
    assert done[added].completion.cached_tokens == 0
    rest = greedy(reference, PROMPTS[2] + begun, 30 - len(begun), eos_token_id=None)
    assert begun
    assert done[unfinished].completion.token_ids == begun + rest


@pytest.mark.parametrize(
    ("config", "loading", "difference"),
    [
        ({"vocab_size": 101}, {}, "vocabulary"),
        ({"num_hidden_layers": 1}, {}, "layers"),
        ({}, {"dtype": "bfloat16"}, "dtype"),
        ({}, {"mesh": mesh(2)}, "mesh"),
    ],
)
def test_weights_that_do_not_fit_the_engine_are_refused(engine, model, config, loading, difference):
    with pytest.raises(jm.JaxModelsError, match=f"differs from the engine's in its {difference}"):
        engine.update_weights(jm.load(tiny(**TALKER | config), **loading))
    assert engine.model is model


def test_releasing_the_cache_frees_its_arrays_and_loses_no_request(engine):
    id = engine.add(PROMPTS[3], max_new_tokens=24)
    for _ in range(3):
        engine.step()
    arrays = [weakref.ref(array) for array in engine._runner.pool]
    engine.release_cache()
    assert [array() for array in arrays] == [None] * 5  # keys and values of two layers, and ids
    assert finish(engine)[id].completion.token_ids == greedy(tiny(**TALKER), PROMPTS[3], 24)


def test_an_interrupted_step_loses_no_request(engine, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    ids = [engine.add(prompt, max_new_tokens=8) for prompt in PROMPTS[:2]]
    pieces = [update for _ in range(4) for update in engine.step()]
    with monkeypatch.context() as patch:
        patch.setattr(Runner, "sample", interrupt)
        with pytest.raises(KeyboardInterrupt):
            engine.step()
    while engine.is_busy:
        pieces += engine.step()
    for id, prompt in zip(ids, PROMPTS, strict=False):
        found = [token for update in pieces if update.id == id for token in update.token_ids]
        assert found == greedy(tiny(**TALKER), prompt, 8)


def test_json_fits_its_schema_whatever_the_model_would_rather_write(engine):
    properties = {
        "ok": {"type": "boolean"},
        "size": {"type": "integer", "minimum": 3, "maximum": 40},
    }
    properties["name"] = {"type": "string", "maxLength": 4}
    schema = {"properties": properties, "required": [*properties], "additionalProperties": False}
    ids = [
        engine.add("Hi", json_schema=schema | {"type": "object"}, temperature=2, seed=seed)
        for seed in range(6)
    ]
    for completion in (update.completion for update in map(finish(engine).get, ids)):
        value = json.loads(completion.text)
        assert list(map(type, value.values())) == [bool, int, str]
        assert (3 <= value["size"] <= 40, len(value["name"]) <= 4) == (True, True)
        assert completion.finish_reason == "eos"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": {"type": "thing"}}, "schema can't be followed.*thing"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "can't be followed"),
        ({"json_schema": {"$ref": "http://127.0.0.1:1/schema"}}, "can't be followed"),
        ({"json_schema": "{}"}, "must be a dict"),
        ({"json_schema": {}, "min_new_tokens": 3}, "can't go with a minimum number"),
        ({"tool_choice": "required"}, "needs a conversation with tools"),
        ({"adapter": "a"}, "no adapter 'a'"),
        ({"top_logprobs": 21}, "the limit is 20"),
        ({"presence_penalty": 3}, "from -2 to 2"),
    ],
)
def test_a_bad_request_is_refused_as_it_is_added(engine, options, message):
    with pytest.raises(jm.JaxModelsError, match=message):
        engine.add("Hi", **options)
    assert not engine.is_busy


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size must be"),
        ({"cache_dtype": "int4"}, "choose from int8"),
        ({"cache_tokens": 2**31 - 1}, "Ask for fewer"),
        ({"num_assistant_tokens": 2}, "needs an assistant_model"),
        ({"adapters": ["a"]}, "must be a dict"),
    ],
)
def test_bad_settings_are_refused(model, options, message):
    with pytest.raises(jm.JaxModelsError, match=message):
        jm.Engine(model, **options)


def test_a_request_that_the_cache_could_never_hold_is_refused(model):
    with pytest.raises(
        jm.JaxModelsError, match=r"capacity of 64. Ask for at most 4 new.*cache_tokens"
    ):
        jm.Engine(model, cache_tokens=64).add([5] * 60, max_new_tokens=5)


# Last, since it forgets the programs that the other tests share.
@pytest.mark.parametrize(
    ("config", "loading"),
    [
        slow({"family": "gemma2", "sliding_window": 9}, {"mesh": mesh(2), "scan_layers": True}),
        slow({"family": "mixtral", "intermediate_size": 20}, {"mesh": mesh(pp=2)}),
    ],
    ids=["windows", "experts"],
)
def test_xlas_kernels_serve_when_the_native_kernels_are_off(monkeypatch, config, loading):
    monkeypatch.setenv("JAXMODELS_NATIVE_KERNELS", "0")
    jax.clear_caches()
    engine = jm.Engine(jm.load(reference := tiny(**config), **loading), cache_tokens=256)
    generated = tokens(answers(engine, PROMPTS[:2], max_new_tokens=20))
    jax.clear_caches()
    assert generated == [greedy(reference, prompt, 20) for prompt in PROMPTS[:2]]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"prompt_lookup_num_tokens": 4}], ids=["plain", "drafts"])
def test_a_budget_closes_a_thought_at_its_token_though_steps_sample_several(
    model, multi_step, options
):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }}<think>"
    engine = jm.Engine(model, tokenizer, batch_size=4, cache_tokens=512)
    texts = "abab<think>", "\n</think>"
    prompt, closing = (tokenizer.encode(text, add_special_tokens=False) for text in texts)
    thought = greedy(tiny(**TALKER), prompt, 9) + closing
    expected = thought + greedy(tiny(**TALKER), prompt + thought, 7)
    options = options | {"thinking_token_budget": 9, "max_new_tokens": len(expected)}
    (reply,) = answers(engine, [[{"role": "user", "content": "abab"}]], **options)
    assert (reply.token_ids, reply.reasoning_tokens) == (expected, len(thought))
