"""Writing a folder of JSON files, safetensors and a tokenizer, all together or not at all."""

import json
from collections.abc import Generator, Mapping, Sequence
from contextlib import AbstractContextManager

import numpy as np

from jaxmodels.checkpoints.bucket_staging import remove_from_bucket, staged_in_bucket
from jaxmodels.checkpoints.safetensors_file import write_safetensors
from jaxmodels.checkpoints.staging import MARKERS, Stage, remove_from_disk, staged_on_disk
from jaxmodels.checkpoints.tokenizer import TOKENIZER_FILES, SavableTokenizer, save_tokenizer
from jaxmodels.errors import JaxModelsError, Json
from jaxmodels.locations.bucket import BucketError, BucketPath
from jaxmodels.locations.paths import AnyPath, Location, resolve
from jaxmodels.progress import progress_bar
from jaxmodels.sharding.axes import AnyMesh
from jaxmodels.sharding.hosts import on_first_host, spans_hosts
from jaxmodels.sharding.tensors import Tensor, row_blocks, row_reader

Shards = Mapping[str, Mapping[str, Tensor]]  # the tensors of each safetensors file, by its name


def write_folder(
    mesh: AnyMesh | None,
    folder: Location,
    small_files: Mapping[str, Json | bytes],
    shards: Shards,
    outdated: Sequence[str],
    tokenizer: "SavableTokenizer | None",
    progress: bool,
) -> None:
    """Of several hosts, all gather the weights and one writes.

    Each of `small_files` is bytes, or a value to write as JSON. Files that match `outdated` go.
    """
    path = resolve(folder)
    blocks = _row_blocks(shards, progress)
    (marker,) = (name for name in MARKERS if name in small_files)
    if tokenizer is not None:
        outdated = [*outdated, *TOKENIZER_FILES]

    def write() -> None:
        with _staged(path, marker, outdated) as stage:
            if tokenizer is not None:
                save_tokenizer(tokenizer, stage.directory)
            for name, contents in small_files.items():
                stage.path(name).write_bytes(_encoded(contents))
            for name, shard in shards.items():
                write_safetensors(stage.path(name), shard, blocks)
                stage.flush()

    def take_part() -> None:
        """Reading a block gathers it from every host, so each must read all that remain."""
        if spans_hosts(mesh):
            for _ in blocks:
                pass
        blocks.close()

    try:
        on_first_host(mesh, write, take_part)
    except (OSError, BucketError) as error:
        raise JaxModelsError(
            f"Saving to {folder} failed, and left it as it was: {error}"
        ) from error


def remove_model(folder: AnyPath, patterns: Sequence[str]) -> None:
    """Delete the files that match `patterns`, if the first, which is their marker, is there."""
    if isinstance(folder, BucketPath):
        remove_from_bucket(folder, patterns)
    else:
        remove_from_disk(folder, patterns)


def _staged(folder: AnyPath, marker: str, outdated: Sequence[str]) -> AbstractContextManager[Stage]:
    if isinstance(folder, BucketPath):
        return staged_in_bucket(folder, marker, outdated)
    return staged_on_disk(folder, marker, outdated)


def _encoded(contents: Json | bytes) -> bytes:
    if isinstance(contents, bytes):
        return contents
    return (json.dumps(contents, indent=2, sort_keys=True) + "\n").encode()


def _row_blocks(shards: Shards, progress: bool) -> Generator[np.ndarray]:
    """Each tensor in turn, as copies of some rows. Nothing of it is kept once it is through."""
    tensors = [tensor for shard in shards.values() for tensor in shard.values() if tensor.nbytes]
    total_bytes = sum(tensor.nbytes for tensor in tensors)
    with progress_bar("Saving weights", total_bytes, progress) as bar:
        for tensor in tensors:
            read = row_reader(tensor)
            bar.update(tensor.nbytes)
            for rows in row_blocks(tensor.shape or (1,)):
                yield np.array(read(rows), tensor.dtype, order="C")
            del read  # before the next tensor is read, since it may hold the whole of this one
