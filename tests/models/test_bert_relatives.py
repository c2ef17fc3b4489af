"""RoBERTa, XLM-RoBERTa, DistilBERT and MPNet against transformers, where they differ from BERT."""

import jax
import numpy as np
import optax
import peft
import pytest
import torch
import transformers
from flax import nnx
from safetensors.torch import load_file, save_file

import jaxmodels as jm
from jaxmodels.modeling.registry import model_class
from tests.common import BERT_SIZES, assert_close, edit_json, mesh, token_ids
from tests.marks import exhaustive, slow, sweep
from tests.references import randomized, run, with_weights_of

FAMILIES = ("Roberta", "XLMRoberta", "DistilBert", "MPNet")
OUTPUTS = {
    "Model": ["last_hidden_state"],
    "ForMaskedLM": ["logits"],
    "ForSequenceClassification": ["logits"],
    "ForTokenClassification": ["logits"],
    "ForQuestionAnswering": ["start_logits", "end_logits"],
}
MASK = np.arange(11) < np.array([[11], [4], [2]])
IDS = np.where(MASK, token_ids(3, 11), 1)
IDS[0, 3] = 1  # a padding id that the mask doesn't hide
BATCH = {"input_ids": IDS, "attention_mask": MASK.astype(int)}
ignore_unused = pytest.mark.filterwarnings("ignore:.*doesn't use")


def build(family, head="Model", **options):
    cls = getattr(transformers, family + head)
    sizes = BERT_SIZES | ({"hidden_dim": 50} if family == "DistilBert" else {})
    return randomized(cls(cls.config_class(**sizes | options, attn_implementation="eager")))


def outline(model_type, **entries):
    cls = model_class({"model_type": model_type})
    return cls(cls.config_class.from_dict(entries), rngs=None)


def assert_same(model, reference, head, batch=BATCH):
    ours, theirs = model(**batch), run(reference, **batch)
    for field in OUTPUTS[head]:
        assert_close(getattr(ours, field), theirs[field])


@pytest.mark.parametrize(
    ("family", "head", "tp", "dp"),
    sweep(
        FAMILIES,
        OUTPUTS,
        [(4, 2), (5, 1)],
        slow=[
            ("Roberta", "ForSequenceClassification", 5, 1),
            ("XLMRoberta", "ForTokenClassification", 4, 2),
            ("DistilBert", "ForMaskedLM", 5, 1),
            ("DistilBert", "ForQuestionAnswering", 4, 2),
            ("MPNet", "Model", 4, 2),
        ],
    ),
)
def test_outputs_and_gradients_match(family, head, tp, dp):
    """ReLU shows which masked-token heads keep their GELU, and the epsilon who reads that."""
    reference = build(family, head, hidden_act="relu", layer_norm_eps=0.01)
    expected = reference(**{key: torch.tensor(value) for key, value in BATCH.items()})
    rng = np.random.default_rng(0)
    directions = {f: rng.standard_normal(expected[f].shape, np.float32) for f in OUTPUTS[head]}
    directions = {field: each / np.linalg.norm(each) for field, each in directions.items()}
    sum((expected[f] * torch.tensor(d)).sum() for f, d in directions.items()).backward()

    def loss(model):
        output = model(**BATCH)
        return sum((getattr(output, f) * d).sum() for f, d in directions.items()), output

    model = jm.load(reference, mesh=mesh(tp, dp))
    gradient, output = jax.jit(jax.grad(loss, has_aux=True))(model)
    assert type(model).__name__ == family + head
    for field in expected.keys() & {"pooler_output", *OUTPUTS[head]}:
        assert_close(getattr(output, field), expected[field])
    weights = dict(reference.named_parameters(remove_duplicate=False))
    named, theirs = gradient.state_dict(), [w.grad for w in reference.parameters()]
    assert len(named) == len(theirs)
    for name, value in named.items():
        assert_close(value, 0 * value if weights[name].grad is None else weights[name].grad)
    # Padding would add to this, if it had a gradient.
    norm = np.sqrt(sum(np.square(leaf).sum() for leaf in jax.tree.leaves(gradient)))
    assert_close(norm, torch.nn.utils.get_total_norm([g for g in theirs if g is not None]))


