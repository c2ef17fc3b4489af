"""From a command's flags to a checkpoint and its tokenizer. No weights are loaded yet."""

from argparse import Namespace
from typing import Any

from jaxmodels.checkpoints.magma import open_magma
from jaxmodels.checkpoints.source import Checkpoint, open_checkpoint
from jaxmodels.checkpoints.tokenizer import has_tokenizer, load_tokenizer
from jaxmodels.errors import JaxModelsError


def open_with_tokenizer(args: Namespace) -> tuple[Checkpoint, Any]:
    checkpoint = open_checkpoint(args.model, args.revision)
    if (other := getattr(args, "tokenizer", None)) is not None:
        return checkpoint, load_tokenizer(other)
    return checkpoint, load_tokenizer(args.model, revision=args.revision)


def open_magma_with_tokenizer(args: Namespace) -> tuple[Checkpoint, Any]:
    configs = (args.config, args.vision_dtype, args.lm_config, not args.no_check_config)
    checkpoint = open_magma(args.model, *configs, args.revision)
    if args.config is None and args.tokenizer is None and has_tokenizer(args.model, args.revision):
        return checkpoint, load_tokenizer(args.model, revision=args.revision)
    try:
        return checkpoint, load_tokenizer(args.tokenizer or "openai-community/gpt2")
    except JaxModelsError as error:
        raise JaxModelsError(f"{error}\n--tokenizer names another copy of the tokenizer.") from None
