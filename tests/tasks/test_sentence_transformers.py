"""Embeddings from the folders that sentence-transformers writes, against its own."""

import shutil

import optax
import peft
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import jaxmodels as jm
from tests.common import assert_close, byte_tokenizer, edit_json, mesh
from tests.references import build, build_bert, run_on_text, word_tokenizer, words

TEXTS = [words(count, seed=count) for count in (1, 9, 4)]
PROMPTS = {"query": "find a ", "document": "text "}


def encoder(folder):
    build_bert().save_pretrained(folder)
    word_tokenizer().save_pretrained(folder)
    return modules.Transformer(str(folder))


def saved(folder, *layers, **options):
    torch.manual_seed(0)
    model = SentenceTransformer(modules=layers, device="cpu", **options)
    model.save(str(folder), create_model_card=False)
    return SentenceTransformer(str(folder), device="cpu")


def embed(folder, **options):
    return jm.embed(jm.load(folder), jm.load_tokenizer(folder), TEXTS, **options)


@pytest.mark.slow
def test_dense_layers_and_prompts_are_applied_and_saved_again(tmp_path):
    reference = saved(
        folder := tmp_path / "theirs",
        encoder(tmp_path / "base"),
        modules.Pooling(48, ("cls", "weightedmean"), include_prompt=False),
        modules.Normalize(),
        modules.Dense(96, 20),
        modules.Dense(20, 12, bias=False, activation_function=torch.nn.Identity()),
        modules.Normalize(),
        prompts=PROMPTS,
        default_prompt_name="document",
        truncate_dim=10,
    )
    assert_close(embed(folder), reference.encode(TEXTS))
    expected = reference.encode(TEXTS, prompt_name="query", normalize_embeddings=True)
    assert_close(embed(folder, prompt_name="query", normalize=True), expected)

    model = jm.reshard(jm.load(folder), mesh(3))
    jm.save(model, tmp_path / "ours", tokenizer=jm.load_tokenizer(folder))
    again = SentenceTransformer(str(tmp_path / "ours"), device="cpu")
    assert_close(again.encode(TEXTS), reference.encode(TEXTS), atol=0)
    del reference[-1]
    assert_close(embed(folder, normalize=False), reference.encode(TEXTS))


@pytest.mark.slow
def test_an_adapters_own_modules_win_and_are_saved_with_it(tmp_path):
    layers = encoder(tmp_path / "base"), modules.Pooling(48, "cls"), modules.Normalize()
    reference = SentenceTransformer(modules=layers, device="cpu")
    reference.add_adapter(peft.LoraConfig(r=2, target_modules=["query"], init_lora_weights=False))
    reference.save(str(folder := tmp_path / "theirs"), create_model_card=False)
    assert not (folder / "config.json").exists()
    assert_close(embed(folder), reference.encode(TEXTS))

    ours = {"base_model": tmp_path / "base", "tokenizer": jm.load_tokenizer(folder)}
    jm.save_lora(jm.load(folder), tmp_path / "ours", **ours)
    again = SentenceTransformer(str(tmp_path / "ours"), device="cpu")
    assert_close(again.encode(TEXTS), reference.encode(TEXTS))


@pytest.mark.slow
def test_a_decoder_embeds_by_its_last_token(tmp_path):
    reference, tokenizer = build(vocab_size=259), byte_tokenizer()
    tokenizer.pad_token, tokenizer.chat_template = "<pad>", None
    expected = [run_on_text(reference.model, tokenizer, t).last_hidden_state[0, -1] for t in TEXTS]
    model = jm.load(reference, mesh=mesh(2, 2))
    assert_close(jm.embed(model, tokenizer, TEXTS), torch.stack(expected))

    for each in (reference, tokenizer):
        each.save_pretrained(tmp_path / "base")
    layers = modules.Transformer(str(tmp_path / "base")), modules.Pooling(72, "lasttoken")
    theirs = saved(tmp_path / "theirs", *layers, modules.Normalize(), prompts=PROMPTS)
    expected = theirs.encode(TEXTS, prompt_name="query")
    assert_close(embed(tmp_path / "theirs", prompt_name="query"), expected)


