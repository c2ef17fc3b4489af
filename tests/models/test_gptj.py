import json
from dataclasses import replace
from itertools import cycle
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
import transformers

import jaxmodels as jm
from jaxmodels.models.gptj.model import GPTJBlock
from tests.common import assert_close, edit_json, mesh, seeded, token_ids
from tests.magma_reference import (
    ADAPTERS,
    HEAD_ROWS,
    NEO_CONFIG,
    VOCAB,
    WIDTH,
    build_gptj,
    save_neo,
)
from tests.marks import exhaustive, slow, sweep
from tests.references import greedy, run

IDS = token_ids(2, 9)
CONFIG = jm.GPTJConfig.from_dict(NEO_CONFIG)


def assert_same_logits(model, reference):
    assert_close(model(IDS).logits, run(reference, IDS, use_cache=False).logits[..., :VOCAB])


@pytest.mark.parametrize(
    ("tp", "dp"), [exhaustive(1, 1), slow(4, 2), exhaustive(3, 1), exhaustive(8, 1)]
)
def test_outputs_and_greedy_text_are_those_of_transformers(tp, dp):
    reference = build_gptj()
    model = jm.load(reference, mesh=mesh(tp, dp))
    actual = model(IDS, output_hidden_states=True)
    expected = run(reference, IDS, output_hidden_states=True)
    assert_close(actual.logits, expected.logits)
    assert_close(np.stack(actual.hidden_states), torch.stack(expected.hidden_states))
    prompts = [IDS[0].tolist(), IDS[1, :4].tolist()]
    results = jm.Generator(model).generate(prompts, max_new_tokens=8)
    assert [each.token_ids for each in results] == [greedy(reference, p, 8) for p in prompts]


@pytest.mark.parametrize(
    "options",
    [slow({"tie_word_embeddings": True, "rotary_dim": 10, "n_inner": None}), exhaustive({})],
)
def test_a_saved_model_opens_in_transformers(tmp_path, options):
    reference = build_gptj(**options)
    reference.save_pretrained(tmp_path / "theirs")
    jm.save(model := jm.load(tmp_path / "theirs", mesh=mesh(4)), tmp_path / "ours")
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours")
    assert_same_logits(model, again)
    assert_close(run(again, IDS).logits, run(reference, IDS).logits, atol=0)
    jm.save(model.model, tmp_path / "bare")
    bare = transformers.AutoModel.from_pretrained(tmp_path / "bare")
    assert_close(jm.load(bare)(IDS).last_hidden_state, run(reference.transformer, IDS)[0])


@pytest.mark.parametrize("dtype", [exhaustive("bfloat16"), slow("float16")])
def test_sixteen_bit_steps_stay_near_float32(dtype):
    reference = build_gptj()
    model = jm.load(reference, mesh=mesh(4), dtype=dtype)
    cache = model(IDS[:1, :8], cache=model.new_cache(1, 16)).cache
    logits = model(IDS[:1, 8:], cache=cache).logits
    rounding = 16 * float(jax.numpy.finfo(dtype).eps)  # a few steps at the logits' size
    assert_close(logits, run(reference, IDS[:1]).logits[:, 8:], atol=rounding)


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "prefix", "tp"),
    [(None, "", 1), ("version 1", "", 1), ("parallel", "lm.", 8), exhaustive("mixed", "lm.", 3)],
)
def test_finetuneanons_layout_loads_with_whatever_adapters_wrap_it(tmp_path, name, prefix, tp):
    adapters = ADAPTERS.get(name)
    reference = build_gptj(adapters, HEAD_ROWS if prefix else VOCAB)
    model = jm.load(save_neo(reference, tmp_path, adapters, prefix), mesh=mesh(tp))
    assert_same_logits(model, reference)
    assert model.num_parameters() == reference.num_parameters()


def test_adapters_and_a_longer_head_survive_saving_with_a_warning(tmp_path):
    reference = build_gptj(ADAPTERS["mixed"], HEAD_ROWS)
    model = jm.load(save_neo(reference, tmp_path, ADAPTERS["mixed"]), mesh=mesh(4))
    with pytest.warns(UserWarning, match="only jm.load opens"):
        jm.save(model, tmp_path / "ours")
    again = jm.load(tmp_path / "ours")
    assert again.config == model.config
    assert_same_logits(again, reference)
    other = ADAPTERS["mixed"] | {"attention": {"adapter_type": "parallel", "add_layernorm": True}}
    for change in ({"adapters": other}, {"config": replace(again.config, adapter_config=other)}):
        with pytest.raises(jm.JaxModelsError, match=r"attention adapters are .*'normal'"):
            jm.load(tmp_path / "ours", **change)
    edit_json(tmp_path / "ours" / "config.json", jaxmodels_format=3)
    with pytest.raises(jm.JaxModelsError, match="format 3, from a newer jaxmodels"):
        jm.load(tmp_path / "ours")


