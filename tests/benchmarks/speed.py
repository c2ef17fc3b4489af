"""Prefill and decode speed beside transformers on torch, each in its own process.

    python tests/benchmarks/speed.py

Both sides run their ordinary `generate`, warm and greedy. Prefill is the time to one token, and
decoding is the time that the remaining tokens add. The sides take turns, so that a change in the
machine's load falls on both.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time

TARGETS = {("float32", "prefill"): 1.0, ("float32", "decode"): 1.7, ("bfloat16", "decode"): 1.5}


def ours(model_name, dtype, prompt):
    import jaxmodels as jm

    generator = jm.Generator(jm.load(model_name, dtype=dtype, progress=False))
    return lambda n: generator.generate([prompt], max_new_tokens=n, min_new_tokens=n)[0].token_ids


def theirs(model_name, dtype, prompt):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype=dtype)
    ids = torch.tensor([prompt])

    def generate(n):
        options = {"max_new_tokens": n, "min_new_tokens": n, "do_sample": False}
        return model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :]

    return generate


def measure(args):
    """Tokens a second for each repeat, in this process."""
    build = {"jaxmodels": ours, "transformers": theirs}[args.side]
    generate = build(args.model, args.dtypes[0], list(range(100, 100 + args.prompt_tokens)))

    def seconds(n):
        start = time.perf_counter()
        assert len(generate(n)) == n
        return time.perf_counter() - start

    seconds(1), seconds(args.new_tokens)
    first = [seconds(1) for _ in range(args.repeats)]
    whole = [seconds(args.new_tokens) for _ in range(args.repeats)]
    return {
        "prefill": [args.prompt_tokens / t for t in first],
        "decode": [(args.new_tokens - 1) / (t - statistics.median(first)) for t in whole],
    }


def compare(args, dtype):
    runs = {"jaxmodels": [], "transformers": []}
    for _ in range(args.rounds):
        for side, results in runs.items():
            command = [sys.executable, __file__, *sys.argv[1:], "--side", side, "--dtypes", dtype]
            child = subprocess.run(command, capture_output=True, text=True, check=False)
            if child.returncode:
                sys.exit(child.stderr)
            results.append(json.loads(child.stdout.splitlines()[-1]))
    for work in ("prefill", "decode"):
        samples = [[speed for run in results for speed in run[work]] for results in runs.values()]
        medians = [statistics.median(speeds) for speeds in samples]
        cells = [
            f"{median:.1f} ({min(speeds):.1f} to {max(speeds):.1f})"
            for median, speeds in zip(medians, samples, strict=True)
        ]
        ratio, target = medians[0] / medians[1], TARGETS.get((dtype, work), "")
        print(f"| {work} | {dtype} | {' | '.join(cells)} | {ratio:.2f} | {target} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--side", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.side:
        print(json.dumps(measure(args)))
        return
    print("| tokens a second | dtype | jaxmodels | transformers | ratio | target |")
    print("| --- | --- | --- | --- | --- | --- |")
    for dtype in args.dtypes:
        compare(args, dtype)


if __name__ == "__main__":
    main()
