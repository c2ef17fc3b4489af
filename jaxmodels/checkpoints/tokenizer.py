"""Tokenizers, loaded and saved exactly as their files define them."""

import codecs
import inspect
import json
import os
from collections.abc import Collection
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import TYPE_CHECKING, TypeAlias

from jaxmodels.checkpoints.folder import Folder, refuse_lfs_pointer
from jaxmodels.errors import JaxModelsError, JsonObject
from jaxmodels.locations.paths import Location
from jaxmodels.modeling.registry import registered_classes

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

# A folder stands for the tokenizer in it, unread.
SavableTokenizer: TypeAlias = "PreTrainedTokenizerBase | Folder"

_SENTENCEPIECE = ("tokenizer.model", "sentencepiece.bpe.model", "spm.model", "spiece.model")
_VOCABULARIES = ("tokenizer.json", *_SENTENCEPIECE, "vocab.json", "vocab.txt")
_PROCESSOR_TEMPLATE = "chat_template.json"  # in transformers' processors, it wins over any other
TOKENIZER_FILES = (
    *_VOCABULARIES,
    "merges.txt",
    "normalizer.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    _PROCESSOR_TEMPLATE,
    "additional_chat_templates",
)
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_CHAT_MODEL_TOKENS = {"bos_token", "eos_token", "pad_token", "unk_token"}
_CHANGEABLE_SETTINGS = (
    "chat_template",
    "special_tokens_map",
    "all_special_tokens",
    "model_max_length",
    "padding_side",
    "truncation_side",
    "split_special_tokens",
    "clean_up_tokenization_spaces",
)


def load_tokenizer(
    source: "Location | PreTrainedModel", *, revision: str | None = None
) -> "PreTrainedTokenizerBase":
    """Load a transformers tokenizer from a hub name, a folder, or a transformers model's origin.

    It follows tokenizer.json to the letter. `AutoTokenizer` rebuilds the tokenizer from its
    class instead, which changes how some models, SmolLM2 among them, split text.
    """
    is_location = isinstance(source, str | os.PathLike)
    location = source if is_location else getattr(source, "name_or_path", "")
    if not location:
        raise JaxModelsError("Pass the hub name or folder that holds the tokenizer's files.")
    folder = Folder.find(location, revision)
    if folder.is_adapter and not _has_vocabulary(folder):
        folder = folder.base()
    _require_readable_vocabulary(folder)

    if "tokenizer.json" in folder.files:
        cls = _transformers().PreTrainedTokenizerFast
    else:
        cls = _named_class(folder) or _transformers().AutoTokenizer
    tokenizer = _read(cls, folder)
    # Where `save_tokenizer` will look: for a hub's files a local directory, which needs no network.
    tokenizer.name_or_path = folder.address_of(min(_tokenizer_files(folder)))
    return tokenizer


def has_tokenizer(location: Location, revision: str | None) -> bool:
    return _has_vocabulary(Folder.find(location, revision))


def save_tokenizer(tokenizer: SavableTokenizer, target: Path) -> None:
    """Copy the files that `tokenizer` came from, unless it has been changed since."""
    if isinstance(tokenizer, Folder):
        _copy_files(tokenizer, target)
        return
    if not hasattr(tokenizer, "save_pretrained"):
        raise JaxModelsError(
            f"Expected a transformers tokenizer, not a {type(tokenizer).__name__}."
        )
    try:
        origin = Folder.find(tokenizer.name_or_path)
        if _state(_read(type(tokenizer), origin)) == _state(tokenizer):
            _copy_files(origin, target)
            return
    except JaxModelsError:
        pass  # its origin is gone
    _save_changed(tokenizer, target)


def _save_changed(tokenizer: "PreTrainedTokenizerBase", target: Path) -> None:
    tokenizer.save_pretrained(target)
    path = target / "tokenizer_config.json"
    settings = json.loads(path.read_bytes())
    settings["split_special_tokens"] = tokenizer.split_special_tokens
    if settings.get("tokenizer_class") == "TokenizersBackend":  # a name that only version 5 knows
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    path.write_text(json.dumps(settings, indent=2) + "\n")


