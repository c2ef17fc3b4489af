"""SmolVLM against a tiny seeded Idefics3 from transformers, and against its processor."""

import base64
import io
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import optax
import peft
import pytest
import torch
import transformers
from PIL import Image

import jaxmodels as jm
from jaxmodels.cli import main
from jaxmodels.engine.prompts import tokenize_prompt
from jaxmodels.models.smolvlm.config import SmolVLMConfig
from jaxmodels.models.smolvlm.model import SmolVLM
from jaxmodels.sharding.memory import device_bytes
from tests.common import assert_close, byte_tokenizer, edit_json, mesh
from tests.examples import tokenized
from tests.marks import exhaustive, slow
from tests.references import randomized, tiny, with_weights_of
from tests.smolvlm_reference import (
    IMAGE,
    SETTINGS,
    SQUARE,
    TALL,
    TEMPLATE,
    TILE,
    TOKENS_PER_TILE,
    WIDE,
    assistant,
    build,
    continuation,
    inputs_of,
    labelled,
    mean_loss,
    picture,
    processor,
    reference,
    user,
)

PROCESSOR = processor()
CHATS = [
    [user(WIDE, "What?"), assistant("A cat"), user("And", TALL, "?"), assistant("A dog")],
    [user("Hi"), assistant("Hello")],
    [user(SQUARE, "Describe this image."), assistant("Red")],
]
ROWS = [{"messages": CHATS[0]}, {"messages": CHATS[1]}, {"image": SQUARE, "caption": "Red"}]
# Three rows, which have six tiles, none and five.
BATCH = PROCESSOR(
    text=["<image>a<image>b", "no image", "c<image>"],
    images=[[WIDE, TALL], [], [SQUARE]],
    padding=True,
    return_tensors="pt",
)


def arrays(inputs):
    return {name: x.numpy() for name, x in inputs.items()}


@torch.no_grad()
def assert_same_logits(model, expected):
    real = BATCH["attention_mask"].numpy() == 1
    assert_close(np.asarray(model(**arrays(BATCH)).logits)[real], expected(**BATCH).logits[real])


def greedy(messages, count=5, prepare=PROCESSOR):
    return continuation(reference(), inputs_of(prepare, messages), count)


def encoded(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    reference().save_pretrained(folder := tmp_path_factory.mktemp("smolvlm"))
    PROCESSOR.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def tokenizer(saved):
    return jm.load_tokenizer(saved)


@pytest.fixture(scope="module")
def generator(saved, tokenizer):
    return jm.Generator(jm.load(saved), tokenizer)


@pytest.fixture
def outline(saved):
    return jm.load(saved, abstract=True)


@pytest.fixture
def command(monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    WIDE.save("wide.png")
    TALL.save("a tall.png")

    def run(*arguments, typed=""):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        main([*map(str, arguments), "--dtype=float32", "--json"])
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return run


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("model_type", "sizes", "options"),
    [
        slow("idefics3", (4, 2), {}),
        exhaustive("smolvlm", (6,), {"scan_layers": True}),  # two devices share each KV head
        exhaustive("smolvlm", (2, 1, 3), {}),
        exhaustive("idefics3", (3,), {"serialize": 2}),
    ],
)
def test_it_computes_the_same_and_saves_the_same(model_type, sizes, options, tmp_path):
    expected = build(model_type, tie_word_embeddings=model_type == "smolvlm")
    expected.save_pretrained(tmp_path / "theirs")
    model = jm.load(tmp_path / "theirs", mesh=mesh(*sizes), **options)
    assert_same_logits(model, expected)
    jm.save(model, tmp_path / "ours")
    again = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "ours")
    assert type(again) is type(expected)
    torch.testing.assert_close(again.state_dict(), expected.state_dict(), rtol=0, atol=0)
    with torch.no_grad():
        assert_close(again(**BATCH).logits[0], expected(**BATCH).logits[0])
    assert jm.load(tmp_path / "ours", abstract=True).config == model.config


