import json
import shutil
from functools import cache
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file

import jaxmodels as jm
from jaxmodels.cli import main
from tests.common import assert_close, byte_tokenizer, mesh
from tests.magma_reference import (
    ADAPTERS,
    GPTJ_SIZES,
    IMAGE_SIZE,
    IMAGE_TOKENS,
    NEO_CONFIG,
    VOCAB,
    Magma,
    clip_pixels,
    clip_resnet,
    photo,
)
from tests.marks import exhaustive, slow
from tests.processes import python
from tests.references import tiny

TOKENIZER = byte_tokenizer()
FIRST, SECOND = photo(), photo(50, 120, seed=1)
MARKS = [VOCAB - 1] * IMAGE_TOKENS
GREEDY = {"max_new_tokens": 6, "temperature": 0}
reference_for = cache(lambda name="version 1": Magma(ADAPTERS[name], name != "mixed"))


def ids(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


def load(files, **options):
    return jm.load_magma(*files, **{"lm_config": GPTJ_SIZES} | options)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return reference_for().save(tmp_path_factory.mktemp("magma"))


@pytest.fixture(scope="module")
def generator(files):
    return jm.Generator(load(files, mesh=mesh(2, 2)), TOKENIZER)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("name", "tp"), [slow("version 2", 4), slow("parallel", 3)])
def test_the_other_kinds_of_adapter_give_the_references_logits(tmp_path, name, tp):
    """Without an image, which would compile the ResNet again."""
    reference = reference_for(name)
    model = load(reference.save(tmp_path), mesh=mesh(tp))
    assert_close(model([[7, 8, 9]]).logits[0], reference([[7, 8, 9]]))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "tp"),
    [
        slow("mixed", 2),
        *map(exhaustive, ["version 1", "version 2", "parallel", "scaled"], [1, 4, 3, 8]),
    ],
)
def test_the_prefix_logits_and_caption_are_the_references(tmp_path, name, tp):
    reference = reference_for(name)
    model, pixels = load(reference.save(tmp_path), mesh=mesh(tp)), clip_pixels(FIRST)[None]
    assert_close(model.embed_images(pixels), reference.image_prefix(torch.tensor(pixels)))
    logits = model([[7, *MARKS, 8, 9]], pixel_values=pixels).logits
    assert_close(logits[0], reference([[7], FIRST, [8, 9]]))
    (result,) = jm.Generator(model, TOKENIZER).generate([FIRST, "A"], **GREEDY)
    assert result.token_ids == reference.greedy([FIRST, ids("A")], 6)


@pytest.mark.slow
def test_quantized_and_scanned_it_computes_with_its_rounded_weights(files):
    model = load(files, mesh=mesh(2), quantize="int8", scan_layers=True)
    rounded, weights = Magma(ADAPTERS["version 1"]), model.state_dict()
    for name, tensor in rounded.original_state().items():
        if tensor.ndim == 2:
            assert_close(weights[name], tensor, atol=tensor.abs().max().item() / 250)
            tensor.copy_(torch.tensor(weights[name]))
    logits = model([[7, *MARKS, 8]], pixel_values=clip_pixels(FIRST)[None]).logits
    assert_close(logits[0], rounded([[7], FIRST, [8]]))


@pytest.mark.slow
def test_prompts_mix_images_and_text_in_any_order_and_batch(generator, tmp_path):
    SECOND.save(tmp_path / "second.png")
    prompts = [
        ["Is", np.asarray(FIRST), " like", tmp_path / "second.png", "?"],
        SECOND,
        "Only text",
        [FIRST, [5, 6], SECOND, FIRST],
        [SECOND, "Hi"],
    ]
    parts = [
        [[1, *ids("Is")], FIRST, ids(" like"), SECOND, ids("?")],
        [SECOND],
        [[1, *ids("Only text")]],
        [FIRST, [5, 6], SECOND, FIRST],
        [SECOND, ids("Hi")],
    ]
    results = generator.generate(prompts, **GREEDY)
    assert [r.token_ids for r in results] == [reference_for().greedy(p, 6) for p in parts]
    assert results[3].prompt_tokens == 3 * IMAGE_TOKENS + 2
    assert "".join(generator.stream(prompts[0], **GREEDY)) == results[0].text
    assert generator.generate([FIRST, SECOND], **GREEDY)[1] == results[1]  # images alone: one each


