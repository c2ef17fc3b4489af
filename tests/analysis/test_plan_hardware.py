"""Plans for named hardware: its names, the roofline by hand, and asking for its compiler."""

import json
import re
import subprocess
from pathlib import Path

import optax
import pytest

import jaxmodels as jm
from jaxmodels.cli import main
from jaxmodels.planning import compiling, programs, topologies
from jaxmodels.planning.hardware import parse_hardware
from tests.marks import exhaustive

pytestmark = pytest.mark.wheel
# Llama 3 8B: q and o, k and v, and the feed-forward, in each of 32 layers. Then its head.
BLOCKS = 32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)
HEAD = 128256 * 4096
TINY = jm.LlamaConfig(num_hidden_layers=1, hidden_size=256, intermediate_size=512, vocab_size=99)


@pytest.mark.parametrize(
    ("name", "devices", "gib", "topology"),
    [
        ("v5e-8", 8, 16, "2x4"),
        ("v5litepod-16", 16, 16, "4x4"),
        ("v5p-8", 4, 95, "2x2x1"),
        ("v5p-128", 64, 95, "4x4x4"),
        ("v5p-1024", 512, 95, "8x8x8"),
        ("v5p-12288", 6144, 95, "16x16x24"),
        ("v6e-256", 256, 32, "16x16"),
        ("H100", 1, 80, "1x1x1"),
        ("h100x8", 8, 80, "1x1x8"),
        ("h200x32", 32, 141, "1x4x8"),
        ("a100-80gx4", 4, 80, "1x1x4"),
        ("a100-40gbx2", 2, 40, "1x1x2"),
    ],
)
def test_a_name_gives_devices_and_memory(name, devices, gib, topology):
    found = parse_hardware(name)
    assert (found.devices, found.chip.memory, found.topology) == (devices, gib * 2**30, topology)


def test_decoding_one_row_is_bound_by_reading_the_weights_and_the_cache():
    plan = jm.plan("llama-3-8b", hardware="h100x1", sequence_length=1000)
    cache = 32 * 2 * 1024 * 1000
    assert plan.bound_by == "memory"
    assert plan.tokens_per_second == pytest.approx(3350e9 / (2 * (BLOCKS + HEAD + cache)))


@pytest.mark.parametrize(("dtype", "flops"), [("bfloat16", 312e12), ("float32", 19.5e12)])
def test_training_on_many_tokens_is_bound_by_compute(dtype, flops):
    plan = jm.plan("llama-3-8b", hardware="a100-80gx8", fsdp=8, train="all", dtype=dtype)
    attention = 32 * 2 * 4096 * 2048 / 2  # two products, with half the keys on average
    per_token = 6 * (BLOCKS + attention) + 8 * HEAD  # the loss computes its logits twice
    assert plan.bound_by == "compute"
    assert plan.tokens_per_second == pytest.approx(8 * flops / per_token)


@pytest.mark.parametrize(("gpus", "bandwidth"), [(8, 450e9), (16, 8 * 50e9)])
def test_fsdp_on_few_tokens_is_bound_by_the_links(gpus, bandwidth):
    options = {"train": "all", "batch_size": gpus, "sequence_length": 128}
    plan = jm.plan("llama-3-8b", hardware=f"h100x{gpus}", fsdp=gpus, **options)
    sent = 2 * 2 * (BLOCKS + HEAD) + 2 * BLOCKS + 4 * HEAD  # two gathers, and the gradients
    seconds = sent * (gpus - 1) / gpus / bandwidth
    assert plan.bound_by == "links"
    assert plan.tokens_per_second == pytest.approx(gpus * 128 / seconds)


def test_an_axis_that_spans_hosts_gets_one_adapter_when_tp_fills_each_host():
    plan = jm.plan("llama-3-8b", hardware="h100x16", tp=8, dp=2, train="all", batch_size=2)
    activations = (2 + 32 * 4) * 2048 * 4096 * 2
    gradients = (2 * BLOCKS + 2 * 4 * HEAD) / 8
    seconds = 2 * 7 / 8 * activations / 450e9 + 2 * 1 / 2 * gradients / 50e9
    assert plan.step_seconds["links"] == pytest.approx(seconds)


