"""What surrounds an image in a prompt, a row or an adapter is followed, or else refused."""

import copy
from functools import cache

import numpy as np
import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

import jaxmodels as jm
from jaxmodels.data.causal import CausalExamples
from jaxmodels.engine.adapters import adapted_model, open_adapters
from jaxmodels.engine.prompts import tokenize_prompt
from jaxmodels.modeling.registry import model_class
from tests.common import assert_close, edit_json
from tests.engine.common import answers, compile_few_programs, finish
from tests.image_references import family
from tests.smolvlm_reference import WIDE, assistant, picture, user


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda name: family(name).save(tmp_path_factory.mktemp(name)))


def encode(model, name, row, has_template=True):
    tokenizer = copy.deepcopy(family(name).tokenizer())
    if not has_template:
        tokenizer.chat_template = None
    (example,) = CausalExamples(model, tokenizer, None).encode(row)
    return example["input_ids"].tolist()


def change(model, **settings):
    model.preprocessor_config = {**model.preprocessor_config, **settings}


@pytest.mark.slow
def test_an_adapter_is_offered_only_with_the_image_settings_of_the_base(saved, tmp_path):
    base = jm.load(saved("qwen3_vl"))
    adapted = jm.add_lora(base, rank=2)
    change(adapted, max_pixels=128)
    jm.save_lora(adapted, tmp_path)
    message = r"'small' has other image settings .*\(max_pixels\).*jm\.load"
    for cls in (jm.Engine, jm.Generator):
        with pytest.raises(jm.JaxModelsError, match=message):
            cls(base, family("qwen3_vl").tokenizer(), adapters={"small": tmp_path})

    base.preprocessor_config = family("qwen3_vl").settings | {"max_pixels": 128}  # without defaults
    adapted_model(base, open_adapters({"small": tmp_path}))


@pytest.mark.slow
def test_an_image_that_changes_after_it_is_added_fails_alone_and_is_not_cached(
    saved, tmp_path, monkeypatch
):
    compile_few_programs(monkeypatch)
    qwen, other = family("qwen3_vl"), picture(*WIDE.size, seed=9)
    engine = jm.Engine(jm.load(saved("qwen3_vl")), qwen.tokenizer(), batch_size=4, cache_tokens=512)
    options = {"max_new_tokens": 1, "logprobs": True}
    array, pillow, file = np.array(WIDE), WIDE.copy(), tmp_path / "a.png"
    WIDE.save(file)
    changed = [engine.add([source, "Hi"], **options) for source in (array, pillow, file)]
    untouched = engine.add([other, "Hi"], **options)
    array[:] = other
    pillow.paste(other)
    other.save(file)

    updates = finish(engine)
    for id in changed:
        assert "has changed since it was given" in str(updates[id].error)
    (later,) = answers(engine, [[WIDE, "Hi"]], **options)
    for image, completion in [(other, updates[untouched].completion), (WIDE, later)]:
        with torch.no_grad():
            inputs = qwen.inputs_of_texts([f"<s>{qwen.in_template}Hi"], [image])
            expected = qwen.reference()(**inputs).logits[0, -1].log_softmax(-1).max()
        assert_close(completion.logprobs[0], expected)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("gemma3", "<start_of_image>", "<start_of_image>"),
        ("gemma3", "<image_soft_token>", "<start_of_image>"),
        ("qwen3_vl", "<|video_pad|>", "marks video"),
    ],
)
def test_a_placeholder_with_nothing_behind_it_is_refused(name, text, message, saved):
    model = jm.load(saved(name), abstract=True)
    tokenizer = family(name).tokenizer()
    ids = tokenizer.encode(f"A{text}")
    for prompt in ([WIDE, text], [ids, WIDE]):
        with pytest.raises(jm.JaxModelsError, match=message):
            tokenize_prompt("It", prompt, tokenizer, model, {})
    for row in ({"image": WIDE, "caption": text}, {"text": text}, {"input_ids": ids}):
        with pytest.raises(jm.JaxModelsError, match=message):
            encode(model, name, row, has_template=False)


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5", "qwen3_5_moe", "gemma4"])
def test_the_default_ids_of_video_and_audio_are_those_of_transformers(name):
    theirs = transformers.AutoConfig.for_model(name, vision_config={}).to_dict()
    keys = {medium: f"{medium}_token_id" for medium in ("video", "audio")}
    expected = {medium: theirs[key] for medium, key in keys.items() if key in theirs}
    architecture = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES[name]
    cls = model_class(theirs | {"architectures": [architecture]})
    assert cls.config_class.other_media == expected


@pytest.mark.parametrize("mark", ["<image>", "<|image_pad|>"])
def test_a_captions_prompt_may_mark_the_place_of_its_image(mark, saved):
    qwen, model = family("qwen3_vl"), jm.load(saved("qwen3_vl"), abstract=True)
    row = {"image": WIDE, "prompt": f"See {mark}\nSay", "caption": "A"}
    chat = qwen.inputs([[user("See ", WIDE, "\nSay"), assistant("A")]], prompt=False)
    assert encode(model, "qwen3_vl", row) == chat["input_ids"][0].tolist()
    plain = qwen.inputs_of_texts([f"<s>See {qwen.in_template}\nSayA</s>"], [WIDE])
    assert encode(model, "qwen3_vl", row, has_template=False) == plain["input_ids"][0].tolist()
    with pytest.raises(jm.JaxModelsError, match="1 image, and its prompt has 2 places"):
        encode(model, "qwen3_vl", row | {"prompt": mark * 2})


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("gemma4", {"size": {"longest_edge": 8}}, "Set max_soft_tokens"),
        ("gemma4", {"image_seq_length": 140}, "Set max_soft_tokens"),
        ("gemma4", {"do_convert_rgb": False}, "do_convert_rgb isn't read"),
        ("mistral3", {"patch_size": 8}, "patch_size isn't read"),
        ("qwen3_vl", {"max_pixels": 99, "size": {"shortest_edge": 64, "longest_edge": 70}}, "99"),
    ],
)
def test_a_change_that_does_nothing_is_refused_though_a_file_may_have_it(
    name, settings, message, saved, tmp_path
):
    model = jm.load(saved(name), abstract=True)
    with pytest.raises(jm.JaxModelsError, match=f"(?s)no effect.*{message}"):
        change(model, **settings)

    edit_json(family(name).save(tmp_path) / "preprocessor_config.json", **settings)
    model = jm.load(tmp_path, abstract=True)
    change(model, resample=2)
    model.preprocess_images(WIDE)


@pytest.mark.parametrize(
    ("key", "published"),
    [
        ("image_token", "[IMG]"),
        ("image_break_token", "[IMG_BREAK]"),
        ("image_end_token", "[IMG_END]"),
    ],
)
def test_mistrals_processor_may_not_name_other_tokens(key, published, saved):
    model = jm.load(saved("mistral3"), abstract=True)
    model.side_files = {**model.side_files, "processor_config.json": {key: published}}
    model.preprocess_images(WIDE)
    model.side_files = {**model.side_files, "processor_config.json": {key: "[OTHER]"}}
    with pytest.raises(jm.JaxModelsError, match=f"{key} must be"):
        model.preprocess_images(WIDE)
