"""Whole steps of GRPO beside trl's, and of an embedder beside sentence-transformers'. Linux only.

    python -m benchmarks.objectives

Each side has a process of its own, and they take turns, a step at a time, while the other is
suspended. Both train in float32, with the same settings and without gradient checkpointing. The
first epoch, which compiles, isn't timed. The peak is the kernel's high-water mark for the process.
"""

import argparse
import random
import re
import tempfile
from functools import partial

from benchmarks.chat_training import Training, epoch, reporting
from benchmarks.embed import MODEL as EMBEDDER
from benchmarks.speed import PASSAGE, SMOL, spread

EPOCHS, PROMPTS, PAIRS = 100, 4, 32  # the last two in a step
SAMPLING = {"num_generations": 8, "max_completion_length": 128}
QUESTIONS = [
    *("Why is the sky blue?", "What is 12 times 7?", "Name three rivers in Europe."),
    *("Write a line about autumn.", "How do I boil an egg?", "What is the capital of Peru?"),
    *("Is a tomato a fruit?", "Translate 'good morning' into French."),
]
ON_A_CPU = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False}
UNRECORDED = {"num_train_epochs": EPOCHS, "save_strategy": "no", "report_to": []}


def prompts():
    return [{"prompt": [{"role": "user", "content": question}]} for question in QUESTIONS]


def variety(completion_ids, **_):
    return [len(set(ids)) / 100 for ids in completion_ids]


def pairs():
    """Queries of a few words, and passages of uneven length."""
    draw, words = random.Random(0), PASSAGE.split()

    def text(median):
        count = 1 + min(int(median * draw.lognormvariate(0, 0.4)), 150)
        return " ".join(draw.choices(words, k=count))

    return [{"anchor": text(8), "positive": text(45)} for _ in range(8 * PAIRS)]


def our_run(report, name, rows, batch_size, **options):
    import jaxmodels as jm

    jm.finetune(
        name,
        jm.load_tokenizer(name),
        rows,
        batch_size=batch_size,
        dtype="float32",
        epochs=EPOCHS,
        eval_fraction=0,
        progress=False,
        callback=lambda record: report(record["step"] * batch_size / len(rows)),
        **options,
    )


def timer(report):
    import transformers

    class Timer(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            report(state.epoch)

    return Timer()


def our_grpo(report, train):
    our_run(report, SMOL, prompts(), PROMPTS, train=train, rewards=[variety], **SAMPLING)


def their_grpo(report, train):
    """All groups are sampled at once, and then trained on one at a time, to save memory."""
    import datasets
    import peft
    import transformers
    import trl

    lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    sizes = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": PROMPTS}
    with tempfile.TemporaryDirectory() as folder:
        trl.GRPOTrainer(
            transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32"),
            variety,
            trl.GRPOConfig(folder, **SAMPLING, **sizes, **ON_A_CPU, **UNRECORDED),
            train_dataset=datasets.Dataset.from_list(prompts()),
            peft_config=lora if train == "lora" else None,
            callbacks=[timer(report)],
        ).train()


def our_embedder(report):
    our_run(report, EMBEDDER, pairs(), PAIRS)


def their_embedder(report):
    import datasets
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    model = st.SentenceTransformer(EMBEDDER, device="cpu")
    options = {"per_device_train_batch_size": PAIRS, **ON_A_CPU, **UNRECORDED}
    with tempfile.TemporaryDirectory() as folder:
        st.SentenceTransformerTrainer(
            model,
            st.SentenceTransformerTrainingArguments(folder, **options),
            train_dataset=datasets.Dataset.from_list(pairs()),
            loss=MultipleNegativesRankingLoss(model),
            callbacks=[timer(report)],
        ).train()


# Each with the steps in its epoch, and our side and theirs.
WORK = {
    "GRPO, LoRA": (2, partial(our_grpo, train="lora"), partial(their_grpo, train="lora")),
    "GRPO, all weights": (2, partial(our_grpo, train="all"), partial(their_grpo, train="all")),
    "embedder": (8, our_embedder, their_embedder),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--only", default="", metavar="REGEX", help="the work to compare")
    parser.add_argument("--setting", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.setting:
        side, _, work = args.setting.partition(":")
        reporting(WORK[work][int(side)])
        return
    print("| work | our seconds a step | theirs | ratio | our peak GiB | theirs |")
    print("| --- " * 6 + "|")
    for work in filter(re.compile(args.only).search, WORK):
        steps = WORK[work][0]
        with Training(__spec__.name, f"1:{work}") as ours:
            epoch(ours)
            with Training(__spec__.name, f"2:{work}") as theirs:
                epoch(theirs)
                rounds = [epoch(ours, theirs) for _ in range(args.rounds)]
                peaks = f"{ours.peak():.1f}", f"{theirs.peak():.1f}"
        seconds = (spread([each / steps for each in own], 2) for own in zip(*rounds, strict=True))
        cells = work, *seconds, spread([b / a for a, b in rounds], 2), *peaks
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
