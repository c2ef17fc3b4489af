"""The command `verify`."""

import json
import sys
from argparse import Namespace

from jaxmodels.analysis.verifying import verify as verification
from jaxmodels.analysis.verifying.reference import require_torch
from jaxmodels.checkpoints.source import open_checkpoint
from jaxmodels.checkpoints.tokenizer import has_tokenizer, load_tokenizer
from jaxmodels.cli.runtime import chosen_packing, load_model, say, start_devices
from jaxmodels.errors import require_utf8

# Of over 32 tokens, so that a GPU gives it to cuDNN.
_PROMPT = (
    "The lighthouse keeper counted 1,204 ships that winter, and wrote their names in a book. When "
    "spring came, she rowed to the mainland and read all of them aloud to the children at"
)


def verify(args: Namespace) -> None:
    require_torch()
    mesh = start_devices(args)
    checkpoint, ids = open_checkpoint(args.model, args.revision), None
    if args.prompt is not None or has_tokenizer(args.model, args.revision):
        require_utf8("--prompt", prompt := _PROMPT if args.prompt is None else args.prompt)
        ids = load_tokenizer(args.model, revision=args.revision).encode(prompt)
    else:
        say("There is no tokenizer, so the prompt is random tokens.")
    options = {"max_new_tokens": args.max_new_tokens, "tolerance": args.tolerance}
    outline = checkpoint.outline(chosen_packing(args))
    outline = checkpoint.lora.attach(outline) if checkpoint.lora else outline
    verification.check_request(outline, ids, **options)  # before any download

    model = load_model(args, checkpoint, mesh)
    result = verification.verify(model, args.model, ids, revision=args.revision, **options)
    print(json.dumps(result.to_dict()) if args.json else result)
    if not result.passed:
        sys.exit(1)
