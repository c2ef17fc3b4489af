"""The contract, for every registered class, on meshes that divide nothing.

A new family is tested by registering it. Its reference is transformers' class of the same name.
By default, every language model is loaded and saved, and the families take turns at the other
tests. `--exhaustive` runs every test on every class.
"""

import dataclasses
import json
import re
from functools import cache
from itertools import groupby
from pathlib import Path

import jax
import numpy as np
import optax
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import jaxmodels as jm
import tests.tutorial  # noqa: F401  # a user's class keeps the same contract
from jaxmodels.modeling.registry import registered
from jaxmodels.modeling.tasks import SequenceClassification
from jaxmodels.sharding.memory import device_bytes
from tests.common import assert_close, byte_tokenizer, mesh, seeded, token_ids
from tests.marks import exhaustive
from tests.references import assert_generates_as, randomized, read_by_transformers, run

SIZES = {
    "vocab_size": 259,
    "hidden_size": 48,
    "num_attention_heads": 6,
    "max_position_embeddings": 64,
    "bos_token_id": 1,
    "eos_token_id": None,
    "pad_token_id": 0,
}
# For a family that has the option. The windows and the caps are small enough to matter.
OPTIONS = {
    **dict.fromkeys(["intermediate_size", "n_inner", "hidden_dim"], 50),
    **dict.fromkeys(["num_local_experts", "num_experts"], 5),
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 20,
    "clip_qkv": 1.0,
    "num_key_value_heads": 3,
    "head_dim": 8,
    "rotary_dim": 4,
    "sliding_window": 5,
    "use_sliding_window": True,
    "query_pre_attn_scalar": 3,
    "final_logit_softcapping": 2.0,
    "no_rope_layer_interval": 2,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
    **dict.fromkeys(["hidden_dropout_prob", "attention_probs_dropout_prob"], 0.0),
    **dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0),
    **dict.fromkeys(["dropout", "attention_dropout", "qa_dropout", "seq_classif_dropout"], 0.0),
    "encoder_layers": (1, 1, 1, 1),
    "encoder_width": 2,
}
OUTPUTS = "logits prediction_logits seq_relationship_logits start_logits end_logits pooler_output"
IDS, MESH = token_ids(3, 12), (4, 2)


def class_of(key):
    return registered()[key[0]][key[1]]


def has_a_reference(model_type, name):
    """finetuneanon's GPT-J only borrows GPT-Neo's name."""
    return hasattr(transformers, name) and model_type != "gpt_neo"


def is_composite(model_type):
    """An image model whose config holds a text model's has a test file of its own."""
    configs = transformers.CONFIG_MAPPING
    return model_type in configs and "text_config" in configs[model_type].sub_configs


def is_causal_classifier(cls):
    return cls.config_class.is_causal and isinstance(cls.task, SequenceClassification)


def cases(keys, by_default):
    marked = [key if key in by_default else exhaustive(key) for key in keys]
    return pytest.mark.parametrize("key", marked, ids=lambda key: key[1])


def one_of_each_family(keys, turn):
    """Each model type gives its next class, so that together they cover the heads."""
    families = [[*group] for _, group in groupby(keys, key=lambda key: key[0])]
    return [family[(turn + i) % len(family)] for i, family in enumerate(families)]


KEYS = [(t, n) for t, names in sorted(registered().items()) if not is_composite(t) for n in names]
CLASSES = [key for key in KEYS if has_a_reference(*key)]
ONLY_OURS = sorted({*map(class_of, KEYS)} - {*map(class_of, CLASSES)}, key=lambda cls: cls.__name__)
WITH_A_LANGUAGE_HEAD = [key for key in CLASSES if issubclass(class_of(key), jm.CausalLM)]
BARE_DECODERS = [key for key in CLASSES if issubclass(class_of(key), jm.Decoder)]
ENCODERS = [key for key in CLASSES if not class_of(key).config_class.is_causal]
ENCODER_HEADS = [key for key in ENCODERS if class_of(key).task]
# One model type of each language model's class, which is enough for what costs more to compile.
LANGUAGE_MODELS = sorted({class_of(key): key for key in reversed(WITH_A_LANGUAGE_HEAD)}.values())


