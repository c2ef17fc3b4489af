"""Reading the files that travel with a model, such as its generation config."""

from collections.abc import Mapping
from typing import Any

from jaxmodels.checkpoints.embedding_files import read_embedding_files
from jaxmodels.checkpoints.folder import Folder, collecting
from jaxmodels.checkpoints.quantized.reading import CONFIG_KEYS
from jaxmodels.modeling.base import GENERATION_CONFIG, Model
from jaxmodels.modeling.tasks import NextToken

# These describe a file and not a model. `save` writes its own.
_ABOUT_THE_FILE = ("architectures", "dtype", "torch_dtype", "transformers_version", *CONFIG_KEYS)


def read_side_files(folder: Folder, cls: type[Model] | None, problems: list[str]) -> dict[str, Any]:
    """Those that a model of this class takes. What is wrong with them is added to `problems`."""
    files, task = {}, cls.task if cls else None
    with collecting(problems):
        generates = isinstance(task, NextToken)
        if GENERATION_CONFIG in folder.files or (generates and folder.has(GENERATION_CONFIG)):
            files[GENERATION_CONFIG] = content(folder.json(GENERATION_CONFIG))
    for name in cls.side_file_names if cls else ():
        with collecting(problems):
            if folder.has(name):
                files[name] = folder.json(name)
    with collecting(problems):
        files |= read_embedding_files(folder, has_head=task is not None)
    return files


def content(entries: Mapping[str, Any]) -> dict[str, Any]:
    """Without what varies between copies of one model, such as `_name_or_path`."""
    return {k: v for k, v in entries.items() if k not in _ABOUT_THE_FILE and not k.startswith("_")}
