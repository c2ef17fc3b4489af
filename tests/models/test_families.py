"""The contract, for every registered class, on meshes that divide nothing.

A new family is tested by registering it. Its reference is transformers' class of the same name.
Every language model is loaded and saved, generates through the engine, and trains on packed rows.
The simplest with recurrent state take all the other tests too, and the rest take turns at them.
`--exhaustive` runs every test on every class. Texts are longer than the windows, than the engine's
pages and chunks, and than the blocks of the attention kernels.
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
import tests.tutorial  # noqa: F401  # users' classes keep the same contract
from jaxmodels.engine.schedule import StepShapes
from jaxmodels.modeling.encoder_decoder import EncoderDecoder
from jaxmodels.modeling.registry import registered
from jaxmodels.modeling.tasks import SequenceClassification
from jaxmodels.sharding.memory import device_bytes
from tests.common import assert_close, byte_tokenizer, mesh, seeded, token_ids
from tests.engine.common import answers
from tests.marks import exhaustive
from tests.references import randomized, read_by_transformers, run

SIZES = {
    "vocab_size": 259,
    "hidden_size": 48,
    "num_attention_heads": 6,
    "max_position_embeddings": 300,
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
    "swiglu_limit": 1.0,
    "local_attention": 6,
    **dict.fromkeys(["cls_token_id", "sep_token_id"], 2),
    "conv_bias": True,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 10,
    **dict.fromkeys(["mamba_n_heads", "mamba_num_heads", "mamba_d_state", "ssm_state_size"], 6),
    **dict.fromkeys(["shared_intermediate_size", "moe_shared_expert_intermediate_size"], 28),
    "shared_expert_intermediate_size": 28,
    "mamba_head_dim": 4,
    "n_groups": 2,
    "block_multiple_of": 5,
    "encoder_layers": (1, 1, 1, 1),
    "encoder_width": 2,
}
GROUPED_EXPERTS = {"n_routed_experts": 9, "n_group": 3, "topk_group": 2, "first_k_dense_replace": 1}
# For a family whose published models switch on what its config leaves off, or has other sizes.
PUBLISHED = {
    "deepseek_v3": {
        **GROUPED_EXPERTS,
        "num_key_value_heads": SIZES["num_attention_heads"],
        "kv_lora_rank": 14,
        "q_lora_rank": 22,
        "qk_rope_head_dim": OPTIONS["head_dim"],
        "qk_nope_head_dim": 10,
        "v_head_dim": 10,
    },
    "glm4_moe": GROUPED_EXPERTS | {"attention_bias": True, "use_qk_norm": True},
    "llama4_text": {
        "layer_types": ["chunked_attention", "full_attention"],
        "attention_chunk_size": 7,
        "floor_scale": 5,
        "interleave_moe_layer_step": 2,
        "intermediate_size_mlp": 50,
    },
    "deberta-v2": {
        **dict.fromkeys(["relative_attention", "share_att_key"], True),
        "pos_att_type": ["p2c", "c2p"],
        "position_biased_input": False,
        "position_buckets": 6,
        "max_relative_positions": 10,
        "norm_rel_ebd": "layer_norm",
    },
    "gemma4_text": {
        **dict.fromkeys(["attention_k_eq_v", "use_double_wide_mlp", "enable_moe_block"], True),
        "global_head_dim": 16,
        "num_global_key_value_heads": 2,
        "hidden_size_per_layer_input": 20,  # after fewer, the norm magnifies rounding
        "vocab_size_per_layer_input": SIZES["vocab_size"],
        "top_k_experts": 2,
    },
}
OUTPUTS = "logits prediction_logits seq_relationship_logits start_logits end_logits pooler_output"
IDS, MESH = token_ids(3, 12), (4, 2)
TEXT = token_ids(150).tolist()
# Each test takes these in turn, so the families between them meet every axis in it.
MESHES = [{"tp": 4, "dp": 2}, {"pp": 2, "tp": 2}, {"cp": 2, "tp": 2}, {"fsdp": 3, "tp": 2}]


def class_of(key):
    return registered()[key[0]][key[1]]


def has_a_reference(model_type, name):
    """finetuneanon's GPT-J only borrows GPT-Neo's name, and Kimi K2 has DeepSeek's classes."""
    return hasattr(transformers, name) and model_type not in ("gpt_neo", "kimi_k2")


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
KEYS = [key for key in KEYS if not issubclass(class_of(key), EncoderDecoder)]  # see their own file
CLASSES = [key for key in KEYS if has_a_reference(*key)]
ONLY_OURS = sorted({*map(class_of, KEYS)} - {*map(class_of, CLASSES)}, key=lambda cls: cls.__name__)
WITH_A_LANGUAGE_HEAD = [key for key in CLASSES if issubclass(class_of(key), jm.CausalLM)]
BARE_DECODERS = [key for key in CLASSES if issubclass(class_of(key), jm.Decoder)]
ENCODERS = [key for key in CLASSES if not class_of(key).config_class.is_causal]
ENCODER_HEADS = [key for key in ENCODERS if class_of(key).task]
# One model type of each language model's class, which is enough for what costs more to compile.
LANGUAGE_MODELS = sorted({class_of(key): key for key in reversed(WITH_A_LANGUAGE_HEAD)}.values())


