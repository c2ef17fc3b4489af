"""A run's metrics or its sample completions, as a line of JSON for each record."""

import json
import time
from contextlib import suppress

from jaxmodels.errors import JsonObject
from jaxmodels.locations.bucket import BucketError, BucketPath
from jaxmodels.locations.paths import AnyPath, replacing

_SECONDS_BETWEEN_UPLOADS = 30.0


class MetricsFile:
    """On a disk, each record is appended. A bucket can't append, so it gets all now and then."""

    def __init__(self, path: AnyPath) -> None:
        self.path = path
        self._lines: list[str] = []
        self._is_behind = False  # whether the bucket lacks some of them
        self._next_upload_at = 0.0

    def records_until(self, step: int) -> list[JsonObject]:
        """What the file has up to and including this step."""
        if not self.path.is_file():
            return []
        records = []
        for line in self.path.read_bytes().splitlines():
            with suppress(ValueError, TypeError, KeyError):  # a kill may have cut a line off
                record = json.loads(line)
                if record["step"] <= step:
                    records.append(record)
        return records

    def start_with(self, records: list[JsonObject]) -> None:
        """Replace whatever the file has."""
        self._lines = [_line(record) for record in records]
        self._write_all()

    def append(self, record: JsonObject) -> None:
        if not isinstance(self.path, BucketPath):
            with self.path.open("a") as file:
                file.write(_line(record))
            return
        self._lines.append(_line(record))
        self._is_behind = True
        if time.monotonic() >= self._next_upload_at:
            with suppress(BucketError):  # no reason to stop training, and `flush` tries again
                self.flush()

    def flush(self) -> None:
        """Upload the records that a bucket still lacks."""
        if self._is_behind:
            self._write_all()

    def _write_all(self) -> None:
        self._next_upload_at = time.monotonic() + _SECONDS_BETWEEN_UPLOADS
        with replacing(self.path) as file:
            file.write_text("".join(self._lines))
        self._is_behind = False


def _line(record: JsonObject) -> str:
    return json.dumps(record) + "\n"
