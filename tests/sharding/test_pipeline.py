"""Pipelines against transformers, and what each stage holds."""

import re

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxmodels as jm
from jaxmodels.analysis.sharding_picture import shards_of
from jaxmodels.layers.stack.pipeline import stage_slots
from jaxmodels.sharding.memory import device_bytes
from tests.common import SIZES, assert_close, edit_json, mesh, token_ids
from tests.marks import exhaustive
from tests.references import assert_generates_as, build_bert, run, tiny

IDS = token_ids(5, 11)


def test_stages_get_their_layers_in_order_and_run_the_same_types_of_block():
    assert stage_slots([0] * 5, 3) == [(0, 2, 4), (1, 3, None)]
    assert stage_slots([0, 1, 0, 1, 0, 1], 2) == [(None, 3), (0, 4), (1, 5), (2, None)]
    rng = np.random.default_rng(0)
    for _ in range(200):
        types = rng.integers(3, size=rng.integers(2, 30)).tolist()
        slots = stage_slots(types, int(rng.integers(2, len(types) + 1)))
        in_order = [n for stage in zip(*slots, strict=True) for n in stage if n is not None]
        assert in_order == list(range(len(types)))
        assert all(len({types[n] for n in slot if n is not None}) == 1 for slot in slots)


def test_a_device_holds_only_its_stages_blocks_and_a_plan_knows_it(tmp_path):
    (reference := tiny(num_hidden_layers=5)).save_pretrained(tmp_path / "in")
    model = jm.load(tmp_path / "in", mesh=mesh(pp=3))
    block = 4 * sum(x.numel() for x in reference.model.layers[0].parameters())
    assert device_bytes(model.model.layers) == 2 * block
    last = shards_of(model.model.layers.each_1.mlp.down_proj.weight, model.layout)
    assert [each.real for each in last] == [1, 1, 0]  # as a picture shows it
    assert model.num_parameters() == reference.num_parameters()
    plan = jm.plan(tmp_path / "in", pp=3, batch_size=2, sequence_length=40)
    assert plan.weights == device_bytes(model)
    assert plan.cache == device_bytes(model.new_cache(2, 40).layers)

    jm.save(model, tmp_path / "out")
    saved = jm.load(tmp_path / "out").state_dict()
    for name, weight in reference.state_dict().items():
        np.testing.assert_array_equal(saved[name], weight)


def test_a_plan_reports_the_idle_share():
    """Eight microbatches take eleven ticks through four stages. A decode step has only one."""
    assert jm.plan("llama-3-8b", pp=4, train="all").idle_share == pytest.approx(3 / 11)
    assert jm.plan("llama-3-8b", pp=4).idle_share == pytest.approx(3 / 4)
    uneven = jm.plan("llama-3-8b", pp=3, train="all")  # 32 blocks in 33 slots
    assert uneven.idle_share == pytest.approx(1 - 32 / 33 * 8 / 10)
    assert "22%" in str(uneven)
    assert jm.plan("llama-3-8b", tp=4).idle_share == 0


def test_a_seed_gives_the_same_weights_in_a_pipeline():
    config = jm.LlamaConfig(**SIZES | {"num_hidden_layers": 3})
    alone, staged = (
        jm.LlamaForCausalLM(config, rngs=nnx.Rngs(0), mesh=each).state_dict()
        for each in (None, mesh(pp=2))
    )
    jax.tree.map(np.testing.assert_array_equal, alone, staged)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"pp": 2, "cp": 2, "tp": 2}, {"scan_layers": True}),
        exhaustive({"pp": 2, "tp": 2}, {}),
        exhaustive({"pp": 3, "dp": 2}, {"scan_layers": True}),
        exhaustive({"pp": 5}, {"serialize": 2}),
    ],
)
def test_it_generates_with_layers_that_differ(sizes, options):
    """The long prompt is prefilled in microbatches of tokens, and overflows the windows."""
    reference = tiny("gemma2", num_hidden_layers=7, sliding_window=6, attn_implementation="eager")
    model = jm.load(reference, mesh=mesh(**sizes), **options)
    prompts = [token_ids(n, seed=n).tolist() for n in (70, 3, 9)]
    assert_generates_as(reference, model, prompts, 7)


@pytest.mark.slow
def test_an_encoder_takes_more_rows_than_microbatches():
    reference = build_bert(num_hidden_layers=3)
    ids, mask = token_ids(19, 7), np.int32(np.arange(7) < 3 + np.arange(19)[:, None] % 5)
    ours = jm.load(reference, mesh=mesh(dp=2, pp=2))(ids, mask, output_hidden_states=True)
    theirs = run(reference, ids, attention_mask=mask, output_hidden_states=True)
    for state, expected in zip(ours.hidden_states, theirs.hidden_states, strict=True):
        assert_close(state, expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sizes", "scan_layers", "layers"),
    [
        ({"pp": 2}, False, 2),
        exhaustive({"pp": 2, "cp": 2, "tp": 2}, False, 3),
        exhaustive({"pp": 2, "cp": 2, "tp": 2}, True, 3),
    ],
)
def test_lora_with_dropout_trains_and_merges_as_on_one_device(sizes, scan_layers, layers):
    def trained(**options):
        model = jm.load(tiny(num_hidden_layers=layers, attention_dropout=0.2), **options)
        model = jm.add_lora(model, rank=2, dropout=0.2, targets=["q_proj", "down_proj"])
        state = jm.TrainState.create(model, optax.sgd(1.0))
        for _ in range(2):
            state, _ = jm.train_step(state, {"input_ids": IDS, "labels": IDS})
        return jm.merge_lora(state.model).state_dict()

    staged = trained(mesh=mesh(**sizes), scan_layers=scan_layers)
    jax.tree.map(assert_close, staged, trained())


def test_a_function_chooses_what_trains_by_the_layers_own_paths():
    model = jm.load(tiny(num_hidden_layers=4), mesh=mesh(pp=2))
    trainable, _ = jm.split_trainable(model, lambda path: re.search(r"\.[13]\.mlp\.down", path))
    assert [*trainable] == ["model.layers.each_1.mlp.down_proj.weight"]
    with pytest.raises(jm.JaxModelsError, match=r"only some of the layers \[0, 2\]"):
        jm.split_trainable(model, lambda path: "layers.0." not in path)
    with pytest.raises(jm.JaxModelsError, match="are no list"):
        list(model.model.layers)


def test_more_stages_than_blocks_are_refused_before_any_weight_is_read(folder):
    (folder / "model.safetensors").unlink()
    edit_json(folder / "config.json", num_hidden_layers=3)
    for attempt in (lambda: jm.load(folder, mesh=mesh(pp=4)), lambda: jm.plan(folder, pp=4)):
        with pytest.raises(
            jm.JaxModelsError, match=r"than the 3 block.*use pp=2 and 2 times the tp"
        ):
            attempt()
