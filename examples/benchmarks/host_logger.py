"""`MetricsLogger.log_value`, with its share of `reduce`, beside RLlib's."""

from typing import Any

import numpy as np
import timing
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger as RLlibLogger

import jaxmetrics as jm

WINDOW, COEFF = 100, 0.01


def ema(values: list[float]) -> float:
    average = values[0]
    for value in values[1:]:
        average += COEFF * (value - average)
    return average


STATISTICS = {
    "EMA": ({"reduce": "ema", "ema_coeff": COEFF}, ema),
    "window": ({"reduce": "mean", "window": WINDOW}, lambda values: np.mean(values[-WINDOW:])),
    "sum": ({"reduce": "sum"}, sum),
}


def logging(logger: Any, values: list[float], statistic: str) -> timing.Run:
    options, expected = STATISTICS[statistic]
    reduce, window, coeff = (options.get(name) for name in ("reduce", "window", "ema_coeff"))

    def run() -> float:
        for value in values:
            logger.log_value("loss", value, reduce=reduce, window=window, ema_coeff=coeff)
        return float(logger.reduce()["loss"])

    np.testing.assert_allclose(run(), expected(values), 1e-6)
    return run


def main() -> None:
    rows = []
    for count in (1000, 100):
        values = np.random.default_rng(0).uniform(size=count).tolist()
        for statistic in STATISTICS:
            loggers = {"ours": jm.MetricsLogger(), "theirs": RLlibLogger(root=True)}
            runs = {name: logging(logger, values, statistic) for name, logger in loggers.items()}
            ours, theirs = (np.array(x) / count for x in timing.take_turns(runs).values())
            cells = timing.duration(ours), timing.duration(theirs)
            rows.append([statistic, count, *cells, f"{timing.ratio(theirs, ours):.3g}"])
    header = ["Statistic", "Values per reduce", "jaxmetrics", "RLlib", "RLlib / ours"]
    timing.show("Host logger, per value", header, rows)
