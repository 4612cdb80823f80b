"""The loggers behind two `released-*` samples. Commit 311454d wrote those by running this file."""

import json
import math
import pickle
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np

import jaxmetrics as jm

OPTIONS = {
    "ema": {"ema_coeff": 0.25},
    "cleared_ema": {"clear_on_reduce": True},
    "mean": {"window": math.inf},
    "sum": {"reduce": "sum", "clear_on_reduce": True, "with_throughput": True},
    "total": {"reduce": "lifetime_sum", "with_throughput": True},
    "min": {"reduce": "min"},
    "max": {"reduce": "max", "clear_on_reduce": True},
    "window/mean": {"window": 5},
    "window/sum": {"reduce": "sum", "window": 4, "clear_on_reduce": True},
    "window/min": {"reduce": "min", "window": 3},
    "window/max": {"reduce": "max", "window": 1},
    "percentiles": {"percentiles": [25, 99.5]},
    "recent_percentiles": {"reduce": "percentiles", "window": 6, "clear_on_reduce": False},
    "series": {"reduce": None},
    "recent_series": {"reduce": None, "window": 3},
    "item_series": {"reduce": "item_series"},
    "recent_items": {"reduce": "item_series", "window": 2},
    "item": {"reduce": "item"},
}
DEVICE = {
    "x": jm.Mean(),
    "bins": jm.From("x", jm.Histogram((0, 1))),
    "last": jm.From("x", jm.Last()),
    "n": jm.Replicated(jm.Counter()),
}


def logged(logger, seed):
    """Leaves values of every kind in the buffers."""
    rng = np.random.default_rng(seed)
    for value in [*rng.normal(size=3).tolist(), math.nan, seed, jnp.float32(0.5)]:
        for key, options in OPTIONS.items():
            logger.log_value(key, value, **options)
    with logger.log_time("timed/seconds", key_for_unit_count="frames"):
        logger.log_value("frames", np.array([2**60, seed]), reduce="sum")
    logger.log_value("note", f"seed {seed}", reduce="item")
    logger.log_metrics(jm.Metrics(DEVICE).update({"x": rng.normal(size=2), "n": 3}), key="device")
    return logger


def without_clocks(results):
    flat = jm.Record(0, results).flat()
    timeless = {
        key: "clock" if "throughput" in key or "timed" in key else flat[key] for key in flat
    }
    return {key: np.asarray(value).tolist() for key, value in timeless.items()}


def carried_on(logger, result):
    """What a pickled logger and a pickled result of an earlier interval of it lead to."""
    root, branch = jm.MetricsLogger(), jm.MetricsLogger()
    root.aggregate([result, result])
    branch.aggregate([result["window"], result["device"]], key="all")
    merged, peeked = root.reduce(), logger.peek()
    root.aggregate([result, later := logged(logger, 3).reduce()])
    found = {"result": result, "merged": merged, "branch": branch.reduce(), "peeked": peeked}
    found |= {"later": later, "root": root.reduce()}
    kinds = {"kinds": result.kinds, "edges": {key: list(x) for key, x in result.edges.items()}}
    return {name: without_clocks(each) for name, each in found.items()} | kinds


def write(folder):
    logger = logged(jm.MetricsLogger(), 0)
    logger.get_state()
    result = pickle.dumps(logged(logger, 1).reduce())
    logger = pickle.dumps(logged(logger, 2))
    (folder / "released-logger.pkl").write_bytes(logger)
    (folder / "released-reduce.pkl").write_bytes(result)
    expected = carried_on(pickle.loads(logger), pickle.loads(result))
    (folder / "released-logger-results.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    write(Path(sys.argv[1]).resolve())
