"""The commands `score`, `embed`, `fill-mask`, `classify` and `answer`."""

import json
import math
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

import jaxmodels as jm
from jaxmodels.cli.files import read_text
from jaxmodels.cli.loading import choose_dtype, model_loader, model_tokenizer
from jaxmodels.cli.runtime import for_terminal, say, start_devices
from jaxmodels.cli.texts import given_texts
from jaxmodels.errors import JaxModelsError
from jaxmodels.locations.paths import replacing, require_writable, resolve


def score(args: Namespace) -> None:
    if args.whole and (args.file is None or args.texts or args.format or args.column):
        raise JaxModelsError("--whole takes one plain --file, and no other texts.")
    with (
        nullcontext([read_text(args.file)]) if args.whole else given_texts(args, ["text"]) as texts
    ):
        results = _run(args, jm.score, texts, stride=args.stride)
    for each in results:
        summary = f"log-probability {each.logprob:.3f}\ttokens {len(each.token_ids)}"
        perplexity = "none" if each.perplexity is None else f"{each.perplexity:.3f}"
        _print(args, asdict(each), f"{summary}\tperplexity {perplexity}")
    if len(results) > 1 and (tokens := sum(len(each.token_ids) for each in results)):
        overall = math.exp(-sum(each.logprob for each in results) / tokens)
        say(f"Perplexity over all {tokens} tokens: {overall:.3f}")


def embed(args: Namespace) -> None:
    if args.output is None and not args.json:
        raise JaxModelsError("Say where the vectors go, with --output vectors.npy or --json.")
    if args.output is not None:
        target = resolve(args.output)
        is_unwritable = isinstance(target, Path) and (
            target.is_dir() or not os.access(target.parent, os.W_OK)
        )
        if target.suffix != ".npy" or is_unwritable:
            raise JaxModelsError(
                f"--output must be a .npy file in a writable folder, not {target}."
            )
        require_writable(target.parent)
    with given_texts(args, ["text"]) as texts:
        options = {name: getattr(args, name) for name in ("prompt_name", "pooling", "normalize")}
        vectors = _run(args, jm.embed, texts, **options)
    if args.output is not None:
        with replacing(target) as path, path.open("wb") as file:
            np.save(file, vectors)
        say(f"Wrote {len(vectors)} vectors of {vectors.shape[1]} values to {target}.")
    for vector in vectors if args.json else ():
        print(json.dumps({"embedding": vector.tolist()}))


def fill_mask(args: Namespace) -> None:
    def describe(mask: Any) -> str:
        return ", ".join(f"{each.token} {each.score:.3f}" for each in mask.candidates)

    with given_texts(args, ["text"]) as texts:
        for masks in _run(args, jm.fill_mask, texts, top_k=args.top_k):
            _print(args, {"masks": list(map(asdict, masks))}, " | ".join(map(describe, masks)))


def classify(args: Namespace) -> None:
    paired = args.pairs or len(args.column or ()) == 2
    with given_texts(args, ["text", "text_pair"] if paired else ["text"]) as texts:
        for result in _run(args, jm.classify, texts):
            if isinstance(result, list):
                found = (f"{e.label} {e.text!r} {e.start}:{e.end} {e.score:.3f}" for e in result)
                _print(args, {"entities": list(map(asdict, result))}, " | ".join(found) or "(none)")
            else:
                _print(args, asdict(result), f"{result.label}\t{result.score:.4g}")


class _WithContext:
    """Questions that share a context. Unlike a generator, this can be counted and read twice."""

    def __init__(self, questions: Any, context: str) -> None:
        self.questions, self.context = questions, context

    def __len__(self) -> int:
        return len(self.questions)

    def __iter__(self) -> Iterator[tuple[str, str]]:
        return ((question, self.context) for question in self.questions)


def answer(args: Namespace) -> None:
    if args.context is not None and args.context_file is not None:
        raise JaxModelsError("Pass --context or --context-file, not both.")
    if args.context_file == args.file == "-":
        raise JaxModelsError("Standard input can hold the questions or the context, not both.")
    context = args.context if args.context_file is None else read_text(args.context_file)
    if context is None and args.texts:
        raise JaxModelsError("Give the questions a --context or a --context-file.")
    options = {n: getattr(args, n) for n in ("max_answer_length", "overlap", "allow_no_answer")}
    with given_texts(args, ["question", "context"] if context is None else ["question"]) as rows:
        pairs = rows if context is None else _WithContext(rows, context)
        for result in _run(args, jm.answer, pairs, **options):
            text = " ".join(result.text.split()) or "(no answer)"
            _print(args, asdict(result), f"{text}\t{result.score:.3f}")


def _run(args: Namespace, task: Callable[..., Any], inputs: Any, **options: Any) -> Any:
    options |= {"max_length": args.max_length, "batch_size": args.batch_size}
    load = model_loader(args, start_devices(args))
    outline, tokenizer = load(abstract=True), model_tokenizer(args)
    task(outline, tokenizer, [], progress=False, **options)  # before any download
    return task(load(dtype=choose_dtype(args, outline)), tokenizer, inputs, **options)


def _print(args: Namespace, entries: dict[str, Any], text: str) -> None:
    print(json.dumps(entries) if args.json else for_terminal(text, sys.stdout))
