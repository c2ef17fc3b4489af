"""Plans, against real arrays, XLA's collectives and hand calculations.

tests/targets/test_plans.py holds the estimates of memory against an accelerator's compiler.
"""

import json
import re
from collections import Counter

import jax
import numpy as np
import optax
import pytest

import jaxmodels as jm
from jaxmodels.checkpoints import memory_check
from jaxmodels.cli import main
from jaxmodels.kernels.platform import Platform
from jaxmodels.models.lfm2 import Lfm2Config, Lfm2ForCausalLM
from jaxmodels.planning import programs
from jaxmodels.sharding.memory import device_bytes
from tests.common import mesh, seeded_llama, traffic
from tests.marks import exhaustive, slow
from tests.processes import python

pytestmark = pytest.mark.wheel
GIB = 2**30
SIZES = {"vocab_size": 2000, "hidden_size": 128, "num_hidden_layers": 3, "num_attention_heads": 4}
LLAMA = jm.LlamaForCausalLM, jm.LlamaConfig(**SIZES, intermediate_size=352, num_key_value_heads=2)
GPTJ = jm.GPTJForCausalLM, jm.GPTJConfig(**SIZES, rotary_dim=8, adapter_config={"mlp": {}})
LFM2 = (
    Lfm2ForCausalLM,
    Lfm2Config(**SIZES, intermediate_size=384, num_key_value_heads=2, full_attn_idxs=(1,)),
)
BERT = jm.BertForMaskedLM, jm.BertConfig(**SIZES, intermediate_size=512)


def held(tree):
    """The bytes in the buffers of the device that has most."""
    devices = Counter({None: 0})
    for shard in (shard for x in jax.tree.leaves(tree) for shard in x.addressable_shards):
        devices[shard.device] += shard.data.nbytes
    return max(devices.values())


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    jm.save(seeded_llama(num_hidden_layers=3), folder := tmp_path_factory.mktemp("llama"))
    return folder


@pytest.mark.parametrize(
    ("tp", "dp", "dtype", "quantize"),
    [
        exhaustive(1, 1, "float32", None),
        (8, 1, "bfloat16", None),
        exhaustive(2, 2, "float16", "int8"),
        (4, 2, "float16", "int4"),
    ],
)
def test_weights_and_cache_are_the_real_bytes(saved, tp, dp, dtype, quantize):
    options = {"dtype": dtype, "quantize": quantize}
    model = jm.load(saved, mesh=mesh(tp, dp), **options)
    plan = jm.plan(saved, tp=tp, dp=dp, batch_size=3, sequence_length=50, **options)
    # In the model's dtype, as a Generator's is. On a CPU, `new_cache` may be wider.
    cache = jax.tree.map(lambda x: x.astype(dtype), model.new_cache(3, 50).layers)
    assert (plan.weights, plan.cache) == (held(model), held(cache))
    assert jm.plan(model).weights == held(model)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("train", "sizes", "optimizer"),
    [
        ("all", {"fsdp": 5}, None),  # which doesn't divide the width
        ("lora", {"tp": 4, "fsdp": 2}, optax.adafactor(min_dim_size_to_factor=8)),
        exhaustive("all", {"tp": 4, "dp": 2}, None),
        exhaustive("all", {"tp": 4, "fsdp": 2}, optax.adafactor(min_dim_size_to_factor=8)),
    ],
)
def test_a_training_state_is_the_real_bytes(saved, train, sizes, optimizer):
    model = jm.load(saved, mesh=mesh(**sizes), dtype="bfloat16")
    plan = jm.plan(model, train=train, optimizer=optimizer)
    assert sizes.items() <= plan.options.items()
    assert plan.padding > 0
    model = jm.add_lora(model) if train == "lora" else model
    state = jm.TrainState.create(model, optimizer or optax.adamw(1e-3))
    real = map(held, [state.model, state.trainable, state.opt_state])
    assert (plan.weights, plan.gradients, plan.optimizer_state) == tuple(real)


def test_a_model_whose_rules_split_weights_over_dp_is_planned_as_fsdp():
    model = LLAMA[0](LLAMA[1], rngs=None, mesh=mesh(2, 4), rules=jm.Rules(embed="dp"))
    plan = jm.plan(model)
    assert (plan.label, plan.weights) == ("tp=2, dp=1, fsdp=4", device_bytes(model))


@pytest.mark.parametrize(("family", "tp"), [slow(LLAMA, 4), slow(GPTJ, 2), exhaustive(LFM2, 2)])
def test_generation_sends_what_xla_says(family, tp):
    model = family[0](family[1], rngs=None, mesh=mesh(tp))
    sent = traffic(programs.forward_pass(model.model, 4, 8))
    assert jm.plan(model).communication == sent["all-reduce", "tp"] / (4 * 8)