def _transformers() -> ModuleType:
    """Imported late because that takes seconds, and quietly because it advises installing torch."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    import transformers

    return transformers


def _has_vocabulary(folder: Folder) -> bool:
    return folder.first_of(_VOCABULARIES) is not None


def _require_readable_vocabulary(folder: Folder) -> None:
    vocabularies = folder.files.intersection(_VOCABULARIES)
    if not vocabularies and "tiktoken.model" in folder.files:
        raise JaxModelsError(
            f"{folder.name} has only a tiktoken.model, whose rules for splitting text are in "
            "Python code that isn't run. Put a tokenizer.json for it in the folder."
        )
    if not vocabularies:
        raise JaxModelsError(
            f"{folder.name} has no tokenizer: expected one of {', '.join(_VOCABULARIES)}."
        )
    if vocabularies.issubset(_SENTENCEPIECE) and not find_spec("sentencepiece"):
        raise JaxModelsError(
            f"{folder.name} has only a {min(vocabularies)}: pip install sentencepiece protobuf"
        )


def _tokenizer_files(folder: Folder) -> Collection[str]:
    return [file for file in folder.files if file.partition("/")[0] in TOKENIZER_FILES]


def _copy_files(folder: Folder, target: Path) -> None:
    """Copy the tokenizer's files as they are, but none that transformers would misread."""
    for file in _tokenizer_files(folder):
        data = folder.path(file).read_bytes()
        refuse_lfs_pointer(file, data)
        # In a vocabulary or a template, the mark would silently become a part of the text.
        if data.startswith(_BYTE_ORDER_MARKS):
            raise JaxModelsError(
                f"{file} in {folder.name} begins with a byte-order mark, which tokenizers can't "
                "read. Save it as UTF-8 without one."
            )
        if file.endswith(".json"):
            folder.json(file)  # to name the file, if it is broken
        (target / file).parent.mkdir(exist_ok=True)
        (target / file).write_bytes(data)


def _read(cls: "type[PreTrainedTokenizerBase]", folder: Folder) -> "PreTrainedTokenizerBase":
    # transformers needs a local directory, and this folder may be on the hub or in a bucket.
    with TemporaryDirectory() as directory:
        _copy_files(folder, Path(directory))
        if "config.json" in folder.files:
            Path(directory, "config.json").write_text(json.dumps(folder.json("config.json")))
        try:
            tokenizer = cls.from_pretrained(directory)
            _apply_class_defaults(tokenizer, folder)
        except Exception as error:  # tokenizers raises plain Exceptions
            raise JaxModelsError(
                f"The tokenizer of {folder.name} can't be read: {error}"
            ) from error
    if _PROCESSOR_TEMPLATE in folder.files:
        template = folder.json(_PROCESSOR_TEMPLATE).get("chat_template")
        if not isinstance(template, str):
            raise JaxModelsError(f'{_PROCESSOR_TEMPLATE} needs a text under "chat_template".')
        tokenizer.chat_template = template
    return tokenizer


def _settings(folder: Folder, file: str) -> JsonObject:
    return folder.json(file) if file in folder.files else {}


def _named_class(folder: Folder) -> "type[PreTrainedTokenizerBase] | None":
    """The class that the files ask for. Asking `AutoTokenizer` would import torch."""
    name = _settings(folder, "tokenizer_config.json").get("tokenizer_class")
    if not name:
        configs = [cls.config_class for cls in registered_classes()]
        by_type = {
            getattr(config, "model_type", None): config.tokenizer_class for config in configs
        }
        name = by_type.get(str(_settings(folder, "config.json").get("model_type")))
    return getattr(_transformers(), str(name).removesuffix("Fast"), None)


def _apply_class_defaults(tokenizer: "PreTrainedTokenizerBase", folder: Folder) -> None:
    """Old files leave it to the class to know that "[MASK]" masks, and that types are inputs."""
    stated = _settings(folder, "tokenizer_config.json")
    is_chat_model = tokenizer.chat_template and "cls_token" not in stated
    if is_chat_model and stated.keys() >= _CHAT_MODEL_TOKENS:
        return  # to find its class, transformers takes half a second to list all models
    cls = _named_class(folder)
    if cls is None:
        return
    for base in cls.__mro__[:-1]:  # a subclass may pass its arguments on without naming them
        for name, parameter in inspect.signature(base).parameters.items():
            if not name.endswith("_token") or name in stated or not hasattr(tokenizer, name):
                continue
            if not getattr(tokenizer, name) and parameter.default in tokenizer.get_added_vocab():
                setattr(tokenizer, name, parameter.default)
    tokenizer.model_input_names = stated.get("model_input_names", cls.model_input_names)


def _state(tokenizer: "PreTrainedTokenizerBase") -> list[object]:
    """All that a user can change about a tokenizer."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = tokenizer.get_vocab() if backend is None else json.loads(backend.to_str())
    rules = rules | {"padding": None, "truncation": None}  # which each call sets anew
    return [rules, *(getattr(tokenizer, name) for name in _CHANGEABLE_SETTINGS)]
