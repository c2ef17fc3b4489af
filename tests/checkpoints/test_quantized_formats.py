"""Other libraries' quantized checkpoints, against the weights that their formats describe."""

import copy
import json
import runpy
import sys
import warnings
from importlib.util import find_spec
from pathlib import Path

import jax
import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

import jaxmodels as jm
from jaxmodels.checkpoints.folder import Folder
from jaxmodels.quantization.quantize import schemes_of
from jaxmodels.sharding.memory import device_bytes
from tests.checkpoints.quantized_files import awq, fp8, gptq, nf4, write
from tests.common import assert_close, edit_json, mesh, token_ids
from tests.marks import exhaustive, slow, sweep
from tests.references import greedy, randomized, run, tiny

IDS = token_ids(2, 7)
# Groups divide these, but not the shares of most meshes, and 7 devices get odd shares.
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 48}
METHODS = {
    "gptq": gptq(),
    "gptq, symmetric": gptq(sym=True, group_size=64),
    "gptq, act-order": gptq(desc_act=True),
    "gptq, 8 bits by channel": gptq(8, -1, checkpoint_format="gptq_v2"),
    "awq": awq(),
    "nf4": nf4(),
    "nf4, plain scales": nf4(nested=False),
    "fp8, tensor": fp8("tensor", "static"),
    "fp8, channel": fp8("channel"),
    "fp8, block": fp8((40, 64)),
}


def llama(**options):
    return tiny(**SIZES | HEADS | options)


def assert_same_weights(model, reference, atol=1e-7):
    expected = reference.state_dict()
    for name, weight in model.state_dict().items():
        assert_close(weight, expected[name], atol=atol)


@pytest.mark.parametrize("name", METHODS)
def test_weights_are_what_the_format_says_on_any_mesh_and_survive_saving(name, tmp_path):
    decoded = write(tmp_path / "in", llama(), METHODS[name])
    with warnings.catch_warnings(action="error"):
        model = jm.load(tmp_path / "in", mesh=mesh(7))
    assert len(schemes_of(model)) == 7
    assert_same_weights(model, decoded)
    with warnings.catch_warnings(action="ignore"):
        jm.save(jm.reshard(model, mesh(2, fsdp=3)), tmp_path / "out")
    again = jm.load(tmp_path / "out")
    assert schemes_of(again) == schemes_of(model)
    assert_same_weights(again, decoded)
    bits = 8 * device_bytes(again.model.layers[0].mlp) / (3 * 64 * 128)
    assert bits < (9.2 if "8" in name else 5.4)
    outline = jm.load(tmp_path / "in", abstract=True)  # from the config alone
    assert device_bytes(outline) == pytest.approx(device_bytes(again), rel=0.03)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        slow("gptq, act-order", (4, 1, 2)),
        slow("awq", (3, 1, 1)),
        exhaustive("gptq", (1, 1, 1)),
        exhaustive("gptq, symmetric", (7, 1, 1)),
        exhaustive("gptq, 8 bits by channel", (6, 1, 1)),
        exhaustive("nf4", (5, 1, 1)),
    ],
)
def test_logits_and_text_are_those_of_the_decoded_weights(name, shape, tmp_path):
    decoded = write(tmp_path, llama(), METHODS[name])
    model = jm.load(tmp_path, mesh=mesh(*shape))
    assert_close(model(IDS).logits, run(decoded, IDS).logits)
    (result,) = jm.Generator(model).generate(IDS[0], max_new_tokens=4)
    assert result.token_ids == greedy(decoded, IDS[0], 4)


