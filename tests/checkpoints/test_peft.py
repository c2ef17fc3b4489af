"""LoRA in both directions between us and peft."""

import jax
import numpy as np
import peft
import pytest
import torch
import transformers

import jaxmodels as jm
from tests.common import assert_close, edit_json, mesh, token_ids
from tests.magma_reference import build_gptj
from tests.marks import exhaustive
from tests.references import build, build_bert, greedy, run, tiny

IDS = token_ids(2, 6)


def with_peft(base, **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, lora_alpha=6, init_lora_weights=False, **options)
    return peft.get_peft_model(base, config).eval()


def shaken(model):
    """As if trained: all that LoRA trains is moved."""
    trainable, frozen = jm.split_trainable(model)
    moved = {
        name: jax.device_put(shake(np.asarray(x)), x.sharding) for name, x in trainable.items()
    }
    # Resharding zeroes the padding again.
    return jm.reshard(jm.join_trainable(moved, frozen), model.mesh)


def shake(x):
    return (x + 0.1 * np.sin(37 * x + 1 + np.arange(x.shape[-1]))).astype(x.dtype)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("base", "tp", "options"),
    [
        (
            build,
            8,
            {
                "target_modules": ["v_proj", "o_proj", "gate_proj"],
                "layers_to_transform": [1],
                "use_rslora": True,
            },
        ),
        exhaustive(build, 2, {"target_modules": ["q_proj", "v_proj", "up_proj"]}),
        (build_gptj, 4, {"target_modules": ["k_proj", "out_proj", "fc_in", "fc_out"]}),
    ],
)
def test_pefts_adapters_load_generate_merge_and_save_again(tmp_path, base, tp, options):
    base().save_pretrained(tmp_path / "base")
    original = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    reference = with_peft(original, task_type="CAUSAL_LM", **options)
    reference.save_pretrained(tmp_path / "theirs")
    model, expected = jm.load(tmp_path / "theirs", mesh=mesh(tp)), run(reference, IDS).logits
    assert_close(model(IDS).logits, expected)
    (result,) = jm.Generator(model).generate(IDS[0], max_new_tokens=4)
    assert result.token_ids == greedy(reference.base_model.model, IDS[0], 4)

    jm.save_lora(jm.reshard(model, mesh(3)), tmp_path / "ours", base_model=tmp_path / "base")
    assert_close(
        run(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "ours"), IDS).logits, expected
    )
    jm.save(jm.merge_lora(model), tmp_path / "merged")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged").state_dict()
    for name, weight in reference.merge_and_unload().state_dict().items():
        assert_close(merged[name].numpy(), weight, atol=1e-6)


