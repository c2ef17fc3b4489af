"""The contract of a model that chats about images, on meshes that divide nothing.

A new family is tested by a row in tests/image_references.py. By default each takes the first four
tests, and they take turns at the others. `--exhaustive` runs every test on every family. Expected
values come from transformers' whole passes over single chats.
"""

import base64
import io
import json
from functools import cache

import jax
import numpy as np
import optax
import peft
import pytest
import torch
import transformers
from flax import nnx
from PIL import Image

import jaxmodels as jm
from jaxmodels.engine.schedule import StepShapes
from jaxmodels.modeling.image_text import ImageTextModel
from jaxmodels.modeling.registry import registered
from jaxmodels.sharding.memory import device_bytes
from tests.checkpoints.quantized_files import fp8, write
from tests.common import assert_close, mesh
from tests.engine.common import answers
from tests.image_references import FAMILIES, FIRST_SPECIAL
from tests.marks import exhaustive
from tests.references import randomized, read_by_transformers
from tests.serving.servers import serving
from tests.smolvlm_reference import SQUARE, TALL, WIDE, assistant, picture, user

CHATS = [
    [user(WIDE, "What?"), assistant("A cat"), user("And", TALL, "?"), assistant("A dog")],
    [user("Hi"), assistant("Hello")],
    [user(SQUARE, "Describe this image."), assistant("Red")],
]
MESHES = [{"tp": 4, "dp": 2}, {"pp": 2, "tp": 2}, {"cp": 2, "tp": 2}, {"fsdp": 3, "tp": 2}]


def families(turn=None):
    """By default all, or the one whose turn it is."""
    chosen = FAMILIES if turn is None else [FAMILIES[turn]]
    cases = [family if family in chosen else exhaustive(family) for family in FAMILIES]
    return pytest.mark.parametrize("family", cases, ids=lambda family: family.model_type)


def on_every_mesh(turn, scans_by_default):
    """Each family on each mesh, and by default on one. On every other, its layers are scanned."""
    params = []
    for index, family in enumerate(FAMILIES):
        has_experts = "num_experts" in family.config["text_config"]
        meshes = MESHES + [{"ep": 2, "tp": 3}] * has_experts
        for number, sizes in enumerate(meshes):
            distance = (number - index - turn) % len(meshes)
            make = pytest.param if distance == 0 else exhaustive
            scan_layers = (distance % 2 == 0) == scans_by_default
            name = "-".join([family.model_type, *sizes, *["scan"] * scan_layers])
            params.append(make(family, sizes, scan_layers, id=name))
    return pytest.mark.parametrize(("family", "sizes", "scan_layers"), params)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda family: family.save(tmp_path_factory.mktemp(family.model_type)))


def arrays(inputs):
    return {name: np.asarray(value) for name, value in inputs.items()}


@torch.no_grad()
def logits_of(reference, inputs):
    return reference(**inputs, use_cache=False).logits[0]


def assert_same_logits(family, logits, reference):
    """`logits` are those of all the chats together."""
    for row, chat in enumerate(CHATS):
        expected = logits_of(reference, family.inputs([chat]))
        assert_close(np.asarray(logits)[row, : len(expected)], expected)


def assert_is_greedy(family, inputs, completion):
    prompt = inputs["input_ids"][0].tolist()
    whole = family.with_ids(inputs, [prompt + completion.token_ids[:-1]])
    expected = logits_of(family.reference(), whole)[len(prompt) - 1 :].log_softmax(-1)
    assert completion.prompt_tokens == len(prompt)
    assert completion.token_ids == expected.argmax(-1).tolist()
    assert_close(completion.logprobs, expected.amax(-1))


def test_every_image_model_has_a_reference():
    types = {
        model_type
        for model_type, classes in registered().items()
        if any(issubclass(cls, ImageTextModel) for cls in classes.values())
    }
    with_their_own_tests = {"idefics3", "smolvlm"}
    assert types - with_their_own_tests == {family.model_type for family in FAMILIES}


