"""What is particular to Qwen's and Mistral's image models, beside test_image_models.py."""

import json

import jax
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from safetensors.numpy import load_file, save_file

import jaxmodels as jm
from jaxmodels.engine.prompts import tokenize_prompt
from jaxmodels.modeling.registry import model_class
from jaxmodels.models.mistral3.model import Mistral3ForConditionalGeneration
from jaxmodels.models.qwen3_5 import moe, text
from jaxmodels.models.qwen3_vl.model import Qwen3VLForConditionalGeneration
from tests.checkpoints.quantized_files import fp8, write
from tests.common import assert_close, edit_json, mesh
from tests.engine.common import compilations
from tests.examples import tokenized
from tests.image_references import FIRST_SPECIAL, family
from tests.marks import exhaustive, slow
from tests.models.test_image_models import CHATS, arrays, assert_is_greedy, logits_of
from tests.models.test_image_models import saved as saved
from tests.smolvlm_reference import TALL, WIDE, assistant, picture, user

QWEN, MISTRAL = family("qwen3_vl"), family("mistral3")
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}


def by_type(value):
    return getattr(value, "model_type", "")


@pytest.mark.parametrize(
    ("member", "text", "vision", "options"),
    [
        slow(
            MISTRAL,
            {"model_type": "ministral3", "rope_parameters": YARN | {"llama_4_scaling_beta": 0.3}},
            {"hidden_act": "gelu", "rope_parameters": {"rope_theta": 7.0}},
            {
                "tie_word_embeddings": True,
                "multimodal_projector_bias": True,
                "projector_hidden_act": "relu",
                "vision_feature_layer": -2,
            },
        ),
        exhaustive(MISTRAL, {"sliding_window": 5}, {"patch_size": 4}, {"spatial_merge_size": 1}),
        slow(
            QWEN,
            {"rope_parameters": YARN | {"mrope_section": [5, 1, 2]}, "attention_bias": True},
            {"deepstack_visual_indexes": [2], "rope_parameters": {"rope_theta": 7.0}},
            {"tie_word_embeddings": True},
        ),
        exhaustive(QWEN, {"num_hidden_layers": 2, "rope_parameters": None}, {}, {}),
    ],
    ids=by_type,
)
def test_other_options_are_followed(member, text, vision, options):
    reference = member.build(text, vision, **options)
    inputs = member.inputs(CHATS[:1])
    assert_close(jm.load(reference)(**arrays(inputs)).logits[0], logits_of(reference, inputs))


@pytest.mark.parametrize(
    ("member", "settings"),
    [
        (QWEN, {"min_pixels": 900, "max_pixels": 1500, "resample": 2}),
        (QWEN, {"do_resize": False, "image_mean": [0.1, 0.2, 0.3], "do_rescale": False}),
        (MISTRAL, {"size": {"height": 13, "width": 40}, "do_normalize": False}),
        (MISTRAL, {"do_resize": False}),
    ],
    ids=by_type,
)
def test_other_settings_give_the_processors_pixels(member, settings, saved):
    model = jm.load(saved(member), abstract=True)
    model.preprocessor_config = {**model.preprocessor_config, **settings}
    images = [picture(4 * columns, 4 * rows) for rows, columns in [(1, 1), (5, 23), (14, 9)]]
    expected = member.processor(**settings)(images, return_tensors="pt", **member.call_settings)
    jax.tree.map(np.testing.assert_array_equal, model.preprocess_images(images), arrays(expected))


@pytest.mark.parametrize(
    ("member", "settings", "image", "message"),
    [
        (QWEN, {"merge_size": 3}, WIDE, "merge_size must be 2, as the model's is"),
        (QWEN, {"size": {"height": 4, "width": 4}}, WIDE, "size must be as in"),
        (QWEN, {"max_pixels": 0}, WIDE, "Each is from 1 to"),
        (QWEN, {}, picture(201, 1), "at most 200 times the other"),
        (MISTRAL, {"size": {"shortest_edge": 9}}, WIDE, "size must be pixels"),
        (MISTRAL, {"do_resize": False}, WIDE, "each side must be a multiple of 4"),
    ],
    ids=by_type,
)
def test_what_cannot_be_prepared_is_refused(member, settings, image, message, saved):
    def prepare():
        model.preprocessor_config = {**model.preprocessor_config, **settings}
        model.preprocess_images(image)

    model = jm.load(saved(member), abstract=True)
    with pytest.raises(jm.JaxModelsError, match=message):
        prepare()


