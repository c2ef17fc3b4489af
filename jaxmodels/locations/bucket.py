"""A path in a bucket, and the few requests that we make of one. fsspec sends them.

Get a `BucketPath` from `paths.resolve`. A request that fails raises a `BucketError`.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import fsspec
from fsspec.callbacks import Callback

from jaxmodels.errors import JaxModelsError, JsonObject

# For each scheme that we serve, the extra that installs its client.
EXTRAS = {"gs": "gcs", "s3": "s3"}


class BucketError(JaxModelsError):
    """A request failed: for want of credentials, a network or a file, for example."""


class MissingFromBucket(BucketError):
    """There is no such file, or no such bucket."""


class FileInfo(NamedTuple):
    size: int
    version: str  # changes whenever the contents do


@dataclass(frozen=True)
class BucketPath:
    """A file or a folder in a bucket, with methods named as in `pathlib`. Writes are atomic.

    It is no `os.PathLike`, so code that expects a disk fails, and never makes a folder `gs:`.
    Only fsspec's calls for single files are used, since the others read `[1]` as a pattern.
    """

    scheme: str
    key: str  # the bucket's name, and then the path within it

    def __str__(self) -> str:
        return f"{self.scheme}://{self.key}"

    def __truediv__(self, name: str) -> "BucketPath":
        return replace(self, key=str(PurePosixPath(self.key, name)))

    @property
    def name(self) -> str:
        return PurePosixPath(self.key).name

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.key).suffix

    @property
    def parent(self) -> "BucketPath":
        return replace(self, key=self.key.rpartition("/")[0] or self.key)

    def require_client(self) -> None:
        try:
            fsspec.get_filesystem_class(self.scheme)
        except ImportError:
            raise JaxModelsError(
                f"{self} is in a bucket, and the client for {self.scheme}:// isn't installed. "
                f'In a checkout of jaxmodels, run: pip install ".[{EXTRAS[self.scheme]}]"'
            ) from None

    def info(self) -> FileInfo | None:
        """None if there is no such file."""
        with self._client("read") as client, suppress(FileNotFoundError):
            entry = client.info(str(self))
            if entry["type"] == "file":
                return _file_info(entry)
        return None

    def is_file(self) -> bool:
        return self.info() is not None

    def exists(self) -> bool:
        return self.is_file() or bool(self.files())

    def files(self, depth: int | None = None) -> dict[str, FileInfo]:
        """The files in this folder, down to `depth` levels, by their paths from it."""
        entries: list[JsonObject] = []
        with self._client("listed") as client, suppress(FileNotFoundError):
            entries = client.ls(str(self), detail=True)
        files = {}
        for entry in entries:
            name = entry["name"].partition(f"{self.key}/")[2]
            if not name.strip("/"):  # the empty object by which web consoles mark a folder
                continue
            if entry["type"] == "file":
                files[name] = _file_info(entry)
            elif depth != 1:
                name = name.rstrip("/")
                remaining_depth = None if depth is None else depth - 1
                for path, info in (self / name).files(remaining_depth).items():
                    files[f"{name}/{path}"] = info
        return files

    def read_bytes(self) -> bytes:
        with self._client("read") as client:
            return client.cat_file(str(self))

    def write_bytes(self, data: bytes) -> None:
        with self._client("written") as client:
            client.pipe_file(str(self), data)

    def create(self, data: bytes) -> bool:
        """Write the file and return True, unless it exists. Of several processes, one succeeds."""
        if self.is_file():  # some imitations of these services ignore the condition below
            return False
        try:
            with self._client("written") as client:
                client.pipe_file(str(self), data, mode="create")
        except BucketError as error:  # servers differ in how they say that it exists
            if isinstance(error.__cause__, FileExistsError) or self.is_file():
                return False
            raise
        return True

    def download(self, target: Path, progress: Callback | None = None) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        with self._client("downloaded") as client:
            client.get_file(str(self), str(target), callback=progress or Callback())

    def upload(self, source: Path) -> None:
        with self._client("written") as client:
            client.put_file(str(source), str(self))

    def copy_from(self, source: "BucketPath") -> None:
        """Copy within the service, so that nothing is downloaded."""
        with self._client("written") as client:
            client.cp_file(str(source), str(self))

    def unlink(self) -> None:
        """Delete the file, if it exists."""
        with self._client("deleted") as client, suppress(FileNotFoundError):
            client.rm_file(str(self))

    def remove_folder(self) -> None:
        for name in self.files():
            (self / name).unlink()

    @contextmanager
    def _client(self, action: str) -> Iterator[fsspec.AbstractFileSystem]:
        """If a request in the block fails, the error says that this path can't be `action`."""
        try:
            # Other processes write there too, so a remembered listing would mislead.
            yield fsspec.filesystem(self.scheme, use_listings_cache=False)
        except Exception as error:  # each client has its own kinds, with no common base
            kind = MissingFromBucket if isinstance(error, FileNotFoundError) else BucketError
            raise kind(f"{self} can't be {action}: {self._reason_for(error)}.") from error

    def _reason_for(self, error: Exception) -> str:
        first_line = str(error).strip().partition("\n")[0]
        reason = first_line.rstrip(".") or type(error).__name__
        if isinstance(error, PermissionError):  # which may say no more than "Forbidden"
            return f"{reason}. Check your credentials, and their rights in that bucket"
        if isinstance(error, FileNotFoundError) and self.key in reason:
            return "it doesn't exist"
        return reason


def _file_info(entry: JsonObject) -> FileInfo:
    # S3 gives an ETag and Google a generation. Imitations of them may give only a time.
    version = entry.get("ETag") or entry.get("generation") or entry.get("created")
    if isinstance(version, datetime):
        version = version.timestamp()
    return FileInfo(int(entry["size"]), str(version))
