"""Noticing that a file on a disk was replaced between two reads, as by another process's save.

Take `Stamp.of(path)` before the first read, and call `require_unchanged` after the last.
"""

from pathlib import Path
from typing import NamedTuple

from jaxmodels.errors import JaxModelsError


class Stamp(NamedTuple):
    path: Path
    size_and_time: tuple[int, int] | None  # no inode, which some mounts don't keep the same

    @classmethod
    def of(cls, path: Path) -> "Stamp":
        try:
            status = path.stat()
        except FileNotFoundError:
            return cls(path, None)
        return cls(path, (status.st_size, status.st_mtime_ns))

    def require_unchanged(self) -> None:
        if Stamp.of(self.path) != self:
            raise changed_while_read(self.path)


def changed_while_read(name: object) -> JaxModelsError:
    return JaxModelsError(f"{name} was replaced while it was being read. Try again.")
