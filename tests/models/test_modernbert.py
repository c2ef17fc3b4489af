"""ModernBERT against transformers, with texts that are longer than its window."""

import json

import jax
import numpy as np
import optax
import peft
import pytest
import torch
import transformers

import jaxmodels as jm
from jaxmodels.models.modernbert import ModernBertConfig, ModernBertModel
from tests.common import BERT_SIZES, assert_close, mesh, token_ids
from tests.marks import exhaustive, slow
from tests.references import randomized, run, run_on_text, with_weights_of, word_tokenizer, words

SIZES = BERT_SIZES | {
    "num_hidden_layers": 3,  # global without a norm, local, and global
    "global_attn_every_n_layers": 2,
    "local_attention": 7,
    "global_rope_theta": 500.0,
    "local_rope_theta": 30.0,
    "pad_token_id": 0,
    **dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 1),
}
BIASES = dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True)
MASK = np.array([[1] * 13, [1] * 5 + [0] * 8, [0] * 3 + [1] * 10])
IS_REAL = MASK == 1
IDS = token_ids(3, 13) * MASK
BASE = "answerdotai/ModernBERT-base"
LONG_TEXT = (
    "The town grew up around a ford, where drovers crossed the river on their way to market. By "
    "the twelfth century it had a stone bridge, two mills and a weekly fair, at which wool and "
    "salt changed hands. A fire destroyed most of the timber houses in 1643, and they were rebuilt "
    "in brick. The canal arrived in 1790, bringing coal from the north, and the railway followed "
    "sixty years later. For a while the foundries employed half of the men who lived there, but "
    "the last one closed soon after the war. Today visitors come for the cathedral, the covered "
    "market and the walks along the water. Many of them have travelled from Paris, the capital of "
    "[MASK], which is three hours away by train."
)


def build(head="Model", **options):
    config = transformers.ModernBertConfig(**SIZES | options, attn_implementation="eager")
    return randomized(getattr(transformers, f"ModernBert{head}")(config))


@pytest.mark.slow
def test_logits_and_attentions_are_transformers_with_padding_on_either_side(tmp_path):
    reference = build("ForMaskedLM", tie_word_embeddings=False, **BIASES)
    model = jm.load(reference, mesh=mesh(4, 2))
    expected = run(reference, IDS, MASK, output_attentions=True)
    assert_close(np.asarray(model(IDS, MASK).logits)[IS_REAL], expected.logits[IS_REAL])
    attentions = model(IDS, MASK, output_attentions=True).attentions
    for ours, theirs in zip(attentions, expected.attentions, strict=True):
        assert_close(np.swapaxes(ours, 1, 2)[IS_REAL], theirs.transpose(1, 2)[IS_REAL])

    jm.save(model, tmp_path)
    again = type(reference).from_pretrained(tmp_path, attn_implementation="eager")
    assert_close(run(again, IDS, MASK).logits, expected.logits, atol=0)


@pytest.mark.parametrize(
    ("head", "options", "sizes", "loading"),
    [
        slow("ForMaskedLM", {"decoder_bias": False}, {"tp": 2, "cp": 2}, {"scan_layers": True}),
        slow("ForSequenceClassification", {"classifier_pooling": "mean"}, {"pp": 2}, {}),
        exhaustive("ForSequenceClassification", {}, {"tp": 5}, {}),
        exhaustive("ForTokenClassification", BIASES, {"fsdp": 2, "tp": 4}, {}),
        exhaustive("ForMaskedLM", {"num_hidden_layers": 7}, {"pp": 2}, {"scan_layers": True}),
    ],
)
def test_a_step_follows_transformers_gradient(head, options, sizes, loading):
    reference = build(head, **options)
    model = jm.load(reference, mesh=jm.make_mesh(**sizes), **loading)
    labels = IDS[:, 2] % 2 if "Sequence" in head else np.where(IS_REAL, IDS % 2, -100)
    # transformers' classifier reads the first token even if that is padding.
    mask = MASK if options.get("classifier_pooling") or labels.ndim == 2 else np.ones_like(MASK)
    batch = {"input_ids": IDS, "attention_mask": mask, "labels": labels}
    state, metrics = jm.train_step(jm.TrainState.create(model, optax.sgd(1.0)), batch)

    loss = reference(**{name: torch.tensor(x) for name, x in batch.items()}).loss
    loss.backward()
    torch.optim.SGD(reference.parameters(), lr=1).step()
    assert_close(metrics["loss"], loss)
    for name, weight in state.model.state_dict().items():
        assert_close(weight, reference.state_dict()[name])


