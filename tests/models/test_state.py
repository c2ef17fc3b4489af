"""Layers' declared state, in blocks that users write. test_families.py has the rest."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx

import jaxmodels as jm
from tests.common import SIZES, assert_close, mesh, seeded, token_ids
from tests.marks import exhaustive, slow
from tests.references import build, run, tiny

IDS, EMBED = token_ids(2, 12), jm.Axis("embed", 72)
CONFIG = jm.LlamaConfig(**SIZES)


def in_two_calls(model, ids, split):
    first = model(ids[:, :split], cache=model.new_cache(*ids.shape))
    second = model(ids[:, split:], cache=first.cache)
    return np.concatenate([first.last_hidden_state, second.last_hidden_state], axis=1)


class Pair(nnx.Module):
    def __init__(self, first, second):
        self.first, self.second = first, second

    def __call__(self, x, context, cache):
        x, cache = self.first(x, context, cache)
        return self.second(x, context, cache)


@pytest.mark.slow
def test_a_block_may_have_two_attentions_with_different_windows():
    options = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}
    reference = tiny("qwen2", head=False, **options)
    model = jm.load(reference, mesh=mesh(2))
    model.layers = nnx.List([Pair(*model.layers)])
    assert [entry.keys.shape[2] for entry in model.new_cache(2, 12).layers] == [12, 3]
    assert_close(in_two_calls(model, IDS, 6), run(reference, IDS).last_hidden_state)


def test_two_layers_cannot_share_their_keys_under_one_name():
    model = seeded(jm.LlamaModel, CONFIG)
    for block in model.layers:
        block.self_attn.state.shared_as = "global"
    with pytest.raises(jm.JaxModelsError, match="2 layers share their keys as 'global'"):
        model(IDS)


class WithOwnInput(nnx.Module):
    def __init__(self, block):
        self.block = block

    def __call__(self, x, context, cache):
        return self.block(x + context.layer_input, context, cache)


class InputForEachLayer(jm.LlamaModel):
    checkpoint_names = jm.CheckpointNames(renames={r"\.block\.": "."})

    def declare(self, make):
        super().declare(make)
        self.layers = nnx.List(map(WithOwnInput, self.layers))

    def embed_for_layers(self, ids, embeds):
        return jnp.stack([2 * embeds, -embeds], axis=2)


@pytest.mark.parametrize(
    ("sizes", "scan_layers"),
    [slow({"pp": 2, "cp": 2}, True), exhaustive({}, False), exhaustive({"tp": 2}, True)],
)
def test_each_block_gets_its_own_input(sizes, scan_layers):
    reference, ids = build(head=False), IDS[:, :11]
    options = {"mesh": mesh(**sizes), "scan_layers": scan_layers, "config": CONFIG}
    model = jm.load(reference, architecture=InputForEachLayer, **options)
    embeds = reference.embed_tokens(torch.tensor(ids))
    for layer, scale in zip(reference.layers, (2, -1), strict=True):
        layer.register_forward_pre_hook(lambda _, args, scale=scale: args[0] + scale * embeds)
    assert_close(model(ids).last_hidden_state, run(reference, ids).last_hidden_state)


def test_a_pipeline_refuses_a_reader_whose_slot_comes_before_its_keys():
    class Mine(jm.LlamaModel):
        def declare(self, make):
            super().declare(make)
            self.layers[1].self_attn.state.shared_as = "k"
            self.layers[2] = ShiftsAfterSharedKeys(make)

    # Only its first and last blocks are alike, so the reader's slot is before the first.
    with pytest.raises(jm.JaxModelsError, match="before its stage has them"):
        Mine(jm.LlamaConfig(**SIZES | {"num_hidden_layers": 4}), rngs=None, mesh=mesh(pp=2))


def shifted(x):
    return jnp.pad(x, [(0, 0), (1, 0), (0, 0)])[:, :-1]


class ShiftsItsOwnInput(nnx.Module):
    def __call__(self, x, context, cache):
        return x + shifted(context.layer_input), cache


class ShiftsAfterSharedKeys(nnx.Module):
    def __init__(self, make):
        self.attn = jm.Attention(make, 72, num_heads=9, num_kv_heads=3, head_dim=8, keys_from="k")

    def __call__(self, x, context, cache):
        return shifted(x) + self.attn(x, context, cache)[0], cache


class ShiftsWithPositiveWeights(nnx.Module):
    def __init__(self, make):
        self.variances = make.constant(1, [EMBED], [jm.Axis("rank", 4)])

    def __call__(self, x, context, cache):
        return x + shifted(x) * jnp.sqrt(self.variances[...]).sum(axis=-1), cache


@pytest.mark.slow
@pytest.mark.parametrize(
    ("block", "for_layers"),
    [
        (lambda make: ShiftsItsOwnInput(), lambda embeds: embeds),
        (ShiftsAfterSharedKeys, lambda embeds: embeds),
        (ShiftsWithPositiveWeights, lambda embeds: embeds),
        (None, shifted),
    ],
)
def test_undeclared_state_is_found_whatever_else_a_block_needs(block, for_layers):
    class Mine(jm.LlamaModel):
        def declare(self, make):
            super().declare(make)
            if block is not None:
                self.layers[1] = block(make)

        def embed_for_layers(self, ids, embeds):
            return jnp.stack([for_layers(embeds)] * 2, axis=2)

    with pytest.raises(jm.JaxModelsError, match="mixes tokens"):
        Mine(CONFIG, rngs=None).new_cache(1, 8)


def running_sum(state, x, chunk):
    """The faster form of `state += x`, which takes away what earlier documents have added."""
    x = jnp.where((jnp.arange(x.shape[1]) < chunk.lengths[:, None])[..., None], x, 0)
    document = jnp.cumsum(chunk.is_first, axis=1)
    sees = jnp.tri(x.shape[1], dtype=bool) & (document[:, :, None] == document[:, None])
    sums = sees.astype(x.dtype) @ x + jnp.where(document[..., None] == 0, state[:, None], 0)
    return sums[:, -1], sums


def summing(function):
    """A decoder whose one block adds the sum of its inputs so far."""

    class Block(nnx.Module):
        def __init__(self, make):
            self.total = jm.SequenceState(make, [EMBED])

        def __call__(self, x, context, cache):
            sums, cache = self.total.advance(function, x, context, cache)
            return x + sums, cache

    class Summing(jm.Decoder):
        def declare(self, make):
            self.embed_tokens = jm.Embedding(make, jm.Axis("vocab", 101), EMBED)
            self.rotary, self.layers, self.norm = None, nnx.List([Block(make)]), nnx.identity

    return seeded(Summing, CONFIG)


@pytest.fixture(scope="module")
def model():
    return summing(running_sum)


def by_hand(model, ids):
    embeds = model.state_dict()["embed_tokens.weight"][ids]
    return embeds + embeds.cumsum(axis=-2)


def test_a_faster_form_is_right_with_a_cache_with_padding_anywhere_and_packed(model):
    assert_close(in_two_calls(model, IDS, 6), by_hand(model, IDS))

    is_real = np.random.default_rng(0).random(IDS.shape) < 0.6
    padded = np.asarray(model(IDS, is_real).last_hidden_state)
    for row in range(2):
        assert_close(padded[row, is_real[row]], by_hand(model, IDS[row, is_real[row]]))

    packed = model(IDS, position_ids=[[*range(5), *range(7)]]).last_hidden_state
    assert_close(packed, np.hstack([by_hand(model, IDS[:, :5]), by_hand(model, IDS[:, 5:])]))


def test_a_recurrent_state_grows_with_its_cache_but_cannot_go_back(model):
    cache = model(IDS[:, :6], cache=model.new_cache(2, 6)).cache.grown(12)
    cut_back = cache.replace(lengths=cache.lengths - np.array([0, 1]))
    hidden = model(IDS[:, 6:], cache=cut_back).last_hidden_state
    assert_close(hidden[0], by_hand(model, IDS)[0, 6:])
    assert np.isnan(hidden[1]).all()

    later = model(IDS[:, :6], np.zeros((2, 6)), cache=cut_back).cache  # a call with only padding
    assert np.isnan(model(IDS[:, 6:], cache=later).last_hidden_state[1]).all()


def test_a_4d_mask_is_refused_by_a_recurrent_model(model):
    with pytest.raises(jm.JaxModelsError, match="has recurrent layers"):
        model(IDS, np.ones((1, 1, 12, 12), bool))


def ignores_documents(state, x, chunk):
    return running_sum(state, x, chunk._replace(is_first=chunk.is_first & False))


def adds_the_padding(state, x, chunk):
    return running_sum(state, x, chunk._replace(lengths=chunk.lengths + x.shape[1]))


def resumes_only_for_one_token(state, x, chunk):
    return running_sum(state * (x.shape[1] == 1), x, chunk)


def forgets_only_at_the_first_token(state, x, chunk):
    state, sums = ignores_documents(state, x, chunk)
    return state, jnp.where(chunk.is_first[..., None], x, sums)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (ignores_documents, "mixes tokens outside attention and declared state"),
        slow(forgets_only_at_the_first_token, "mixes tokens outside attention and declared state"),
        slow(resumes_only_for_one_token, "computes something else when it goes on from a cache"),
        (adds_the_padding, "computes something else when it goes on from a cache"),
        (lambda state, x, chunk: (x, x), r"a state of the shape that it was given, \(2, 72\)"),
    ],
)
def test_a_faster_form_that_breaks_the_contract_is_refused(function, message):
    model = summing(function)
    with pytest.raises(jm.JaxModelsError, match=message):
        jax.eval_shape(lambda: model(IDS, cache=model.new_cache(2, 12)))