def test_format_2_still_opens_and_transformers_never_runs_it_without_its_adapters():
    """The folder was written when the format was introduced. Never write it again."""
    folder = Path(__file__).parents[1] / "data" / "gptj-format-2"
    expected = json.loads((folder / "expected.json").read_text())  # by the torch reference
    assert_close(jm.load(folder)([[5, 6, 7]]).logits[0, -1], expected)
    with pytest.raises(KeyError, match="only jaxmodels can run it"):
        transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.slow
def test_adapters_that_a_checkpoint_lacks_are_an_error_unless_fresh():
    reference, adapters = build_gptj(), ADAPTERS["mixed"]
    with pytest.raises(jm.JaxModelsError, match=r'(?s)h\.\{0-1\}\.mlp_adapter.*fresh="adapters"'):
        jm.load(reference, adapters=adapters)
    with pytest.raises(jm.JaxModelsError, match="nothing to create"):
        jm.load(reference, fresh="adapters")

    model = jm.load(reference, mesh=mesh(8), adapters=adapters, fresh="adapters")
    state, block = model.state_dict(), "transformer.h.1."
    drawn = np.concatenate(
        [state[f"{block}mlp_adapter.up.{n}"].ravel() for n in ("weight", "bias")]
    )
    assert drawn.std() == pytest.approx(0.96e-3, rel=0.1)  # of a normal clipped at two deviations
    assert np.abs(drawn).max() == np.float32(2e-3)
    assert state[f"{block}mlp_adapter.up.bias"].all()
    assert state[f"{block}mlp_adapter.scale"].tolist() == [1]
    assert (state[f"{block}attention_adapter.norm.weight"] == 1).all()
    assert_close(model(IDS).logits, run(reference, IDS).logits, atol=0.02)
    alone = jm.load(reference, adapters=adapters, fresh="adapters").state_dict()
    jax.tree.map(np.testing.assert_array_equal, alone, state)


def test_fresh_adapters_join_stored_ones_but_never_replace_them(tmp_path):
    stored = ADAPTERS["version 1"]
    reference = build_gptj(stored)
    save_neo(reference, tmp_path, stored)
    model = jm.load(tmp_path, adapters=stored | {"attention": {}}, fresh="adapters")
    kept = model.state_dict()["transformer.h.0.mlp_adapter.down.weight"]
    assert_close(kept, reference.transformer.h[0].mlp.adapter[0].weight, atol=0)
    for other in ({"mlp": {"adapter_type": "parallel"}}, {"mlp": {"downsample_factor": 2}}, {}):
        with pytest.raises(jm.JaxModelsError, match=r"mlp adapters are .*'normal'.*: 4.* asks for"):
            jm.load(tmp_path, adapters=other, fresh="adapters" if other else None)


def test_the_block_is_traced_once_and_each_layer_has_its_own_weights(monkeypatch):
    reference, traces, call = build_gptj(n_layer=5), [], GPTJBlock.__call__
    monkeypatch.setattr(GPTJBlock, "__call__", lambda *args: traces.append(1) or call(*args))
    ids = token_ids(1, 11)  # a shape that no other test has traced
    assert_close(jm.load(reference, mesh=mesh(2))(ids).logits, run(reference, ids).logits)
    assert len(traces) == 1


# For each kind of adapter, the size of each all-reduce in a block, in activations.
SUMS = [
    (None, (1,)),
    ("scaled", (1,)),
    ("version 1", (1, 1)),
    ("mixed", (1, 1)),
    ("version 2", (2, 1)),
]
PREFILL, DECODE = (4, 2, 6, "float32"), (3, 1, 1, "float16")


@pytest.mark.parametrize(
    ("name", "sizes", "tp", "dp", "seq", "dtype"),
    sweep(
        SUMS,
        [PREFILL, DECODE],
        slow=[(*sums, *shapes) for sums, shapes in zip(SUMS, cycle([PREFILL, DECODE]))],
    ),
)
def test_a_block_sums_once_and_again_for_a_normal_adapter(name, sizes, tp, dp, seq, dtype):
    config = replace(CONFIG, adapter_config=ADAPTERS.get(name))
    model = seeded(jm.GPTJModel, config, mesh(tp, dp), dtype)
    embeds = jax.ShapeDtypeStruct((dp, seq, WIDTH), dtype)
    report = jm.analyze(lambda m, x: m(inputs_embeds=x), model, embeds)
    report.assert_collectives(all_reduce=2 * len(sizes), axes=["tp"])
    assert [each.bytes / (4 * seq * WIDTH) for each in report.collectives] == list(sizes * 2)