@pytest.mark.parametrize(
    ("family", "name"),
    sweep(
        ["gpt2", "gpt_neox", "phi3"],
        ["gptq, act-order", "nf4"],
        quick=[("gpt2", "nf4"), ("gpt_neox", "gptq, act-order"), ("phi3", "gptq, act-order")],
    ),
)
def test_fused_interleaved_and_transposed_files_are_read_and_written(family, name, tmp_path):
    sizes = {"hidden_size": 96, "num_attention_heads": 6, "num_hidden_layers": 2, "vocab_size": 99}
    ids = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0)
    config = transformers.AutoConfig.for_model(family, **sizes | ids)
    reference = randomized(transformers.AutoModelForCausalLM.from_config(config))
    decoded = write(tmp_path / "in", reference, METHODS[name])
    decoded.save_pretrained(tmp_path / "plain")
    model = jm.load(tmp_path / "in", mesh=mesh(4), scan_layers=name == "nf4")
    with pytest.warns(UserWarning, match="Only jaxmodels can read"):
        jm.save(model, tmp_path / "out")
    expected = load_file(tmp_path / "plain" / "model.safetensors")
    for each in (model, jm.load(tmp_path / "out")):
        assert len(schemes_of(each)) >= 12
        for key, weight in each.state_dict().items():
            assert_close(weight, expected[key], atol=1e-7)


@pytest.mark.parametrize("family", ["gpt_neox", slow("gptj")])
def test_awq_divides_an_activation_by_its_stored_scales(family, tmp_path):
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 1, "vocab_size": 256}
    sizes |= {"intermediate_size": 256, "rotary_dim": 8}
    config = transformers.AutoConfig.for_model(family, **sizes)
    decoded = write(
        tmp_path, randomized(transformers.AutoModelForCausalLM.from_config(config)), awq()
    )
    scales = np.random.default_rng(0).uniform(0.2, 3, 256).astype(np.float16)
    ((name, mlp),) = ((n, m) for n, m in decoded.named_modules() if n.endswith(".mlp"))
    mlp.act.register_forward_hook(lambda _, args, output: output / torch.tensor(scales))
    tensors = load_file(tmp_path / "model.safetensors") | {f"{name}.act.scales": scales}
    save_file(tensors, tmp_path / "model.safetensors")
    with warnings.catch_warnings(action="error"):
        model = jm.load(tmp_path, mesh=mesh(2))
    assert_close(model(IDS).logits, run(decoded, IDS).logits)
    assert schemes_of(model).keys() == schemes_of(jm.load(tmp_path, abstract=True)).keys()


def test_nf4_blocks_may_run_across_rows_of_odd_length(tmp_path):
    decoded = write(tmp_path, tiny(num_hidden_layers=1, intermediate_size=51), nf4())
    assert_same_weights(jm.load(tmp_path, mesh=mesh(2)), decoded)


def test_parts_of_a_fused_layer_that_disagree_are_kept_decoded(tmp_path):
    decoded = write(tmp_path, llama(), gptq(desc_act=True, seed=True))
    with pytest.warns(UserWarning, match="qkv_proj.weight are quantized in different ways"):
        model = jm.load(tmp_path)
    assert {name.split(".")[-2] for name in schemes_of(model)} == {"o_proj", "down_proj"}
    assert_same_weights(model, decoded)


def round_inputs(model, group, scale):
    def hook(_, args):
        (x,), size = args, group or args[0].shape[-1]
        parts = x.split(size, -1)
        scales = [scale or part.abs().amax(-1, True) / 448 for part in parts]
        pairs = zip(parts, scales, strict=True)
        fp8 = torch.float8_e4m3fn
        return torch.cat([(x / s).clamp(-448, 448).to(fp8).float() * s for x, s in pairs], -1)

    for name, module in model.named_modules():
        if name.endswith("_proj"):
            module.register_forward_pre_hook(hook)
    return model


@pytest.mark.parametrize(
    ("name", "group", "scale"),
    [
        slow("fp8, block", 64, None),
        slow("fp8, tensor", None, 0.01),
        exhaustive("fp8, channel", 0, 0),
    ],
)
def test_fp8_rounds_each_layers_inputs_as_its_config_says(name, group, scale, tmp_path):
    decoded = write(tmp_path, llama(), METHODS[name])
    unrounded = run(decoded, IDS).logits
    expected = run(round_inputs(decoded, group, scale), IDS).logits
    assert (expected - unrounded).abs().max() > 0.05
    assert_close(jm.load(tmp_path, mesh=mesh(4))(IDS).logits, expected)


