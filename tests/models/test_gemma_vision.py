"""What is particular to Gemma 3 and 4 with images. test_image_models.py has their contract."""

import copy

import jax
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

import jaxmodels as jm
from jaxmodels.data.causal import CausalExamples
from jaxmodels.engine.prompts import IMAGE, tokenize_prompt
from jaxmodels.modeling.registry import model_class
from jaxmodels.models.gemma3_vision.config import Gemma3Config
from jaxmodels.models.gemma4.vision_config import Gemma4Config
from jaxmodels.sharding.memory import device_bytes
from tests.common import assert_close, mesh
from tests.engine.common import answers
from tests.image_references import FIRST_SPECIAL, family
from tests.marks import exhaustive
from tests.references import run
from tests.smolvlm_reference import SQUARE, TALL, WIDE, assistant, picture, user

GEMMA3, GEMMA4 = family("gemma3"), family("gemma4")
SLIDING, FULL = "sliding_attention", "full_attention"
CROPS = {
    "do_pan_and_scan": True,
    "pan_and_scan_min_crop_size": 7,
    "pan_and_scan_max_num_crops": 3,
    "pan_and_scan_min_ratio_to_activate": 1.3,
}


def abstract(family, **settings):
    model = jm.load(family.reference(), abstract=True)
    model.preprocessor_config = family.settings | settings
    return model


def arrays(inputs):
    return {name: np.asarray(value) for name, value in inputs.items()}


@pytest.fixture(scope="module")
def gemma3_processor():
    """transformers' own. As in the published tokenizer, a run of newlines is one token."""
    tokenizer = copy.deepcopy(GEMMA3.tokenizer())
    tokenizer.add_tokens(["\n\n", "\n\n\n", "\n\n\n\n"])
    names = dict(zip(["image_token", "boi_token", "eoi_token"], GEMMA3.tokens, strict=True))
    tokenizer._set_model_specific_special_tokens(names)
    return transformers.Gemma3Processor(GEMMA3.processor(), tokenizer, tokenizer.chat_template, 16)


@pytest.mark.parametrize("settings", [{}, CROPS], ids=["whole", "crops"])
def test_gemma3s_newlines_merge_with_their_neighbours_as_in_the_processor(
    gemma3_processor, settings
):
    def expected(text, images):
        inputs = gemma3_processor(images, text, add_special_tokens=False, **settings)
        return np.array(inputs["input_ids"][0]).tolist(), np.array(inputs["pixel_values"])

    def ids_of(prompt):
        ids = tokenize_prompt("It", prompt, tokenizer, model, {}).ids
        return [FIRST_SPECIAL if id == IMAGE else id for id in ids]

    tokenizer = gemma3_processor.tokenizer
    config = abstract(GEMMA3).config.with_vocab_size(len(tokenizer))
    model = type(abstract(GEMMA3))(config, rngs=None)
    model.preprocessor_config = GEMMA3.settings | settings
    images = [WIDE, SQUARE, TALL, picture(29, 5), picture(100, 15)]
    chat = [user("a\n", *images[:2], "\nb"), assistant("c"), user(*images[2:])]

    text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    ids, pixels = expected(text, images)
    assert len(pixels) == (13 if settings else 5)
    assert ids_of(chat) == ids
    np.testing.assert_array_equal(model.preprocess_images(images), pixels, strict=True)
    (example,) = CausalExamples(model, tokenizer, None).encode(
        {"messages": [*chat, assistant("d")]}
    )
    assert example["input_ids"][:-2].tolist() == ids

    ids, _ = expected("<s><start_of_image>A", [WIDE])
    assert ids_of([WIDE, "A"]) == ids
    without_template = copy.deepcopy(tokenizer)
    without_template.chat_template = None
    (example,) = CausalExamples(model, without_template, None).encode(
        {"image": WIDE, "caption": "A"}
    )
    assert example["input_ids"][:-1].tolist() == ids


