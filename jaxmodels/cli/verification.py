"""The command `verify`."""

import json
import sys
from argparse import Namespace

import jaxmodels as jm
from jaxmodels.analysis.verifying.reference import require_torch
from jaxmodels.analysis.verifying.verify import check_request
from jaxmodels.checkpoints.tokenizer import has_tokenizer
from jaxmodels.cli.loading import model_loader, model_tokenizer
from jaxmodels.cli.runtime import say, start_devices
from jaxmodels.errors import require_utf8

# Of over 32 tokens, so that a GPU gives it to cuDNN.
_PROMPT = (
    "The lighthouse keeper counted 1,204 ships that winter, and wrote their names in a book. When "
    "spring came, she rowed to the mainland and read all of them aloud to the children at"
)


def verify(args: Namespace) -> None:
    require_torch()
    load = model_loader(args, start_devices(args))
    outline, ids = load(abstract=True), None
    if args.prompt is not None or has_tokenizer(args.model, args.revision):
        require_utf8("--prompt", prompt := _PROMPT if args.prompt is None else args.prompt)
        ids = model_tokenizer(args).encode(prompt)
    else:
        say("There is no tokenizer, so the prompt is random tokens.")
    options = {"max_new_tokens": args.max_new_tokens, "tolerance": args.tolerance}
    check_request(outline, ids, **options)  # before any download

    result = jm.verify(load(dtype=args.dtype), args.model, ids, revision=args.revision, **options)
    print(json.dumps(result.to_dict()) if args.json else result)
    if not result.passed:
        sys.exit(1)
