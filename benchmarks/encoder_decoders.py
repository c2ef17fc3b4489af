"""Flan-T5, BART's beam search and Whisper beside transformers on torch, in float32.

    python -m benchmarks.encoder_decoders       the speech needs the program espeak-ng

Each library has a process of its own for each model. After a round to warm up, they take turns.
A run is timed from texts or samples to texts, with the checkpoint's own generation config.
"""

import argparse
import io
import re
import subprocess
import time
from functools import cache

from benchmarks.speed import PASSAGE, new_process, spread

FLAN, BART, WHISPER = "google/flan-t5-small", "facebook/bart-large-cnn", "openai/whisper-tiny"
RATE = 16000
ARTICLE = (
    f"{PASSAGE} There is a small kitchen on the lower deck, where you can buy coffee, tea and "
    "fresh bread. Many people come only to watch the birds. Last year a family from Canada counted "
    "more than forty different kinds in a single afternoon. The boat returns at five, and if you "
    "miss it, you will have to stay the night. The keeper has two spare rooms, and he is always "
    "happy to have some company."
)
# Eight different texts, of about 20 seconds each.
TEXTS = [" ".join((2 * re.split(r"(?<=\.) ", ARTICLE))[first : first + 4]) for first in range(8)]
TO_TRANSLATE = [f"translate English to German: {text}" for text in TEXTS]
CASES = {
    "Flan-T5, one text": (FLAN, TO_TRANSLATE[:1]),
    "Flan-T5, 8 texts": (FLAN, TO_TRANSLATE),
    "BART, 4 beams": (BART, [ARTICLE]),
    "Whisper, one file of 20 s": (WHISPER, TEXTS[:1]),
    "Whisper, one file of 50 s": (WHISPER, [ARTICLE]),
    "Whisper, 8 files": (WHISPER, TEXTS),
}


@cache
def spoken(text):
    import soundfile
    import soxr

    command = ["espeak-ng", "-v", "en-us", "-s", "140", "--stdout", text]
    data = subprocess.run(command, capture_output=True, check=True).stdout
    samples, rate = soundfile.read(io.BytesIO(data), dtype="float32")
    return soxr.resample(samples, rate, RATE)


def limits(name):
    return {"max_new_tokens": 64} if name == FLAN else {}


def ours(name):
    import jaxmodels as jm

    model, tokenizer = jm.load(name, dtype="float32", progress=False), jm.load_tokenizer(name)

    def transcribe(texts):
        sounds = [{"array": spoken(text), "sampling_rate": RATE} for text in texts]
        results = jm.transcribe(model, tokenizer, sounds, temperature=0, progress=False)
        return [result.text for result in results]

    if name == WHISPER:
        return transcribe
    generator = jm.Generator(model, tokenizer)
    return lambda texts: [result.text for result in generator.generate(texts, **limits(name))]


def theirs(name):
    import transformers

    transformers.logging.set_verbosity_error()
    auto = "AutoModelForSpeechSeq2Seq" if name == WHISPER else "AutoModelForSeq2SeqLM"
    model = getattr(transformers, auto).from_pretrained(name, dtype="float32")
    processor = transformers.AutoProcessor.from_pretrained(name)

    def generate(texts):
        options = limits(name)
        if name != WHISPER:
            inputs = processor(texts, padding=True, return_tensors="pt")
        else:
            samples = list(map(spoken, texts))
            whole = {}
            if max(map(len, samples)) > 30 * RATE:
                whole = {"truncation": False, "padding": "longest", "return_attention_mask": True}
                options = {"return_timestamps": True}
            inputs = processor(samples, sampling_rate=RATE, return_tensors="pt", **whole)
        ids = model.generate(**inputs, **options)
        return processor.batch_decode(
            ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    return generate


@cache
def runner(library, name):
    return library(name)


def timed(library, name, texts):
    run, start = runner(library, name), time.perf_counter()
    answers = run(texts)
    return time.perf_counter() - start, [answer.strip() for answer in answers]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", metavar="REGEX", help="the rows to run, by title")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print("| seconds | jaxmodels | transformers | ratio | same text |\n" + "| --- " * 5 + "|")
    for name in (FLAN, BART, WHISPER):
        with new_process() as for_ours, new_process() as for_theirs:
            for title, (model, texts) in CASES.items():
                if model != name or not re.search(args.only, title):
                    continue
                sides = (for_ours, ours), (for_theirs, theirs)
                _, *rounds = (
                    [
                        process.submit(timed, library, name, texts).result()
                        for process, library in sides
                    ]
                    for _ in range(1 + args.rounds)
                )
                own, other = ([each[side][0] for each in rounds] for side in (0, 1))
                ratios = [b / a for a, b in zip(own, other, strict=True)]
                same = "yes" if rounds[0][0][1] == rounds[0][1][1] else "no"
                cells = title, spread(own, 2), spread(other, 2), spread(ratios, 2), same
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