def test_new_weights_change_nothing_and_are_the_same_on_every_mesh():
    alone, spread = (jm.add_lora(jm.load(tiny(), mesh=m), rank=16) for m in (None, mesh(8)))
    jax.tree.map(np.testing.assert_array_equal, alone.state_dict(), spread.state_dict())
    assert_close(spread(IDS).logits, run(tiny(), IDS).logits)
    reference = peft.get_peft_model(build(), peft.LoraConfig(r=16, target_modules="all-linear"))
    assert alone.num_parameters() == reference.num_parameters()
    theirs = reference.base_model.model.model.layers[0].mlp.up_proj.lora_A.default.weight.detach()
    ours = alone.state_dict()["model.layers.0.mlp.up_proj.lora_A"]
    assert ours.std() == pytest.approx(float(theirs.std()), rel=0.1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*doesn't use")
def test_a_new_classifier_travels_with_berts_adapter(tmp_path):
    build_bert("BertForMaskedLM").save_pretrained(tmp_path / "base")  # it has no pooler either
    head = {"architecture": "BertForSequenceClassification", "labels": ["no", "maybe", "yes"]}
    with pytest.raises(jm.JaxModelsError, match=r'(?s)classifier.weight is missing.*fresh="head"'):
        jm.load(tmp_path / "base", **head)
    model = shaken(jm.add_lora(jm.load(tmp_path / "base", mesh=mesh(4), fresh="head", **head)))
    jm.save_lora(model, tmp_path / "ours", base_model=tmp_path / "base")
    reference = peft.AutoPeftModelForSequenceClassification.from_pretrained(
        tmp_path / "ours", num_labels=3
    )
    assert_close(model(IDS).logits, run(reference, IDS).logits)
    assert jm.load(tmp_path / "ours").config.labels == ("no", "maybe", "yes")
    scorer = jm.add_lora(jm.load(tmp_path / "base", fresh="head", **head | {"labels": ["size"]}))
    jm.save_lora(scorer, tmp_path / "scorer", base_model=tmp_path / "base")
    assert jm.load(tmp_path / "scorer").config.problem_type == "regression"
    with pytest.raises(jm.JaxModelsError, match="target 'classifier'"):
        jm.add_lora(jm.merge_lora(scorer), targets=["classifier"])
    reference.save_pretrained(tmp_path / "theirs")
    again = jm.load(tmp_path / "theirs", mesh=mesh(4))
    np.testing.assert_equal(again.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("options", "changes", "message"),
    [
        ({"bias": "all"}, {}, "bias='all' isn't supported"),
        ({"trainable_token_indices": [3]}, {}, "trainable_token_indices isn't supported"),
        ({}, {"rank_pattern": {"q_proj": 2}}, r"lora_B.weight has shape \(72, 4\), not \(72, 2\)"),
        ({}, {"alpha_pattern": {"(": 2}}, "alpha_pattern must map regular expressions"),
        ({}, {"use_dora": True}, "lora_magnitude_vector is missing"),
        ({}, {"init_lora_weights": "pissa"}, "also changed the base model"),
        ({}, {"peft_type": "IA3"}, "only LORA"),
        ({}, {"r": 8}, r"\{0-1\}.*lora_A.weight has shape \(4, 72\), not \(8, 72\)"),
    ],
)
def test_an_adapter_that_means_something_else_is_refused(tmp_path, options, changes, message):
    with_peft(build(), target_modules=["q_proj"], **options).save_pretrained(tmp_path)
    edit_json(tmp_path / "adapter_config.json", **changes)
    with pytest.raises(jm.JaxModelsError, match=message):
        jm.load_lora(jm.load(tiny()), tmp_path)


def test_mistakes_are_named(folder):
    plain = jm.load(folder)
    model = jm.add_lora(plain, targets=["q_proj"])
    for mistake, message in [
        (lambda: jm.add_lora(plain, targets=["q_prj"]), "did you mean 'q_proj'"),
        (lambda: jm.add_lora(plain, rank=0), "rank must be"),
        (lambda: jm.add_lora(model), "already has LoRA"),
        (lambda: jm.merge_lora(plain), "has no LoRA"),
        (lambda: jm.save(model, folder), "jm.save_lora"),
        (lambda: jm.save_lora(model, folder), "both a whole model and a LoRA adapter"),
        (lambda: jm.load_lora(plain, folder), "isn't a PEFT adapter"),
    ]:
        with pytest.raises(jm.JaxModelsError, match=message):
            mistake()


def test_an_adapters_generation_config_holds_however_it_is_loaded(folder, tmp_path):
    adapted = jm.add_lora(base := jm.load(folder), rank=2)
    adapted.generation_config = settings = {"eos_token_id": [2, 7]}
    jm.save_lora(adapted, adapter := tmp_path / "adapter", base_model=folder)
    jm.export(adapter, tmp_path / "merged")
    for model in (jm.load(adapter), jm.load_lora(base, adapter), jm.load(tmp_path / "merged")):
        assert dict(model.generation_config) == settings
    assert dict(base.generation_config) != settings


@pytest.mark.filterwarnings("ignore:.*doesn't use")
def test_an_adapter_that_was_trained_on_a_pooler_that_nobody_saved_is_refused(tmp_path):
    build_bert("BertForMaskedLM").save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base")
    with_peft(base, task_type="SEQ_CLS").save_pretrained(tmp_path / "adapter")
    with pytest.raises(jm.JaxModelsError, match=r"neither the adapter nor its base has .*pooler"):
        jm.load(tmp_path / "adapter")
    assert not jm.load(tmp_path / "adapter", fresh="head").is_abstract