@pytest.mark.slow
def test_the_tower_is_split_and_needs_two_all_reduces_in_a_block(saved):
    model = jm.load(saved, mesh=mesh(5), abstract=True)
    attention = model.vision_model.layers[0].self_attn
    assert device_bytes(attention.qkv_proj.weight) == 4 * 3 * 20 * 20 / 5
    report = jm.analyze(lambda m, x: m.encode_images(x), model, np.ones((1, 3, TILE, TILE), "f"))
    assert {each.kind for each in report.collectives} == {"all-reduce"}
    assert sum(each.count or 1 for each in report.collectives) == 2 * 2


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"do_image_splitting": False},
        {"size": {"longest_edge": 61}, "resample": 3},
        {"size": {"longest_edge": 7}},
        {"size": {"height": 40, "width": 19}, "image_mean": [0.1, 0.2, 0.3], "image_std": 0.3},
        {"do_resize": False, "do_normalize": False, "rescale_factor": 0.01},
        {"do_resize": False, "do_image_splitting": False, "do_rescale": False},
        exhaustive({"size": {"longest_edge": 4200}, "do_image_splitting": False}),
    ],
)
def test_the_tiles_and_their_tokens_are_the_processors(settings, outline, tokenizer):
    outline.preprocessor_config = SETTINGS | settings
    images = [WIDE, TALL, SQUARE, picture(1, 1), picture(90, 1), picture(37, 35).convert("L")]
    images.append(Image.merge("RGBA", [*picture(19, 18).split(), picture(19, 18, 1).convert("L")]))
    for image in images:
        theirs = processor(**settings)(text="<image>", images=image, add_special_tokens=False)
        np.testing.assert_array_equal(outline.preprocess_images(image), theirs["pixel_values"][0])
        assert outline.image_ids(image.size, tokenizer) == theirs["input_ids"][0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"do_center_crop": True}, "'do_center_crop' isn't supported"),
        ({"do_image_spliting": False}, "did you mean 'do_image_splitting'"),
        ({"do_resize": "no"}, "do_resize must be true or false"),
        ({"size": {"shortest_edge": 9}}, "size must be pixels"),
        ({"max_image_size": {"longest_edge": 36}}, "as the model's image_size is"),
        ({"image_std": [1, 0, 1]}, "image_std must be a number above 0"),
        ({"image_processor_type": "CLIPImageProcessor"}, "'CLIPImageProcessor' isn't supported"),
    ],
)
def test_a_setting_that_it_cannot_honour_is_refused(settings, message, outline):
    with pytest.raises(jm.JaxModelsError, match=message):
        outline.preprocessor_config = SETTINGS | settings


def test_files_that_do_not_fit_the_model_are_refused(saved, tmp_path):
    shutil.copytree(saved, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "processor_config.json", image_seq_len=9)
    with pytest.raises(jm.JaxModelsError, match="image_seq_len must be 4"):
        jm.load(tmp_path, abstract=True).preprocess_images(WIDE)
    with pytest.raises(jm.JaxModelsError, match=r"came without a preprocessor_config\.json"):
        jm.load(reference(), abstract=True).preprocess_images(WIDE)
    with pytest.raises(jm.JaxModelsError, match="must have the token <image> with the id 259"):
        jm.load(saved, abstract=True).image_ids(WIDE.size, byte_tokenizer())
    for changes, message in [
        ({"scale_factor": 3}, "must divide the 4 patches"),
        ({"vision_config": {"patch_size": [4, 4]}}, "vision_config: patch_size must be"),
        ({"text_config": {"model_type": "gpt2"}}, "text_config: model_type 'gpt2'"),
    ]:
        edit_json(tmp_path / "config.json", **changes)
        with pytest.raises(jm.JaxModelsError, match=message):
            jm.load(tmp_path)


def test_the_language_model_may_be_a_relative_of_llama():
    config = reference().config.to_dict()
    config["text_config"] |= {"model_type": "qwen3"}
    model = SmolVLM(SmolVLMConfig.from_dict(config), rngs=None)
    assert type(model.model).__name__ == "Qwen3Model"


