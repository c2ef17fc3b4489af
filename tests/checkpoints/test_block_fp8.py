"""FP8 in blocks, as the largest models are published, for every family that has experts."""

import json
import re
import warnings
import zlib

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import jaxmodels as jm
from jaxmodels.quantization.quantize import schemes_of
from tests.checkpoints.quantized_files import fp8
from tests.common import assert_close, edit_json, mesh, token_ids
from tests.marks import exhaustive, slow
from tests.models.test_families import LANGUAGE_MODELS, build, class_of, has_experts
from tests.references import run

IDS = token_ids(2, 8)
LATENT = "deepseek_v3", "DeepseekV3ForCausalLM"
# Those whose files hold each expert by itself, as all in FP8 do.
MIXTURES = [
    key
    for key in LANGUAGE_MODELS
    if has_experts(key) and not class_of(key).checkpoint_names.stacked
]
_PROJECTION = re.compile(r".*\.layers\.\d+\..*(_proj(_with_mqa|_qkvz?|_z)?|\.w\d)\.weight")


def write_fp8(folder, reference, block, **settings):
    """Save `reference` in FP8. Returns a copy with the decoded weights."""
    reference.save_pretrained(folder)
    packer, config = fp8(block)
    stored, decoded = {}, load_file(folder / "model.safetensors")
    for name, tensor in decoded.items():
        if not _PROJECTION.fullmatch(name):
            stored[name] = tensor
            continue
        own, values = packer(np.random.default_rng(zlib.crc32(name.encode())), (*tensor.shape,))
        stored[name] = torch.tensor(np.float32(own["weight"])).to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"] = torch.tensor(own["weight_scale_inv"])
        decoded[name] = torch.tensor(values)
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    matrices = [name for name, x in stored.items() if x.ndim == 2 and x.itemsize > 1]
    plain = [name.removesuffix(".weight") for name in matrices if name.endswith(".weight")]
    config |= {"fmt": "e4m3", "modules_to_not_convert": plain} | settings
    edit_json(folder / "config.json", quantization_config=config)
    return type(reference).from_pretrained(None, config=reference.config, state_dict=decoded)


def assert_same_files(first, second):
    one, other = (load_file(folder / "model.safetensors") for folder in (first, second))
    assert one.keys() == other.keys()
    for name, tensor in one.items():
        assert tensor.dtype == other[name].dtype
        assert torch.equal(tensor.float(), other[name].float()), name


@pytest.mark.parametrize(
    "key", [(slow if key == LATENT else exhaustive)(key) for key in MIXTURES], ids=lambda k: k[1]
)
def test_it_loads_as_it_is_published_and_saves_the_same_for_transformers(key, tmp_path):
    decoded = write_fp8(tmp_path, build(key), (2, 2))
    with warnings.catch_warnings(action="error"):
        model = jm.load(tmp_path, mesh=mesh(ep=2))
        jm.save(model, tmp_path / "out")
    assert any(".experts." in name for name in schemes_of(model))
    assert schemes_of(jm.load(tmp_path, abstract=True)) == schemes_of(model)
    assert_same_files(tmp_path, tmp_path / "out")
    again = type(decoded).from_pretrained(tmp_path / "out")
    torch.testing.assert_close(again.state_dict(), decoded.state_dict())


@pytest.mark.exhaustive
@pytest.mark.parametrize("key", MIXTURES, ids=lambda key: key[1])
def test_it_verifies_against_its_own_folder(key, tmp_path):
    write_fp8(tmp_path, build(key), (2, 2))
    result = jm.verify(jm.load(tmp_path), tmp_path, IDS[0], max_new_tokens=2)
    assert result.passed, result


def rounding_inputs(size, power_of_two):
    """A mode in which each product by a projection rounds its inputs, an expert's too."""

    def rounded(part):
        scale = part.abs().amax(-1, True) / 448
        scale = 2 ** scale.log2().ceil() if power_of_two else scale
        return (part / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale

    class Rounding(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            is_projection = function is torch.nn.functional.linear and len(args[1]) not in (9, 259)
            if is_projection:  # and not the router or the head
                args = torch.cat([*map(rounded, args[0].split(size, -1))], -1), *args[1:]
            return function(*args, **kwargs or {})

    return Rounding()


@pytest.mark.parametrize("scale_format", [slow("ue8m0"), exhaustive("float")])
def test_blocks_may_overhang_and_inputs_are_rounded_in_a_cache_too(scale_format, tmp_path):
    """As the real latent's projection, these have no whole number of blocks."""
    decoded = write_fp8(tmp_path, build(LATENT), (16, 10), scale_fmt=scale_format)
    decoded.set_experts_implementation("eager")
    with rounding_inputs(10, scale_format == "ue8m0"):
        expected = run(decoded, IDS).logits
    assert (expected - run(decoded, IDS).logits).abs().max() > 0.01
    model = jm.load(tmp_path, mesh=mesh(2))
    assert_close(model(IDS, cache=model.new_cache(*IDS.shape)).logits, expected)

    jm.save(model, tmp_path / "out")
    assert_same_files(tmp_path, tmp_path / "out")
    assert schemes_of(jm.load(tmp_path / "out", abstract=True)) == schemes_of(model)


def test_llama4s_quantized_experts_are_single_as_in_its_published_fp8(tmp_path):
    model = jm.load(build(("llama4_text", "Llama4ForCausalLM")), quantize="int8")
    jm.save(model, tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["quantization_config"]["quant_method"] == "compressed-tensors"
    name = "model.layers.1.feed_forward.experts.4.up_proj.weight_scale"
    assert name in load_file(tmp_path / "model.safetensors")
    expected = model.state_dict()
    for name, weight in jm.load(tmp_path).state_dict().items():
        assert_close(weight, expected[name], atol=1e-7)
