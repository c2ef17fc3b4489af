"""The commands `score`, `embed`, `fill-mask`, `classify` and `answer`."""

import json
import math
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

import numpy as np

import jaxmodels as jm
from jaxmodels.cli.loading import ModelLoader
from jaxmodels.cli.output import print_result, say
from jaxmodels.cli.texts import Input, Inputs, given_texts, read_text
from jaxmodels.errors import JaxModelsError
from jaxmodels.locations.paths import AnyPath, replacing, require_writable_file, resolve

Results = TypeVar("Results")


def score(args: Namespace) -> None:
    texts: Inputs
    if args.whole:
        if args.file is None or args.texts or args.format or args.column or args.pairs:
            raise JaxModelsError("--whole takes one plain --file, and no other texts.")
        texts = [read_text(args.file)]
    else:
        in_pairs = args.pairs or len(args.column or ()) == 2
        texts = given_texts(args, ["prompt", "completion"] if in_pairs else ["text"])
    scores = _run_task(args, jm.score, texts, stride=args.stride)

    for result in scores:
        perplexity = "none" if result.perplexity is None else f"{result.perplexity:.3f}"
        line = f"log-probability {result.logprob:.3f}\ttokens {len(result.token_ids)}"
        print_result(args, asdict(result), f"{line}\tperplexity {perplexity}")
    num_tokens = sum(len(result.token_ids) for result in scores)
    if len(scores) > 1 and num_tokens:
        overall = math.exp(-sum(result.logprob for result in scores) / num_tokens)
        say(f"Perplexity over all {num_tokens} tokens: {overall:.3f}")


def embed(args: Namespace) -> None:
    if args.output is None and not args.json:
        raise JaxModelsError("Say where the vectors go, with --output vectors.npy or --json.")
    target = None if args.output is None else _vectors_file(args.output)
    vectors = _run_task(
        args,
        jm.embed,
        given_texts(args, ["text"]),
        prompt_name=args.prompt_name,
        pooling=args.pooling,
        normalize=args.normalize,
    )

    if target is not None:
        with replacing(target) as path, path.open("wb") as file:
            np.save(file, vectors)
        say(f"Wrote {len(vectors)} vectors of {vectors.shape[1]} values to {target}.")
    if args.json:
        for vector in vectors:
            print(json.dumps({"embedding": vector.tolist()}))


def fill_mask(args: Namespace) -> None:
    for masks in _run_task(args, jm.fill_mask, given_texts(args, ["text"]), top_k=args.top_k):
        guesses = [
            ", ".join(f"{candidate.token} {candidate.score:.3f}" for candidate in mask.candidates)
            for mask in masks
        ]
        print_result(args, {"masks": [asdict(mask) for mask in masks]}, " | ".join(guesses))


def classify(args: Namespace) -> None:
    in_pairs = args.pairs or len(args.column or ()) == 2
    texts = given_texts(args, ["text", "text_pair"] if in_pairs else ["text"])
    for result in _run_task(args, jm.classify, texts):
        if not isinstance(result, list):
            print_result(args, asdict(result), f"{result.label}\t{result.score:.4g}")
            continue
        line = " | ".join(
            f"{entity.label} {entity.text!r} {entity.start}:{entity.end} {entity.score:.3f}"
            for entity in result
        )
        print_result(args, {"entities": [asdict(entity) for entity in result]}, line or "(none)")


def answer(args: Namespace) -> None:
    answers = _run_task(
        args,
        jm.answer,
        _questions_and_contexts(args),
        max_answer_length=args.max_answer_length,
        overlap=args.overlap,
        allow_no_answer=args.allow_no_answer,
    )
    for result in answers:
        on_one_line = " ".join(result.text.split()) or "(no answer)"
        print_result(args, asdict(result), f"{on_one_line}\t{result.score:.3f}")


def _run_task(
    args: Namespace, task: Callable[..., Results], inputs: Inputs, **options: Any
) -> Results:
    loader = ModelLoader(args)
    options |= {"max_length": args.max_length, "batch_size": args.batch_size}
    # With no inputs, a task only checks the model and the options, which needs no weights.
    task(loader.abstract_model, loader.tokenizer, [], progress=False, **options)
    return task(loader.load(), loader.tokenizer, inputs, **options)


def _vectors_file(location: str) -> AnyPath:
    target = resolve(location)
    if target.suffix != ".npy":
        raise JaxModelsError(f"--output must be a .npy file, not {target}.")
    require_writable_file(target)
    return target


def _questions_and_contexts(args: Namespace) -> Inputs:
    if args.context is not None and args.context_file is not None:
        raise JaxModelsError("Pass --context or --context-file, not both.")
    if args.context_file == args.file == "-":
        raise JaxModelsError("Standard input can hold the questions or the context, not both.")
    context = args.context if args.context_file is None else read_text(args.context_file)
    if context is not None:
        return _WithContext(given_texts(args, ["question"]), context)
    if args.texts:
        raise JaxModelsError("Give the questions a --context or a --context-file.")
    return given_texts(args, ["question", "context"])


@dataclass
class _WithContext:
    """Questions that share one context."""

    questions: Inputs
    context: str

    def __len__(self) -> int:
        return len(self.questions)

    def __iter__(self) -> Iterator[Input]:
        return ((str(question), self.context) for question in self.questions)
