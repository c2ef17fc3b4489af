"""A checkpoint's files: on a disk, in a bucket or on the Hugging Face Hub."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PureWindowsPath
from tempfile import TemporaryDirectory
from typing import NamedTuple

from jaxmodels.checkpoints import hub
from jaxmodels.checkpoints.bucket_staging import BucketFile, model_files
from jaxmodels.checkpoints.staging import BACKUP, MARKERS, was_killed
from jaxmodels.errors import JaxModelsError, Json, decode_json
from jaxmodels.locations.bucket import BucketPath
from jaxmodels.locations.cache import cached_copy
from jaxmodels.locations.paths import AnyPath, Location, resolve
from jaxmodels.locations.stamps import Stamp
from jaxmodels.modeling.registry import file_hint

WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


class BaseName(NamedTuple):
    """Where the model is that an adapter changes."""

    location: Json  # a text, unless the adapter's config is broken
    revision: str | None


@dataclass(frozen=True)
class Folder:
    """Lists its files at once, and downloads each only when its path is asked for.

    They all come from the model that was there when it was listed, even if a save replaces that.
    """

    name: str
    files: frozenset[str]
    root: Path | None  # None on the hub, and in a bucket
    commit: str | None = None  # on the hub
    is_on_hub: bool = True  # also if it is read from the hub's cache
    hub_failure: str | None = None  # why the cache, which may lack files, stands in for the hub
    stamps: Mapping[str, Stamp] = field(default_factory=dict)  # of the files under `root`

    @classmethod
    def find(cls, location: Location, revision: str | None = None) -> "Folder":
        """A folder on a disk wins over a model on the hub that has the same name."""
        name, path = os.fspath(location), resolve(location)
        if isinstance(path, BucketPath):
            _require_no_revision(name, revision)
            return cls._in_bucket(path)
        if name and path.is_dir():
            _require_no_revision(name, revision)
            return cls._on_disk(name, path)
        if path.is_file() or isinstance(location, os.PathLike) or name.startswith((".", "/", "~")):
            raise _not_a_folder(name, path)
        return cls._on_hub(name, revision)

    @staticmethod
    def _in_bucket(path: BucketPath) -> "Folder":
        stored = model_files(path)
        if not stored:
            raise _not_a_folder(str(path), path)
        return BucketFolder(str(path), frozenset(stored), None, is_on_hub=False, stored=stored)

    @classmethod
    def _on_disk(cls, name: str, root: Path) -> "Folder":
        if was_killed(root):
            raise JaxModelsError(
                f"A save to {name} was killed while it swapped files. "
                f"Move the files in {root / BACKUP} back into {name} to restore the old model."
            )
        paths = [*root.glob("[!.]*"), *root.glob("[!.]*/*")]
        stamps = {
            path.relative_to(root).as_posix(): Stamp.of(path) for path in paths if path.is_file()
        }
        return cls(name, frozenset(stamps), root, is_on_hub=False, stamps=stamps)

    @classmethod
    def _on_hub(cls, name: str, revision: str | None) -> "Folder":
        cached = _cached_snapshot(name, revision)
        try:
            files, commit = hub.list_files(name, revision, has_cached_copy=cached is not None)
        except JaxModelsError as error:
            if cached is None:
                raise
            folder = cls._on_disk(name, cached)
            return replace(folder, commit=cached.name, is_on_hub=True, hub_failure=str(error))
        folder = cls(name, files, None, commit)
        marker = folder.first_of(MARKERS)
        if marker is None:
            return folder
        # Asking by the revision's name records its commit, for later use without a network.
        return replace(folder, commit=hub.download(name, marker, revision).parent.name)

    def first_of(self, files: Iterable[str]) -> str | None:
        return next((file for file in files if file in self.files), None)

    def has(self, file: str) -> bool:
        """For a file that a model may do without, but that changes its results if it is there."""
        if self.is_unsure_of(file):
            raise JaxModelsError(self.doubt_about(file))
        if self.is_on_hub and file not in self.files and not self._is_known_to_lack(file):
            with suppress(JaxModelsError):  # so that the cache records that there is none
                self.path(file)
        return file in self.files

    def is_unsure_of(self, file: str) -> bool:
        """Whether the hub is out of reach, and its cache can't tell if there is such a file."""
        is_missing = self.hub_failure is not None and file not in self.files
        return is_missing and not self._is_known_to_lack(file)

    def doubt_about(self, file: str) -> str:
        return (
            f"The cache lacks {self.name}'s {file}, which would change the results if there is "
            f"one. Load it once with a network, or to do without that file, load {self.root}. "
            f"{self.hub_failure}"
        )

    def _is_known_to_lack(self, file: str) -> bool:
        return hub.is_known_to_lack(self.name, file, self.commit)

    def missing(self, problem: str) -> JaxModelsError:
        """The error for a file that isn't there, which may be only because the hub failed."""
        if self.hub_failure is None:
            return JaxModelsError(problem)
        return JaxModelsError(f"the cache has only a part of it. {self.hub_failure}")

    @property
    def is_on_disk(self) -> bool:
        """Whether all its files are at hand, so that reading them downloads nothing."""
        return self.root is not None and not self.is_on_hub

    @property
    def is_adapter(self) -> bool:
        return "adapter_config.json" in self.files

    def base_name(self) -> BaseName:
        """The base of the adapter in this folder.

        As in transformers, a whole model beside the adapter doesn't count on the hub.
        """
        has_whole_model = "config.json" in self.files and self.first_of(WEIGHT_FILES) is not None
        if has_whole_model and not self.is_on_hub:
            return BaseName(self.name, None)
        config = self.json("adapter_config.json")
        return BaseName(config.get("base_model_name_or_path"), config.get("revision"))

    def base(self) -> "Folder":
        location, revision = self.base_name()
        opening = f"{self.name} is a PEFT adapter"
        advice = "Load its base model, and then call jm.load_lora(model, adapter)."
        if not isinstance(location, str) or not location:
            raise JaxModelsError(f"{opening} that doesn't name its base model. {advice}")
        try:
            return Folder.find(location, revision)
        except JaxModelsError as error:
            raise JaxModelsError(f"{opening} for {location}. {error}\n{advice}") from None

    def path(self, file: str) -> Path:
        if self.root is None:
            return hub.download(self.name, file, self.commit)
        if file in self.stamps:
            self.stamps[file].require_unchanged()
        return self.root / file

    def address_of(self, file: str) -> str:
        """Where to find the folder of this file again: on this machine, if it is whole there."""
        return str(self.path(file).parent.absolute())

    def json(self, file: str, kind: type = dict) -> Json:
        return parse_json(file, self.path(file).read_bytes(), kind)


