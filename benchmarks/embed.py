"""`jm.embed` beside sentence-transformers, and transformers with length-sorted batches.

    python benchmarks/embed.py

Each in its own process tokenizes, encodes, pools and normalizes 2,000 made-up sentences, warm.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time

import numpy as np

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
WORDS = (
    "the a of and to in is that it was for on river mountain quickly unbelievable government "
    "computer photosynthesis walked, yesterday. library engineers tokenization 1984 small blue"
)


def sentences(count):
    """From 3 to 120 words, most of them short, as in ordinary prose."""
    rng, words = np.random.default_rng(0), WORDS.split()
    lengths = rng.lognormal(np.log(16), 0.7, count).clip(3, 120).astype(int)
    return [" ".join(rng.choice(words, length)) for length in lengths]


def ours():
    import jaxmodels as jm

    model, tokenizer = jm.load(MODEL, progress=False), jm.load_tokenizer(MODEL)
    return lambda texts: jm.embed(model, tokenizer, texts, progress=False)


def theirs():
    import torch
    import transformers

    model = transformers.AutoModel.from_pretrained(MODEL)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)

    @torch.inference_mode()
    def embed(texts):
        ids = tokenizer(texts, truncation=True, max_length=256)["input_ids"]
        order, vectors = np.argsort([-len(row) for row in ids]), torch.empty(len(ids), 384)
        for start in range(0, len(order), 32):
            rows = order[start : start + 32]
            batch = tokenizer.pad({"input_ids": [ids[i] for i in rows]}, return_tensors="pt")
            hidden = model(**batch).last_hidden_state * batch["attention_mask"][..., None]
            vectors[rows] = torch.nn.functional.normalize(hidden.sum(1))
        return vectors.numpy()

    return embed


def library():
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(MODEL).encode


SIDES = {"jaxmodels": ours, "transformers": theirs, "sentence-transformers": library}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--side", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.side:
        embed, texts, speeds = SIDES[args.side](), sentences(2000), []
        embed(texts)
        for _ in range(2):
            start = time.perf_counter()
            embed(texts)
            speeds.append(len(texts) / (time.perf_counter() - start))
        print(json.dumps(speeds))
        return
    speeds = {side: [] for side in SIDES}
    for _ in range(args.rounds):
        for side in SIDES:
            command = [sys.executable, __file__, "--side", side]
            speeds[side] += json.loads(
                subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
            )
    medians = [statistics.median(each) for each in speeds.values()]
    for (side, each), median in zip(speeds.items(), medians, strict=True):
        speed = f"{median:.0f} sentences a second ({min(each):.0f} to {max(each):.0f})"
        print(f"{side}: {speed}, and our ratio to it is {medians[0] / median:.2f}")


if __name__ == "__main__":
    main()
