"""Letting one process at a time write to a folder. A process that is killed loses its lock.

On most disks, the system sees to that. A bucket has no locks, and nor have some shared disks, so
there the holder has a lease: a file that it keeps rewriting. Whoever sees that file stay the same
for long enough takes it over. No two machines' clocks are compared.

`lock_at(path)` gives the right kind. Both have `acquire`, `require_held` and `release`.
"""

import os
import threading
import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from uuid import uuid4

from jaxmodels.errors import JaxModelsError
from jaxmodels.locations.bucket import BucketError, BucketPath, MissingFromBucket
from jaxmodels.locations.paths import AnyPath, replacing
from jaxmodels.progress import progress_bar

RENEWAL_SECONDS = 2.0  # Google's buckets take one write a second to each file
RENEWALS_MISSED = 10  # before a holder counts as dead


class DiskLock:
    """The system's lock on a file, which exists only while it is held or after a kill."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor: int | None = None
        self._lease: Lease | None = None  # where the system has no lock to give

    def acquire(self, *, wait: bool) -> bool:
        """Returns False if a living process holds the lock, unless `wait` is set."""
        while self._descriptor is None:
            self._make_folder()
            descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                _flock(descriptor, wait)
            except BlockingIOError:
                os.close(descriptor)
                return False
            except (OSError, ImportError):
                os.close(descriptor)
                return self._acquire_lease_instead(wait)
            if self._is_current(descriptor):
                self._descriptor = descriptor
            else:  # the last holder deleted the file that we waited on
                os.close(descriptor)
        return True

    def require_held(self) -> None:
        if self._lease is not None:
            self._lease.require_held()

    def release(self) -> None:
        if self._lease is not None:
            self._lease.release()
        if self._descriptor is not None:
            with suppress(OSError):
                self.path.unlink()
            os.close(self._descriptor)
            self._descriptor = None

    def _acquire_lease_instead(self, wait: bool) -> bool:
        self.path.unlink(missing_ok=True)
        self._lease = Lease(self.path.with_name(f"{self.path.name}-lease"))
        return self._lease.acquire(wait=wait)

    def _make_folder(self) -> None:
        with suppress(FileExistsError):  # if a file is in the way, the next error says so better
            self.path.parent.mkdir(parents=True)

    def _is_current(self, descriptor: int) -> bool:
        """Whether the open file is still the one at the lock's path."""
        try:
            return os.path.samestat(os.fstat(descriptor), self.path.stat())
        except FileNotFoundError:
            return False


class Lease:
    """A file that holds its owner's token, and a count of the renewals."""

    def __init__(self, path: AnyPath) -> None:
        self.path = path
        self._token = uuid4().hex.encode()
        self._released = threading.Event()
        self._renewer: threading.Thread | None = None

    def acquire(self, *, wait: bool) -> bool:
        """Returns False if a living process holds the lock, unless `wait` is set."""
        while not self._create():
            before = self._read()
            after = None if before is None else self._wait_for_change(before)
            if after is None:  # its holder has released it
                continue
            is_holder_dead = after == before
            if is_holder_dead and self._take_over():
                break
            if not wait:
                return False
        self._renewer = threading.Thread(target=self._renew, daemon=True)
        self._renewer.start()
        return True

    def require_held(self) -> None:
        """Call it before each change that the lease protects, since a stalled holder loses it."""
        if not self._is_held():
            raise JaxModelsError(
                f"Another process took over {self.path.parent} while this one was out of reach."
            )

    def release(self) -> None:
        if self._renewer is not None:
            self._released.set()
            self._renewer.join()
            self._renewer = None
            with suppress(BucketError, OSError):  # then it runs out instead
                if self._is_held():
                    self.path.unlink()

    def _wait_for_change(self, contents: bytes) -> bytes | None:
        """What the file holds next, or `contents` if its holder is dead."""
        with progress_bar("Waiting for another writer", RENEWALS_MISSED, True, " checks") as bar:
            for _ in range(RENEWALS_MISSED):
                time.sleep(RENEWAL_SECONDS)
                latest = self._read()
                if latest != contents:
                    return latest
                bar.update()
        return contents

    def _take_over(self) -> bool:
        """Several processes may try at once. The last to write gets the lease."""
        self._write(self._token)
        time.sleep(RENEWAL_SECONDS)
        return self._is_held()

    def _renew(self) -> None:
        for renewal in count():
            if self._released.wait(RENEWAL_SECONDS):
                return
            with suppress(BucketError, OSError):  # the next one may get through
                if not self._is_held():
                    return
                self._write(b"%s %d" % (self._token, renewal))

    def _is_held(self) -> bool:
        return (self._read() or b"").startswith(self._token)

    def _create(self) -> bool:
        """Returns False if the file exists already."""
        if isinstance(self.path, BucketPath):
            return self.path.create(self._token)
        with suppress(FileExistsError), self.path.open("xb") as file:
            file.write(self._token)
            return True
        return False

    def _write(self, contents: bytes) -> None:
        with replacing(self.path) as file:
            file.write_bytes(contents)

    def _read(self) -> bytes | None:
        with suppress(FileNotFoundError, MissingFromBucket):
            return self.path.read_bytes()
        return None


def _flock(descriptor: int, wait: bool) -> None:
    import fcntl  # which Windows lacks

    fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))


Lock = DiskLock | Lease


def lock_at(path: AnyPath) -> Lock:
    return Lease(path) if isinstance(path, BucketPath) else DiskLock(path)
