import jax
import numpy as np
import pytest

import jaxmodels as jm
from tests.common import mesh, token_ids
from tests.marks import exhaustive, slow
from tests.references import greedy, tiny


@pytest.mark.parametrize(("tp", "dp"), [exhaustive(1, 1), slow(4, 2)])
def test_users_can_scan_the_steps_inside_their_own_jit(tp, dp):
    ids, mask = token_ids(3, 6), np.array([[1] * 6, [0, 0, 1, 1, 1, 1], [1, 1, 1, 0, 0, 0]])
    prompts = [row[real == 1] for row, real in zip(ids, mask, strict=True)]
    eos = greedy(tiny(), prompts[1], 3)[-1]
    sampling = jm.Sampling(eos_token_id=eos, repetition_penalty=1.1, min_new_tokens=2)

    @jax.jit
    def generate(model, ids, mask):
        state = jm.prefill(model, ids, model.new_cache(3, 16), mask, sampling=sampling)
        return jax.lax.scan(lambda s, _: (jm.decode_step(model, s), s.token), state, length=8)

    state, tokens = generate(jm.load(tiny(), mesh=mesh(tp, dp)), ids, mask)
    for prompt, row in zip(prompts, tokens.T.tolist(), strict=True):
        expected = greedy(
            tiny(), prompt, 8, eos_token_id=eos, repetition_penalty=1.1, min_new_tokens=2
        )
        assert row == expected + [eos] * (8 - len(expected))
    assert state.done[1]


def test_the_state_can_be_donated_and_compiles_once():
    model, ids, traces = jm.load(tiny(), mesh=mesh(2, 2)), token_ids(2, 4), []
    step = jax.jit(lambda m, s: traces.append(1) or jm.decode_step(m, s), donate_argnums=1)
    state = jax.jit(jm.prefill)(model, ids, model.new_cache(2, 8))
    old_keys = state.cache.layers[0].keys
    for _ in range(3):
        state = step(model, state)
    assert old_keys.is_deleted()
    assert len(traces) == 1
    assert state.token.tolist() == [greedy(tiny(), row, 4)[-1] for row in ids]


def test_bad_arguments_are_refused():
    model = jm.load(tiny())
    cache, warm = model.new_cache(1, 4), jm.Sampling(temperature=1)
    for call, message in [
        (lambda: jm.prefill(model, [[1]], cache, sampling=warm), "needs a random key"),
        (lambda: jm.prefill(model, [[1]], cache, sampling=warm, key=0), "needs a random key"),
        (lambda: jm.prefill(model, [[1]], None), "needs a cache"),
        (lambda: jm.prefill(model.model, [[1]], cache), "no language head"),
        (lambda: jm.prefill(model, [[1]], cache, sampling={}), "must be a jm.Sampling"),
        (lambda: jm.prefill(jm.load(tiny(num_hidden_layers=1)), [[1]], cache), "this model's"),
        (lambda: jm.Sampling(top_p=0.9), "need a temperature"),
    ]:
        with pytest.raises(jm.JaxModelsError, match=message):
            call()