def test_meshes_that_fit_are_ranked_by_speed():
    # A step reads a device's weights once, so splitting them further is faster.
    plan = jm.plan("llama-3-8b", hardware="v5e-8", batch_size=8, sequence_length=8192)
    plans = [each for each in (plan, *plan.alternatives) if each.options["pp"] == 1]
    ranked = [(each.options["tp"], each.fits) for each in plans]
    assert (plans[0], ranked) == (plan, [(8, True), (4, True), (2, True), (1, False)])


def test_the_command_labels_speed_an_estimate_and_has_it_in_json(capsys):
    main(["plan", "llama-3-8b", "--hardware=v6e-4", "--tp=2"])
    assert "estimated tokens/s  bound by  fits 32 GiB" in capsys.readouterr().out
    main(["plan", "llama-3-8b", "--hardware=v6e-4", "--tp=2", "--json"])
    found, plan = json.loads(capsys.readouterr().out), jm.plan("llama-3-8b", hardware="v6e-4", tp=2)
    assert (found["total"], found["tokens_per_second"]) == (plan.total, plan.tokens_per_second)
    assert (found["compiled_total"], found["bound_by"], plan.alternatives) == (None, "memory", ())


@pytest.mark.parametrize(
    ("variables", "gib"),
    [
        ({}, 60),
        ({"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}, 60),
        ({"XLA_CLIENT_MEM_FRACTION": "0.9"}, 72),
        ({"XLA_PYTHON_CLIENT_MEM_FRACTION": ".5"}, 40),
        ({"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}, 80),
    ],
    ids=str,
)
def test_a_plan_must_fit_the_share_of_a_gpu_that_jax_takes(child, monkeypatch, variables, gib):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    config = jm.LlamaConfig(num_hidden_layers=1, vocab_size=2**22)  # two matrices of 32 GiB
    child["text"] = str(65 * 2**30)
    for compile in (False, True):
        plan = jm.plan(config, hardware="h100", dtype="bfloat16", compile=compile)
        assert (plan.memory, plan.fits) == (gib * 2**30, gib > 65)
        assert ("XLA_CLIENT_MEM_FRACTION=0.9" in str(plan)) == (gib < 65)
    assert jm.plan(TINY, hardware="v5e-1").memory == 16 * 2**30


@pytest.mark.parametrize("value", ["most", "0", "nan"])
def test_a_share_of_a_gpu_that_is_no_share_is_refused(monkeypatch, value):
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", value)
    with pytest.raises(jm.JaxModelsError, match="XLA_CLIENT_MEM_FRACTION must be a share"):
        jm.plan(TINY, hardware="h100")


def test_without_hardware_there_is_no_speed():
    plan = jm.plan(TINY, devices=2)
    assert (plan.tokens_per_second, plan.bound_by, plan.compiled_total) == (None, None, None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hardware": "b200x8"}, "choose from v5e-N"),
        ({"hardware": 8}, "isn't known"),
        ({"hardware": "v5e-12"}, "1, 4, 8, 16"),
        ({"hardware": "v5p-4"}, "counts cores"),
        ({"hardware": "v5p-0"}, "counts cores"),
        ({"hardware": "h100x12"}, "whole hosts"),
        ({"hardware": "h100x0"}, "1 to 8"),
        ({"hardware": "v5p-8", "tp": 4, "fsdp": 2}, "needs 8 devices, and v5p-8 has 4"),
        ({"hardware": "h100x8", "devices": 4}, "Leave out devices"),
        ({"hardware": "h100x8", "memory": "16GiB"}, "Leave out memory"),
        ({"compile": True}, "compile needs hardware"),
        ({"hardware": "h100x8", "compile": "yes"}, "True or False"),
        (
            {"hardware": "h100", "compile": True, "train": "all", "optimizer": optax.sgd(1)},
            "Leave out optimizer",
        ),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(jm.JaxModelsError, match=message):
        jm.plan(TINY, **options)


@pytest.mark.parametrize(("hardware", "extra"), [("v5e-8", "tpu"), ("h100x8", "cuda13")])
def test_a_missing_compiler_is_named_with_what_to_install(monkeypatch, hardware, extra):
    monkeypatch.setattr(topologies, "find_spec", lambda name: None)
    with pytest.raises(jm.JaxModelsError, match=rf'pip install "jax\[{extra}\]==\d'):
        jm.plan(TINY, hardware=hardware, compile=True)


def test_a_class_that_another_process_cannot_import_is_refused():
    class Local(jm.LlamaForCausalLM):
        pass

    with pytest.raises(jm.JaxModelsError, match="can't import Local"):
        jm.plan(Local(TINY, rngs=None), hardware="h100", compile=True)


def test_a_tpu_slice_is_asked_for_by_its_shape():
    arguments = topologies.topology_arguments("v5p-128")
    assert arguments == {"platform": "tpu", "topology_name": "v5p:4x4x4"}


@pytest.fixture
def child(monkeypatch):
    """Stands in for the compiler's process. It answers with `text`, and records its `env`."""
    record = {"text": None}

    def run(command, *, env, **options):
        record["env"] = env
        if record["text"] is not None:
            Path(command[-1]).write_text(record["text"])
        return subprocess.CompletedProcess(command, -9, b"", b"Killed")

    monkeypatch.setattr(topologies, "find_spec", lambda name: True)
    monkeypatch.setattr(compiling.subprocess, "run", run)
    return record


def test_the_tpu_compiler_is_told_not_to_look_for_devices_or_metadata(child, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "tpu")
    child["text"] = str(3 * 2**30)
    plan = jm.plan(TINY, hardware="v6e-8", compile=True)
    wanted = {
        "JAX_PLATFORMS": "cpu",
        "TPU_SKIP_MDS_QUERY": "1",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
        "TPU_ACCELERATOR_TYPE": "v6e-8",
        "TPU_WORKER_HOSTNAMES": "localhost",
    }
    assert wanted.items() <= child["env"].items()
    assert plan.compiled_total == 3 * 2**30
    assert re.search(r"(?s)total +compiled.* 3 GiB", str(plan))


def test_the_compiler_has_the_last_word_on_fitting(child):
    child["text"] = str(17 * 2**30)
    plan = jm.plan("llama-3-8b", hardware="v5e-4", tp=2, compile=True)
    assert plan.total < plan.memory
    assert not plan.fits
    assert any("tp=4" in line for line in plan.advice)


@pytest.mark.parametrize(
    ("text", "message"), [("JaxRuntimeError: out of hbm", "out of hbm"), (None, "status -9")]
)
def test_a_failure_of_the_compiler_is_passed_on(child, text, message):
    child["text"] = text
    with pytest.raises(jm.JaxModelsError, match=f"(?s)for v5e-8 failed.*{message}"):
        jm.plan(TINY, hardware="v5e-8", compile=True)


@pytest.mark.slow
def test_the_real_child_reads_its_request_and_answers(monkeypatch):
    if topologies.has_compiler("v5e-8"):
        pytest.skip("tests/targets covers a compiler that is installed")
    monkeypatch.setattr(topologies, "find_spec", lambda name: True)  # in this process only
    with pytest.raises(jm.JaxModelsError, match=r"(?s)failed.*needs XLA's TPU compiler"):
        jm.plan(TINY, hardware="v5e-8", compile=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "cls",
    [
        jm.BertForPreTraining,
        jm.BertForSequenceClassification,
        exhaustive(jm.BertForQuestionAnswering),
    ],
)
def test_the_training_program_has_the_labels_that_a_head_takes(cls):
    function, args = programs.train_step(cls(jm.BertConfig(num_hidden_layers=1), rngs=None), 2, 8)
    assert function.eval_shape(*args)[1]["loss"].shape == ()