@families()
def test_its_pixels_and_ids_are_the_processors(family, saved):
    model, tokenizer = jm.load(saved(family), abstract=True), family.tokenizer()
    images = [WIDE, TALL, picture(3, 2), picture(90, 7), picture(37, 35).convert("L")]
    expected = arrays(family.processor()(images, **family.call_settings, return_tensors="pt"))
    ours = model.preprocess_images(images)
    for name, array in (ours if isinstance(ours, dict) else {"pixel_values": ours}).items():
        np.testing.assert_array_equal(array, expected[name], strict=True)
    for image in images:
        ids = family.inputs_of_texts([family.placeholder], [image])["input_ids"]
        before, after = (tokenizer.encode(text)[1:] for text in model.image_margins(image))
        assert before + model.image_ids(image.size, tokenizer) + after == ids[0].tolist()


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
@families()
def test_it_loads_by_name_computes_the_same_and_saves_the_same(family, saved, tmp_path):
    reference, model = family.reference(), jm.load(saved(family), mesh=mesh(4, 2))
    assert type(model).__name__ == type(reference).__name__
    assert_same_logits(family, model(**arrays(family.inputs(CHATS))).logits, reference)

    jm.save(model, tmp_path)
    auto = transformers.AutoModelForImageTextToText
    again = auto.from_pretrained(tmp_path, attn_implementation="eager")
    torch.testing.assert_close(again.state_dict(), reference.state_dict(), rtol=0, atol=0)
    inputs = family.inputs(CHATS[:1])
    assert_close(logits_of(again, inputs), logits_of(reference, inputs), atol=0)
    reloaded = jm.load(tmp_path, abstract=True)
    assert reloaded.config == model.config
    assert reloaded.preprocessor_config == model.preprocessor_config


@pytest.mark.slow
@on_every_mesh(turn=0, scans_by_default=True)
def test_the_engine_chunks_preempts_reuses_and_drafts_without_a_trace(
    family, sizes, scan_layers, saved, monkeypatch
):
    monkeypatch.setattr(jm.Engine, "_step_shapes", lambda *_: StepShapes.of([(2, 16)], [8]))
    model = jm.load(saved(family), mesh=mesh(**sizes), scan_layers=scan_layers)
    replicas = model.layout.shards("batch")
    limits = {"batch_size": 2 * replicas, "cache_tokens": 192 * replicas}
    engine = jm.Engine(model, family.tokenizer(), **limits)
    options = {"eos_token_id": [], "logprobs": True, "prompt_lookup_num_tokens": 3}

    # Two of these start together on each replica, and outgrow its cache.
    chats = []
    for row in range(2 * replicas):
        image = picture(50 - 6 * row, 21 + 4 * row, seed=row)
        length = family.inputs([[user(str(row), image)]])["input_ids"].shape[1]
        chats.append([user(str(row), image, ("abc" * 30)[: 76 - length])])
    completions = answers(engine, chats, max_new_tokens=24, **options)
    assert engine.load.preemptions > 0

    # The next turn's image follows one that is in the cache, and so isn't encoded again.
    length = family.inputs([[user(WIDE)]])["input_ids"].shape[1]
    first_turn = [user(WIDE, ("What is this? " * 6)[: 80 - length])]
    (first,) = answers(engine, [first_turn], max_new_tokens=1)
    chats.append([*first_turn, *CHATS[0][1:3]])
    completions += answers(engine, chats[-1:], max_new_tokens=6, **options)
    assert completions[-1].cached_tokens >= first.prompt_tokens // 32 * 32 >= 64
    for chat, completion in zip(chats, completions, strict=True):
        assert_is_greedy(family, family.inputs([chat]), completion)


