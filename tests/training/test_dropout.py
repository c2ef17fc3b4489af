"""Dropout in decoders and in LoRA: as random as torch's, and the same on every mesh."""

import jax
import numpy as np
import optax
import peft
import pytest
import torch
import transformers

import jaxmodels as jm
from tests.common import assert_close, byte_tokenizer, mesh, token_ids
from tests.marks import exhaustive
from tests.references import build, randomized, run

pytestmark = pytest.mark.slow
KEY, IDS = jax.random.key(0), token_ids(3, 7)
SIZES = {"vocab_size": 101, "n_embd": 24, "n_head": 3, "n_layer": 1, "n_positions": 16}
SGD = optax.sgd(0.1)  # one object, so that runs share their compiled step
STILL = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}


def gpt(family, **rates):
    options = SIZES | STILL | rates | ({"rotary_dim": 4} if family == "gptj" else {})
    config = transformers.AutoConfig.for_model(family, bos_token_id=1, eos_token_id=2, **options)
    return randomized(transformers.AutoModelForCausalLM.from_config(config))


def with_lora(folder, **sizes):
    """As PEFT has it, and as a base model and a folder for us."""
    config = peft.LoraConfig(r=2, lora_alpha=4, target_modules="all-linear", lora_dropout=0.3)
    adapted = randomized(peft.get_peft_model(build(**sizes), config))
    adapted.save_pretrained(folder)
    base = build(**sizes)
    own = {
        name.removeprefix("base_model.model.").replace(".base_layer", ""): weight
        for name, weight in adapted.named_parameters()
    }
    base.load_state_dict(own, strict=False)
    return adapted, base


@jax.jit
def logits_with_dropout(model, ids):
    return model(ids, dropout_key=KEY).logits


def assert_spreads_alike(model, reference):
    ids = token_ids(1, 5).repeat(3000, 0)
    ours = np.asarray(logits_with_dropout(model, ids))[..., :10]
    assert_close(model(ids[:1]).logits, run(reference, ids[:1]).logits)
    torch.manual_seed(0)
    theirs = run(reference.train(), ids).logits.numpy()[..., :10]
    np.testing.assert_allclose(ours.std(axis=0), theirs.std(axis=0), rtol=0.1)
    assert (np.abs(ours.mean(axis=0) - theirs.mean(axis=0)) < 0.1 * theirs.std(axis=0)).all()


@pytest.mark.parametrize(
    "make",
    [
        lambda: build(attention_dropout=0.3, num_hidden_layers=1),
        *(
            lambda family=family, site=site: gpt(family, **{site: 0.3})
            for family in ("gpt2", "gptj")
            for site in STILL
        ),
    ],
)
def test_each_rate_spreads_the_logits_as_in_transformers(make):
    assert_spreads_alike(jm.load(reference := make()), reference)


def test_lora_dropout_spreads_them_as_in_peft_and_is_saved(tmp_path):
    reference, base = with_lora(tmp_path, num_hidden_layers=1)
    assert_spreads_alike(model := jm.load_lora(jm.load(base), tmp_path), reference)
    jm.save_lora(model, tmp_path / "again")
    assert peft.LoraConfig.from_pretrained(tmp_path / "again").lora_dropout == 0.3


@pytest.mark.parametrize(
    ("sizes", "scan_layers"), [((2, 2, 2), True), exhaustive((8,), False)], ids=str
)
def test_a_key_means_the_same_on_every_mesh_and_under_a_scan(tmp_path, sizes, scan_layers):
    _, base = with_lora(tmp_path)
    base.config.attention_dropout = 0.2
    plain, sharded = (
        logits_with_dropout(jm.load_lora(jm.load(base, **options), tmp_path), IDS)
        for options in ({}, {"mesh": mesh(*sizes), "scan_layers": scan_layers})
    )
    assert_close(sharded, plain)


@pytest.mark.parametrize("sizes", [None, exhaustive((2, 2))], ids=str)
def test_a_resumed_run_drops_what_an_unbroken_one_does(tmp_path, sizes):
    reference = build(vocab_size=259, attention_dropout=0.3, num_hidden_layers=1)
    ids = torch.tensor([[*byte_tokenizer().encode("Once upon a time"), 2]])

    def losses(steps, devices, **options):
        model = jm.add_lora(jm.load(reference, mesh=devices), rank=2, dropout=0.3)
        options |= {"steps": steps, "batch_size": 2, "optimizer": SGD}
        result = jm.finetune(model, byte_tokenizer(), [{"text": "Once upon a time"}] * 2, **options)
        return [record["loss"] for record in result.metrics]

    unbroken = losses(4, None)
    assert abs(reference(ids, labels=ids).loss.item() - unbroken[0]) > 1e-3
    losses(2, None, output=tmp_path)
    assert_close(losses(4, sizes and mesh(*sizes), output=tmp_path), unbroken)


def test_each_step_drops_other_values_and_rematerializing_drops_the_same():
    model, batch = (
        jm.load(gpt("gptj", **dict.fromkeys(STILL, 0.2))),
        {"input_ids": IDS, "labels": IDS},
    )
    curves = []
    for rematerialize in (False, True):
        state = jm.TrainState.create(model, optax.sgd(0.0), rematerialize=rematerialize)
        state, first = jm.train_step(state, batch)
        _, second = jm.train_step(state, batch)
        curves.append([float(m[name]) for m in (first, second) for name in ("loss", "grad_norm")])
    assert_close(*curves)
    first_step, second_step = np.reshape(curves[0], (2, 2))
    assert np.abs(first_step - second_step).max() > 1e-3
