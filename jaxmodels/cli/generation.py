"""The commands `generate`, `caption` and `chat`."""

import os
import sys
from argparse import Namespace
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import cast

import jaxmodels as jm
from jaxmodels.cli.loading import ModelLoader, json_flag
from jaxmodels.cli.output import for_terminal, print_result, say
from jaxmodels.cli.texts import given_texts, read_text
from jaxmodels.engine.options import OPTIONS, Options
from jaxmodels.engine.prompts import Prompt, is_conversation
from jaxmodels.engine.requests import RequestBuilder
from jaxmodels.errors import JaxModelsError, JsonObject, require_int
from jaxmodels.images import open_image
from jaxmodels.modeling.base import Model
from jaxmodels.modeling.causal_lm import require_language_head
from jaxmodels.modeling.vision import CAPTION_REQUEST, chats_with_images, image_message
from jaxmodels.text.conversation import Message
from jaxmodels.text.replies.pieces import Piece

_CAPTION_OPENING = "A picture of"  # for a model that continues a text, and doesn't chat
_JSON_FIELDS = ("text", "token_ids", "finish_reason", "logprobs", "prompt_tokens", "cached_tokens")
_CHAT_FIELDS = ("message", "reasoning_tokens")


def generate(args: Namespace) -> None:
    if args.texts.count("-") > 1:
        raise JaxModelsError("Standard input holds one prompt, so pass - only once.")
    args.texts = [read_text("-").removesuffix("\n") if text == "-" else text for text in args.texts]
    texts = [str(text) for text in given_texts(args, ["prompt"])]
    images = [_image_file(name) for name in args.image]
    session = _Session(args)

    prompts: Sequence[Prompt] = texts
    if session.has_chat_template and not args.raw:
        if not all(text.strip() for text in texts):
            raise JaxModelsError("A prompt is empty.")
        prompts = [[*_opening_messages(args), session.user_message(images, text)] for text in texts]
    elif args.system is not None:
        reason = "--raw leaves it out" if args.raw else f"{args.model} has none"
        raise JaxModelsError(f"--system needs a chat template, and {reason}.")
    elif images:
        prompts = [[*images, text] for text in texts]
    session.answer_all(prompts, titles=[str(number + 1) for number in range(len(prompts))])


def caption(args: Namespace) -> None:
    images = [_image_file(name) for name in args.texts]
    session = _Session(args)
    prompts: Sequence[Prompt]
    if session.chats_with_images and session.has_chat_template:
        request = CAPTION_REQUEST if args.prompt is None else args.prompt
        prompts = [[image_message([image], request)] for image in images]
    else:
        opening = _CAPTION_OPENING if args.prompt is None else args.prompt
        prompts = [[image, opening] for image in images]
    session.answer_all(prompts, titles=args.texts)


def chat(args: Namespace) -> None:
    first_images = [_image_file(name) for name in args.image]
    session = _Session(args)
    if not session.has_chat_template:
        raise JaxModelsError(f"{args.model} has no chat template. Use `jaxmodels generate`.")
    conversation = _Chat(session, _opening_messages(args), first_images)

    is_interactive = sys.stdin.isatty()
    if is_interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  # importing it gives input() editing and history
        say("/reset starts over, /quit or Ctrl-D leaves, and Ctrl-C drops the turn in progress.")
        if session.chats_with_images:
            say("/image FILE shows an image with your next message.")
    while (line := _read_line(is_interactive)) not in ("/quit", "/exit"):
        try:
            conversation.take(line)
        except (KeyboardInterrupt, JaxModelsError) as error:
            if not is_interactive:
                raise
            say(f"{error}\nThat turn was dropped. /reset starts over.")


