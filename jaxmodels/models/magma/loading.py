"""`jm.load_magma`: from the original DeepSpeed file and its YAML to a model on a mesh."""

import json
import os
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

import yaml
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxmodels.checkpoints.folder import Folder, parse_json
from jaxmodels.checkpoints.loading import chosen_dtype, load_checkpoint
from jaxmodels.checkpoints.side_files import content
from jaxmodels.checkpoints.source import Checkpoint, open_checkpoint
from jaxmodels.checkpoints.weights import Weights, read_weights
from jaxmodels.errors import JaxModelsError
from jaxmodels.locations.paths import Location, local_file, resolve
from jaxmodels.modeling.base import GENERATION_CONFIG
from jaxmodels.modeling.config import FrozenJson
from jaxmodels.modeling.storage import WeightStorage
from jaxmodels.models.gptj.config import GPTJConfig
from jaxmodels.models.gptj.finetuneanon import architecture_problems, refuse_mismatch, size_problems
from jaxmodels.models.gptj.tensor_shapes import stored_sizes
from jaxmodels.models.magma import original
from jaxmodels.models.magma.config import MagmaConfig
from jaxmodels.models.magma.model import Magma
from jaxmodels.sharding.axes import Rules, check_rules

ORIGINAL_FILE = "mp_rank_00_model_states.pt"
TOKENIZER = "openai-community/gpt2"  # the original has none of its own
_ADVICE = [
    "Correct lm_config. Its vocab_size is the embedding matrix's rows, even if the head has more.",
    "If the language model isn't GPT-J 6B, pass its config as lm_config (--lm-config).",
]


def load_magma(
    checkpoint: Location,
    config_yaml: Location | Mapping[str, Any] | None = None,
    *,
    mesh: Mesh | None = None,
    dtype: DTypeLike = "auto",
    vision_dtype: DTypeLike | None = None,
    lm_config: Any = None,
    check_config: bool = True,
    quantize: str | None = None,
    serialize: int | None = None,
    scan_layers: bool = False,
    adapters: Mapping[str, Any] | None = None,
    fresh: str | None = None,
    seed: int = 0,
    revision: str | None = None,
    rules: Rules | None = None,
    progress: bool = True,
    abstract: bool = False,
) -> Magma:
    """Load MAGMA without torch, reading each device's slice straight from the file.

    Args:
        checkpoint: mp_rank_00_model_states.pt, or a folder or hub name that has it. Or, with no
            `config_yaml`, a folder that `jm.save` wrote.
        config_yaml: The YAML file that the model was trained with, or its contents as a dict.
        mesh: Where the weights go. By default, on one device.
        dtype: Of the transformer: "float32", "bfloat16", "float16", or "auto" for the file's.
        vision_dtype: Of the image prefix. By default, `dtype`'s, or what a saved model had.
        lm_config: The language model's sizes, if they aren't GPT-J 6B's: a `jm.GPTJConfig`, or a
            GPT-J or finetuneanon config as a file, a dict or a transformers config.
        check_config: Whether to hold `lm_config` against the sizes of the tensors first, and to
            refuse a file with tensors that the model doesn't use.
        quantize: "int8" or "int4" stores the transformer's large weights in that many bits.
        serialize: Keep the embedding matrix and the head in this many pieces on each device.
        scan_layers: Run the transformer's layers as a loop, as in `jm.load`.
        adapters: An `adapter_config` in place of the YAML's. It must include the stored adapters.
        fresh: "adapters" creates the adapters that the config has and the checkpoint lacks.
        seed: For the weights that `fresh` creates.
        revision: A branch, tag or commit on the hub.
        rules: Which named axis goes on which mesh axis, if those aren't called "tp" and "dp".
        progress: Whether to show a progress bar on standard error.
        abstract: Check the file and the options, and return a model that has only shapes.

    Raises:
        JaxModelsError: Listing every mismatch, or every missing and unexpected tensor.
    """
    chosen_dtype(dtype)  # these three now, since opening may download the weights
    storage = WeightStorage(quantize, serialize, scan_layers)
    check_rules(mesh, Rules() if rules is None else rules)
    opened = open_magma(checkpoint, config_yaml, vision_dtype, lm_config, check_config, revision)
    return load_checkpoint(
        opened if adapters is None else opened.with_adapters(adapters),
        mesh=mesh,
        dtype=dtype,
        storage=storage,
        fresh=fresh,
        seed=seed,
        rules=rules,
        progress=progress,
        abstract=abstract,
    )