@pytest.mark.parametrize(
    ("family", "tp", "dp", "options"),
    [
        slow(LFM2, 2, 2, {"train": "all"}),
        exhaustive(BERT, 2, 1, {"train": "all", "rematerialize": True}),
        exhaustive(GPTJ, 2, 1, {"train": "adapters"}),
        exhaustive(LLAMA, 2, 2, {"train": "all", "rematerialize": True}),
        exhaustive(LLAMA, 2, 1, {"train": "lora"}),
    ],
)
def test_training_sends_what_xla_says(family, tp, dp, options):
    model = family[0](family[1], rngs=None, mesh=mesh(tp, dp))
    plan = jm.plan(model, batch_size=8, sequence_length=64, **options)
    model = jm.add_lora(model) if options["train"] == "lora" else model
    sent = sum(traffic(programs.train_step(model, 8, 64, **options)).values())
    assert plan.communication == pytest.approx(sent / (8 * 64 / dp), rel=0.15)


@pytest.mark.parametrize(("family", "again"), [(LLAMA, 1), (BERT, 2)])
def test_a_blocks_last_sum_is_computed_again_only_if_a_norm_follows_it(family, again):
    model = family[0](family[1], rngs=None, mesh=mesh(2))
    plain, rematerialized = (jm.plan(model, train="all", rematerialize=r) for r in (False, True))
    assert rematerialized.communication - plain.communication == 3 * again * 128 * 4


def test_adapters_get_no_gradient_from_before_the_first_block():
    """Forward, the embedding's sum and two in a block. Back, the head's and three in a block."""
    plan = jm.plan(GPTJ[1], tp=2, train="adapters")
    assert plan.communication == (1 + 3 * 2 + 1 + 2 * 3) * 128 * 4


@pytest.mark.parametrize(
    ("name", "parameters"),  # as published
    [
        ("meta-llama/Llama-2-7b-chat-hf", 6_738_415_616),
        ("llama-2-13b", 13_015_864_320),
        ("llama-2-70b", 68_976_648_192),
        ("meta-llama/Meta-Llama-3-8B-Instruct", 8_030_261_248),
        ("llama-3-70b", 70_553_706_496),
        ("llama-3.1-405b", 405_853_388_800),
        ("gpt-j-6b", 6_050_882_784),
        ("bert-base", 109_482_240),
        ("bert-large", 335_141_888),
    ],
)
def test_built_in_configs_have_their_published_sizes(name, parameters):
    assert jm.plan(name, dtype="bfloat16").weights == 2 * parameters


def test_magma_is_built_in_with_its_adapters_and_image_prefix():
    assert jm.plan("magma").weights / GIB == pytest.approx(11.99, abs=0.01)  # its published tensors


def test_padding_is_counted_by_hand(saved):
    plan = jm.plan(saved, tp=2, batch_size=1, sequence_length=10)
    kv_head = (3 + 2 + 3) * 8 * 72  # the fourth of three, with its q, k, v and output
    in_all = 3 * kv_head + 2 * 72 + 3 * 2 * 10 * 8  # and a row of each table, and its cache
    assert plan.padding == 4 * in_all / 2


def test_meshes_are_ranked():
    # 14.96 GiB of weights and 1 GiB of cache for a row leave one device no room to work.
    plan = jm.plan("llama-3-8b", devices=8, memory="16GiB", batch_size=8, sequence_length=8192)
    ranked = [(each.options["tp"], each.fits) for each in (plan, *plan.alternatives)]
    assert ranked[:3] + ranked[-1:] == [(2, True), (4, True), (8, True), (1, False)]
    assert all(each.options["pp"] > 1 for each in plan.alternatives[2:-1])  # whose stages idle
    assert jm.plan("llama-3-8b", devices=8, memory="16GiB").options["tp"] == 8  # no copy idles


def test_training_tries_every_way_to_arrange_the_devices():
    plan = jm.plan(LLAMA[1], devices=4, train="all")
    meshes = [
        [each.options[n] for n in ("tp", "dp", "fsdp")] for each in (plan, *plan.alternatives)
    ]
    assert sorted(meshes) == [[1, 1, 4], [1, 2, 2], [1, 4, 1], [2, 1, 2], [2, 2, 1], [4, 1, 1]]


