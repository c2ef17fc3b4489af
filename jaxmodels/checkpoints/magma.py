"""Opening MAGMA's original format, a DeepSpeed file and a YAML file, as a `Checkpoint`.

`jm.load` does the rest, as for any other. What the YAML's settings mean is the family's to say, in
models/magma/original.py.
"""

import json
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from jax.typing import DTypeLike

from jaxmodels.checkpoints.folder import Folder, parse_json
from jaxmodels.checkpoints.loading import load
from jaxmodels.checkpoints.side_files import content
from jaxmodels.checkpoints.source import Checkpoint, open_checkpoint
from jaxmodels.checkpoints.weights import Weights, read_weights
from jaxmodels.errors import JaxModelsError, Json
from jaxmodels.locations.paths import Location, local_file, resolve
from jaxmodels.modeling.base import GENERATION_CONFIG
from jaxmodels.models.gptj.config import GPTJConfig
from jaxmodels.models.gptj.finetuneanon import architecture_problems, refuse_mismatch, size_problems
from jaxmodels.models.gptj.tensor_shapes import stored_sizes
from jaxmodels.models.magma import original
from jaxmodels.models.magma.config import MagmaConfig
from jaxmodels.models.magma.model import Magma

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

ORIGINAL_FILE = "mp_rank_00_model_states.pt"
_LARGEST_CONFIG = 2**20  # bytes
_CORRECT_LM_CONFIG = (
    "Correct lm_config. Its vocab_size is the embedding matrix's rows, even if the head has more."
)
_PASS_LM_CONFIG = (
    "If the language model isn't GPT-J 6B, pass its config as lm_config (--lm-config)."
)

Settings = Mapping[str, Json]


def load_magma(
    checkpoint: Location,
    config_yaml: Location | Settings | None = None,
    *,
    vision_dtype: DTypeLike | None = None,
    lm_config: "GPTJConfig | PreTrainedConfig | Location | Settings | None" = None,
    check_config: bool = True,
    revision: str | None = None,
    **options: Any,
) -> Magma:
    """Load MAGMA without torch, reading each device's slice straight from the file.

    Args:
        checkpoint: mp_rank_00_model_states.pt, or a folder or hub name that has it. Or, with no
            `config_yaml`, a folder that `jm.save` wrote.
        config_yaml: The YAML file that the model was trained with, or its contents as a dict.
        vision_dtype: Of the image prefix. By default, `dtype`'s, or what a saved model had.
        lm_config: The language model's sizes, if they aren't GPT-J 6B's: a `jm.GPTJConfig`, or a
            GPT-J or finetuneanon config as a file, a dict or a transformers config.
        check_config: Whether to hold `lm_config` against the sizes of the tensors first, and to
            refuse a file with tensors that the model doesn't use.
        revision: A branch, tag or commit on the hub.
        options: Those of `jm.load`, such as `mesh`, `dtype` and `quantize`. `adapters` replaces the
            YAML's `adapter_config`, and must include the stored adapters.

    Raises:
        JaxModelsError: Listing every mismatch, or every missing and unexpected tensor.
    """
    if options.keys() & {"architecture", "config"}:
        raise JaxModelsError("load_magma takes its config from config_yaml and lm_config alone.")
    folder = _find_folder(checkpoint, revision)
    if folder is not None and "config.json" in folder.files and ORIGINAL_FILE not in folder.files:
        if config_yaml is not None or lm_config is not None:
            raise JaxModelsError(f"{checkpoint} has its own config.json, so pass no other config.")
        opened = _open_saved(checkpoint, revision, vision_dtype)
        return load(opened, check_config=check_config, **options)

    _require_original_file(checkpoint, folder)
    settings = _read_settings(checkpoint, config_yaml)
    language, problems = _language_config(lm_config)
    config = original.config_of(settings, language, vision_dtype)
    opened = _open_original(checkpoint, folder, config)
    if not _is_on_disk(checkpoint):  # so that a bad option doesn't come to light after a download
        without_weights: dict[str, Any] = options | {"abstract": True}
        load(opened, **without_weights)

    shapes = opened.weights().shapes
    if check_config:
        problems += size_problems(language, stored_sizes(shapes), "the tensors")
        refuse_mismatch(problems, _PASS_LM_CONFIG if lm_config is None else _CORRECT_LM_CONFIG)
    opened = replace(opened, config=original.with_encoder(config, settings, shapes))
    return load(opened, check_config=check_config, **options)


