"""Recurrent layers and hybrid decoding beside transformers on torch, on the same seeded weights.

    python -m benchmarks.recurrent
    python -m benchmarks.recurrent --only 0.8b --tasks decode --dtype bfloat16

A case has a published model's layers at their real size, but only one period of them and a small
vocabulary, so that the blocks are what is timed. The libraries take turns in each round.
"""

import argparse
import re
import time
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
import torch
import transformers

import jaxmodels as jm
from benchmarks.speed import spread
from jaxmodels.layers.context import Context

VOCABULARY, PROMPT_TOKENS, NEW_TOKENS = 1024, 32, 64


class Case(NamedTuple):
    model_type: str
    sizes: dict  # for transformers' config. The first layer must be recurrent
    layer: str  # the recurrent layer's attribute in its block, in both libraries


def qwen3_5(width, inner, heads, kv_heads, value_heads):
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": 4}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return Case("qwen3_5_text", sizes | {"linear_num_value_heads": value_heads}, "linear_attn")


GRANITE_H_1B = {
    "hidden_size": 1536,
    "shared_intermediate_size": 4096,
    "num_local_experts": 0,
    "num_hidden_layers": 10,
    "layer_types": ["mamba"] * 5 + ["attention"] + ["mamba"] * 4,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "mamba_n_heads": 48,
    "mamba_d_state": 128,
    "max_position_embeddings": 131072,
}
NEMOTRON_NANO_4B = {
    "hidden_size": 3136,
    "intermediate_size": 12544,
    "hybrid_override_pattern": "M-M*-",
    "num_attention_heads": 40,
    "mamba_num_heads": 96,
    "mamba_head_dim": 80,
    "chunk_size": 256,
}
CASES = {
    "granite-4.0-h-1b": Case("granitemoehybrid", GRANITE_H_1B, "mamba"),
    "nemotron-3-nano-4b": Case("nemotron_h", NEMOTRON_NANO_4B, "mixer"),
    "qwen3.5-0.8b": qwen3_5(1024, 3584, 8, 2, 16),
    "qwen3.5-4b": qwen3_5(2560, 9216, 16, 4, 32),
}


class Pair:
    """One model in both libraries. Each task returns its tokens, and a function for each library.

    A function does the work once, and returns its seconds and its result.
    """

    def __init__(self, case, dtype, length, clock):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(
            case.model_type, vocab_size=VOCABULARY, **case.sizes
        )
        self.theirs = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
        self.ours = jm.load(self.theirs, dtype=dtype, progress=False)
        self.their_layer = getattr(self.theirs.base_model.layers[0], case.layer)
        self.our_layer = getattr(self.ours.model.layers[0], case.layer)
        self.their_x = torch.randn(1, length, config.hidden_size).to(self.theirs.dtype)
        self.our_x = jax.numpy.asarray(self.their_x.float().numpy(), dtype)
        self.length, self.clock = length, clock

    def prefill(self):
        """The recurrent layer alone, with its projections."""

        def ours():
            return forward(self.our_layer, self.our_x).block_until_ready()

        @torch.inference_mode()
        def theirs():
            return self.their_layer(self.their_x)

        return self.length, partial(self._timed, ours), partial(self._timed, theirs)

    def training(self):
        """The same, and the gradients of its weights and its input."""

        def theirs():
            self.their_layer.zero_grad()
            x = self.their_x.clone().requires_grad_()
            self.their_layer(x).float().square().sum().backward()
            return x.grad

        def ours():
            return jax.block_until_ready(gradients(self.our_layer, self.our_x))[1]

        return self.length, partial(self._timed, ours), partial(self._timed, theirs)

    def decode(self):
        """The whole hybrid, for the time that the tokens after the first add."""
        prompt = [3 + 37 * i % 97 for i in range(PROMPT_TOKENS)]
        generator = jm.Generator(self.ours)

        def ours(count):
            (completion,) = generator.generate([prompt], max_new_tokens=count, eos_token_id=[])
            return completion.token_ids

        def theirs(count):
            options = {"max_new_tokens": count, "eos_token_id": None, "pad_token_id": 0}
            tokens = self.theirs.generate(torch.tensor([prompt]), do_sample=False, **options)
            return tokens[0, PROMPT_TOKENS:].tolist()

        def after_the_first(generate):
            first, _ = self._timed(generate, 1)
            whole, tokens = self._timed(generate, 1 + NEW_TOKENS)
            return whole - first, tokens

        return NEW_TOKENS, partial(after_the_first, ours), partial(after_the_first, theirs)

    def scratch(self, function, length):
        """The MiB that the compiled program needs beside its arguments and its results."""
        x = jax.ShapeDtypeStruct((1, length, self.our_x.shape[2]), self.our_x.dtype)
        memory = function.lower(self.our_layer, x).compile().memory_analysis()
        return memory.temp_size_in_bytes / 2**20

    def _timed(self, work, *args):
        start = self.clock()
        result = work(*args)
        return self.clock() - start, result


@jax.jit
def forward(layer, x):
    return layer(x, Context.unpadded(*x.shape[:2], is_causal=True), None)[0]


@jax.jit
def gradients(layer, x):
    return jax.grad(lambda *args: (forward(*args).astype("float32") ** 2).sum(), (0, 1))(layer, x)


def agreement(ours, theirs):
    if isinstance(theirs, list):
        return "same tokens" if ours == theirs else "other tokens"
    expected = theirs.float().numpy()
    return f"{np.abs(np.float32(ours) - expected).max() / np.abs(expected).max():.0e}"


TARGETS = {"prefill": 2, "training": 2, "decode": 2.5}


def compare(pair, task, rounds):
    """The cells of a row."""
    tokens, *libraries = getattr(pair, task)()
    results = [run()[1] for run in libraries]  # which compiles
    ours, theirs = np.transpose([[tokens / run()[0] for run in libraries] for _ in range(rounds)])
    return (
        spread(ours),
        spread(theirs),
        spread(ours / theirs, 2),
        TARGETS[task],
        agreement(*results),
    )


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", metavar="REGEX", help="the cases to run, by name")
    parser.add_argument("--tasks", nargs="+", choices=[*TARGETS, "memory"], default=None)
    parser.add_argument("--length", type=int, default=2048, help="for prefill and training")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="for one core of a busy machine")
    args = parser.parse_args(argv)
    tasks = args.tasks or [*TARGETS, "memory"]
    clock = time.process_time if args.cpu_time else time.perf_counter

    print("| tokens a second | jaxmodels | transformers | ratio | target | difference |")
    print("| --- " * 6 + "|")
    notes = []
    for name in (name for name in CASES if re.search(args.only, name)):
        pair = Pair(CASES[name], args.dtype, args.length, clock)
        for task in (task for task in tasks if task in TARGETS):
            cells = f"{name}, {task}", *compare(pair, task, args.rounds)
            print(f"| {' | '.join(map(str, cells))} |", flush=True)
        if "memory" in tasks:
            lengths = args.length, 4 * args.length, 16 * args.length
            for task, function in [("prefill", forward), ("training", gradients)]:
                sizes = (f"{pair.scratch(function, n):,.0f} MiB at {n:,}" for n in lengths)
                notes.append(f"{name}, scratch for {task}: {', '.join(sizes)} tokens.")
    print("", *notes, sep="\n")


if __name__ == "__main__":
    main()
