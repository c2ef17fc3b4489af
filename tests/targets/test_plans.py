"""Plans against XLA's GPU compiler, on a few layers. benchmarks/plans.py has many more."""

import json

import pytest

import jaxmodels as jm
from benchmarks.plans import rows, shortened
from jaxmodels.cli import main
from jaxmodels.planning import compiling, plan
from jaxmodels.planning.topologies import has_compiler

pytestmark = pytest.mark.skipif(not has_compiler("h100"), reason="needs the GPU compiler")
REMATERIALIZED = {"train": "all", "rematerialize": True}
WORKLOADS = {
    "long prefill": ("qwen3-4b", 1, {"hardware": "h200", "tp": 1} | rows(4, 32768)),
    "quantized prefill": ("llama-3-8b", 1, {"tp": 4, "quantize": "int4"} | rows(8, 2048)),
    "shared keys": ("gemma-4-e2b", 4, {"tp": 1} | rows(32, 32768)),
    "delta rule": ("qwen3.5-27b", 4, {"tp": 2} | rows(64, 4096)),
    "encoder": ("bert-large", 1, {"hardware": "a100-80gx2", "dp": 2} | rows(64, 512)),
    "training": ("qwen3-4b", 2, {"dp": 2, "train": "all", "accumulate": 2} | rows(32, 2048)),
    "lora": ("llama-2-13b", 2, {"tp": 2, "train": "lora"} | rows(4, 2048)),
    "a convolution, rematerialized": ("lfm2", 1, {"fsdp": 2} | REMATERIALIZED | rows(16, 4096)),
    # Only with several layers does it show whether a block's arrays outlive its backward pass.
    "rematerialized, on 64 devices": (
        "llama-3-70b",
        6,
        {"hardware": "h100x64", "tp": 4, "fsdp": 16} | REMATERIALIZED | rows(64, 4096),
    ),
}


@pytest.mark.parametrize("workload", WORKLOADS)
def test_the_estimate_is_within_15_percent_of_the_compiler(workload, monkeypatch):
    def in_this_process(*request):  # which spares each case the start of a child
        return compiling.planned_program(*request).compiled_bytes()

    monkeypatch.setattr(plan, "compiled_total", in_this_process)
    name, layers, options = WORKLOADS[workload]
    options = {"hardware": "h100x8", "dtype": "bfloat16"} | options
    found = jm.plan(shortened(name, layers), **options, compile=True)
    assert found.total == pytest.approx(found.compiled_total, rel=0.15)


def test_the_command_compiles_in_a_child_process(tmp_path, capsys):
    (path := tmp_path / "config.json").write_text('{"model_type": "llama", "num_hidden_layers": 1}')
    main(["plan", str(path), "--hardware=h100x2", "--dtype=bfloat16", "--compile", "--json"])
    found = json.loads(capsys.readouterr().out)
    assert found["weights"] + found["cache"] < found["compiled_total"]
    assert found["total"] == pytest.approx(found["compiled_total"], rel=0.15)
    assert [each["compiled_total"] for each in found["alternatives"]] == [None]
