"""A report on the devices at hand: the parity tests, and then the benchmark with any arguments."""

import os
import subprocess
import sys
from importlib.metadata import version

DESCRIBE = "import jax; print(f'{jax.device_count()} x {jax.devices()[0].device_kind}')"


def python(*arguments):
    """Each part has a process of its own, since only one at a time can hold a TPU."""
    usual_compiler = {"XLA_FLAGS": ""} | dict(os.environ)
    return subprocess.run([sys.executable, *arguments], env=usual_compiler).returncode


def main():
    print("# Devices\n", flush=True)
    if python("-c", DESCRIBE):
        return "JAX couldn't start the devices."
    print(", ".join(f"{name} {version(name)}" for name in ("jax", "flax", "transformers", "torch")))
    print("\n# Parity with torch\n", flush=True)
    failed = python("-m", "pytest", "--quiet", "--tb=short", "--exhaustive", "tests/hardware")
    print("\n# Speed\n", flush=True)
    return python("-m", "benchmarks.accelerator", *sys.argv[1:]) or failed


if __name__ == "__main__":
    sys.exit(main())
