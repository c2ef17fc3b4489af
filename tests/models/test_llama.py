"""Llama, Mistral and Qwen against transformers."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import jaxmodels as jm
from tests.common import EVEN, assert_close, mesh, token_ids
from tests.marks import exhaustive, slow, sweep
from tests.references import build, run, tiny

MESHES = [(1, 1), (2, 1), (3, 1), (4, 1), (8, 1), (2, 2), (4, 2), (1, 4)]
VARIANTS = {
    "grouped": {},
    "multi-head": EVEN | {"num_key_value_heads": 8, "tie_word_embeddings": True},
    "multi-query": {"num_key_value_heads": 1, "attention_bias": True, "mlp_bias": True},
    "mistral": {"family": "mistral", "sliding_window": 4},
    "qwen2": {
        "family": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 3,
        "max_window_layers": 1,
        "tie_word_embeddings": True,
    },
    "qwen3": {"family": "qwen3", "head_dim": 16, "attention_bias": True},
}


@pytest.mark.parametrize(
    ("variant", "tp", "dp"),
    sweep(
        VARIANTS,
        MESHES,
        quick=[
            ("grouped", 1, 1),
            ("multi-head", 3, 1),
            ("multi-query", 4, 2),
            ("mistral", 2, 1),
            ("qwen2", 1, 4),
            ("qwen3", 4, 1),
        ],
        slow=[("grouped", 8, 1), ("grouped", 2, 2)],
    ),
)
def test_logits_and_hidden_states_match(variant, tp, dp):
    reference, ids = tiny(**VARIANTS[variant]), token_ids(3, 9)
    expected = run(reference, ids, output_hidden_states=True)
    output = jm.load(reference, mesh=mesh(tp, dp))(ids, output_hidden_states=True)
    assert_close(output.logits, expected.logits)
    assert_close(output.last_hidden_state, expected.hidden_states[-1])
    for ours, theirs in zip(output.hidden_states, expected.hidden_states, strict=True):
        assert_close(ours, theirs)


@pytest.mark.parametrize("activation", ["gelu", "gelu_new", "gelu_pytorch_tanh", "relu", "swish"])
def test_other_activations_match(activation):
    reference = tiny(hidden_act=activation, num_hidden_layers=1)
    x = np.random.default_rng(0).standard_normal((1, 5, 72), np.float32)
    mlp = jm.load(reference).model.layers[0].mlp
    assert_close(jax.jit(type(mlp).__call__)(mlp, x), run(reference.model.layers[0].mlp, x))


ORIGINAL = {"original_max_position_embeddings": 16}
LONG = {"short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [1.5, 2.0, 4.0, 8.0]}


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 3.0},
        {"rope_type": "dynamic", "factor": 3.0},
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 0.5, "high_freq_factor": 4.0}
        | ORIGINAL,
        {"rope_type": "yarn", "factor": 2.0} | ORIGINAL,
        {"rope_type": "yarn", "factor": 4.0, "mscale": 0.7, "mscale_all_dim": 1.3},
        {"rope_type": "yarn", "factor": 4.0, "attention_factor": 0.8, "truncate": False}
        | {"beta_fast": 2.0, "beta_slow": 0.1},
        {"rope_type": "longrope"} | LONG | ORIGINAL,
        {"rope_type": "longrope", "factor": 5.0} | LONG | ORIGINAL,
        {"rope_type": "proportional", "partial_rotary_factor": 0.5, "factor": 2.0},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_rotary_scalings_match_within_and_past_the_trained_length(rope):
    reference = build(max_position_embeddings=32, rope_parameters=rope | {"rope_theta": 100.0})
    rotary = jm.load(reference, abstract=True).model.rotary
    for length in (16, 48):
        positions = np.arange(length)[None]
        cos, sin = run(reference.model.rotary_emb, np.zeros(1, np.float32), positions)
        rotation = jax.jit(rotary)(positions)
        assert_close(np.tile(rotation.cos, 2), cos)
        assert_close(np.tile(rotation.sin, 2), sin)


@pytest.mark.slow
def test_a_scaling_that_depends_on_the_length_gives_the_same_logits():
    rope = {"rope_type": "dynamic", "factor": 3.0, "rope_theta": 100.0}
    reference = build(max_position_embeddings=32, rope_parameters=rope, num_hidden_layers=1)
    ids = token_ids(1, 48)
    assert_close(jm.load(reference)(ids).logits, run(reference, ids).logits)


def test_the_bare_model_can_leave_out_its_final_norm():
    reference, ids = build(head=False), token_ids(2, 5)
    model = jm.load(reference, mesh=mesh(2))
    assert type(model) is jm.LlamaModel
    assert_close(model(ids).last_hidden_state, run(reference, ids).last_hidden_state)
    reference.norm = torch.nn.Identity()
    output = model(ids, final_norm=False)
    assert_close(output.last_hidden_state, run(reference, ids).last_hidden_state)


def test_embeddings_and_positions_can_be_given():
    model, rng = jm.load(tiny(), mesh=mesh(2, 2)), np.random.default_rng(0)
    given = {
        "inputs_embeds": rng.standard_normal((3, 5, 72), np.float32),
        "attention_mask": np.ones((3, 5), int),
    }
    for rows in (1, 3):
        given["position_ids"] = rng.integers(0, 100, (rows, 5))
        assert_close(model(**given).logits, run(tiny(), **given).logits)


@pytest.mark.parametrize("variant", [exhaustive("grouped"), "mistral"])
def test_padding_on_either_side_changes_nothing_and_gives_no_nan(variant):
    reference, ids = tiny(**VARIANTS[variant]), token_ids(4, 9)
    mask = np.array([[0] * 3 + [1] * 6, [1] * 7 + [0] * 2, [1, 0, 0] * 3, [0] * 9], bool)
    logits = np.asarray(jm.load(reference, mesh=mesh(2))(ids, attention_mask=mask).logits)
    assert np.isfinite(logits).all()
    for row in range(3):
        assert_close(logits[row, mask[row]], run(reference, ids[[row]][:, mask[row]]).logits[0])


@pytest.mark.parametrize(("tp", "dp"), [exhaustive(1, 1), slow(4, 2), exhaustive(8, 1)])
def test_a_four_dimensional_mask_replaces_the_causal_one(tp, dp):
    model, ids = jm.load(tiny(), mesh=mesh(tp, dp)), token_ids(3, 6)
    causal = 1e4 * (np.tril(np.ones((1, 1, 6, 6), np.float32)) - 1)
    assert_close(model(ids, causal).logits, run(tiny(), ids).logits)
    assert_close(model(ids, causal == 0).logits, run(tiny(), ids).logits)
    each_head = np.random.default_rng(0).standard_normal((3, 9, 6, 6), np.float32)
    for mask in (np.zeros_like(causal), each_head):
        assert_close(model(ids, mask).logits, run(tiny(), ids, attention_mask=mask).logits)
    assert np.isfinite(model(ids, np.full_like(causal, -np.inf)).logits).all()


@pytest.mark.parametrize(
    ("variant", "tp", "dp"), [exhaustive("grouped", 8, 1), slow("qwen2", 4, 2)]
)
def test_feeding_a_cache_in_pieces_gives_the_whole_pass(variant, tp, dp):
    reference, ids = tiny(**VARIANTS[variant]), token_ids(3, 10)
    model = jm.load(reference, mesh=mesh(tp, dp))
    cache, pieces = model.new_cache(3, 6), []
    for start, stop in [(0, 5), (5, 6), (6, 10)]:
        output = model(ids[:, start:stop], cache=cache.grown(stop))
        cache = output.cache
        pieces.append(output.logits)
    assert_close(np.concatenate(pieces, axis=1), run(reference, ids).logits)


@pytest.mark.parametrize(
    ("dtype", "tp"),
    sweep(["bfloat16", "float16"], [1, 4], quick=[("bfloat16", 4)], slow=[("float16", 1)]),
)
def test_sixteen_bit_models_are_as_close_to_float32_as_transformers_own(dtype, tp):
    """Far positions too: bfloat16 can't tell 4000 from 4008."""
    ids, positions = token_ids(2, 16), np.arange(4000, 4016)[None]
    exact = run(tiny(), ids, position_ids=positions).logits.numpy()
    rounded = build()
    for weight in rounded.parameters():  # not the rotary frequencies, which `to` would round too
        weight.data = weight.data.to(getattr(torch, dtype))
    theirs = run(rounded, ids, position_ids=positions).logits.float().numpy()
    output = jm.load(tiny(), mesh=mesh(tp), dtype=dtype)(ids, position_ids=positions)
    assert (output.last_hidden_state.dtype, output.logits.dtype) == (dtype, "float32")
    assert np.abs(output.logits - exact).mean() < 1.25 * np.abs(theirs - exact).mean()


