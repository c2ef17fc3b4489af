"""Local copies of files in buckets, kept as the hub's cache keeps its own.

A copy is at `<address>/<version>/<name>`, by hashes of the first two, so a file that has changed
is never mistaken for its copy. Only the newest version of each file is kept.
"""

import hashlib
import shutil
from pathlib import Path

from filelock import FileLock
from fsspec.callbacks import Callback

from jaxmodels.errors import JaxModelsError
from jaxmodels.locations.bucket import BucketPath, FileInfo
from jaxmodels.locations.home import cache_folder
from jaxmodels.locations.stamps import changed_while_read
from jaxmodels.progress import progress_bar

_SHOWN_FROM_BYTES = 2**24  # smaller files arrive before progress could be read


def cached_copy(path: BucketPath, info: FileInfo) -> Path:
    """The local copy of the version that `info` describes, downloaded first if there is none."""
    root = cache_folder() / "buckets"
    versions = root / _digest(str(path))
    copy = versions / _digest(info.version) / path.name
    if copy.is_file():
        return copy
    try:
        versions.mkdir(parents=True, exist_ok=True)
        with FileLock(versions.with_suffix(".lock")):  # processes on one machine share a download
            if not copy.is_file():
                shutil.rmtree(versions)  # older versions, and what a killed download left
                partial = versions / "partial"
                _download(path, info, partial)
                copy.parent.mkdir()
                partial.replace(copy)
    except OSError as error:
        raise JaxModelsError(
            f"{path} can't be copied to {root}: {error.strerror}. "
            "Set XDG_CACHE_HOME to another folder."
        ) from None
    return copy


def _download(path: BucketPath, info: FileInfo, target: Path) -> None:
    with progress_bar(path.name, info.size, info.size >= _SHOWN_FROM_BYTES) as bar:
        hooks = {"bar": lambda size, done, **_: bar.update(done - bar.n)}
        path.download(target, Callback(hooks=hooks))
    if path.info() != info:
        raise changed_while_read(path)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]
