"""The command `verify`. It exits with status 1 if the model differs from transformers'."""

import sys
from argparse import Namespace

import jaxmodels as jm
from jaxmodels.analysis.verifying.reference import reference_class, require_torch
from jaxmodels.analysis.verifying.verify import check_request
from jaxmodels.cli.loading import ModelLoader
from jaxmodels.cli.output import print_report
from jaxmodels.errors import require_utf8


def verify(args: Namespace) -> None:
    require_torch()
    loader = ModelLoader(args)
    input_ids = None
    if args.prompt is not None:
        require_utf8("--prompt", args.prompt)
        input_ids = loader.tokenizer.encode(args.prompt)
    options = {"max_new_tokens": args.max_new_tokens, "tolerance": args.tolerance}
    check_request(loader.abstract_model, input_ids, **options)
    reference_class(loader.abstract_model)  # refuses a model without one before it is loaded

    result = jm.verify(loader.load(), args.model, input_ids, revision=args.revision, **options)
    print_report(args, result)
    if not result.passed:
        sys.exit(1)