@pytest.mark.parametrize(
    "family", [slow("Roberta"), slow("MPNet"), exhaustive("DistilBert"), exhaustive("Bert")]
)
def test_positions_are_transformers_however_the_input_comes(family):
    reference, rng = build(family, pad_token_id=2), np.random.default_rng(0)
    model, ids = jm.load(reference, mesh=mesh(4, 2)), IDS.copy()
    ids[0, 5] = 2
    packed = np.array([[2, 3, 4, 5, 2, 3, 4, 9, 10, 63, 63]])
    for given in [
        {"input_ids": ids},
        {"input_ids": ids, "position_ids": packed},
        {"input_ids": ids, "position_ids": packed, "attention_mask": MASK},
        {"input_ids": ids, "attention_mask": rng.standard_normal((3, 6, 11, 11), np.float32)},
        {"inputs_embeds": rng.standard_normal((3, 11, 48), np.float32), "attention_mask": MASK},
    ]:
        assert_same(model, reference, "Model", given)


@pytest.mark.parametrize("family", [slow("MPNet"), exhaustive("Roberta"), exhaustive("DistilBert")])
def test_left_padding_does_not_change_the_class(family):
    reference, ids = build(family, "ForSequenceClassification"), token_ids(1, 6)
    logits = jm.load(reference)([[1, 1, *ids[0]]], [[0, 0, *[1] * 6]]).logits
    assert_close(logits, run(reference, ids).logits)


def test_relative_buckets_are_transformers_at_every_distance():
    offsets = np.arange(-600, 600)
    theirs = transformers.models.mpnet.modeling_mpnet.MPNetEncoder.relative_position_bucket
    bias = jm.load(build("MPNet")).base_model.relative_attention_bias
    expected = bias.weight[...][theirs(torch.tensor(offsets)).numpy()].T
    np.testing.assert_array_equal(bias(np.array([[600]]), 1200)[0, :, 0], expected)


@pytest.mark.parametrize("family", [exhaustive("Roberta"), slow("MPNet")])
def test_the_longest_row_is_two_short_of_the_positions(family):
    reference = build(family, relative_attention_num_buckets=40)
    model, ids = jm.load(reference, mesh=mesh(2)), token_ids(1, 63)
    assert_same(model, reference, "Model", {"input_ids": ids[:, :62]})
    with pytest.raises(jm.JaxModelsError, match="at most 62 tokens, not 63"):
        model(ids)
    with pytest.raises(jm.JaxModelsError, match="at most 62 tokens"):
        jm.plan(model, sequence_length=63)
    with pytest.raises(jm.JaxModelsError, match="room for 62"):
        jm.verify(model, reference, ids[0])


@pytest.mark.parametrize("family", ["DistilBert", exhaustive("MPNet")])
def test_token_types_are_refused_where_there_are_none(family):
    model, types = jm.load(build(family, num_hidden_layers=1)), np.array([[0, 0], [0, 1]])
    with pytest.raises(jm.JaxModelsError, match="doesn't tell token types apart"):
        model(IDS[:2, :2], token_type_ids=types)
    traced = jax.jit(lambda types: model(IDS[:2, :2], token_type_ids=types))(types)
    assert np.isnan(traced.last_hidden_state).all(axis=(1, 2)).tolist() == [False, True]


@pytest.mark.parametrize("model_type", ["roberta", "xlm-roberta", "distilbert", "mpnet"])
def test_defaults_equal_transformers(model_type):
    ours, theirs = outline(model_type).config, transformers.AutoConfig.for_model(model_type)
    for key, value in ours.to_dict().items():
        assert value == getattr(theirs, key) or key == "id2label", key


def test_distilbert_reads_the_keys_that_transformers_reads():
    entries = {"dim": 24, "hidden_size": 48, "hidden_act": "relu", "intermediate_size": 7}
    ours, theirs = outline("distilbert", **entries).config, transformers.DistilBertConfig(**entries)
    again = transformers.DistilBertConfig(**ours.to_dict())
    for each in (theirs, again):
        assert (ours.hidden_size, ours.intermediate_size) == (each.dim, each.hidden_dim)
        assert ours.hidden_act == each.activation


