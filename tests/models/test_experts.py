"""Mixtures of experts against transformers and peft. test_families.py has what all decoders do."""

import json
from dataclasses import replace

import jax
import numpy as np
import optax
import peft
import pytest
import torch
from flax import nnx

import jaxmodels as jm
from jaxmodels.cli import main
from jaxmodels.layers.dropout import with_dropout_key
from jaxmodels.sharding.memory import device_bytes
from jaxmodels.sharding.parameters import with_value
from tests.common import assert_close, byte_tokenizer, mesh, token_ids
from tests.marks import exhaustive, slow
from tests.references import build, greedy, randomized, read_by_transformers, run

SMALL = {"intermediate_size": 20, "num_experts_per_tok": 2, "pad_token_id": 0}
OPTIONS = {
    "mixtral": {"num_local_experts": 5, "sliding_window": 4},
    "granitemoe": {"num_local_experts": 5, "residual_multiplier": 0.5},
    "olmoe": {"num_experts": 5, "clip_qkv": 1.0},
    "qwen3_moe": {"num_experts": 5, "moe_intermediate_size": 12, "mlp_only_layers": [0]},
}
IDS = token_ids(3, 9)
MASK = np.int32(np.arange(9) < np.array([[9], [4], [6]]))


def mixture(family="mixtral", **options):
    """With one layer of experts. Qwen3-MoE has a dense one before it."""
    layers = {"num_hidden_layers": 2 if family == "qwen3_moe" else 1}
    return build(family, **SMALL | layers | OPTIONS[family] | options)


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        slow("qwen3_moe", {"ep": 7}),  # some devices have only padding
        exhaustive("mixtral", {"ep": 2, "tp": 3}),
        exhaustive("granitemoe", {"ep": 7}),
        exhaustive("qwen3_moe", {"ep": 3, "fsdp": 2}),
        exhaustive("olmoe", {"ep": 4, "dp": 2}),
    ],
)
def test_a_model_in_memory_gives_its_logits_routing_and_text(family, sizes):
    reference = mixture(family)
    model = jm.load(reference, mesh=mesh(**sizes))
    ours = model(IDS, output_router_logits=True)
    theirs = run(reference, IDS, output_router_logits=True)
    assert_close(ours.logits, theirs.logits)
    for found, expected in zip(ours.router_logits, theirs.router_logits, strict=True):
        assert_close(found.reshape(IDS.size, 5), expected)
    assert_close(jm.load_balancing_loss(ours.router_logits, 2), theirs.aux_loss)
    (result,) = jm.Generator(model).generate([IDS[0].tolist()], max_new_tokens=5)
    assert result.token_ids == greedy(reference, IDS[0], 5)


def test_a_device_holds_only_its_experts():
    model = jm.load(mixture(), mesh=mesh(ep=3, tp=2))
    assert device_bytes(model.model.layers[0].mlp.experts) == 2 * 3 * 10 * 72 * 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "sizes"),
    [("olmoe", {"ep": 2, "fsdp": 2, "tp": 2}), exhaustive("granitemoe", {"ep": 3})],
)
def test_training_adds_transformers_load_balancing_loss_and_evaluation_does_not(family, sizes):
    reference = mixture(family, output_router_logits=True, router_aux_loss_coef=0.5)
    model = jm.load(reference, mesh=mesh(**sizes))
    batch = {"input_ids": IDS, "attention_mask": MASK, "labels": np.where(MASK, IDS, -100)}
    output = reference(**{name: torch.tensor(x) for name, x in batch.items()})
    plain = jax.jit(lambda model: model.task.terms(model, batch, None)[0].loss)(model)
    assert_close(plain / (MASK.sum() - 3), output.loss - 0.5 * output.aux_loss)

    output.loss.backward()
    torch.optim.SGD(reference.parameters(), lr=1).step()
    state, metrics = jm.train_step(jm.TrainState.create(model, optax.sgd(1.0)), batch)
    assert_close(metrics["loss"], output.loss)
    trained = read_by_transformers(state.model, reference).state_dict()
    torch.testing.assert_close(trained, reference.state_dict(), rtol=0, atol=1e-4)


@pytest.mark.slow
def test_a_row_without_labels_is_part_of_the_load_and_an_added_row_is_not():
    reference = mixture(output_router_logits=True, router_aux_loss_coef=0.5)
    labels = np.where([[0], [1], [1]], IDS, -100)
    state = jm.TrainState.create(jm.load(reference, mesh=mesh(ep=2)), optax.sgd(1.0))
    _, metrics = jm.train_step(state, {"input_ids": IDS, "labels": labels})
    assert_close(metrics["loss"], run(reference, IDS, labels=labels).loss)


