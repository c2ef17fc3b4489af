"""Granite MoE 1B beside transformers on torch: decoding and prefill, in alternating rounds.

python -m benchmarks.experts --dtype float32
"""

import argparse
import statistics
import time

import numpy as np
import torch
import transformers

import jaxmodels as jm

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT_TOKENS, NEW_TOKENS = 128, 32


def ours(dtype):
    generator = jm.Generator(jm.load(MODEL, dtype=dtype, progress=False))
    options = {"temperature": 0, "eos_token_id": []}
    return lambda ids, count: generator.generate([ids], max_new_tokens=count, **options)


def theirs(dtype, experts):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=dtype, experts_implementation=experts
    )

    def generate(ids, count):
        options = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False}
        return model.generate(torch.tensor([ids]), **options)

    return generate


def seconds(generate, ids, count):
    start = time.perf_counter()
    generate(ids, count)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    text = "The keeper of the lighthouse counted ships all winter, and wrote down each name. " * 9
    ids = jm.load_tokenizer(MODEL).encode(text)[:PROMPT_TOKENS]
    engines = {"jaxmodels": ours(args.dtype)}
    engines |= {f"transformers, {e}": theirs(args.dtype, e) for e in ("eager", "grouped_mm")}
    counts, times = (1, 1 + NEW_TOKENS), {name: [] for name in engines}
    for _ in range(1 + args.rounds):  # the first compiles
        for name, generate in engines.items():
            times[name].append([seconds(generate, ids, count) for count in counts])
    print("| engine | prefill tokens/s | decoded tokens/s |\n| --- | --- | --- |")
    for name, found in times.items():
        first, whole = np.transpose(found[1:])
        speeds = len(ids) / first, NEW_TOKENS / (whole - first)
        print(f"| {name} | {' | '.join(f'{statistics.median(x):.1f}' for x in speeds)} |")


if __name__ == "__main__":
    main()
