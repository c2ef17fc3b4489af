"""A run's identity: what a resumed run must share with the saved one.

It is JSON, and is saved with each state, so its names and values are a stored format. The mesh,
the learning rate and the number of steps aren't part of it, and may change.
"""

import json
import sys
import zlib
from collections.abc import Mapping
from importlib.metadata import version

import optax

from jaxmodels.checkpoints.migrations import first_block_tensors
from jaxmodels.data.dataset import Dataset
from jaxmodels.errors import Json, JsonObject
from jaxmodels.layers.serialized.swapping import serialized_embeddings
from jaxmodels.lora.adapt import lora_layers, lora_modules
from jaxmodels.lora.layer import DoraLinear
from jaxmodels.modeling.base import Model
from jaxmodels.sharding.tensors import to_tensors
from jaxmodels.training.fingerprints import (
    loss_fingerprint,
    optimizer_fingerprint,
    tensors_checksum,
    weights_checksum,
)
from jaxmodels.training.objectives.base import Objective
from jaxmodels.training.objectives.selection import OBJECTIVE_OF_OPTION
from jaxmodels.training.settings import Settings

Identity = JsonObject

_FINGERPRINTS = ("loss", "optimizer")
_CHECKSUMS = {  # and of what
    "data": "data",
    "other_columns": "rows' other columns",
    "weights": "weights",
    "all_weights": "weights",
}
# What a config.json says that has no bearing on training.
_INCIDENTAL_CONFIG = (
    *("_name_or_path", "architectures", "dtype", "torch_dtype", "transformers_version"),
    *("use_cache", "quantization_config", "adapter_config"),
)


def setup_identity(
    model: Model, settings: Settings, objective: Objective, data: Dataset
) -> Identity:
    """All but the weights, so an abstract model is enough."""
    python = f"Python {sys.version_info.major}.{sys.version_info.minor}"
    return {
        "release": version("jaxmodels"),
        "fingerprinted_with": f"{python}, optax {optax.__version__}",
        "train": settings.train,
        "batch_size": settings.batch_size,
        "seed": settings.seed,
        "data": data.checksum(),
        "other_columns": data.other_columns.checksum(),
        "packing": data.max_row_length if settings.packing else None,
        **_objective_entries(settings, objective),
        **_optimizer_entries(settings),
        **_lora_entries(model),
        **_layer_entries(model, settings),
        **_config_entries(model.config.to_dict()),
    }


def weights_identity(model: Model, saved: Identity | None) -> Identity:
    identity = {"all_weights": weights_checksum(model)}
    if saved is not None and "weights" in saved:
        identity["weights"] = tensors_checksum(first_block_tensors(to_tensors(model)))
    return identity


def differences(identity: Identity, saved: Identity) -> list[str]:
    """A line for each way in which the `saved` run is another than this one."""
    lines = []
    for name, value in comparable(identity, saved).items():
        if saved.get(name) == value:
            continue
        if name in _CHECKSUMS:
            lines.append(f"the {_CHECKSUMS[name]} differ")
        else:
            lines.append(f"{name} was {saved.get(name)}, and is now {value}")
    return lines


def comparable(identity: Identity, saved: Identity) -> Identity:
    """The entries of `identity` that the `saved` run recorded in the same way."""
    if saved.get("release") == identity["release"]:
        # With None for what only the saved config has, so that a removed entry shows.
        entries = {name: None for name in saved if name.startswith("config.")} | identity
    else:
        entries = {name: value for name, value in identity.items() if name in saved}
    entries.pop("release", None)
    if "other_columns" not in saved:  # its loss was handed none
        entries.pop("other_columns", None)
    if entries.pop("fingerprinted_with", None) != saved.get("fingerprinted_with"):
        # Bytecode and optax's closures differ between versions, which leaves only the names.
        for name in entries.keys() & _FINGERPRINTS:
            if _without_digest(identity[name]) == _without_digest(saved[name]):
                del entries[name]
    return entries


def _without_digest(fingerprint: str) -> str:
    return fingerprint.partition("#")[0]


def _objective_entries(settings: Settings, objective: Objective) -> Identity:
    entries: Identity = dict.fromkeys(OBJECTIVE_OF_OPTION)
    if settings.loss is None:
        entries |= {"loss": "the usual", **json.loads(json.dumps(objective.options, default=str))}
    else:
        entries["loss"] = loss_fingerprint(settings.loss)
    if objective.compares_rows:  # so it matters which rows share a microbatch
        entries["accumulate"] = settings.accumulate
    return entries


def _optimizer_entries(settings: Settings) -> Identity:
    if settings.optimizer is not None:
        return {"optimizer": optimizer_fingerprint(settings.optimizer)}
    return {
        "optimizer": "the usual AdamW",
        "schedule": settings.schedule,
        "warmup": float(settings.warmup),
        "weight_decay": float(settings.weight_decay),
        "clip": float(settings.clip),
    }


def _lora_entries(model: Model) -> Identity:
    layers = lora_layers(model)
    if not layers:
        return {"lora": None}
    layer = layers[0]
    modules = sorted(lora_modules(model))
    return {
        "lora": {"rank": layer.rank, "alpha": layer.alpha, "count": len(modules)},
        "lora_dropout": float(layer.dropout.rate),
        "lora_targets": f"#{zlib.crc32(' '.join(modules).encode()):08x}",
        "dora": isinstance(layer, DoraLinear),
        "modules_to_save": sorted(model.modules_to_save),
    }


def _layer_entries(model: Model, settings: Settings) -> Identity:
    """Adapters, and how serialized embedding matrices are cut if they train."""
    adapters = dict(getattr(model.config, "adapter_config", None) or {})
    serialize = None
    if settings.train == "all":
        for table in serialized_embeddings(model).values():
            serialize = {"factor": table.cut.factor, "tp": table.cut.shards}
    return {"adapters": adapters, "serialize": serialize}


def _config_entries(config: Mapping[str, Json], prefix: str = "config") -> Identity:
    """Flat, so that an entry which only one release writes is passed over like any other."""
    entries: Identity = {}
    for name, value in config.items():
        if name in _INCIDENTAL_CONFIG:
            continue
        if isinstance(value, Mapping):
            entries |= _config_entries(value, f"{prefix}.{name}")
        else:
            entries[f"{prefix}.{name}"] = json.loads(json.dumps(value, default=str))
    return entries