@pytest.mark.slow
def test_the_filling_of_a_packed_row_is_no_part_of_the_load():
    reference = mixture(output_router_logits=True, router_aux_loss_coef=0.5)
    model, labels = jm.load(reference), np.where(MASK, IDS, -100)[1:]
    ids = np.concatenate([IDS[1, :4], IDS[2, :6], [0, 0, 0]])[None]
    positions = np.array([[*range(4), *range(6), 0, 0, 0]])
    batch = {"input_ids": ids, "position_ids": positions, "labels": np.where(positions, ids, -100)}
    _, metrics = jm.train_step(jm.TrainState.create(model, optax.sgd(1.0)), batch)
    expected = run(reference, IDS[1:], attention_mask=MASK[1:], labels=labels).loss
    assert_close(metrics["loss"], expected)


QUANTIZED = [
    ("mixtral", "int4", {"ep": 2, "tp": 2, "fsdp": 2}),
    ("granitemoe", "int8", {"ep": 3, "pp": 2}),
    ("qwen3_moe", "w4a16", {"tp": 3, "cp": 2}),
]


@pytest.mark.parametrize(
    ("family", "quantize", "sizes"),
    [slow(*QUANTIZED[0]), *(exhaustive(*case) for case in QUANTIZED[1:])],
)
@pytest.mark.filterwarnings("ignore:Only jaxmodels can read")
def test_quantized_experts_compute_and_are_saved(family, quantize, sizes, tmp_path):
    reference = mixture(family, num_hidden_layers=2 if "pp" in sizes or "cp" in sizes else 1)
    model = jm.load(reference, mesh=mesh(**sizes), quantize=quantize)
    rounded = read_by_transformers(model, reference)
    assert_close(model(IDS).logits, run(rounded, IDS).logits)
    jm.save(model, tmp_path)
    jax.tree.map(np.testing.assert_array_equal, jm.load(tmp_path).state_dict(), model.state_dict())