class _Session:
    """What the three commands share. Making one checks the flags, and fetches no weights."""

    def __init__(self, args: Namespace) -> None:
        self._args = args
        self._options = _generation_options(args)
        self._loader = ModelLoader(args)
        self.chats_with_images = chats_with_images(self._loader.abstract_model)
        self.has_chat_template = bool(self._loader.tokenizer.chat_template)
        self._loader.check_assistant()

    def user_message(self, images: list[Path], text: str) -> Message:
        if not images:
            return {"role": "user", "content": text}
        if not self.chats_with_images:
            raise JaxModelsError(f"{self._args.model} takes no images in a chat.")
        return image_message(images, text)

    def load_generator(self, prompts: Sequence[Prompt]) -> jm.Generator:
        """Check that these prompts can be answered, and then fetch the weights."""
        loader = self._loader
        builder = RequestBuilder(_as_causal_lm(loader.abstract_model), loader.tokenizer)
        builder.prepare(list(prompts), self._options)
        return jm.Generator(
            _as_causal_lm(loader.load()),
            loader.tokenizer,
            batch_size=self._args.batch_size,
            assistant_model=loader.load_assistant(),
            num_assistant_tokens=self._args.num_assistant_tokens,
        )

    def answer_all(self, prompts: Sequence[Prompt], titles: list[str]) -> None:
        """One prompt is streamed. Several run as a batch, and each answer gets its title."""
        generator = self.load_generator(prompts)
        if len(prompts) == 1:
            self.stream_answer(generator, prompts[0])
            return
        completions = generator.generate(prompts, **self._options)
        for title, completion in zip(titles, completions, strict=True):
            message = completion.message or {"content": completion.text}
            if "reasoning_content" in message and not self._args.json:
                say(f"--- {title}, thinking ---\n{message['reasoning_content']}")
            self._print_completion(completion, f"--- {title} ---\n{message['content']}")

    def stream_answer(self, generator: jm.Generator, prompt: Prompt) -> jm.Completion:
        stream = generator.stream(prompt, **self._options)
        if not self._args.json:
            is_chat = is_conversation(prompt)
            _print_pieces(stream.pieces() if is_chat else (Piece("content", t) for t in stream))
        self._print_completion(stream.completion, text="")  # which only ends the line
        return stream.completion

    def _print_completion(self, completion: jm.Completion, text: str) -> None:
        names = _JSON_FIELDS if completion.message is None else _JSON_FIELDS + _CHAT_FIELDS
        print_result(self._args, {name: getattr(completion, name) for name in names}, text)
        sys.stdout.flush()
        if completion.finish_reason == "length" and self._args.max_new_tokens is None:
            say(f"Cut off after {len(completion.token_ids)} tokens. See --max-new-tokens.")


class _Chat:
    """A conversation that grows by a line of the user's at a time. Making one loads the model."""

    def __init__(self, session: _Session, opening: list[Message], first_images: list[Path]) -> None:
        self._session = session
        self._opening = opening
        self._first_images = first_images
        example = [*opening, session.user_message(first_images, "Hello")]
        self._generator = session.load_generator([example])
        self._reset()

    def take(self, line: str) -> None:
        command, _, argument = line.partition(" ")
        if line == "/reset":
            self._reset()
        elif command == "/image" and self._session.chats_with_images:
            self._next_images.append(_image_file(_unquoted(argument.strip())))
        elif line:
            self._answer(line)

    def _reset(self) -> None:
        self._messages = list(self._opening)
        self._next_images = list(self._first_images)

    def _answer(self, text: str) -> None:
        """If this fails or is interrupted, the messages stay as they were."""
        question = self._session.user_message(self._next_images, text)
        self._next_images = []
        completion = self._session.stream_answer(self._generator, [*self._messages, question])
        assert completion.message is not None
        self._messages += [question, completion.message]


def _print_pieces(pieces: Iterable[Piece]) -> None:
    """A thought goes to standard error, so that a pipe gets only the answer."""
    for kind, run in groupby(pieces, lambda piece: piece.kind):
        output = sys.stderr if kind == "reasoning" else sys.stdout
        for piece in run:
            print(for_terminal(piece.text, output), end="", file=output, flush=True)
        if kind == "reasoning":
            say("\n")


def _generation_options(args: Namespace) -> JsonObject:
    """The flags that are a request's options, checked as far as they can be without a model."""
    if args.logprobs and not args.json:
        raise JaxModelsError("--logprobs is shown only with --json.")
    if args.batch_size is not None:
        require_int("--batch-size", args.batch_size, 1)
    options = {name: value for name, value in vars(args).items() if name in OPTIONS}
    schema = json_flag("--json-schema", args.json_schema, example='{"type": "object"}')
    options["json_schema"] = schema
    Options.resolve(options, {})
    return options


def _as_causal_lm(model: Model) -> jm.CausalLM:
    require_language_head(model)
    return cast(jm.CausalLM, model)


def _opening_messages(args: Namespace) -> list[Message]:
    return [] if args.system is None else [{"role": "system", "content": args.system}]


def _image_file(name: str) -> Path:
    """The file is opened now, so that a bad one shows before a checkpoint is downloaded."""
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


def _read_line(is_interactive: bool) -> str:
    """The end of the input reads as /quit, and Ctrl-C at a terminal as an empty line."""
    try:
        if is_interactive and sys.stdout.isatty():
            return input("> ").strip()
        if is_interactive:
            print("> ", end="", file=sys.stderr, flush=True)
        return input().removeprefix("\ufeff").strip()
    except EOFError:
        if is_interactive:
            say("")
        return "/quit"
    except KeyboardInterrupt:
        if not is_interactive:
            raise
        say("")
        return ""
    except UnicodeDecodeError:
        raise JaxModelsError("Standard input holds bytes that aren't text. Use UTF-8.") from None
