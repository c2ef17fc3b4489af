"""A real checkpoint, from the hub, against transformers."""

import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

import jaxmodels as jm
from tests.common import SMOL, assert_close, mesh
from tests.marks import exhaustive
from tests.references import greedy, run
from tests.test_installed import RECORD

pytestmark = pytest.mark.hub
QUESTION = [{"role": "user", "content": "Why is the sky blue?"}]


@pytest.fixture(scope="module")
def tokenizer():
    return jm.load_tokenizer(SMOL)


@pytest.fixture(scope="module")
def expected(tokenizer):
    reference = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32")
    ids = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    return ids, run(reference, [ids]).logits, greedy(reference, ids, 32)


@pytest.mark.parametrize(
    ("tp", "dp"),
    [(4, 1), *(exhaustive(*each) for each in [(1, 1), (2, 1), (3, 1), (8, 1), (2, 2)])],
)
def test_logits_and_greedy_text_match(tokenizer, expected, tp, dp, record_property):
    ids, logits, answer = expected
    model = jm.load(SMOL, mesh=mesh(tp, dp), dtype="float32")
    output = model([ids])
    record_property("max_error", float(abs(output.logits - logits.numpy()).max()))
    assert_close(output.logits, logits, atol=1e-3)
    assert len({s.data.tobytes() for s in output.last_hidden_state.addressable_shards}) == 1
    result = jm.Generator(model, tokenizer).chat(QUESTION, max_new_tokens=32)
    assert result.token_ids == answer
    assert result.text == tokenizer.decode(answer)


def test_the_record_for_tests_without_torch_is_transformers_own(expected):
    ids, logits, answer = expected
    loss = torch.nn.functional.cross_entropy(logits[0, :-1], torch.tensor(ids[1:])).item()
    own = {"question": QUESTION[0]["content"], "prompt": ids, "answer": answer[:8]}
    assert own | {"loss": pytest.approx(loss, abs=1e-5)} == RECORD


def test_the_tokenizer_keeps_its_digit_rule(tokenizer):
    assert tokenizer.encode("Steps:\n\n1. Go")[2] == 1116  # both newlines


@pytest.mark.parametrize(
    "load_tokenizer", [exhaustive(jm.load_tokenizer), transformers.AutoTokenizer.from_pretrained]
)
def test_saving_gives_back_the_published_files(tmp_path, load_tokenizer):
    model = jm.load(SMOL, mesh=mesh(4), revision="main")
    assert model.dtype == "bfloat16"
    jm.save(model, tmp_path, tokenizer=load_tokenizer(SMOL))
    published = load_file(hf_hub_download(SMOL, "model.safetensors"))
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), published, rtol=0, atol=0)
    assert jm.load_tokenizer(tmp_path).encode("Steps:\n\n1. Go")[2] == 1116
