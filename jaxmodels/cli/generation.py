"""The commands `generate`, `chat` and `caption`."""

import json
import os
import sys
from argparse import Namespace
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jaxmodels as jm
from jaxmodels.cli.arguments import Default
from jaxmodels.cli.files import read_text
from jaxmodels.cli.generation_config import generating_loader
from jaxmodels.cli.images import json_object, tokenizer_for
from jaxmodels.cli.loading import assistant_loader, choose_dtype
from jaxmodels.cli.runtime import for_terminal, say, start_devices
from jaxmodels.cli.texts import given_texts
from jaxmodels.engine.options import OPTIONS, Options
from jaxmodels.engine.prompts import Prompt
from jaxmodels.engine.requests import Requests
from jaxmodels.errors import JaxModelsError, require_int
from jaxmodels.images import open_image
from jaxmodels.modeling.vision import CAPTION_REQUEST, chats_with_images, image_message

_SHOWN = ("text", "token_ids", "finish_reason", "logprobs", "prompt_tokens", "cached_tokens")


class _Command:
    """Everything but the weights, so that mistakes show before those are downloaded."""

    def __init__(self, args: Namespace) -> None:
        if args.logprobs and not args.json:
            raise JaxModelsError("--logprobs is shown only with --json.")
        self.args, self.batch_size = args, getattr(args, "batch_size", None)
        if self.batch_size is not None:
            require_int("--batch-size", self.batch_size, 1)
        self.options = {name: value for name, value in vars(args).items() if name in OPTIONS}
        if args.json_schema is not None:
            example = '{"type": "object"}'
            self.options["json_schema"] = json_object("--json-schema", args.json_schema, example)
        Options.resolve(self.options, {})
        self.images = [_image_file(file) for file in getattr(args, "image", ())]
        self.loader = generating_loader(args, mesh := start_devices(args))
        self.outline = self.loader(abstract=True)
        self.tokenizer = tokenizer_for(args, self.outline)
        self.load_assistant = assistant_loader(args, mesh, self.tokenizer)
        system = getattr(args, "system", None)
        self.opening = [] if system is None else [_message("system", system)]

    def question(self, images: list[Path], text: str) -> dict[str, Any]:
        if images and not chats_with_images(self.outline):
            raise JaxModelsError(f"{self.args.model} takes no images in a chat.")
        return image_message(images, text) if images else _message("user", text)

    def load(self, prompts: list[Any]) -> jm.Generator:
        Requests(self.outline, self.tokenizer).prepare(prompts, self.options)
        dtype = choose_dtype(self.args, self.outline)
        model = self.loader(dtype=dtype)
        assistant = self.load_assistant(dtype)
        return jm.Generator(model, self.tokenizer, batch_size=self.batch_size, **assistant)

    def answer_all(self, prompts: list[Any], titles: Iterable[Any]) -> None:
        generator = self.load(prompts)
        if len(prompts) == 1:
            self.answer(generator, prompts[0])
            return
        for title, done in zip(titles, generator.generate(prompts, **self.options), strict=True):
            self.finish(done, f"--- {title} ---\n{done.text}")

    def answer(self, generator: jm.Generator, prompt: Prompt) -> jm.Completion:
        stream = generator.stream(prompt, **self.options)
        if not self.args.json:
            for piece in stream:
                print(for_terminal(piece, sys.stdout), end="", flush=True)
        self.finish(stream.completion, "")
        return stream.completion

    def finish(self, completion: jm.Completion, unprinted: str) -> None:
        fields = {name: value for name, value in asdict(completion).items() if name in _SHOWN}
        print(
            json.dumps(fields) if self.args.json else for_terminal(unprinted, sys.stdout),
            flush=True,
        )
        if completion.finish_reason == "length" and self.args.max_new_tokens is None:
            say(f"Cut off after {len(completion.token_ids)} tokens. See --max-new-tokens.")


def generate(args: Namespace) -> None:
    if args.texts.count("-") > 1:
        raise JaxModelsError("Standard input holds one prompt, so pass - only once.")
    args.texts = [read_text("-").removesuffix("\n") if text == "-" else text for text in args.texts]
    with given_texts(args, ["prompt"]) as texts:
        prompts: list[Any] = list(texts)
    command = _Command(args)
    if command.tokenizer.chat_template and not args.raw:
        if not all(text.strip() for text in prompts):
            raise JaxModelsError("A prompt is empty.")
        prompts = [[*command.opening, command.question(command.images, text)] for text in prompts]
    elif command.opening:
        reason = "--raw leaves it out" if args.raw else f"{args.model} has none"
        raise JaxModelsError(f"--system needs a chat template, and {reason}.")
    elif command.images:
        prompts = [[*command.images, text] for text in prompts]
    command.answer_all(prompts, range(1, len(prompts) + 1))


def caption(args: Namespace) -> None:
    images, command = list(map(_image_file, args.texts)), _Command(args)
    prompts: list[Any] = [[image, args.prompt] for image in images]
    if chats_with_images(command.outline) and command.tokenizer.chat_template:
        request = CAPTION_REQUEST if isinstance(args.prompt, Default) else args.prompt
        prompts = [[image_message([image], request)] for image in images]
    command.answer_all(prompts, args.texts)


def chat(args: Namespace) -> None:
    command = _Command(args)
    if not command.tokenizer.chat_template:
        raise JaxModelsError(f"{args.model} has no chat template. Use `jaxmodels generate`.")
    generator = command.load([[*command.opening, command.question(command.images, "Hello")]])
    interactive = sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  # importing it gives input() editing and history
        say("/reset starts over, /quit or Ctrl-D leaves, and Ctrl-C drops the turn in progress.")
        if chats_with_images(command.outline):
            say("/image FILE shows an image with your next message.")
    messages, images = command.opening, command.images
    while (line := _read_line(interactive)) not in ("/quit", "/exit"):
        word, _, file = line.partition(" ")
        try:
            if line == "/reset":
                messages, images = command.opening, command.images
            elif word == "/image" and chats_with_images(command.outline):
                images = [*images, _image_file(_unquoted(file.strip()))]
            elif line:
                asked, images = [*messages, command.question(images, line)], []
                reply: Any = command.answer(generator, asked).message
                messages = [*asked, reply]
        except (KeyboardInterrupt, JaxModelsError) as error:
            if not interactive:
                raise
            say(f"{error}\nThat turn was dropped. /reset starts over.")


def _image_file(name: str) -> Path:
    """Opened now, which is before a checkpoint is downloaded."""
    if not name:
        raise JaxModelsError("An image needs the name of its file.")
    open_image(name, name)
    return Path(name)


def _unquoted(name: str) -> str:
    """A terminal quotes or escapes the name of a file that is dropped on it."""
    if os.path.exists(name):  # noqa: PTH110  # this one never raises
        return name
    is_quoted = name[:1] in ("'", '"') and name.endswith(name[0])
    return name[1:-1] if is_quoted else name.replace("\\ ", " ")


def _message(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "content": content}


def _read_line(interactive: bool) -> str:
    try:
        if interactive and sys.stdout.isatty():
            return input("> ").strip()
        if interactive:
            print("> ", end="", file=sys.stderr, flush=True)
        return input().removeprefix("\ufeff").strip()
    except (EOFError, KeyboardInterrupt) as error:
        if interactive:
            say("")
        elif isinstance(error, KeyboardInterrupt):
            raise
        return "/quit" if isinstance(error, EOFError) else ""
    except UnicodeDecodeError:
        raise JaxModelsError("Standard input holds bytes that aren't text. Use UTF-8.") from None