@pytest.mark.parametrize(
    ("member", "part", "changes", "message"),
    [
        (QWEN, "vision_config", {"deepstack_visual_indexes": [1, 0]}, "must rise from 0"),
        (QWEN, "vision_config", {"out_hidden_size": 40}, "out_hidden_size must be 48"),
        (QWEN, "vision_config", {"rope_parameters": YARN}, "rope_type 'yarn'"),
        (QWEN, "text_config", {"rope_scaling": {"mrope_section": [4, 4]}}, "three counts"),
        (QWEN, "text_config", {"rope_scaling": {"mrope_interleaved": False}}, "interleaved=false"),
        (QWEN, "text_config", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "with images"),
        (MISTRAL, "text_config", {"model_type": "mistral4"}, "'mistral4' isn't supported"),
        (MISTRAL, None, {"vision_feature_layer": [1, 2]}, "must be one layer"),
    ],
    ids=by_type,
)
def test_a_config_that_is_not_implemented_is_refused(member, part, changes, message):
    entries = json.loads(member.reference().config.to_json_string())
    entries.get(part, entries).update(changes)
    with pytest.raises(jm.JaxModelsError, match=message):
        model_class(entries).config_class.from_dict(entries)


def test_frames_of_a_video_are_refused(saved):
    model, inputs = jm.load(saved(QWEN), abstract=True), arrays(QWEN.inputs(CHATS[:1]))
    with pytest.raises(jm.JaxModelsError, match="Video isn't supported"):
        model(**inputs | {"image_grid_thw": 2 * inputs["image_grid_thw"]})
    with pytest.raises(jm.JaxModelsError, match="those of video and audio, aren't supported"):
        model(**inputs | {"mm_token_type_ids": 2 * inputs["mm_token_type_ids"]})
    video = [{"role": "user", "content": [{"type": "video", "path": "a.mp4"}]}]
    with pytest.raises(jm.JaxModelsError, match="video"):
        tokenize_prompt("It", video, QWEN.tokenizer(), model, {})


def test_a_data_set_may_mark_an_images_place_as_it_would_for_any_model(saved):
    turns = [{"from": "human", "value": "See<image>?"}, {"from": "gpt", "value": "Yes"}]
    model, rows = jm.load(saved(QWEN), abstract=True), [{"conversations": turns, "image": WIDE}]
    (example,) = tokenized(model, QWEN.tokenizer(), rows)[0]
    expected = QWEN.inputs([[user("See", WIDE, "?"), assistant("Yes")]], prompt=False)
    assert example["input_ids"].tolist() == expected["input_ids"][0].tolist()


@pytest.mark.exhaustive
def test_a_plain_prompt_gets_the_markers_that_a_template_would_write(saved):
    generator = jm.Generator(jm.load(saved(QWEN)), QWEN.tokenizer())
    (completion,) = generator.generate([TALL, WIDE, "is"], max_new_tokens=5, logprobs=True)
    inputs = QWEN.inputs_of_texts([f"<s>{QWEN.in_template * 2}is"], [TALL, WIDE])
    assert_is_greedy(QWEN, inputs, completion)


@pytest.mark.exhaustive
def test_positions_hold_in_a_loop_of_steps_and_with_an_assistant(saved, monkeypatch):
    monkeypatch.setattr("jaxmodels.engine.engine._max_multi_step", lambda model: 8)
    model, chat = jm.load(saved(QWEN)), CHATS[0][:3]
    for options in [{}, {"assistant_model": model}]:
        generator = jm.Generator(model, QWEN.tokenizer(), **options)
        completion = generator.chat(chat, max_new_tokens=20, logprobs=True, eos_token_id=[])
        assert_is_greedy(QWEN, QWEN.inputs([chat]), completion)


@pytest.mark.slow
def test_left_padding_and_a_cache_taken_back_past_an_image_keep_the_positions(saved):
    model, inputs = jm.load(saved(QWEN)), QWEN.inputs([[user("abc", WIDE, "d")]])
    ids = torch.nn.functional.pad(inputs["input_ids"], (3, 0))
    padded = arrays(QWEN.with_ids(inputs, ids, (ids != 0).long()))
    output = model(**padded, cache=model.new_cache(1, 64))
    assert_close(output.logits[0, 3:], logits_of(QWEN.reference(), inputs))

    text = QWEN.inputs([[user("abcdef")]])
    cache = output.cache.replace(lengths=np.array([6], np.int32))
    logits = model(text["input_ids"][:, 6:].numpy(), cache=cache).logits
    assert_close(logits[0], logits_of(QWEN.reference(), text)[6:])

    state = jm.prefill(model, cache=model.new_cache(1, 64), **padded)
    tokens = [int(state.token[0]), int(jm.decode_step(model, state).token[0])]
    whole = QWEN.with_ids(inputs, [inputs["input_ids"][0].tolist() + tokens[:1]])
    assert tokens == logits_of(QWEN.reference(), whole)[-2:].argmax(-1).tolist()

    # Under jit nothing can be refused, so a row with a mark too few has no numbers.
    checked = model.check_batch(padded)
    checked["input_ids"] = np.where(np.arange(ids.shape[1]) == 12, 7, ids)
    assert ids[0, 12] == FIRST_SPECIAL
    assert np.isnan(jax.jit(lambda m, x: m(**x).logits)(model, checked)[0, 3:]).all()