@pytest.mark.slow
def test_the_heads_extra_rows_are_never_sampled(generator):
    assert dict(generator.model.generation_config) == {
        "do_sample": True,
        "max_new_tokens": 100,
        "temperature": 0.7,
        "top_p": 0.9,
    }
    (result,) = generator.generate(FIRST, seed=0, repetition_penalty=1.2)
    assert len(result.token_ids) == 100
    assert max(result.token_ids) < VOCAB


@pytest.mark.slow
def test_rows_take_their_own_images_under_jit_and_in_a_users_loop(generator):
    model, parts = generator.model, [[FIRST, [7], SECOND], [[8, 9], SECOND, [3, 4, 5]]]
    tokens = np.array([[*MARKS, 7, *MARKS], [8, 9, *MARKS, 3, 4, 5], [*MARKS[1:], *[3] * 6]])
    pixels = jm.load_images([FIRST, SECOND, SECOND, FIRST, FIRST, FIRST], IMAGE_SIZE)
    pixels = pixels.reshape(3, 2, *pixels.shape[1:])
    logits = jax.jit(lambda m, x, p: m(x, pixel_values=p).logits)(model, tokens, pixels)
    assert_close(logits[:2], torch.stack([reference_for()(each) for each in parts]))
    assert np.isnan(logits[2]).all()
    with pytest.raises(jm.JaxModelsError, match=r"258 4 times for each image.*\[8, 4, 3\]"):
        model(tokens, pixel_values=pixels)
    embeds = model.embed_inputs(tokens[:2], pixels[:2])
    state = jm.prefill(model, tokens[:2], model.new_cache(2, 16), inputs_embeds=embeds)
    assert state.token.tolist() == [reference_for().greedy(each, 1)[0] for each in parts]


@pytest.mark.slow
def test_gradients_are_torchs_and_statistics_get_none(tmp_path):
    reference, pixels = Magma(ADAPTERS["scaled"]), clip_pixels(FIRST)[None]
    model = load(reference.save(tmp_path), mesh=mesh(4))
    reference([FIRST, [8, 9]]).square().mean().backward()
    grads = jax.jit(
        jax.grad(lambda m: (m([[*MARKS, 8, 9]], pixel_values=pixels).logits ** 2).mean())
    )
    actual, theirs = grads(model).state_dict(), reference.state_dict(keep_vars=True)
    for name, weight in zip(reference.original_state(), theirs.values(), strict=True):
        if "num_batches" not in name:
            assert_close(actual[name], 0 * weight if weight.grad is None else weight.grad)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "vision_dtype", "expected"),
    [
        ("auto", None, ("float16", "float16")),
        exhaustive("auto", "float32", ("float16", "float32")),
        ("float32", "bfloat16", ("float32", "bfloat16")),
    ],
)
def test_each_part_has_its_precision_and_keeps_it_when_saved(
    tmp_path, dtype, vision_dtype, expected
):
    reference, folder = reference_for(), tmp_path / "saved"
    files = reference.save(tmp_path, torch.float16)
    model = load(files, mesh=mesh(4), dtype=dtype, vision_dtype=vision_dtype)
    jm.save(model, folder)
    again = jm.reshard(jm.load(folder), mesh(2))
    assert (again.config, again.generation_config) == (model.config, model.generation_config)
    for name, saved in load_file(folder / "model.safetensors").items():
        wanted = getattr(torch, expected[name.startswith("image_prefix")])
        assert torch.equal(saved, reference.original_state()[name].half().to(wanted))
    for part, wanted in zip((again.model, again.image_prefix), expected, strict=True):
        assert {leaf.dtype.name for leaf in jax.tree.leaves(part)} == {wanted}
    logits = again([[*MARKS, 8]], pixel_values=clip_pixels(FIRST)[None]).logits
    assert_close(logits[0], reference([FIRST, [8]]), atol=0.15)


