"""Reads the status of runs, once or again and again."""

import collections
import dataclasses
import math
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from jaxmetrics.analysis.load.folders import UNREADABLE, Folders, config_of, find_runs
from jaxmetrics.analysis.load.frames import require_pandas
from jaxmetrics.analysis.load.loading import Runs, load_runs, without_strays
from jaxmetrics.analysis.load.run import LoadedRun
from jaxmetrics.analysis.load.selection import Where, keys_under, runs_where
from jaxmetrics.analysis.status.progress import Progress, Status
from jaxmetrics.core.keys import NONFINITE, Key, is_under
from jaxmetrics.results.text import encodable
from jaxmetrics.runs.configs import StoredConfig
from jaxmetrics.runs.finding import Source
from jaxmetrics.runs.following import Follower
from jaxmetrics.runs.outcomes import FILE_NAME, StoredOutcome, read_outcome
from jaxmetrics.runs.storage import Location

if TYPE_CHECKING:
    from pandas import DataFrame

_COLUMNS = ("state", "step", "steps_per_second", "silent_seconds", "problem")


def read_status(
    runs: Runs, keys: Iterable[Key] = (), *, step: str | Sequence[str] = "step"
) -> "DataFrame":
    """Tells which runs are alive, which have ended, and which have diverged. Needs pandas.

    It reads only the runs' files, so it works from any machine that can see them, while the jobs
    are running. `jaxmetrics status` prints the same table, and can keep it up to date.

    Args:
        runs: A folder, a list of them, or a dict of them by label, as for `read_runs`. The frame
            from `read_runs` works too, but does not hold how runs ended, so `state` is `unknown`.
        keys: The keys or patterns whose newest values to show, with all that is nested under them.
        step: The column that holds the steps in other tools' logs, as for `read_runs`.

    Returns:
        A frame that is indexed by `run`, with these columns.

        - `state`: `finished`, `failed` or `interrupted`, as the run's `Reporter` ended. Until then
          it is `open`. An open run is `stalled` once it has been silent for a minute and for ten
          times the usual gap between its records, as happens when a job is killed. The state is
          `unknown` for a log with no outcome beside it, such as another tool's.
        - `step`: the step of its newest record.
        - `steps_per_second`: its speed over the last 100 reports or so. The pause before a restart
          does not count.
        - `silent_seconds`: the time since its newest record, or since it was restarted.
        - `problem`: empty, or the first finding of `diagnose`, and the first key that was
          non-finite, with the step and the place that `collect(locate=True)` found. For a failed
          run it has the exception, and if the log cannot be read, it says why.
        - The newest value of each of `keys`. It is NaN if the run has none, or has had only
          non-finite ones since. A key that is named like a column above becomes `results/<key>`.

    Raises:
        FileNotFoundError: There is no log.
        KeyError: No run has one of the keys.

    Example:
        >>> with jm.Reporter([jm.writers.Jsonl("runs/status")]) as reporter:
        ...     reporter.write({"loss": 0.5}, 10, run=0)
        ...     reporter.write({"loss": np.inf}, 10, run=1)
        >>> status = jm.read_status("runs/status", keys=["loss"])
        >>> status[["state", "step", "loss", "problem"]]  # doctest: +NORMALIZE_WHITESPACE
                   state  step  loss                         problem
        run
        seed_0  finished    10   0.5
        seed_1  finished    10   inf  loss was non-finite at step 10
    """
    pandas = require_pandas()
    given: Any = runs
    is_frame = hasattr(given, "columns")
    rows = status_of_loaded(load_runs(given)) if is_frame else Watcher(given, step).look()
    columns = {name: [getattr(row, name) for row in rows] for name in _COLUMNS}
    if None in columns["step"]:  # floats, with NaN for a run with no record, could round the rest
        columns["step"] = pandas.array(columns["step"], "Int64")
    columns["problem"] = list(map(encodable, columns["problem"]))
    for key in keys_under(keys, keys_of(rows)):
        is_taken = key.replace("results/", "") in ("run", *_COLUMNS)
        heading = encodable(f"results/{key}" if is_taken else key)
        columns[heading] = [row.values.get(key, math.nan) for row in rows]
    index = pandas.Index([encodable(row.run.name) for row in rows], name="run")
    return pandas.DataFrame(columns, index)


class Watcher:
    """Looks at folders of runs as often as asked. A run that has not changed is not read again."""

    def __init__(
        self, folders: Folders, step: str | Sequence[str], where: Where | None = None
    ) -> None:
        self._folders, self._where = folders, where or {}
        self._followers: dict[Location, Follower] = collections.defaultdict(lambda: Follower(step))
        self._progress: dict[Location, Progress] = collections.defaultdict(Progress)
        self._configs: dict[Location, tuple[Source, StoredConfig | None]] = {}

    def look(self) -> list[Status]:
        """The row of each run that is there now. One that cannot be read has that as a problem."""
        runs = runs_where(find_runs(self._folders, self._config_of), self._where)
        rows = [self._look_at(run) for run in runs]
        kept = set(map(id, without_strays([row.run for row in rows])))
        return [row for row in rows if id(row.run) in kept]

    def _look_at(self, run: LoadedRun) -> Status:
        if run.source is None:
            return Progress().status(run, None, time.time())
        log, outcome = run.source.files[0], None
        try:
            news = self._followers[log].poll(run.source)
        except UNREADABLE as error:
            run = dataclasses.replace(run, error=error)
        else:
            if news.starts_over:
                self._progress[log] = Progress()
            self._progress[log].add(news.log)
            outcome = news.outcome
        return self._progress[log].status(run, outcome, time.time())

    def _config_of(self, source: Source) -> StoredConfig | None:
        log = source.files[0]
        if log not in self._configs or self._configs[log][0] != source:
            self._configs[log] = source, config_of(source)
        return self._configs[log][1]


def status_of_loaded(runs: Sequence[LoadedRun]) -> list[Status]:
    """The rows of runs whose logs have been read already, as they were when they were read."""
    rows = []
    for run in runs:
        progress = Progress()
        progress.add(run.log, run.findings)
        try:
            outcome = run.source and _outcome_of(run.source)
        except UNREADABLE:  # the log was read, so it can be shown without its state
            outcome = None
        rows.append(progress.status(run, outcome, run.read_at))
    return rows


def keys_of(rows: Sequence[Status]) -> set[str]:
    """The keys that any of the runs has logged, even if only as NaN."""
    keys: set[str] = set().union(*(row.values for row in rows))
    skipped = {key.partition("/")[2] for key in keys if key.startswith(f"{NONFINITE}/")}
    return keys | {name for name in skipped if not any(is_under(key, name) for key in keys)}


def _outcome_of(source: Source) -> StoredOutcome | None:
    is_stored = any(entry.file.name == FILE_NAME for entry in source.listing)
    return read_outcome(source.files[0].parent) if is_stored else None
