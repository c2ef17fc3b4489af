"""Parity with torch on the devices at hand, with their own kernels. scripts/test-hardware runs it.

On a CPU these only repeat other tests, so they need --exhaustive.
"""

import copy
import math

import jax
import numpy as np
import optax
import pytest
import torch

import jaxmodels as jm
from jaxmodels.kernels.attention import Pattern, Scoring
from jaxmodels.kernels.attention.dispatch import attend_to_rows
from jaxmodels.sharding.layout import Layout
from tests.common import assert_close, token_ids
from tests.kernels import attention_checks as checks
from tests.models.test_families import CLASSES, LANGUAGE_MODELS, OUTPUTS, SIZES, build
from tests.references import greedy, run, tiny, with_weights_of

pytestmark = pytest.mark.exhaustive
every_language_model = pytest.mark.parametrize("key", LANGUAGE_MODELS, ids=lambda key: key[1])
PLAIN, CAPPED, SINK = Scoring(0.1), Scoring(0.1, 1.5), Scoring(0.1, returns_log_sum_exp=True)
CAUSAL, WINDOW = Pattern(), Pattern(window=300)
ENCODER, LOCAL = Pattern(is_causal=False), Pattern(is_causal=False, window=65)


def attention(*args):
    """By whichever kernel the default device gets."""
    return attend_to_rows(Layout(), *args)


