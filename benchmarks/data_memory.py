"""How the memory that training data takes grows with its file. Linux only.

    python benchmarks/data_memory.py [MEGABYTES ...]    # by default, 100 and 1000

Each file is read, tokenized for SmolLM2, checksummed, and drawn as one epoch of packed batches, as
`jm.finetune` does. That is done in a new process, without weights. --chats uses short chats.
"""

import argparse
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = "the a of rain river window quietly seven walked under bright machines because tomorrow"


def write(path, megabytes, chats):
    rng, words = random.Random(0), WORDS.split()

    def text(most):
        return " ".join(rng.choices(words, k=rng.randint(5, most)))

    with path.open("w") as file:
        while file.tell() < megabytes * 1e6:
            turns = [{"role": role, "content": text(40)} for role in ("user", "assistant")]
            print(json.dumps({"messages": turns} if chats else {"text": text(600)}), file=file)


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(path):
    import jaxmodels as jm
    from jaxmodels.data.causal import CausalExamples
    from jaxmodels.data.dataset import Batching, Dataset
    from jaxmodels.data.rows import Rows
    from jaxmodels.data.token_file import encode_rows

    model, tokenizer = jm.load(MODEL, abstract=True), jm.load_tokenizer(MODEL)
    maker = CausalExamples(model, tokenizer, max_length=None)
    encode_rows(maker, Rows([{"text": "The tokenizer's own memory doesn't count"}]))
    before, began = peak_mib(), time.perf_counter()
    tokens = encode_rows(maker, Rows(path))
    data = Dataset(tokens, model, tokenizer, Batching(8, packing=True))
    data.checksum()
    seconds = time.perf_counter() - began
    for step in range(data.steps_per_epoch):
        data.batch(step)
    count, peak = tokens.lengths(data.examples).sum(), peak_mib()
    print(f"{len(tokens):,} | {count:,} | {seconds:.0f} | {peak:.0f} | {peak - before:.0f} |")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("megabytes", nargs="*", type=int, default=[100, 1000])
    parser.add_argument("--chats", action="store_true")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        measure(args.measure)
        return
    print("| MB | rows | tokens | seconds before step 1 | peak MiB | added by the data, MiB |")
    print("| --- " * 6 + "|")
    for megabytes in args.megabytes:
        with tempfile.TemporaryDirectory() as folder:
            write(path := Path(folder) / "rows.jsonl", megabytes, args.chats)
            print(f"| {megabytes} | ", end="", flush=True)
            subprocess.run([sys.executable, __file__, f"--measure={path}"], check=True)


if __name__ == "__main__":
    main()