def test_a_search_covers_all_six_axes():
    plan = jm.plan("mixtral-8x7b", devices=2, train="all", sequence_length=8192)
    split = [n for each in (plan, *plan.alternatives) for n, x in each.options.items() if x == 2]
    assert sorted(split) == ["cp", "dp", "ep", "fsdp", "pp", "tp"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "devices", "expected"),
    [
        ({"tp": 8, "memory": "16GiB"}, 8, "quantize='int8'"),
        exhaustive({"dp": 8, "memory": "24GiB"}, 8, "With tp=8 and dp=1,"),
        ({"hardware": "h100x4", "tp": 1}, 4, "With tp=4,"),
        ({"train": "all", "dp": 64, "memory": "95GiB"}, 64, "dp=1 and fsdp=64"),
        exhaustive({"train": "lora", "dp": 2, "memory": "32GiB"}, 2, "quantize='int4'"),
    ],
)
def test_advice_holds_on_the_devices_that_there_are(options, devices, expected):
    advice = jm.plan("llama-3-70b", **options).advice
    assert expected in "\n".join(advice)
    for line in (line for line in advice if "MEM_FRACTION" not in line):
        changes = line.removeprefix("With ").partition(", each")[0].replace(" and ", ", ")
        plan = jm.plan("llama-3-70b", **options | eval(f"dict({changes})"))
        assert plan.fits, line
        assert plan.options["tp"] * plan.options["dp"] * plan.options["fsdp"] <= devices


@pytest.mark.parametrize("options", [{"devices": 2}, {"tp": 2}, {}])
def test_advice_does_not_ask_for_more_devices(options):
    # Even in int4, 70 billion weights are 35 GB.
    plan = jm.plan("llama-3-70b", memory="16GB", **options)
    assert plan.advice == ("No change of options makes it fit on these devices.",)


@pytest.mark.slow
def test_a_plan_starts_no_backend():
    code = """
import jaxmodels as jm
from jaxmodels.models.lfm2 import Lfm2Config
jm.plan("mixtral-8x7b", devices=2, memory="80GB", train="lora", quantize="int4")
jm.plan(Lfm2Config(num_hidden_layers=2, full_attn_idxs=(1,)), hardware="v5e-4", tp=2)
jm.emulate_devices(3)
"""
    python(code)


def test_a_model_that_cannot_fit_is_refused_before_its_weights_are_looked_for(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(memory_check, "free_memory", lambda devices, shared: 8 * GIB)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    message = r"(?s)float32 its weights need 25.1 GiB.*room for 8 GiB.*quantize='int8'.* 6\.2"
    with pytest.raises(jm.JaxModelsError, match=message):
        jm.load(tmp_path, dtype="float32")


@pytest.mark.parametrize(("gib", "advised"), [(8, "With tp=4 and dp=1,"), (2, None)])
def test_a_refusal_advises_only_the_devices_that_there_are(tmp_path, monkeypatch, gib, advised):
    # As if the 8 devices were accelerators. 25.1 GiB over all of them is still above 2 GiB.
    monkeypatch.setattr(memory_check, "platform_of", lambda layout: Platform(layout.device_type))
    monkeypatch.setattr(memory_check, "free_memory", lambda devices, shared: gib * GIB)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(jm.JaxModelsError, match=advised or "dtype='bfloat16'") as refusal:
        jm.load(tmp_path, mesh=mesh(1, 8), dtype="float32")
    assert max(map(int, re.findall(r"tp=(\d+)", str(refusal.value)))) <= 8


def test_the_command_prints_tables_or_json(saved, capsys):
    main(["plan", "llama-2-70b", "--memory=16GiB", "--devices=8"])
    assert "With quantize='int8'" in capsys.readouterr().out
    main(["plan", str(saved / "config.json"), "--dp=2", "--batch-size=2", "--json"])
    assert json.loads(capsys.readouterr().out)["cache"] == 2 * 3 * 3 * 512 * 8 * 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory": "lots"}, 'like "16GiB"'),
        ({"devices": 8, "tp": 2}, "devices to compare meshes"),
        ({"devices": 8, "fsdp": 2}, "devices to compare meshes"),
        ({"fsdp": 0}, "fsdp must be"),
        ({"memory": "24"}, "Give a unit"),
        ({"sequence_parallel": True}, "must be above 1"),
        ({"devices": 0}, "devices must be"),
        ({"rematerialize": True}, "about training"),
        ({"train": "all", "lora_rank": 4}, "needs train"),
        ({"train": "all", "quantize": "int8"}, "LoRA"),
        ({"train": "all", "dtype": "float16"}, "bfloat16"),
        ({"train": "adapters"}, "no adapters"),
        ({"revision": "main"}, "Only hub models"),
        ({"sequence_length": 5000}, "at most 4096"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(jm.JaxModelsError, match=message):
        jm.plan("llama-2-7b", **options)


def test_plans_and_models_display_as_tables():
    plan, model = jm.plan("llama-3-8b", devices=2, memory="16GiB"), seeded_llama(mesh(2))
    assert plan._repr_html_().count("<tr>") == 4  # the heading, and tp, dp and pp
    bars = jm.plot_plan(plan).axes[0].patches
    totals = [each.total / GIB for each in (plan, *plan.alternatives)]
    np.testing.assert_allclose([bar.get_x() + bar.get_width() for bar in bars[-3:]], totals)
    assert "2      model.layers.*.mlp.down_proj.weight" in str(model)
    assert "embed 72, mlp 50/2" in model._repr_html_()
    assert "on tp=2" in repr(jax.tree.map(lambda x: None, model))
