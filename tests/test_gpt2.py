"""The published GPT-2, against transformers."""

import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

import jaxmodels as jm
from tests.common import assert_close, mesh
from tests.references import greedy, run

pytestmark = pytest.mark.hub
GPT2 = "openai-community/gpt2"


@pytest.fixture(scope="module")
def model():
    return jm.load(GPT2, mesh=mesh(5))


def test_logits_and_greedy_text_match(model, record_property):
    reference, tokenizer = (
        transformers.GPT2LMHeadModel.from_pretrained(GPT2),
        jm.load_tokenizer(GPT2),
    )
    ids = tokenizer.encode(prompt := "The lighthouse keeper counted 1,204 ships, and")
    logits, expected = model([ids]).logits, run(reference, [ids]).logits
    record_property("max_error", float(abs(logits - expected.numpy()).max()))
    assert_close(logits, expected, atol=1e-3)
    (result,) = jm.Generator(model, tokenizer).generate(prompt, max_new_tokens=32)
    assert result.token_ids == greedy(reference, ids, 32)


def test_saving_gives_back_the_published_weights(model, tmp_path):
    """Under the prefix that transformers writes today, and without the stored causal masks."""
    jm.save(model, tmp_path)
    published = load_file(hf_hub_download(GPT2, "model.safetensors"))
    weights = {f"transformer.{n}": x for n, x in published.items() if not n.endswith(".attn.bias")}
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), weights, rtol=0, atol=0)
