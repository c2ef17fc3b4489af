"""Tokenizers, loaded and saved exactly as their files define them."""

import json
import os
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from jaxmodels.checkpoints.folder import Folder, refuse_lfs_pointer
from jaxmodels.errors import JaxModelsError

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
TOKENIZER_FILES = (
    *_VOCABULARIES,
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
    "chat_template.jinja",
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
    if not folder.files & {*_VOCABULARIES}:
        raise JaxModelsError(
            f"{folder.name} has no tokenizer: expected one of {', '.join(_VOCABULARIES)}."
        )
    # Imported here because it takes seconds, and quietly because it advises installing torch.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    exact = "tokenizer.json" in folder.files
    tokenizer = _read(PreTrainedTokenizerFast if exact else AutoTokenizer, folder)
    # Where `save_tokenizer` will look: a local directory, so that it needs no network.
    tokenizer.name_or_path = str(folder.path(min(_files(folder))).parent.absolute())
    return tokenizer


def save_tokenizer(tokenizer: Any, target: Path) -> None:
    """Copy the files that `tokenizer` came from, unless it has been changed since."""
    if not hasattr(tokenizer, "save_pretrained"):
        raise JaxModelsError(
            f"Expected a transformers tokenizer, not a {type(tokenizer).__name__}."
        )
    with suppress(JaxModelsError):  # its origin may be gone
        origin = Folder.find(tokenizer.name_or_path)
        if _state(_read(type(tokenizer), origin)) == _state(tokenizer):
            return _copy(origin, _files(origin), target)
    tokenizer.save_pretrained(target)
    return None


def _files(folder: Folder) -> list[str]:
    return [f for f in folder.files if f.partition("/")[0] in TOKENIZER_FILES]


def _read(cls: Any, folder: Folder) -> Any:
    # From a copy, which drops the byte-order marks that transformers can't read.
    with TemporaryDirectory() as scratch:
        _copy(folder, [*_files(folder), *folder.files & {"config.json"}], Path(scratch))
        try:
            return cls.from_pretrained(scratch)
        except Exception as error:  # tokenizers raises plain Exceptions
            raise JaxModelsError(
                f"The tokenizer of {folder.name} can't be read: {error}"
            ) from error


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
    sides = ("padding_side", "truncation_side")
    return [rules | per_call, *(getattr(tokenizer, name) for name in settings + sides)]
