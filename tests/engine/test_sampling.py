from functools import partial

import jax
import numpy as np
import pytest
import torch
import transformers

import jaxmodels as jm
from jaxmodels.engine.sampling import Sampler, _draw
from tests.common import assert_close, mesh, token_ids
from tests.references import build, run, tiny

truncate = jax.jit(Sampler.truncate)


def kept(probabilities, **options):
    sampler = Sampler.of(jm.Sampling(temperature=1, **options))
    return np.isfinite(truncate(sampler, np.log([probabilities])))[0].tolist()


def test_the_cuts_fall_where_a_hand_calculation_puts_them():
    assert kept([0.4, 0.3, 0.2, 0.1], top_p=0.8) == [True, True, True, False]
    assert kept([0.1, 0.4, 0.3, 0.2], top_p=0) == [False, True, False, False]
    assert kept([0.1, 0.4, 0.3, 0.2], min_p=0.6) == [False, True, True, False]
    assert kept([0.4, 0.25, 0.25, 0.1], top_k=2) == [True, True, True, False]  # ties stay
    assert kept([0.4, 0.3, 0.2, 0.1], top_k=9) == [True] * 4


@pytest.mark.parametrize("seed", range(20))
def test_options_together_keep_what_transformers_keeps(seed):
    rng = np.random.default_rng(seed)
    logits = rng.normal(rng.normal(0, 20), 3, (4, 500)).astype(np.float32)
    t, k, p, m = rng.uniform(0.3, 3), int(rng.integers(2, 600)), rng.random(), rng.random() ** 8
    warpers = transformers.LogitsProcessorList(
        [
            transformers.TemperatureLogitsWarper(t),
            transformers.TopKLogitsWarper(k),
            transformers.TopPLogitsWarper(p),
            transformers.MinPLogitsWarper(m),
        ]
    )
    expected = warpers(None, torch.tensor(logits)).softmax(-1)
    scores = truncate(Sampler.of(jm.Sampling(temperature=t, top_k=k, top_p=p, min_p=m)), logits)
    np.testing.assert_array_equal(np.isfinite(scores), expected > 0)
    assert_close(jax.nn.softmax(scores), expected, atol=1e-5)


@pytest.mark.slow
def test_draws_follow_the_penalized_and_truncated_distribution():
    prompt, draws = token_ids(1, 12), 4000
    warpers = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(1.5),
            transformers.TemperatureLogitsWarper(0.7),
            transformers.TopKLogitsWarper(6),
        ]
    )
    expected = warpers(torch.tensor(prompt), run(tiny(), prompt).logits[:, -1]).softmax(-1)[0]
    model = jm.load(tiny(), mesh=mesh(2))
    sampling = jm.Sampling(repetition_penalty=1.5, temperature=0.7, top_k=6)
    cache, key = model.new_cache(draws, 12), jax.random.key(0)
    prefill = jax.jit(partial(jm.prefill, sampling=sampling))
    state = prefill(model, prompt.repeat(draws, 0), cache, key=key)
    four_deviations = 4 * 0.5 / draws**0.5
    assert_close(np.bincount(state.token, minlength=101) / draws, expected, atol=four_deviations)


def test_draws_from_a_large_vocabulary_follow_its_probabilities():
    expected, draws = np.zeros(1000), 20_000
    expected[[0, 1, 255, 256, 257, 700, 999]] = 0.3, 0.05, 0.1, 0.02, 0.28, 0.05, 0.2
    scores = jax.numpy.log(expected / expected.max())
    drawn = jax.vmap(_draw, (0, None))(jax.random.split(jax.random.key(0), draws), scores)
    assert set(drawn.tolist()) == set(np.flatnonzero(expected))
    assert_close(np.bincount(drawn) / draws, expected, atol=4 * 0.5 / draws**0.5)


@pytest.mark.slow
@pytest.mark.parametrize("temperature", [0, 5])
def test_a_padded_id_is_never_chosen_when_all_real_logits_are_negative(temperature):
    reference = build(vocab_size=11)
    reference.model.embed_tokens.weight.data[:, 0] = 100
    reference.lm_head.weight.data[:, 0] = -1
    assert (run(reference, [[3, 4]]).logits < 0).all()
    generator = jm.Generator(jm.load(reference, mesh=mesh(8)))
    (result,) = generator.generate([[3, 4]], max_new_tokens=50, temperature=temperature, seed=0)
    assert max(result.token_ids) < 11