def test_format_1_still_opens():
    """The folder was written when the format was introduced. Never write it again."""
    folder = Path(__file__).parents[1] / "data" / "magma-format-1"
    model = jm.load(folder, dtype="float32")
    expected = json.loads((folder / "expected.json").read_text())  # by the torch reference
    logits = model([[*MARKS, 8]], pixel_values=clip_pixels(FIRST)[None]).logits
    assert_close(logits[0, -1], expected)


def test_sizes_that_the_tensors_contradict_are_listed_together(files):
    with pytest.raises(jm.JaxModelsError) as caught:
        jm.load_magma(*files)
    pairs = [(4096, 60), (28, 2), (50258, 259), (16384, 70), (50400, 270)]
    for problem, (ours, theirs) in zip(caught.value.problems, pairs, strict=True):
        assert f"is {ours} in the GPT-J config, but {theirs} in the tensors" in problem
    with pytest.raises(jm.JaxModelsError, match=r"(?s)jax isn't true.*layers.* 3 in"):
        load(files, lm_config=NEO_CONFIG | {"jax": False, "num_layers": 3})
    with pytest.warns(UserWarning, match=r"doesn't use: .*h\.1\.ln_1"):
        shallow = load(files, lm_config=NEO_CONFIG | {"num_layers": 1}, check_config=False)
    assert len(shallow.model.layers) == 1


def test_an_option_that_would_be_ignored_is_refused(files):
    with pytest.raises(jm.JaxModelsError, match="from config_yaml and lm_config alone"):
        load(files, config=jm.MagmaConfig())


def test_a_bad_option_is_refused_before_a_remote_file_is_fetched(files, monkeypatch):
    monkeypatch.setattr("jaxmodels.checkpoints.magma._is_on_disk", lambda source: False)
    assert load(files, abstract=True).config.encoder_width < 96  # so the file was read after all
    monkeypatch.setattr("jaxmodels.checkpoints.magma.read_weights", None)
    with pytest.raises(jm.JaxModelsError, match="'int3' isn't supported"):
        load(files, quantize="int3")


def test_every_missing_and_unexpected_name_is_listed(tmp_path):
    missing = ["lm.transformer.h.1.mlp.1.adapter.2.bias", "image_prefix.enc.layer2.0.bn3.weight"]
    files = reference_for().save(tmp_path, drop=missing, surprise=torch.ones(1))
    with pytest.raises(jm.JaxModelsError) as caught:
        load(files)
    expected = [f"{name} is missing" for name in missing] + ["surprise isn't used"]
    assert sorted(caught.value.problems) == sorted(expected)
    with pytest.raises(jm.JaxModelsError, match="surprise isn't used"):
        load(reference_for().save(tmp_path, surprise=torch.ones(1)))


@pytest.mark.slow
def test_adapters_that_only_the_yaml_has_can_be_fresh(files):
    settings = yaml.safe_load(files[1].read_text()) | {"image_embed_dropout_prob": "1e-1"}
    settings["adapter_config"]["attention"] = {}
    with pytest.raises(jm.JaxModelsError, match='fresh="adapters"'):
        load([files[0], settings])
    state = load([files[0], settings], fresh="adapters").state_dict()
    assert np.abs(state["lm.transformer.h.1.attn.adapter.0.weight"]).max() == np.float32(2e-3)


@pytest.mark.slow
def test_an_array_of_two_axes_is_ids_or_a_grey_image_by_its_dtype(generator):
    grey = FIRST.convert("L")
    for prompt, parts in [
        (np.asarray(grey), [grey.convert("RGB")]),
        ([FIRST, np.array([[65, 66]])], [FIRST, [65, 66]]),
    ]:
        (result,) = generator.generate(prompt, **GREEDY)
        assert result.token_ids == reference_for().greedy(parts, 6)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("clip_resnet_large", "clip", "'clip' is a vision transformer"),
        ("clip_resnet_large", "nfresnet50", "'nfresnet50' is a normalizer-free"),
        ("encoder_name", "encoder", "needs an encoder_name"),
        ('"normal"', '"parallel"', "mlp adapters are .*'normal'.* asks for .*'parallel'"),
        ("adapter_config", "adapters", "asks for none"),
        ("layernorm: true", "layernorm: false", "set use_image_embed_layernorm to true"),
        ("image_size: 64", "image_size: 50", "multiple of 32"),
        ("null,", "[,", "isn't valid YAML"),
    ],
)
def test_a_yaml_file_that_does_not_fit_is_named(files, tmp_path, old, new, message):
    (tmp_path / "other.yml").write_text(files[1].read_text().replace(old, new))
    with pytest.raises(jm.JaxModelsError, match=message):
        load([files[0], tmp_path / "other.yml"])