def open_magma(
    source: Location,
    config_yaml: Any,
    vision_dtype: Any,
    lm_config: Any,
    check_config: bool,
    revision: str | None,
) -> Checkpoint:
    if not isinstance(source, str | os.PathLike):
        raise JaxModelsError(f"Expected a path or a hub name, not a {type(source).__name__}.")
    path = resolve(source)
    folder = None if path.is_file() or path.suffix == ".pt" else Folder.find(source, revision)
    if folder is not None and "config.json" in folder.files and ORIGINAL_FILE not in folder.files:
        if config_yaml is not None or lm_config is not None:
            raise JaxModelsError(f"{source} has its own config.json, so pass no other config.")
        return _open_saved(source, revision, vision_dtype)
    if folder is None and revision is not None:
        raise JaxModelsError(f"{source} is a file, and only hub models have a revision.")
    if not (path.is_file() if folder is None else ORIGINAL_FILE in folder.files):
        raise JaxModelsError(
            f"There is no file {path if folder is None else path / ORIGINAL_FILE}."
        )
    if config_yaml is None:
        raise JaxModelsError(
            f"{source} doesn't describe its model. Also pass the YAML file that it was trained "
            "with (config_yaml, or --config), such as configs/MAGMA_v1.yml from MAGMA's source."
        )

    settings = config_yaml if isinstance(config_yaml, Mapping) else _read_yaml(config_yaml)
    language, problems = _language_config(lm_config)
    inherited = {f.name: getattr(language, f.name) for f in fields(GPTJConfig) if f.init}
    config = MagmaConfig(**inherited | original.options(settings), vision_dtype=vision_dtype)
    file = local_file(path) if folder is None else folder.path(ORIGINAL_FILE)
    weights = Weights(read_weights(file, file.name))
    if check_config:
        problems += size_problems(language, stored_sizes(weights.shapes), "the tensors")
        refuse_mismatch(problems, _ADVICE[lm_config is None])
    config = original.with_encoder(config, settings, weights.shapes)
    files = FrozenJson({GENERATION_CONFIG: original.SAMPLING})
    opened = Checkpoint(os.fspath(source), Magma, config, files, None, lambda: weights)
    return replace(opened, refuses_unused="all" if check_config else "none")


def _open_saved(source: Location, revision: str | None, vision_dtype: Any) -> Checkpoint:
    saved = open_checkpoint(source, revision)
    if not isinstance(config := saved.config, MagmaConfig):
        raise JaxModelsError(
            f"{source} is a {config.model_type} model. Load it without MAGMA's options."
        )
    return replace(saved, config=replace(config, vision_dtype=vision_dtype or config.vision_dtype))


def _language_config(given: Any) -> tuple[GPTJConfig, list[str]]:
    """The config, and what would make a finetuneanon model another architecture."""
    if given is None or isinstance(given, GPTJConfig):
        return given or original.GPTJ_6B, []
    if isinstance(given, str | os.PathLike):
        given = parse_json(os.fspath(given), _read(given))
    entries = given.to_dict() if hasattr(given, "to_dict") else given
    if not isinstance(entries, Mapping):
        raise JaxModelsError(f"lm_config must be a config, a dict or a file, not {given!r:.80}.")
    is_neo = entries.get("model_type") == "gpt_neo" or "num_layers" in entries
    entries = content({**entries, "model_type": "gpt_neo"} if is_neo else entries)
    return GPTJConfig.from_dict(entries), architecture_problems(entries) if is_neo else []


def _read_yaml(location: Any) -> Mapping[str, Any]:
    if not isinstance(location, str | os.PathLike):
        raise JaxModelsError(f"config_yaml must be a path or a dict, not {location!r:.80}.")
    data = _read(location)
    # YAML forbids tabs, which editors insert, and only comments and paths are ever not ASCII.
    text = data.decode(json.detect_encoding(data), "replace").expandtabs()
    try:
        settings = yaml.safe_load(text)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise JaxModelsError(f"{location} isn't valid YAML: {error}") from None
    if not isinstance(settings, dict):
        raise JaxModelsError(f"{location} must hold YAML keys and values, such as encoder_name.")
    return settings


def _read(location: Location) -> bytes:
    try:
        with local_file(location).open("rb") as file:
            data = file.read(2**20)
    except OSError as error:
        raise JaxModelsError(f"{location} can't be read: {error.strerror}.") from None
    if len(data) == 2**20:
        raise JaxModelsError(f"{location} is too large to be a config. Are the arguments swapped?")
    return data