@pytest.mark.slow
def test_long_padded_rows_are_transformers_on_the_kernels_that_skip_hidden_keys():
    reference, ids = build(max_position_embeddings=1100), token_ids(2, 1100)
    is_real = np.stack([np.arange(1100) >= 300, np.arange(1100) < 700])
    hidden = np.asarray(jm.load(reference)(ids, is_real).last_hidden_state)
    for row, ours, kept in zip(ids, hidden, is_real, strict=True):
        assert_close(ours[kept], run(reference, row[None, kept]).last_hidden_state[0])


@pytest.mark.slow
def test_padding_counts_in_a_window_and_in_the_loss_of_answers_as_in_transformers():
    reference = build("ForQuestionAnswering")
    reference.set_attn_implementation("sdpa")  # eager averages all keys for padding that sees none
    mask = np.vstack([MASK[1:], [1] * 4 + [0] * 2 + [1] * 7])
    output = jm.load(reference)(IDS, mask, position_ids=[range(13)])
    expected = run(reference, IDS, mask)
    assert_close(output.start_logits, expected.start_logits)


def test_a_config_may_give_half_the_window_and_no_base_may_be_null():
    theirs = transformers.ModernBertConfig.from_dict(entries := {"sliding_window": 32})
    assert ModernBertConfig.from_dict(entries).local_attention == theirs.local_attention == 64
    ModernBertConfig.from_dict({"local_attention": -1, "global_attn_every_n_layers": 1})
    with pytest.raises(jm.JaxModelsError, match="rope_theta of sliding_attention layers"):
        ModernBertConfig.from_dict({"local_rope_theta": None})


@pytest.mark.slow
def test_texts_that_share_a_row_do_not_see_each_other():
    reference = build("ForQuestionAnswering")
    output = jm.load(reference)(IDS[:1], position_ids=[[*range(8), *range(5)]])
    for span in (slice(0, 8), slice(8, 13)):
        expected = run(reference, IDS[:1, span])
        assert_close(output.start_logits[:, span], expected.start_logits)
        assert_close(output.end_logits[:, span], expected.end_logits)


@pytest.mark.slow
def test_quantized_it_embeds_and_fills_masks_with_its_rounded_weights():
    reference, tokenizer = build("ForMaskedLM"), word_tokenizer()
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    model = jm.load(reference, quantize="int8")
    weights = model.state_dict()
    for name, weight in reference.named_parameters():
        error = np.abs(weights[name] - weight.detach().numpy()).max()
        is_large = weight.ndim == 2 and name.startswith("model.")
        assert 0 < error <= weight.abs().max() / 254 + 1e-7 if is_large else error == 0, name

    rounded, text = with_weights_of(model, reference), f"{words(5)} [MASK]"
    hidden = run_on_text(rounded.model, tokenizer, text).last_hidden_state
    assert_close(jm.embed(model, tokenizer, text), hidden.mean(1))
    expected = run_on_text(rounded, tokenizer, text)
    ((mask,),) = jm.fill_mask(model, tokenizer, text, top_k=1)
    assert_close(mask.candidates[0].score, expected.logits[0, -2].softmax(-1).max())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*doesn't use")
def test_lora_and_a_new_classifier_travel_to_peft(tmp_path):
    build("ForMaskedLM").save_pretrained(base := tmp_path / "base")
    head = {"architecture": "ForSequenceClassification", "labels": ["a", "b", "c"]}
    model = jm.add_lora(jm.load(base, mesh=mesh(4), fresh="head", **head), rank=2)
    trainable, frozen = jm.split_trainable(model)
    model = jm.join_trainable(jax.jit(optax.tree.add)(trainable, noise_like(trainable)), frozen)
    jm.save_lora(model, tmp_path / "ours", base_model=base)

    config = json.loads((tmp_path / "ours" / "adapter_config.json").read_text())
    assert config["target_modules"] == ["Wi", "Wo", "Wqkv"]
    theirs = peft.AutoPeftModelForSequenceClassification.from_pretrained(
        tmp_path / "ours", num_labels=3
    )
    assert_close(jm.load(tmp_path / "ours")(IDS).logits, run(theirs, IDS).logits)


