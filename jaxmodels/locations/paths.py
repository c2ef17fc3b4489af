"""From what a user gives to a path, and reading or replacing one file wherever it is.

`resolve` is the only place that looks at a scheme. Code that needs a real file asks `local_file`.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from uuid import uuid4

from jaxmodels.errors import JaxModelsError
from jaxmodels.locations.bucket import EXTRAS, BucketPath
from jaxmodels.locations.cache import cached_copy

Location = str | os.PathLike[str]  # a path, or an address such as "s3://bucket/run"
AnyPath = Path | BucketPath

# One slash is enough, since `Path("s3://a")` drops the other. One letter would be a Windows drive.
_ADDRESS = re.compile(r"(?P<scheme>[a-zA-Z][a-zA-Z0-9+.-]+):[/\\]+(?P<key>.*)", re.DOTALL)


def has_scheme(location: Location) -> bool:
    return _ADDRESS.fullmatch(os.fspath(location)) is not None


def resolve(location: Location | BucketPath) -> AnyPath:
    """A path on a disk or in a bucket. Any other scheme is refused. This sends no request."""
    if isinstance(location, BucketPath):
        return location
    if not isinstance(location, str | os.PathLike):
        raise JaxModelsError(f"Expected a path, not {location!r:.60}.")
    address = _ADDRESS.fullmatch(os.fspath(location))
    if address is None:
        return Path(os.path.expanduser(location))
    return _bucket_path(address["scheme"].lower(), address["key"])


def _bucket_path(scheme: str, key: str) -> BucketPath:
    if scheme not in EXTRAS:
        advice = " Download it first." if scheme in ("http", "https") else ""
        raise JaxModelsError(
            f"{scheme}://{key:.200} can't be used: only paths, gs:// and s3:// are served.{advice}"
        )
    if not key:
        raise JaxModelsError(f"{scheme}:// needs a bucket, as in {scheme}://bucket/folder.")
    path = BucketPath(scheme, str(PurePosixPath(key.replace(os.sep, "/"))))
    path.require_client()
    return path


def local_file(location: Location | BucketPath) -> Path:
    """The file itself if it is on a disk, where it may not exist. Or else a downloaded copy."""
    path = resolve(location)
    if isinstance(path, Path):
        return path
    info = path.info()
    if info is None:
        raise JaxModelsError(f"There is no file {path}.")
    return cached_copy(path, info)


def require_writable(folder: AnyPath) -> None:
    """Check, before long work, that files can be put in this folder. It needn't exist yet."""
    if isinstance(folder, BucketPath):
        probe = folder / f".jaxmodels-probe-{uuid4().hex}"
        probe.write_bytes(b"")
        probe.unlink()
        return
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise JaxModelsError(f"{folder} can't be written to: {nearest} is a file, not a folder.")
    if not os.access(nearest, os.W_OK):
        raise JaxModelsError(f"{folder} can't be written to: {nearest} is read-only.")


def require_writable_file(file: AnyPath) -> None:
    """Check, before long work, that `replacing(file)` will succeed."""
    if isinstance(file, Path) and file.is_dir():
        raise JaxModelsError(f"{file} can't be written to: it is a folder, not a file.")
    require_writable(file.parent)


@contextmanager
def replacing(target: AnyPath) -> Iterator[Path]:
    """Yield a local path to write to. If all goes well, that file takes the place of `target`."""
    if isinstance(target, BucketPath):
        with TemporaryDirectory() as scratch:
            partial = Path(scratch, target.name)
            yield partial
            target.upload(partial)
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{os.getpid()}-{target.name}")
    try:
        yield partial
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
