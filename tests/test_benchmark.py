import subprocess
import sys
from pathlib import Path


def test_the_gpu_benchmark_runs_at_a_tiny_size():
    command = [sys.executable, "-m", "tests.benchmarks.speed", "--suite=tiny", "--rounds=1"]
    root = Path(__file__).parents[1]
    table = subprocess.run(command, cwd=root, stdout=subprocess.PIPE, text=True, check=True).stdout
    rivals = [line.split(" | ")[2] for line in table.splitlines() if line.startswith("| ")][2:]
    theirs = ["compiled transformers", "transformers", "transformers"]
    assert rivals == ["the memory limit", *theirs, "our bfloat16"]
