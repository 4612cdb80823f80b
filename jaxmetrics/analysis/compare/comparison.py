"""The table that compares groups of runs."""

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Literal

from jaxmetrics._extras import require
from jaxmetrics.analysis.compare import aggregates
from jaxmetrics.analysis.compare.bootstrap import Interval
from jaxmetrics.analysis.compare.rows import score_rows
from jaxmetrics.analysis.compare.scores import Normalize, Scoring
from jaxmetrics.analysis.load import groups
from jaxmetrics.analysis.load.loading import Runs
from jaxmetrics.analysis.load.selection import matching
from jaxmetrics.core.keys import Key, as_key

if TYPE_CHECKING:
    from pandas import DataFrame


def compare(
    runs: Runs,
    key: Key,
    *,
    by: str | Iterable[str],
    task: str | None = None,
    last: float = 0.1,
    until: int | None = None,
    normalize: Normalize = None,
    baseline: object = None,
    threshold: float | None = None,
    score: Literal["last", "best"] = "last",
    all_intervals: bool = False,
    lower_is_better: bool | None = None,
    interval: Interval = "calibrated",
) -> "DataFrame":
    """Scores each run, and sums up the seeds of each group. Needs pandas.

    By default, a run's score is the mean of its points in the last tenth of training. A run has no
    score if it has no point there, if one of those points is infinite, or if it has logged only NaN
    since its last new value. Its whole row is then NaN, since leaving out the runs that failed
    would flatter the rest. A warning names every run that stopped early or had a non-finite value.

    `plot_comparison` draws this table, and `plot_runs` draws the curves behind it.

    Args:
        runs: A folder, a list of them, a dict of them by label, or the frame from `read_runs`.
        key: The curve to score.
        by: The config entry or entries that tell the rows apart. `"run"` stands for a run's name
            without its seed and config. A run that has none of these entries, such as a baseline
            from another library, gets a row under that name.
        task: The config entry that names the task. Tasks weigh the same, whatever their seeds.
        last: The share of the steps that is scored: those after `(1 - last) * end`, up to `end`.
        until: The step `end`. By default, it is the last step of each task's longest run.
        normalize: Each task's `(low, high)` scores, which become 0 and 1, or one pair for all.
            If a pair falls, as `(9, 2)` does, higher normalized scores are better.
        baseline: The index of the row that `p_better` refers to.
        threshold: The value, after normalizing, that `steps_to_threshold` refers to.
        score: `"last"` scores the end of training. `"best"` takes each run's best point up to
            `end`, after normalizing, and does not use `last`. It favours noisy curves and runs
            that were evaluated more often.
        all_intervals: Whether to add `optimality_gap`, and an interval for each statistic.
        lower_is_better: By default, lower is better if the key's name says that it is a loss, an
            error or a cost. The name of the frame's columns says which direction was taken.
        interval: `"calibrated"` intervals hold the truth 95% of the time, with few seeds too.
            `"percentile"` gives rliable's, which are too narrow with fewer than ten seeds.

    Returns:
        A frame that is indexed and sorted by `by`, with these columns.

        - `runs`: their number, over all tasks.
        - `iqm`: the mean of the scores, without the lowest and the highest quarter. With fewer
          than four runs, none is left out.
        - `low`, `high`: its 95% interval. It is NaN if a task has only one run.
        - `mean`, `median`: of the tasks' mean scores, or with one task, of the runs' scores.
        - `curve_mean`: like `mean`, but of each whole curve up to `end`, so it rewards learning
          early. A point weighs as much as the steps since the one before. If a log starts late,
          the missing steps count as the worst value that the task's other runs had there.
        - `incomplete`: the number of runs that have no point in the scored steps, or that stopped
          more than 5% of the steps before another, plus the tasks that have no run.
        - `nonfinite`: the number of runs in which any key had a non-finite value up to `end`.

        Some arguments add columns.

        - `best_step`, with `score="best"`: the median step at which a run reached its best.
        - `p_better`, with `baseline`: the probability that a run beats one of the baseline's on
          the same task. A tie counts half.
        - `steps_to_threshold`, with `threshold`: the median step at which a run first reached the
          threshold. That step is infinite for a run that never did.
        - `optimality_gap`, with `all_intervals`: by how much a score falls short of 1, on average.
          A score above 1 counts as 1. If lower is better, it is by how much a score exceeds 0.
        - `<name>_low` and `<name>_high`, with `all_intervals`: the 95% intervals of `mean`,
          `median`, `optimality_gap` and `p_better`.

    Raises:
        KeyError: No run has the key, the config entry or the baseline.
        ValueError: The runs of a row are not seeds of one experiment: a seed occurs twice, or
            their own configs differ beyond `task` and `seed`.
    """
    pandas = require("pandas", install="pandas", purpose="Comparing runs")
    if threshold is not None and not math.isfinite(threshold):
        raise ValueError(f"threshold must be a finite number, but got {threshold!r}.")
    scoring = Scoring(score, last, until, normalize, lower_is_better, interval)
    names, scores = score_rows(runs, key, by, task, scoring)
    reference = None if baseline is None else scores[_find_row(baseline, list(scores), names)]
    rows = []
    for each in scores.values():
        row = {"runs": len(each.runs), **aggregates.estimate(each, "iqm", with_interval=True)}
        for name in ["mean", "median"] + ["optimality_gap"] * all_intervals:
            row |= aggregates.estimate(each, name, with_interval=all_intervals)
        row["curve_mean"] = aggregates.curve_mean(each)
        row |= {"incomplete": each.incomplete, "nonfinite": each.nonfinite}
        if score == "best":
            row["best_step"] = aggregates.best_step(each)
        if reference is not None:
            row |= aggregates.probability_of_improvement(
                each, reference, with_interval=all_intervals
            )
        if threshold is not None:
            row["steps_to_threshold"] = aggregates.steps_to_threshold(each, threshold)
        rows.append(row)
    if len(names) > 1:
        index = pandas.MultiIndex.from_tuples(scores, names=names)
    else:
        index = pandas.Index([value for (value,) in scores], name=names[0], tupleize_cols=False)
    direction = scoring.direction(as_key(key), next(iter(scores.values())))
    return pandas.DataFrame(rows, index).rename_axis(columns=direction)


def _find_row(baseline: object, rows: list[groups.Group], by: Sequence[str]) -> groups.Group:
    wanted = list(baseline) if isinstance(baseline, tuple | list) and len(by) > 1 else [baseline]
    found = rows if len(wanted) <= len(by) else []
    for level, value in enumerate(wanted + [None] * (len(by) - len(wanted))):
        values = matching(value, [row[level] for row in found])
        found = [row for row in found if row[level] in values]
    if len(found) != 1:
        listed = ", ".join(repr(row if len(by) > 1 else row[0]) for row in rows[:12])
        raise KeyError(f"The baseline {baseline!r} is not one of the rows: {listed}.")
    return found[0]
