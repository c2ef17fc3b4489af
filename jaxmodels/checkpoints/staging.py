"""Replacing a model's files in a folder all together, or not at all.

On a disk, a save does this while it holds the folder's lock:

1. It writes the new files to a hidden subfolder, the *stage*.
2. It moves the old files to another, the *backup*, and then the new ones into their place.
3. It deletes the backup. An error before that moves everything back.

`bucket_staging.py` does the same job for a bucket, and shares `Stage` and the markers.
"""

import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from jaxmodels.errors import JaxModelsError
from jaxmodels.locations.locks import Lock, lock_at
from jaxmodels.locations.paths import AnyPath

STAGE = ".jaxmodels-new"
BACKUP = ".jaxmodels-old"
LOCK = ".jaxmodels-saving"
# The files by which a reader knows that a folder holds a model, or an adapter. The old marker is
# moved out first and the new one in last, so no reader sees a mixture of old and new files.
MARKERS = ("config.json", "adapter_config.json")


class Stage:
    """A local directory that a save writes its new files to."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def path(self, name: str) -> Path:
        """Where to write the file `name`. Its subfolder is made if need be."""
        (self.directory / name).parent.mkdir(parents=True, exist_ok=True)
        return self.directory / name

    def files(self) -> list[Path]:
        return sorted(path for path in self.directory.rglob("*") if path.is_file())

    def flush(self) -> None:
        """Say that the files so far are whole. A bucket's stage then uploads them."""


def markers_first(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: name not in MARKERS)


@contextmanager
def saving_lock(folder: AnyPath) -> Iterator[Lock]:
    """Saves to one folder take turns."""
    lock = lock_at(folder / LOCK)
    lock.acquire(wait=True)
    try:
        yield lock
    finally:
        lock.release()


def require_same_kind(folder: AnyPath, marker: str) -> None:
    """Refuse to save a model where an adapter is, or an adapter where a model is."""
    if any((folder / other).is_file() for other in MARKERS if other != marker):
        raise JaxModelsError(
            f"{folder} would hold both a whole model and a LoRA adapter, which loaders "
            "would apply to it. Save to another folder."
        )


@contextmanager
def staged_on_disk(folder: Path, marker: str, outdated: Sequence[str]) -> Iterator[Stage]:
    """Yield an empty stage, and if all goes well move its files into `folder`.

    Files that match a pattern in `outdated` go; all others stay. Working inside `folder`, and
    not renaming it, lets it be a mount point, a link or the working directory.
    """
    stage = Stage(folder / STAGE)
    backup = folder / BACKUP
    with _removed_if_left_empty(folder), saving_lock(folder) as lock:
        if was_killed(folder):
            raise JaxModelsError(
                f"{backup} holds a model from a save that was killed. Restore or delete it first."
            )
        require_same_kind(folder, marker)
        for leftover in (stage.directory, backup):
            shutil.rmtree(leftover, ignore_errors=True)
        stage.directory.mkdir()
        try:
            yield stage
            _sync_to_disk(stage.files())
            _keep_neighbours(folder, stage.directory, outdated)
            lock.require_held()
            _swap(folder, stage.directory, backup, outdated)
        finally:
            shutil.rmtree(stage.directory, ignore_errors=True)


def remove_from_disk(folder: Path, patterns: Sequence[str]) -> None:
    """Delete the model whose marker is the first of `patterns`, and any that a kill set aside."""
    with saving_lock(folder):
        shutil.rmtree(folder / BACKUP, ignore_errors=True)
        if (folder / patterns[0]).exists():
            paths = [path for pattern in patterns for path in folder.glob(pattern)]
            for path in paths:
                path.unlink()


@contextmanager
def _removed_if_left_empty(folder: Path) -> Iterator[None]:
    existed = folder.exists()
    try:
        yield
    finally:
        if not existed:
            with suppress(OSError):
                folder.rmdir()


def was_killed(folder: Path) -> bool:
    """Whether a save died while it swapped files, after it had moved old ones away."""
    has_marker = any((folder / marker).exists() for marker in MARKERS)
    return not has_marker and any((folder / BACKUP).glob("*"))


def _sync_to_disk(files: Iterable[Path]) -> None:
    for file in files:
        with file.open("rb+") as handle:
            os.fsync(handle.fileno())


def _keep_neighbours(folder: Path, stage: Path, outdated: Sequence[str]) -> None:
    """A subfolder is swapped whole, so copy in what else the old one holds."""

    def copy_if_absent(source: str, target: str) -> None:
        if not os.path.lexists(target):
            shutil.copy2(source, target)

    for new in stage.iterdir():
        old = folder / new.name
        if new.is_dir() and old.is_dir() and new.name not in outdated:
            shutil.copytree(old, new, copy_function=copy_if_absent, dirs_exist_ok=True)


def _swap(folder: Path, stage: Path, backup: Path, outdated: Sequence[str]) -> None:
    """Move the old files to `backup` and the new ones in. An error or an interrupt undoes that."""
    new = [path.name for path in stage.iterdir()]
    old = {path.name for pattern in outdated for path in folder.glob(pattern)}
    old |= {name for name in new if os.path.lexists(folder / name)}
    moves = [(folder / name, backup / name) for name in markers_first(old)]
    moves += [(stage / name, folder / name) for name in reversed(markers_first(new))]
    backup.mkdir()
    begun = []
    try:
        for source, target in moves:
            begun.append((source, target))
            source.rename(target)
    except BaseException:
        for source, target in reversed(begun):
            if not os.path.lexists(source):  # the last move may not have happened
                target.rename(source)
        backup.rmdir()
        raise
    shutil.rmtree(backup, ignore_errors=True)
