"""The command `plan`. It starts no devices."""

import json
from argparse import Namespace

import jaxmodels as jm


def plan(args: Namespace) -> None:
    apart = ("command", "module", "model", "json")
    options = {n: value for n, value in vars(args).items() if n not in apart and value is not None}
    result = jm.plan(args.model, **options)
    print(json.dumps(result.to_dict()) if args.json else result)
