"""Calibrated export, against GPTQ as its paper has it, and against transformers' predictions."""

import numpy as np
import pytest
import torch
import transformers

import jaxmodels as jm
from jaxmodels.checkpoints import memory_check
from jaxmodels.cli import main
from jaxmodels.exporting.calibration import _embedded
from jaxmodels.exporting.recording import record
from jaxmodels.quantization.calibrated import InputMoments, calibrated
from jaxmodels.quantization.quantize import schemes_of
from jaxmodels.quantization.rounding import INT4
from jaxmodels.quantization.tensor import QuantizedTensor
from tests.common import assert_close, byte_tokenizer, edit_json, mesh, token_ids
from tests.marks import exhaustive, slow
from tests.references import build, build_bert, run

pytestmark = pytest.mark.filterwarnings("ignore:Only jaxmodels")
SIZES = {"hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 4, "head_dim": 8}
SIZES |= {"num_key_value_heads": 1, "vocab_size": 259, "max_position_embeddings": 64}
TEXTS = [f"Ferry {number} leaves the north pier at seven." for number in range(60)]


def saved(folder, family="llama", **options):
    reference = build(family, **SIZES | options)
    reference.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return reference


def divergence(reference, model, ids):
    expected = run(reference, ids).logits.log_softmax(-1)
    found = torch.tensor(np.asarray(model(ids).logits)).log_softmax(-1)
    return float((expected.exp() * (expected - found)).sum(-1).mean())


def test_the_codes_are_those_of_gptq_in_the_order_of_the_inputs_sizes():
    rng = np.random.default_rng(0)
    weight = np.float32(rng.normal(size=(9, 161)))
    x = rng.normal(size=(900, 161)) @ (np.eye(161) + 0.2 * rng.normal(size=(161, 161)))
    moments = InputMoments(np.float32(x.T @ x), len(x))
    (arrays,), _ = calibrated([weight], INT4, moments)
    found = QuantizedTensor.of(weight.shape, INT4, arrays.copy).read()

    # Optimal brain quantization, with the inverse of what remains of the Hessian at each step.
    hessian = np.float64(moments.shrunk())
    left, expected = list(np.argsort(-np.diag(hessian))), np.float64(weight)
    while left:
        inverse = np.linalg.inv(hessian[np.ix_(left, left)])
        steps = np.float64(arrays["scales"][:, left[0] // 32])
        error = expected[:, left[0]] - np.rint(expected[:, left[0]] / steps).clip(-8, 7) * steps
        expected[:, left] -= np.outer(error, inverse[0] / inverse[0, 0])
        left.pop(0)
    assert_close(found, expected, 1e-6)


@pytest.mark.slow
def test_the_moments_are_of_what_each_layer_and_expert_of_transformers_is_given():
    reference = build("mixtral", **SIZES, num_local_experts=3)
    given, ids = {}, token_ids(2, 4, 50)
    theirs = reference.model.layers[0]
    theirs.self_attn.o_proj.register_forward_pre_hook(lambda _, args: given.update(mixed=args[0]))
    theirs.mlp.experts.register_forward_pre_hook(lambda _, args: given.update(routed=args))
    run(reference, ids.reshape(8, 50))

    model = jm.load(reference)
    moments = dict(record(model.model.layers[0], 0, [_embedded(model, each) for each in ids]))
    rows = given["mixed"].flatten(0, 1)
    np.testing.assert_allclose(
        moments["self_attn.o_proj.weight", ()].products, rows.T @ rows, rtol=1e-4, atol=1e-3
    )
    x, chosen, gates = given["routed"]
    tokens, ranks = torch.where(chosen == 2)
    gate, up = (x[tokens] @ theirs.mlp.experts.gate_up_proj[2].detach().T).chunk(2, dim=1)
    rows = torch.nn.functional.silu(gate) * up * gates[tokens, ranks, None]
    (found,) = (m for (path, index), m in moments.items() if "down" in path and index == (2,))
    assert found.tokens == len(tokens)
    np.testing.assert_allclose(found.products, rows.T @ rows, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(
    ("family", "kind", "options"),
    [
        slow("llama", "w4a16", {}),
        exhaustive("llama", "int4", {"tie_word_embeddings": True}),
        # Every token takes all the experts, or a router's near ties would decide the measure.
        exhaustive("mixtral", "int4", {"num_local_experts": 3, "num_experts_per_tok": 3}),
        exhaustive("gpt2", "int4", {}),
        exhaustive("gptj", "w4a16", {"rotary_dim": 8, "head_dim": 16}),
        exhaustive("lfm2", "int4", {"full_attn_idxs": [1]}),
    ],
)
def test_a_given_text_is_predicted_better_than_after_rounding(family, kind, options, tmp_path):
    reference = saved(base := tmp_path / "base", family, **options)
    (file := tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    out = tmp_path / "out"
    main(["export", str(base), "-o", str(out), f"--quantize={kind}", f"--calibration={file}"])
    ids = np.array([byte_tokenizer().encode("Ferry 731 leaves the north pier at seven.")])
    model, rounded = jm.load(out), jm.load(base, quantize=kind)
    assert divergence(reference, model, ids) < 0.5 * divergence(reference, rounded, ids)
    if kind == "w4a16":
        opened = transformers.AutoModelForCausalLM.from_pretrained(out)
        assert_close(model(ids).logits, run(opened, ids).logits)


@pytest.mark.slow
def test_by_default_the_model_writes_the_text_and_what_harms_most_gets_eight_bits(tmp_path):
    reference = saved(base := tmp_path / "base", eos_token_id=list(range(100)))
    with torch.no_grad():  # attention then decides the result, and the feed-forward hardly counts
        for layer in reference.model.layers:
            layer.mlp.down_proj.weight *= 0.01
    reference.generation_config.bad_words_ids = [[5]]  # which the engine would refuse
    reference.save_pretrained(base)
    jm.export(base, out := tmp_path / "out", quantize="int4", dtype="float16")
    assert jm.load(out, abstract=True).dtype == "float16"
    assert not [path for path in tmp_path.rglob("*") if "calibration-" in path.name]

    model, rounded = jm.load(out, dtype="float32"), jm.load(base, quantize="int4")
    wide = {name for name, s in schemes_of(model).items() if s.bits == 8 and "layers" in name}
    assert wide
    assert all("self_attn" in name for name in wide)
    ids = token_ids(4, 64, vocab_size=259)
    assert divergence(reference, model, ids) < 0.7 * divergence(reference, rounded, ids)
    stacked = jm.load(out, mesh=mesh(pp=2), quantize="int4", dtype="float32")
    np.testing.assert_equal(stacked.state_dict(), model.state_dict())


def test_an_embedder_whose_config_names_a_head_that_it_lacks_is_only_rounded(tmp_path):
    build(head=False, **SIZES).save_pretrained(base := tmp_path / "base")
    edit_json(base / "config.json", architectures=["LlamaForCausalLM"])
    (base / "modules.json").write_text("[]")
    jm.export(base, tmp_path / "out", quantize="w4a16")
    expected = jm.load(base, quantize="w4a16").state_dict()
    np.testing.assert_equal(jm.load(tmp_path / "out").state_dict(), expected)


def test_mistakes_are_named_and_write_nothing(tmp_path, monkeypatch):
    saved(base := tmp_path / "base")
    build_bert().save_pretrained(tmp_path / "bert")
    for source, quantize, calibration, message in [
        (base, "int8", TEXTS, "only int4 and w4a16"),
        (base, None, True, "only int4 and w4a16"),
        (tmp_path / "bert", "int4", TEXTS, "isn't a language model"),
        (base, "int4", "texts.txt", "must be a list of texts"),
        (base, "int4", [{"text": "a"}], "text 1 must be a string"),
        (base, "int4", ["Too short"], "at least 252 tokens"),
    ]:
        with pytest.raises(jm.JaxModelsError, match=message):
            jm.export(source, tmp_path / "out", quantize=quantize, calibration=calibration)
    monkeypatch.setattr(memory_check, "free_memory", lambda *_, **__: 1000)
    with pytest.raises(jm.JaxModelsError, match=r"write its own.*doesn.t fit"):
        jm.export(base, tmp_path / "out", quantize="int4")
    monkeypatch.setattr("jaxmodels.exporting.calibration.free_memory", lambda *_, **__: 1000)
    with pytest.raises(jm.JaxModelsError, match="holds a block in float32"):
        jm.export(base, tmp_path / "out", quantize="int4", calibration=TEXTS)
    assert not (tmp_path / "out").exists()
