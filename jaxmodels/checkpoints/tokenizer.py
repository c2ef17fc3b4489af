"""Tokenizers, loaded and saved exactly as their files define them."""

import inspect
import json
import os
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from jaxmodels.checkpoints.folder import Folder, Location, refuse_lfs_pointer
from jaxmodels.errors import JaxModelsError
from jaxmodels.modeling.registry import registered_classes

_SENTENCEPIECE = ("tokenizer.model", "sentencepiece.bpe.model")
_VOCABULARIES = ("tokenizer.json", *_SENTENCEPIECE, "vocab.json", "vocab.txt")
_PROCESSOR_TEMPLATE = "chat_template.json"  # in transformers' processors, it wins over any other
_CHAT_MODEL_TOKENS = {"bos_token", "eos_token", "pad_token", "unk_token"}
TOKENIZER_FILES = (
    *_VOCABULARIES,
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    _PROCESSOR_TEMPLATE,
    "additional_chat_templates",
)


def load_tokenizer(source: Any, *, revision: str | None = None) -> Any:
    """Load a transformers tokenizer from a hub name, a folder, or a transformers model's origin.

    It follows tokenizer.json to the letter. `AutoTokenizer` rebuilds the tokenizer from its
    class instead, which changes how some models, SmolLM2 among them, split text.
    """
    location = (
        source if isinstance(source, str | os.PathLike) else getattr(source, "name_or_path", "")
    )
    if not location:
        raise JaxModelsError("Pass the hub name or folder that holds the tokenizer's files.")
    folder = Folder.find(location, revision)
    if folder.is_adapter and not folder.files & {*_VOCABULARIES}:
        folder = folder.base()
    if not (found := folder.files & {*_VOCABULARIES}):
        raise JaxModelsError(
            f"{folder.name} has no tokenizer: expected one of {', '.join(_VOCABULARIES)}."
        )
    if found <= {*_SENTENCEPIECE} and not find_spec("sentencepiece"):
        raise JaxModelsError(
            f"{folder.name} has only a {min(found)}: pip install sentencepiece protobuf"
        )
    # Imported here because it takes seconds, and quietly because it advises installing torch.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    import transformers

    exact = "tokenizer.json" in folder.files
    cls = transformers.PreTrainedTokenizerFast if exact else _named_class(folder)
    tokenizer = _read(cls or transformers.AutoTokenizer, folder)
    # Where `save_tokenizer` will look: for a hub's files a local directory, which needs no network.
    tokenizer.name_or_path = folder.address_of(min(_files(folder)))
    return tokenizer


def has_tokenizer(location: Location, revision: str | None) -> bool:
    return bool(Folder.find(location, revision).files & {*_VOCABULARIES})


def save_tokenizer(tokenizer: Any, target: Path) -> None:
    """Copy the files that `tokenizer` came from, unless it has been changed since."""
    if isinstance(tokenizer, Folder):  # its files, unread
        return _copy(tokenizer, _files(tokenizer), target)
    if not hasattr(tokenizer, "save_pretrained"):
        raise JaxModelsError(
            f"Expected a transformers tokenizer, not a {type(tokenizer).__name__}."
        )
    with suppress(JaxModelsError):  # its origin may be gone
        origin = Folder.find(tokenizer.name_or_path)
        if _state(_read(type(tokenizer), origin)) == _state(tokenizer):
            return _copy(origin, _files(origin), target)
    tokenizer.save_pretrained(target)
    settings = json.loads((path := target / "tokenizer_config.json").read_bytes())
    settings["split_special_tokens"] = tokenizer.split_special_tokens
    if settings.get("tokenizer_class") == "TokenizersBackend":  # a name that only version 5 knows
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    path.write_text(json.dumps(settings, indent=2) + "\n")
    return None


def _files(folder: Folder) -> list[str]:
    return [f for f in folder.files if f.partition("/")[0] in TOKENIZER_FILES]


def _read(cls: Any, folder: Folder) -> Any:
    # From a copy, which drops the byte-order marks that transformers can't read.
    with TemporaryDirectory() as scratch:
        _copy(folder, [*_files(folder), *folder.files & {"config.json"}], Path(scratch))
        try:
            tokenizer = _with_class_defaults(cls.from_pretrained(scratch), folder)
        except Exception as error:  # tokenizers raises plain Exceptions
            raise JaxModelsError(
                f"The tokenizer of {folder.name} can't be read: {error}"
            ) from error
    if _PROCESSOR_TEMPLATE in folder.files:
        if not isinstance(template := folder.json(_PROCESSOR_TEMPLATE).get("chat_template"), str):
            raise JaxModelsError(f'{_PROCESSOR_TEMPLATE} needs a text under "chat_template".')
        tokenizer.chat_template = template
    return tokenizer


def _settings(folder: Folder, file: str) -> dict[str, Any]:
    return folder.json(file) if file in folder.files else {}


def _named_class(folder: Folder) -> Any:
    """The class that the files ask for. Asking `AutoTokenizer` would import torch."""
    import transformers

    name = _settings(folder, "tokenizer_config.json").get("tokenizer_class")
    usual = {
        getattr(cls.config_class, "model_type", None): cls.config_class.tokenizer_class
        for cls in registered_classes()
    }
    name = name or usual.get(str(_settings(folder, "config.json").get("model_type")))
    return getattr(transformers, str(name).removesuffix("Fast"), None)


def _with_class_defaults(tokenizer: Any, folder: Folder) -> Any:
    """Old files leave it to the class to know that "[MASK]" masks, and that types are inputs."""
    stated = _settings(folder, "tokenizer_config.json")
    is_chat_model = tokenizer.chat_template and "cls_token" not in stated
    if is_chat_model and stated.keys() >= _CHAT_MODEL_TOKENS:
        return tokenizer  # to find its class, transformers takes half a second to list all models
    if (cls := _named_class(folder)) is None:
        return tokenizer
    # A subclass may pass its arguments on without naming them.
    constructors = (inspect.signature(each.__init__) for each in cls.__mro__)
    for name, parameter in (item for each in constructors for item in each.parameters.items()):
        unset = name.endswith("_token") and name not in stated and not getattr(tokenizer, name, 1)
        if unset and parameter.default in tokenizer.get_added_vocab():
            setattr(tokenizer, name, parameter.default)
    tokenizer.model_input_names = stated.get("model_input_names", cls.model_input_names)
    return tokenizer


def _copy(folder: Folder, files: list[str], target: Path) -> None:
    for file in files:
        data = folder.path(file).read_bytes()
        refuse_lfs_pointer(file, data)
        if file.endswith(".json"):
            folder.json(file)  # to name the file, if it is broken
            data = data.decode(json.detect_encoding(data)).encode()
        (target / file).parent.mkdir(exist_ok=True)
        (target / file).write_bytes(data.removeprefix(b"\xef\xbb\xbf"))


def _state(tokenizer: Any) -> list[Any]:
    """What a user can change about a tokenizer."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = tokenizer.get_vocab() if backend is None else json.loads(backend.to_str())
    per_call = {"padding": None, "truncation": None}
    settings = ("chat_template", "special_tokens_map", "all_special_tokens", "model_max_length")
    habits = (
        "padding_side",
        "truncation_side",
        "split_special_tokens",
        "clean_up_tokenization_spaces",
    )
    return [rules | per_call, *(getattr(tokenizer, name) for name in settings + habits)]
