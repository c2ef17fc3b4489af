"""A training step on SmolLM2-135M, beside transformers and peft on torch. Linux only.

    python -m benchmarks.training

Both sides take AdamW steps with clipping on the same random tokens, each in its own process and in
turns. LoRA has rank 8 on every projection. The peak is the kernel's high-water mark for the whole
process, so it includes the runtime and our compilation.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def ours(train, ids):
    import optax

    import jaxmodels as jm

    model = jm.load(NAME, dtype="float32", progress=False)
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adamw(1e-5))
    state = jm.TrainState.create(jm.add_lora(model) if train == "lora" else model, optimizer)
    del model
    while True:
        state, metrics = jm.train_step(state, {"input_ids": ids, "labels": ids})
        state.step.block_until_ready()
        yield float(metrics["loss"])


def theirs(train, ids):
    import peft
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).train()
    if train == "lora":
        config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
        model = peft.get_peft_model(model, config)
    weights, ids = [w for w in model.parameters() if w.requires_grad], torch.tensor(ids)
    optimizer = torch.optim.AdamW(weights, 1e-5, fused=True)
    while True:
        (loss := model(ids, labels=ids, use_cache=False).loss).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1)
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def measure(side, train, shape):
    steps = globals()[side](train, np.random.default_rng(0).integers(49152, size=shape))
    seconds, losses = [], []
    for _ in range(6):
        start = time.perf_counter()
        losses.append(next(steps))
        seconds.append(time.perf_counter() - start)
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 2**20
    print(json.dumps({"first": seconds[0], "warm": seconds[2:], "peak": peak, "loss": losses[0]}))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--shape", type=int, nargs=2, default=[4, 128], metavar=("ROWS", "TOKENS"))
    parser.add_argument("--case", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.case:
        measure(*args.case, args.shape)
        return
    print("| trains | side | tokens a second | ratio | peak GiB | load and first step, s |")
    print("| --- " * 6 + "|")
    for train in ("lora", "all"):
        runs = {"theirs": [], "ours": []}
        for side in [*runs] * args.rounds:
            flags = ["--case", side, train, "--shape", *map(str, args.shape)]
            output = subprocess.check_output([sys.executable, "-m", __spec__.name, *flags])
            runs[side].append(json.loads(output))
        assert abs(runs["ours"][0]["loss"] - runs["theirs"][0]["loss"]) < 1e-3
        speeds = {
            side: [np.prod(args.shape) / s for run in each for s in run["warm"]]
            for side, each in runs.items()
        }
        for side, name in [("ours", "jaxmodels"), ("theirs", "torch")]:
            usual, base = (statistics.median(speeds[each]) for each in (side, "theirs"))
            speed = f"{usual:.0f} ({min(speeds[side]):.0f} to {max(speeds[side]):.0f})"
            peak, first = (max(run[key] for run in runs[side]) for key in ("peak", "first"))
            cells = f"{speed} | {usual / base:.2f} | {peak:.1f} | {first:.0f}"
            print(f"| {train} | {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
