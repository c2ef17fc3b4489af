"""From a command's flags to the arguments of `jm.load`, and to a tokenizer."""

from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

from jax.sharding import Mesh

import jaxmodels as jm
from jaxmodels.checkpoints.tokenizer import has_tokenizer
from jaxmodels.cli.runtime import say
from jaxmodels.kernels.dispatch import platform_of
from jaxmodels.modeling.decoder import require_language_head
from jaxmodels.models.magma.loading import TOKENIZER

# With abstract=True it fetches no weights, so a command can find mistakes before a long download.
Loader = Callable[..., Any]


def model_loader(args: Namespace, mesh: Mesh) -> Loader:
    return partial(jm.load, args.model, **_shared_arguments(args, mesh))


def magma_loader(args: Namespace, mesh: Mesh) -> Loader:
    return partial(
        jm.load_magma,
        args.model,
        args.config,
        vision_dtype=args.vision_dtype,
        lm_config=args.lm_config,
        **_shared_arguments(args, mesh),
    )


def assistant_loader(
    args: Namespace, mesh: Mesh, tokenizer: Any
) -> Callable[[str], dict[str, Any]]:
    """From a dtype to an engine's arguments for a draft model. Its files are checked now."""
    if args.assistant_model is None:
        if args.num_assistant_tokens is not None:
            raise jm.JaxModelsError("--num-assistant-tokens needs an --assistant-model.")
        return lambda dtype: {}
    rules = _shared_arguments(args, mesh)["rules"]
    load = partial(jm.load, args.assistant_model, mesh=mesh, rules=rules)
    require_language_head(load(abstract=True))
    if has_tokenizer(args.assistant_model, None):
        ours, theirs = tokenizer.get_vocab(), jm.load_tokenizer(args.assistant_model).get_vocab()
        if len(ours.items() & theirs.items()) < len(ours) / 2:  # relatives differ in a few
            raise jm.JaxModelsError(
                f"{args.assistant_model} has another tokenizer, so its drafts would only cost "
                "time. Choose an --assistant-model from the model's own family."
            )
    count = {"num_assistant_tokens": args.num_assistant_tokens}
    return lambda dtype: {"assistant_model": load(dtype=dtype)} | count


def model_tokenizer(args: Namespace) -> Any:
    if (other := getattr(args, "tokenizer", None)) is not None:
        return jm.load_tokenizer(other)
    return jm.load_tokenizer(args.model, revision=args.revision)


def magma_tokenizer(args: Namespace) -> Any:
    if args.config is None and args.tokenizer is None and has_tokenizer(args.model, args.revision):
        return model_tokenizer(args)
    try:
        return jm.load_tokenizer(args.tokenizer or TOKENIZER)
    except jm.JaxModelsError as error:
        raise jm.JaxModelsError(
            f"{error}\n--tokenizer names another copy of the tokenizer."
        ) from None


def choose_dtype(args: Namespace, outline: Any) -> str:
    """--dtype, or else the one that the devices run this abstract model fastest in, safely."""
    if args.dtype is not None:
        return args.dtype
    copies = args.dp * args.cp
    # A family may know better than a file, which someone may have converted to float16.
    trained_in = getattr(outline.config, "trained_in", outline.dtype.name)
    platform = platform_of(outline.layout)
    dtype, reason = platform.fastest_dtype(outline.num_parameters() * copies, trained_in)
    say(f"Using {dtype}, since {reason}. Choose another with --dtype.")
    return dtype


def _shared_arguments(args: Namespace, mesh: Mesh) -> dict[str, Any]:
    names = "revision", "quantize", "serialize", "scan_layers"
    rules = jm.Rules(residual="tp" if args.sequence_parallel else None)
    arguments = {"mesh": mesh, "rules": rules, "check_config": not args.no_check_config}
    return arguments | {name: getattr(args, name) for name in names}