def arguments(kind="int", bits=4, strategy="group", **others):
    size = {"group_size": 32} if strategy == "group" else {}
    return {"type": kind, "num_bits": bits, "strategy": strategy} | size | others


COMPRESSED = {
    "w4a16, asymmetric": (arguments(symmetric=False), None),
    "w8a16": (arguments(bits=8, strategy="channel"), None),
    "w8a8, static": (arguments(bits=8, strategy="channel"), arguments("int", 8, "tensor")),
    "fp8, static": (arguments("float", 8, "tensor"), arguments("float", 8, "tensor")),
    "fp8, block": (
        arguments("float", 8, "block", block_structure=[16, 32]),
        arguments("float", 8, dynamic=True),
    ),
}


def compress(folder, reference, weights, inputs):
    """With the library itself, and scales that are drawn in place of calibrated."""
    from compressed_tensors import ModelCompressor, QuantizationConfig
    from compressed_tensors.quantization import apply_quantization_config

    model, generator = copy.deepcopy(reference), torch.Generator().manual_seed(0)
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    config = QuantizationConfig(config_groups={"all": group}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    step = 0.5 / (448 if weights["type"] == "float" else 2 ** (weights["num_bits"] - 1))
    for name, tensor in model.named_parameters():
        if name.endswith("weight_scale"):
            tensor.data = step * (1 + torch.rand(tensor.shape, generator=generator))
        elif name.endswith("input_scale"):
            tensor.data.fill_(0.02)
        elif name.endswith("zero_point"):
            drawn = torch.randint(-3, 4, tensor.shape, generator=generator)
            tensor.data = (drawn * (not weights.get("symmetric", True))).to(tensor.dtype)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(str(folder))


@pytest.mark.parametrize(
    "name", [(slow if i % 2 == 0 else exhaustive)(name) for i, name in enumerate(COMPRESSED)]
)
def test_compressed_tensors_give_transformers_logits_before_and_after_saving(name, tmp_path):
    compress(tmp_path / "in", llama(), *COMPRESSED[name])
    model = jm.load(tmp_path / "in", mesh=mesh(4))
    assert len(schemes_of(model)) == 7
    jm.save(model, tmp_path / "out")
    for folder in ("in", "out"):
        reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / folder)
        if (name, folder) == ("fp8, block", "out"):  # in the format "fp8", which a CPU only decodes
            round_inputs(reference, 32, None)
        assert_close(model(IDS).logits, run(reference, IDS).logits)


@pytest.mark.slow
def test_int8_activations_are_rounded_for_each_token_as_compressed_tensors_does(tmp_path):
    """One layer only. A negative extreme lands on -127.5, where the last bit decides its code."""
    inputs = arguments("int", 8, "token", dynamic=True)
    compress(tmp_path, llama(), arguments(bits=8, strategy="channel"), inputs)
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    run(reference, IDS)  # which decompresses it
    x = np.random.default_rng(0).uniform(-1, 2, (2, 3, 128)).astype(np.float32)
    layer = jm.load(tmp_path, mesh=mesh(4)).model.layers[0].mlp.down_proj
    theirs = reference.model.layers[0].mlp.down_proj
    assert np.abs(run(theirs, x).numpy() - x @ theirs.weight.detach().numpy().T).max() > 0.01
    assert_close(layer(x), run(theirs, x))


def adapter_on(base, base_folder, folder, **options):
    config = peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM", **options)
    adapted = peft.get_peft_model(base, config)
    generator = torch.Generator().manual_seed(0)
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            weight.data = 0.1 * torch.randn(weight.shape, generator=generator)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    edit_json(folder / "adapter_config.json", base_model_name_or_path=str(base_folder))
    return adapted.eval()


