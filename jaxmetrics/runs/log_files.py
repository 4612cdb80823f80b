"""A file that grows by a record at a time, on a disk. `buckets.uploads` has its like."""

import io
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO, Protocol

from jaxmetrics.runs import storage
from jaxmetrics.runs.buckets import parts
from jaxmetrics.runs.storage import Location


class LogFile(Protocol):
    """What the formats need of a log, wherever it lies.

    Attributes:
        location: Where the file belongs.
    """

    location: Location
    is_closed: bool

    @property
    def size(self) -> int:
        """Its length in bytes, with all that has been appended."""

    def open(self) -> BinaryIO:
        """Opens it for reading, with all that has been appended."""

    def append(self, data: bytes) -> None:
        """Adds whole records."""

    def replace(self, chunks: Iterable[bytes]) -> None:
        """Swaps in new contents, which may be read from the old ones as they are needed."""

    def attach(self, name: str, data: bytes) -> None:
        """Stores a file, named after its contents, no later than the next line of the log."""

    def flush(self) -> None:
        """Returns once the log is where it belongs."""

    def close(self) -> None:
        """Flushes, and frees whatever the log needed while it was written."""


class LocalLogFile:
    """A `LogFile` on a disk. It is opened anew for each record, as there may be thousands."""

    def __init__(self, path: Path, *, may_exist: bool) -> None:
        self.location: Location = path
        self.is_closed = False
        self._path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        found = parts.parts_of(path, storage.list_entries(path.parent)) if may_exist else []
        if any(part.start for part in found):  # it was copied from a bucket
            parts.join(parts.whole(path, found), found)

    @property
    def size(self) -> int:
        return self._path.stat().st_size if self._path.exists() else 0

    def open(self) -> BinaryIO:
        try:
            return self._path.open("rb")
        except FileNotFoundError:
            return io.BytesIO()

    def append(self, data: bytes) -> None:
        storage.append(self._path, data)

    def replace(self, chunks: Iterable[bytes]) -> None:
        storage.replace(self._path, chunks)

    def attach(self, name: str, data: bytes) -> None:
        storage.replace(self._path.parent / name, [data], tidy=False)

    def flush(self) -> None:
        pass

    def close(self) -> None:
        self.is_closed = True
