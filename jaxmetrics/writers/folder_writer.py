"""What the `Jsonl`, `Csv` and `TensorBoard` writers have in common.

Each finds a run's folder, keeps other jobs out of it, and opens or resumes its log there. The
subclasses add only their format. Several writers of one process may write one log, as those of
training and of evaluation do, so they share the open log. The files themselves are the business of
`jaxmetrics.runs`.
"""

import abc
import contextlib
import dataclasses
import math
import numbers
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from jaxmetrics.results.record import Outcome, Record, RunId, run_id
from jaxmetrics.runs import configs
from jaxmetrics.runs.buckets.outages import patiently
from jaxmetrics.runs.buckets.uploads import RemoteLogFile
from jaxmetrics.runs.folders import checked_folder, run_folder
from jaxmetrics.runs.log_files import LocalLogFile, LogFile
from jaxmetrics.runs.outcomes import Failure
from jaxmetrics.runs.ownership import Ownership, ownership_of
from jaxmetrics.runs.resuming import check_resume_step, training_step
from jaxmetrics.runs.storage import Location


@dataclasses.dataclass
class _SharedLog:
    """One run's log, as all the writers of this process that write to it see it."""

    folder: Location
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)
    log: LogFile | None = None
    resume_step: int | None = None
    # The first step since the log was resumed, and each key's latest.
    first_step: int | None = None
    reached: dict[str, int] = dataclasses.field(default_factory=dict)

    def starts_over(self, record: Record) -> bool:
        """Whether a new writer's first record repeats training, as a cell that is run again."""
        step = training_step(record)
        steps = [self.reached[key] for key in record.kinds if key in self.reached]
        return any(step < reached or step == self.first_step for reached in steps)

    def note(self, record: Record) -> None:
        step = training_step(record)
        if self.first_step is None:
            self.first_step = step
        self.reached.update(dict.fromkeys(record.kinds, step))


_shared_logs: dict[tuple[Ownership, type], _SharedLog] = {}
if hasattr(os, "register_at_fork"):  # the parent's locks and timers are of no use to a child
    os.register_at_fork(after_in_child=_shared_logs.clear)


class FolderWriter(abc.ABC):
    """Finds and holds each run's folder, stores its config and outcome, and resumes its log."""

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        resume_step: int | None = None,
        upload_seconds: float = 15,
    ) -> None:
        is_number = isinstance(upload_seconds, numbers.Real)
        if not (is_number and 0 < upload_seconds < math.inf):
            raise ValueError(f"upload_seconds must be above 0, but got {upload_seconds!r}.")
        self._resume_step = check_resume_step(resume_step)
        self._folder = checked_folder(folder)
        self._upload_seconds = upload_seconds
        self._runs: dict[RunId, _SharedLog] = {}
        self._owners: dict[Location, RunId] = {}
        self._owned: dict[RunId, Ownership] = {}  # the runs written since the last `close`
        self._outcome: Outcome | None = None
        self._error: Failure | None = None

    def write(self, record: Record) -> None:
        """Appends the record to its run's file."""
        run = run_id(record.run, record.run_config)
        is_first, is_owned = run not in self._runs, run in self._owned
        shared = self._start(run, record) if is_first else self._runs[run]
        with shared.lock:
            if shared.log is None or shared.log.is_closed or run not in self._owned:
                with self._owning(run, shared.folder):
                    if shared.log is None or shared.log.is_closed:
                        shared.log = self._open(shared.folder, None, None)
            try:
                if not is_owned:
                    self._owned[run].mark_open()
            finally:  # the record is kept even if that fails
                self._append(shared.log, record)
                if shared.resume_step is not None:
                    shared.note(record)
            if is_first:  # so that a wrong bucket or a lack of rights shows at once
                shared.log.flush()

    def flush(self) -> None:
        """Returns once every record is in its folder, which for a URL means uploading it."""
        self._for_each_run(self._flush)

    def set_outcome(self, outcome: Outcome) -> None:
        """Notes how the job ended, which `close` then records beside each run's log."""
        self._outcome = outcome

    def set_error(self, kind: str, message: str) -> None:
        """Notes the exception of a job that failed, which `close` records with the outcome."""
        self._error = Failure(kind, message)

    def close(self) -> None:
        """Uploads what is left, and lets other processes write these runs."""
        self._for_each_run(self._close)
        self._outcome = self._error = None

    @abc.abstractmethod
    def _open(self, folder: Location, resume_step: int | None, first: Record | None) -> LogFile:
        """A run's log, with its records past `resume_step` superseded."""

    @abc.abstractmethod
    def _append(self, log: LogFile, record: Record) -> None:
        """Adds a record to its run's log."""

    def _log_file(self, file: Location, *, is_text: bool) -> LogFile:
        """A text log, which may exist already, or else a new event file."""
        if isinstance(file, Path):
            return LocalLogFile(file, may_exist=is_text)
        claim = ownership_of(file.parent).claim
        assert claim is not None
        return RemoteLogFile(file, claim, self._upload_seconds, is_text=is_text)

    def _start(self, run: RunId, first: Record) -> _SharedLog:
        folder = run_folder(self._folder, run)
        configs.check_same_run(folder, self._owners.setdefault(folder, run), run)
        patiently(folder, lambda: configs.checked_config(folder, first))
        ownership = ownership_of(folder)
        shared = _shared_logs.setdefault((ownership, type(self)), _SharedLog(folder))
        with shared.lock:
            resume_step = self._resume_step
            # A writer that joins a resumed run must not supersede what the run has written since.
            joins = resume_step is not None and resume_step == shared.resume_step
            if joins and not shared.starts_over(first):
                resume_step = None
            if shared.log is not None:
                shared.log.close()
            with self._owning(run, folder):
                shared.log = self._open(folder, resume_step, None if joins else first)
                shared.folder = folder
                if resume_step is not None:
                    shared.resume_step, shared.first_step, shared.reached = resume_step, None, {}
                if first.config:
                    ownership.store_config(first)
        self._runs[run] = shared
        return shared

    @contextlib.contextmanager
    def _owning(self, run: RunId, folder: Location) -> Iterator[None]:
        """Holds a run from here until `close`, unless it turns out that it cannot be written."""
        if run in self._owned:
            yield
            return
        ownership = ownership_of(folder)
        ownership.join(self, is_subfolder=folder != self._folder)
        try:
            yield
        except Exception:
            ownership.leave(self, None)
            raise
        self._owned[run] = ownership

    def _flush(self, run: RunId, log: LogFile) -> None:
        log.flush()

    def _close(self, run: RunId, log: LogFile) -> None:
        try:
            log.close()
        finally:
            if log.is_closed:  # or else its upload failed, and closing can be tried again
                self._owned.pop(run).leave(self, self._outcome, self._error)

    def _for_each_run(self, action: Callable[[RunId, LogFile], None]) -> None:
        def act(run: RunId) -> None:
            with (shared := self._runs[run]).lock:
                assert shared.log is not None
                action(run, shared.log)

        with contextlib.ExitStack() as stack:  # one run's failure must not cost the others
            for run in list(self._owned):
                stack.callback(act, run)
