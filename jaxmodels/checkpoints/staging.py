"""Replacing a model's files in a folder all together, or not at all."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from jaxmodels.errors import JaxModelsError

STAGE = ".jaxmodels-new"
BACKUP = ".jaxmodels-old"
# Of a model and of an adapter. One leaves first and arrives last, so no reader sees a mixture.
MARKERS = ("config.json", "adapter_config.json")


@contextmanager
def staged(folder: Path, outdated: Sequence[str]) -> Iterator[Path]:
    """Yield an empty directory, and if all goes well move its files into `folder`.

    Files that match a pattern in `outdated` go; all others stay. Working inside `folder`, and
    not renaming it, lets it be a mount point, a link or the working directory.
    """
    stage, backup, existed = folder / STAGE, folder / BACKUP, folder.exists()
    if was_killed(folder):
        raise JaxModelsError(
            f"{backup} holds a model from a save that was killed. Restore or delete it first."
        )
    for leftover in (stage, backup):
        shutil.rmtree(leftover, ignore_errors=True)
    stage.mkdir(parents=True)
    try:
        yield stage
        for file in stage.rglob("*"):
            if file.is_file():
                with file.open("rb+") as handle:
                    os.fsync(handle.fileno())
        _keep_neighbours(folder, stage, outdated)
        _swap(folder, stage, backup, outdated)
    finally:
        shutil.rmtree(stage, ignore_errors=True)
        if not existed:
            with suppress(OSError):
                folder.rmdir()  # succeeds only if nothing was saved


def was_killed(folder: Path) -> bool:
    """Whether a save died while it swapped files, after it had moved old ones away."""
    return any((folder / BACKUP).glob("*")) and not any((folder / n).exists() for n in MARKERS)


def _keep_neighbours(folder: Path, stage: Path, outdated: Sequence[str]) -> None:
    """A subfolder is swapped whole, so copy in what else the old one holds."""

    def copy_if_absent(source: str, target: str) -> None:
        if not os.path.lexists(target):
            shutil.copy2(source, target)

    for new in stage.iterdir():
        if new.is_dir() and (old := folder / new.name).is_dir() and new.name not in outdated:
            shutil.copytree(old, new, copy_function=copy_if_absent, dirs_exist_ok=True)


def _swap(folder: Path, stage: Path, backup: Path, outdated: Sequence[str]) -> None:
    new = sorted((path.name for path in stage.iterdir()), key=lambda name: name in MARKERS)
    old = {path.name for pattern in outdated for path in folder.glob(pattern)}
    old |= {name for name in new if os.path.lexists(folder / name)}
    moves = [(folder / name, backup / name) for name in sorted(old, key=lambda n: n not in MARKERS)]
    moves += [(stage / name, folder / name) for name in new]
    backup.mkdir()
    begun = []
    try:
        for source, target in moves:
            begun.append((source, target))
            source.rename(target)
    except BaseException:
        for source, target in reversed(begun):
            if not os.path.lexists(source):
                target.rename(source)
        backup.rmdir()
        raise
    shutil.rmtree(backup, ignore_errors=True)