def all_devices(*, fsdp=False):
    tp = math.gcd(2, jax.device_count())
    return jm.make_mesh(tp=tp, **{"fsdp" if fsdp else "dp": jax.device_count() // tp})


def error(found, expected):
    found, expected = (
        np.float64(x.detach().float() if torch.is_tensor(x) else x) for x in (found, expected)
    )
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("scoring", "pattern", "seq", "head_dim", "packed", "dtype"),
    [
        (PLAIN, CAUSAL, 1001, 128, False, "bfloat16"),
        (PLAIN, CAUSAL, 2501, 128, True, "bfloat16"),
        (PLAIN, WINDOW, 1001, 64, False, "float16"),
        (PLAIN, WINDOW, 777, 256, True, "bfloat16"),
        (PLAIN, WINDOW, 777, 256, False, "bfloat16"),
        (CAPPED, WINDOW, 1001, 128, True, "bfloat16"),
        (SINK, WINDOW, 1001, 64, False, "bfloat16"),
        (PLAIN, ENCODER, 1001, 64, False, "bfloat16"),
        (PLAIN, ENCODER, 1001, 64, True, "bfloat16"),
        (PLAIN, LOCAL, 2501, 64, True, "bfloat16"),
        (PLAIN, CAUSAL, 601, 20, False, "bfloat16"),
        (PLAIN, CAUSAL, 601, 64, True, "float32"),
    ],
)
def test_attention_and_its_gradients(scoring, pattern, seq, head_dim, packed, dtype):
    options = {"packed": packed, "dtype": dtype, "head_dim": head_dim}
    checks.check_values_and_gradients(attention, scoring, pattern, seq, **options)


@pytest.mark.parametrize(
    ("scoring", "pattern", "seq"),
    [
        (PLAIN, CAUSAL, 1),
        (SINK, WINDOW, 1),
        (CAPPED, WINDOW, 1),
        (PLAIN, CAUSAL, 5),
        (PLAIN, WINDOW, 301),
    ],
)
def test_attention_to_a_cache(scoring, pattern, seq):
    options = {"dtype": "bfloat16", "head_dim": 128}
    checks.check_with_cache(attention, scoring, pattern, seq, [(0, 0), (9000, 2)], **options)


def test_attention_under_jvp_and_vmap():
    checks.check_transformations(attention, PLAIN, CAUSAL, 201, dtype="bfloat16", head_dim=64)


@pytest.mark.parametrize("key", CLASSES, ids=lambda key: key[1])
def test_float32_outputs(key):
    reference, ids = build(key), token_ids(3, 12)
    ours, theirs = jm.load(reference, mesh=all_devices())(ids), run(reference, ids)
    for name in theirs.keys() & {*OUTPUTS.split(), "last_hidden_state"}:
        assert_close(getattr(ours, name), theirs[name])


@every_language_model
def test_float32_greedy_text(key):
    reference, prompts = build(key), [token_ids(n, seed=n).tolist() for n in (14, 2, 7)]
    generator = jm.Generator(jm.load(reference, mesh=all_devices()))
    found = [each.token_ids for each in generator.generate(prompts, max_new_tokens=8)]
    assert found == [greedy(reference, prompt, 8) for prompt in prompts]


@pytest.mark.parametrize("cache_dtype", [None, "int8"])
def test_the_paged_kernels_give_log_probabilities_near_to_float32s(cache_dtype):
    reference = tiny(head_dim=128, num_attention_heads=8, num_key_value_heads=2)
    prompts = [token_ids(n, seed=n).tolist() for n in (300, 2, 130)]
    model = jm.load(reference, mesh=all_devices(), dtype="bfloat16")
    engine, done = jm.Engine(model, cache_tokens=8192, cache_dtype=cache_dtype), {}
    ids = [engine.add(prompt, max_new_tokens=16, logprobs=True) for prompt in prompts]
    while engine.is_busy:
        done |= {update.id: update.completion for update in engine.step()}
    found, exact, rounded = [], [], []
    for prompt, result in zip(prompts, map(done.get, ids), strict=True):
        found += result.logprobs
        for own, dtype in [(exact, torch.float32), (rounded, torch.bfloat16)]:
            logits = run(copy.deepcopy(reference).to(dtype), [prompt + result.token_ids]).logits
            own += logits[0, -17:-1].float().log_softmax(-1)[range(16), result.token_ids].tolist()
    ours, torchs = (np.abs(np.subtract(each, exact)).mean() for each in (found, rounded))
    assert ours < 3 * torchs


@pytest.fixture
def long_reference(key, monkeypatch):
    monkeypatch.setitem(SIZES, "max_position_embeddings", 512)
    return build(key)


@every_language_model
@pytest.mark.parametrize("scan_layers", [False, True])
def test_bfloat16_through_a_cache_is_as_near_to_float32_as_torchs(long_reference, scan_layers):
    ids = token_ids(2, 300)
    model = jm.load(long_reference, mesh=all_devices(), dtype="bfloat16", scan_layers=scan_layers)
    cache, logits = model.new_cache(2, 400), []
    for piece in np.split(ids, [151, 296, 297], axis=1):
        output = model(piece, cache=cache)
        cache, logits = output.cache, [*logits, output.logits]
    exact = run(long_reference, ids).logits
    rounded = run(copy.deepcopy(long_reference).bfloat16(), ids).logits
    for part in (np.s_[:, :296], np.s_[:, 296:]):
        ours = np.concatenate(logits, axis=1)[part]
        assert error(ours, exact[part]) <= 1.5 * error(rounded[part], exact[part])


@every_language_model
def test_a_bfloat16_gradient_of_packed_rows_is_as_near_to_float32_as_torchs(long_reference):
    ids, positions = token_ids(2, 201), np.array([[*range(130), *range(71)]] * 2)
    labels = np.where(positions == 0, -100, ids)

    def torch_gradient(reference):
        for document in torch.tensor(ids).split([130, 71], dim=1):
            loss = reference(document, labels=document).loss
            (loss * (document.shape[1] - 1) / 199).backward()
        return torch.cat([weight.grad.ravel() for weight in reference.parameters()])

    model = jm.load(long_reference, mesh=all_devices(fsdp=True))
    state = jm.TrainState.create(model, optax.sgd(1.0), dtype="bfloat16", rematerialize=True)
    batch = {"input_ids": ids, "labels": labels, "position_ids": positions}
    before, after = model.state_dict(), jm.train_step(state, batch)[0].model.state_dict()
    names = [name for name, _ in long_reference.named_parameters()]
    ours = np.concatenate([(before[name] - after[name]).ravel() for name in names])
    rounded = torch_gradient(copy.deepcopy(long_reference).bfloat16())
    exact = torch_gradient(long_reference)
    assert error(ours, exact) <= 1.5 * error(rounded, exact)


@pytest.mark.parametrize("quantize", ["int8", "int4"])
@pytest.mark.parametrize("shape", [(1, 1), (2, 3), (2, 150)])
def test_quantized_weights_give_the_logits_of_the_values_that_they_stand_for(quantize, shape):
    original = tiny(hidden_size=288, head_dim=32, intermediate_size=1100, vocab_size=1500)
    wide, narrow = (
        jm.load(original, mesh=all_devices(), quantize=quantize, dtype=dtype)
        for dtype in ("float32", "bfloat16")
    )
    reference, ids = with_weights_of(wide, original), token_ids(*shape)
    with jm.exact_activations():
        assert error(wide(ids).logits, exact := run(reference, ids).logits) <= 1e-4
    rounded = run(reference.bfloat16(), ids).logits
    assert error(narrow(ids).logits, exact) <= 1.5 * error(rounded, exact)


@pytest.mark.parametrize("shape", [(1, 1), (16, 1), (2, 150)])
def test_sixteen_bit_experts_are_as_near_to_float32_as_transformers_are(shape):
    """Their widths suit a grouped kernel. Each token takes every expert, so no tie decides."""
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
    experts = {"num_local_experts": 3, "num_experts_per_tok": 3}
    reference, ids = copy.deepcopy(tiny("mixtral", **sizes, **experts)), token_ids(*shape)
    found = jm.load(reference, mesh=all_devices(), dtype="bfloat16")(ids).logits
    exact = run(reference, ids).logits
    assert error(found, exact) <= 1.5 * error(run(reference.bfloat16(), ids).logits, exact)
