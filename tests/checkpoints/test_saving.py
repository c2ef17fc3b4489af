import itertools
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import jax
import numpy as np
import pytest
import torch
import transformers
from flax import nnx
from safetensors.torch import load_file

import jaxmodels as jm
from jaxmodels.checkpoints import writing
from jaxmodels.checkpoints.source import open_checkpoint
from tests.common import assert_close, byte_tokenizer, mesh, token_ids
from tests.marks import slow
from tests.references import build, run, tiny

IDS = token_ids(2, 8)


def contents(folder):
    return {str(p.relative_to(folder)): p.is_dir() or p.read_bytes() for p in folder.rglob("*")}


def weights(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


@pytest.mark.parametrize(
    ("options", "dtype", "tp", "dp"),
    [
        ({"attention_bias": True, "mlp_bias": True}, torch.float32, 8, 1),
        ({"family": "mistral", "sliding_window": 3}, torch.bfloat16, 2, 2),
        ({"family": "qwen2", "tie_word_embeddings": True}, torch.float16, 4, 1),
        ({"family": "qwen3", "head": False}, torch.float32, 3, 1),
    ],
)
def test_load_then_save_is_bit_equal_and_opens_in_transformers(tmp_path, options, dtype, tp, dp):
    reference = build(**options).to(dtype)
    reference.base_model.norm.float()  # files often keep their norms in float32
    reference.save_pretrained(tmp_path / "in")
    jm.save(jm.load(tmp_path / "in", mesh=mesh(tp, dp)), tmp_path / "out", max_shard_size="50KB")

    assert len(list((tmp_path / "out").glob("model-*.safetensors"))) > 1
    torch.testing.assert_close(weights(tmp_path / "out"), weights(tmp_path / "in"), rtol=0, atol=0)
    before, after = (type(reference).from_pretrained(tmp_path / name) for name in ("in", "out"))
    assert after.config.architectures == [type(reference).__name__]
    assert_close(run(after, IDS)[0].float(), run(before, IDS)[0], atol=0)


def test_the_generation_config_and_the_tokenizer_come_along(folder, tmp_path):
    generation = transformers.GenerationConfig(do_sample=True, top_p=0.5, eos_token_id=[2, 7])
    generation.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).write_text((folder / name).read_text() + "\n\n")  # to tell a copy by
    tokenizer = jm.load_tokenizer(folder)
    tokenizer(["some text"], truncation=True, max_length=3)  # this changes the backend's state
    out = tmp_path / "out"
    jm.save(jm.load(folder), out, tokenizer=tokenizer)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        assert (out / name).read_bytes() == (folder / name).read_bytes()
    assert transformers.GenerationConfig.from_pretrained(out) == generation


@pytest.mark.parametrize("change", ["tokens", "template", "splitting", "origin"])
def test_a_changed_tokenizer_is_saved_as_it_is_now(tmp_path, change):
    byte_tokenizer().save_pretrained(tmp_path / "in")
    tokenizer = jm.load_tokenizer(tmp_path / "in")
    if change == "tokens":
        tokenizer.add_tokens(["<new>"])
    elif change == "template":
        tokenizer.chat_template = "changed"
    elif change == "splitting":
        tokenizer.split_special_tokens = True
    else:
        shutil.rmtree(tmp_path / "in")
    jm.save(jm.load(tiny()), tmp_path / "out", tokenizer=tokenizer)
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert saved.encode("a<new></s>") == tokenizer.encode("a<new></s>")
    assert saved.chat_template == tokenizer.chat_template


def test_saving_replaces_the_old_model_and_keeps_other_files(folder, monkeypatch):
    (folder / "README.md").write_text("mine")
    monkeypatch.chdir(folder)
    reference = tiny(num_hidden_layers=1)
    jm.save(jm.load(reference), ".", max_shard_size=50_000)
    assert not (folder / "model.safetensors").exists()
    assert_close(jm.load(folder)(IDS).logits, run(reference, IDS).logits)
    jm.save(jm.load(folder), folder)
    names = ["README.md", "config.json", "generation_config.json", "model.safetensors"]
    assert sorted(contents(folder)) == names
    assert len({(folder / name).stat().st_mode for name in names}) == 1


def failing(function, call, error):
    calls = itertools.count()

    def wrapper(*args, **kwargs):
        if next(calls) == call:
            raise error
        return function(*args, **kwargs)

    return wrapper


def test_a_full_disk_leaves_the_old_folder_whole_and_no_new_one(folder, monkeypatch):
    model, before = jm.load(tiny(num_hidden_layers=1)), contents(folder)
    write = writing.write_safetensors
    for target in (folder, folder / "new"):
        monkeypatch.setattr(
            writing, "write_safetensors", failing(write, 1, OSError("No space left"))
        )
        with pytest.raises(jm.JaxModelsError, match="left it as it was: No space left"):
            jm.save(model, target, max_shard_size="50KB")
        assert contents(folder) == before


