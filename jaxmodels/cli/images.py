"""From a command's flags to a model that takes images, and to its tokenizer."""

from argparse import Namespace
from typing import Any

from jax.sharding import Mesh

import jaxmodels as jm
from jaxmodels.cli.loading import (
    Loader,
    magma_loader,
    magma_tokenizer,
    model_loader,
    model_tokenizer,
)
from jaxmodels.errors import JaxModelsError, decode_json


def has_magma_flags(args: Namespace) -> bool:
    names = "config", "lm_config", "vision_dtype"
    return any(getattr(args, name, None) for name in names)


def loader_for(args: Namespace, mesh: Mesh) -> Loader:
    """Of any model, with what the flags about images ask for."""
    load = (magma_loader if has_magma_flags(args) else model_loader)(args, mesh)
    if args.preprocessor is None:
        return load
    changes = json_object("--preprocessor", args.preprocessor, '{"do_image_splitting": false}')

    def load_with_changes(**options: Any) -> Any:
        model = load(**options)
        if not hasattr(model, "preprocessor_config"):
            raise JaxModelsError(
                f"{args.model} has no image settings for --preprocessor to change."
            )
        model.preprocessor_config = {**model.preprocessor_config, **changes}
        return model

    return load_with_changes


def tokenizer_for(args: Namespace, outline: Any) -> Any:
    """MAGMA's original has none of its own, so the commands with its flags know where to look."""
    borrows = isinstance(outline, jm.Magma) and hasattr(args, "config")
    return magma_tokenizer(args) if borrows else model_tokenizer(args)


def json_object(flag: str, text: str, example: str) -> dict[str, Any]:
    try:
        entries = decode_json(text)
    except ValueError:
        entries = None
    if not isinstance(entries, dict):
        raise JaxModelsError(f"{flag} takes JSON like '{example}', not {text!r:.60}.")
    return entries
