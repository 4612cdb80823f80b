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
import warnings
from collections.abc import Callable
from typing import Protocol

from jaxmetrics.results.record import Outcome, Record, RunId, run_id
from jaxmetrics.results.secrets import without_secrets
from jaxmetrics.runs import configs, resuming
from jaxmetrics.runs.buckets.outages import patiently
from jaxmetrics.runs.buckets.uploads import RemoteLogFile
from jaxmetrics.runs.folders import RunFolders, digest
from jaxmetrics.runs.formats.events import is_event_file
from jaxmetrics.runs.log_files import LocalLogFile, LogFile
from jaxmetrics.runs.outcomes import Failure
from jaxmetrics.runs.ownership import Ownership, SharedLog, end_before_first_record, ownership_of
from jaxmetrics.runs.reruns import OtherConfig
from jaxmetrics.runs.resuming import Reached, StoredFile, training_step
from jaxmetrics.runs.storage import Location, Url


class Format(Protocol):
    """What a writer needs of a module in `runs.formats`."""

    def file_name(self) -> str:
        """The name of the file that a job appends to."""

    def prepare(self, log: LogFile) -> Reached:
        """Makes a run's log ready for more records, and tells how far it reaches."""

    def files_of(self, log: LogFile) -> list[StoredFile]:
        """The files that hold the records from before a log was opened."""


@dataclasses.dataclass
class _Run:
    """One writer's part in a run, from its first record until `close`."""

    folder: Location
    ownership: Ownership
    shared: SharedLog
    earlier: Reached
    leads: bool = False  # whether it has resumed, repeated or extended the run
    added_keys: set[str] = dataclasses.field(default_factory=set)  # until then, if it has a judge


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
            self._check(known_as, record)
        is_first = known_as not in self._runs
        run = self._start(known_as, record) if is_first else self._runs[known_as]
        with run.shared.lock:
            log = run.shared.log
            if log is None or log.is_closed:  # by another writer
                log, _ = self._open(run.folder, run.shared)
            try:
                self._make_way(run, log, record, self._judges.get(known_as))
            finally:  # the record is kept even if that fails
                self._append(log, record)
            if is_first:  # so that a wrong bucket or a lack of rights shows at once
                log.flush()

    def flush(self) -> None:
        """Returns once every record is in its folder, which for a URL means uploading it."""
        self._for_each_run(lambda known_as, log: log.flush())

    def set_outcome(self, outcome: Outcome) -> None:
        """Notes how the job ended, which `close` then records beside each run's log."""
        self._outcome = outcome

    def set_error(self, kind: str, message: str) -> None:
        """Notes the exception of a job that failed, which `close` records with the outcome."""
        self._error = Failure(kind, message)

    def close(self) -> None:
        """Uploads what is left and frees the runs. Any later record counts as another job's."""
        ended_early = self._outcome in ("failed", "interrupted") and not self._runs
        self._for_each_run(self._close)
        self._judges, self._job = {}, ""
        if self._outcome and ended_early and self._resume_step is not None:
            root = self._folders.root
            end_before_first_record(root, self._resume_step, self._outcome, self._error)
        self._outcome = self._error = None

    @abc.abstractmethod
    def _append(self, log: LogFile, record: Record) -> None:
        """Adds a record to its run's log."""

    def _open(self, folder: Location, shared: SharedLog) -> tuple[LogFile, Reached]:
        """Opens a run's log anew for all its writers."""
        if shared.log is not None:
            shared.log.close()
        file = folder / self._format.file_name()
        is_text, claim = not is_event_file(file.name), ownership_of(folder).claim
        if isinstance(file, Url):
            assert claim is not None
            shared.log = RemoteLogFile(file, claim, self._upload_seconds, is_text=is_text)
        else:
            shared.log = LocalLogFile(file, may_exist=is_text)
        try:
            return shared.log, self._format.prepare(shared.log)
        except Exception:
            shared.log.close()  # which leaves no local copy behind
            raise

    def _check(self, known_as: RunId, record: Record) -> None:
        """Raises if the job is another experiment, after taking back what it has added."""
        try:
            self._judges[known_as].check(record)
        except ValueError:
            run = self._runs.get(known_as)
            if run and run.added_keys and not run.leads:
                with run.shared.lock:
                    log, _ = self._open(run.folder, run.shared)
                    resuming.withdraw(self._format.files_of(log), run.earlier, run.added_keys)
                    run.added_keys.clear()
            raise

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
        shared = ownership.logs.setdefault(type(self), SharedLog())
        with shared.lock, contextlib.ExitStack() as on_error:
            ownership.join(self, self._job, is_subfolder=folder != self._folders.root)
            on_error.callback(ownership.leave, self, None)
            log, earlier = self._open(folder, shared)
            # A writer that joins a resumed run keeps what the run has written since, unless it
            # starts over, as a notebook's cell does that is run again.
            joins = resume_step == shared.resume_step and not earlier.repeated_by(first)
            if resume_step is not None and not joins:
                if earlier.furthest > resume_step:
                    earlier = resuming.supersede_past(self._format.files_of(log), resume_step)
                shared.resume_step = resume_step
            if first.config and not other_config:
                ownership.store_config(first)
            on_error.pop_all()
        self._runs[known_as] = _Run(folder, ownership, shared, earlier)
        return self._runs[known_as]

    def _make_way(self, run: _Run, log: LogFile, record: Record, judge: OtherConfig | None) -> None:
        """Updates the rest of the run's folder for a record."""
        step, repeated = training_step(record), run.earlier.repeated_by(record)
        if not run.leads:
            is_past_the_end = step > run.earlier.furthest
            run.leads = bool(repeated) or is_past_the_end or self._resume_step is not None
            if run.leads:
                run.ownership.mark_open()
        if judge:
            judge.admit(record, run.ownership.store_config)
            if not run.leads:
                run.added_keys.update(resuming.written_keys(record))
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

    def _close(self, known_as: RunId, log: LogFile) -> None:
        run, judge = self._runs[known_as], self._judges.get(known_as)
        try:
            log.close()
            if judge and judge.late_record:
                run.ownership.store_config(judge.late_record, replaces=False)
        finally:
            if log.is_closed:  # or else its upload failed, and closing can be tried again
                del self._runs[known_as]
                outcome = None if judge and judge.refusal and not run.leads else self._outcome
                run.ownership.leave(self, outcome, self._error)

    def _for_each_run(self, action: Callable[[RunId, LogFile], None]) -> None:
        def act(known_as: RunId, shared: SharedLog) -> None:
            with shared.lock:
                assert shared.log is not None
                action(known_as, shared.log)

        with contextlib.ExitStack() as stack:  # one run's failure must not cost the others
            for known_as, run in self._runs.items():
                stack.callback(act, known_as, run.shared)
