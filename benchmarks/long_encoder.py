"""ModernBERT base on one long text: its time and its memory, beside transformers.

    python benchmarks/long_encoder.py --lengths 2048 4096 8192

Each measurement has a process of its own, so that its peak memory is its own. `scratch_mb` is what
the compiled program needs beside its arguments and results.
"""

import argparse
import json
import resource
import subprocess
import sys
import time

import numpy as np

MODEL = "answerdotai/ModernBERT-base"


def ours(ids):
    import jax

    import jaxmodels as jm

    model = jm.load(MODEL, progress=False).base_model
    encode = jax.jit(lambda model, ids, mask: model(ids, mask).last_hidden_state)
    mask = np.ones_like(ids)
    compiled = encode.lower(model, ids, mask).compile()
    scratch = compiled.memory_analysis().temp_size_in_bytes
    return lambda: np.asarray(compiled(model, ids, mask)), {"scratch_mb": round(scratch / 1e6)}


def theirs(ids):
    import torch
    import transformers

    model = transformers.AutoModel.from_pretrained(MODEL)
    return torch.inference_mode()(lambda: model(torch.tensor(ids)).last_hidden_state.numpy()), {}


LIBRARIES = {"jaxmodels": ours, "transformers": theirs}


def measure(library, length, repeats):
    ids = np.random.default_rng(0).integers(1000, 50000, (1, length), np.int32)
    encode, figures = LIBRARIES[library](ids)
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        hidden = encode()
        seconds.append(time.perf_counter() - start)
    return figures | {
        "seconds": round(min(seconds), 2),
        "peak_mb": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6),
        "mean_magnitude": round(float(np.abs(hidden).mean()), 5),  # to see that they agree
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--lengths", type=int, nargs="+", default=[8192])
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=list(LIBRARIES))
    parser.add_argument("--repeats", type=int, default=2)
    args = parser.parse_args()
    runs = [(library, length) for length in args.lengths for library in args.libraries]
    if len(runs) == 1:
        library, length = runs[0]
        figures = measure(library, length, args.repeats)
        print(json.dumps({"library": library, "tokens": length} | figures))
        return
    for library, length in runs:
        flags = [f"--libraries={library}", f"--lengths={length}", f"--repeats={args.repeats}"]
        subprocess.run([sys.executable, __file__, *flags], check=True)


if __name__ == "__main__":
    main()
