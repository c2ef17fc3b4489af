"""Peak host memory of `jm.load` on a made-up checkpoint of several GiB. Linux only.

    python benchmarks/load_memory.py

Each case runs in its own process. The runtime is the resident memory once JAX has started, and
the peak is the kernel's high-water mark, which counts mapped pages of the file too.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file

import jaxmodels as jm

GIB = 2**30
KINDS = ("int8", "int4", "w4a16")
CASES = [(1, 1, "auto"), (4, 1, "auto"), (3, 1, "auto"), (8, 1, "float32"), (2, 2, "auto")]
CASES += [(1, 1, "int8"), (1, 1, "int4"), (4, 1, "int4"), (3, 1, "int4"), (1, 1, "w4a16")]
# Of a folder that was saved with that `quantize`.
CASES += [(1, 1, "saved int8"), (1, 1, "saved int4"), (3, 1, "saved int4"), (4, 1, "saved w4a16")]


def write_checkpoint(folder, layers):
    """Llama 3 8B's widths and vocabulary in bfloat16, in one file."""
    width, inner, vocab = 4096, 14336, 128256
    shapes = {
        "model.embed_tokens": (vocab, width),
        "lm_head": (vocab, width),
        "model.norm": (width,),
    }
    block = {f"self_attn.{n}_proj": (width if n in "qo" else 1024, width) for n in "qkvo"}
    block |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width)}
    block |= {"mlp.down_proj": (width, inner)}
    block |= {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    shapes |= {f"model.layers.{i}.{n}": s for i in range(layers) for n, s in block.items()}
    values = np.random.default_rng(0).normal(0, 0.02, 2**20 + 1).astype(jnp.bfloat16)
    tensors = {f"{name}.weight": np.resize(values, s) for name, s in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
    config = {"model_type": "llama", "vocab_size": vocab, "intermediate_size": inner}
    config |= {"num_hidden_layers": layers, "num_key_value_heads": 8}
    (folder / "config.json").write_text(json.dumps(config))


def resident(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def measure(folder, tp, dp, weights):
    jm.emulate_devices(tp * dp)
    load, mesh = jm.load, jm.make_mesh(tp=tp, dp=dp)
    runtime, start, cpu_start = resident("VmRSS"), time.perf_counter(), time.process_time()
    chosen = {} if "saved" in weights else {"quantize" if weights in KINDS else "dtype": weights}
    model = load(folder, mesh=mesh, progress=False, **chosen)
    seconds = f"{time.perf_counter() - start:.1f} | {time.process_time() - cpu_start:.1f}"
    placed = sum(s.data.nbytes for a in jax.tree.leaves(model) for s in a.addressable_shards)
    peak = resident("VmHWM")
    sizes = " | ".join(f"{size / GIB:.2f}" for size in (placed, runtime, peak))
    ratio, weights = (peak - runtime) / placed, model.dtype if weights == "auto" else weights
    print(f"| {tp} | {dp} | {weights} | {sizes} | {ratio:.2f} | {seconds} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=5)
    parser.add_argument("--case", nargs=4, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.case:
        folder, tp, dp, dtype = args.case
        measure(folder, int(tp), int(dp), dtype)
        return
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), args.layers)
        sizes = "placed GiB | runtime GiB | peak GiB | ratio"
        print(f"| tp | dp | weights | {sizes} | seconds | CPU seconds |")
        print("| --- " * 9 + "|", flush=True)
        for case in CASES:
            source = Path(folder, case[2]) if "saved" in case[2] else Path(folder)
            if not source.exists():
                with warnings.catch_warnings(action="ignore"):
                    kind = case[2].split()[1]
                    jm.export(folder, source, quantize=kind, calibration=False, progress=False)
            command = [sys.executable, __file__, "--case", source, *map(str, case)]
            subprocess.run(command, check=True)


if __name__ == "__main__":
    main()
