"""Checkpoints with parts that the model doesn't run: they stay off the devices, and are saved."""

import dataclasses
import json
import pickle
import shutil

import jax
import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import jaxmodels as jm
from jaxmodels.checkpoints.generation_config import generation_settings
from jaxmodels.checkpoints.safetensors_file import read_safetensors
from jaxmodels.modeling.side_files import TOWERS
from tests.checkpoints.quantized_files import fp8, write
from tests.common import SIZES, assert_close, byte_tokenizer, edit_json, mesh, token_ids
from tests.marks import exhaustive
from tests.references import build, randomized, run

IDS = token_ids(2, 7, vocab_size=90)
TEXT = SIZES | {"num_hidden_layers": 1, "pad_token_id": 0, "eos_token_id": 1}
TOWER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
COMPOSITES = {
    "gemma3": {
        "text_config": TEXT,
        "vision_config": TOWER | {"intermediate_size": 8, "image_size": 8, "patch_size": 4},
        "mm_tokens_per_image": 4,
        **{"image_token_index": 100, "boi_token_index": 99, "eoi_token_index": 98},
    },
    "gemma4": {
        "text_config": TEXT
        | {"global_head_dim": 8, "vocab_size_per_layer_input": 101}
        | {"hidden_size_per_layer_input": 4},
        "vision_config": TOWER
        | {"intermediate_size": 8, "num_key_value_heads": 2, "position_embedding_size": 4},
        **{"image_token_id": 100, "boi_token_id": 99, "eoi_token_id": 98},
        "audio_config": TOWER | {"output_proj_dims": 8},
    },
}


class Predicting(jm.LlamaForCausalLM):
    checkpoint_names = jm.CheckpointNames(towers=r"^mtp\.", extra_layers="num_nextn_predict_layers")


def load(folder, **options):
    return jm.load(folder, architecture=Predicting, **options)


def stored(folder):
    return {name: x for file in folder.glob("*.safetensors") for name, x in load_file(file).items()}


def assert_same_tensors(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def with_predictors(folder, seed=0):
    """Its second layer, and `mtp`, are for multi-token prediction. Returns all its tensors."""
    build().save_pretrained(folder)
    edit_json(folder / "config.json", num_hidden_layers=1, num_nextn_predict_layers=1)
    mtp = {"mtp.fc.weight": torch.full((3, 4), seed).bfloat16(), "mtp.step": torch.tensor(7)}
    save_file(tensors := stored(folder) | mtp, folder / "model.safetensors", {"format": "pt"})
    return {name: tensor.clone() for name, tensor in tensors.items()}


def composite(model_type, folder, **text):
    settings = json.loads(json.dumps(COMPOSITES[model_type])) | {"eos_token_id": [1, 6]}
    settings["text_config"] |= text
    config = transformers.AutoConfig.for_model(model_type, **settings)
    reference = randomized(transformers.AutoModelForImageTextToText.from_config(config))
    reference.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"do_resize": true}')
    return reference


@pytest.mark.filterwarnings("error::UserWarning")
def test_they_stay_off_the_devices_and_outlive_their_files(tmp_path):
    tensors = with_predictors(folder := tmp_path / "model")
    model = load(folder, mesh=mesh(2))
    assert model.num_parameters() == build(num_hidden_layers=1).num_parameters()

    for shard_size in ("20KB", "5GB"):  # the second reads a file that the first has removed
        jm.save(model, folder, max_shard_size=shard_size)
        assert_same_tensors(stored(folder), tensors)
    assert json.loads((folder / "config.json").read_text())["num_nextn_predict_layers"] == 1

    unpickled = pickle.loads(pickle.dumps(load(folder)))
    shutil.rmtree(folder)
    for number, each in enumerate([unpickled, jm.reshard(model, None)]):
        jm.save(each, tmp_path / str(number))
        assert_same_tensors(stored(tmp_path / str(number)), tensors)


def test_jit_never_gives_a_model_the_towers_of_another(tmp_path):
    identity = jax.jit(lambda model: model)
    for seed, name in [(1, "first"), (2, "second"), (1, "like_the_first")]:
        tensors = with_predictors(tmp_path / name, seed)
        jm.save(identity(load(tmp_path / name)), tmp_path / "saved")
        assert_same_tensors(stored(tmp_path / "saved"), tensors)
    first, again = (load(tmp_path / name) for name in ("first", "like_the_first"))
    assert jax.tree.structure(first) == jax.tree.structure(again)


