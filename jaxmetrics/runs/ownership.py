"""A process's hold on a run, from its first writer's first record until its last writer closes.

The writers of one process share a run's folder, so they share its lock (on a disk) or its claim
(in a bucket), its open logs, its config file and its outcome.
"""

import contextlib
import dataclasses
import os
import threading
import warnings
import weakref
from pathlib import Path

from jaxmetrics.results.record import Outcome, Record
from jaxmetrics.runs import configs, outcomes, storage
from jaxmetrics.runs.buckets.claims import Claim
from jaxmetrics.runs.buckets.outages import patiently
from jaxmetrics.runs.locks import Lock, RunInUseError
from jaxmetrics.runs.log_files import LogFile
from jaxmetrics.runs.outcomes import Failure
from jaxmetrics.runs.reruns import OtherConfig
from jaxmetrics.runs.storage import Location


@dataclasses.dataclass
class SharedLog:
    """One of a run's logs, as all the writers of this process that write to it see it."""

    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)
    log: LogFile | None = None
    resume_step: int | None = None


class Ownership:
    """The hold on one run's folder. Get it with `ownership_of`.

    Attributes:
        claim: For a folder in a bucket, the claim that its logs must check.
    """

    def __init__(self, folder: Location) -> None:
        self.claim: Claim | None = None
        self.logs: dict[type, SharedLog] = {}  # by the class of their writers
        self._folder, self._process = folder, os.getpid()
        self._lock: Lock | None = None
        self._writers = weakref.WeakSet[object]()
        self._job = ""
        self._is_marked_open = False
        self._outcome: Outcome | None = None
        self._error: Failure | None = None
        self._judged: tuple[weakref.ref[Record], OtherConfig] | None = None
        self._changing = threading.Lock()

    def other_config(self, first: Record, changes: str) -> OtherConfig | None:
        """The judge of a job that has no `resume_step`, if its config has `changes`.

        A `Reporter`'s writers get the same first record. They share a judge, since the slower ones
        would otherwise take what the quickest has written for an earlier job's.
        """
        with self._changing:
            if self._judged and self._judged[0]() is first:
                return self._judged[1]
            if not changes:
                return None
            judge = patiently(self._folder, lambda: OtherConfig(self._folder, changes))
            self._judged = weakref.ref(first), judge
            return judge

    def join(self, writer: object, job: str, *, is_subfolder: bool) -> None:
        """Counts a writer in. The first one locks or claims the folder."""
        with self._changing:
            if not self._writers:
                self._is_marked_open, self._outcome, self._error = False, None, None
                self._job = job
                if isinstance(self._folder, Path):
                    self._unlock()  # the last writer may have been dropped without `close`
                    self._lock = Lock(self._folder, is_subfolder)
                else:
                    self.claim = Claim(self._folder)
            self._writers.add(writer)

    def check(self) -> None:
        """Raises if a newer job has taken over."""
        if self.claim:
            self.claim.check(patiently(self._folder, self.claim.list_folder))

    def store_config(self, record: Record, *, replaces: bool = True) -> None:
        """Writes a record's config. See `configs.store_config`."""
        with self._changing:
            patiently(self._folder, lambda: configs.store_config(self._folder, record, replaces))

    def mark_open(self) -> None:
        """Records that the run is being written, whatever its earlier outcome was."""
        with self._changing:
            if not self._is_marked_open:
                self._is_marked_open = True
                outcomes.store_outcome(self._folder, "open", self._job)

    def leave(self, writer: object, outcome: Outcome | None, error: Failure | None = None) -> None:
        """Counts a writer out. The last one records the newest outcome, and frees the folder."""
        if os.getpid() != self._process:  # the run is still the parent's
            return
        with self._changing:
            self._writers.discard(writer)
            if outcome:
                self._outcome, self._error = outcome, error
            if self._writers:
                return
            try:
                self._end()
            except Exception as problem:
                warnings.warn(
                    f"The log in {self._folder} is complete, but how the run ended could not be "
                    f"recorded: {problem!r}",
                    stacklevel=1,
                )
            finally:
                self._unlock()

    def end_unwritten(self, outcome: Outcome, error: Failure | None, job: str) -> None:
        """Records the end of a job that never got to write, without disturbing one that does."""
        with self._changing, contextlib.suppress(RunInUseError), contextlib.ExitStack() as held:
            if not self._writers:
                if isinstance(self._folder, Path):
                    held.callback(Lock(self._folder, is_subfolder=False).release)
                outcomes.store_outcome(self._folder, outcome, job, error)

    def _end(self) -> None:
        listing = patiently(self._folder, self.claim.list_folder) if self.claim else []
        # A late evaluation that goes well does not make a failed run a finished one.
        has_news = self._is_marked_open or self._outcome in ("failed", "interrupted")
        if has_news and (self.claim is None or self.claim.holds(listing)):
            outcomes.store_outcome(self._folder, self._outcome, self._job, self._error)
        if self.claim:
            self.claim.release(listing)

    def _unlock(self) -> None:
        if self._lock is not None:
            self._lock.release()
            self._lock = None


_by_folder: dict[Location, Ownership] = {}
if hasattr(os, "register_at_fork"):  # the parent's locks and timers are of no use to a child
    os.register_at_fork(after_in_child=_by_folder.clear)


def ownership_of(folder: Location) -> Ownership:
    """The one object for a folder, by whichever link it is reached."""
    real = folder.resolve() if isinstance(folder, Path) else folder
    return _by_folder.setdefault(real, Ownership(real))


def end_before_first_record(
    root: Location, resume_step: int, outcome: Outcome, error: Failure | None
) -> None:
    """Records the end of a resumed job, which no record has yet told which runs are its own.

    They are the run in the writer's folder, and those in its subfolders if one job wrote them all.
    That job must then be the one whose checkpoint this is.
    """
    jobs: dict[Location, str] = {}
    for folder in [root, *(storage.subfolders(root) if resume_step > 0 else [])]:
        with contextlib.suppress(ValueError):
            if stored := outcomes.read_outcome(folder):
                jobs[folder] = stored.job or folder.name
    are_ours = len(set(jobs.values())) == 1
    for folder, job in jobs.items():
        if are_ours or folder == root:
            ownership_of(folder).end_unwritten(outcome, error, job)
