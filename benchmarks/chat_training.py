"""An epoch of LoRA on chats of uneven length, beside trl's SFTTrainer. Linux only.

    python -m benchmarks.chat_training

Every setting trains SmolLM2-135M in float32 on the same rows, in a process of its own. The speed is
in the chats' own tokens a second, over each epoch after the first, when all is compiled and warm.
The peak is the kernel's high-water mark for the whole process. A machine's speed drifts, so each
setting takes turns with the first, a step at a time, while the other is suspended.
"""

import argparse
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.speed import PASSAGE, SMOL, spread

LENGTH, EPOCHS, BATCH = 512, 100, "per_device_train_batch_size"
SETTINGS = {
    "jaxmodels, packed": ("ours", {"packing": True, "batch_size": 1}),
    "trl, padding-free, 4 chats": ("theirs", {"padding_free": True, BATCH: 4}),
    "trl, padding-free, 8 chats": ("theirs", {"padding_free": True, BATCH: 8}),
    "trl, packed": ("theirs", {"packing": True, BATCH: 1}),
    "trl, a chat at a time": ("theirs", {BATCH: 1}),
    "jaxmodels, padded, 4 chats": ("ours", {"batch_size": 4}),
    "jaxmodels, padded, 8 chats": ("ours", {"batch_size": 8}),
}


def chats(count):
    """Most are short and a few are long, as in real data."""
    draw, words = random.Random(0), PASSAGE.split()

    def text(median):
        return " ".join(
            draw.choices(words, k=1 + min(int(median * draw.lognormvariate(0, 1)), 180))
        )

    def turn(role, median):
        return [{"role": role, "content": text(median)}]

    return [{"prompt": turn("user", 12), "completion": turn("assistant", 30)} for _ in range(count)]


def ours(rows, options, report):
    import jaxmodels as jm
    from jaxmodels.data.causal import CausalExamples
    from jaxmodels.data.dataset import Batching, Dataset
    from jaxmodels.data.rows import Rows
    from jaxmodels.data.token_file import encode_rows

    model = jm.add_lora(jm.load(SMOL, dtype="float32", progress=False))
    tokenizer = jm.load_tokenizer(SMOL)
    tokens = encode_rows(CausalExamples(model, tokenizer, LENGTH), Rows(rows))
    steps = Dataset(tokens, model, tokenizer, Batching(**options)).steps_per_epoch
    options |= {"max_length": LENGTH, "epochs": EPOCHS, "eval_fraction": 0, "progress": False}
    jm.finetune(model, tokenizer, rows, callback=lambda r: report(r["step"] / steps), **options)


def theirs(rows, options, report):
    import datasets
    import peft
    import transformers
    import trl

    class Timer(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            report(state.epoch)

    options |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    options |= {"num_train_epochs": EPOCHS, "save_strategy": "no", "report_to": []}
    if not options.get("padding_free"):
        options["max_length"] = LENGTH
    with tempfile.TemporaryDirectory() as folder:
        trl.SFTTrainer(
            transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32"),
            trl.SFTConfig(folder, **{"max_length": None} | options),
            train_dataset=datasets.Dataset.from_list(rows),
            peft_config=peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"),
            callbacks=[Timer()],
        ).train()


class Training:
    """A setting's process, which runs only within `step`."""

    def __init__(self, module, setting):
        command = [sys.executable, "-m", module, "--setting", setting, *sys.argv[1:]]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        self.epochs = 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()

    def step(self):
        """Returns its seconds."""
        start = time.perf_counter()
        self.process.send_signal(signal.SIGCONT)
        self.epochs = float(self.process.stdout.readline())
        self.process.send_signal(signal.SIGSTOP)
        return time.perf_counter() - start

    def peak(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 2**20


def epoch(*trainings):
    """The seconds that each takes for one more. Whichever is furthest behind goes next."""
    starts, seconds = {each: each.epochs for each in trainings}, dict.fromkeys(trainings, 0.0)
    while (behind := min(starts, key=lambda t: t.epochs - starts[t])).epochs < starts[behind] + 1:
        seconds[behind] += behind.step()
    return [*seconds.values()]


def reporting(train):
    """Call `train(report)`. Standard output gets the epochs that it reports, and nothing else."""
    with os.fdopen(os.dup(1), "w", buffering=1) as pipe:
        os.dup2(2, 1)
        train(lambda epochs: print(epochs, file=pipe))


def count_tokens(rows):
    import transformers

    render = transformers.AutoTokenizer.from_pretrained(SMOL).apply_chat_template
    return sum(len(render(row["prompt"] + row["completion"])["input_ids"]) for row in rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--chats", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--only", default="", metavar="REGEX", help="the settings to compare with")
    parser.add_argument("--setting", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.setting:
        side, options = SETTINGS[args.setting]
        reporting(partial(globals()[side], chats(args.chats), options))
        return
    tokens, (first, *others) = count_tokens(chats(args.chats)), SETTINGS
    print("| setting | tokens a second | ours, packed | ratio | peak GiB |\n" + "| --- " * 5 + "|")
    with Training(__spec__.name, first) as packed:
        epoch(packed)
        for setting in filter(re.compile(args.only).search, others):
            with Training(__spec__.name, setting) as other:
                epoch(other)
                rounds = [epoch(other, packed) for _ in range(args.rounds)]
                speeds = (spread([tokens / s for s in own], 0) for own in zip(*rounds, strict=True))
                cells = setting, *speeds, spread([a / b for a, b in rounds], 2)
                print(f"| {' | '.join(cells)} | {other.peak():.1f} |", flush=True)
        print(f"Ours, packed, peaks at {packed.peak():.1f} GiB.")


if __name__ == "__main__":
    main()
