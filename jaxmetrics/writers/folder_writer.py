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
import warnings
from collections.abc import Callable, Iterator
from typing import Protocol

from jaxmetrics.results.record import Outcome, Record, RunId, run_id
from jaxmetrics.results.secrets import without_secrets
from jaxmetrics.runs import configs, resuming
from jaxmetrics.runs.buckets.outages import patiently
from jaxmetrics.runs.buckets.uploads import RemoteLogFile
from jaxmetrics.runs.folders import RunFolders, digest
from jaxmetrics.runs.log_files import LocalLogFile, LogFile, Opener
from jaxmetrics.runs.outcomes import Failure
from jaxmetrics.runs.ownership import Ownership, end_before_first_record, ownership_of
from jaxmetrics.runs.reruns import OtherConfig
from jaxmetrics.runs.resuming import Reached, StoredFile, training_step
from jaxmetrics.runs.storage import Location, Url


class Format(Protocol):
    """What a writer needs of a module in `runs.formats`."""

    def open_log(self, folder: Location, opener: Opener) -> tuple[LogFile, Reached]:
        """A run's log, ready for more records, and how far it reaches."""

    def files_of(self, log: LogFile) -> list[StoredFile]:
        """The files that hold the records from before a log was opened."""


@dataclasses.dataclass
class _SharedLog:
    """One run's log, as all the writers of this process that write to it see it."""

    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)
    log: LogFile | None = None
    resume_step: int | None = None


@dataclasses.dataclass
class _Run:
    """One writer's part in a run."""

    folder: Location
    ownership: Ownership
    shared: _SharedLog
    other_config: OtherConfig | None
    earlier: Reached = dataclasses.field(default_factory=lambda: Reached([]))
    is_owned: bool = False  # from a record until `close`
    leads: bool = False  # whether it has resumed, repeated or extended the run since then


_shared_logs: dict[tuple[Ownership, type], _SharedLog] = {}
if hasattr(os, "register_at_fork"):  # the parent's locks and timers are of no use to a child
    os.register_at_fork(after_in_child=_shared_logs.clear)


