"""`output_attentions` on encoders, classifiers and image models, against transformers."""

import numpy as np
import pytest
import torch
import transformers

import jaxmodels as jm
from tests import smolvlm_reference
from tests.common import SIZES, assert_close, mesh, token_ids
from tests.marks import exhaustive, slow
from tests.models.test_bert_relatives import BATCH, build
from tests.references import randomized, run


def assert_same_weights(ours, theirs):
    for our_layer, their_layer in zip(ours.attentions, theirs.attentions, strict=True):
        assert_close(our_layer, their_layer)


@pytest.mark.parametrize(
    ("family", "head", "sizes", "options"),
    [
        slow("MPNet", "ForSequenceClassification", {"tp": 4, "dp": 2}, {}),
        exhaustive("Bert", "ForPreTraining", {"tp": 5}, {"scan_layers": True}),
        exhaustive("Roberta", "ForQuestionAnswering", {"pp": 2, "cp": 2}, {}),
        exhaustive("DistilBert", "Model", {}, {}),
    ],
)
def test_an_encoders_weights_are_transformers(family, head, sizes, options):
    reference = build(family, head)
    model = jm.load(reference, mesh=jm.make_mesh(**sizes), **options)
    expected = run(reference, **BATCH, output_attentions=True)
    assert_same_weights(model(**BATCH, output_attentions=True), expected)


def test_a_decoder_classifiers_weights_are_transformers():
    config = transformers.LlamaConfig(**SIZES, pad_token_id=0, attn_implementation="eager")
    reference, ids = (
        randomized(transformers.LlamaForSequenceClassification(config)),
        token_ids(2, 5),
    )
    expected = run(reference, ids, output_attentions=True)
    assert_same_weights(jm.load(reference)(ids, output_attentions=True), expected)


@pytest.mark.slow
def test_an_image_model_gives_its_language_models_weights():
    reference = smolvlm_reference.build()
    reference.set_attn_implementation("eager")
    inputs = smolvlm_reference.processor(do_image_splitting=False)(
        text="a<image>b", images=smolvlm_reference.WIDE, return_tensors="pt"
    )
    with torch.no_grad():
        expected = reference(**inputs, output_attentions=True)
    arrays = {name: np.asarray(x) for name, x in inputs.items()}
    model = jm.load(reference, mesh=mesh(2))
    assert_same_weights(model(**arrays, output_attentions=True), expected)
