"""The gated delta rule's kernels, against the recurrence one token at a time in float64."""

from functools import partial
from importlib.util import find_spec

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxmodels.kernels.delta_rule import tpu
from jaxmodels.kernels.delta_rule.chunked import chunked_delta_rule
from jaxmodels.kernels.delta_rule.dispatch import delta_rule
from jaxmodels.kernels.delta_rule.interface import DeltaTokens
from jaxmodels.kernels.tpu import Tpu
from jaxmodels.sharding.layout import DeviceType, Layout
from tests.marks import exhaustive, slow


def drawn(seq, firsts=(), key_dim=6, value_dim=5):
    """A state and tokens. Some heads hardly decay, and some forget within a token."""
    rng, heads = np.random.default_rng(0), (2, seq, 2, 2)
    is_first = np.zeros((2, seq), bool)
    is_first[0, list(firsts)] = True
    tokens = DeltaTokens(
        *np.float32(rng.normal(size=(2, 2, seq, 2, key_dim))),
        values=np.float32(rng.normal(size=(*heads, value_dim))),
        log_decays=np.float32(-rng.random(heads) * [[0.01, 0.1], [1, 20]]),
        strengths=np.float32(rng.random(heads)),
        is_first=is_first,
    )
    return np.float32(rng.normal(size=(2, 2, 2, key_dim, value_dim))), tokens


def by_definition(state, tokens):
    outputs = []
    for at in range(tokens.is_first.shape[1]):
        query, key, value, log_decay, strength, is_first = (np.float64(x[:, at]) for x in tokens)
        query, key = (x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (query, key))
        kept = np.exp(log_decay) * (1 - is_first[:, None, None])
        state = state * kept[..., None, None]
        correction = strength[..., None] * (value - np.einsum("bhk,bhgkv->bhgv", key, state))
        state = state + np.einsum("bhk,bhgv->bhgkv", key, correction)
        outputs.append(np.einsum("bhk,bhgkv->bhgv", query, state) / np.sqrt(key.shape[-1]))
    return state, np.stack(outputs, axis=1)


def assert_follows_the_definition(kernel, state, tokens, atol=2e-5):
    for actual, expected in zip(
        jax.jit(kernel)(state, tokens), by_definition(state, tokens), strict=True
    ):
        np.testing.assert_allclose(np.float32(actual), expected, rtol=0, atol=atol)


def assert_has_the_definitions_gradient(kernel, state, tokens, rtol):
    """By a difference in float64, along one direction for each input."""
    rng, inputs = np.random.default_rng(1), [state, *tokens[:-1]]
    weights = [np.float32(rng.normal(size=x.shape)) for x in (state, tokens.values)]

    def loss(rule, inputs):
        results = rule(inputs[0], DeltaTokens(*inputs[1:], tokens.is_first))
        return sum((x * weight).sum() for x, weight in zip(results, weights, strict=True))

    gradients = jax.jit(jax.grad(partial(loss, kernel)))(inputs)
    for number, gradient in enumerate(map(np.float64, gradients)):
        step = 1e-6 * gradient / np.abs(gradient).max() + 1e-7 * rng.normal(size=gradient.shape)
        before, moved, after = inputs[:number], np.float64(inputs[number]), inputs[number + 1 :]
        ahead, behind = (loss(by_definition, [*before, moved + x, *after]) for x in (step, -step))
        assert (gradient * step).sum() == pytest.approx((ahead - behind) / 2, rel=rtol)


@pytest.mark.parametrize(
    ("chunk", "span", "seq", "firsts"),
    [
        (8, 16, 45, (7, 8, 9, 16, 30)),
        slow(64, 512, 1, ()),
        exhaustive(64, 512, 23, (0, 22)),
        exhaustive(64, 512, 1100, (64, 700)),
    ],
)
def test_chunks_give_the_recurrence_and_start_again_at_each_document(chunk, span, seq, firsts):
    assert_follows_the_definition(partial(chunked_delta_rule, chunk, span), *drawn(seq, firsts))


@pytest.mark.slow
def test_the_gradient_is_the_recurrences():
    kernel = partial(chunked_delta_rule, 8, 16)
    assert_has_the_definitions_gradient(kernel, *drawn(45, (7, 8, 30)), rtol=1e-4)