def test_sublayers_may_be_split_differently():
    reference = build_gptj()
    assert_same_logits(jm.load(reference, mesh=mesh(2), rules=jm.Rules(mlp=None)), reference)


def test_gptj_6b_has_its_published_parameter_count():
    assert jm.GPTJForCausalLM(jm.GPTJConfig(), rngs=None).num_parameters() == 6_050_882_784


@pytest.mark.parametrize("types", [[[["global"], 2]], [["global"], 2]])
def test_a_matching_finetuneanon_config_passes(types):
    config = jm.GPTJConfig.from_dict(build_gptj().config.to_dict())
    longer = replace(config, lm_head_size=HEAD_ROWS)
    assert jm.check_finetuneanon_config(longer, NEO_CONFIG | {"attention_types": types}) is None


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"jax": False}, "jax isn't true, so attention is unscaled"),
        ({"rotary": False}, "rotary isn't true, so positions come from a table"),
        ({"attention_layers": ["global", "local"]}, "attention_layers has local attention"),
        ({"attention_types": [[["global", "local"], 1]]}, "attention_types has local attention"),
        ({"attention_types": [["local"], 2]}, "attention_types has local attention"),
    ],
)
def test_another_architecture_is_refused_unless_the_check_is_off(tmp_path, changes, reason):
    reference = build_gptj()
    with pytest.raises(jm.JaxModelsError, match=reason):
        jm.load(save_neo(reference, tmp_path, **changes))
    head = jm.load(tmp_path, check_config=False).state_dict()["lm_head.weight"]
    assert_close(head, reference.lm_head.weight, atol=0)


def test_every_mismatch_is_listed_with_both_values(tmp_path):
    with pytest.raises(jm.JaxModelsError) as caught:
        jm.check_finetuneanon_config(jm.GPTJConfig(vocab_size=50258), NEO_CONFIG)
    pairs = [(4096, 60), (16, 6), (28, 2), (50258, 259), (64, 4), (16384, 70)]
    for problem, (ours, theirs) in zip(caught.value.problems, pairs, strict=True):
        assert f"is {ours} in the GPT-J config, but {theirs} in" in problem
    with pytest.raises(jm.JaxModelsError, match=r"heads .* is 3 in the GPT-J config, but 6"):
        jm.load(save_neo(build_gptj(), tmp_path), config=replace(CONFIG, num_attention_heads=3))
    with pytest.raises(jm.JaxModelsError, match=r"(?s)jax isn't.*rotary isn't.*local"):
        jm.check_finetuneanon_config(CONFIG, transformers.GPTNeoConfig())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rotary_dim": 12}, "from 2 to 10, not 12"),
        ({"lm_head_size": 100}, "at least 259"),
        ({"adapter_config": {"ffn": {}}}, "an adapter on 'ffn'"),
        ({"adapter_config": {"mlp": {"adapter_type": "paralel"}}}, "did you mean 'parallel'"),
        ({"adapter_config": {"mlp": {"downsample": 2}}}, "option 'downsample'"),
        ({"adapter_config": {"mlp": {"downsample_factor": 0}}}, "1 to 60, not 0"),
        ({"adapter_config": "mlp"}, "must be a dict"),
    ],
)
def test_a_bad_config_is_named(changes, message):
    with pytest.raises(jm.JaxModelsError, match=message):
        replace(CONFIG, **changes)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_step_makes_no_copy_of_a_weight(dtype):
    config = replace(CONFIG, intermediate_size=8192, num_hidden_layers=1)
    model = jm.GPTJModel(config, mesh=mesh(2), dtype=dtype, rngs=None)
    shard = 4096 * WIDTH * np.dtype(dtype).itemsize
    assert jm.analyze(model, IDS[:1, :1]).memory.temporary < shard * 0.6


@pytest.mark.parametrize(
    "axis_type", [exhaustive(jax.sharding.AxisType.Auto), slow(jax.sharding.AxisType.Explicit)]
)
def test_transformations_and_an_ambient_mesh_change_nothing(axis_type):
    reference, ambient = build_gptj(), jax.make_mesh((4, 2), ("tp", "dp"), (axis_type,) * 2)
    model, expected = jm.load(reference, mesh=ambient), run(reference, IDS).logits
    assert_close(jax.vmap(lambda ids: model(ids).logits)(IDS[:, None])[:, 0], expected)
    with jax.set_mesh(ambient):
        assert_close(jax.jit(lambda m, ids: m(ids).logits)(model, IDS), expected)
