"""Models as JAX values, and what they make of bad input."""

import jax
import numpy as np
import pytest
from flax import nnx

import jaxmodels as jm
from tests.common import SIZES, assert_close, mesh, token_ids
from tests.processes import python
from tests.references import run, tiny

LLAMA_2 = {  # hidden, intermediate, layers, heads, KV heads: the published parameter count
    (4096, 11008, 32, 32, 32): 6_738_415_616,
    (5120, 13824, 40, 40, 40): 13_015_864_320,
    (8192, 28672, 80, 64, 8): 68_976_648_192,
}


@pytest.mark.slow
@pytest.mark.parametrize(("sizes", "count"), LLAMA_2.items())
def test_llama_2_traces_abstractly_with_its_parameter_count(sizes, count):
    names = ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
    config = jm.LlamaConfig(**dict(zip([*names, "num_key_value_heads"], sizes, strict=True)))
    for devices in (mesh(8), jax.sharding.AbstractMesh((16,), ("tp",))):
        model = jm.LlamaForCausalLM(config, mesh=devices, dtype="bfloat16", rngs=None)
        assert model.num_parameters() == count
        logits = jax.eval_shape(lambda m, ids: m(ids).logits, model, token_ids(1, 2048))
        assert logits.shape == (1, 2048, 32000)


@pytest.mark.slow
@pytest.mark.usefixtures("default_compiler")  # unoptimized code rounds differently in each program
def test_a_seed_gives_the_same_weights_on_every_mesh(tmp_path):
    code = f"""
import sys, numpy as np, jaxmodels as jm
from flax import nnx
jm.emulate_devices(8)
config = jm.LlamaConfig(**{SIZES | {"num_hidden_layers": 1}}, initializer_range=0.5)
for name, mesh in [("alone", None), ("spread", jm.make_mesh(tp=8))]:
    weights = jm.LlamaForCausalLM(config, rngs=nnx.Rngs(3), mesh=mesh).state_dict()
    np.savez(sys.argv[1] + "/" + name, **weights)
"""
    python(code, str(tmp_path))
    alone, spread = (dict(np.load(tmp_path / f"{name}.npz")) for name in ("alone", "spread"))
    jax.tree.map(np.testing.assert_array_equal, alone, spread)
    assert alone["lm_head.weight"].std() == pytest.approx(0.5, rel=0.05)
    assert (alone["model.norm.weight"] == 1).all()


@pytest.mark.slow
def test_transformations_take_a_model_as_it_is():
    model, ids = jm.load(tiny(), mesh=mesh(2, 2)), token_ids(2, 2, 5)
    expected = run(tiny(), ids.reshape(4, 5)).logits.reshape(2, 2, 5, -1)
    assert_close(jax.jit(lambda m, x: m(x))(model, ids[0]).logits, expected[0])
    assert_close(jax.jit(lambda x: model(x).logits)(ids[0]), expected[0])
    assert_close(nnx.jit(lambda m, x: m(x).logits)(model, ids[0]), expected[0])
    assert_close(nnx.merge(*nnx.split(model))(ids[0].tolist()).logits, expected[0])
    assert_close(jax.vmap(lambda x: model(x).logits)(ids), expected)
    built = jax.eval_shape(lambda: jm.LlamaModel(model.config, mesh=mesh(2, 2), rngs=nnx.Rngs(0)))
    assert built.num_parameters() == tiny().model.num_parameters()


def test_a_tied_model_can_be_donated():
    reference = tiny(tie_word_embeddings=True)
    model = jm.load(reference, mesh=mesh(2, 2))
    assert model.num_parameters() == reference.num_parameters()
    double = jax.jit(lambda m: jax.tree.map(lambda x: 2 * x, m), donate_argnums=0)
    doubled = double(model).state_dict()
    for name, weight in reference.named_parameters():
        assert_close(doubled[name], 2 * weight, atol=0)


def test_two_loads_of_one_architecture_share_compiled_code(tmp_path):
    traces = []
    forward = jax.jit(lambda m: traces.append(1) or m(token_ids(1, 3)).logits)
    for name in "ab":
        tiny().save_pretrained(tmp_path / name)
        forward(jm.load(tmp_path / name, mesh=mesh(2)))
    assert len(traces) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "exactly one of"),
        ({"input_ids": [[1]], "inputs_embeds": np.zeros((1, 1, 72))}, "exactly one of"),
        ({"input_ids": [[1, 101]]}, "token id 101.*0 to 100"),
        ({"input_ids": [[-1]]}, "token id -1"),
        ({"input_ids": [[2**32 + 1]]}, "token id 4294967297"),
        ({"input_ids": [1, 2]}, r"shape \(batch, seq\), not \(2,\)"),
        ({"input_ids": [[]]}, "non-empty"),
        ({"input_ids": [[1, 2], [3]]}, "differ in length"),
        ({"input_ids": [[1.0]]}, "must hold integers"),
        ({"inputs_embeds": np.zeros((1, 2, 9))}, r"\(batch, seq, 72\)"),
        ({"input_ids": [[1, 2]], "attention_mask": [[1]]}, r"\(1, 2\), not \(1, 1\)"),
        ({"input_ids": [[1, 2]], "attention_mask": [[0.0, -1e4]]}, "1 for tokens and 0 for"),
        ({"input_ids": [[1]], "attention_mask": np.ones((1, 1, 1, 1), int)}, "could mean either"),
        ({"input_ids": [[1]], "attention_mask": np.ones((1, 3, 1, 1))}, "1 or 9"),
        ({"input_ids": [[1, 2]], "position_ids": [[0]]}, "position_ids must"),
        ({"input_ids": [[1]], "cache": ()}, "new_cache"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(jm.JaxModelsError, match=message):
        jm.load(tiny())(**arguments)


def test_what_cannot_be_raised_under_jit_gives_nan_in_its_own_row():
    model = jm.load(tiny(), mesh=mesh(4))  # ids 101 to 103 are rows of padding
    logits = jax.jit(lambda ids: model(ids).logits)(np.array([[5], [-1], [101], [999]]))
    assert np.isnan(logits).all(axis=(1, 2)).tolist() == [False, True, True, True]

    ids, mask, cache = token_ids(2, 3), np.array([[1, 1, 1], [0, 1, 1]]), model.new_cache(2, 2)
    logits = jax.jit(lambda *args: model(ids, args[0], cache=args[1]).logits)(mask, cache)
    assert np.isnan(logits).any(axis=(1, 2)).tolist() == [True, False]
    with pytest.raises(jm.JaxModelsError, match=r"holds 2 tokens in each row.*needs 3"):
        model(ids, mask, cache=cache)


def test_an_abstract_model_says_that_it_has_no_weights():
    with pytest.raises(jm.JaxModelsError, match="abstract"):
        jm.LlamaForCausalLM(jm.LlamaConfig(), rngs=None)([[1]])
