"""Models with per-sequence state in the engine, against transformers' passes over whole texts."""

from functools import cache

import numpy as np
import peft
import pytest
import torch
import transformers

import jaxmodels as jm
import tests.tutorial  # noqa: F401  # its Mamba is a user's model, and has no attention
from jaxmodels.engine import budget
from jaxmodels.engine.runner import Runner
from tests.common import assert_close, byte_tokenizer, mesh, token_ids
from tests.engine.common import answers, compilations, finish, tokens
from tests.marks import exhaustive, slow
from tests.references import build, randomized, run, tiny

HYBRID = {
    "family": "lfm2",
    "layer_types": ("conv", "full_attention"),
    "block_multiple_of": 5,
    "vocab_size": 259,
    "tie_word_embeddings": False,
}
TEXT = token_ids(400).tolist()
SETTINGS = {"batch_size": 4, "cache_tokens": 512}  # the same ones share their programs


@cache
def mamba():
    config = transformers.MambaConfig(vocab_size=259, hidden_size=21, num_hidden_layers=2)
    return randomized(transformers.MambaForCausalLM(config))


def reference_for(name):
    return mamba() if name == "mamba" else tiny(**HYBRID)


@pytest.fixture(scope="module")
def hybrid():
    return jm.load(tiny(**HYBRID))


def checked(engine, reference, prompts, **options):
    """The greedy completions. Each token and its probability must be those of one whole pass."""
    options = {"eos_token_id": [], "logprobs": True} | options
    completions = answers(engine, prompts, **options)
    for prompt, completion in zip(prompts, completions, strict=True):
        assert_follows(reference, prompt, completion)
    return completions


def assert_follows(reference, prompt, completion):
    logits = run(reference, [prompt + completion.token_ids[:-1]], use_cache=False).logits
    expected = logits[0, len(prompt) - 1 :].log_softmax(-1)
    assert completion.token_ids == expected.argmax(-1).tolist()
    assert_close(completion.logprobs, expected.amax(-1))


def cached(completions):
    return [completion.cached_tokens for completion in completions]


@pytest.mark.parametrize(
    ("name", "sizes", "scan_layers"),
    [
        slow("hybrid", {}, False),
        slow("mamba", {"dp": 2, "pp": 2}, False),
        exhaustive("mamba", {"tp": 4}, True),
        exhaustive("hybrid", {"dp": 2, "cp": 2, "tp": 2}, True),
        exhaustive("hybrid", {"pp": 2}, True),
    ],
    ids=str,
)
def test_chunks_preemption_drafts_and_shared_prefixes_lose_no_state(
    name, sizes, scan_layers, multi_step
):
    reference = reference_for(name)
    model = jm.load(reference, mesh=mesh(**sizes) if sizes else None, scan_layers=scan_layers)
    replicas = model.layout.shards("batch")
    engine = jm.Engine(model, batch_size=4 * replicas, cache_tokens=512 * replicas)
    long_prompts = [[*TEXT[:290], id] for id in range(3, 3 + replicas)]
    prompts = long_prompts + [[id, *TEXT[:40]] for id in range(3, 3 + 3 * replicas)]
    checked(engine, reference, prompts, max_new_tokens=50)
    assert engine.load.preemptions > 0
    repeating = [[*TEXT[:6] * 3, 5]] * (replicas + 1)
    completions = checked(
        engine, reference, repeating, max_new_tokens=30, prompt_lookup_num_tokens=3
    )
    assert max(cached(completions)) == 16


@pytest.mark.slow
def test_a_system_prompt_is_reused_from_its_second_reuse_on(hybrid):
    engine = jm.Engine(hybrid, **SETTINGS)
    prompts = [TEXT[:37] + [id] * 30 for id in range(3, 7)]
    completions = [checked(engine, tiny(**HYBRID), [p], max_new_tokens=2)[0] for p in prompts]
    assert cached(completions) == [0, 0, 32, 32]


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["length", "eos", "stop string"])
def test_a_next_turn_restarts_from_a_state_that_has_seen_exactly_its_prefix(
    hybrid, ending, multi_step
):
    engine, prompt = jm.Engine(hybrid, byte_tokenizer(), **SETTINGS), TEXT[:21]
    (whole,) = checked(engine, tiny(**HYBRID), [prompt], max_new_tokens=40)
    engine.release_cache()
    # Each end comes in the middle of a multi-step decode.
    options = {
        "length": {"max_new_tokens": 7},
        "eos": {"eos_token_id": whole.token_ids[5]},
        "stop string": {"stop_strings": next(c for c in whole.text[12:] if c.isascii())},
    }[ending]
    (first,) = checked(engine, tiny(**HYBRID), [prompt], **{"max_new_tokens": 40} | options)
    text = prompt + first.token_ids
    (second,) = checked(engine, tiny(**HYBRID), [[*text, 9, 9]], max_new_tokens=3)
    assert second.cached_tokens >= (16 if ending == "stop string" else len(text) - 1)