def _find_folder(source: Location, revision: str | None) -> Folder | None:
    """None if `source` names the file itself."""
    if not isinstance(source, str | os.PathLike):
        raise JaxModelsError(f"Expected a path or a hub name, not a {type(source).__name__}.")
    path = resolve(source)
    if not (path.is_file() or path.suffix == ".pt"):
        return Folder.find(source, revision)
    if revision is not None:
        raise JaxModelsError(f"{source} is a file, and only hub models have a revision.")
    return None


def _is_on_disk(source: Location) -> bool:
    path = resolve(source)
    return isinstance(path, Path) and path.exists()


def _require_original_file(source: Location, folder: Folder | None) -> None:
    path = resolve(source)
    if folder is None and not path.is_file():
        raise JaxModelsError(f"There is no file {path}.")
    if folder is not None and ORIGINAL_FILE not in folder.files:
        raise JaxModelsError(f"There is no file {path / ORIGINAL_FILE}.")


def _open_original(source: Location, folder: Folder | None, config: MagmaConfig) -> Checkpoint:
    return Checkpoint(
        name=os.fspath(source),
        model_class=Magma,
        config=config,
        side_files={GENERATION_CONFIG: original.SAMPLING},
        dtype=None,
        weights=cache(partial(_read_original_weights, source, folder)),
        refuses_unused="all",
    )


def _read_original_weights(source: Location, folder: Folder | None) -> Weights:
    file = local_file(source) if folder is None else folder.path(ORIGINAL_FILE)
    return Weights(read_weights(file, file.name))


def _open_saved(
    source: Location, revision: str | None, vision_dtype: DTypeLike | None
) -> Checkpoint:
    saved = open_checkpoint(source, revision)
    if not isinstance(saved.config, MagmaConfig):
        raise JaxModelsError(
            f"{source} is a {saved.config.model_type} model. Load it without MAGMA's options."
        )
    if vision_dtype is None:
        return saved
    return replace(saved, config=replace(saved.config, vision_dtype=vision_dtype))


def _language_config(given: object) -> tuple[GPTJConfig, list[str]]:
    """The config, and what would make a finetuneanon model another architecture."""
    if given is None:
        return original.GPTJ_6B, []
    if isinstance(given, GPTJConfig):
        return given, []

    if isinstance(given, str | os.PathLike):
        entries = parse_json(os.fspath(given), _read_small_file(given))
    else:
        entries = given.to_dict() if hasattr(given, "to_dict") else given
    if not isinstance(entries, Mapping):
        raise JaxModelsError(f"lm_config must be a config, a dict or a file, not {given!r:.80}.")

    entries = content(entries)
    if entries.get("model_type") == "gpt_neo" or "num_layers" in entries:
        entries["model_type"] = "gpt_neo"
        return GPTJConfig.from_dict(entries), architecture_problems(entries)
    return GPTJConfig.from_dict(entries), []


def _read_settings(source: Location, config_yaml: object) -> Settings:
    if config_yaml is None:
        raise JaxModelsError(
            f"{source} doesn't describe its model. Also pass the YAML file that it was trained "
            "with (config_yaml, or --config), such as configs/MAGMA_v1.yml from MAGMA's source."
        )
    if isinstance(config_yaml, Mapping):
        return config_yaml
    if not isinstance(config_yaml, str | os.PathLike):
        raise JaxModelsError(f"config_yaml must be a path or a dict, not {config_yaml!r:.80}.")
    return _read_yaml(config_yaml)


def _read_yaml(location: Location) -> Settings:
    data = _read_small_file(location)
    # YAML forbids tabs, which editors insert, and only comments and paths are ever not ASCII.
    text = data.decode(json.detect_encoding(data), "replace").expandtabs()
    try:
        settings = yaml.safe_load(text)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise JaxModelsError(f"{location} isn't valid YAML: {error}") from None
    if not isinstance(settings, dict):
        raise JaxModelsError(f"{location} must hold YAML keys and values, such as encoder_name.")
    return settings


def _read_small_file(location: Location) -> bytes:
    try:
        with local_file(location).open("rb") as file:
            data = file.read(_LARGEST_CONFIG)
    except OSError as error:
        raise JaxModelsError(f"{location} can't be read: {error.strerror}.") from None
    if len(data) == _LARGEST_CONFIG:
        raise JaxModelsError(f"{location} is too large to be a config. Are the arguments swapped?")
    return data
