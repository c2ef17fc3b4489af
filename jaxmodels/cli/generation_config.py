"""The flag `--generation-config`, of the commands that generate."""

from argparse import Namespace
from typing import Any

from jax.sharding import Mesh

from jaxmodels.cli.images import json_object, loader_for
from jaxmodels.cli.loading import Loader
from jaxmodels.engine.defaults import generation_settings


def generating_loader(args: Namespace, mesh: Mesh) -> Loader:
    """As `loader_for`, with the entries that the flag names changed in the generation config."""
    load = loader_for(args, mesh)
    if args.generation_config is None:
        return load
    changes = json_object("--generation-config", args.generation_config, '{"num_beams": 1}')

    def load_with_changes(**options: Any) -> Any:
        model = load(**options)
        settings = generation_settings(model.config, model.generation_config)
        model.generation_config = settings | changes
        return model

    return load_with_changes
