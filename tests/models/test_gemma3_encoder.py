"""Gemma 3 with `use_bidirectional_attention`, as EmbeddingGemma has it."""

import jax
import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import jaxmodels as jm
from jaxmodels.models.gemma3 import Gemma3Encoder, Gemma3EncoderConfig
from tests.common import assert_close, byte_tokenizer, mesh, token_ids
from tests.marks import exhaustive
from tests.references import build

TEXTS = ["a", "A text that is much longer than the window.", "A short one"]
OPTIONS = {
    "use_bidirectional_attention": True,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 7,
    "query_pre_attn_scalar": 3,
    "vocab_size": 259,
}


def embedder():
    return build("gemma3_text", head=False, **OPTIONS)


@pytest.mark.slow
def test_a_sentence_transformers_folder_gives_its_vectors_and_is_saved_as_one(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.pad_token, tokenizer.chat_template = "<pad>", None
    for part in (embedder(), tokenizer):
        part.save_pretrained(tmp_path / "base")
    linear = {"bias": False, "activation_function": torch.nn.Identity()}
    layers = [
        modules.Transformer(str(tmp_path / "base")),
        modules.Pooling(72, "mean"),
        modules.Dense(72, 96, **linear),
        modules.Dense(96, 72, **linear),
        modules.Normalize(),
    ]
    theirs = SentenceTransformer(modules=layers, device="cpu", prompts={"query": "query: "})
    theirs.save(str(folder := tmp_path / "theirs"), create_model_card=False)
    expected = theirs.encode(TEXTS, prompt_name="query")

    model, tokenizer = jm.load(folder, mesh=mesh(4, 2)), jm.load_tokenizer(folder)
    assert type(model) is Gemma3Encoder
    assert_close(jm.embed(model, tokenizer, TEXTS, prompt_name="query"), expected)
    jm.save(model, tmp_path / "ours", tokenizer=tokenizer)
    again = SentenceTransformer(str(tmp_path / "ours"), device="cpu")
    assert_close(again.encode(TEXTS, prompt_name="query"), expected, atol=0)
    assert jm.load(tmp_path / "ours", abstract=True).config == model.config


@pytest.mark.parametrize("sizes", [exhaustive({"pp": 2, "tp": 2}), exhaustive({"cp": 2, "tp": 2})])
def test_a_packed_row_has_the_gradients_of_its_texts(sizes):
    reference, ids = embedder(), token_ids(150)
    model = jm.load(reference, mesh=mesh(**sizes))
    texts = np.split(ids, [131, 132])
    sum(reference(torch.tensor(text)[None])[0][..., 0].mean() for text in texts).backward()

    positions = np.concatenate([np.arange(len(text)) for text in texts])
    shares = np.concatenate([np.full(len(text), 1 / len(text)) for text in texts])

    def loss(model):
        return (model(ids[None], position_ids=positions[None]).last_hidden_state[0, :, 0]) @ shares

    gradients = jax.jit(jax.grad(loss))(model).state_dict()
    for name, weight in reference.named_parameters():
        assert_close(gradients[name], weight.grad)


def test_it_has_no_language_head(tmp_path):
    embedder().config.save_pretrained(tmp_path)
    with pytest.raises(jm.JaxModelsError, match="isn't supported; choose from Gemma3TextModel"):
        jm.load(tmp_path, architecture="ForCausalLM")


@pytest.mark.slow
def test_embeddinggemma_is_planned_and_traced():
    sizes = {"hidden_size": 768, "intermediate_size": 1152, "num_hidden_layers": 24}
    heads = {"num_attention_heads": 3, "num_key_value_heads": 1, "sliding_window": 512}
    entries = sizes | heads | {"vocab_size": 262144, "max_position_embeddings": 2048}
    model = Gemma3Encoder(Gemma3EncoderConfig(**entries), rngs=None)
    with torch.device("meta"):
        reference = transformers.Gemma3TextModel(transformers.Gemma3TextConfig(**entries))
    assert model.num_parameters() == reference.num_parameters() == 302_863_104
    assert jm.plan(model.config, dtype="float32").weights == 4 * 302_863_104
    ids = jax.ShapeDtypeStruct((2, 2048), "int32")
    output = jax.eval_shape(lambda model, ids: model(ids), model, ids)
    assert output.last_hidden_state.shape == (2, 2048, 768)
