import numpy as np
import pytest
import transformers

import jaxmodels as jm
from tests.common import assert_close, mesh, token_ids
from tests.magma_reference import build_gptj
from tests.marks import exhaustive, slow
from tests.references import build, build_bert, run


@pytest.mark.parametrize(
    ("make", "size", "options"),
    [
        (build_gptj, 270, {"mesh": (4, 1), "scan_layers": True}),
        slow(lambda: build(tie_word_embeddings=True), 90, {"mesh": (2, 1, 2), "serialize": 2}),
        exhaustive(build, 104, {"mesh": (3, 1)}),
        slow(lambda: build_bert("BertForMaskedLM"), 103, {"mesh": (2, 2)}),
    ],
)
def test_resizing_gives_transformers_model(make, size, options, tmp_path):
    reference = make()
    before = reference.config.vocab_size
    model = jm.load(reference, **options | {"mesh": mesh(*options["mesh"])})
    resized, ids = jm.resize_token_embeddings(model, size), token_ids(2, 6, vocab_size=size)
    reference.resize_token_embeddings(size, mean_resizing=False)
    for weight in (each.data for each in reference.parameters() if len(each) == size):
        weight[before:] = weight[:before].mean(dim=0)
    ids[:, -1] = size - 1
    assert_close(resized(ids).logits, run(reference, ids).logits)
    jm.save(resized, tmp_path)
    again = getattr(transformers, type(reference).__name__).from_pretrained(tmp_path)
    assert_close(resized(ids).logits, run(again, ids).logits)
    assert model.config.vocab_size == before


def test_it_keeps_lora_and_names_mistakes():
    model = jm.add_lora(jm.load(build(pad_token_id=100)), dropout=0.1)
    before, after = model.state_dict(), jm.resize_token_embeddings(model, 102).state_dict()
    for name in (name for name in before if "layers" in name):
        np.testing.assert_array_equal(after[name], before[name])
    for size, message in [(0, "size must be"), (50, "pad_token_id must be below")]:
        with pytest.raises(jm.JaxModelsError, match=message):
            jm.resize_token_embeddings(model, size)