@pytest.mark.parametrize("dora", [slow(False), exhaustive(True)])
def test_an_adapter_on_nf4_gives_pefts_logits(dora, tmp_path):
    decoded = write(tmp_path / "base", llama(), nf4())
    adapted = adapter_on(decoded, tmp_path / "base", tmp_path / "adapter", use_dora=dora)
    model = jm.load(tmp_path / "adapter", mesh=mesh(3, fsdp=2))
    assert len(schemes_of(model)) == 7
    assert_close(model(IDS).logits, run(adapted, IDS).logits)


def library_file(package, path):
    """One file of a package that needs CUDA to be imported. `pip install --no-deps` it."""
    if (spec := find_spec(package)) is None:
        pytest.skip(f"{package} isn't installed")
    return runpy.run_path(str(Path(spec.origin).parent / path))


@pytest.mark.exhaustive
@pytest.mark.parametrize("bits", [4, 8])
def test_gptq_is_read_as_autogptq_reads_it(bits, tmp_path):
    linear = library_file("auto_gptq", "nn_modules/qlinear/qlinear_cuda.py")["QuantLinear"]
    write(tmp_path, llama(), gptq(bits, desc_act=True, lowest_zero=1))
    stored, name = load_file(tmp_path / "model.safetensors"), "model.layers.0.mlp.down_proj."
    layer = linear(bits, 32, 128, 64, False, weight_dtype=torch.float32)
    layer.load_state_dict({key: torch.tensor(stored[name + key]) for key in layer.state_dict()})
    assert_close(jm.load(tmp_path).state_dict()[name + "weight"], layer(torch.eye(128)).T, atol=0)


@pytest.mark.exhaustive
def test_awq_is_read_as_autoawq_reads_it(tmp_path):
    dequantize = library_file("awq", "utils/packing_utils.py")["dequantize_gemm"]
    write(tmp_path, llama(), awq())
    stored, name = load_file(tmp_path / "model.safetensors"), "model.layers.0.mlp.down_proj."
    codes, zeros, scales = (torch.tensor(stored[name + k]) for k in ("qweight", "qzeros", "scales"))
    expected = dequantize(codes, zeros, scales.float(), 4, 32).T
    assert_close(jm.load(tmp_path).state_dict()[name + "weight"], expected, atol=0)


@pytest.mark.exhaustive
def test_fp8_blocks_are_read_as_transformers_reads_them(tmp_path):
    write(tmp_path, llama(), fp8((16, 32)))
    config = transformers.FineGrainedFP8Config(dequantize=True)
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=config
    )
    assert_same_weights(jm.load(tmp_path), reference, atol=0)


@pytest.mark.exhaustive
@pytest.mark.parametrize("nested", [True, False])
def test_qlora_gives_the_logits_of_peft_with_bitsandbytes(nested, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "kernels", None)  # with it, importing would download code
        pytest.importorskip("bitsandbytes")
    llama(hidden_size=192).save_pretrained(tmp_path / "plain")
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=nested
    )
    load = transformers.AutoModelForCausalLM.from_pretrained
    load(tmp_path / "plain", quantization_config=config).save_pretrained(tmp_path / "base")
    adapted = adapter_on(load(tmp_path / "base"), tmp_path / "base", tmp_path / "adapter")
    for module in adapted.modules():  # its kernel for this CPU would compute in bfloat16
        module.support_avx512bf16_for_cpu = False
    model = jm.load(tmp_path / "adapter", mesh=mesh(3))
    assert_close(model(IDS).logits, run(adapted, IDS).logits)