@pytest.mark.parametrize(
    ("options", "tp", "dp"),
    [
        exhaustive({"pad_token_id": 0}, 2, 2),
        ({"pad_token_id": 90, "tie_word_embeddings": True}, 2, 2),
        exhaustive(VARIANTS["multi-query"], 4, 1),
        slow(VARIANTS["qwen3"] | {"pad_token_id": 0}, 8, 1),
    ],
)
def test_gradients_match_and_padding_gets_none(options, tp, dp):
    reference = build(**options)
    ids = np.array([[0, 7, 7, 90, 100, 7], [90, 5, 0, 100, 100, 3]])
    reference(torch.tensor(ids), labels=torch.tensor(ids)).loss.backward()

    def loss(model):
        logprobs = jax.nn.log_softmax(model(ids).logits[:, :-1])
        return -jnp.take_along_axis(logprobs, ids[:, 1:, None], axis=-1).mean()

    gradient = jax.jit(jax.grad(loss))(jm.load(reference, mesh=mesh(tp, dp)))
    named = gradient.state_dict()
    assert named.keys() == dict(reference.named_parameters()).keys()
    for name, weight in reference.named_parameters():
        assert_close(named[name], weight.grad)
    # What clipping would see: a padded entry or a second copy of a head would add to it.
    norm = np.sqrt(sum(np.square(leaf).sum() for leaf in jax.tree.leaves(gradient)))
    expected = torch.nn.utils.get_total_norm([weight.grad for weight in reference.parameters()])
    assert_close(norm, expected)


@pytest.mark.parametrize("kv_heads", [exhaustive(1), 3])
def test_a_name_can_go_on_several_mesh_axes(kv_heads):
    grid = jax.make_mesh((2, 2, 2), ("a", "b", "c"))
    wide = jm.Rules.using(tp=("b", "c"), dp="a")
    sharded_twice = dataclasses.replace(jm.Rules.using(tp="c", dp=("a", "b")), embed="b")
    reference, ids = tiny(num_key_value_heads=kv_heads), token_ids(3, 5)
    for rules, share in [(wide, (72, 13)), (sharded_twice, (36, 25))]:
        model = jm.load(reference, mesh=grid, rules=rules)
        assert model.model.layers[0].mlp.down_proj.weight.addressable_shards[0].data.shape == share
        assert_close(model(ids).logits, run(reference, ids).logits)
