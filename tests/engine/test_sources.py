"""Encoder-decoders in the engine."""

import numpy as np
import optax
import pytest
import torch

import jaxmodels as jm
from jaxmodels.engine.engine import compile_gradually
from jaxmodels.engine.prompts import EncoderInput
from tests.common import assert_close, mesh
from tests.encoder_decoders import generated, sources, tiny
from tests.engine.test_beams import assert_searches_as, finish
from tests.marks import exhaustive, slow
from tests.references import run


def prompts_for(family, lengths=(3, 17, 70, 32, 9)):
    return [sources(family, 1, length, seed=length)[0] for length in lengths]


def as_prompt(source):
    return source.tolist() if source.ndim == 1 else EncoderInput.of(source, 21)


@pytest.mark.parametrize(
    ("family", "where", "options"),
    [
        ("t5", {}, {}),
        slow("flan", {"tp": 4, "dp": 2}, {"scan_layers": True}),
        slow("mt5", {"pp": 2}, {}),
        slow("bart", {"cp": 2}, {}),
        slow("whisper", {"fsdp": 2}, {}),
        exhaustive("whisper", {"pp": 2, "tp": 2}, {"scan_layers": True}),
        exhaustive("bart", {"tp": 2}, {"serialize": 2}),
    ],
)
def test_greedy_tokens_and_their_logprobs(family, where, options):
    reference, prompts = tiny(family), prompts_for(family)
    generator = jm.Generator(
        jm.load(reference, mesh=mesh(**where), progress=False, **options), batch_size=2
    )
    results = [
        generator.generate([as_prompt(prompts[0])], max_new_tokens=35, logprobs=True)[0],
        *generator.generate(list(map(as_prompt, prompts[1:])), max_new_tokens=35, logprobs=True),
    ]
    for prompt, result in zip(prompts, results, strict=True):
        assert [result.token_ids] == generated(reference, prompt, max_new_tokens=35)[0]
        target = np.array([[reference.config.decoder_start_token_id, *result.token_ids[:-1]]])
        logprobs = run(reference, prompt[None], decoder_input_ids=target).logits[0].log_softmax(-1)
        assert_close(result.logprobs, logprobs[range(len(logprobs)), result.token_ids])


@pytest.mark.slow
def test_a_long_decoder_prompt_without_native_kernels(monkeypatch):
    monkeypatch.setenv("JAXMODELS_NATIVE_KERNELS", "0")
    reference, (prompt,) = tiny("t5", num_heads=5), prompts_for("t5", [40])
    given = [0, *range(4, 90), 0]
    generator = jm.Generator(jm.load(reference, progress=False))
    options = {"max_new_tokens": 5, "min_new_tokens": 5}
    (result,) = generator.generate([prompt], decoder_input_ids=given[1:], logprobs=True, **options)
    expected, _ = generated(reference, prompt, decoder_input_ids=torch.tensor([given]), **options)
    assert [result.token_ids] == expected
    target = np.array([given + result.token_ids[:-1]])
    logprobs = run(reference, prompt[None], decoder_input_ids=target).logits[0, -5:].log_softmax(-1)
    assert_close(result.logprobs, logprobs[range(5), result.token_ids])


@pytest.mark.slow
def test_beams_on_a_mesh():
    generator = jm.Generator(jm.load(tiny("flan"), mesh=mesh(tp=2, dp=2), progress=False))
    options = {"num_beams": 4, "max_new_tokens": 36, "eos_token_id": [1, 50]}
    assert_searches_as(tiny("flan"), generator, prompts_for("flan"), **options)


@pytest.mark.slow
def test_sources_are_reused_and_wait_for_room():
    reference, (short, long, other) = tiny("bart"), prompts_for("bart", [20, 90, 91])
    engine = jm.Engine(jm.load(reference, progress=False), cache_tokens=128)
    compile_gradually(engine)
    prompts = [short, short, long, other, short, other]
    ids = [engine.add(prompt, max_new_tokens=20) for prompt in prompts]
    results = finish(engine)
    engine._end_warm_up()
    for id, prompt in zip(ids, prompts, strict=True):
        assert [results[id].token_ids] == generated(reference, prompt, max_new_tokens=20)[0]
        assert results[id].prompt_tokens == len(prompt)
    assert [results[id].cached_tokens for id in ids[:4]] == [0, 20, 0, 0]
    with pytest.raises(jm.JaxModelsError, match="the encoder reads 96"):
        engine.add([4] * 97)


@pytest.mark.slow
def test_each_request_has_its_own_adapter_in_both_halves(tmp_path):
    base, (prompt,) = jm.load(tiny("t5"), progress=False), prompts_for("t5", [12])
    state = jm.TrainState.create(
        jm.add_lora(jm.load(tiny("t5"), progress=False), rank=2), optax.sgd(9.0), train="lora"
    )
    trained = jm.train_step(state, {"input_ids": [prompt], "labels": [[5, 6, 7]]})[0].model
    jm.save_lora(trained, tmp_path)
    engine = jm.Engine(base, adapters={"a": tmp_path}, cache_tokens=64)
    ids = [
        engine.add(prompt, adapter=name, max_new_tokens=1, logprobs=True) for name in (None, "a")
    ]
    results = finish(engine)
    for id, model in zip(ids, (base, trained), strict=True):
        logits = torch.tensor(np.array(model([prompt], decoder_input_ids=[[0]]).logits))
        assert_close(results[id].logprobs, [logits.log_softmax(-1).max().item()])
    assert abs(results[ids[0]].logprobs[0] - results[ids[1]].logprobs[0]) > 0.01
