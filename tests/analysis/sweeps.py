"""Builds the runs that the tests of reading, comparing and plotting share."""

import numpy as np
import pandas as pd

from jaxmetrics.results.record import Record
from jaxmetrics.writers import Jsonl
from tests.writers.samples import write_all


def log(folder, points, run=None, key="return", **configs):
    records = [Record(step, {key: y}, run=run, **configs) for step, y in points.items()]
    write_all(Jsonl(folder), records)
    return folder


def run_frame(name, points, **config):
    """One run. A value of None is a record without the key."""
    columns = {"run": name, "step": list(points), "return": np.array([*points.values()], float)}
    return pd.DataFrame(columns | {f"config/{entry}": value for entry, value in config.items()})


def score_frame(scores):
    """Runs of one step, from each algorithm's scores with the axes [seed, task]."""
    rows = [
        (f"{algo}/{task}/{seed}", 100, algo, task, seed, score)
        for algo, matrix in scores.items()
        for (seed, task), score in np.ndenumerate(matrix)
    ]
    columns = ["run", "step", "config/algo", "config/env", "config/seed", "return"]
    return pd.DataFrame(rows, columns=columns)


def titles(figure):
    return [axes.get_title() for axes in figure.axes]


def notes(axes):
    """The notes under a panel, as one line."""
    return " ".join(axes.texts[0].get_text().split()) if axes.texts else ""
