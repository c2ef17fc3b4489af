"""The command `transcribe`."""

import json
import sys
from argparse import Namespace
from collections import Counter
from dataclasses import asdict
from pathlib import PurePath
from typing import Any, cast

import jaxmodels as jm
from jaxmodels.cli.loading import ModelLoader
from jaxmodels.cli.output import for_terminal, say
from jaxmodels.errors import JaxModelsError
from jaxmodels.locations.paths import AnyPath, replacing, require_writable_file, resolve
from jaxmodels.tasks.transcription import open_sounds

_EXTENSIONS = {"text": ".txt", "json": ".json", "srt": ".srt", "vtt": ".vtt"}


def transcribe(args: Namespace) -> None:
    names, kind = args.texts, _output_format(args)
    targets = _targets(args.output, names, kind)
    if names.count("-") > 1:
        raise JaxModelsError("Standard input holds one sound, so pass - only once.")
    sounds: list[Any] = open_sounds([sys.stdin.buffer if name == "-" else name for name in names])
    shared = "language", "prompt", "temperature", "num_beams", "batch_size"
    options: dict[str, Any] = {name: getattr(args, name) for name in shared} | {
        "task": "translate" if args.translate else None,
        "timestamps": args.timestamps or kind in ("srt", "vtt"),
    }

    loader = ModelLoader(args)
    # With no sounds, it only checks the model and the options, which needs no weights.
    jm.transcribe(cast(jm.CausalLM, loader.abstract_model), loader.tokenizer, [], **options)
    results = jm.transcribe(cast(jm.CausalLM, loader.load()), loader.tokenizer, sounds, **options)

    for number, (name, result) in enumerate(zip(names, results, strict=True)):
        text = _written(result, name, kind)
        if targets:
            with replacing(targets[number]) as path:
                path.write_text(text, "utf-8")
            say(f"Wrote {targets[number]}.")
        else:
            title = f"--- {name} ---\n" if kind == "text" and len(names) > 1 else ""
            print(for_terminal(title + text, sys.stdout), end="")


def _output_format(args: Namespace) -> str:
    if args.json and args.format not in (None, "json"):
        raise JaxModelsError(f"Pass --json or --format {args.format}, not both.")
    suffix = PurePath(args.output or "").suffix.lower()
    by_suffix = next((kind for kind, ending in _EXTENSIONS.items() if ending == suffix), "text")
    return "json" if args.json else args.format or by_suffix


def _targets(output: str | None, names: list[str], kind: str) -> list[AnyPath]:
    """A file for each sound, or none to print the results."""
    if output is None:
        if len(names) > 1 and kind in ("srt", "vtt"):
            raise JaxModelsError("Each sound needs subtitles of its own. Pass --output FOLDER.")
        return []
    location = resolve(output)
    if location.suffix.lower() in _EXTENSIONS.values():
        if len(names) > 1:
            raise JaxModelsError("With several sounds, --output must be a folder.")
        targets = [location]
    else:
        targets = [location / (PurePath(name).stem + _EXTENSIONS[kind]) for name in names]
    ((commonest, count),) = Counter(map(str, targets)).most_common(1)
    if count > 1:
        raise JaxModelsError(f"{count} sounds would be written to {commonest}. Rename them.")
    for target in targets:
        require_writable_file(target)
    return targets


def _written(result: jm.Transcription, name: str, kind: str) -> str:
    if kind == "json":
        return json.dumps({"file": name, **asdict(result)}) + "\n"
    if kind != "text":
        return result.to_srt() if kind == "srt" else result.to_vtt()
    if result.segments is None:
        return f"{result.text}\n"
    return "".join(f"{each.start:.2f}\t{each.end:.2f}\t{each.text}\n" for each in result.segments)
