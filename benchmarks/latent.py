"""DeepSeek-V3's attention beside transformers on torch, on the same seeded weights.

    python -m benchmarks.latent
    python -m benchmarks.latent --length 256 --dtype bfloat16

The model has one attention at its real size, and little else. The libraries take turns.
"""

import argparse
import time

import numpy as np
import torch
import transformers

import jaxmodels as jm
from benchmarks.speed import spread

SIZES = {"num_hidden_layers": 1, "intermediate_size": 128, "vocab_size": 1024}
NEW_TOKENS = 16


def our_tokens(engine, prompt):
    engine.add(prompt, max_new_tokens=1 + NEW_TOKENS, eos_token_id=[])
    while engine.is_busy:
        for update in engine.step():
            yield from update.token_ids


@torch.inference_mode()
def their_tokens(model, prompt):
    cache, ids = transformers.DynamicCache(config=model.config), torch.tensor([prompt])
    for _ in range(1 + NEW_TOKENS):
        ids = model(ids, cache=cache, logits_to_keep=1).logits.argmax(-1)
        yield ids.item()


def timed(tokens, clock):
    """The seconds until the first token and for the others, and the tokens."""
    start, first = clock(), next(tokens)
    middle, others = clock(), list(tokens)
    return (middle - start, clock() - middle), [first, *others]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--length", type=int, default=1024, help="of the prompt")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--quantize", help="for ours")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="for one core of a busy machine")
    args = parser.parse_args()
    clock = time.process_time if args.cpu_time else time.perf_counter

    torch.manual_seed(0)
    config = transformers.DeepseekV3Config(**SIZES)
    reference = transformers.AutoModelForCausalLM.from_config(config, dtype=args.dtype).eval()
    model = jm.load(reference, dtype=args.dtype, quantize=args.quantize, progress=False)
    engine = jm.Engine(model, batch_size=1, cache_tokens=2 * args.length, prefix_cache=False)
    prompt = [3 + 37 * i % 997 for i in range(args.length)]

    seconds = []
    for _ in range(1 + args.rounds):  # the first compiles
        our_seconds, ours = timed(our_tokens(engine, prompt), clock)
        their_seconds, theirs = timed(their_tokens(reference, prompt), clock)
        seconds.append([our_seconds, their_seconds])
    speeds = np.array([args.length, NEW_TOKENS]) / seconds[1:]
    print("| tokens a second | jaxmodels | transformers | ratio |\n" + "| --- " * 4 + "|")
    for task, (our_speeds, their_speeds) in zip(["prefill", "decode"], speeds.T, strict=True):
        ratios = spread(our_speeds / their_speeds, 2)
        print(f"| {task} | {spread(our_speeds)} | {spread(their_speeds)} | {ratios} |")
    print("\nThe tokens", "are the same." if ours == theirs else "differ.")


if __name__ == "__main__":
    main()