def test_the_processor_opens_a_saved_folder_with_its_settings_and_template(saved, tmp_path):
    """From the files of transformers 4, whose template wins over the tokenizer's."""
    old = shutil.copytree(saved, tmp_path / "old")
    settings = json.loads((old / "processor_config.json").read_text())["image_processor"]
    (old / "preprocessor_config.json").write_text(json.dumps(settings | {"resample": 2}))
    edit_json(old / "processor_config.json", drop=["image_processor"])
    (old / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    (old / "chat_template.jinja").write_text("another")
    model = jm.load(old)
    model.preprocessor_config = {**model.preprocessor_config, "do_image_splitting": False}
    jm.save(model, tmp_path / "new", tokenizer=jm.load_tokenizer(old))
    assert jm.load_tokenizer(tmp_path / "new").chat_template == TEMPLATE
    found = inputs_of(transformers.AutoProcessor.from_pretrained(tmp_path / "new"), CHATS[0])
    expected = inputs_of(processor(resample=2, do_image_splitting=False), CHATS[0])
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


def test_a_mask_that_hides_part_of_a_tile_is_refused(generator):
    batch = arrays(BATCH) | {"pixel_attention_mask": BATCH["pixel_attention_mask"].numpy().copy()}
    batch["pixel_attention_mask"][0, 0, -1] = 0
    with pytest.raises(jm.JaxModelsError, match="only whole tiles"):
        generator.model(**batch)


@pytest.mark.parametrize("sizes", [slow(()), exhaustive((4, 2))])
def test_a_batch_of_chats_and_plain_prompts_is_continued_the_same(sizes, saved, tokenizer):
    model = jm.load(saved, mesh=mesh(*sizes) if sizes else None)  # None shares the fixture's code
    generator = jm.Generator(model, tokenizer, batch_size=2)
    chats = [CHATS[0][:3], CHATS[1][:1], CHATS[2][:1]]
    *answers, plain = generator.generate([*chats, [TALL, "is", WIDE]], max_new_tokens=5)
    assert [each.token_ids for each in answers] == list(map(greedy, chats))
    inputs = PROCESSOR(text="<image>is<image>", images=[TALL, WIDE], return_tensors="pt")
    assert plain.prompt_tokens == inputs["input_ids"].shape[1]
    assert plain.token_ids == continuation(reference(), inputs, 5)


@pytest.mark.slow
def test_a_chat_reuses_the_cache_of_an_image_only_if_it_is_the_same(generator, tmp_path):
    def ask(messages, shown):
        reply = generator.chat(messages, max_new_tokens=1, logprobs=True)
        with torch.no_grad():
            logits = reference()(**inputs_of(PROCESSOR, shown)).logits[0, -1]
        assert_close(reply.logprobs[0], logits.log_softmax(-1).max())
        return reply

    WIDE.save(file := tmp_path / "a.png")
    first = ask([user(file, "What?")], CHATS[0][:1])
    second = ask([user(file, "What?"), *CHATS[0][1:3]], CHATS[0][:3])
    assert second.cached_tokens >= first.prompt_tokens
    (other := picture(*WIDE.size, seed=9)).save(file)  # the same name, and the same ids
    ids = inputs_of(PROCESSOR, shown := [user(other, "What?")])["input_ids"][0].tolist()
    before_its_tokens = ids.index(generator.model.config.image_token_id)
    assert ask([user(file, "What?")], shown).cached_tokens == before_its_tokens


def test_an_image_shares_a_cache_only_under_the_same_settings(saved, tokenizer):
    model = jm.load(saved, abstract=True)

    def fingerprint(mean):
        model.preprocessor_config = {**model.preprocessor_config, "image_mean": mean}
        return tokenize_prompt("It", [WIDE, "is"], tokenizer, model, {}).images[0].fingerprint

    fingerprints = [fingerprint(mean) for mean in (0.1, 0.2, 0.3, 0.1)]
    assert (len(set(fingerprints)), fingerprints[0]) == (3, fingerprints[3])


def test_a_strip_that_would_take_gigabytes_to_scale_is_refused(generator):
    with pytest.raises(jm.JaxModelsError, match="limit for a side"):
        generator.model.preprocess_images(np.zeros((1, 2**20 + 1), np.uint8))


@pytest.mark.slow
def test_an_image_that_has_gone_ends_only_its_own_request(generator, tmp_path):
    engine, last = jm.Engine(generator.model, generator.tokenizer, cache_tokens=512), {}
    WIDE.save(file := tmp_path / "a.png")
    gone, sound = (engine.add([user(each, "What?")], max_new_tokens=5) for each in (file, TALL))
    file.unlink()
    while engine.is_busy:
        last |= {update.id: update for update in engine.step()}
    assert "There is no file" in str(last[gone].error)
    assert last[sound].completion.token_ids == greedy([user(TALL, "What?")])


@pytest.mark.slow
def test_an_image_part_may_be_spelt_as_transformers_or_openai_spell_it(generator, tmp_path):
    WIDE.save(file := tmp_path / "a.png")
    text = base64.b64encode(encoded(WIDE)).decode()
    parts = [
        {"type": "image", "image": np.asarray(WIDE), "text": None},
        {"type": "image", "path": str(file)},
        {"type": "image", "url": str(file)},
        {"type": "image", "base64": text},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{text}"}},
    ]
    for part in parts:
        messages = [{"role": "user", "content": [part, {"type": "text", "text": "What?"}]}]
        reply = generator.chat(messages, max_new_tokens=1, logprobs=True)
        assert reply.token_ids == greedy(CHATS[0][:1], 1)
        assert part is parts[0] or reply.cached_tokens == reply.prompt_tokens - 1


def test_a_reply_leaves_out_the_space_that_the_template_will_write_again(tokenizer):
    ids = tokenizer.encode("  Yes", add_special_tokens=False)
    assert jm.parse_reply(tokenizer, [user("Hi")], ids)["content"] == " Yes"


@pytest.mark.slow
def test_a_message_that_spells_the_placeholder_keeps_it_as_text(generator):
    spelt, plain = (
        generator.chat([user(WIDE, text)], max_new_tokens=1) for text in ("<image>", "abcdefg")
    )
    assert spelt.prompt_tokens == plain.prompt_tokens


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([WIDE, "<image>"], "Put the image itself in its place"),
        ([user(Path("absent.png"))], "no file absent.png"),
        ([{"role": "user", "content": [{"type": "image"}]}], "needs exactly one of image, url"),
        ([{"role": "user", "content": [{"type": "video", "path": "a"}]}], "only parts like"),
        ([{"role": "user", "content": [{"type": "image", "base64": "abcd"}]}], "isn't an image"),
        ([user("Hi"), user(WIDE) | {"role": "assistant"}], "only parts like"),
        ([user(WIDE, "\ufdd1")], r"U\+FDD1"),
        ([user(*[SQUARE] * 20)], "context of 1024"),
    ],
)
def test_a_prompt_whose_images_would_be_lost_is_refused(prompt, message, generator):
    with pytest.raises(jm.JaxModelsError, match=message):
        generator.generate([prompt])