@pytest.mark.exhaustive
def test_each_of_gemma3s_crops_sees_only_itself_both_ways():
    model, reference = jm.load(GEMMA3.reference()), GEMMA3.reference()
    model.preprocessor_config = GEMMA3.settings | CROPS
    engine = jm.Engine(model, tokenizer := GEMMA3.tokenizer())
    (answer,) = answers(engine, [[WIDE, "A"]], max_new_tokens=1, logprobs=True)

    ids = np.array([tokenize_prompt("It", [WIDE, "A"], tokenizer, model, {}).ids])
    inputs = {"pixel_values": model.preprocess_images(WIDE), "token_type_ids": (ids == IMAGE) + 0}
    logits = run(reference, ids := np.where(ids == IMAGE, FIRST_SPECIAL, ids), **inputs).logits
    assert len(inputs["pixel_values"]) == 3
    assert_close(model(ids, **inputs).logits, logits)
    assert_close(answer.logprobs[0], logits[0, -1].log_softmax(-1).max())


def test_gemma3_saves_the_published_names_and_reads_those_of_the_modules(tmp_path):
    reference = GEMMA3.build(tie_word_embeddings=False, vision={"vision_use_head": True})
    weights = reference.state_dict()
    reference.save_pretrained(tmp_path)
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    jm.save(jm.load(tmp_path), tmp_path / "saved")
    assert load_file(tmp_path / "saved" / "model.safetensors").keys() >= {
        "language_model.lm_head.weight",
        "language_model.model.layers.1.self_attn.q_norm.weight",
        "multi_modal_projector.mm_input_projection_weight",
        "multi_modal_projector.mm_soft_emb_norm.weight",
        "vision_tower.vision_model.embeddings.position_embedding.weight",
        "vision_tower.vision_model.encoder.layers.1.self_attn.out_proj.bias",
    }
    again = type(reference).from_pretrained(tmp_path / "saved")
    torch.testing.assert_close(again.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", [GEMMA3, GEMMA4], ids=lambda family: family.model_type)
def test_text_and_its_adapters_are_the_same_with_the_tower_and_without(family, tmp_path):
    whole, ids = jm.load(family.save(tmp_path / "model")), np.arange(3, 15)[None]
    text = jm.add_lora(jm.load(tmp_path / "model", architecture="ForCausalLM"), rank=2)
    text = jax.tree.map(lambda x: x if np.any(x) else x + 0.1, text)
    jm.save_lora(text, tmp_path / "adapter")
    np.testing.assert_array_equal(
        jm.load_lora(whole, tmp_path / "adapter")(ids).logits, text(ids).logits
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", [GEMMA3, GEMMA4], ids=lambda family: family.model_type)
def test_a_quantized_model_is_saved_whole(family, tmp_path):
    model = jm.load(family.save(tmp_path / "model"), quantize="int8")
    jm.save(model, tmp_path / "saved")
    again = jm.load(tmp_path / "saved")
    assert device_bytes(again) == device_bytes(model) < device_bytes(jm.load(tmp_path / "model"))
    jax.tree.map(np.testing.assert_array_equal, again.state_dict(), model.state_dict())


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", [GEMMA3, GEMMA4], ids=lambda family: family.model_type)
def test_in_bfloat16_it_is_about_as_near_to_float32_as_transformers_is(family):
    inputs = family.inputs([[user("a", WIDE, "b")]])
    with torch.no_grad():
        exact = family.reference()(**inputs).logits.numpy()
        theirs = family.build().bfloat16()(**inputs).logits.float().numpy()
    ours = jm.load(family.reference(), dtype="bfloat16")(**arrays(inputs)).logits
    assert np.linalg.norm(ours - exact) < 2 * np.linalg.norm(theirs - exact)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", [GEMMA3, GEMMA4], ids=lambda family: family.model_type)
def test_padding_before_and_within_an_image_hides_only_itself(family):
    reference = family.build(text={"sliding_window": 200})  # whose window would count padding
    inputs = arrays(family.inputs([[user("ab", WIDE, "c")]]))
    inputs["attention_mask"][0, [0, 1, 12]] = 0
    inputs["position_ids"] = (inputs["attention_mask"].cumsum(axis=1) - 1).clip(0)
    is_real = inputs["attention_mask"] == 1
    logits = np.asarray(jm.load(reference)(**inputs).logits)
    assert_close(logits[is_real], run(reference, **inputs).logits[is_real])


@pytest.mark.slow
@pytest.mark.parametrize(
    "attention", [None, exhaustive("vision")], ids=["causal images", "bidirectional images"]
)
def test_gemma4_with_shared_keys_and_experts_keeps_its_audio_tower(attention, tmp_path):
    text = {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2}
    text |= {"enable_moe_block": True, "num_experts": 3, "top_k_experts": 2}
    reference = GEMMA4.build(
        text=text | {"moe_intermediate_size": 8, "use_bidirectional_attention": attention},
        vision={"use_clipped_linears": False, "standardize": False, "pooling_kernel_size": 3}
        | {"num_hidden_layers": 2}
        | {"rope_parameters": {"rope_type": "default", "rope_theta": 7.0}},
        audio_config={"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        | {"subsampling_conv_channels": [4, 4], "output_proj_dims": 8},
        tie_word_embeddings=False,
    )
    reference.save_pretrained(tmp_path)
    model = jm.load(tmp_path)
    inputs = arrays(GEMMA4.inputs([[user("a", TALL, "b")]], pooling_kernel_size=3))
    assert_close(model(**inputs).logits, run(reference, **inputs).logits)
    jm.save(model, tmp_path / "saved")
    files = [load_file(folder / "model.safetensors") for folder in (tmp_path / "saved", tmp_path)]
    assert any("audio_tower" in name for name in files[0])
    torch.testing.assert_close(*files, rtol=0, atol=0)


@pytest.mark.parametrize("budget", [70, 280, 1120])
def test_gemma4_fills_its_budget_as_transformers_does(budget):
    model = abstract(GEMMA4, max_soft_tokens=budget)
    settings = model.settings_class.of(model.side_files, model.config)
    sides = [1, 2, 3, 7, 10, 28, 35, 70, 140, 224, 280, 480, 640, 1000, 1120, 3024, 4032, 90_000]
    for width, height in ((width, height) for width in sides for height in sides):
        pixels = get_aspect_ratio_preserving_size(height, width, 2, 4 * budget, 2)
        assert settings.token_grid((width, height)) == (pixels[0] // 4, pixels[1] // 4)


def test_gemma4s_tower_has_one_shape_for_images_of_all_sizes():
    model = abstract(GEMMA4)
    for image in (WIDE, TALL, SQUARE, picture(1, 1), picture(300, 2)):
        arrays = model.image_format.batch(model, [[image]], 1, is_packed=False)
        assert arrays["image_patches"].shape == (1, 70, 4, 12)


# As published, but for the entries that repeat a default.
GEMMA3_27B = {
    "model_type": "gemma3",
    "text_config": {
        "head_dim": 128,
        "hidden_size": 5376,
        "intermediate_size": 21504,
        "model_type": "gemma3_text",
        "num_attention_heads": 32,
        "num_hidden_layers": 62,
        "num_key_value_heads": 16,
        "query_pre_attn_scalar": 168,
        "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
        "sliding_window": 1024,
    },
    "vision_config": {
        "hidden_size": 1152,
        "image_size": 896,
        "intermediate_size": 4304,
        "model_type": "siglip_vision_model",
        "num_attention_heads": 16,
        "num_hidden_layers": 27,
        "patch_size": 14,
        "vision_use_head": False,
    },
}
GEMMA4_31B = {
    "model_type": "gemma4",
    "text_config": {
        "attention_k_eq_v": True,
        "final_logit_softcapping": 30.0,
        "hidden_size": 5376,
        "hidden_size_per_layer_input": 0,
        "intermediate_size": 21504,
        "num_attention_heads": 32,
        "num_global_key_value_heads": 4,
        "num_hidden_layers": 60,
        "num_key_value_heads": 16,
        "sliding_window": 1024,
        "use_bidirectional_attention": "vision",
    },
    "vision_config": {
        "head_dim": 72,
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_attention_heads": 16,
        "num_hidden_layers": 27,
        "num_key_value_heads": 16,
        "rope_parameters": {"rope_theta": 100.0, "rope_type": "default"},
        "standardize": True,
    },
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("entries", "settings", "tokens"),
    [(GEMMA3_27B, {"size": {"height": 896, "width": 896}}, 256), (GEMMA4_31B, {}, 266)],
    ids=["gemma3", "gemma4"],
)
def test_the_flagship_is_planned_and_traced(entries, settings, tokens):
    theirs = transformers.AutoConfig.for_model(**copy.deepcopy(entries))
    with torch.device("meta"):
        count = transformers.AutoModelForImageTextToText.from_config(theirs).num_parameters()
    cls = model_class(entries)
    model = cls(cls.config_class.from_dict(entries), rngs=None, dtype="bfloat16", mesh=mesh(8))
    assert model.num_parameters() == count
    plan = jm.plan(model.config, dtype="bfloat16")
    assert plan.weights == pytest.approx(2 * count, rel=1e-6)

    model.preprocessor_config = settings
    pixels = model.preprocess_images(picture(640, 480))
    ids = np.array([[2, *[model.config.image_token_id] * tokens, 3]])
    pixels = pixels if isinstance(pixels, dict) else {"pixel_values": pixels}
    inputs = model.check_batch({"input_ids": ids, **pixels})
    logits = jax.eval_shape(lambda model, inputs: model(**inputs).logits, model, inputs)
    assert logits.shape == (1, tokens + 2, model.config.vocab_size)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        (GEMMA3, {"size": {"height": 18, "width": 17}}, "size must be"),
        (GEMMA3, {"do_resize": False}, "do_resize must be true"),
        (GEMMA3, {"pan_and_scan_max_num_crops": 0}, "must be a positive whole number"),
        (GEMMA3, {"do_pan_and_scam": True}, "did you mean 'do_pan_and_scan'"),
        (GEMMA4, {"max_soft_tokens": 100}, "must be one of 70, 140"),
        (GEMMA4, {"pooling_kernel_size": 3}, "must be 2, as the model's is"),
        (GEMMA4, {"max_soft_tokens": 280}, "has positions for 140"),
    ],
)
def test_a_setting_that_can_not_be_followed_is_refused(family, settings, message):
    with pytest.raises(jm.JaxModelsError, match=message):
        abstract(family, **settings).image_ids((900, 2), family.tokenizer())


@pytest.mark.parametrize(
    ("cls", "entries", "part", "changes", "message"),
    [
        (Gemma3Config, GEMMA3_27B, None, {"mm_tokens_per_image": 9}, "divides the 64 patches"),
        (Gemma3Config, GEMMA3_27B, None, {"boi_token_index": 10**6}, "boi_token_index must be"),
        (Gemma3Config, GEMMA3_27B, "text_config", {"final_logit_softcapping": 3}, "must be null"),
        (Gemma4Config, GEMMA4_31B, "vision_config", {"head_dim": 70}, "multiple of 4"),
        (Gemma4Config, GEMMA4_31B, "vision_config", {"attention_bias": True}, "attention_bias"),
    ],
)
def test_a_config_that_can_not_be_followed_is_refused(cls, entries, part, changes, message):
    with pytest.raises(jm.JaxModelsError, match=message):
        cls.from_dict(entries | (changes if part is None else {part: entries[part] | changes}))


def test_patches_out_of_order_are_refused():
    inputs = arrays(GEMMA4.inputs([[user(WIDE)]]))
    inputs["image_position_ids"] = inputs["image_position_ids"][:, ::-1]
    with pytest.raises(jm.JaxModelsError, match="the column and row of each patch, row by row"):
        abstract(GEMMA4)(**inputs)
