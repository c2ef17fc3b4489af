"""The command `serve`."""

import json
import os
from argparse import Namespace
from typing import Any

import jax

import jaxmodels as jm
from jaxmodels.cli.generation_config import generating_loader
from jaxmodels.cli.images import tokenizer_for
from jaxmodels.cli.loading import assistant_loader, choose_dtype
from jaxmodels.cli.runtime import say, start_devices
from jaxmodels.engine.adapters import adapted_model, open_adapters
from jaxmodels.engine.engine import LARGEST_BATCH
from jaxmodels.engine.requests import Requests
from jaxmodels.errors import JaxModelsError, require_int

_ENGINE_FLAGS = (
    *("adapter", "batch_size", "cache_tokens", "cache_dtype", "no_prefix_cache"),
    *("assistant_model", "generation_config"),
)


def serve(args: Namespace) -> None:
    if not hasattr(os, "fork"):
        raise JaxModelsError("serve needs Linux or macOS. On Windows, run it under WSL.")
    try:
        from jaxmodels.serving.access import is_loopback
        from jaxmodels.serving.server import Server, listen
    except ModuleNotFoundError as error:
        raise JaxModelsError(f"serve needs {error.name}. Install jaxmodels' serve extra.") from None
    api_key, name = _api_key(args), args.model if args.name is None else args.name
    _check_numbers(args)
    adapters = open_adapters(_adapter_folders(args.adapter, name))
    loader = generating_loader(args, mesh := start_devices(args))
    if is_first := jax.process_index() == 0:
        listen(args.host, args.port).close()  # so that one in use shows before the long work
    tokenizer = tokenizer_for(args, outline := loader(abstract=True))
    load_assistant = assistant_loader(args, mesh, tokenizer)
    _check_model(args, outline, tokenizer, adapters)

    dtype = choose_dtype(args, outline)
    model, engine = loader(dtype=dtype), None
    if isinstance(model, jm.CausalLM):
        engine = jm.Engine(
            model,
            tokenizer,
            batch_size=args.batch_size,
            cache_tokens=args.cache_tokens,
            cache_dtype=args.cache_dtype,
            prefix_cache=not args.no_prefix_cache,
            adapters=adapters,  # type: ignore[arg-type]  # already opened
            **load_assistant(dtype),
        )
        say(f"A prompt and its answer can have {engine.max_length:,} tokens together.")
    say("Compiling. The next start reuses the result.")
    server = Server(model, tokenizer, engine, [name, *adapters])
    if not is_first:
        server.follow()
        return
    listener = listen(args.host, args.port)
    host, port = listener.getsockname()[:2]
    if api_key is None and not is_loopback(host):
        say("Other machines can reach this server, and it has no --api-key.")
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
    line = json.dumps({"url": url, "model": name}) if args.json else f"Ready at {url}"
    server.run(listener, api_key, args.max_queue, lambda: print(line, flush=True))


def _api_key(args: Namespace) -> str | None:
    key = os.environ.get("JAXMODELS_API_KEY") if args.api_key is None else args.api_key
    if key is not None and not (key and key.isascii() and key.isprintable() and key == key.strip()):
        raise JaxModelsError("The API key must be ASCII and not empty, with no spaces around it.")
    return key


def _check_numbers(args: Namespace) -> None:
    require_int("--port", args.port, 0, 65535)
    require_int("--max-queue", args.max_queue, 0, 1_000_000)
    if args.batch_size is not None:
        require_int("--batch-size", args.batch_size, 1, LARGEST_BATCH)
    if args.cache_tokens is not None:
        require_int("--cache-tokens", args.cache_tokens, 1, 2**31 - 1)


def _adapter_folders(flags: list[str], model_name: str) -> dict[str, str]:
    folders: dict[str, str] = {}
    for name, _, folder in (flag.partition("=") for flag in flags):
        if not (name and folder):
            raise JaxModelsError("--adapter takes NAME=FOLDER, as in --adapter sql=./my-adapter.")
        if name in (model_name, *folders):
            raise JaxModelsError(f"The name {name!r} is used twice. Give each adapter its own.")
        folders[name] = folder
    return folders


def _check_model(args: Namespace, outline: Any, tokenizer: Any, adapters: dict) -> None:
    """Before its weights are fetched."""
    if isinstance(outline, jm.CausalLM):
        Requests(outline, tokenizer, adapters).check_defaults()
        if adapters:
            adapted_model(outline, adapters)
    elif given := [name for name in _ENGINE_FLAGS if getattr(args, name)]:
        flag = "--" + given[0].replace("_", "-")
        raise JaxModelsError(f"{flag} is for generation, and {args.model} has no language head.")
