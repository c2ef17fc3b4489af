"""Stacked layers under a loop, against transformers."""

import math
import re

import jax
import numpy as np
import optax
import pytest

import jaxmodels as jm
from jaxmodels.training.settings import Settings
from tests.common import assert_close, mesh, token_ids
from tests.magma_reference import build_gptj
from tests.marks import exhaustive, slow
from tests.models.test_quantized import with_weights_of
from tests.references import build_bert, greedy, run, tiny
from tests.sharding.test_budget import SUMS

IDS = token_ids(2, 7)


@pytest.mark.parametrize(
    ("build", "tp", "dp"),
    [(tiny, 8, 1), slow(build_gptj, 2, 2), slow(lambda: build_bert("BertForMaskedLM"), 1, 1)],
)
def test_outputs_and_saved_weights_are_the_reference_s(build, tp, dp, tmp_path):
    reference = build()
    model = jm.load(reference, mesh=mesh(tp, dp), scan_layers=True)
    output, expected = (
        model(IDS, output_hidden_states=True),
        run(reference, IDS, output_hidden_states=True),
    )
    assert_close(output.logits, expected.logits)
    for ours, theirs in zip(output.hidden_states, expected.hidden_states, strict=True):
        assert_close(ours, theirs)
    assert model.num_parameters() == reference.num_parameters()
    jm.save(jm.reshard(model, mesh(3)), tmp_path)
    opened = type(reference).from_pretrained(tmp_path).state_dict()
    for name, weight in reference.state_dict().items():
        assert_close(opened[name], weight, atol=0)


@pytest.mark.slow
def test_a_quantized_stack_generates_with_refilled_slots():
    model = jm.load(tiny(), mesh=mesh(2), quantize="int4", scan_layers=True)
    rounded, prompts = with_weights_of(model, tiny()), [token_ids(n).tolist() for n in (9, 3, 5)]
    results = jm.Generator(model, batch_size=2).generate(prompts, max_new_tokens=5)
    assert [r.token_ids for r in results] == [greedy(rounded, p, 5) for p in prompts]
    unstacked = jm.load(tiny(), mesh=mesh(2), quantize="int4")
    jax.tree.map(np.testing.assert_array_equal, model.state_dict(), unstacked.state_dict())
    with pytest.raises(jm.JaxModelsError, match="this model's new_cache"):
        model(IDS, cache=unstacked.new_cache(2, 8))


@pytest.mark.parametrize(
    ("tp", "quantize"), [(1, None), slow(3, None), slow(1, "int8")], ids=["plain", "tp", "int8"]
)
def test_a_decode_step_copies_no_matrix_out_of_its_stack(tp, quantize):
    model = jm.load(tiny(), mesh=mesh(tp), quantize=quantize, scan_layers=True)

    def step(model, cache):
        return model(IDS[:, :1], cache=cache).logits

    cache = model.new_cache(2, 8)
    compiled = jax.jit(step).lower(model, cache).compile()
    assert_close(compiled(model, cache), run(with_weights_of(model, tiny()), IDS[:, :1]).logits)
    slices = re.findall(r"\[([\d,]+)\]\S* dynamic-slice\(", compiled.as_text())
    assert 0 < max(math.prod(map(int, shape.split(","))) for shape in slices) < 72 * 16

    def gradient(model):
        return jax.grad(lambda x: model(inputs_embeds=x, cache=model.new_cache(1, 8)).logits.sum())

    x, unstacked = np.float32(np.sin(np.arange(72))[None, None]), jm.load(tiny(), quantize=quantize)
    assert_close(jax.jit(gradient(model))(x), jax.jit(gradient(unstacked))(x), 1e-3)


def test_a_serialized_layer_in_a_stack_decodes_with_its_own_pieces():
    model = jm.load(tiny(), scan_layers=True)
    mlp = model.model.layers.each.mlp
    mlp.down_proj = jm.SerializedLinear(mlp.down_proj, factor=2, mode="output_channels")
    assert_close(model(IDS, cache=model.new_cache(2, 8)).logits, run(tiny(), IDS).logits)


def test_the_program_keeps_its_size_and_its_budget_at_any_depth():
    def step(layers):
        model = jm.load(tiny(num_hidden_layers=layers), mesh=mesh(3), scan_layers=True)
        return jax.jit(lambda model: model.model(IDS, cache=model.new_cache(2, 8))), model

    shallow, deep = (f.lower(model).as_text().count("\n") for f, model in map(step, (2, 6)))
    assert deep - shallow < 20
    jm.analyze(*step(2)).assert_collectives(all_reduce=SUMS)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [exhaustive(False), True])
def test_training_gives_the_unstacked_model_s_weights(lora):
    weights = []
    for scan in (False, True):
        rules = jm.Rules(embed=None if lora else "dp")
        model = jm.load(tiny(), mesh=mesh(2, 2), rules=rules, scan_layers=scan)
        model = jm.add_lora(model, targets=["q_proj", "down_proj"]) if lora else model
        state = jm.TrainState.create(model, optax.sgd(0.1), rematerialize=scan)
        for _ in range(2):
            state, _ = jm.train_step(state, {"input_ids": IDS, "labels": IDS})
        weights.append((jm.merge_lora(state.model) if lora else state.model).state_dict())
    jax.tree.map(assert_close, *weights)


@pytest.mark.slow
def test_weight_decay_passes_over_stacked_norms():
    weights, frozen = jm.split_trainable(jm.load(tiny(), scan_layers=True))
    optimizer = Settings(train="all", weight_decay=1.0).make_optimizer(10, frozen)
    updates, _ = optimizer.update(optax.tree.zeros_like(weights), optimizer.init(weights), weights)
    assert all(update.any() != ("norm" in name) for name, update in updates.items())


def test_lora_on_only_some_layers_is_refused():
    with pytest.raises(jm.JaxModelsError, match="every layer or on none"):
        jm.add_lora(jm.load(tiny(), scan_layers=True), targets=["layers.0.mlp.up_proj"])