@pytest.mark.parametrize(
    ("depths", "width", "count"),
    [((4, 6, 10, 6), 80, 65_619_640), ((6, 8, 18, 8), 96, 136_202_640)],
)
def test_the_published_encoders_have_open_clips_names_and_shapes(depths, width, count):
    with torch.device("meta"):
        theirs = clip_resnet(depths, width)
    config = jm.MagmaConfig(encoder_layers=depths, encoder_width=width, num_hidden_layers=1)
    ours = jm.Magma(config, rngs=None).image_prefix.enc
    shapes = {
        jax.tree_util.keystr(path[:-1], simple=True, separator="."): leaf.shape
        for path, leaf in jax.tree.leaves_with_path(ours)
    }
    assert shapes == {n: t.shape for n, t in theirs.state_dict().items() if "batches" not in n}
    assert sum(weight.numel() for weight in theirs.parameters()) == count


def test_mistakes_in_prompts_are_named(generator, tmp_path):
    FIRST.save(file := str(tmp_path / "cat.jpg"))
    for prompts, message in [
        ([file, "A picture of"], r"pass Path\("),
        ([["https://example.com/no.jpg", "A picture of"]], r"pass Path\("),
        ([tmp_path / "dog.jpg", "A"], "no file .*dog.jpg"),
        ([[FIRST] * 64], "256 tokens.*context of 256"),
    ]:
        with pytest.raises(jm.JaxModelsError, match=message):
            generator.generate(prompts)
    with pytest.raises(jm.JaxModelsError, match="takes no images"):
        jm.Generator(jm.load(tiny())).generate([FIRST, [5]])


@pytest.mark.slow
def test_caption_reads_the_original_files_or_a_saved_folder(
    files, generator, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    jm.save(generator.model, "saved", tokenizer=TOKENIZER)
    shutil.copy(files[1], "magma.yml")
    Path("lm.json").write_text(json.dumps(NEO_CONFIG))
    FIRST.save("a.png")
    SECOND.save("b.png")
    flags = ["--dtype=float32", "--temperature=0", "--max-new-tokens=6", "--tp=2", "--dp=2"]
    expected = [
        reference_for().greedy([image, ids("A picture of")], 6) for image in (FIRST, SECOND)
    ]

    main(["caption", "saved", "a.png", *flags])
    assert capsys.readouterr().out == TOKENIZER.decode(expected[0], skip_special_tokens=True) + "\n"
    original = ["--config=magma.yml", "--lm-config=lm.json", "--tokenizer=saved", "--json"]
    main(["caption", str(files[0]), "a.png", *original, "b.png", *flags])
    lines = capsys.readouterr().out.splitlines()
    assert [json.loads(line)["token_ids"] for line in lines] == expected
    for arguments, message in [
        (["saved", "c.png"], "no file c.png"),
        ([str(files[0]), "a.png"], "--config"),
    ]:
        with pytest.raises(SystemExit, match="2"):
            main(["caption", *arguments])
        assert message in capsys.readouterr().err


@pytest.mark.slow
def test_loading_needs_no_torch(files):
    code = f"""
import sys
sys.modules["torch"] = None
import jaxmodels as jm
print(jm.load_magma(*sys.argv[1:], lm_config={GPTJ_SIZES}).num_parameters())
"""
    assert python(code, *map(str, files)) == str(
        sum(p.numel() for p in reference_for().parameters())
    )