def has_experts(key):
    return hasattr(class_of(key).config_class, "num_experts")


def settings_of(model_type):
    """For transformers' config: small sizes, and every type of layer, in a pattern of two."""
    usual = transformers.AutoConfig.for_model(model_type)
    settings = {name: value for name, value in OPTIONS.items() if name in vars(usual)}
    if hasattr(usual, "num_experts_per_tok"):  # torch's grouped matmul needs a multiple of four
        settings["intermediate_size"] = 20
    if "layer_types" in vars(usual):
        first = "conv" if hasattr(usual, "conv_L_cache") else "sliding_attention"
        if "linear_attention" in (usual.layer_types or ()):
            first = "linear_attention"
        settings["layer_types"] = [first, "full_attention"]
    if "layers_block_type" in vars(usual):  # whose blocks have one sublayer each
        settings["layer_types"] = ["linear_attention", "moe", "full_attention"]
    if getattr(usual, "attn_logit_softcapping", None):
        settings["attn_logit_softcapping"] = 1.0
    return SIZES | settings | PUBLISHED.get(model_type, {})


def is_recurrent(key):
    usual = transformers.AutoConfig.for_model(key[0])
    if "linear_attention" in (getattr(usual, "layer_types", None) or ()):
        return True
    return hasattr(usual, "conv_L_cache") or hasattr(usual, "conv_kernel")


def takes_every_test(key):
    """Those with recurrent state, except the hybrids, which take three times as long to compile."""
    return is_recurrent(key) and "linear_attention" not in settings_of(key[0]).get(
        "layer_types", ()
    )


def language_models(turn):
    """By default, one in four, and those that take every test."""
    return cases(
        LANGUAGE_MODELS, [*LANGUAGE_MODELS[turn::4], *filter(takes_every_test, LANGUAGE_MODELS)]
    )


