"""What a resumed run must share with the saved one. Its mesh, rate and length may change."""

import json
import sys
import zlib
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import optax

from jaxmodels.data.dataset import Dataset
from jaxmodels.data.rows import Rows
from jaxmodels.layers.serialized.swapping import serialized_embeddings
from jaxmodels.lora.adapt import is_lora, lora_layers, lora_modules
from jaxmodels.lora.layer import DoraLinear
from jaxmodels.modeling.base import Model
from jaxmodels.sharding.tensors import to_tensors
from jaxmodels.text.special_tokens import SpecialTokens
from jaxmodels.text.tokenizing import opening_ids
from jaxmodels.training.fingerprints import (
    loss_fingerprint,
    optimizer_fingerprint,
    tensors_checksum,
    weights_checksum,
)
from jaxmodels.training.objective import may_compare_rows
from jaxmodels.training.settings import Settings

Identity = dict[str, Any]  # as JSON, in each saved state

# Runs of version 1, which release 0.1 began, go on by its rules: see `Run`.
RUN_VERSION = 2
# The earliest runs lack these since they had neither. What else a release left out isn't compared.
_ALWAYS_RECORDED = ("dpo_beta", "packing")
_FINGERPRINTS = ("loss", "optimizer")
# What a config.json says that has no bearing on training.
_INCIDENTAL = (
    *("_name_or_path", "architectures", "dtype", "torch_dtype", "transformers_version"),
    *("use_cache", "quantization_config", "adapter_config"),
)


def run_version(saved: Mapping[str, Any]) -> int:
    """Of the saved run, or of a new one if none is saved."""
    return saved.get("version", 1) if saved else RUN_VERSION


def run_identity(
    model: Model, settings: Settings, data: Dataset, dpo_beta: float | None
) -> Identity:
    """All but the weights, so an abstract model is enough."""
    identity = {name: getattr(settings, name) for name in ("train", "batch_size", "seed")}
    identity |= {
        "data": data.checksum(),
        "packing": data.longest if settings.packing else None,
        "dpo_beta": dpo_beta,
        "release": version("jaxmodels"),
        "loss": "the usual" if settings.loss is None else loss_fingerprint(settings.loss),
        "fingerprinted_with": "Python {}.{}, optax {}".format(
            *sys.version_info[:2], optax.__version__
        ),
    }
    if may_compare_rows(settings.loss):
        identity["accumulate"] = settings.accumulate
    return identity | _of_the_optimizer(settings) | _of_the_model(model, settings)


def weights_identity(model: Model, saved: Mapping[str, Any]) -> Identity:
    identity = {"all_weights": weights_checksum(model)}
    if "weights" in saved:  # the earliest runs recorded only their first block
        tensors = to_tensors(model).items()
        first_block = {name: t for name, t in tensors if "layers.0." in name and not is_lora(name)}
        identity["weights"] = tensors_checksum(first_block)
    return identity


def comparable(identity: Identity, saved: Mapping[str, Any]) -> Identity:
    """The entries that the `saved` run recorded in the same way."""
    if saved.get("release") == identity["release"]:
        entries = {name: None for name in saved if name.startswith("config.")} | identity
    else:
        recorded = {*saved, *_ALWAYS_RECORDED}
        entries = {name: value for name, value in identity.items() if name in recorded}
    entries.pop("release", None)
    if entries.pop("fingerprinted_with", None) != saved.get("fingerprinted_with"):
        # Bytecode and optax's closures differ between versions, which leaves only the names.
        for name in entries.keys() & _FINGERPRINTS:
            if identity[name].partition("#")[0] == saved[name].partition("#")[0]:
                del entries[name]
    return entries


def is_tokenized_anew(
    saved: Mapping[str, Any], identity: Identity, tokenizer: Any, rows: Rows
) -> bool:
    """Whether the data of a run that release 0.1 saved may differ only by our corrections.

    That release let a tokenizer close a prompt with EOS, and a message spell a control token.
    Such a run's checksum can't be reproduced, and must not keep it from resuming.
    """
    if not saved or "release" in saved or saved["data"] == identity["data"]:
        return False
    if tokenizer.encode("") != opening_ids(tokenizer):
        return True
    added = SpecialTokens(tokenizer).added
    return any(added.search(str(row)) for _, row in rows)


def _of_the_optimizer(settings: Settings) -> Identity:
    if settings.optimizer is not None:
        return {"optimizer": optimizer_fingerprint(settings.optimizer)}
    numbers = {name: float(getattr(settings, name)) for name in ("warmup", "weight_decay", "clip")}
    return {"optimizer": "the usual AdamW", "schedule": settings.schedule} | numbers


def _of_the_model(model: Model, settings: Settings) -> Identity:
    identity: Identity = {"lora": None, "serialize": None}
    identity["adapters"] = dict(getattr(model.config, "adapter_config", None) or {})
    if layers := lora_layers(model):
        layer, modules = layers[0], sorted(lora_modules(model))
        identity |= {
            "lora": {"rank": layer.rank, "alpha": layer.alpha, "count": len(modules)},
            "lora_dropout": float(layer.dropout.rate),
            "lora_targets": f"#{zlib.crc32(' '.join(modules).encode()):08x}",
            "dora": isinstance(layer, DoraLinear),
            "modules_to_save": sorted(model.modules_to_save),
        }
    if settings.train == "all":
        for table in serialized_embeddings(model).values():
            identity["serialize"] = {"factor": table.cut.factor, "tp": table.cut.shards}
    return identity | _of_the_config(model.config.to_dict())


def _of_the_config(entries: Mapping[str, Any], prefix: str = "config") -> Identity:
    """Flat, so that an entry which only one release writes is passed over like any other."""
    identity: Identity = {}
    for name, value in entries.items():
        if name in _INCIDENTAL:
            continue
        if isinstance(value, Mapping):
            identity |= _of_the_config(value, f"{prefix}.{name}")
        else:
            identity[f"{prefix}.{name}"] = json.loads(json.dumps(value, default=str))
    return identity
