"""One state that holds every metric, and random masked streams that feed it."""

import jax
import numpy as np

import jaxmetrics as jm
from tests.catalogue import CASES, sources

WIDTH = 16
DECLARED = {name: {"m": case.metric} for name, case in CASES.items()}
EXACT = ("counter", "min", "max", "last", "count", "nonzero", "median", "from", "quantiles")
EXACT += ("long_series", "vector_series", "histogram", "heatmap", "_nonfinite", "_dropped")


def stream(seed, ticks=4):
    """`Masked` values `[ticks, WIDTH, ...]` to cut over devices, and `[ticks]` ones to copy."""
    rng, values = np.random.default_rng(seed), {}
    for name, case in CASES.items():
        shape = (ticks, WIDTH, *case.metric.shape)
        fed = {source: case.sample(rng, shape) for source in sources(case.metric)}
        mask = rng.random((ticks, WIDTH)) < rng.choice([0, 0.2, 0.8], (ticks, 1))
        if name == "ema":  # it needs all devices or none to have a value
            mask[:, ::2] = mask.any(axis=1, keepdims=True)
        elif name in ("mean", "window"):
            fed["m"][rng.random(shape) < 0.1] = np.nan
        values[name] = jm.Masked(fed, mask)
    return values, jax.tree.map(lambda array: array[:, 0], {"replicated": values.pop("replicated")})


def cut(values, parts):
    return jax.tree.map(lambda array: np.stack(np.split(array, parts, axis=1)), values)


def extend(metrics, values, common):
    return metrics.extend(values | common)


def scan(metrics, values, common):
    return jax.lax.scan(lambda state, tick: (state.update(tick), None), metrics, values | common)[0]


def assert_same(actual, expected):
    """Counts, extremes and window contents exactly, and the rest to float rounding."""
    actual, expected = (jm.Record(0, results).flat() for results in (actual, expected))
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        tolerance = 0 if set(key.split("/")) & set(EXACT) else 2e-6
        assert np.shape(actual[key]) == np.shape(value), key
        np.testing.assert_allclose(actual[key], value, tolerance, tolerance, err_msg=key)