@pytest.mark.parametrize(
    ("model_type", "entries", "message"),
    [
        ("roberta", {"pad_token_id": None}, "positions start after pad_token_id"),
        ("roberta", {"pad_token_id": 511}, "positions start at 512"),
        ("roberta", {"is_decoder": True}, "is_decoder is set"),
        ("xlm-roberta", {"position_embedding_type": "relative_key"}, "isn't supported"),
        ("distilbert", {"attention_dropout": 1}, r"at least 0 .*\(attention_dropout in config"),
        ("distilbert", {"qa_dropout": "0.1"}, "qa_dropout must be at least 0"),
        ("distilbert", {"activation": "mish"}, "'mish' isn't supported"),
        ("mpnet", {"relative_attention_num_buckets": 16}, "must be at least 32"),
    ],
)
def test_unsupported_configs_are_refused(model_type, entries, message):
    with pytest.raises(jm.JaxModelsError, match=message):
        outline(model_type, **entries)


@pytest.mark.exhaustive
def test_sinusoids_start_a_new_model_and_leave_stored_positions_alone(tmp_path):
    reference = build("DistilBert", sinusoidal_pos_embds=True)
    reference.save_pretrained(tmp_path)
    assert_same(model := jm.load(tmp_path), type(reference).from_pretrained(tmp_path), "Model")
    new = type(model)(model.config, rngs=nnx.Rngs(0), mesh=mesh(fsdp=5))
    name = "embeddings.position_embeddings.weight"
    assert_close(new.state_dict()[name], type(reference)(reference.config).state_dict()[name], 1e-6)
    placed = type(model)(model.config, rngs=None, mesh=mesh(fsdp=5))
    for ours, declared in zip(*map(jax.tree.leaves, (new, placed)), strict=True):
        assert ours.sharding.is_equivalent_to(declared.sharding, ours.ndim)


@pytest.mark.parametrize(
    ("family", "tied"),
    sweep(
        ["Roberta", "DistilBert", "MPNet"],
        [True, False],
        slow=[("Roberta", True), ("DistilBert", False), ("MPNet", False)],
    ),
)
def test_old_files_load_and_save_for_transformers(tmp_path, family, tied):
    """With gamma and beta, position ids, no prefix, and the head and its bias under every name."""
    reference = build(family, "ForMaskedLM", tie_word_embeddings=tied)
    reference.save_pretrained(tmp_path)
    old = {"embeddings.position_ids": torch.arange(64)[None]}
    for name, tensor in reference.state_dict().items():
        name = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
        old[name.removeprefix(f"{family.lower()}.")] = tensor.clone()
    save_file(old, tmp_path / "model.safetensors")
    assert_same(model := jm.load(tmp_path), reference, "ForMaskedLM")
    jm.save(model, tmp_path / "out")
    saved, report = type(reference).from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    assert_same(model, saved, "ForMaskedLM")


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "head", "site"),
    [
        ("Roberta", "ForSequenceClassification", "classifier_dropout"),
        ("MPNet", "ForSequenceClassification", "hidden_dropout_prob"),
        ("DistilBert", "ForTokenClassification", "dropout"),
        ("DistilBert", "ForTokenClassification", "attention_dropout"),
        ("DistilBert", "ForSequenceClassification", "seq_classif_dropout"),
        ("DistilBert", "ForQuestionAnswering", "qa_dropout"),
    ],
)
def test_dropout_spreads_the_output_as_transformers_does(family, head, site):
    usual = getattr(transformers, f"{family}Config")().to_dict()
    rates = {key: 0.0 for key in usual if "dropout" in key} | {site: 0.3}
    reference, ids = build(family, head, **rates), token_ids(1, 6).repeat(3000, 0)
    field = OUTPUTS[head][0]
    ours = np.asarray(getattr(jm.load(reference)(ids, dropout_key=jax.random.key(0)), field))
    torch.manual_seed(0)
    theirs = run(reference.train(), ids)[field].numpy()
    np.testing.assert_allclose(ours.std(axis=0), theirs.std(axis=0), rtol=0.1)
    assert (np.abs(ours.mean(axis=0) - theirs.mean(axis=0)) < 0.1 * theirs.std(axis=0)).all()


@pytest.mark.parametrize("family", ["Roberta", "DistilBert"])
def test_new_labels_replace_only_the_last_layer_of_a_classifier(tmp_path, family):
    (reference := build(family, "ForSequenceClassification")).save_pretrained(tmp_path)
    ours = jm.load(tmp_path, labels=["a", "b", "c"], fresh="head").state_dict()
    theirs = type(reference).from_pretrained(tmp_path, num_labels=3, ignore_mismatched_sizes=True)
    for name, weight in theirs.state_dict().items():
        assert ours[name].shape == weight.shape
        assert len(weight) == 3 or np.array_equal(ours[name], weight), name


