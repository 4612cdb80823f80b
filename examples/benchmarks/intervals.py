"""How often the intervals of `compare` hold the true value, by simulation."""

import numpy as np
from scipy import stats
from timing import show

from jaxmetrics.analysis.compare import bootstrap

SEEDS = (2, 3, 4, 5, 10, 20)
TRIALS = 2000
RESAMPLES = 1000
SHAPES = {"normal": np.positive, "log-normal": np.exp}


def coverage(seeds: int, tasks: int, shape: np.ufunc, interval: bootstrap.Interval) -> str:
    """The share of trials in which the interval holds the interquartile mean of all seeds."""
    random = np.random.default_rng(0)
    difficulty = random.normal(0, 0.7, (tasks, 1))
    quantiles = stats.norm.ppf((np.arange(10**4) + 0.5) / 10**4, difficulty, 0.5)
    truth = stats.trim_mean(shape(quantiles), 0.25, axis=None)
    covered = 0
    for scores in shape(random.normal(difficulty, 0.5, (TRIALS, tasks, seeds))):
        low, high = bootstrap.stratified_interval(
            scores, bootstrap.interquartile_mean, RESAMPLES, interval
        )
        covered += low <= truth <= high
    return f"{covered / TRIALS:.1%}"


def main() -> None:
    rows = [
        [interval, name, tasks, *(coverage(seeds, tasks, shape, interval) for seeds in SEEDS)]
        for interval in bootstrap.INTERVALS
        for name, shape in SHAPES.items()
        for tasks in (1, 26)
    ]
    headings = ["Interval", "Scores", "Tasks", *(f"{seeds} seeds" for seeds in SEEDS)]
    show("Coverage of the 95% interval", headings, rows)
