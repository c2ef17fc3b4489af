"""The command `serve`."""

import os
import socket
import sys
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path

import jax

import jaxmodels as jm
from jaxmodels.audio import require_audio_extra
from jaxmodels.cli.loading import ModelLoader
from jaxmodels.cli.output import print_result, say
from jaxmodels.engine.adapters import OfferedAdapter, adapted_model
from jaxmodels.engine.engine import LARGEST_BATCH
from jaxmodels.engine.requests import RequestBuilder
from jaxmodels.errors import JaxModelsError, require_int
from jaxmodels.modeling.speech import SpeechModel
from jaxmodels.tasks.embedding import is_reranker

# A model that doesn't generate would ignore these.
_ENGINE_FLAGS = (
    "adapter",
    "adapter_folder",
    "chat_template",
    "batch_size",
    "cache_tokens",
    "cache_dtype",
    "no_prefix_cache",
    "assistant_model",
    "generation_config",
)


def serve(args: Namespace) -> None:
    if not hasattr(os, "fork"):
        raise JaxModelsError("serve needs Linux or macOS. On Windows, run it under WSL.")
    try:
        from jaxmodels.serving.access import is_loopback
        from jaxmodels.serving.served_models import AdapterFolder
        from jaxmodels.serving.server import Server, listen
    except ModuleNotFoundError as error:
        raise JaxModelsError(f"serve needs {error.name}. Install jaxmodels' serve extra.") from None

    # Everything that can be checked without the weights.
    api_key = _api_key(args)
    name = args.model if args.name is None else args.name
    _check_numbers(args)
    adapter_folders = _adapter_folders(args.adapter, name)
    loader = ModelLoader(args)
    template = loader.chat_template
    adapters = {name: OfferedAdapter(folder, template) for name, folder in adapter_folders.items()}
    adapter_folder = None
    if args.adapter_folder is not None:
        adapter_folder = AdapterFolder(_existing_folder(args.adapter_folder), template)
    is_first_host = jax.process_index() == 0
    if is_first_host:
        listen(args.host, args.port).close()  # which fails if the port is in use
    _check_model(args, loader, adapters)

    model = loader.load()
    engine = None
    if isinstance(model, jm.CausalLM):
        engine = _start_engine(args, loader, model, adapters)
    say("Compiling. The next start reuses the result.")
    server = Server(model, loader.tokenizer, engine, [name, *adapters], adapter_folder)
    if not is_first_host:
        server.follow()
        return
    listener = listen(args.host, args.port)
    if api_key is None and not is_loopback(listener.getsockname()[0]):
        say("Other machines can reach this server, and it has no --api-key.")
    server.run(listener, api_key, args.max_queue, lambda: _print_ready(args, listener, name))


def _start_engine(
    args: Namespace, loader: ModelLoader, model: jm.CausalLM, adapters: Mapping[str, OfferedAdapter]
) -> jm.Engine:
    engine = jm.Engine(
        model,
        loader.tokenizer,
        batch_size=args.batch_size,
        cache_tokens=args.cache_tokens,
        cache_dtype=args.cache_dtype,
        prefix_cache=not args.no_prefix_cache,
        adapters=adapters,
        assistant_model=loader.load_assistant(),
        num_assistant_tokens=args.num_assistant_tokens,
    )
    say(f"A prompt and its answer can have {engine.max_length:,} tokens together.")
    return engine


def _print_ready(args: Namespace, listener: socket.socket, name: str) -> None:
    host, port = listener.getsockname()[:2]
    if ":" in host:  # IPv6
        host = f"[{host}]"
    url = f"http://{host}:{port}/v1"
    print_result(args, {"url": url, "model": name}, f"Ready at {url}")
    sys.stdout.flush()


def _api_key(args: Namespace) -> str | None:
    key = os.environ.get("JAXMODELS_API_KEY") if args.api_key is None else args.api_key
    if key is None:
        return None
    if not (key and key.isascii() and key.isprintable() and key == key.strip()):
        raise JaxModelsError("The API key must be ASCII and not empty, with no spaces around it.")
    return key


def _check_numbers(args: Namespace) -> None:
    require_int("--port", args.port, 0, 65535)
    require_int("--max-queue", args.max_queue, 0, 1_000_000)
    if args.batch_size is not None:
        require_int("--batch-size", args.batch_size, 1, LARGEST_BATCH)
    if args.cache_tokens is not None:
        require_int("--cache-tokens", args.cache_tokens, 1, 2**31 - 1)


def _existing_folder(flag: str) -> Path:
    path = os.path.realpath(os.path.expanduser(flag))
    if not flag or not os.path.isdir(path):  # noqa: PTH112  # this one never raises
        raise JaxModelsError(f"--adapter-folder must be a folder on this machine, not {flag!r}.")
    return Path(path)


def _adapter_folders(flags: list[str], model_name: str) -> dict[str, str]:
    folders: dict[str, str] = {}
    for flag in flags:
        name, _, folder = flag.partition("=")
        if not (name and folder):
            raise JaxModelsError("--adapter takes NAME=FOLDER, as in --adapter sql=./my-adapter.")
        if name == model_name or name in folders:
            raise JaxModelsError(f"The name {name!r} is used twice. Give each adapter its own.")
        folders[name] = folder
    return folders


def _check_model(
    args: Namespace, loader: ModelLoader, adapters: Mapping[str, OfferedAdapter]
) -> None:
    model = loader.abstract_model
    tokenizer = loader.tokenizer
    loader.check_assistant()
    if isinstance(model, jm.CausalLM):
        RequestBuilder(model, tokenizer, adapters).check_defaults()
        if isinstance(model, SpeechModel):
            jm.transcribe(model, tokenizer, [])  # which refuses settings that it can't follow
            require_audio_extra()
        if adapters:
            adapted_model(model, adapters)  # which fails if they don't fit the model
        return
    if not is_reranker(model):
        jm.embed(model, tokenizer, [], progress=False)  # which refuses a model that gives none
    for name in _ENGINE_FLAGS:
        if getattr(args, name):
            flag = "--" + name.replace("_", "-")
            raise JaxModelsError(
                f"{flag} is for generation, and {args.model} has no language head."
            )