@pytest.mark.exhaustive
def test_a_training_run_writes_them_with_its_result(tmp_path):
    composite("gemma4", base := tmp_path / "base", vocab_size=259, vocab_size_per_layer_input=259)
    towers = {name: x for name, x in stored(base).items() if "language_model" not in name}
    model, rows = jm.load(base, architecture="ForCausalLM"), [{"text": "Some bytes"}] * 2
    jm.finetune(model, byte_tokenizer(), rows, output=tmp_path / "run", train="all", batch_size=2)
    assert_same_tensors({name: stored(tmp_path / "run")[name] for name in towers}, towers)


def test_what_would_be_saved_wrong_is_refused(tmp_path):
    with_predictors(folder := tmp_path / "model")
    model = load(folder)
    model.config = dataclasses.replace(model.config, extra={})
    with pytest.raises(jm.JaxModelsError, match=r"keeps model\.layers\.1\..* no longer has"):
        jm.save(model, tmp_path / "saved")
    model.side_files = {name: file for name, file in model.side_files.items() if name != TOWERS}
    jm.save(model, tmp_path / "without")
    assert stored(tmp_path / "without").keys() == build(num_hidden_layers=1).state_dict().keys()

    model = load(folder)
    with (folder / "model.safetensors").open("ab") as file:
        file.write(b" ")
    with pytest.raises(jm.JaxModelsError, match="has been written to since"):
        jm.save(model, tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


def test_more_layers_than_the_config_counts_are_still_refused(tmp_path):
    build(num_hidden_layers=3).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", num_hidden_layers=1, num_nextn_predict_layers=1)
    with pytest.raises(jm.JaxModelsError, match=r"layers\.\{1-2\}.* isn't used"):
        load(tmp_path)


@pytest.mark.slow
def test_a_quantized_tower_is_written_in_the_format_of_the_rest(tmp_path):
    write(tmp_path / "fp8", build(), fp8((8, 8)))
    whole = jm.load(tmp_path / "fp8").state_dict()
    edit_json(tmp_path / "fp8" / "config.json", num_hidden_layers=1, num_nextn_predict_layers=1)
    jm.save(load(tmp_path / "fp8"), tmp_path / "saved")
    codes = read_safetensors(tmp_path / "saved" / "model.safetensors")
    assert codes["model.layers.1.mlp.up_proj.weight"].dtype.name == "float8_e4m3fn"

    edit_json(tmp_path / "saved" / "config.json", num_hidden_layers=2)
    again = jm.load(tmp_path / "saved", architecture=jm.LlamaForCausalLM).state_dict()
    jax.tree.map(np.testing.assert_array_equal, again, whole)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", COMPOSITES)
def test_a_composite_opens_for_text_and_is_saved_whole(model_type, tmp_path):
    reference = composite(model_type, folder := tmp_path / "model")
    tensors = {name: tensor.clone() for name, tensor in stored(folder).items()}
    (folder / "generation_config.json").unlink()
    model = jm.load(folder, architecture="ForCausalLM", mesh=mesh(2))
    assert model.config.model_type == f"{model_type}_text"
    assert_close(model(IDS).logits, run(reference, IDS).logits)
    assert generation_settings(model.config, {})["eos_token_id"] == [1, 6]

    jm.save(model, tmp_path / "other")
    assert (tmp_path / "other" / "preprocessor_config.json").read_text() == '{"do_resize": true}'
    jm.save(model, folder)
    assert_same_tensors(stored(folder), tensors)
    again = type(reference).from_pretrained(folder)
    assert again.config.architectures == [type(reference).__name__]
    assert again.config.vision_config.hidden_size == TOWER["hidden_size"]
    assert_same_tensors(again.state_dict(), reference.state_dict())
    assert_same_tensors(run(again, IDS).logits, run(reference, IDS).logits)


@pytest.mark.slow
def test_a_composites_text_model_takes_other_heads_and_is_quantized(tmp_path):
    reference = composite("gemma4", folder := tmp_path / "model")
    options = {"architecture": "ForSequenceClassification", "fresh": "head"}
    classifier = jm.load(folder, labels=["a", "b", "c"], **options)
    rounded = jm.load(reference, architecture="ForCausalLM", quantize="int8")
    towers = {name: x for name, x in stored(folder).items() if "language_model" not in name}

    for model, architecture in [(classifier, None), (rounded, "ForCausalLM")]:
        jm.save(model, tmp_path / "saved")
        assert_same_tensors({name: stored(tmp_path / "saved")[name] for name in towers}, towers)
        again = jm.load(tmp_path / "saved", architecture=architecture)
        assert type(again) is type(model)
        jax.tree.map(np.testing.assert_array_equal, again.state_dict(), model.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["gemma3", exhaustive("gemma4")])
@pytest.mark.parametrize(
    "options", [{"architecture": "Model"}, {"architecture": "ForCausalLM", "quantize": "int8"}]
)
def test_a_composites_text_model_is_verified_against_the_whole(model_type, options, tmp_path):
    composite(model_type, tmp_path)
    result = jm.verify(jm.load(tmp_path, **options), tmp_path, input_ids=IDS[0].tolist())
    assert result.passed, result


@pytest.mark.parametrize("ending", ["Model", "ForSequenceClassification"])
def test_a_composite_with_another_head_is_named_as_transformers_names_it(ending, tmp_path):
    config = composite("gemma3", tmp_path / "base").config
    reference = randomized(getattr(transformers, f"Gemma3{ending}")(config))
    reference.save_pretrained(tmp_path / "theirs")
    jm.save(model := jm.load(tmp_path / "theirs"), tmp_path / "ours")
    output = "last_hidden_state" if ending == "Model" else "logits"
    assert_close(getattr(model(IDS), output), run(reference, IDS)[output])

    again = type(reference).from_pretrained(tmp_path / "ours")
    assert again.config.architectures == [type(reference).__name__]
    assert_same_tensors(again.state_dict(), reference.state_dict())


@pytest.mark.parametrize("architecture", [None, "ForCausalLM"])
def test_a_training_wrappers_prefix_comes_off_the_towers_too(architecture, tmp_path):
    composite("gemma4", folder := tmp_path / "model")
    (folder / "preprocessor_config.json").unlink()
    tensors = {name: tensor.clone() for name, tensor in stored(folder).items()}
    wrapped = {f"_orig_mod.{name}": tensor for name, tensor in tensors.items()}
    save_file(wrapped, folder / "model.safetensors", {"format": "pt"})
    jm.save(jm.load(folder, architecture=architecture), tmp_path / "saved")
    assert_same_tensors(stored(tmp_path / "saved"), tensors)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["gemma4", exhaustive("gemma3")])
