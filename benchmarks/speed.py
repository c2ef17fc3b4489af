"""Generation beside transformers on torch and llama.cpp, on the same weights.

    scripts/benchmark                     SmolLM2-135M, on a CPU
    scripts/benchmark --model NAME        another Llama, or a Granite MoE
    scripts/benchmark --suite gpu         Llama 3 8B's shapes with random weights, in 64 GiB

Each library and precision has a process of its own, and only one runs at a time. After a round to
warm up, they take turns, so that a change in the machine's load falls on all of them.
"""

import argparse
import multiprocessing
import os
import random
import re
import statistics
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from typing import NamedTuple

from benchmarks.engines import LlamaCpp, Ours, Transformers

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENGINES = {
    "ours": Ours,
    "ours, tp=2": partial(Ours, tp=2),
    "ours, scanned": partial(Ours, scan_layers=True),
    "torch": Transformers,
    "compiled torch": partial(Transformers, compiled=True),
    "llama.cpp": LlamaCpp,
}
NAMES = {"ours": "jaxmodels", "torch": "transformers", "compiled torch": "compiled transformers"}


class Run(NamedTuple):
    engine: str
    weights: str
    task: str = "stream"


class Row(NamedTuple):
    """`figure` of one run, as a ratio to that of another."""

    title: str
    figure: str
    run: Run
    rival: Run
    target: float | None = None
    rival_name: str = ""


def against(title, figure, weights, task="stream", **targets):
    rivals = {"torch": "torch", "compiled": "compiled torch", "cpp": "llama.cpp"}
    return [
        Row(title, figure, Run("ours", weights, task), Run(rivals[name], weights, task), target)
        for name, target in targets.items()
    ]


def against_the_limit(weights):
    run = Run("ours", weights)
    return Row(
        f"decode, {weights}", "decode", run, run._replace(task="limit"), 0.9, "the memory limit"
    )


ours = partial(Run, "ours", "float32")
WIDTHS = {"float32": 1.05, "bfloat16": 1.05, "int8": 1.1, "int4": 1.1}  # with decoding's targets
CPU_ROWS = [
    *(against_the_limit(weights) for weights in WIDTHS),
    *(against(f"decode, {w}", "decode", w, cpp=target)[0] for w, target in WIDTHS.items()),
    *against("decode, float32", "decode", "float32", torch=2.3),
    *against("decode, bfloat16", "decode", "bfloat16", torch=2.3),
    *against("decode, batch 8, float32", "decode", "float32", "batch", torch=2, cpp=None),
    *against("decode, batch 8, int8", "decode", "int8", "batch", cpp=1.5),
    *against("decode, batch 8, int4", "decode", "int4", "batch", cpp=1.5),
    *against("decode after 4,000 tokens, int8", "decode", "int8", "long", cpp=1.1),
    *against("prefill, float32", "prefill", "float32", torch=1.5, cpp=1),
    *against("prefill, bfloat16", "prefill", "bfloat16", torch=None, cpp=1),
    *against("prefill, int8", "prefill", "int8", cpp=1),
    *against("prefill, int4", "prefill", "int4", cpp=1),
    Row("copying, with prompt lookup", "decode", ours("lookup"), ours("copy"), 1.5, "without"),
    Row("decode, tp=2", "decode", Run("ours, tp=2", "float32"), ours(), 0.9, "tp=1"),
    Row(
        "decode, `scan_layers`", "decode", Run("ours, scanned", "float32"), ours(), 0.95, "without"
    ),
]
GPU_ROWS = [
    against_the_limit("bfloat16"),
    *against("decode, bfloat16", "decode", "bfloat16", compiled=2, torch=None),
    *against("prefill, bfloat16", "prefill", "bfloat16", torch=1.3),
    Row(
        "decode, int8", "decode", Run("ours", "int8"), Run("ours", "bfloat16"), 1.4, "our bfloat16"
    ),
]


class Worker:
    """One engine, in the process that holds it."""

    def __init__(self, engine, weights, folder, prompt_tokens, new_tokens):
        self.engine, self.folder, self.count = ENGINES[engine](folder, weights), folder, new_tokens
        self.prompt = [3 + 37 * i % 97 for i in range(prompt_tokens)]

    def stream(self, prompt=None, **options):
        prompt, start = prompt or self.prompt, time.perf_counter()
        tokens, first, last = self.engine.stream(prompt, self.count, **options)
        assert len(tokens) == self.count
        speeds = {
            "prefill": len(prompt) / (first - start),
            "decode": (self.count - 1) / (last - first),
        }
        return speeds | {"tokens": tokens}

    def long(self):
        tokens, arrivals = self.engine.go_on([5 + 41 * i % 997 for i in range(4000)], self.count)
        return {"decode": (self.count - 1) / (arrivals[-1] - arrivals[0]), "tokens": tokens}

    def copy(self, **options):
        return self.stream(self._chat(f"Repeat this text exactly:\n\n{PASSAGE}"), **options)

    def lookup(self):
        return self.copy(prompt_lookup_num_tokens=8)

    def batch(self):
        """The time that the tokens after the first add."""
        prompts = [self.prompt[row:] + self.prompt[:row] for row in range(8)]
        (_, first), (tokens, whole) = (self._timed(prompts, n) for n in (1, self.count))
        return {"decode": 8 * (self.count - 1) / (whole - first), "tokens": tokens}

    def limit(self):
        bandwidth = self.engine.bandwidth(min(max(self.engine.bytes_read(), 2**22), 2**31))
        return {"bandwidth": bandwidth / 1e9, "decode": bandwidth / self.engine.bytes_read()}

    def _timed(self, *args):
        start = time.perf_counter()
        return self.engine.generate(*args), time.perf_counter() - start

    def _chat(self, text):
        turn = [{"role": "user", "content": text}]
        return self._tokenizer().apply_chat_template(turn, add_generation_prompt=True)["input_ids"]

    def _tokenizer(self):
        return load_tokenizer(self.folder)