def assert_steps_as_transformers(family, model, **options):
    expected = family.build()
    (loss := family.mean_loss(expected, CHATS)).backward()
    torch.optim.SGD(expected.parameters(), lr=1).step()
    rows = [{"messages": CHATS[0]}, {"messages": CHATS[1]}, {"image": SQUARE, "caption": "Red"}]
    options |= {"optimizer": optax.sgd(1.0), "steps": 1, "eval_fraction": 0}
    trained, metrics = jm.finetune(model, family.tokenizer(), rows, **options)
    assert_close(metrics[0]["loss"], loss)
    weights = read_by_transformers(trained, expected).state_dict()
    for name, weight in expected.named_parameters():
        assert_close(weights[name], weight)


@pytest.mark.slow
@on_every_mesh(turn=1, scans_by_default=False)
def test_a_packed_row_trains_as_its_chats_do_singly(family, sizes, scan_layers, saved):
    model = jm.load(saved(family), mesh=mesh(**sizes), scan_layers=scan_layers)
    options = {"packing": True, "batch_size": 1, "rematerialize": scan_layers}
    assert_steps_as_transformers(family, model, **options)


@pytest.mark.slow
@families(turn=0)
def test_padded_rows_train_in_microbatches(family, saved):
    assert_steps_as_transformers(family, jm.load(saved(family)), batch_size=3, accumulate=2)


@pytest.mark.slow
@families(turn=1)
def test_a_plain_cache_goes_on_after_an_image_under_jit(family, saved):
    model = jm.load(saved(family), mesh=mesh(3))
    call = jax.jit(lambda model, cache, inputs: model(**inputs, cache=cache))
    ids = (whole := family.inputs(CHATS[:1]))["input_ids"]
    cut = family.inputs([CHATS[0][:2]], prompt=False)["input_ids"].shape[1]
    cache, logits = model.new_cache(1, cut), []
    for part, image in [(ids[:, :cut], WIDE), (ids[:, cut:-2], TALL), (ids[:, -2:], None)]:
        pixels = family.inputs([[user(image or "")]])
        inputs = model.check_batch(arrays(family.with_ids(pixels, part)))
        output = call(model, cache, inputs)
        cache = output.cache.grown(ids.shape[1])
        logits.append(output.logits)
    assert_close(np.hstack(logits)[0], logits_of(family.reference(), whole))


@pytest.mark.slow
@families(turn=2)
def test_lora_is_pefts_in_the_tower_too_and_by_default_on_the_language_model(
    family, saved, tmp_path
):
    config = peft.LoraConfig(r=2, lora_alpha=3, target_modules="all-linear")
    randomized(peft.get_peft_model(family.build(), config)).save_pretrained(tmp_path / "theirs")
    expected = peft.PeftModel.from_pretrained(family.build(), tmp_path / "theirs")
    adapted = jm.load_lora(model := jm.load(saved(family)), tmp_path / "theirs")
    assert_same_logits(family, adapted(**arrays(family.inputs(CHATS))).logits, expected)
    jm.save_lora(adapted, tmp_path / "ours")
    again = peft.PeftModel.from_pretrained(family.build(), tmp_path / "ours")
    inputs = family.inputs(CHATS[:1])
    assert_close(logits_of(again, inputs), logits_of(expected, inputs))

    jm.save_lora(jm.add_lora(model), tmp_path / "new")
    names = peft.PeftModel.from_pretrained(family.build(), tmp_path / "new").state_dict()
    adapters = [name for name in names if "lora_A" in name]
    assert adapters
    assert all(".language_model." in name for name in adapters)


@pytest.mark.slow
@families(turn=0)
def test_it_plans_its_real_buffers_and_verifies(family, saved):
    model = jm.load(saved(family), mesh=mesh(4, 2))
    assert jm.plan(saved(family), tp=4, dp=2).weights == device_bytes(model)
    trainable = device_bytes(nnx.state(model, nnx.Param))
    assert jm.plan(saved(family), tp=4, dp=2, train="all").gradients == trainable
    result = jm.verify(model, saved(family), max_new_tokens=4)
    assert result.passed, result


