"""The interquartile mean, and 95% intervals of scores and of curves.

The bootstrap asks how a statistic would vary if the experiment were run again with other seeds. It
draws the runs that we have again, with replacement, thousands of times. Each task's runs are drawn
apart, so that every resample has the same tasks. The draws are seeded, so the same logs always give
the same interval.

The `"percentile"` interval is the middle 95% of the results, as in rliable. With few seeds it is
too narrow, for two reasons: resamples vary less than new seeds would, and their spread is itself a
rough guess. The `"calibrated"` interval mends the first by leaving one run out of each resample
(Hesterberg's bootknife), and the second with Student's t.
"""

import functools
import typing
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from jaxmetrics.runs.logs import Curve

Interval = Literal["calibrated", "percentile"]
Strata = Sequence[np.ndarray]  # each task's values, with its runs on the last axis
Statistic = Callable[[Strata], np.ndarray]

INTERVALS = typing.get_args(Interval)
SCORE_RESAMPLES = 10_000
CURVE_RESAMPLES = 2000

_PERCENTILES = (2.5, 97.5)
_NORMAL_QUANTILE = 1.96
_VALUES_AT_ONCE = 2**18  # bounds the memory of the resamples
_FEWEST_STEPS = 1000
_MOST_STRATIFIED_STEPS = 100  # with several tasks, each step needs a bootstrap of its own


class Band(NamedTuple):
    """The interquartile mean of some curves, with the ends of its 95% interval."""

    steps: np.ndarray
    middle: np.ndarray
    low: np.ndarray
    high: np.ndarray


def check_interval(interval: str) -> None:
    """Raises for an unknown kind of interval."""
    if interval not in INTERVALS:
        raise ValueError(f"interval is 'calibrated' or 'percentile', but got {interval!r}.")


def interquartile_mean(strata: Strata) -> np.ndarray:
    """The mean of all runs without the lowest and the highest quarter. Tasks weigh the same."""
    values = np.concatenate(strata, axis=-1)
    sizes = np.array([stratum.shape[-1] for stratum in strata])
    if (sizes == sizes[0]).all():
        return _middle_half(values).mean(axis=-1)
    # Each run takes up a stretch of the range from 0 to 1, and counts with what is not cut off.
    cut = sizes.sum() // 4 / sizes.sum()
    order = np.argsort(values)
    ends = np.repeat(1 / (len(sizes) * sizes), sizes)[order].cumsum(axis=-1)
    weights = np.diff(ends.clip(cut, 1 - cut), prepend=cut)
    return np.average(np.take_along_axis(values, order, axis=-1), axis=-1, weights=weights)


