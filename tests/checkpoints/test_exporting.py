"""`jm.export`, against loading, merging and saving."""

import json
import warnings

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import jaxmodels as jm
from jaxmodels.checkpoints import writing
from jaxmodels.cli import main
from tests.checkpoints.quantized_files import fp8, nf4, write
from tests.checkpoints.test_quantized_formats import IDS, adapter_on, llama
from tests.checkpoints.test_saving import contents, failing
from tests.common import assert_close, byte_tokenizer
from tests.marks import exhaustive, slow
from tests.references import build, run


@pytest.fixture
def base(tmp_path):
    llama().save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def assert_same_folders(actual, expected, atol):
    assert {path.name for path in actual.iterdir()} == {path.name for path in expected.iterdir()}
    for path in expected.glob("*.json"):
        assert json.loads((actual / path.name).read_text()) == json.loads(path.read_text())
    for path in expected.glob("*.safetensors"):
        torch.testing.assert_close(
            load_file(actual / path.name), load_file(path), rtol=0, atol=atol
        )


@pytest.mark.filterwarnings("ignore:Only jaxmodels")
@pytest.mark.parametrize(
    "options",
    [{"dtype": "bfloat16"}, {"quantize": "int8", "dtype": "float16"}, {"quantize": "int4"}],
)
def test_it_writes_the_bytes_that_load_and_save_do(options, base, tmp_path):
    jm.export(base, tmp_path / "exported", max_shard_size="50KB", calibration=False, **options)
    jm.save(jm.load(base, **options), tmp_path / "saved", max_shard_size="50KB")
    assert_same_folders(tmp_path / "exported", tmp_path / "saved", atol=0)
    jm.export(tmp_path / "saved", tmp_path / "saved", max_shard_size="50KB")  # in place
    assert_same_folders(tmp_path / "exported", tmp_path / "saved", atol=0)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        slow("llama", {"use_dora": True, "modules_to_save": ["lm_head"]}),
        exhaustive("llama", {"rank_pattern": {"q_proj": 3}}),
        exhaustive("gpt2", {"fan_in_fan_out": True}),
    ],
)
def test_an_adapter_is_merged_as_merge_lora_and_peft_do(family, options, tmp_path):
    reference = build(family, tie_word_embeddings=True, n_inner=50)
    reference.save_pretrained(tmp_path / "base")
    adapted = adapter_on(reference, tmp_path / "base", tmp_path / "adapter", **options)
    jm.export(tmp_path / "adapter", tmp_path / "exported")
    jm.save(jm.merge_lora(jm.load(tmp_path / "adapter")), tmp_path / "saved")
    assert_same_folders(tmp_path / "exported", tmp_path / "saved", atol=1e-6)
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "exported")
    assert_close(run(merged, IDS).logits, run(adapted, IDS).logits)


def test_an_adapter_on_nf4_is_merged_into_the_decoded_weights_and_then_quantized(tmp_path):
    decoded = write(tmp_path / "base", llama(), nf4())
    adapted = adapter_on(decoded, tmp_path / "base", tmp_path / "adapter")
    jm.export(tmp_path / "adapter", tmp_path / "plain")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "plain")
    assert_close(run(merged, IDS).logits, run(adapted, IDS).logits)
    jm.export(tmp_path / "adapter", tmp_path / "small", quantize="int8")
    expected = jm.load(tmp_path / "plain", quantize="int8").state_dict()
    np.testing.assert_equal(jm.load(tmp_path / "small").state_dict(), expected)


def test_the_command_copies_the_bases_tokenizer_and_side_files(base, tmp_path, capsys):
    byte_tokenizer().save_pretrained(base)
    (base / "generation_config.json").write_text('{"top_k": 3}')
    jm.save_lora(jm.add_lora(jm.load(base)), tmp_path / "adapter", base_model=base)
    main(["export", str(tmp_path / "adapter"), "-o", str(tmp_path / "out"), "--dtype=float16"])
    assert capsys.readouterr().out == ""
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        assert (tmp_path / "out" / name).read_bytes() == (base / name).read_bytes()
    model = jm.load(tmp_path / "out")
    assert (model.dtype, dict(model.generation_config)) == ("float16", {"top_k": 3})


@pytest.mark.parametrize("error", [OSError("No space left"), KeyboardInterrupt()])
def test_a_failure_leaves_no_half_of_a_folder(error, base, tmp_path, monkeypatch):
    before, read = contents(base), writing.row_reader
    for target in (base, tmp_path / "new"):
        monkeypatch.setattr(writing, "row_reader", failing(read, 5, error))
        with pytest.raises((jm.JaxModelsError, KeyboardInterrupt)):
            jm.export(base, target, dtype="bfloat16", max_shard_size="50KB")
    assert contents(base) == before
    assert not (tmp_path / "new").exists()


def test_mistakes_are_named_and_write_nothing(base, tmp_path):
    decoded = write(tmp_path / "fp8", llama(), fp8("channel"))
    with warnings.catch_warnings(action="ignore"):
        adapter_on(decoded, tmp_path / "fp8", tmp_path / "adapter")
    out = tmp_path / "out"
    for source, folder, options, message in [
        (llama(), out, {}, "use jm.save"),
        (base, base / "config.json", {}, "is a file"),
        (base, out, {"quantize": "int3"}, "choose from int8, int4, w4a16"),
        (base, out, {"dtype": "int8"}, "choose from float32"),
        (base, out, {"max_shard_size": "big"}, "max_shard_size"),
        (tmp_path / "fp8", out, {"quantize": "int4"}, "already quantized, to fp8"),
        (tmp_path / "adapter", out, {}, "quantizes its activations"),
    ]:
        with pytest.raises(jm.JaxModelsError, match=message):
            jm.export(source, folder, **options)
    assert not out.exists()