PASSAGE = (
    "The ferry leaves the north pier at seven, calls at two small islands, and reaches the "
    "lighthouse by noon. Passengers with bicycles board first. In winter the crossing can be "
    "rough, so the captain may skip the second island and land at the old fish market instead. "
    "Tickets are sold on board, and children travel free."
)


def questions():
    """Some need a word for an answer and some a page, and some come with a passage to read."""
    lands = ["France", "Japan", "Peru", "Kenya", "Norway", "India", "Canada", "Egypt"]
    asks = [
        *["What is the capital of {}?", "Which continent is {} in?", "Say hello to {}."],
        *["Is {} a country? Answer yes or no.", "Name one food from {}."],
        *["Which language is spoken in {}?", "Write a poem about {}.", "Plan a week in {}."],
    ]
    draw, sentences = random.Random(0), re.split(r"(?<=\.) ", PASSAGE)
    texts = [ask.format(land) for land in lands for ask in asks]
    return [" ".join([*sentences[: draw.choice([0, 0, 1, 2, 4])], text]) for text in texts]


@cache
def load_tokenizer(folder):
    import transformers

    return transformers.AutoTokenizer.from_pretrained(folder)


worker = cache(Worker)


def work(task, *arguments):
    return getattr(worker(*arguments), task)()


def write_random_llama(folder, tiny):
    import tokenizers
    import transformers
    from flax import nnx

    import jaxmodels as jm

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "vocab_size": 128}
    sizes = sizes if tiny else {"intermediate_size": 14336, "vocab_size": 128256}
    config = jm.LlamaConfig(**sizes, num_key_value_heads=8, max_position_embeddings=8192)
    words = tokenizers.models.WordLevel({str(id): id for id in range(config.vocab_size)}, "0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    model = jm.LlamaForCausalLM(config, rngs=nnx.Rngs(0), dtype="bfloat16")
    jm.save(model, folder, tokenizer=tokenizer)


def measure(runs, rounds, *arguments):
    """The results of each run, in each round."""
    processes, results = defaultdict(new_process), defaultdict(list)
    for _ in range(1 + rounds):
        for run in runs:
            job = processes[run[:2]].submit(work, run.task, *run[:2], *arguments)
            results[run].append(job.result())
    for process in processes.values():
        process.shutdown()
    return {run: found[1:] for run, found in results.items()}


def new_process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def spread(values, digits=0):
    median, low, high = (f"{f(values):,.{digits}f}" for f in (statistics.median, min, max))
    return f"{median} ({low} to {high})"


def report(rows, results):
    print("| tokens a second | jaxmodels | against | its speed | ratio | target | same tokens |")
    print("| --- " * 7 + "|")
    for row in rows:
        own, other = ([each[row.figure] for each in results[run]] for run in (row.run, row.rival))
        ratios = [a / b for a, b in zip(own, other, strict=True)]
        name = row.rival_name or NAMES.get(row.rival.engine, row.rival.engine)
        tokens = [results[run][0].get("tokens") for run in (row.run, row.rival)]
        same = "" if None in tokens else "yes" if tokens[0] == tokens[1] else "no"
        cells = (
            row.title,
            spread(own),
            name,
            spread(other),
            spread(ratios, 2),
            row.target or "",
            same,
        )
        print(f"| {' | '.join(map(str, cells))} |")
    for found in (found for run, found in results.items() if run.task == "limit"):
        print(f"\nMemory is read at {spread([each['bandwidth'] for each in found], 1)} GB/s.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--suite", choices=["cpu", "gpu", "tiny"], default="cpu")
    parser.add_argument("--only", default="", metavar="REGEX", help="the rows to run, by title")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--model", default=SMOL, help="for the cpu suite")
    parser.add_argument("--without", default="^$", metavar="REGEX", help="rivals to leave out")
    args = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the processes share one GPU
    on_cpu = args.suite == "cpu"
    rows = CPU_ROWS if on_cpu else GPU_ROWS
    rows = [row for row in rows if re.search(args.only, row.title)]
    rows = [row for row in rows if not re.search(args.without, row.rival.engine)]
    runs = dict.fromkeys(run for row in rows for run in (row.run, row.rival))
    lengths = {"cpu": (128, 64), "gpu": (2048, 128), "tiny": (8, 4)}[args.suite]
    with tempfile.TemporaryDirectory() as folder:
        if on_cpu:
            from huggingface_hub import snapshot_download

            folder = snapshot_download(args.model, allow_patterns=["*.json", "*.safetensors"])
        else:
            with new_process() as process:
                process.submit(write_random_llama, folder, args.suite == "tiny").result()
        report(rows, measure(runs, args.rounds, folder, *lengths))


if __name__ == "__main__":
    main()