def language_models(turn):
    """By default, one in three."""
    return cases(LANGUAGE_MODELS, LANGUAGE_MODELS[turn::3])


def build(key, layers=2):
    model_type, name = key
    usual = transformers.AutoConfig.for_model(model_type)
    options = {name: value for name, value in OPTIONS.items() if hasattr(usual, name)}
    if hasattr(usual, "num_experts_per_tok"):  # torch's grouped matmul needs a multiple of four
        options["intermediate_size"] = 20
    if hasattr(usual, "layer_types"):
        options["layer_types"] = ["sliding_attention", "full_attention"] * (layers // 2)
    if getattr(usual, "attn_logit_softcapping", None):
        options["attn_logit_softcapping"] = 1.0
    config = transformers.AutoConfig.for_model(
        model_type, num_hidden_layers=layers, **json.loads(json.dumps(SIZES | options))
    )
    config._attn_implementation = "eager"
    return randomized(getattr(transformers, name)(config))


reference_of = cache(build)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(key):
        reference_of(key).save_pretrained(folder := tmp_path_factory.mktemp(key[1]))
        return folder

    return save


def has_experts(key):
    return hasattr(class_of(key).config_class, "num_experts")


def weights_of(model, reference):
    """A function of transformers' name for a weight, which may not be the one in its files."""
    if hasattr(model.config, "num_experts"):
        read = read_by_transformers(model, reference).state_dict()
        return lambda name: read[name].numpy()
    plain = model.checkpoint_names.plain
    weights = {plain(name): weight for name, weight in model.state_dict().items()}
    return lambda name: weights[plain(name)]


def next_token_loss(reference):
    return reference(torch.tensor(IDS), labels=torch.tensor(IDS)).loss


@cases(CLASSES, WITH_A_LANGUAGE_HEAD + BARE_DECODERS[::5] + one_of_each_family(ENCODERS, 0))
def test_it_loads_by_name_computes_the_same_and_saves_the_same(key, saved, tmp_path):
    reference, model = reference_of(key), jm.load(saved(key), mesh=mesh(*MESH))
    assert type(model) is class_of(key)
    ours, theirs = (
        f(IDS, output_hidden_states=True) for f in (model, lambda *a, **k: run(reference, *a, **k))
    )
    for state, expected in zip(ours.hidden_states, theirs.hidden_states, strict=True):
        assert_close(state, expected)
    for name in theirs.keys() & set(OUTPUTS.split()):
        assert_close(getattr(ours, name), theirs[name])

    jm.save(model, tmp_path)
    again = type(reference).from_pretrained(tmp_path, attn_implementation="eager")
    assert again.config.architectures == [key[1]]
    torch.testing.assert_close(again.state_dict(), reference.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(run(again, IDS)[0], run(reference, IDS)[0], rtol=0, atol=0)
    assert jm.load(tmp_path, abstract=True).config.to_dict() == model.config.to_dict()


@pytest.mark.slow
@language_models(turn=0)
def test_it_generates_and_scores_with_its_head(key, saved):
    reference, model = reference_of(key), jm.load(saved(key), mesh=mesh(*MESH))
    prompts = [token_ids(n, seed=n).tolist() for n in (14, 2, 7)]
    assert_generates_as(reference, model, prompts, 8)

    (score,) = jm.score(model, tokenizer := byte_tokenizer(), "A dozen bytes")
    ids = tokenizer.encode("A dozen bytes")
    expected = run(reference, [ids]).logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    assert_close(score.token_logprobs, expected)


@pytest.mark.slow
@language_models(turn=1)
def test_documents_that_share_a_row_do_not_see_each_other(key, saved):
    positions = np.array([[*range(8), *range(3), 0]])
    logits = jm.load(saved(key), mesh=mesh(*MESH))(IDS, position_ids=positions).logits
    for span in np.split(np.arange(12), [8, 11]):
        assert_close(logits[:, span], run(reference_of(key), IDS[:, span]).logits)


@pytest.mark.slow
@language_models(turn=2)
def test_a_step_follows_its_gradient_with_scanned_and_rematerialized_layers(key, tmp_path):
    reference = build(key, layers=4)  # so that a pattern of two comes round again
    reference.save_pretrained(tmp_path)
    (loss := next_token_loss(reference)).backward()
    torch.optim.SGD(reference.parameters(), lr=1).step()
    model = jm.load(tmp_path, mesh=mesh(2, 2), rules=jm.Rules(embed="dp"), scan_layers=True)
    state = jm.TrainState.create(model, optax.sgd(1.0), rematerialize=True)
    state, metrics = jm.train_step(state, {"input_ids": IDS, "labels": IDS})
    assert_close(metrics["loss"], loss)
    trained = weights_of(state.model, reference)
    for name, weight in reference.named_parameters():
        assert_close(trained(name), weight)


@pytest.mark.slow
@language_models(turn=0)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_lora_goes_on_every_linear_layer_and_is_pefts(key, saved, tmp_path):
    config = peft.LoraConfig(r=2, lora_alpha=3, target_modules="all-linear", task_type="CAUSAL_LM")
    theirs = randomized(peft.get_peft_model(build(key), config))
    theirs.save_pretrained(tmp_path / "theirs")
    base = jm.load(theirs.get_base_model().__class__.from_pretrained(saved(key)), mesh=mesh(*MESH))
    stored = load_file(tmp_path / "theirs" / "adapter_model.safetensors")

    jm.save_lora(jm.add_lora(base, rank=2), tmp_path / "new")
    new = load_file(tmp_path / "new" / "adapter_model.safetensors")
    if not has_experts(key):  # test_experts.py has the two ways in which peft stores theirs
        assert {n: x.shape for n, x in new.items()} == {n: x.shape for n, x in stored.items()}

    jm.save_lora(adapted := jm.load_lora(base, tmp_path / "theirs"), tmp_path / "ours")
    expected = peft.PeftModel.from_pretrained(build(key), tmp_path / "theirs")
    again = peft.PeftModel.from_pretrained(build(key), tmp_path / "ours")
    if not has_experts(key):
        torch.testing.assert_close(again.state_dict(), expected.state_dict(), rtol=0, atol=0)
    logits = run(expected, IDS).logits
    assert_close(run(again, IDS).logits, logits.numpy())
    assert_close(adapted(IDS).logits, logits)
    assert_close(jm.merge_lora(adapted)(IDS).logits, logits)


@pytest.mark.slow
@language_models(turn=1)
def test_quantizing_rounds_every_matrix_and_nothing_else(key, saved):
    model, rounded = jm.load(saved(key), mesh=mesh(3), quantize="int8"), build(key)
    stored = weights_of(model, rounded)
    for name, weight in rounded.named_parameters():
        error = np.abs(stored(name) - weight.detach().numpy()).max()
        is_large = weight.ndim >= 2 and len(weight) != SIZES["max_position_embeddings"]
        is_large &= not name.endswith((".gate.weight", ".router.weight"))
        assert 0 < error <= weight.abs().max() / 254 + 1e-7 if is_large else error == 0, name
        weight.data = torch.tensor(stored(name))
    assert_close(model(IDS).logits, run(rounded, IDS).logits)


@pytest.mark.slow
@language_models(turn=2)
def test_it_plans_its_real_buffers_and_verifies(key, saved):
    model = jm.load(saved(key), mesh=mesh(*MESH))
    plan = jm.plan(saved(key), tp=MESH[0], dp=MESH[1], batch_size=3, sequence_length=40)
    assert plan.weights == device_bytes(model)
    assert plan.cache == device_bytes(model.new_cache(3, 40, sliding=False).layers)
    result = jm.verify(model, saved(key), IDS[0], max_new_tokens=4)
    assert result.passed, result


@language_models(turn=0)
def test_flax_can_tabulate_it(key, saved, tabulate):
    config = jm.load(saved(key), abstract=True).config.with_layers(1)
    model = jm.load(saved(key), config=config, abstract=True)
    model = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), model)
    table = tabulate(model, IDS, depth=1, console_kwargs={"width": 200})
    assert f"{model.num_parameters():,}" in table


