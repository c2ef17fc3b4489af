"""Mamba-2's chunked recurrence, against the recurrence itself in NumPy's float64."""

from functools import partial

import jax
import numpy as np
import pytest

import jaxmodels as jm
from jaxmodels.kernels.state_space import Tokens, chunked_state_space, state_space_in_spans
from jaxmodels.sharding.layout import Layout
from tests.common import assert_close, mesh
from tests.marks import exhaustive, slow

pytestmark = pytest.mark.wheel
BATCH, GROUPS, HEADS, P, N = 2, 2, 3, 4, 5
KERNEL = partial(chunked_state_space, 4)


def example(seq, seed=0):
    """Heads that forget in a hundred tokens, in one, and at once."""
    rng = np.random.default_rng(seed)
    dt = rng.uniform(0.5, 1.5, (BATCH, seq, GROUPS, HEADS))
    dt[1, seq - seq // 4 :] = 0  # padding
    is_first = np.zeros((BATCH, seq), bool)
    is_first[0] = np.isin(np.arange(seq), [8, 9, 14])  # at a chunk's start, and within one
    B, C = rng.normal(size=(2, BATCH, seq, GROUPS, N))
    x = rng.normal(size=(*dt.shape, P))
    state = rng.normal(size=(BATCH, GROUPS, HEADS, P, N))
    return state, Tokens(x, B, C, dt, -dt * [0.01, 1, 300], is_first)


def token_by_token(state, tokens):
    outputs = []
    for x, B, C, dt, log_decay, is_first in zip(*(a.swapaxes(0, 1) for a in tokens), strict=True):
        state = np.einsum("b,bgh,bghpn->bghpn", ~is_first, np.exp(log_decay), state)
        state = state + np.einsum("bgh,bghp,bgn->bghpn", dt, x, B)
        outputs.append(np.einsum("bghpn,bgn->bghp", state, C))
    return state, np.stack(outputs, axis=1)


def in_spans(**sizes):
    return partial(state_space_in_spans, KERNEL, Layout.resolve(mesh(**sizes), jm.Rules(), 1, 1))


@pytest.mark.parametrize("seq", [1, slow(3), exhaustive(16), 19])
def test_chunks_give_each_tokens_output_and_the_last_state(seq):
    inputs = example(seq)
    jax.tree.map(assert_close, jax.jit(KERNEL)(*inputs), token_by_token(*inputs))


@pytest.mark.slow
def test_the_devices_of_cp_exchange_states_and_no_tokens():
    inputs, kernel = example(24), in_spans(cp=4, tp=2)
    jax.tree.map(assert_close, jax.jit(kernel)(*inputs), token_by_token(*inputs))

    def sent(seq):
        arrays = jax.tree.map(jax.numpy.asarray, example(seq))
        return sum(each.bytes for each in jm.analyze(kernel, *arrays).collectives)

    assert sent(24) == sent(96) > 0


@pytest.mark.parametrize("sizes", [slow({}), exhaustive({"cp": 2, "tp": 2})], ids=str)
def test_the_gradient_is_that_of_finite_differences(sizes):
    (state, tokens), (state_step, token_steps) = example(18), example(18, seed=1)
    weights = token_by_token(state_step, token_steps)

    def loss(kernel, state, *floats):
        results = kernel(state, Tokens(*floats, tokens.is_first))
        return sum((result * weight).sum() for result, weight in zip(results, weights, strict=True))

    inputs, steps = [state, *tokens[:-1]], [state_step, *token_steps[:-1]]
    gradients = jax.jit(jax.grad(partial(loss, in_spans(**sizes)), range(6)))(*inputs)
    for index, (gradient, step) in enumerate(zip(gradients, steps, strict=True)):
        ahead, behind = (
            loss(token_by_token, *inputs[:index], inputs[index] + h * step, *inputs[index + 1 :])
            for h in (1e-6, -1e-6)
        )
        assert np.vdot(gradient, step) == pytest.approx((ahead - behind) / 2e-6, rel=1e-4)


@pytest.mark.slow
def test_the_gradients_memory_grows_in_proportion_to_the_length():
    def total(x, state, tokens):
        return chunked_state_space(64, state, tokens._replace(x=x))[1].var()

    def temporary(seq):
        state, tokens = example(seq)
        compiled = jax.jit(jax.grad(total)).lower(tokens.x, state, tokens).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    short, long = temporary(1024), temporary(4096)
    assert long < 4.1 * short
    assert long < 4096 * BATCH * GROUPS * HEADS * 64 * 4  # which all chunks' scores would take