def test_a_model_without_a_tower_refuses_image_parts():
    with pytest.raises(jm.JaxModelsError, match="only parts like"):
        jm.Generator(jm.load(tiny()), byte_tokenizer()).chat([user(WIDE, "What?")])


def examples(model, tokenizer, rows, max_length=None):
    tokens = tokenized(model, tokenizer, rows, max_length)
    return [example for row in range(len(tokens)) for example in tokens[row]]


def assert_teaches(example, messages, model):
    expected = labelled(PROCESSOR, messages)
    assert example["input_ids"].tolist() == expected["input_ids"][0].tolist()
    assert example["labels"].tolist() == expected["labels"][0].tolist()
    tiles = model.preprocess_images(example["images"])
    np.testing.assert_array_equal(tiles, expected["pixel_values"][0])


def test_data_sets_may_keep_their_images_beside_the_messages(outline, tokenizer, tmp_path):
    def bare(*indices):
        parts = [{"type": "image", "text": None, "index": index} for index in indices]
        return [{"role": "user", "content": [*parts, {"type": "text", "text": "?"}]}, answer]

    answer = assistant("Yes")
    sharegpt = [{"from": "human", "value": "<image><image>?"}, {"from": "gpt", "value": "Yes"}]
    rows = [
        {"messages": bare(None, None), "images": [WIDE, np.asarray(TALL)]},
        {"messages": bare(1, 0), "images": [TALL, {"bytes": encoded(WIDE), "path": "gone.png"}]},
        {"conversations": sharegpt, "images": [WIDE, TALL]},
        {
            "prompt": [{"role": "user", "content": "?"}],
            "completion": [answer],
            "images": [WIDE, TALL],
        },
    ]
    WIDE.save(tmp_path / "wide.png")
    TALL.save(tmp_path / "tall.png")
    parts = [{"type": "image", "path": "wide.png"}, {"type": "image", "url": "tall.png"}]
    lines = [
        {"conversations": sharegpt, "images": ["wide.png", "tall.png"]},
        {"messages": [{"role": "user", "content": [*parts, *user("?")["content"]]}, answer]},
    ]
    (tmp_path / "rows.json").write_text(json.dumps(lines))
    found = examples(outline, tokenizer, rows) + examples(
        outline, tokenizer, tmp_path / "rows.json"
    )
    assert len(found) == 6
    for example in found:
        assert_teaches(example, [user(WIDE, TALL, "?"), answer], outline)