@pytest.mark.slow
@cases(ENCODER_HEADS, one_of_each_family(ENCODER_HEADS, 1))
def test_an_encoders_head_has_transformers_loss_and_is_planned(key, saved):
    model, reference = jm.load(saved(key), mesh=mesh(*MESH)), reference_of(key)
    labels = dict.fromkeys(model.task.labels, IDS[:, 0] % 2)
    if "labels" in labels and run(reference, IDS)[0].ndim == 3:  # one for each token
        labels["labels"] = IDS % 2
    terms = jax.jit(lambda model, batch: model.task.terms(model, batch, None))(
        model, batch := {"input_ids": IDS, **labels}
    )
    loss = sum(
        term.loss / count for term, count in zip(terms, model.task.counts(batch), strict=True)
    )
    assert_close(loss, run(reference, IDS, **labels).loss)
    assert jm.plan(saved(key), tp=MESH[0], dp=MESH[1]).weights == device_bytes(model)


@pytest.mark.slow
@pytest.mark.parametrize(
    "cls",
    [exhaustive(cls) if is_causal_classifier(cls) else cls for cls in ONLY_OURS],
    ids=lambda cls: cls.__name__,
)
def test_a_class_that_transformers_lacks_is_on_any_mesh_what_it_is_on_one_device(cls, tmp_path):
    """Its own tests hold that against a reference."""
    fields = {field.name for field in dataclasses.fields(cls.config_class) if field.init}
    options = {name: value for name, value in (SIZES | OPTIONS).items() if name in fields}
    jm.save(alone := seeded(cls, cls.config_class(**options, num_hidden_layers=1)), tmp_path)
    model = jm.load(tmp_path, mesh=mesh(*MESH))
    assert type(model) is cls
    jax.tree.map(np.testing.assert_array_equal, model.state_dict(), alone.state_dict())
    jax.tree.map(assert_close, model(IDS), alone(IDS))
    assert jm.plan(tmp_path, tp=MESH[0], dp=MESH[1]).weights == device_bytes(model)
    assert f"{model.num_parameters():,}" in repr(model)


