"""Sums up the curves of several seeds: the interquartile mean and its bootstrap interval."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_RESAMPLES = 2000
_INTERVAL = (2.5, 97.5)
_STEPS_AT_ONCE = 500  # bounds the memory of the resampled means


class Band(NamedTuple):
    """A curve across seeds, with the ends of its 95% interval."""

    steps: np.ndarray
    middle: np.ndarray
    low: np.ndarray
    high: np.ndarray


def across_seeds(curves: Sequence[tuple[np.ndarray, np.ndarray]]) -> Band:
    """The band of curves whose steps are sorted, over the steps that all of them span.

    Going further would change the set of seeds along the way, and look like a change in the
    result. Each seed is interpolated linearly at the others' steps.
    """
    steps = np.unique(np.concatenate([x for x, _ in curves]))
    start, end = max(x[0] for x, _ in curves), min(x[-1] for x, _ in curves)
    steps = steps[(start <= steps) & (steps <= end)]
    ranked = np.sort([np.interp(steps, x, y) for x, y in curves], axis=0)
    ranked[:, ~np.isfinite(ranked).all(axis=0)] = np.nan

    # Resampling seeds at one step is resampling their ranks, so one set of weights serves all.
    count = len(curves)
    draws = np.random.default_rng(0).integers(count, size=(_RESAMPLES, count))
    middle = _interquartile_weights(np.arange(count)[None])[0] @ ranked
    weights = _interquartile_weights(draws)
    ends = np.empty((2, len(steps)))
    for first in range(0, len(steps), _STEPS_AT_ONCE):
        part = slice(first, first + _STEPS_AT_ONCE)
        ends[:, part] = np.percentile(weights @ ranked[:, part], _INTERVAL, axis=0)
    return Band(steps, middle, ends[0], ends[1])


def _interquartile_weights(samples: np.ndarray) -> np.ndarray:
    """For each sample of ranks, what each rank weighs once a quarter is cut from both ends."""
    count = samples.shape[1]
    kept = np.sort(samples, axis=1)[:, count // 4 : count - count // 4]
    return np.array([np.bincount(ranks, minlength=count) for ranks in kept]) / kept.shape[1]