def test_a_long_row_is_cut_before_an_image_and_never_within_it(outline, tokenizer):
    first = labelled(PROCESSOR, CHATS[0][:2])["input_ids"].shape[1]
    with pytest.warns(UserWarning, match="1 of 1 rows were cut"):
        (example,) = examples(outline, tokenizer, ROWS[:1], max_length=first + 30)
    assert len(example["input_ids"]) == first + len("u: And")
    assert (example["input_ids"] == IMAGE).sum() == 3 * TOKENS_PER_TILE
    assert example["images"] == (WIDE,)
    with pytest.raises(jm.JaxModelsError, match="nothing to learn in its first 20 tokens"):
        examples(outline, tokenizer, ROWS[:1], max_length=20)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": CHATS[0], "images": [WIDE], "image": TALL}, "the key 'image'"),
        ({"messages": [{"role": "user", "content": "<image>"}], "images": [WIDE] * 2}, "1 place"),
        ({"text": "A cat", "image": WIDE}, "a plain text can't show"),
        ({"text": "An <image>"}, "no image for it"),
        ({"input_ids": [5, IMAGE, 6]}, "no image for it"),
        ({"chosen": CHATS[2], "rejected": [CHATS[2][0], assistant("No")]}, "can hold only text"),
    ],
)
def test_a_row_whose_images_would_be_lost_is_refused(row, message, outline, tokenizer):
    with pytest.raises(jm.JaxModelsError, match=message):
        examples(outline, tokenizer, [row])


@pytest.mark.parametrize(
    ("sizes", "loading", "options"),
    [
        slow((2, 2), {}, {}),
        exhaustive((2, 1, 2), {"scan_layers": True}, {"rematerialize": True, "accumulate": 2}),
        exhaustive((6,), {}, {}),
    ],
)
def test_a_step_on_captions_and_chats_follows_transformers_gradient(
    sizes, loading, options, saved, tokenizer
):
    expected = build()
    (loss := mean_loss(expected, PROCESSOR, CHATS)).backward()
    assert expected.model.vision_model.embeddings.patch_embedding.weight.grad.abs().max() > 1e-3
    torch.optim.SGD(expected.parameters(), lr=1).step()
    model = jm.load(saved, mesh=mesh(*sizes), **loading)
    options = options | {"optimizer": optax.sgd(1.0), "steps": 1, "batch_size": 3}
    trained, metrics = jm.finetune(model, tokenizer, ROWS, eval_fraction=0, **options)
    assert_close(metrics[0]["loss"], loss, atol=1e-5)
    weights = trained.state_dict()
    for name, weight in expected.named_parameters():
        assert_close(weights[name], weight, atol=1e-5)


@pytest.mark.slow
def test_lora_is_pefts_in_the_tower_too_and_by_default_on_the_language_model(generator, tmp_path):
    config = peft.LoraConfig(r=2, lora_alpha=3, target_modules="all-linear")
    randomized(peft.get_peft_model(build(), config)).save_pretrained(tmp_path / "theirs")
    expected = peft.PeftModel.from_pretrained(build(), tmp_path / "theirs")
    adapted = jm.load_lora(generator.model, tmp_path / "theirs")
    assert_same_logits(adapted, expected)
    jm.save_lora(adapted, tmp_path / "ours")
    again = peft.PeftModel.from_pretrained(build(), tmp_path / "ours")
    torch.testing.assert_close(again.state_dict(), expected.state_dict(), rtol=0, atol=0)

    jm.save_lora(jm.add_lora(generator.model), tmp_path / "new")
    names = peft.PeftModel.from_pretrained(build(), tmp_path / "new").state_dict()
    adapters = [name for name in names if "lora_A" in name]
    assert len(adapters) == 2 * 7
    assert all(".text_model." in name for name in adapters)


