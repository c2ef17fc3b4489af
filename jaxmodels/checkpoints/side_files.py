"""Reading the files that travel with a model, such as its generation config."""

from collections.abc import Mapping

from jaxmodels.checkpoints.embedding_files import read_embedding_files
from jaxmodels.checkpoints.folder import Folder, collecting
from jaxmodels.checkpoints.quantized.reading import CONFIG_KEYS
from jaxmodels.errors import Json, JsonObject
from jaxmodels.modeling.base import GENERATION_CONFIG, Model
from jaxmodels.modeling.encoder_decoder import TargetTokens
from jaxmodels.modeling.side_files import SideFile
from jaxmodels.modeling.tasks import NextToken

# These describe a file and not a model. `save` writes its own.
_ABOUT_THE_FILE = ("architectures", "dtype", "torch_dtype", "transformers_version", *CONFIG_KEYS)
# How a composite checkpoint's towers take their inputs.
_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)


def read_side_files(
    folder: Folder, cls: type[Model] | None, problems: list[str]
) -> dict[str, SideFile]:
    """Those that a model of this class takes. What is wrong with them is added to `problems`."""
    task = None if cls is None else cls.task
    family_files = () if cls is None else cls.side_file_names
    files = {}
    with collecting(problems):
        # `has` refuses a cache that may have missed the file, which matters only for generating.
        if GENERATION_CONFIG in folder.files or (
            isinstance(task, NextToken | TargetTokens) and folder.has(GENERATION_CONFIG)
        ):
            files[GENERATION_CONFIG] = content(folder.json(GENERATION_CONFIG))
    for name in family_files:
        with collecting(problems):
            if folder.has(name):
                files[name] = folder.json(name)
    with collecting(problems):
        files |= read_embedding_files(folder, has_head=task is not None)
    return files


def read_processor_files(folder: Folder, problems: list[str]) -> dict[str, SideFile]:
    """For a model that doesn't run the towers, and keeps these only so that a save has them."""
    files = {}
    for name in _PROCESSOR_FILES:
        with collecting(problems):
            if name in folder.files:
                files[name] = folder.path(name).read_bytes()
    return files


def content(entries: Mapping[str, Json]) -> JsonObject:
    """A config's entries, without those that vary between copies, such as `_name_or_path`."""
    return {
        key: value
        for key, value in entries.items()
        if key not in _ABOUT_THE_FILE and not key.startswith("_")
    }
