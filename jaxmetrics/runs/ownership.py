"""A process's hold on a run, from its first writer's first record until its last writer closes.

The writers of one process share a run's folder, so they share its lock (on a disk) or its claim
(in a bucket), its config file and its outcome.
"""

import os
import threading
import warnings
import weakref
from pathlib import Path

from jaxmetrics.results.record import Outcome, Record
from jaxmetrics.runs import configs, outcomes
from jaxmetrics.runs.buckets.claims import Claim
from jaxmetrics.runs.buckets.outages import patiently
from jaxmetrics.runs.locks import Lock
from jaxmetrics.runs.outcomes import Failure
from jaxmetrics.runs.storage import Location


class Ownership:
    """The hold on one run's folder. Get it with `ownership_of`.

    Attributes:
        claim: For a folder in a bucket, the claim that its logs must check.
    """

    def __init__(self, folder: Location) -> None:
        self.claim: Claim | None = None
        self._folder, self._process = folder, os.getpid()
        self._lock: Lock | None = None
        self._writers = weakref.WeakSet[object]()
        self._is_marked_open = False
        self._outcome: Outcome | None = None
        self._changing = threading.Lock()

    def join(self, writer: object, *, is_subfolder: bool) -> None:
        """Counts a writer in. The first one locks or claims the folder."""
        with self._changing:
            if not self._writers:
                self._is_marked_open, self._outcome = False, None
                if isinstance(self._folder, Path):
                    self._unlock()  # the last writer may have been dropped without `close`
                    self._lock = Lock(self._folder, is_subfolder)
                else:
                    self.claim = Claim(self._folder)
            self._writers.add(writer)

    def store_config(self, record: Record) -> None:
        """Writes the config of the run's first record."""
        with self._changing:
            patiently(self._folder, lambda: configs.store_config(self._folder, record))

    def mark_open(self) -> None:
        """Records that the run is being written, whatever its earlier outcome was."""
        with self._changing:
            if not self._is_marked_open:
                self._is_marked_open = True
                patiently(self._folder, lambda: outcomes.store_outcome(self._folder, "open", ""))

    def leave(self, writer: object, outcome: Outcome | None, error: Failure | None = None) -> None:
        """Counts a writer out. The last one records the newest outcome, and frees the folder."""
        if os.getpid() != self._process:  # the run is still the parent's
            return
        with self._changing:
            self._writers.discard(writer)
            self._outcome = outcome or self._outcome
            self._error = error
            if self._writers:
                return
            try:
                patiently(self._folder, self._end)
            except Exception as problem:
                warnings.warn(
                    f"The log in {self._folder} is complete, but how the run ended could not be "
                    f"recorded: {problem!r}",
                    stacklevel=1,
                )
            finally:
                self._unlock()

    def _end(self) -> None:
        listing = self.claim.list_folder() if self.claim else []
        if self._is_marked_open and (self.claim is None or self.claim.holds(listing)):
            outcomes.store_outcome(self._folder, self._outcome, "", self._error)
        if self.claim:
            self.claim.release(listing)

    def _unlock(self) -> None:
        if self._lock is not None:
            self._lock.release()
            self._lock = None


_by_folder: dict[Location, Ownership] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_by_folder.clear)


def ownership_of(folder: Location) -> Ownership:
    """The one object for a folder, by whichever link it is reached."""
    real = folder.resolve() if isinstance(folder, Path) else folder
    return _by_folder.setdefault(real, Ownership(real))