@pytest.mark.slow
@families(turn=0)
def test_a_language_model_in_fp8_loads_beside_its_tower(family, tmp_path):
    method = fp8((16, 16))
    decoded = write(tmp_path, family.reference(), method, within="language_model")
    model = jm.load(tmp_path, dtype="float32")
    weights = read_by_transformers(model, decoded).state_dict()
    torch.testing.assert_close(weights, decoded.state_dict())


@pytest.mark.exhaustive
@families()
def test_an_export_calibrates_the_language_model_and_beats_rounding(family, saved, tmp_path):
    jm.export(saved(family), tmp_path, quantize="int4", progress=False)
    inputs = arrays(family.inputs(CHATS[:1]))
    exact, calibrated, rounded = (
        model(**inputs).logits
        for model in (
            jm.load(saved(family)),
            jm.load(tmp_path),
            jm.load(saved(family), quantize="int4"),
        )
    )
    assert np.median(np.abs(calibrated - exact)) < np.median(np.abs(rounded - exact))


@pytest.mark.exhaustive
@families()
def test_a_server_without_torch_answers_about_an_image_in_each_api(family, saved):
    WIDE.save(file := io.BytesIO(), "PNG")
    data = base64.b64encode(file.getvalue()).decode()
    url, text = f"data:image/png;base64,{data}", {"type": "text", "text": "What?"}
    parts = [{"type": "image_url", "image_url": {"url": url}}, text]
    without_torch = "import sys; sys.modules['torch'] = None"
    with serving(saved(family), few_shapes=True, setup=without_torch) as server:
        options = {"model": "tiny", "max_tokens": 1, "temperature": 0, "logprobs": True}
        messages = [{"role": "user", "content": parts}]
        reply = server.client.chat.completions.create(messages=messages, **options)

        parts = [{"type": "input_image", "image_url": url}, text | {"type": "input_text"}]
        body = {"input": [{"role": "user", "content": parts}], "max_output_tokens": 1}
        others = [server.send("/v1/responses", body)]
        source = {"type": "base64", "media_type": "image/png", "data": data}
        parts = [{"type": "image", "source": source}, text]
        body = {"messages": [{"role": "user", "content": parts}], "max_tokens": 1}
        others.append(server.send("/v1/messages", body))
    for _, answer in others:
        assert json.loads(answer)["usage"]["input_tokens"] == reply.usage.prompt_tokens
    inputs = family.inputs([[user(Image.open(file), "What?")]])
    expected = logits_of(family.reference(), inputs)[-1].log_softmax(-1).max()
    assert reply.usage.prompt_tokens == inputs["input_ids"].shape[1]
    assert_close(reply.choices[0].logprobs.content[0].logprob, expected)


@families()
def test_inputs_that_do_not_fit_the_ids_are_refused(family, saved):
    model, inputs = jm.load(saved(family), abstract=True), arrays(family.inputs(CHATS))
    ids = inputs["input_ids"].copy()
    ids[1, 1] = FIRST_SPECIAL
    with pytest.raises(jm.JaxModelsError, match=f"input_ids must hold the id {FIRST_SPECIAL}"):
        model(**arrays(family.with_ids(inputs, ids)))
    with pytest.raises(jm.JaxModelsError, match="Video isn't supported"):
        model(**inputs, pixel_values_videos=inputs["pixel_values"])
    with pytest.raises(jm.JaxModelsError, match="did you mean 'pixel_values'"):
        model(ids, pixel_value=inputs["pixel_values"])
    with pytest.raises(jm.JaxModelsError, match=r"Call model\.check_batch"):
        jax.eval_shape(lambda inputs: model(**inputs), inputs)
    with pytest.raises(jm.JaxModelsError, match="more of an image than inputs_embeds can hold"):
        model.embed_inputs(ids, inputs["pixel_values"])