def noise_like(arrays):
    rng = np.random.default_rng(0)
    return {path: rng.normal(0, 0.1, x.shape).astype(x.dtype) for path, x in arrays.items()}


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "site", ["embedding_dropout", "attention_dropout", "mlp_dropout", "classifier_dropout"]
)
def test_dropout_spreads_the_output_as_transformers_does(site):
    reference, ids = build("ForTokenClassification", **{site: 0.3}), IDS[:1, :6].repeat(3000, 0)
    ours = np.asarray(jm.load(reference)(ids, dropout_key=jax.random.key(0)).logits)
    torch.manual_seed(0)
    theirs = run(reference.train(), ids).logits.numpy()
    np.testing.assert_allclose(ours.std(axis=0), theirs.std(axis=0), rtol=0.1)
    assert (np.abs(ours.mean(axis=0) - theirs.mean(axis=0)) < 0.1 * theirs.std(axis=0)).all()


@pytest.mark.slow
def test_memory_grows_with_the_length_and_not_with_its_square():
    """One head's scores for 8,192 tokens would take 268 MB, and a dense mask 67 MB."""
    config = ModernBertConfig(hidden_size=128, num_attention_heads=2, intermediate_size=192)
    model = ModernBertModel(config.with_layers(2), rngs=None)

    def scratch_bytes(length):
        ids = jax.ShapeDtypeStruct((1, length), "int32")
        encode = jax.jit(lambda model, ids, mask: model(ids, mask).last_hidden_state)
        return encode.lower(model, ids, ids).compile().memory_analysis().temp_size_in_bytes

    half, whole = scratch_bytes(4096), scratch_bytes(8192)
    assert whole <= 2.1 * half
    assert whole < 4 * 8192**2


def test_defaults_and_older_keys_are_read_as_transformers_reads_them():
    older = {"global_attn_every_n_layers": 4, "local_rope_theta": 20.0, "hidden_act": "relu"}
    for entries in ({}, older):
        ours = ModernBertConfig.from_dict(entries)
        theirs = transformers.ModernBertConfig(**entries)
        assert ours.hidden_act == theirs.hidden_activation
        for key, value in ours.to_dict().items():
            assert key in ("id2label", "rope_scaling") or value == getattr(theirs, key, value), key
    assert ModernBertModel(ModernBertConfig(), rngs=None).num_parameters() == 149_014_272


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"classifier_pooling": "max"}, "classifier_pooling 'max' isn't supported"),
        ({"global_attn_every_n_layers": 0}, "global_attn_every_n_layers must be a positive"),
        ({"local_attention": None}, "local_attention must be a positive"),
    ],
)
def test_unsupported_configs_are_refused(entries, message):
    with pytest.raises(jm.JaxModelsError, match=message):
        ModernBertConfig.from_dict(entries)


@pytest.mark.hub
def test_the_real_model_gives_transformers_logits_past_its_window(record_property):
    model, tokenizer = jm.load(BASE), jm.load_tokenizer(BASE)
    inputs = tokenizer(LONG_TEXT, return_tensors="np")
    assert inputs["input_ids"].shape[1] > model.config.local_attention
    logits = np.asarray(model(**inputs).logits)
    expected = run(transformers.AutoModelForMaskedLM.from_pretrained(BASE), **inputs).logits
    record_property("max_error", float(abs(logits - expected.numpy()).max()))
    assert_close(logits, expected, atol=2e-3)  # transformers' are 4e-4 from its own in float64
    at_the_mask = logits[inputs["input_ids"] == tokenizer.mask_token_id]
    assert tokenizer.decode(at_the_mask.argmax()) == " France"