@dataclass(frozen=True)
class BucketFolder(Folder):
    stored: Mapping[str, BucketFile] = field(default_factory=dict)

    def path(self, file: str) -> Path:
        return cached_copy(*self.stored[file.removeprefix("./")])

    def address_of(self, file: str) -> str:
        return self.name


def _require_no_revision(name: str, revision: str | None) -> None:
    if revision is not None:
        raise JaxModelsError(f"{name} is a folder, and only hub models have a revision.")


def _not_a_folder(name: str, path: AnyPath) -> JaxModelsError:
    if not path.is_file():
        return JaxModelsError(f"There is no folder {name}.")
    hint = "GGUF isn't supported." if path.suffix == ".gguf" else file_hint(path.name)
    return JaxModelsError(
        f"{name} is a file. Pass a folder with config.json and safetensors weights.",
        advice=hint or "",
    )


def _cached_snapshot(name: str, revision: str | None) -> Path | None:
    """The folder in the hub's cache that has this model's or adapter's config, if one does."""
    for marker in MARKERS:
        path = hub.cached_file(name, marker, revision)
        if path is not None:
            return path.parent
    return None


def is_outside(file: str) -> bool:
    """Whether a path that a checkpoint's file gives leads out of its folder, on any system.

    It is judged by the name and never resolved, since the hub's cache is made of links.
    """
    path = PureWindowsPath(file)  # which splits at both kinds of slash
    return bool(path.anchor) or ".." in path.parts


@contextmanager
def local_folder(source: Location) -> Iterator[str]:
    """A name that transformers can open. One in a bucket becomes a folder of links to copies."""
    if not isinstance(resolve(source), BucketPath):
        yield os.path.expanduser(source)
        return
    folder = Folder.find(source)
    with TemporaryDirectory() as links:
        for file in folder.files:
            if "/" not in file:
                Path(links, file).symlink_to(folder.path(file).absolute())
        yield links


def refusal(name: str, problems: list[str], advice: str = "") -> JaxModelsError:
    return JaxModelsError(f"{name} can't be loaded:", problems, advice)


@contextmanager
def collecting(problems: list[str]) -> Iterator[None]:
    """Add what goes wrong within to `problems`, and go on."""
    try:
        yield
    except JaxModelsError as error:
        problems += error.problems
    except OSError as error:
        problems.append(str(error))


def parse_json(file: str, data: bytes, kind: type = dict) -> Json:
    refuse_lfs_pointer(file, data)
    try:
        entries = decode_json(data)  # from bytes, it detects byte-order marks and UTF-16
    except ValueError as error:
        raise JaxModelsError(f"{file} isn't valid JSON: {error}") from None
    if not isinstance(entries, kind):
        wanted = "object" if kind is dict else "list"
        raise JaxModelsError(f"{file} must hold a JSON {wanted}, not a {type(entries).__name__}")
    return entries


def refuse_lfs_pointer(file: str, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise JaxModelsError(f"{file} is a Git LFS pointer, not the data: run `git lfs pull`")