@pytest.mark.slow
def test_an_embedder_trains_through_its_pooling_head_and_is_saved_as_one(tmp_path):
    layers = (
        encoder(tmp_path / "base"),
        modules.Pooling(48),
        modules.Dense(48, 5),
        modules.Normalize(),
    )
    reference = saved(folder := tmp_path / "theirs", *layers).eval()
    inputs = jm.load_tokenizer(folder)(TEXTS[:3], padding=True, return_tensors="pt")
    reference(dict(inputs))["sentence_embedding"][:, 0].mean().backward()
    torch.optim.SGD(reference[0].parameters(), lr=0.1).step()

    model = jm.load(folder, mesh=mesh(dp=2))  # so the batch gets a row that is all padding
    head = jm.pooling_head(model)

    def loss(model, batch, key):
        hidden = model(batch["input_ids"], batch["attention_mask"]).last_hidden_state
        return head(hidden, batch["attention_mask"])[:, 0], batch["attention_mask"][:, 0]

    state = jm.TrainState.create(model, optax.sgd(0.1), loss=loss)
    state, _ = jm.train_step(state, {name: x.numpy() for name, x in inputs.items()})
    jm.save(state.model, tmp_path / "ours", tokenizer=jm.load_tokenizer(folder))
    trained = SentenceTransformer(str(tmp_path / "ours"), device="cpu").encode(TEXTS)
    assert_close(trained, reference.encode(TEXTS))
    assert abs(trained - SentenceTransformer(str(folder), device="cpu").encode(TEXTS)).max() > 0.01


def test_lower_casing_leaves_a_special_token_whole(tmp_path):
    saved(folder := tmp_path / "theirs", encoder(tmp_path / "base"), modules.Pooling(48))
    edit_json(folder / "sentence_bert_config.json", do_lower_case=True)
    edit_json(folder / "tokenizer.json", normalizer=None)
    texts = ["Red [SEP] Blue", "red [sep] blue"]
    expected = SentenceTransformer(str(folder), device="cpu").encode(texts)
    assert_close(jm.embed(jm.load(folder), jm.load_tokenizer(folder), texts), expected)


def test_a_bare_model_loads_though_its_config_names_a_head(tmp_path):
    reference = saved(tmp_path / "theirs", encoder(tmp_path / "base"), modules.Pooling(48))
    edit_json(tmp_path / "theirs" / "config.json", architectures=["BertForMaskedLM"])
    assert_close(embed(tmp_path / "theirs"), reference.encode(TEXTS))
    with pytest.raises(jm.JaxModelsError, match="is missing"):
        jm.load(tmp_path / "theirs", architecture="ForMaskedLM")


def test_what_would_change_the_result_and_is_not_followed_is_refused(tmp_path):
    layers = encoder(tmp_path / "base"), modules.Pooling(48), modules.Dense(48, 5)
    saved(good := tmp_path / "good", *layers, prompts=PROMPTS)
    with pytest.raises(jm.JaxModelsError, match="did you mean 'query'"):
        embed(good, prompt_name="querry")
    for file, changes, message in [
        ("2_Dense/config.json", {"use_residual": True}, "sets use_residual"),
        ("2_Dense/config.json", {"activation_function": "my.Tanh"}, "activation"),
        ("2_Dense/config.json", {"out_features": 6}, r"must hold just .*\(6, 48\)"),
        ("1_Pooling/config.json", {"pooling_mode": ["cls", "max"]}, "takes 48 values"),
        ("sentence_bert_config.json", {"modality_config": {"message": {}}}, "modality_config"),
        ("sentence_bert_config.json", {"query_length": 8}, "query_length"),
    ]:
        shutil.copytree(good, bad := tmp_path / "bad", dirs_exist_ok=True)
        edit_json(bad / file, **changes)
        with pytest.raises(jm.JaxModelsError, match=message):
            embed(bad)