def on_every_mesh(turn):
    """Each language model on each mesh, scanned or not. By default, each on one or two of them."""
    params = []
    for index, key in enumerate(LANGUAGE_MODELS):
        meshes = MESHES + [{"ep": 2, "tp": 3}] * has_experts(key)
        for number, sizes in enumerate(meshes):
            distance = (number - index - turn) % len(meshes)
            is_default = distance == 0 or (distance == 2 and takes_every_test(key))
            scan_layers = (index // len(meshes) + distance // 2 + distance + turn) % 2 == 0
            name = "-".join([key[1], *sizes, *["scan"] * scan_layers])
            make = pytest.param if is_default else exhaustive
            params.append(make(key, sizes, scan_layers, id=name))
    return pytest.mark.parametrize(("key", "sizes", "scan_layers"), params)


def build(key, layers=2, mesh_sizes=None):
    model_type, name = key
    settings = json.loads(json.dumps(settings_of(model_type)))
    if "enable_moe_block" in settings:
        # On a mesh, where both would be slow to compile, it has either experts or shared keys.
        settings["enable_moe_block"] = mesh_sizes is None or "ep" in mesh_sizes
        if mesh_sizes is None or "ep" not in mesh_sizes:  # all read the keys of two more layers
            settings["num_kv_shared_layers"], layers = layers, layers + 2
    if "layer_types" in settings:
        settings["layer_types"] *= layers // 2
    config = transformers.AutoConfig.for_model(model_type, num_hidden_layers=layers, **settings)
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


def weights_of(model, reference):
    """A function of transformers' name for a weight, which may not be the one in its files."""
    if hasattr(model.config, "num_experts"):
        read = read_by_transformers(model, reference).state_dict()
        return lambda name: read[name].numpy()
    plain = model.checkpoint_names.plain
    weights = {plain(name): weight for name, weight in model.state_dict().items()}
    return lambda name: weights[plain(name)]


@cases(CLASSES, WITH_A_LANGUAGE_HEAD + BARE_DECODERS[::5] + one_of_each_family(ENCODERS, 0))
def test_it_loads_by_name_computes_the_same_and_saves_the_same(key, saved, tmp_path):
    reference, model = reference_of(key), jm.load(saved(key), mesh=mesh(*MESH))
    assert type(model) is class_of(key)
    ours, theirs = (
        model(IDS, output_hidden_states=True),
        run(reference, IDS, output_hidden_states=True),
    )
    assert len(ours.hidden_states) == len(theirs.hidden_states)
    # In transformers, a model with no attention leaves out the embeddings and has the last twice.
    skipped = int(not hasattr(theirs, "attentions"))
    for state, expected in zip(ours.hidden_states[skipped:-1], theirs.hidden_states, strict=False):
        assert_close(state, expected)
    assert_close(ours.hidden_states[-1], theirs.hidden_states[-1])
    for name in theirs.keys() & set(OUTPUTS.split()):
        assert_close(getattr(ours, name), theirs[name])

    jm.save(model, tmp_path)
    again = type(reference).from_pretrained(tmp_path, attn_implementation="eager")
    assert again.config.architectures == [key[1]]
    torch.testing.assert_close(again.state_dict(), reference.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(run(again, IDS)[0], run(reference, IDS)[0], rtol=0, atol=0)
    assert jm.load(tmp_path, abstract=True).config.to_dict() == model.config.to_dict()


def assert_is_greedy(reference, prompt, completion):
    """Each token and its probability are those of one whole pass."""
    logits = run(reference, [prompt + completion.token_ids[:-1]], use_cache=False).logits
    expected = logits[0, len(prompt) - 1 :].log_softmax(-1)
    assert completion.token_ids == expected.argmax(-1).tolist()
    assert_close(completion.logprobs, expected.amax(-1))


@pytest.mark.slow
@on_every_mesh(turn=0)
def test_the_engine_chunks_preempts_reuses_and_drafts_without_a_trace(
    key, sizes, scan_layers, monkeypatch
):
    monkeypatch.setattr(jm.Engine, "_step_shapes", lambda *_: StepShapes.of([(2, 16)], [8]))
    reference = build(key, 4 if scan_layers else 2, sizes)
    model = jm.load(reference, mesh=mesh(**sizes), scan_layers=scan_layers)
    replicas = model.layout.shards("batch")
    engine = jm.Engine(model, batch_size=2 * replicas, cache_tokens=128 * replicas)
    options = {"eos_token_id": [], "logprobs": True, "prompt_lookup_num_tokens": 3}

    # Two of these start together on each replica, and outgrow its cache.
    prompts = [[3 + row, *TEXT[: 40 + row], *TEXT[:3]] for row in range(2 * replicas)]
    completions = answers(engine, prompts, max_new_tokens=24, **options)
    assert engine.load.preemptions > 0

    answers(engine, [first_turn := TEXT[::-1][:70]], max_new_tokens=1)
    prompts.append(first_turn + first_turn[:2])
    completions += answers(engine, prompts[-1:], max_new_tokens=6, **options)
    assert completions[-1].cached_tokens >= 64
    prompts.append(first_turn[:65])  # of which only the last token is left to compute
    completions += answers(engine, prompts[-1:], max_new_tokens=2, **options)
    assert completions[-1].cached_tokens == 64
    for prompt, completion in zip(prompts, completions, strict=True):
        assert_is_greedy(reference, prompt, completion)


@pytest.mark.slow
@on_every_mesh(turn=1)
def test_a_packed_row_trains_as_its_documents_do_singly(key, sizes, scan_layers):
    reference = build(key, 4 if scan_layers else 2, sizes)
    reference.config.router_aux_loss_coef = 0.0  # which is over a batch, and not a document
    model = jm.load(reference, mesh=mesh(**sizes), scan_layers=scan_layers)
    documents = [TEXT[:131], TEXT[131:132], TEXT[132:]]
    predicted = len(TEXT) - len(documents)
    loss = 0
    for ids in map(torch.tensor, documents):
        logits = reference(ids[None], use_cache=False).logits[0]
        loss += torch.nn.functional.cross_entropy(logits[:-1], ids[1:], reduction="sum") / predicted
    loss.backward()
    torch.optim.SGD(reference.parameters(), lr=1).step()

    positions = np.concatenate([np.arange(len(ids)) for ids in documents])[None]
    labels = np.where(positions == 0, -100, TEXT)
    batch = {"input_ids": np.array([TEXT]), "position_ids": positions, "labels": labels}
    state = jm.TrainState.create(model, optax.sgd(1.0), rematerialize=scan_layers)
    state, metrics = jm.train_step(state, batch)
    assert_close(metrics["loss"], loss)
    trained = weights_of(state.model, reference)
    for name, weight in reference.named_parameters():
        assert_close(trained(name), weight)


@pytest.mark.slow
@language_models(turn=3)
def test_a_plain_cache_padding_and_scoring_give_a_whole_pass(key, saved):
    reference, model = reference_of(key), jm.load(saved(key), mesh=mesh(*MESH))
    ids = np.array([TEXT[:40], TEXT[40:80]])
    is_real = np.random.default_rng(0).random(ids.shape) < 0.7
    cache, logits = model.new_cache(2, 40), []
    for half in (slice(20), slice(20, None)):
        output = model(ids[:, half], is_real[:, half], cache=cache)
        cache = output.cache
        logits.append(output.logits)
    for row, real in enumerate(is_real):
        assert_close(
            np.hstack(logits)[row, real], run(reference, [ids[row, real].tolist()]).logits[0]
        )

    (score,) = jm.score(model, tokenizer := byte_tokenizer(), "A dozen bytes")
    ids = tokenizer.encode("A dozen bytes")
    expected = run(reference, [ids]).logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    assert_close(score.token_logprobs, expected)


@pytest.mark.slow
@language_models(turn=0)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_lora_goes_on_every_linear_layer_and_is_pefts(key, saved, tmp_path):
    # peft refuses "all-linear" for these, since it would take in out_proj.
    named = {"mamba": ["in_proj", "x_proj"], "nemotron_h": ["in_proj", "q_proj", "o_proj"]}
    # Here it would take in the router, and then fail on what that returns.
    named["llama4_text"] = ["q_proj", "o_proj", "gate_proj", "up_proj"]
    targets = named.get(key[0])
    config = peft.LoraConfig(
        r=2, lora_alpha=3, target_modules=targets or "all-linear", task_type="CAUSAL_LM"
    )
    theirs = randomized(peft.get_peft_model(build(key), config))
    theirs.save_pretrained(tmp_path / "theirs")
    base = jm.load(theirs.get_base_model().__class__.from_pretrained(saved(key)), mesh=mesh(*MESH))
    stored = load_file(tmp_path / "theirs" / "adapter_model.safetensors")

    jm.save_lora(jm.add_lora(base, rank=2, targets=targets), tmp_path / "new")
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
        is_large &= not re.search(r"\b(gate|router|conv|conv1d|dt_proj)\.weight|A_log|bias", name)
        is_large &= not re.search(
            r"\b(router\.proj|per_layer_model_projection|\w+expert_gate)\.", name
        )
        assert 0 < error <= weight.abs().max() / 254 + 1e-7 if is_large else error == 0, name
        weight.data = torch.tensor(stored(name))
    assert_close(model(IDS).logits, run(rounded, IDS).logits)


@cases(LANGUAGE_MODELS, by_default=())
def test_an_export_is_calibrated_on_its_own_text_and_beats_rounding(key, saved, tmp_path):
    jm.export(saved(key), tmp_path, quantize="int4", progress=False)
    expected = run(reference_of(key), [TEXT]).logits.numpy()
    calibrated, rounded = (
        np.median(np.abs(model([TEXT]).logits - expected))
        for model in (jm.load(tmp_path), jm.load(saved(key), quantize="int4"))
    )
    assert calibrated < rounded


@pytest.mark.slow
@language_models(turn=2)
def test_it_plans_its_real_buffers_and_verifies(key, saved):
    model = jm.load(saved(key), mesh=mesh(*MESH))
    plan = jm.plan(saved(key), tp=MESH[0], dp=MESH[1], batch_size=3, sequence_length=40)
    assert plan.weights == device_bytes(model)
    one_for_each_row = device_bytes(model.new_cache(3, 40, sliding=False).layers)
    # An engine has spare recurrent states, for drafts and for the prefix cache.
    assert plan.cache > one_for_each_row if is_recurrent(key) else plan.cache == one_for_each_row
    result = jm.verify(model, saved(key), max_new_tokens=4)
    assert result.length > len(TEXT)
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


# Outside models/, the only files that may name a family.
MAY_NAME = {
    "checkpoints/magma.py": r"magma|gpt",  # `jm.load_magma`
    "checkpoints/migrations.py": r".",  # old files are those of particular families
    "cli/": r"magma|gpt.?j|llama",  # MAGMA's flags, and examples in the help
    "checkpoints/loading.py": r"gpt",  # what `jm.load` refuses
    "data/padding.py": r"bert",  # the paper that it follows
    "layers/adapter.py": r"magma",  # likewise
    "kernels/delta_rule/tpu.py": r"kimi",  # the name of tokamax's function
    "modeling/vision.py": r"gemma|qwen",  # as examples
    "planning/plan.py": r"llama",  # as an example
}


def test_no_source_file_outside_models_names_a_family():
    package = Path(jm.__file__).parent
    stems = {re.match(r"gpt.?\w|m?t5|[a-z]+", model_type)[0] for model_type in registered()}
    names = "|".join(stem.replace("_", ".?") for stem in stems - {"mamba", "smollm", "xlm"})
    family = re.compile(rf"(?<![a-z])({names})(?!3[\"']|_config\.json)", re.IGNORECASE)
    strays = []
    for path in package.rglob("*.py"):
        name = path.relative_to(package).as_posix()
        allowed = [pattern for start, pattern in MAY_NAME.items() if name.startswith(start)]
        for word in [] if name.startswith("models/") else set(family.findall(path.read_text())):
            if not any(re.match(pattern, word, re.IGNORECASE) for pattern in allowed):
                strays.append((name, word))
    assert not strays
