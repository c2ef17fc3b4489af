"""Peak host memory of `jm.export` on a made-up checkpoint of several GiB. Linux only.

    python -m benchmarks.export_memory

Each case runs in its own process. The ratio is its peak resident memory, less the runtime's, over
the largest tensor of the source. Mapped pages of the source count too.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import jax
import numpy as np
from safetensors.numpy import save_file

import jaxmodels as jm
from benchmarks.load_memory import GIB, KINDS, resident, write_checkpoint
from jaxmodels.checkpoints.safetensors_file import read_safetensors

CASES = [("base", "float32"), ("adapter", "auto"), ("adapter", "int8"), ("base", "int4")]


def write_adapter(folder, base):
    rng, tensors = np.random.default_rng(0), {}
    for name, tensor in read_safetensors(base / "model.safetensors").items():
        if name.endswith("_proj.weight"):
            module, (outputs, inputs) = f"base_model.model.{name[:-7]}", tensor.shape
            tensors[f"{module}.lora_A.weight"] = rng.random((8, inputs), np.float32) / 100
            tensors[f"{module}.lora_B.weight"] = rng.random((outputs, 8), np.float32) / 100
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 16, "base_model_name_or_path": str(base)}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def measure(root, source, weights):
    export, _ = jm.export, jax.devices()
    runtime, start = resident("VmRSS"), time.perf_counter()
    chosen = {"quantize" if weights in KINDS else "dtype": weights}
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        export(root / source, folder, calibration=False, progress=False, **chosen)
        seconds, peak = time.perf_counter() - start, resident("VmHWM")
    largest = max(t.nbytes for t in read_safetensors(root / "base/model.safetensors").values())
    sizes = " | ".join(f"{size / GIB:.2f}" for size in (largest, runtime, peak))
    print(f"| {source} | {weights} | {sizes} | {(peak - runtime) / largest:.2f} | {seconds:.1f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=5)
    parser.add_argument("--case", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.case:
        measure(Path(args.case[0]), *args.case[1:])
        return
    with tempfile.TemporaryDirectory() as root:
        base, adapter = Path(root, "base"), Path(root, "adapter")
        for folder in (base, adapter):
            folder.mkdir()
        write_checkpoint(base, args.layers)
        write_adapter(adapter, base)
        print("| source | to | largest GiB | runtime GiB | peak GiB | ratio | seconds |")
        print("| --- " * 7 + "|", flush=True)
        for case in CASES:
            subprocess.run([sys.executable, "-m", __spec__.name, "--case", root, *case], check=True)


if __name__ == "__main__":
    main()
