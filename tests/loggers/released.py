"""What commit 311454d logged for `released-logger.pkl`, with the seeds 0 to 2."""

import math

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


def carried_on(logger):
    """What a pickled logger leads to."""
    peeked = without_clocks(logger.peek())
    return {"peeked": peeked, "later": without_clocks(logged(logger, 3).reduce())}