@pytest.mark.exhaustive
def test_quantizing_rounds_the_language_model_and_leaves_the_tower(saved):
    model = jm.load(saved, mesh=mesh(3), quantize="int8")
    weights = model.state_dict()
    for name, weight in reference().named_parameters():
        error = np.abs(weights[name] - weight.detach().numpy()).max()
        is_rounded = weight.ndim == 2 and ("text_model" in name or "lm_head" in name)
        assert 0 < error <= weight.abs().max() / 254 + 1e-7 if is_rounded else error == 0, name
    assert_same_logits(model, with_weights_of(model, reference()))


@pytest.mark.slow
def test_a_plan_counts_the_tower_once_and_the_cache_of_the_language_model(saved):
    model = jm.load(saved, mesh=mesh(4, 2), abstract=True)
    plan = jm.plan(saved, tp=4, dp=2, batch_size=3, sequence_length=40)
    assert plan.weights == device_bytes(model)
    assert plan.cache == device_bytes(model.new_cache(3, 40).layers)
    assert jm.plan(saved, tp=4, dp=2, train="all").gradients == device_bytes(model)


@pytest.mark.exhaustive
def test_verifying_notices_a_fault_in_the_tower(saved):
    model = jm.load(saved, mesh=mesh(4, 2))
    result = jm.verify(model, saved, max_new_tokens=4)
    assert result.passed, result
    model.vision_model.post_layernorm.bias[...] += 0.01
    assert jm.verify(model, saved, max_new_tokens=4).first_divergence == "image encoder"


@pytest.mark.exhaustive
def test_the_towers_dropout_is_drawn_anew_for_each_tile():
    model = jm.load(build(vision={"attention_dropout": 0.5}))
    ids = np.full((1, 2 * TOKENS_PER_TILE), IMAGE)
    pixels = BATCH["pixel_values"][:1, [0, 0]].numpy()
    for key, differ in [(None, False), (jax.random.key(0), True)]:
        first, second = np.split(np.asarray(model.embed_inputs(ids, pixels, dropout_key=key)), 2, 1)
        assert (np.abs(first - second).max() > 1e-3) == differ


@pytest.mark.slow
def test_the_commands_take_images(command, saved):
    def ids(*arguments, **options):
        return [each["token_ids"] for each in command(*arguments, "--max-new-tokens=3", **options)]

    assert ids("caption", saved, "wide.png") == [greedy([user(WIDE, "Describe this image.")], 3)]
    whole = ["--preprocessor", '{"do_image_splitting": false}']
    assert ids("generate", saved, "Why?", "--image=wide.png", *whole) == [
        greedy([user(WIDE, "Why?")], 3, processor(do_image_splitting=False))
    ]
    typed = "/image 'a tall.png'\nWhich?\n/reset\nWhy?\n"
    assert ids("chat", saved, "--image=wide.png", typed=typed) == [
        greedy([user(WIDE, TALL, "Which?")], 3),
        greedy([user(WIDE, "Why?")], 3),
    ]


@pytest.mark.exhaustive
def test_an_adapter_from_the_command_keeps_the_settings_that_it_was_trained_with(command, saved):
    Path("rows.csv").write_text("image,prompt,caption\nwide.png,What?,A cat\n")
    whole, unsplit = '{"do_image_splitting": false}', processor(do_image_splitting=False)
    flags = ["--train=lora", "--steps=2", "--batch-size=1", "--learning-rate=0.01"]
    command("finetune", saved, "rows.csv", "-o", "run", "--preprocessor", whole, *flags)
    (found,) = command("evaluate", "run", "rows.csv")
    trained = peft.PeftModel.from_pretrained(build(), "run")
    assert_close(found["loss"], mean_loss(trained, unsplit, [CHATS[0][:2]]))
    assert found["loss"] < mean_loss(reference(), unsplit, [CHATS[0][:2]]) - 0.01