@pytest.mark.parametrize(
    ("name", "assistant_name"),
    [slow("hybrid", "hybrid"), slow("llama", "hybrid"), exhaustive("mamba", "llama")],
)
def test_rejected_drafts_roll_back_in_the_model_and_in_its_assistant(
    monkeypatch, name, assistant_name
):
    references = {"hybrid": tiny(**HYBRID), "mamba": mamba(), "llama": tiny(vocab_size=259)}
    assistant = references[assistant_name]
    if assistant_name == name:  # so that it is mostly right, unless its own state is wrong
        assistant = build(**HYBRID)
        assistant.lm_head.weight.data[::5] *= 0.97
    model, forward, runs = jm.load(references[name]), Runner.forward, []
    monkeypatch.setattr(Runner, "forward", lambda r, s: runs.append(r.model) or forward(r, s))
    engine = jm.Engine(model, assistant_model=jm.load(assistant), **SETTINGS)
    checked(engine, references[name], [TEXT[:21]], max_new_tokens=40)
    if assistant_name == name:
        assert 11 < sum(run is model for run in runs) <= 22  # 11 if no draft were rejected


@pytest.mark.slow
def test_a_request_that_is_cancelled_or_not_finite_leaves_no_state_behind(multi_step):
    reference = build(**HYBRID)
    engine = jm.Engine(jm.load(reference), **SETTINGS)
    cancelled = engine.add(TEXT[:21], max_new_tokens=40, eos_token_id=[])
    text = TEXT[:21] + [id for _ in range(3) for update in engine.step() for id in update.token_ids]
    engine.cancel(cancelled)  # with a multi-step decode queued, whose tokens are never read
    checked(engine, reference, [[*text, 9]], max_new_tokens=3)

    reference.model.embed_tokens.weight.data[2] = np.nan
    engine.update_weights(jm.load(reference))
    guilty = engine.add([*TEXT[:20], 2], max_new_tokens=3)
    innocent = engine.add(TEXT[:21], max_new_tokens=3, logprobs=True)
    updates = finish(engine)
    assert "aren't finite" in str(updates[guilty].error)
    assert_follows(reference, TEXT[:21], updates[innocent].completion)


@pytest.mark.slow
def test_snapshots_are_not_shared_between_adapters(hybrid, tmp_path):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules=["in_proj", "q_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(build(**HYBRID), config).eval()
    adapted.save_pretrained(tmp_path)
    engine = jm.Engine(hybrid, adapters={"tuned": tmp_path}, **SETTINGS)
    references = {None: tiny(**HYBRID), "tuned": adapted.base_model.model}
    for expected in (0, 16):
        for name, reference in references.items():
            completions = checked(engine, reference, [TEXT[:21]], max_new_tokens=1, adapter=name)
            assert cached(completions) == [expected]


@pytest.mark.slow
def test_a_generators_state_outlives_the_growth_of_its_cache():
    generator = jm.Generator(jm.load(mamba()), byte_tokenizer())
    options = {"max_new_tokens": 20, "logprobs": True, "eos_token_id": []}
    messages = [{"role": "user", "content": "A question that fills a few pages."}]
    first = generator.chat(messages, **options)
    messages += [first.message, {"role": "user", "content": "And a longer one. " * 30}]
    second = generator.chat(messages, **options)
    prompt = generator.tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    assert_follows(mamba(), prompt["input_ids"], second)
    assert second.cached_tokens >= first.prompt_tokens - 8 - 16


@pytest.mark.exhaustive
def test_nothing_compiles_after_compile(hybrid, all_programs):
    engine = jm.Engine(hybrid, **SETTINGS)
    engine.compile()
    prompts = [TEXT[:300], TEXT[:6] * 3, TEXT[:21], TEXT[:22]]
    with compilations() as compiled:
        plain = answers(engine, prompts, max_new_tokens=20)
        drafted = answers(engine, prompts, max_new_tokens=20, prompt_lookup_num_tokens=3)
    assert compiled == []
    assert tokens(drafted) == tokens(plain)


def test_state_slots_count_in_the_budget(monkeypatch):
    model = jm.load(mamba())
    # In float32, two layers of 42 channels each keep 3 inputs and a state of 16.
    slot_bytes = 4 * 2 * 42 * (3 + 16)
    (spec,) = budget.pool_specs([model], pages=10, sequences=20, int8=False)
    assert spec.state_slots == 3 * 20
    assert budget._bytes_of([spec]) == 60 * slot_bytes + 10 * spec.page_size * 4

    monkeypatch.setattr(budget, "free_memory", lambda *_, **__: 60 * slot_bytes)
    with pytest.raises(jm.JaxModelsError, match=r"state of 20 sequences.*smaller batch size"):
        jm.Engine(model, batch_size=20)
    pages = budget.choose_pages([model], None, 4, int8=False)
    specs = budget.pool_specs([model], pages, 4, int8=False)
    assert pages > 1
    assert budget._bytes_of(specs) <= 0.75 * 60 * slot_bytes