@pytest.mark.slow
def test_images_of_many_sizes_compile_a_few_programs(saved):
    model = jm.load(saved(MISTRAL))
    model.preprocessor_config = {**model.preprocessor_config, "size": {"longest_edge": 44}}
    sizes = [(width, height) for width in range(4, 45, 8) for height in range(4, 45, 8)]
    with compilations() as names:
        tokens = {len(model.image_format.encode(model, picture(*size))) for size in sizes}
    assert (len(tokens), max(tokens)) == (20, 121)
    assert len(names) <= 3  # for 64, 96 and 128 tokens


def as_mistral_publishes(name):
    name = name.replace("model.language_model.", "language_model.model.").removeprefix("model.")
    return f"language_model.{name}" if name.startswith("lm_head") else name


def test_ministrals_fp8_loads_under_its_published_names(tmp_path):
    decoded = write(tmp_path, MISTRAL.reference(), fp8("tensor", "static"), within="language_model")
    tensors = {}
    for name, tensor in safetensors.torch.load_file(tmp_path / "model.safetensors").items():
        name = name.replace("weight_scale", "weight_scale_inv")
        tensors[as_mistral_publishes(name.replace("input_scale", "activation_scale"))] = (
            tensor.clone()
        )
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    method = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    plain = ["model.vision_tower", "model.multi_modal_projector", "lm_head"]
    edit_json(
        tmp_path / "config.json", quantization_config=method | {"modules_to_not_convert": plain}
    )
    weights = jm.load(tmp_path, dtype="float32").state_dict()
    jax.tree.map(assert_close, weights, dict(decoded.state_dict()))


@pytest.mark.slow
def test_mistrals_published_names_and_config_load_whole_and_for_text(saved, tmp_path):
    """They are those of transformers 4, which has no word on tying the head."""

    reference = MISTRAL.reference()
    tensors = {as_mistral_publishes(name): x.numpy() for name, x in reference.state_dict().items()}
    MISTRAL.save(tmp_path)
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    edit_json(tmp_path / "config.json", drop=["tie_word_embeddings"])
    expected = jm.load(saved(MISTRAL)).state_dict()
    jax.tree.map(np.testing.assert_array_equal, jm.load(tmp_path).state_dict(), expected)

    for_text, inputs = jm.load(tmp_path, architecture="ForCausalLM"), MISTRAL.inputs(CHATS[1:2])
    assert type(for_text) is jm.MistralForCausalLM
    assert_close(for_text(**arrays(inputs)).logits[0], logits_of(reference, inputs))
    jm.save(for_text, tmp_path / "again")
    again = load_file(tmp_path / "again" / "model.safetensors")
    jax.tree.map(np.testing.assert_array_equal, again, tensors)


def test_qwen3_5_keeps_its_layers_for_multi_token_prediction(tmp_path):
    family("qwen3_5").save(tmp_path)
    extra = {"mtp.fc.weight": np.arange(6, dtype=np.float32).reshape(2, 3)}
    tensors = load_file(tmp_path / "model.safetensors") | extra
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    jm.save(jm.load(tmp_path), tmp_path / "again")
    again = load_file(tmp_path / "again" / "model.safetensors")
    jax.tree.map(np.testing.assert_array_equal, again, tensors)


def with_qwens_tower(model_type, language_model):
    config = language_model.presets[0].config
    tower = {"out_hidden_size": config.hidden_size}
    return {"model_type": model_type, "text_config": config.to_dict(), "vision_config": tower}


@pytest.mark.parametrize(
    ("entries", "published"),
    [
        slow(Mistral3ForConditionalGeneration.presets[0].config.to_dict(), 24_011_361_280),
        slow(Qwen3VLForConditionalGeneration.presets[0].config.to_dict(), 33_357_390_064),
        slow(with_qwens_tower("qwen3_5", text.Qwen3_5ForCausalLM), None),
        exhaustive(with_qwens_tower("qwen3_5_moe", moe.Qwen3_5MoeForCausalLM), None),
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else "",
)
def test_the_flagship_is_counted_planned_and_traced_without_weights(entries, published):
    cls = model_class(entries)
    config = cls.config_class.from_dict(entries)
    model = cls(config, rngs=None, mesh=mesh(8), dtype="bfloat16")
    if published is None:  # the files' count includes the layer for multi-token prediction
        with torch.device("meta"):
            theirs = transformers.AutoConfig.for_model(**entries)
            published = getattr(transformers, cls.__name__)(theirs).num_parameters()
    assert model.num_parameters() == published
    assert jm.plan(model, tp=8).weights == pytest.approx(2 * published / 8, rel=0.05)

    inputs = {
        "input_ids": jax.ShapeDtypeStruct((1, 2048), "int32"),
        "image_patches": jax.ShapeDtypeStruct((1, 1024, *model.patch_shape), "float32"),
        "image_places": jax.ShapeDtypeStruct((1, 1024, 4), "int32"),
    }
    logits = jax.eval_shape(lambda model, inputs: model(**inputs).logits, model, inputs)
    assert logits.shape == (1, 2048, config.vocab_size)
