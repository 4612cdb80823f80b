"""Turns runs into a pandas frame, and a frame that the user may have changed back into runs."""

import collections
import re
import warnings
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxmetrics._extras import require
from jaxmetrics.analysis.load.folders import experiment_of, unseeded_apart, with_safe_names
from jaxmetrics.analysis.load.run import LoadedRun, hashable, named
from jaxmetrics.results.layers import in_number_order
from jaxmetrics.results.secrets import without_secrets
from jaxmetrics.results.text import encodable
from jaxmetrics.runs.logs import Curve, Log, is_step

if TYPE_CHECKING:
    from pandas import DataFrame, Series
    from pandas.arrays import IntegerArray

CONFIG = "config/"

_RESULTS = "results/"
_RESERVED = re.compile(rf"({_RESULTS})*(run|step|time|{CONFIG}.*)", re.DOTALL)
_JOB_ENTRIES = "job_config"  # in the frame's attrs. Without it, every entry counts as a run's own.
_EXACT_IN_FLOAT = 2**53


def require_pandas() -> Any:
    """The pandas module."""
    return require("pandas", install="pandas", purpose="A frame of runs")


def frame_of(runs: Sequence[LoadedRun]) -> "DataFrame":
    """A row for each run and step."""
    pandas = require_pandas()
    sizes = [len(run.log.times[0]) for run in runs]
    if empty := [run for run, size in zip(runs, sizes, strict=True) if not size]:
        warnings.warn(
            f"{len(empty)} run(s) have no record yet, and so no row: {named(empty)}.",
            stacklevel=3,
        )
    owners = np.repeat(np.arange(len(runs)), sizes)
    columns = {
        "run": pandas.Series([encodable(run.name) for run in runs]).array.take(owners),
        "step": np.concatenate([run.log.times[0] for run in runs]),
        "time": np.concatenate([run.log.times[1] for run in runs]),
    }
    entries = sorted(set().union(*(run.config for run in runs)))
    for name in entries:
        values = _config_column([run.config.get(name, np.nan) for run in runs])
        columns[encodable(CONFIG + name)] = pandas.Series(
            values.array.take(owners), dtype=values.dtype
        )
    points = collections.defaultdict(list)
    for run, first in zip(runs, np.cumsum([0, *sizes]), strict=False):
        all_rows = first + np.arange(len(run.log.times[0]))
        for key, (steps, values) in run.log.curves.items():
            is_whole = len(steps) == len(all_rows)
            rows = all_rows if is_whole else first + np.searchsorted(run.log.times[0], steps)
            points[key].append((rows, values))
    for key in sorted(points, key=in_number_order):
        heading = _RESULTS + key if _RESERVED.fullmatch(key) else key
        columns[encodable(heading)] = _result_column(points[key], len(owners))
    frame = pandas.DataFrame(columns, copy=False)
    own = set().union(*(run.own_entries for run in runs))
    frame.attrs[_JOB_ENTRIES] = [name for name in entries if name not in own]
    return frame


def runs_in_frame(frame: "DataFrame") -> list[LoadedRun]:
    """The runs of a frame. One is known by its name and its config, so frames can be joined."""
    pandas = require_pandas()
    if missing := [name for name in ("run", "step") if name not in frame.columns]:
        raise ValueError(f"The frame has no column {missing[0]!r}, as one from read_runs has.")
    steps = frame["step"].to_numpy()
    if steps.dtype.kind not in "iuf" or not is_step(steps).all():
        raise ValueError("The frame's column 'step' must hold a whole number in every row.")
    steps = steps.astype(np.int64)
    configs = {
        name.removeprefix(CONFIG): frame[name]
        for name in frame.columns
        if str(name).startswith(CONFIG)
    }
    results = {
        _key_of(str(name)): column.to_numpy(float, na_value=np.nan)
        for name, column in frame.infer_objects().items()
        if pandas.api.types.is_numeric_dtype(column)
        and name not in ("run", "step", "time")
        and not str(name).startswith(CONFIG)
    }
    has_times = "time" in frame.columns and pandas.api.types.is_numeric_dtype(frame["time"])
    times = frame["time"].to_numpy(float, na_value=np.nan) if has_times else steps * np.nan
    owners = np.zeros(len(frame), np.int64)
    for column in (frame["run"], *configs.values()):
        codes, distinct = pandas.factorize(
            column.map(hashable) if column.dtype == object else column
        )
        owners = pandas.factorize(owners * (len(distinct) + 1) + codes + 1)[0]
    order = np.lexsort((steps, owners))
    starts = np.flatnonzero(np.diff(owners[order], prepend=-1))
    names = frame["run"].iloc[order[starts]].tolist()
    values = {entry: column.iloc[order[starts]].tolist() for entry, column in configs.items()}
    job_entries = set(frame.attrs.get(_JOB_ENTRIES, ()))

    runs = []
    for number, (name, rows) in enumerate(zip(names, np.split(order, starts[1:]), strict=False)):
        at = steps[rows]
        if (repeated := at[1:][at[1:] == at[:-1]]).size:
            raise ValueError(
                f"The frame has two rows for the run {name!r} at step {repeated[0]}. Give each run "
                "its own name, as read_runs does when it is given several folders."
            )
        config = {
            entry: without_secrets(hashable(value), entry)
            for entry, each in values.items()
            if (value := each[number]) is None or pandas.isna(value) is not True
        }
        curves = {key: _points(at, column[rows]) for key, column in results.items()}
        log = Log((at, times[rows]), {key: c for key, c in curves.items() if c[0].size})
        own = frozenset(config) - job_entries
        experiment = experiment_of(str(name), own) or "runs"
        runs.append(LoadedRun(str(name), experiment, config, own, log))
    return with_safe_names(unseeded_apart(runs))


def _config_column(values: list[Hashable]) -> "Series":
    """One entry of every run. A run that lacks it has NaN, and the others' integers stay exact."""
    pandas = require_pandas()
    values = [encodable(value) if isinstance(value, str) else value for value in values]
    kinds = {type(value) for value in values if value == value}
    column = pandas.Series(values, dtype=object if type(None) in kinds else None)
    is_rounded = kinds == {int} and column.dtype.kind == "f"
    return pandas.Series(values, dtype=object) if is_rounded else column


def _result_column(
    points: list[tuple[np.ndarray, np.ndarray]], size: int
) -> "np.ndarray | IntegerArray":
    """One key's column. It has floats with NaN for no data, unless those would round integers."""
    rows, values = points[0] if len(points) == 1 else map(np.concatenate, zip(*points, strict=True))
    if len(rows) == size:
        return values
    if values.dtype.kind == "i" and max(int(values.max()), -int(values.min())) > _EXACT_IN_FLOAT:
        integers, is_absent = np.zeros(size, np.int64), np.ones(size, bool)
        integers[rows], is_absent[rows] = values, False
        return require_pandas().arrays.IntegerArray(integers, is_absent)
    column = np.full(size, np.nan)
    column[rows] = values
    return column


def _key_of(heading: str) -> str:
    return heading.removeprefix(_RESULTS) if _RESERVED.fullmatch(heading) else heading


def _points(steps: np.ndarray, values: np.ndarray) -> Curve:
    has_data = ~np.isnan(values)
    return steps[has_data], values[has_data]