def test_an_adapter_for_the_text_model_fits_the_whole_and_exports_with_its_towers(
    model_type, tmp_path
):
    reference = composite(model_type, base := tmp_path / "base")
    model = jm.add_lora(jm.load(base, architecture="ForCausalLM"), rank=2)
    trained = jax.tree.map(lambda x: x if x.any() else x + 0.05, model)
    jm.save_lora(trained, tmp_path / "adapter", base_model=base)
    expected = run(peft.PeftModel.from_pretrained(reference, tmp_path / "adapter"), IDS).logits
    assert_close(trained(IDS).logits, expected)

    jm.export(tmp_path / "adapter", tmp_path / "merged")
    merged, original = (type(reference).from_pretrained(x) for x in (tmp_path / "merged", base))
    assert_close(run(merged, IDS).logits, expected)
    for name, weight in original.state_dict().items():
        assert "language_model" in name or merged.state_dict()[name].equal(weight), name


@pytest.mark.parametrize(
    ("text_config", "message"),
    [(None, "text_config must be an object"), ({"model_type": "t5"}, "model_type 't5' isn't")],
)
def test_a_composite_without_its_language_model_is_refused(text_config, message, tmp_path):
    entries = {"model_type": "gemma4", "text_config": text_config}
    (tmp_path / "config.json").write_text(json.dumps(entries))
    with pytest.raises(jm.JaxModelsError, match=message):
        jm.load(tmp_path)