def stratified_interval(
    strata: Strata, statistic: Statistic, resamples: int, interval: Interval = "calibrated"
) -> np.ndarray:
    """The ends of a statistic's 95% interval, or NaN if too few runs show how they vary.

    `statistic` gets a `[resamples, runs]` array for each task, and returns a result for each
    resample.
    """
    strata = [np.sort(stratum) for stratum in strata]  # so that the order of runs does not matter
    sizes = np.array([len(stratum) for stratum in strata])
    estimate = statistic([stratum[None] for stratum in strata])[0]
    if (sizes.min() if interval == "calibrated" else sizes.max()) == 1:
        return np.full((2, *np.shape(estimate)), np.nan)
    at_once = max(1, _VALUES_AT_ONCE // sizes.sum())
    random = np.random.default_rng(0)
    results, lucks = [], []
    for first in range(0, resamples, at_once):
        ranks = [_draw(random, min(at_once, resamples - first), size, interval) for size in sizes]
        results.append(statistic(list(map(np.take, strata, ranks))))
        lucks.append([drawn @ np.ones(drawn.shape[1]) for drawn in ranks])
    if interval == "percentile":
        return np.percentile(np.concatenate(results), _PERCENTILES, axis=0)
    errors = np.concatenate(results) - estimate
    freedom = _degrees_of_freedom(errors, np.concatenate(lucks, axis=1), sizes)
    return _student_interval(estimate, errors.std(axis=0), freedom)


def share_interval(share: np.ndarray, ends: np.ndarray, runs: float) -> np.ndarray:
    """Wilson's interval of a share, which stays within 0 and 1, and is not empty at either.

    It takes the number of coin tosses that would give the calibrated `ends`. A share among `runs`
    runs is at least as sure as that many tosses.
    """
    variance = ((ends[1] - ends[0]) / (2 * _NORMAL_QUANTILE)) ** 2
    tosses = np.maximum(runs, share * (1 - share) / np.where(variance < 1e-20, np.inf, variance))
    pull = _NORMAL_QUANTILE**2 / (2 * tosses)
    margin = np.sqrt(2 * pull * share * (1 - share) + pull**2)
    return (np.array([share + pull - margin, share + pull + margin]) / (1 + 2 * pull)).clip(0, 1)


def across_seeds(
    curves: Sequence[Curve],
    thin: Callable[[Curve], np.ndarray | slice] = lambda _: slice(None),
    interval: Interval = "calibrated",
) -> Band:
    """The band of one task's curves. Each is interpolated linearly at the others' steps.

    `thin` gets the middle line, and picks the points to keep before their intervals are computed.
    """
    # Seeds that log at differing steps would otherwise take memory in the square of their number.
    steps = _shared_steps(curves, max(_FEWEST_STEPS, *(len(x) for x, _ in curves)))
    ranked = np.sort(_values_at(steps, curves))
    ranked[~np.isfinite(ranked).all(axis=1)] = np.nan
    middle = interquartile_mean([ranked])
    kept = thin((steps, middle))
    steps, middle, ranked = steps[kept], middle[kept], ranked[kept]

    ends = np.full((2, len(steps)), np.nan)
    if len(curves) == 1:
        return Band(steps, middle, *ends)
    weights = _rank_weights(len(curves), interval)
    if interval == "calibrated":
        offsets = ranked - middle[:, None]
        variance = np.sum(offsets @ np.cov(weights.T) * offsets, axis=1).clip(min=0)
        return Band(steps, middle, *_student_interval(middle, np.sqrt(variance), len(curves) - 1))
    at_once = _VALUES_AT_ONCE // CURVE_RESAMPLES
    for first in range(0, len(steps), at_once):
        part = slice(first, first + at_once)
        # Sorting first is several times as fast as the percentile's own selection.
        ends[:, part] = np.percentile(np.sort(ranked[part] @ weights.T), _PERCENTILES, axis=1)
    return Band(steps, middle, *ends)


def across_tasks(tasks: Sequence[Sequence[Curve]], interval: Interval = "calibrated") -> Band:
    """The band of the finite curves of several tasks, with each task's seeds resampled apart."""
    if len(tasks) == 1:
        return across_seeds(tasks[0], interval=interval)
    steps = _shared_steps([curve for curves in tasks for curve in curves], _MOST_STRATIFIED_STEPS)
    strata = [_values_at(steps, curves) for curves in tasks]
    ends = [
        stratified_interval(at_step, interquartile_mean, CURVE_RESAMPLES, interval)
        for at_step in zip(*strata, strict=True)
    ]
    return Band(steps, interquartile_mean(strata), *np.reshape(ends, (-1, 2)).T)


def _draw(random: np.random.Generator, resamples: int, runs: int, interval: Interval) -> np.ndarray:
    """The ranks of the runs in each resample of one task."""
    if interval == "percentile":
        return random.integers(runs, size=(resamples, runs))
    ranks = random.integers(runs - 1, size=(resamples, runs))
    return ranks + (ranks >= random.integers(runs, size=(resamples, 1)))  # skips the one left out


def _degrees_of_freedom(errors: np.ndarray, lucks: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Welch's count, which is small if a few tasks with few runs cause most of the spread.

    A task's part in the spread shows in how the resamples' `errors` follow its luck in the draw.
    """
    lucks = (lucks - lucks.mean(axis=1, keepdims=True)) / lucks.std(axis=1, keepdims=True)
    parts = (errors.T @ lucks.T) ** 2 + np.finfo(float).tiny
    shares = parts / parts.sum(axis=-1, keepdims=True)
    return np.minimum(1 / np.sum(shares**2 / (sizes + 1), axis=-1) - 2, np.sum(sizes - 1))


def _student_interval(
    estimate: np.ndarray, spread: np.ndarray, freedom: np.ndarray | int
) -> np.ndarray:
    from scipy.special import stdtrit  # JAX needs SciPy too, but it is slow to import

    margin = stdtrit(freedom, _PERCENTILES[1] / 100) * spread
    return np.array([estimate - margin, estimate + margin])


@functools.lru_cache(maxsize=8)
def _rank_weights(count: int, interval: Interval) -> np.ndarray:
    """For each resample, the weight that its interquartile mean gives to each rank of seed.

    Resampling the seeds at one step is resampling their ranks, so these weights serve every step.
    """
    drawn = _middle_half(_draw(np.random.default_rng(0), CURVE_RESAMPLES, count, interval))
    return np.array([np.bincount(ranks, minlength=count) for ranks in drawn]) / drawn.shape[1]


def _shared_steps(curves: Sequence[Curve], most: int) -> np.ndarray:
    """At most `most` of the curves' steps, from the stretch that every curve spans.

    Going further would change the set of runs along the way, and look like a change in the result.
    """
    steps = np.unique(np.concatenate([x for x, _ in curves]))
    start, end = max(x[0] for x, _ in curves), min(x[-1] for x, _ in curves)
    steps = steps[(start <= steps) & (steps <= end)]
    if len(steps) > most:
        steps = steps[np.linspace(0, len(steps) - 1, most).round().astype(int)]
    return steps


def _values_at(steps: np.ndarray, curves: Sequence[Curve]) -> np.ndarray:
    return np.stack([np.interp(steps, x, y) for x, y in curves], axis=-1)


def _middle_half(samples: np.ndarray) -> np.ndarray:
    count = samples.shape[-1]
    return np.sort(samples)[..., count // 4 : count - count // 4]
