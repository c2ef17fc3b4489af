import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import jaxmodels as jm
from benchmarks import accelerator, speed

FLAGS = ["--suite=tiny", "--rounds=1"]


def assert_has_every_rival(table):
    rivals = [line.split(" | ")[2] for line in table.splitlines() if line.startswith("| ")][2:]
    theirs = ["compiled transformers", "transformers", "transformers"]
    assert rivals == ["the memory limit", *theirs, "our bfloat16"]


@pytest.mark.slow
def test_the_gpu_benchmark_runs_at_a_tiny_size(monkeypatch, capsys):
    """On threads, since each of its processes would import torch or JAX again."""
    monkeypatch.setattr(speed, "new_process", ThreadPoolExecutor)
    monkeypatch.setattr(jm, "emulate_devices", lambda count: None)
    monkeypatch.setattr(sys, "argv", ["speed", *FLAGS])
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # so that it is put back
    speed.main()
    assert_has_every_rival(capsys.readouterr().out)


@pytest.mark.exhaustive
def test_the_gpu_benchmark_runs_with_a_process_for_each_engine():
    command = [sys.executable, "-m", "benchmarks.speed", *FLAGS]
    root = Path(__file__).parents[1]
    table = subprocess.run(command, cwd=root, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert_has_every_rival(table)


@pytest.mark.slow
def test_the_accelerator_benchmark_runs_at_a_tiny_size(capsys):
    accelerator.main(["--tiny", "--layers=1", "--hardware=h100x8", "--only=int4"])
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]
    assert [row[0] for row in rows] == ["generate, int4", "train LoRA, int4"]
    assert all(int(figure.replace(",", "")) > 0 for row in rows for figure in row[2:4])
