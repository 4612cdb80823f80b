"""Decides which of two jobs writes a run in a bucket.

There a killed job looks like a quiet one, so the newer job always takes over. It puts an empty
file into the run's folder, with a number above any that is there, and only then reads the log.
Every upload lists the folder before and after it writes. So either the older job sees the newer
claim and raises, or the newer job finds what the older has uploaded.
"""

import contextlib
import re
import threading
import uuid
from collections.abc import Iterable

from jaxmetrics.runs import storage
from jaxmetrics.runs.buckets.outages import patiently
from jaxmetrics.runs.buckets.stores import UnsafeBucketError, Url
from jaxmetrics.runs.locks import RunInUseError
from jaxmetrics.runs.storage import Entry, Location

_NAME = re.compile(r"\.metrics\.writer\.([0-9]{9})\.[0-9a-f]+")


class Claim:
    """This process's claim to a run's folder in a bucket.

    Attributes:
        took_over: Whether another job had claimed the folder and not released it.
        is_late: Whether the claim could not be stored at first, so that an upload had to do it.
    """

    def __init__(self, folder: Url) -> None:
        self.took_over, self.is_late = False, True
        self._folder, self._token = folder, uuid.uuid4().hex
        self._file: Location | None = None
        self._taking = threading.Lock()
        try:
            patiently(folder, self._take)
            self.is_late = False
        except UnsafeBucketError:
            raise
        except Exception:  # the first upload raises it, with the record kept
            pass

    def list_folder(self) -> list[Entry]:
        """The folder's listing, to be passed to `check`."""
        self._take()
        return storage.list_entries(self._folder)

    def holds(self, listing: Iterable[Entry]) -> bool:
        """Whether this is the newest claim in a listing."""
        return self._file in _claims(listing)[-1:]

    def check(self, listing: Iterable[Entry]) -> None:
        """Raises `RunInUseError` unless this is the newest claim in a listing."""
        if not self.holds(listing):
            raise RunInUseError(
                f"Another job has taken over the run in {self._folder}, or that folder was "
                "deleted. Give each job its own folder or run=."
            )

    def release(self, listing: Iterable[Entry]) -> None:
        """Deletes this claim, and first the older ones, so that none becomes the newest again."""
        claims = _claims(listing)
        if self._file not in claims:  # a newer job has ended, and the numbers have started over
            return
        with contextlib.suppress(OSError):  # a claim that stays is harmless, as after a kill
            for file in claims[: claims.index(self._file) + 1]:
                file.unlink(missing_ok=True)

    def _take(self) -> None:
        with self._taking:
            if self._file is None:
                others = _claims(storage.list_entries(self._folder))
                number = int(others[-1].name.split(".")[3]) + 1 if others else 1
                file = self._folder / f".metrics.writer.{number:09}.{self._token}"
                storage.replace(file, [])
                self._file, self.took_over = file, bool(others)


def _claims(listing: Iterable[Entry]) -> list[Location]:
    return [entry.file for entry in listing if _NAME.fullmatch(entry.file.name)]
