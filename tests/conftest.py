import os

import pytest

import jaxmodels as jm

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
# Compiling takes most of the tests' time. This skips only LLVM's passes, not XLA's own.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
jm.emulate_devices(8)


@pytest.fixture(autouse=True, scope="module")
def _forget_compiled_code():
    """Thousands of live executables exhaust the memory maps that Linux allows a process."""
    import jax

    yield
    jax.clear_caches()


@pytest.fixture
def folder(tmp_path):
    """A tiny Llama that transformers saved."""
    from tests.references import tiny

    tiny().save_pretrained(tmp_path / "model")
    return tmp_path / "model"