@pytest.mark.parametrize("move", range(6))
def test_an_interrupt_at_any_move_leaves_the_old_folder_whole(folder, monkeypatch, move):
    model, before = jm.load(tiny(num_hidden_layers=1)), contents(folder)
    monkeypatch.setattr(Path, "rename", failing(Path.rename, move, KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        jm.save(model, folder)
    assert contents(folder) == before


def test_what_a_killed_save_set_aside_is_pointed_out_and_never_deleted(folder):
    model = jm.load(folder)
    (folder / ".jaxmodels-old").mkdir()
    (folder / "config.json").rename(folder / ".jaxmodels-old" / "config.json")
    before = contents(folder)
    for call in (lambda: jm.load(folder), lambda: jm.save(model, folder)):
        with pytest.raises(jm.JaxModelsError, match=r"\.jaxmodels-old"):
            call()
    assert contents(folder) == before


@pytest.mark.parametrize("has_locks", [True, slow(False)])
def test_a_save_waits_for_the_one_that_is_under_way(folder, monkeypatch, has_locks):
    """The system's lock is on an open file, so it holds between threads as between processes."""
    if not has_locks:
        monkeypatch.setattr("fcntl.flock", Mock(side_effect=OSError("No locks available")))
    first, second = jm.load(tiny(num_hidden_layers=1)), jm.load(tiny(num_hidden_layers=3))
    write, is_writing, has_overtaken = writing.write_safetensors, threading.Event(), []

    def pausing(*args):
        if not is_writing.is_set():
            is_writing.set()
            has_overtaken.append(second_is_done.wait(1))
        write(*args)

    monkeypatch.setattr(writing, "write_safetensors", pausing)
    second_is_done = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        under_way = pool.submit(jm.save, first, folder, max_shard_size="50KB")
        assert is_writing.wait(60)
        jm.save(second, folder)
        second_is_done.set()
        under_way.result()
    assert has_overtaken == [False]
    assert sorted(contents(folder)) == [
        "config.json",
        "generation_config.json",
        "model.safetensors",
    ]
    jax.tree.map(assert_close, jm.load(folder).state_dict(), second.state_dict())


def test_a_load_that_a_save_overtakes_is_refused_and_never_a_mixture(folder):
    model, opened = jm.load(folder), open_checkpoint(folder)
    tensors = opened.weights().tensors
    jm.save(jax.tree.map(lambda x: np.asarray(x) + 1, model), folder)
    for read in (tensors["lm_head.weight"].read, opened.weights):
        with pytest.raises(jm.JaxModelsError, match="replaced while it was being read"):
            read()


def without_a_layer(model):
    del model.model.layers[1]


def without_its_first_layer(model):
    del model.model.layers[0]


def with_a_layer_twice(model):
    model.model.layers.append(nnx.clone(model.model.layers[0]))


def with_a_narrower_feed_forward(model):
    model.model.layers[0].mlp = jm.load(tiny(intermediate_size=8)).model.layers[0].mlp


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (without_a_layer, r"layers\.1\.mlp\.up_proj\.weight is missing"),
        (without_its_first_layer, r"layers\.1\.mlp\.up_proj\.weight is missing"),
        (with_a_layer_twice, r"layers\.2\.mlp\.up_proj\.weight has no place"),
        (with_a_narrower_feed_forward, r"has shape \(8, "),
    ],
)
def test_weights_that_their_config_would_not_load_are_not_saved(folder, change, problem):
    model, before = jm.load(folder), contents(folder)
    change(model)
    with pytest.raises(jm.JaxModelsError, match=problem):
        jm.save(model, folder)
    with pytest.raises(jm.JaxModelsError, match=problem):
        jm.save_lora(jm.add_lora(model), folder / "adapter")
    assert contents(folder) == before


@pytest.mark.parametrize("layer", [1, slow(2)])
def test_a_model_that_lost_a_layer_is_saved_once_its_config_says_so(tmp_path, layer):
    model, reference = jm.load(tiny(num_hidden_layers=3)), build(num_hidden_layers=3)
    del model.model.layers[layer], reference.model.layers[layer]
    model.config = replace(model.config, num_hidden_layers=2)
    jm.save(model, tmp_path)
    assert_close(jm.load(tmp_path)(IDS).logits, run(reference, IDS, use_cache=False).logits)


def test_a_sliding_layer_is_not_saved_in_the_place_of_a_full_one(tmp_path):
    model = jm.load(tiny("gemma2", num_hidden_layers=3, sliding_window=4))
    del model.model.layers[1]
    model.config = model.config.with_layers(2)
    with pytest.raises(jm.JaxModelsError, match=r"layers\.1.* window=4, and by the config None"):
        jm.save(model, tmp_path)


def test_the_files_of_an_embedding_module_that_we_cannot_run_are_saved_as_they_were(folder):
    (folder / "modules.json").write_text('[{"path": "1_CNN", "type": "models.CNN"}]')
    (folder / "1_CNN").mkdir()
    for name in ("cnn_config.json", "pytorch_model.bin"):
        (folder / "1_CNN" / name).write_text(f"the {name}")
    jm.save(jm.load(folder), folder / "out")
    assert contents(folder / "out" / "1_CNN") == contents(folder / "1_CNN")


def test_bad_arguments_write_nothing(folder):
    model, before = jm.load(folder), contents(folder)
    for target, options, message in [
        (folder, {"max_shard_size": "big"}, "max_shard_size"),
        (folder, {"tokenizer": "gpt2"}, "Expected a transformers tokenizer"),
        (folder / "config.json", {}, "Not a directory"),
    ]:
        with pytest.raises(jm.JaxModelsError, match=message):
            jm.save(model, target, **options)
    assert contents(folder) == before


def test_cast_weights_on_the_host_are_saved_as_they_are(folder):
    (folder / "model-best-of-3.safetensors").write_text("mine")
    model = jm.load(folder, mesh=mesh(2), dtype="bfloat16")
    model = jax.tree.map(lambda x: np.float32(x) * 1.001, model)
    model.generation_config = {"top_k": np.int64(3)}
    jm.save(model, folder)
    saved = transformers.AutoModelForCausalLM.from_pretrained(folder)
    expected = tiny().lm_head.weight.bfloat16().float() * 1.001
    assert_close(saved.lm_head.weight.detach(), expected, atol=0)
    assert (folder / "model-best-of-3.safetensors").exists()
