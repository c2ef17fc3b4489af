import gc
import os
import re
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest

import jaxmodels as jm

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # torch's threads would spin while others have work
gc.set_threshold(200_000)  # each full collection walks all of torch, transformers and JAX
# Compiling takes most of the tests' time. These make machine code sooner and slower, and leave
# XLA's partitioning alone. Tests that ask for `default_compiler` run as users' programs do.
QUICK = ["--xla_backend_optimization_level=0", "--xla_cpu_parallel_codegen_split_count=1"]
QUICK += ["--xla_cpu_use_fusion_emitters=false"] * version("jaxlib").startswith("0.10.")
os.environ.setdefault("XLA_FLAGS", " ".join(QUICK))
jm.emulate_devices(8)

if find_spec("torch") is None:  # as on the newest Python, where the rest run against the wheel
    needs_torch = re.compile(r"^(import torch|from tests\.\w*reference)", re.MULTILINE)
    files = Path(__file__).parent.rglob("test_*.py")
    collect_ignore = [str(file) for file in files if needs_torch.search(file.read_text())]
    collect_ignore += ["test_benchmark.py", "test_docs.py"]


def pytest_runtest_setup(item):
    if item.get_closest_marker("without_torch") and find_spec("torch"):
        pytest.skip("scripts/test-wheel runs this")


@pytest.fixture(autouse=True, scope="module")
def _forget_compiled_code():
    """Thousands of live executables exhaust the memory maps that Linux allows a process."""
    import jax

    yield
    jax.clear_caches()


@pytest.fixture
def default_compiler(monkeypatch):
    """For the processes that a test starts. This one keeps the flags that it has."""
    import jax

    jax.devices()
    monkeypatch.delenv("XLA_FLAGS")


@pytest.fixture
def folder(tmp_path):
    """A tiny Llama that transformers saved."""
    from tests.references import tiny

    tiny().save_pretrained(tmp_path / "model")
    return tmp_path / "model"