ON_LLAMA = ["phi3", "granite", "olmo2", "smollm3", "ministral", "smolvlm"]
ON_LLAMA += ["mixture", "mixtral", "qwen3_moe", "olmoe"]
ON_BERT = ["roberta", "distilbert", "mpnet"]
# The starts of the paths in which each family may be named, without "models/".
HOMES = {
    r"gpt-?2": ["gpt2.py", "magma/loading.py"],  # for its tokenizer
    r"gemma": ["gemma.py"],
    r"llama(?!3)": ["llama/", *ON_LLAMA, "planning/plan.py", "cli/arguments.py"],  # as an example
    r"neox|pythia": ["gpt_neox.py"],
    r"phi-?[34]": ["phi3.py"],
    r"granite": ["granite"],
    r"olmo": ["olmo"],
    r"mixtral": ["mixtral.py"],
    r"smollm3": ["smollm3.py"],
    r"ministral": ["ministral", "llama/"],
    r"smolvlm|idefics": ["smolvlm"],
    r"(?<![a-z])bert(?!_config\.json)": ["bert/", *ON_BERT],
    r"roberta": ["bert/", "roberta", "mpnet"],  # MPNet numbers its positions as RoBERTa does
    r"distilbert": ["bert/", "distilbert"],
    r"mpnet": ["bert/", "mpnet"],
    r"gpt-?j": ["gptj/", "magma/", "cli/arguments.py"],
    r"magma": ["magma/", "gptj/", "cli/"],  # its flags, and the layout of its files
    r"nanochat": [],
}


def test_no_source_file_names_a_family_but_its_own():
    package = Path(jm.__file__).parent
    for path in package.rglob("*.py"):
        name, text = path.relative_to(package).as_posix().removeprefix("models/"), path.read_text()
        for family, homes in HOMES.items():
            assert name.startswith(tuple(homes)) or not re.search(family, text, re.I), (
                name,
                family,
            )