@pytest.mark.exhaustive  # test_gpt_oss.py trains LoRA on quantized experts by default
@pytest.mark.parametrize(("family", "quantize", "sizes"), QUANTIZED)
def test_lora_trains_on_quantized_experts_as_on_the_rounded_weights(family, quantize, sizes):
    reference = mixture(family, num_hidden_layers=2)
    model = jm.load(reference, mesh=mesh(**sizes), quantize=quantize)
    rounded = read_by_transformers(model, reference)

    def after_two_steps(model):
        state = jm.TrainState.create(jm.add_lora(model, rank=2), optax.sgd(1.0))
        for _ in range(2):  # A has a gradient only once B has moved
            state, _ = jm.train_step(state, {"input_ids": IDS, "labels": IDS})
        return {name: x for name, x in state.model.state_dict().items() if "lora" in name}

    jax.tree.map(assert_close, after_two_steps(model), after_two_steps(jm.load(rounded)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", ["granitemoe", "mixtral", *map(exhaustive, ["olmoe", "qwen3_moe"])]
)
def test_lora_on_experts_goes_both_ways_with_peft(family, tmp_path):
    router = "router.weight" if family == "granitemoe" else "gate.weight"
    parameters = ["experts.gate_up_proj", "experts.down_proj", router]
    patterns = {"rank_pattern": {"down_proj": 3}, "alpha_pattern": {"gate_up_proj": 5}}
    config = peft.LoraConfig(
        r=2, target_modules=["v_proj"], target_parameters=parameters, **patterns
    )
    theirs = peft.get_peft_model(mixture(family), config)
    randomized(theirs).save_pretrained(tmp_path / "theirs")
    logits = run(peft.PeftModel.from_pretrained(mixture(family), tmp_path / "theirs"), IDS).logits

    base = jm.load(mixture(family), mesh=mesh(ep=2, tp=2))
    jm.save_lora(adapted := jm.load_lora(base, tmp_path / "theirs"), tmp_path / "ours")
    assert_close(adapted(IDS).logits, logits)
    merged = read_by_transformers(jm.merge_lora(adapted), mixture(family))
    assert_close(run(merged, IDS).logits.numpy(), logits)
    reloaded = jm.load_lora(base, tmp_path / "ours")
    np.testing.assert_equal(reloaded.state_dict(), adapted.state_dict())
    again = peft.PeftModel.from_pretrained(mixture(family), tmp_path / "ours")
    assert_close(run(again, IDS).logits.numpy(), logits)


def with_router(model, change):
    gate = model.model.layers[0].mlp.gate
    gate.weight = with_value(gate.weight, jax.numpy.asarray(change(np.array(gate.weight[...]))))
    return model


@pytest.mark.parametrize("gap", [slow(2e-5), exhaustive(5e-5), exhaustive(1e-5)])
def test_verify_tells_a_near_tie_from_a_fault(gap):
    """Two experts are a hair apart, and in our copy the other one is ahead."""
    reference = mixture(num_local_experts=3, num_experts_per_tok=1)
    weight = reference.model.layers[0].mlp.gate.weight.data
    weight[1] = weight[0] * (1 + gap)
    swapped = with_router(jm.load(reference), lambda rows: rows[[1, 0, 2]])
    assert np.abs(swapped(IDS).logits - run(reference, IDS).logits.numpy()).max() > 0.1
    result = jm.verify(swapped, reference, IDS[0], max_new_tokens=3)
    assert result.passed, result
    assert "near ties" in result.checks["routing"].detail

    wrong = with_router(jm.load(reference), lambda rows: rows[[2, 1, 0]])
    result = jm.verify(wrong, reference, IDS[0], max_new_tokens=3)
    assert (result.first_divergence, result.checks["routing"].passed) == ("layers.0", False)


@pytest.mark.slow
def test_verify_refuses_a_reference_with_more_routers():
    with pytest.raises(jm.JaxModelsError, match="The reference has other sizes"):
        jm.verify(jm.load(mixture()), mixture(num_hidden_layers=3), IDS[0])


@pytest.mark.slow
def test_inspect_shows_how_a_text_loads_the_experts(tmp_path, capsys):
    (reference := mixture(vocab_size=259, num_hidden_layers=2)).save_pretrained(tmp_path)
    (tokenizer := byte_tokenizer()).save_pretrained(tmp_path)
    arguments = ["inspect", str(tmp_path), "--experts=A dozen bytes", "--ep=2", "--dtype=float32"]
    main([*arguments, "--json"])
    found = json.loads(capsys.readouterr().out)
    routed = run(reference, [tokenizer.encode("A dozen bytes")], output_router_logits=True)
    counts = [
        x.topk(2).indices.flatten().bincount(minlength=5).tolist() for x in routed.router_logits
    ]
    assert found["counts"] == counts
    assert found["by_device"] == [[sum(each[:3]), sum(each[3:])] for each in counts]
    main(arguments)
    assert f"{max(counts[0]) / (2 * 14 / 5):.2f}" in capsys.readouterr().out.splitlines()[2]


@pytest.mark.slow
def test_flax_captures_a_mixtures_output_and_tabulates_it():
    model = jm.load(reference := mixture())
    expected = []
    reference.model.layers[0].mlp.register_forward_hook(lambda *args: expected.append(args[2]))
    run(reference, IDS)
    _, captured = nnx.capture(model, nnx.Intermediate, method_outputs=nnx.Intermediate)(IDS)
    assert_close(captured["model"]["layers"][0]["mlp"]["experts"]["__call__"][0], expected[0])
    assert "Experts" in nnx.tabulate(model, IDS, console_kwargs={"width": 400})


def test_mixtrals_jitter_is_for_training_alone():
    model = jm.load(reference := mixture(router_jitter_noise=0.2))
    assert_close(model(IDS).logits, run(reference, IDS).logits)
    mlp = model.model.layers[0].mlp
    factors = with_dropout_key(mlp, jax.random.key(0)).jitter(np.ones((9, 9, 72), "f"))
    np.testing.assert_allclose([factors.min(), factors.mean(), factors.max()], [0.8, 1, 1.2], 0.01)


@pytest.mark.parametrize(
    ("name", "billions"), [("mixtral-8x7b", 46.7), ("Qwen/Qwen3-235B-A22B", 235.1)]
)
def test_plans_know_the_published_sizes(name, billions):
    assert jm.plan(name).weights / 2e9 == pytest.approx(billions, abs=0.05)


def test_a_decode_step_reads_only_the_chosen_experts():
    """Mixtral has 12.9 billion active weights, of which the embedding's are only looked up."""
    plan = jm.plan("mixtral-8x7b", hardware="h200x1", sequence_length=1)
    assert plan.step_seconds["memory"] == pytest.approx(2 * (12.88e9 - 0.131e9) / 4.8e12, rel=0.01)


def test_what_experts_cannot_do_is_refused():
    model = jm.load(mixture(), abstract=True)
    with pytest.raises(jm.JaxModelsError, match="can't train with dropout"):
        jm.add_lora(model, dropout=0.1)
    with pytest.raises(jm.JaxModelsError, match="all of a layer's experts"):
        jm.add_lora(model, targets=["experts.0.w1"])
    with pytest.raises(jm.JaxModelsError, match="num_experts_per_tok must be from 1 to 5"):
        replace(model.config, num_experts_per_tok=6)
    with pytest.raises(jm.JaxModelsError, match=r"has none\. On the same devices, use ep=1 and 2"):
        jm.plan("llama-3-8b", ep=2)
    with pytest.raises(jm.JaxModelsError, match="has no experts"):
        jm.load(build())(IDS, output_router_logits=True)
