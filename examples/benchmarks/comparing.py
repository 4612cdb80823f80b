"""`compare` beside rliable.

rliable 1.2 does not import beside pandas 3, so this needs `pandas<3`.
"""

import functools
import statistics

import numpy as np
import pandas as pd
from rliable import library, metrics
from timing import duration, seconds, show

import jaxmetrics as jm
from jaxmetrics.analysis.compare import bootstrap

ALGORITHMS, TASKS, SEEDS, STEPS = 5, 26, 10, 100


def main() -> None:
    """We start from whole curves, and fill every column. rliable gets the scores, for one."""
    shape = ALGORITHMS, SEEDS, TASKS, STEPS
    random = np.random.default_rng(0)
    curves = random.lognormal(random.normal(0, 0.5, shape[:-1])[..., None], 0.1, shape)
    algorithm, seed, task, step = np.indices(shape).reshape(4, -1)
    config = {"config/algorithm": algorithm, "config/seed": seed, "config/task": task}
    names = np.repeat(np.arange(curves.size // STEPS), STEPS).astype(str)
    runs = pd.DataFrame({"run": names, "step": step + 1, **config, "return": curves.ravel()})
    scores = dict(enumerate(curves[..., -STEPS // 10 :].mean(axis=-1)))

    def ours(interval: bootstrap.Interval) -> np.ndarray:
        table = jm.compare(runs, "return", by="algorithm", task="task", interval=interval)
        return table[["iqm", "low", "high"]].to_numpy()

    def theirs() -> np.ndarray:
        points, ends = library.get_interval_estimates(
            scores, lambda x: np.array([metrics.aggregate_iqm(x)]), reps=bootstrap.SCORE_RESAMPLES
        )
        return np.array([[*points[name], *ends[name].ravel()] for name in scores])

    answers = []
    slow = seconds(lambda: answers.append(theirs()))  # once, since it takes so long
    np.testing.assert_allclose(ours("percentile"), answers[0], rtol=0.01)
    rows = []
    for interval in bootstrap.INTERVALS:
        fast = statistics.median(seconds(functools.partial(ours, interval)) for _ in range(5))
        rows.append([interval, duration([fast]), duration([slow]), f"{slow / fast:.1f}"])
    show("Comparing", ["Interval", "compare", "rliable", "rliable / ours"], rows)
