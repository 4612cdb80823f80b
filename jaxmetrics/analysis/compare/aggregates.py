"""The statistics that sum up a group's scores, and their intervals.

Each statistic takes one array of scores for each task, with the runs on the last axis. So the same
function gives the estimate from the scores, and the interval from thousands of resamples at once.
"""

import math
from collections.abc import Callable

import numpy as np

from jaxmetrics.analysis.compare import bootstrap
from jaxmetrics.analysis.compare.bootstrap import (
    SCORE_RESAMPLES,
    Statistic,
    Strata,
    share_interval,
    stratified_interval,
)
from jaxmetrics.analysis.compare.scores import Scores

_NO_INTERVAL = np.full(2, np.nan)


def _mean(tasks: Strata) -> np.ndarray:
    return np.mean([scores.mean(axis=-1) for scores in tasks], axis=0)


def _median(tasks: Strata) -> np.ndarray:
    if len(tasks) == 1:  # the median of one task's mean would only repeat that mean
        return np.median(tasks[0], axis=-1)
    return np.median([scores.mean(axis=-1) for scores in tasks], axis=0)


def _optimality_gap(tasks: Strata, lower_is_better: bool) -> np.ndarray:
    return _mean([np.maximum(scores if lower_is_better else 1 - scores, 0) for scores in tasks])


def estimate(scores: Scores, name: str, *, with_interval: bool) -> dict[str, float]:
    """The columns of one statistic: its value, and if asked for, the ends of its interval."""
    statistics: dict[str, Statistic] = {
        "iqm": bootstrap.interquartile_mean,
        "mean": _mean,
        "median": _median,
        "optimality_gap": lambda tasks: _optimality_gap(tasks, scores.lower_is_better),
    }
    value, ends = math.nan, _NO_INTERVAL
    if scores.is_whole:
        value = float(statistics[name](scores.strata))
        if with_interval:
            ends = stratified_interval(
                scores.strata, statistics[name], SCORE_RESAMPLES, scores.interval
            )
    lowest = 0 if name == "optimality_gap" else -math.inf
    return _columns(name, value, ends.clip(min=lowest) if with_interval else None)


def probability_of_improvement(
    scores: Scores, baseline: Scores, *, with_interval: bool
) -> dict[str, float]:
    """The columns of `p_better`. For its interval, the two groups are resampled independently."""
    count = len(scores.tasks)

    def statistic(both: Strata) -> np.ndarray:
        return np.mean(list(map(_chance_to_beat, both[:count], both[count:])), axis=0)

    value, ends = math.nan, _NO_INTERVAL
    if scores.is_whole and baseline.is_whole:
        strata = [scores.sign * stratum for stratum in scores.strata + baseline.strata]
        value = float(statistic(strata))
        # With one run of each task on either side, half of the uncertainty is unknown.
        if with_interval and count not in (len(scores.runs), len(baseline.runs)):
            ends = stratified_interval(strata, statistic, SCORE_RESAMPLES, scores.interval)
            if scores.interval == "calibrated":
                ends = share_interval(np.array(value), ends, count * min(map(len, strata)))
    return _columns("p_better", value, ends if with_interval else None)


def profile(scores: Scores, thresholds: np.ndarray) -> tuple[np.ndarray, ...]:
    """The share of runs that score better than each threshold, and the ends of its interval."""
    strata = [scores.sign * stratum for stratum in scores.strata]
    weights = np.concatenate([np.full(len(each), 1 / len(strata) / len(each)) for each in strata])

    def shares(tasks: Strata) -> np.ndarray:
        samples = np.concatenate(tasks, axis=-1)
        order = np.argsort(samples)
        above = np.pad(weights[order[:, ::-1]].cumsum(axis=-1), [(0, 0), (1, 0)])[:, ::-1]
        ranked = np.take_along_axis(samples, order, axis=-1)
        places = [np.searchsorted(each, scores.sign * thresholds, "right") for each in ranked]
        return np.take_along_axis(above, np.array(places), axis=-1).clip(max=1)

    share = shares([stratum[None] for stratum in strata])[0]
    ends = stratified_interval(strata, shares, bootstrap.CURVE_RESAMPLES, scores.interval)
    if scores.interval == "calibrated":
        ends = share_interval(share, ends, len(strata) * min(map(len, strata)))
    return share, *ends


def curve_mean(scores: Scores) -> float:
    """The mean over the tasks of the mean height of their runs' curves."""
    heights = [np.array([run.curve_mean for run in runs]) for runs in scores.tasks]
    return float(_mean(heights)) if scores.is_whole else math.nan


def best_step(scores: Scores) -> float:
    """The median of the step at which each run first reached its best point."""
    return _median_step(scores, lambda steps, values: steps[(scores.sign * values).argmax()])


def steps_to_threshold(scores: Scores, threshold: float) -> float:
    """The median of the step at which each run was first as good as a value, or inf if never."""

    def first(steps: np.ndarray, values: np.ndarray) -> float:
        reached = steps[scores.sign * values >= scores.sign * threshold]
        return reached[0] if reached.size else math.inf

    return _median_step(scores, first)


def interval_columns(name: str) -> tuple[str, str]:
    """What the table calls the two ends of a statistic's interval."""
    return ("low", "high") if name == "iqm" else (f"{name}_low", f"{name}_high")


def _columns(name: str, value: float, ends: np.ndarray | None) -> dict[str, float]:
    if ends is None:
        return {name: value}
    return {name: value, **dict(zip(interval_columns(name), ends.tolist(), strict=True))}


def _median_step(scores: Scores, step_of: Callable[[np.ndarray, np.ndarray], float]) -> float:
    """The median over all runs of a step on each one's curve. Tasks weigh the same."""
    if not scores.is_whole:
        return math.nan
    steps = np.array([step_of(*run.curve) for run in scores.runs], float)
    sizes = np.array([len(runs) for runs in scores.tasks])
    weights = np.repeat(1 / sizes, sizes)
    halves = [0.5 - 1e-9, 0.5 + 1e-9]  # the two middle steps, if the weights split evenly
    return float(np.quantile(steps, halves, weights=weights, method="inverted_cdf").mean())


def _chance_to_beat(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """The share of pairs of runs in which ours is higher, with a tie counting half."""
    pairs = ours.shape[-1] * theirs.shape[-1]
    return (pairs + _wins(ours, theirs) - _wins(theirs, ours)) / (2 * pairs)


def _wins(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """How many pairs ours wins outright. Sorting counts them without forming every pair."""
    order = np.argsort(np.concatenate([ours, theirs], axis=-1), kind="stable")
    is_theirs = order >= ours.shape[-1]
    return np.sum(np.cumsum(is_theirs, axis=-1), axis=-1, where=~is_theirs)
