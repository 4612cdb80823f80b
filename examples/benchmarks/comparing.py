"""`compare` beside rliable, and how often its interval holds the true value.

rliable 1.2 does not import beside pandas 3, so this needs `pandas<3`.
"""

import numpy as np
import pandas as pd
from rliable import library, metrics
from scipy import stats
from timing import duration, ratio, seconds, show

import jaxmetrics as jm
from jaxmetrics.analysis import bootstrap

ALGORITHMS, TASKS, SEEDS, STEPS = 5, 26, 10, 100
TRIALS = 2000


def speed() -> None:
    """We start from whole curves, and fill every column. rliable gets the scores, for one."""
    shape = ALGORITHMS, SEEDS, TASKS, STEPS
    random = np.random.default_rng(0)
    curves = random.lognormal(random.normal(0, 0.5, shape[:-1])[..., None], 0.1, shape)
    algorithm, seed, task, step = np.indices(shape).reshape(4, -1)
    config = {"config/algorithm": algorithm, "config/seed": seed, "config/task": task}
    names = np.repeat(np.arange(curves.size // STEPS), STEPS).astype(str)
    runs = pd.DataFrame({"run": names, "step": step + 1, **config, "return": curves.ravel()})
    scores = dict(enumerate(curves[..., -STEPS // 10 :].mean(axis=-1)))

    def ours() -> np.ndarray:
        table = jm.compare(runs, "return", by="algorithm", task="task")
        return table[["iqm", "low", "high"]].to_numpy()

    def theirs() -> np.ndarray:
        points, ends = library.get_interval_estimates(
            scores, lambda x: np.array([metrics.aggregate_iqm(x)]), reps=bootstrap.SCORE_RESAMPLES
        )
        return np.array([[*points[name], *ends[name].ravel()] for name in scores])

    np.testing.assert_allclose(ours(), theirs(), rtol=0.01)
    fast, slow = zip(*((seconds(ours), seconds(theirs)) for _ in range(3)), strict=True)
    row = [duration(fast), duration(slow), f"{ratio(slow, fast):.1f}"]
    show("Comparing", ["compare", "rliable", "rliable / ours"], [row])


def coverage(seeds: int, tasks: int) -> str:
    """The share of trials in which the interval holds the true value, for log-normal scores."""
    random = np.random.default_rng(0)
    difficulty = random.normal(0, 0.7, (tasks, 1))
    truth = stats.trim_mean(random.lognormal(difficulty, 0.5, (tasks, 10**6)), 0.25, axis=None)
    covered = 0
    for scores in random.lognormal(difficulty, 0.5, (TRIALS, tasks, seeds)):
        low, high = bootstrap.stratified_interval(scores, bootstrap.interquartile_mean, 2000)
        covered += low <= truth <= high
    return f"{covered / TRIALS:.0%}"


def main() -> None:
    speed()
    rows = [[seeds, coverage(seeds, 1), coverage(seeds, TASKS)] for seeds in (3, 5, 10, 20)]
    show("Coverage of the 95% interval", ["Seeds", "1 task", f"{TASKS} tasks"], rows)
