"""Loads the runs that a user names, from folders or from a frame."""

import dataclasses
import time
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Union

from jaxmetrics.analysis.load.folders import UNREADABLE, Folders, find_runs
from jaxmetrics.analysis.load.frames import frame_of, require_pandas, runs_in_frame
from jaxmetrics.analysis.load.repeats import Repeats, without_repeats
from jaxmetrics.analysis.load.run import LoadedRun, named
from jaxmetrics.analysis.load.selection import Where, runs_where
from jaxmetrics.results.secrets import without_secrets
from jaxmetrics.runs.configs import spelt_alike
from jaxmetrics.runs.logs import NoLogError

if TYPE_CHECKING:
    from pandas import DataFrame

Runs = Union[Folders, "DataFrame", list[LoadedRun]]


def read_runs(
    root: Folders, *, step: str | Sequence[str] = "step", repeats: Repeats = "mean"
) -> "DataFrame":
    """Reads every run under a folder, even while they are being written. Needs pandas.

    A folder is one run if it has `metrics.jsonl`, or else `metrics.csv`, or else TensorBoard event
    files. In any other folder, and in a `root` with runs below it, each other `.jsonl` or `.csv`
    file is a run. Logs may be another tool's. `compare` and `plot_runs` take the frame, or any
    choice of its rows. For one run's images, histograms and texts, see `read_run`.

    Args:
        root: A folder, a log or a URL, a list of them, or a dict of them by label.
        step: The column that holds the steps in other tools' CSV and JSON Lines logs. With several
            names, each log uses the first that it has.
        repeats: What to do when a key has several values at one step. With `"mean"`, values that
            follow each other give their mean, as when several episodes end together. If the steps
            go back and repeat, the earlier values from that step on are left out, with a warning.
            `"last"` keeps the last value at every step. Counts of non-finite values are added up.

    Returns:
        A frame with a row for each run and step. The records of one step are joined into one row.
        The copies of curves that `against=` makes are left out. The columns are:

        - `run`: its path from `root`.
        - `step`, and `time` in seconds.
        - `config/<name>` for each config entry. A name like `ppo_seed_3` gives `config/seed`.
        - Each scalar key and each element of an array, with NaN for no data. A key that is named
          like one of the columns above becomes `results/<key>`. A NaN that another tool logged is
          counted under `_nonfinite/<key>`.

    Raises:
        FileNotFoundError: There is no log.
        ValueError: A log is damaged, has no step column, or is in a newer format.

    Example:
        >>> with jm.Reporter([jm.writers.Jsonl("runs/read")]) as reporter:
        ...     for seed in (0, 1):
        ...         reporter.write({"loss": 2.0 + seed}, 10, run=seed)
        >>> jm.read_runs("runs/read").drop(columns="time")
              run  step  config/seed  loss
        0  seed_0    10            0   2.0
        1  seed_1    10            1   3.0
    """
    require_pandas()
    return frame_of(load_runs(root, step=step, repeats=repeats))


def load_runs(
    runs: Runs,
    *,
    step: str | Sequence[str] = "step",
    repeats: Repeats = "mean",
    where: Where | None = None,
    keep_unreadable: bool = False,
) -> list[LoadedRun]:
    """The runs of folders or of a frame. Runs that were loaded before pass through.

    A run that cannot be read raises. With `keep_unreadable` it warns instead, as long as another
    run can be read, and stays in the list with its `error` and an empty log.
    """
    given: Any = runs
    if isinstance(given, list) and given and isinstance(given[0], LoadedRun):
        return [run for run in given if keep_unreadable or not run.error]
    if hasattr(given, "columns"):
        loaded = without_strays(runs_in_frame(given))
    else:
        found = runs_where(find_runs(given), where or {})
        loaded = without_strays(without_repeats((_read(run, step) for run in found), repeats))
    if unreadable := [run for run in loaded if run.error]:
        if not keep_unreadable or len(unreadable) == len(loaded):
            raise _error_of(unreadable[0])
        _warn_left_out("run(s) cannot be read, and are left out", unreadable)
    configs = spelt_alike([run.config for run in loaded])
    return [dataclasses.replace(run, config=x) for run, x in zip(loaded, configs, strict=True)]


def without_strays(runs: Sequence[LoadedRun]) -> list[LoadedRun]:
    """Leaves out the unreadable files that may be no logs at all, such as a table of results.

    Raises if that leaves no run.
    """
    if not runs:
        raise ValueError("There are no runs. Give at least one folder with logs, or rows of them.")
    kept: list[LoadedRun] = []
    strays: list[LoadedRun] = []
    for run in runs:
        may_be_no_log = run.source is not None and run.source.may_be_no_log
        is_stray = may_be_no_log and isinstance(run.error, NoLogError | ImportError)
        (strays if is_stray else kept).append(run)
    if all(run.error and not run.source for run in kept):  # only folders with no log are left
        raise _error_of((strays or kept)[0])
    if strays:
        _warn_left_out("file(s) cannot be read as logs, and are left out", strays)
    return kept


def cause_of(error: Exception) -> str:
    """An error's message, with no secret, and without the quotes that a `KeyError` adds."""
    return without_secrets(str(error.args[0] if isinstance(error, KeyError) else error))


def _error_of(run: LoadedRun) -> Exception:
    """Why a run cannot be read. The path in the message may hold a secret."""
    assert run.error is not None
    cause = cause_of(run.error)
    kind = next(kind for kind in (FileNotFoundError, *UNREADABLE) if isinstance(run.error, kind))
    return run.error if cause == str(run.error) else kind(cause)


def _read(run: LoadedRun, step: str | Sequence[str]) -> LoadedRun:
    if run.error or run.source is None:
        return run
    try:
        return dataclasses.replace(run, log=run.source.read(step), read_at=time.time())
    except UNREADABLE as error:
        return dataclasses.replace(run, error=error)


def _warn_left_out(what: str, runs: Sequence[LoadedRun]) -> None:
    warnings.warn(f"{len(runs):,} {what}: {named(runs)}. {_error_of(runs[0])}", stacklevel=1)