class FolderWriter(abc.ABC):
    """Finds and holds each run's folder, stores its config and outcome, and resumes its log."""

    _format: Format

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
        self._resume_step = resuming.check_resume_step(resume_step)
        self._folders = RunFolders(folder)
        self._upload_seconds = upload_seconds
        self._runs: dict[RunId, _Run] = {}
        self._judges: dict[RunId, OtherConfig] = {}
        self._job = ""
        self._outcome: Outcome | None = None
        self._error: Failure | None = None
        self._has_told_of_repeats = False

    def write(self, record: Record) -> None:
        """Appends the record to its run's file."""
        known_as = run_id(record.run, record.run_config)
        if known_as in self._judges:
            self._judges[known_as].check(record)
        is_first = known_as not in self._runs
        run = self._start(known_as, record) if is_first else self._runs[known_as]
        with run.shared.lock:
            log = run.shared.log
            if log is None or log.is_closed or not run.is_owned:
                log = self._reopen(run)
            try:
                self._make_way(run, log, record)
            finally:  # the record is kept even if that fails
                self._append(log, record)
            if is_first:  # so that a wrong bucket or a lack of rights shows at once
                log.flush()

    def flush(self) -> None:
        """Returns once every record is in its folder, which for a URL means uploading it."""
        self._for_each_run(lambda run, log: log.flush())

    def set_outcome(self, outcome: Outcome) -> None:
        """Notes how the job ended, which `close` then records beside each run's log."""
        self._outcome = outcome

    def set_error(self, kind: str, message: str) -> None:
        """Notes the exception of a job that failed, which `close` records with the outcome."""
        self._error = Failure(kind, message)

    def close(self) -> None:
        """Uploads what is left, and lets other processes write these runs."""
        self._for_each_run(self._close)
        ended_badly = self._outcome in ("failed", "interrupted")
        if self._outcome and ended_badly and self._resume_step is not None and not self._runs:
            root = self._folders.root
            end_before_first_record(root, self._resume_step, self._outcome, self._error)
        self._outcome = self._error = None

    @abc.abstractmethod
    def _append(self, log: LogFile, record: Record) -> None:
        """Adds a record to its run's log."""

    def _log_file(self, file: Location, *, is_text: bool) -> LogFile:
        if not isinstance(file, Url):
            return LocalLogFile(file, may_exist=is_text)
        claim = ownership_of(file.parent).claim
        assert claim is not None
        return RemoteLogFile(file, claim, self._upload_seconds, is_text=is_text)

    def _start(self, known_as: RunId, first: Record) -> _Run:
        # The writers of one Reporter get the same first record, and so the same name for the job.
        self._job = self._job or digest(f"{os.getpid()} {first.time}")
        folder = self._folders.of(known_as)
        ownership, resume_step = ownership_of(folder), self._resume_step
        changes = patiently(folder, lambda: configs.changes_by(folder, first))
        other_config = ownership.other_config(first, changes) if resume_step is None else None
        if other_config:  # before the claim, which would stop a job that is writing the run
            self._judges[known_as] = other_config
            other_config.check(first)
        shared = _shared_logs.setdefault((ownership, type(self)), _SharedLog())
        run = _Run(folder, ownership, shared, other_config)
        with shared.lock:
            if shared.log is not None:
                shared.log.close()
            with self._owning(run):
                shared.log, run.earlier = self._format.open_log(folder, self._log_file)
                # A writer that joins a resumed run keeps what the run has written since, unless it
                # starts over, as a notebook's cell does that is run again.
                joins = resume_step == shared.resume_step and not run.earlier.repeated_by(first)
                if resume_step is not None and not joins:
                    if run.earlier.furthest > resume_step:
                        files = self._format.files_of(shared.log)
                        run.earlier = resuming.supersede_past(files, resume_step)
                    shared.resume_step = resume_step
                if first.config and not other_config:
                    ownership.store_config(first)
        self._runs[known_as] = run
        return run

    def _reopen(self, run: _Run) -> LogFile:
        """The log, after this writer or another one has closed it."""
        with self._owning(run):
            if run.shared.log is None or run.shared.log.is_closed:
                run.shared.log, _ = self._format.open_log(run.folder, self._log_file)
            return run.shared.log

    def _make_way(self, run: _Run, log: LogFile, record: Record) -> None:
        """Updates the rest of the run's folder for a record."""
        step, repeated = training_step(record), run.earlier.repeated_by(record)
        if not run.leads:
            is_past_the_end = step > run.earlier.furthest
            run.leads = bool(repeated) or is_past_the_end or self._resume_step is not None
            if run.leads:
                run.ownership.mark_open()
        if run.other_config:
            run.other_config.admit(record, run.ownership.store_config)
        if repeated:
            run.ownership.check()
            resuming.supersede_repeated(self._format.files_of(log), run.earlier, record)
            is_expected = self._resume_step is not None and step >= self._resume_step
            if not (is_expected or self._has_told_of_repeats):
                self._has_told_of_repeats = True
                warnings.warn(
                    f"{without_secrets(str(run.folder))} already has {min(repeated)!r} from step "
                    f"{step} on. This job's values take the place of such earlier ones, "
                    "which move to the files with 'superseded' in their names.",
                    stacklevel=1,
                )

    @contextlib.contextmanager
    def _owning(self, run: _Run) -> Iterator[None]:
        """Holds a run from here until `close`, unless it turns out that it cannot be written."""
        if not run.is_owned:
            run.ownership.join(self, self._job, is_subfolder=run.folder != self._folders.root)
        try:
            yield
        except Exception:
            if not run.is_owned:
                run.ownership.leave(self, None)
            raise
        run.is_owned = True

    def _close(self, run: _Run, log: LogFile) -> None:
        judge = run.other_config
        try:
            log.close()
            if judge and judge.late_record:
                run.ownership.store_config(judge.late_record, replaces=False)
        finally:
            if log.is_closed:  # or else its upload failed, and closing can be tried again
                outcome = None if judge and judge.refusal and not run.leads else self._outcome
                run.is_owned = run.leads = False
                run.ownership.leave(self, outcome, self._error)

    def _for_each_run(self, action: Callable[[_Run, LogFile], None]) -> None:
        def act(run: _Run) -> None:
            with run.shared.lock:
                assert run.shared.log is not None
                action(run, run.shared.log)

        with contextlib.ExitStack() as stack:  # one run's failure must not cost the others
            for run in self._runs.values():
                if run.is_owned:
                    stack.callback(act, run)