def compressed(weights=None, **entries):
    group = {"targets": ["Linear"], "weights": weights or arguments()}
    group |= {key: entries.pop(key) for key in list(entries) if key.endswith("activations")}
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    return config | {"config_groups": {"all": group}} | entries


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "hqq"}, "'hqq' isn't supported; choose from awq"),
        ("gptq", "must be a JSON object"),
        (gptq(bits=3)[1], "bits=3 isn't supported, only 4 or 8"),
        (gptq(checkpoint_format="marlin")[1], "checkpoint_format='marlin'"),
        (gptq(dynamic={"+:.*": {"bits": 8}})[1], "dynamic"),
        (gptq(group_size="32")[1], "group_size must be"),
        (awq()[1] | {"version": "gemv"}, "version='gemv'"),
        (nf4()[1] | {"bnb_4bit_quant_type": "fp4"}, "'fp4'"),
        ({"load_in_8bit": True}, "LLM.int8"),
        (fp8("tensor")[1] | {"scale_fmt": "ue8m0"}, "ue8m0"),
        (compressed(arguments("float"), format="nvfp4-pack-quantized"), "(?s)nvfp4.*4-bit float"),
        (fp8((1, 32))[1], "MXFP8"),
        ({"quant_method": "mxfp8"}, "'mxfp8' isn't supported"),
        (compressed(arguments("float", 8) | {"scale_dtype": "torch.uint8"}), "uint8, as MXFP8"),
        ({"quant_algo": "NVFP4"}, "'modelopt' isn't supported"),
        (compressed(kv_cache_scheme=arguments()), "kv_cache_scheme"),
        (compressed(transform_config={"config_groups": {}}), "transform_config"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config"),
        (compressed(output_activations=arguments()), "output_activations"),
        (compressed(input_activations=arguments(bits=8, symmetric=False)), "ions, symmetric=False"),
        (compressed(input_activations={"dynamic": True}), "activations, strategy='tensor'"),
        (compressed(jaxmodels_version=2), "jaxmodels_version=2"),
    ],
)
def test_other_variants_are_refused_by_name_before_any_download(config, message, monkeypatch):
    def fetch(self, file, kind=dict):
        assert file == "config.json"
        return llama().config.to_dict() | {"quantization_config": config}

    on_hub = Folder("a/b", frozenset({"config.json", "model.safetensors"}), None)
    monkeypatch.setattr(Folder, "find", lambda *args: on_hub)
    monkeypatch.setattr(Folder, "json", fetch)
    monkeypatch.setattr(Folder, "has", lambda self, file: file in self.files)
    monkeypatch.setattr(Folder, "path", lambda *args: pytest.fail("It downloads."))
    with pytest.raises(jm.JaxModelsError, match=message):
        jm.load("a/b")


def test_tensors_that_contradict_the_config_are_all_named(tmp_path):
    write(tmp_path, llama(), gptq(desc_act=True))
    with pytest.raises(jm.JaxModelsError, match="already quantized, to int4"):
        jm.load(tmp_path, quantize="int8")
    tensors, block = load_file(tmp_path / "model.safetensors"), "model.layers.0."
    del tensors[block + "mlp.up_proj.qzeros"]
    tensors[block + "mlp.down_proj.g_idx"] += 1
    tensors[block + "self_attn.o_proj.scales"] = np.ones((1, 64), np.float16)
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(jm.JaxModelsError) as caught:
        jm.load(tmp_path)
    assert sorted(caught.value.problems) == [
        block + "mlp.down_proj.g_idx names a group that has no scale",
        block + "mlp.up_proj.qzeros is missing",
        block
        + "self_attn.o_proj.scales has shape (1, 64), but quantization_config implies (6, 64)",
    ]


def test_the_memory_check_and_a_plan_see_the_compact_size(tmp_path, monkeypatch):
    write(tmp_path, llama(num_hidden_layers=3), awq())
    held = sum(x.nbytes for x in jax.tree.leaves(jm.load(tmp_path)))
    entries = json.loads((tmp_path / "config.json").read_text())
    assert held < 0.3 * 4 * llama(num_hidden_layers=3).num_parameters()
    monkeypatch.setattr("jaxmodels.checkpoints.memory_check.free_memory", lambda *_, **__: held)
    model = jm.load(tmp_path)
    for source in (tmp_path, tmp_path / "config.json", model):
        assert jm.plan(source, dtype=entries["dtype"]).weights == held
    held -= 1
    with pytest.raises(jm.JaxModelsError, match="doesn't fit: in int4"):
        jm.load(tmp_path)
