"""Replacing a model's files in a bucket all together, though a bucket can rename nothing.

1. The new files are uploaded to a hidden folder. Meanwhile, readers get the old model.
2. One small file, the commit, records them. From then on, `model_files` gives the new model.
3. They are copied into place. The marker, such as config.json, is deleted first and copied last,
   so other programs find no mixture of old and new files.
4. The commit is deleted, and then the hidden folder.

Whoever saves next finishes a commit that a killed process left.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from uuid import uuid4

from jaxmodels.checkpoints.staging import (
    MARKERS,
    STAGE,
    Stage,
    markers_first,
    require_same_kind,
    saving_lock,
)
from jaxmodels.errors import JaxModelsError
from jaxmodels.locations.bucket import BucketError, BucketPath, FileInfo
from jaxmodels.locations.locks import Lock
from jaxmodels.locations.stamps import changed_while_read

COMMIT = ".jaxmodels-commit.json"
FORMAT_VERSION = 1


class BucketFile(NamedTuple):
    path: BucketPath
    info: FileInfo


@dataclass(frozen=True)
class Commit:
    """A save whose files are all uploaded, but perhaps not yet in place."""

    stage: str  # the hidden folder, as a path from the model's
    added: list[str]
    removed: list[str]

    @classmethod
    def read(cls, folder: BucketPath) -> "Commit | None":
        if not (folder / COMMIT).is_file():
            return None
        entries = json.loads((folder / COMMIT).read_bytes())
        if entries.pop("format") != FORMAT_VERSION:
            raise JaxModelsError(f"{folder} was being saved by a newer jaxmodels: upgrade.")
        return cls(**entries)

    def staged_files(self, folder: BucketPath) -> dict[str, BucketFile]:
        """The files in the hidden folder, by name. Raises unless they are all still there."""
        stage = folder / self.stage
        files = {name: BucketFile(stage / name, info) for name, info in stage.files().items()}
        if files.keys() == set(self.added):
            return files
        if Commit.read(folder) != self:  # that save has ended meanwhile
            raise changed_while_read(folder)
        raise JaxModelsError(
            f"A save to {folder} was killed, and some of its files in {STAGE} have been deleted "
            f"since. Delete {folder / COMMIT} too."
        )

    def write(self, folder: BucketPath) -> None:
        entries = {"format": FORMAT_VERSION} | asdict(self)
        (folder / COMMIT).write_bytes(json.dumps(entries).encode())


def model_files(folder: BucketPath) -> dict[str, BucketFile]:
    """The folder's files, two levels deep, as they will be once any commit has been finished."""
    listed = folder.files(depth=2)
    files = {
        name: BucketFile(folder / name, info)
        for name, info in listed.items()
        if not name.startswith(".")
    }
    commit = Commit.read(folder)
    if commit is None:
        if COMMIT in listed:  # a save ended meanwhile, so the listing is of no one model
            return model_files(folder)
        return files
    kept = {name: file for name, file in files.items() if name not in commit.removed}
    return kept | commit.staged_files(folder)


class BucketStage(Stage):
    """Files leave the disk as soon as they are whole, so it needs room for only one shard."""

    def __init__(self, directory: Path, target: BucketPath) -> None:
        super().__init__(directory)
        self.target = target
        self.uploaded: list[str] = []

    def flush(self) -> None:
        for file in self.files():
            name = file.relative_to(self.directory).as_posix()
            (self.target / name).upload(file)
            self.uploaded.append(name)
            file.unlink()


@contextmanager
def staged_in_bucket(folder: BucketPath, marker: str, outdated: Sequence[str]) -> Iterator[Stage]:
    """Yield an empty stage, and if all goes well commit its files, as `staged_on_disk` does."""
    hidden = f"{STAGE}/{uuid4().hex}"
    with saving_lock(folder) as lock, TemporaryDirectory() as scratch:
        _finish_earlier_save(folder, lock)
        require_same_kind(folder, marker)
        stage = BucketStage(Path(scratch), folder / hidden)
        try:
            yield stage
            stage.flush()
            removed = [name for name in _matching(folder, outdated) if name not in stage.uploaded]
            lock.require_held()
        except BaseException:
            with suppress(BucketError):  # or else the next save clears it away
                stage.target.remove_folder()
            raise
        commit = Commit(hidden, stage.uploaded, removed)
        commit.write(folder)
        try:
            _move_into_place(folder, commit, lock)
        except BucketError as error:
            raise JaxModelsError(
                f"{error}\nThe new model is whole, and jm.load opens it. Other programs will once "
                f"a save to {folder} has succeeded."
            ) from error


def remove_from_bucket(folder: BucketPath, patterns: Sequence[str]) -> None:
    """As `remove_from_disk`."""
    with saving_lock(folder) as lock:
        _finish_earlier_save(folder, lock)
        if (folder / patterns[0]).is_file():
            for name in markers_first(_matching(folder, patterns)):
                (folder / name).unlink()


def _finish_earlier_save(folder: BucketPath, lock: Lock) -> None:
    commit = Commit.read(folder)
    if commit is not None:
        commit.staged_files(folder)  # raises unless all are there, before anything is deleted
        _move_into_place(folder, commit, lock)
    (folder / STAGE).remove_folder()


def _matching(folder: BucketPath, patterns: Sequence[str]) -> list[str]:
    """The names of the files that match a pattern, or are in a subfolder that does."""
    return [
        name
        for name in folder.files(depth=2)
        if any(fnmatchcase(name.partition("/")[0], pattern) for pattern in patterns)
    ]


def _move_into_place(folder: BucketPath, commit: Commit, lock: Lock) -> None:
    """Steps 3 and 4. They can be repeated, so the next save can finish for a killed one."""
    markers = [name for name in commit.added if name in MARKERS]
    others = [name for name in commit.added if name not in MARKERS]
    for name in markers + commit.removed:
        lock.require_held()
        (folder / name).unlink()
    for name in others + markers:
        lock.require_held()
        (folder / name).copy_from(folder / commit.stage / name)
    lock.require_held()
    (folder / COMMIT).unlink()
    (folder / commit.stage).remove_folder()
