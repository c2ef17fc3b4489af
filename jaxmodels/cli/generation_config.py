"""The flag `--generation-config`, of the commands that generate."""

from argparse import Namespace

from jaxmodels.cli.images import json_object
from jaxmodels.inference.defaults import generation_settings
from jaxmodels.models.base import M


def with_flag(model: M, args: Namespace) -> M:
    """Change the entries that the flag names in the model's generation config."""
    if args.generation_config is not None:
        changes = json_object("--generation-config", args.generation_config, '{"num_beams": 1}')
        model.generation_config = (
            generation_settings(model.config, model.generation_config) | changes
        )
    return model