@pytest.mark.slow
def test_a_chunk_that_repeats_one_key_stays_accurate():
    """Its system is then a triangle of ones, whose powers reach 1e18."""
    state, tokens = drawn(64)
    tokens = tokens._replace(
        keys=np.ones_like(tokens.keys),
        log_decays=np.zeros_like(tokens.log_decays),
        strengths=np.ones_like(tokens.strengths),
    )
    assert_follows_the_definition(partial(chunked_delta_rule, 64, 512), state, tokens)


@pytest.mark.slow
def test_padding_leaves_the_state_alone_whatever_it_holds():
    state, tokens = drawn(20)
    expected = by_definition(state, jax.tree.map(lambda x: x[:, :13], tokens))
    for array in tokens[:-1]:
        array[:, 13:] = np.nan
    new_state, outputs = jax.jit(partial(delta_rule, Layout()))(state, tokens, np.array([13, 13]))
    np.testing.assert_allclose(new_state, expected[0], rtol=0, atol=2e-5)
    np.testing.assert_allclose(outputs[:, :13], expected[1], rtol=0, atol=2e-5)


@pytest.mark.slow
def test_the_gradient_keeps_one_state_for_each_span():
    def saved_bytes(seq):
        state, tokens = drawn(seq, key_dim=32, value_dim=32)

        def pullback(state, by_head):
            def rule(state, by_head):
                return chunked_delta_rule(8, 32, state, DeltaTokens(*by_head, tokens.is_first))

            return jax.vjp(rule, state, by_head)[1]

        saved = jax.tree.leaves(jax.eval_shape(pullback, state, tokens[:-1]))
        return sum(x.size * x.dtype.itemsize for x in saved) - sum(x.nbytes for x in tokens)

    state_bytes = drawn(1, key_dim=32, value_dim=32)[0].nbytes
    assert saved_bytes(32 * 20) - saved_bytes(32 * 10) == 10 * state_bytes


def in_bfloat16(state, tokens):
    queries, keys, values = (x.astype(jnp.bfloat16) for x in tokens[:3])
    return state, tokens._replace(queries=queries, keys=keys, values=values)


def tpu_kernel(kind, tokens):
    return Tpu(DeviceType("tpu", kind)).delta_rule_kernel(tokens)


@pytest.mark.parametrize(
    ("kind", "seq", "dtype", "head_dim", "is_tokamax"),
    [
        ("TPU v6 lite", 64, jnp.bfloat16, 128, True),
        ("TPU7x", 100, jnp.bfloat16, 128, True),
        ("TPU v5p", 64, jnp.bfloat16, 128, False),
        ("TPU v6 lite", 1, jnp.bfloat16, 128, False),
        ("TPU v6 lite", 64, jnp.float32, 128, False),
        ("TPU v6 lite", 64, jnp.bfloat16, 96, False),
    ],
)
def test_a_tpu_takes_tokamaxs_kernel_only_where_it_runs(
    kind, seq, dtype, head_dim, is_tokamax, monkeypatch
):
    _, tokens = drawn(seq, key_dim=head_dim, value_dim=head_dim)
    tokens = tokens._replace(values=tokens.values.astype(dtype))
    monkeypatch.setattr(tpu, "_has_tokamax", lambda: True)
    assert (tpu_kernel(kind, tokens).func is tpu.tokamax_delta_rule) == is_tokamax
    monkeypatch.setattr(tpu, "_has_tokamax", lambda: False)
    assert tpu_kernel(kind, tokens).func is chunked_delta_rule


@pytest.mark.slow
@pytest.mark.wheel
@pytest.mark.skipif(find_spec("tokamax") is None, reason="needs tokamax, and so Python 3.12")
def test_tokamaxs_kernel_gives_the_recurrence_and_its_gradient_in_pallas_interpreter():
    state, tokens = in_bfloat16(*drawn(150, (7, 8, 64, 100), key_dim=128, value_dim=128))
    kernel = tpu_kernel("TPU v6 lite", tokens)
    assert kernel.func is not chunked_delta_rule
    device = jax.sharding.AbstractDevice(device_kind="TPU v6 lite", num_cores=1, platform="tpu")
    mesh = jax.sharding.AbstractMesh((1,), ("x",), abstract_device=device)

    with jax.sharding.use_abstract_mesh(mesh):  # from which it reads the sizes of its blocks
        assert_follows_the_definition(kernel, state, tokens, atol=2e-2)
        assert_has_the_definitions_gradient(kernel, state, tokens, rtol=2e-2)