@ignore_unused
@pytest.mark.parametrize(
    ("family", "head", "task"),
    [
        slow("Roberta", "ForSequenceClassification", "SEQ_CLS"),
        slow("DistilBert", "ForSequenceClassification", "SEQ_CLS"),
        exhaustive("MPNet", "ForSequenceClassification", "SEQ_CLS"),
        exhaustive("XLMRoberta", "ForTokenClassification", "TOKEN_CLS"),
        exhaustive("DistilBert", "ForQuestionAnswering", "QUESTION_ANS"),
    ],
)
def test_lora_and_a_new_head_travel_to_peft_and_back(tmp_path, family, head, task):
    build(family, "ForMaskedLM", num_hidden_layers=1).save_pretrained(base := tmp_path / "base")
    count = 2 if task == "QUESTION_ANS" else 3

    def new_head():
        return getattr(transformers, family + head).from_pretrained(base, num_labels=count)

    linear = (n for n, m in new_head().named_modules() if isinstance(m, torch.nn.Linear))
    targets = [name for name in linear if ".layer." in name]
    config = peft.LoraConfig(r=2, lora_alpha=3, target_modules=targets, task_type=task)
    theirs = peft.get_peft_model(new_head(), config).eval()
    for weight in (w for w in theirs.parameters() if w.requires_grad):
        torch.nn.init.normal_(weight, std=0.15)
    theirs.save_pretrained(tmp_path / "theirs")
    assert_same(model := jm.load(tmp_path / "theirs", mesh=mesh(4)), theirs, head)
    jm.save_lora(model, tmp_path / "ours", base_model=base)
    assert_same(model, peft.PeftModel.from_pretrained(new_head(), tmp_path / "ours"), head)

    labels = ["a", "b", "c"][:count]
    new = jm.add_lora(jm.load(base, architecture=head, labels=labels, fresh="head"), rank=2)
    jm.save_lora(new, tmp_path / "new", base_model=base)
    files = [load_file(tmp_path / f / "adapter_model.safetensors") for f in ("new", "theirs")]
    assert len({frozenset((n, x.shape) for n, x in each.items()) for each in files}) == 1
    assert count == 2 or jm.load(tmp_path / "new").config.labels == ("a", "b", "c")


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_follows_its_gradient_with_scanned_and_rematerialized_layers(family):
    usual = getattr(transformers, f"{family}Config")().to_dict()
    reference = build(family, "ForMaskedLM", **{key: 0.0 for key in usual if "dropout" in key})
    model = jm.load(reference, mesh=mesh(4, fsdp=2), scan_layers=True)
    batch = BATCH | {"labels": np.where(MASK, IDS, -100)}
    state = jm.TrainState.create(model, optax.sgd(1.0), rematerialize=True)
    state, metrics = jm.train_step(state, batch)
    (loss := reference(**{n: torch.tensor(x) for n, x in batch.items()}).loss).backward()
    torch.optim.SGD(reference.parameters(), lr=1).step()
    assert_close(metrics["loss"], loss)
    for name, weight in state.model.state_dict().items():
        assert_close(weight, reference.state_dict()[name])


@pytest.mark.parametrize("family", [*map(exhaustive, FAMILIES[:3]), slow("MPNet")])
def test_it_verifies_within_the_budget_of_collectives(family):
    reference = build(family, "ForSequenceClassification")
    result = jm.verify(jm.load(reference, mesh=mesh(4, 2)), reference)
    assert result.passed, result


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", FAMILIES)
def test_quantizing_rounds_the_blocks_and_the_vocabulary(family):
    reference = build(family, "ForSequenceClassification")
    model = jm.load(reference, mesh=mesh(4), quantize="int8")
    weights = model.state_dict()
    for name, weight in reference.named_parameters():
        error = np.abs(weights[name] - weight.detach().numpy()).max()
        is_large = weight.ndim == 2 and (".layer." in name or "word_embeddings" in name)
        assert 0 < error <= weight.abs().max() / 254 + 1e-7 if is_large else error == 0, name
    assert_same(model, with_weights_of(model, reference), "ForSequenceClassification")


def test_a_size_that_the_weights_contradict_is_named(tmp_path):
    build("MPNet").save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", relative_attention_num_buckets=40)
    with pytest.raises(
        jm.JaxModelsError, match=r"relative_attention_bias.weight has shape \(32, 6"
    ):
        jm.load(tmp_path)
