"""T5, mT5, BART and Whisper beside transformers: calls, caches, files, training and plans."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import peft
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

import jaxmodels as jm
from jaxmodels.layers.relative_bias import _bucket
from tests.common import assert_close, edit_json, mesh
from tests.encoder_decoders import CONFIGS, batch, build, generated, sources, tiny
from tests.marks import exhaustive, slow, sweep
from tests.references import run

MESHES = {
    "one": {},
    "tp4": {"tp": 4, "dp": 2},
    "fsdp": {"fsdp": 2, "tp": 2},
    "cp": {"cp": 2, "tp": 2},
    "pp": {"pp": 2, "dp": 2},
}


def load(family, where="one", head="ForConditionalGeneration", **options):
    on = mesh(**MESHES[where]) if MESHES[where] else None
    return jm.load(tiny(family, head), mesh=on, progress=False, **options)


def labelled(family):
    inputs = batch(family, rows=4)
    labels = inputs.pop("decoder_input_ids")
    labels[1, 9:] = -100
    return inputs | {"labels": labels}


@pytest.mark.parametrize(
    ("family", "where", "scan_layers"),
    sweep(
        CONFIGS,
        MESHES,
        [False, True],
        quick=[("t5", "tp4", False), ("whisper", "one", True)],
        slow=[("flan", "pp", False), ("mt5", "cp", True), ("bart", "fsdp", False)],
    ),
)
def test_every_output_is_transformers(family, where, scan_layers):
    inputs, wanted = batch(family), {"output_hidden_states": True, "output_attentions": True}
    model = load(family, where, scan_layers=scan_layers)
    actual, expected = model(**inputs, **wanted), run(tiny(family), **inputs, **wanted)
    assert_close(actual.logits, expected.logits)
    assert_close(model(**inputs).logits, expected.logits)
    for part in ("hidden_states", "attentions"):
        for name in (f"encoder_{part}", f"decoder_{part}"):
            assert_close(np.stack(getattr(actual, name)), torch.stack(getattr(expected, name)))
    assert_close(np.stack(actual.cross_attentions), torch.stack(expected.cross_attentions))


@pytest.mark.parametrize(("buckets", "farthest"), [(32, 128), (16, 128), (8, 32), (64, 256)])
def test_distances_fall_in_transformers_buckets(buckets, farthest):
    distances = np.arange(2 * farthest)
    bucket_of = transformers.models.t5.modeling_t5.T5Attention._relative_position_bucket
    expected = bucket_of(-torch.tensor(distances), False, buckets, farthest)
    assert _bucket(distances, buckets, farthest).tolist() == expected.tolist()


@pytest.mark.parametrize("family", [slow("t5"), slow("bart")])
def test_padding_on_the_left_changes_nothing(family):
    inputs = batch(family, rows=2)
    expected = run(tiny(family), **inputs).logits
    for name in ("input_ids", "attention_mask"):
        inputs[name][1] = np.roll(inputs[name][1], 23)
    assert_close(load(family)(**inputs).logits, expected)


@pytest.mark.parametrize(
    ("family", "where", "scan_layers"),
    [slow("t5", "pp", True), slow("bart", "tp4", False), exhaustive("whisper", "cp", True)],
)
def test_a_cache_keeps_the_source(family, where, scan_layers):
    model, inputs = load(family, where, scan_layers=scan_layers), batch(family)
    expected = run(tiny(family), **inputs).logits
    target = inputs.pop("decoder_input_ids")
    first = model(**inputs, decoder_input_ids=target[:, :20], cache=model.new_cache(3, 26))
    second = model(decoder_input_ids=target[:, 20:26], cache=first.cache)
    third = model(decoder_input_ids=target[:, 26:], cache=second.cache.grown(40))
    assert_close(np.hstack([first.logits, second.logits, third.logits]), expected)


@pytest.mark.parametrize("family", [slow("flan"), exhaustive("whisper")])
def test_decoding_within_a_users_jit(family):
    model, source = load(family), sources(family, 2, 11)

    @jax.jit
    def generate(model, source):
        def step(state, _):
            return jm.decode_step(model, state), state.token

        return jax.lax.scan(step, jm.prefill(model, source, model.new_cache(2, 9)), length=8)[1].T

    expected = [
        generated(tiny(family), row, max_new_tokens=8, eos_token_id=None)[0][0] for row in source
    ]
    assert generate(model, source).tolist() == expected


@pytest.mark.parametrize(
    ("family", "head"),
    [
        ("flan", "ForConditionalGeneration"),
        *(slow(family, "ForConditionalGeneration") for family in ("t5", "mt5", "bart", "whisper")),
        *(slow(family, "Model") for family in ("t5", "bart", "whisper")),
    ],
)
def test_files_go_both_ways(family, head, tmp_path):
    reference, inputs = tiny(family, head), batch(family)
    reference.save_pretrained(tmp_path / "theirs")
    jm.save(jm.load(tmp_path / "theirs", mesh=mesh(tp=2), progress=False), tmp_path / "ours")
    again, report = type(reference).from_pretrained(tmp_path / "ours", output_loading_info=True)
    assert not any(report.values())
    assert torch.equal(
        run(again, **inputs)[0],
        run(type(reference).from_pretrained(tmp_path / "theirs"), **inputs)[0],
    )
    ours, theirs = (load_file(tmp_path / name / "model.safetensors") for name in ("ours", "theirs"))
    assert ours.keys() == theirs.keys() - {"final_logits_bias"}


def test_a_stray_depth_in_the_config_is_the_encoders():
    """As in the distilled checkpoints, whose decoders are shallower."""
    entries = {
        "model_type": "bart",
        "num_hidden_layers": 5,
        "encoder_layers": 7,
        "decoder_layers": 2,
    }
    ours, theirs = jm.BartConfig.from_dict(entries), transformers.BartConfig.from_dict(entries)
    assert (ours.encoder_layers, ours.num_hidden_layers) == (theirs.encoder_layers, 2)
    assert len(ours.labels) == theirs.num_labels


@pytest.mark.parametrize(
    ("name", "message"),
    [("model.encoder.embed_tokens.weight", "differ"), ("final_logits_bias", "isn't used")],
)
def test_tensors_that_would_change_the_result_are_refused(name, message, tmp_path):
    tiny("bart").save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors[name] = 1 + tensors.get(name, tensors["model.shared.weight"])
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(jm.JaxModelsError, match=message):
        jm.load(tmp_path, progress=False)


@pytest.mark.slow
def test_t5_in_float16_has_room_for_its_large_activations():
    reference, inputs = build("flan"), batch("flan")
    with torch.no_grad():
        layer = reference.encoder.block[1].layer[1].DenseReluDense
        layer.wi_1.weight *= 1000
        layer.wo.weight *= 1000
    expected = run(reference, **inputs, output_hidden_states=True)
    assert expected.encoder_hidden_states[2].abs().max() > 2**16
    logits = jm.load(reference, dtype="float16", progress=False)(**inputs).logits
    assert_close(logits, expected.logits, atol=0.05)


@pytest.mark.slow
def test_barts_classifier_reads_the_last_eos():
    reference, inputs = tiny("bart", "ForSequenceClassification"), batch("bart")
    del inputs["decoder_input_ids"]
    model = load("bart", "tp4", "ForSequenceClassification")
    with pytest.raises(jm.JaxModelsError, match="EOS"):
        model(**inputs)
    inputs["input_ids"][:, 3] = 2
    inputs["input_ids"][range(3), inputs["attention_mask"].sum(1) - 1] = 2
    assert_close(model(**inputs).logits, run(reference, **inputs).logits)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model([[4, 5]]), "needs decoder_input_ids"),
        (lambda model: model(decoder_input_ids=[[0]]), "needs its encoder's output"),
        (lambda model: model([[4]], decoder_input_ids=[[0], [0]]), "one target"),
        (lambda model: model([[4]], labels=[[4]]), "no argument labels"),
        (lambda model: model(np.ones((1, 4097), int), decoder_input_ids=[[0]]), "at most 4096"),
        (lambda model: jm.embed(model, None, "a"), "encoder-decoder"),
        (lambda model: jm.Generator(model, assistant_model=model), "assistant_model"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(jm.JaxModelsError, match=message):
        call(load("t5"))


@pytest.mark.parametrize(
    ("family", "where"), [slow("flan", "fsdp"), slow("bart", "pp"), slow("whisper", "tp4")]
)
def test_a_training_step_has_transformers_loss_and_gradients(family, where):
    reference, inputs = build(family), labelled(family)
    loss = reference(**{name: torch.tensor(array) for name, array in inputs.items()}).loss
    loss.backward()
    model = load(family, where)
    before = model.state_dict()
    state, metrics = jm.train_step(
        jm.TrainState.create(model, optax.sgd(1.0)), inputs, accumulate=2
    )
    assert_close(metrics["loss"], loss.item())
    after = state.model.state_dict()
    for name, weight in reference.named_parameters():
        assert_close(
            before[name] - after[name], 0 * before[name] if weight.grad is None else weight.grad
        )


@pytest.mark.slow
def test_dropout_is_the_same_on_any_mesh_and_layerdrop_is_refused():
    reference, inputs, key = build("t5", dropout_rate=0.3), batch("t5"), jax.random.key(0)
    plain, split = (jm.load(reference, mesh=on, progress=False) for on in (None, mesh(tp=2, dp=2)))
    dropped = plain(**inputs, dropout_key=key).logits
    assert_close(split(**inputs, dropout_key=key).logits, dropped)
    assert jnp.abs(dropped - plain(**inputs).logits).max() > 0.01
    model = jm.load(build("bart", encoder_layerdrop=0.1), progress=False)
    with pytest.raises(jm.JaxModelsError, match="encoder_layerdrop"):
        jm.train_step(jm.TrainState.create(model, optax.sgd(1.0)), labelled("bart"))


@pytest.mark.parametrize("family", [slow("flan"), slow("whisper"), exhaustive("bart")])
def test_lora_goes_to_peft_and_back(family, tmp_path):
    model = jm.add_lora(load(family), rank=2)
    state = jm.TrainState.create(model, optax.sgd(2.0), train="lora")
    trained = jm.train_step(state, labelled(family))[0].model
    tiny(family).save_pretrained(tmp_path / "base")
    jm.save_lora(trained, tmp_path / "lora", base_model=tmp_path / "base")
    theirs, inputs = peft.PeftModel.from_pretrained(build(family), tmp_path / "lora"), batch(family)
    expected = run(theirs.base_model, **inputs).logits
    assert (expected - run(tiny(family), **inputs).logits).abs().max() > 0.01
    assert_close(jm.load(tmp_path / "lora", progress=False)(**inputs).logits, expected)


@pytest.mark.parametrize(
    ("family", "head", "quantize"),
    [
        slow("flan", "ForConditionalGeneration", "int8"),
        slow("whisper", "ForConditionalGeneration", None),
        slow("bart", "ForSequenceClassification", None),
        exhaustive("bart", "ForConditionalGeneration", "int8"),
        exhaustive("t5", "Model", None),
    ],
)
def test_verify_passes_and_finds_a_wrong_encoder_layer(family, head, quantize):
    model = jm.load(tiny(family, head), mesh=mesh(tp=2), quantize=quantize, progress=False)
    ids = list(range(4, 44))
    assert jm.verify(model, tiny(family, head), ids, max_new_tokens=4).passed
    if quantize is None:
        other = build(family, head)
        blocks = other.get_encoder()
        with torch.no_grad():
            next(
                getattr(blocks, "layers", None or getattr(blocks, "block", None))[1].parameters()
            ).mul_(2)
        assert jm.verify(model, other, ids, max_new_tokens=4).first_divergence == "encoder.layers.1"


@pytest.mark.slow
@pytest.mark.parametrize("family", ["flan", "whisper"])
def test_a_quantized_export_holds_what_loading_rounds(family, tmp_path):
    sizes = (
        {"d_model": 96, "d_ff": 64, "d_kv": 32}
        if family == "flan"
        else {"d_model": 96, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
    )
    build(family, **sizes).save_pretrained(tmp_path / "base")
    jm.export(tmp_path / "base", tmp_path / "w4a16", quantize="w4a16", progress=False)
    assert "quantization_config" in json.loads((tmp_path / "w4a16/config.json").read_text())
    rounded = jm.load(tmp_path / "base", quantize="w4a16", progress=False).state_dict()
    for name, weight in jm.load(tmp_path / "w4a16", progress=False).state_dict().items():
        assert np.array_equal(weight, rounded[name])


@pytest.mark.parametrize("family", ["bart", slow("whisper")])
def test_a_plan_counts_both_halves(family, tmp_path):
    reference = tiny(family)
    reference.save_pretrained(tmp_path)
    plan = jm.plan(tmp_path, batch_size=2, sequence_length=32)
    assert plan.weights == 4 * reference.num_parameters()
    source = 21 if family == "whisper" else 32
    assert plan.cache == 2 * (32 + source) * 2 * 2 * 24 * 4  # rows, tokens, layers, keys and values

    shallow = jm.plan(tmp_path, train="all", sequence_length=32, tp=2, hardware=None)
    edit_json(tmp_path / "config.json", encoder_layers=6)
    deep = jm.plan(tmp_path, train="all", sequence_length=32, tp=2)
    assert deep.activations > shallow.activations
    assert deep.communication > shallow.communication
