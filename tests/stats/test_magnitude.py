from pathlib import Path

import jax
import numpy as np
import pytest

import jaxmetrics as jm
from tests.catalogue import magnitude
from tests.core.forms import forms_of

SIZES = 10.0 ** np.arange(-30, 31, 2.5)


def assert_close(found, expected):
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, 1e-6, err_msg=name)


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_it_is_right_at_every_size_with_weights_and_groups(platform):
    rng, shape = np.random.default_rng(0), (2, 300, SIZES.size)
    x = np.float32(np.maximum(rng.normal(size=shape), -0.5) * (rng.random(shape) < 0.8) * SIZES)
    x[0] /= 50  # so that the second tick changes the unit
    weights = np.float32(rng.integers(4, size=shape) / 2)
    declared = dict.fromkeys(("plain", "weighted"), jm.Magnitude(shape=SIZES.shape))
    metrics = jm.Metrics(declared | {"by": jm.By("size", jm.Magnitude(), SIZES.size)})
    codes = np.broadcast_to(np.arange(SIZES.size), shape[1:])
    with forms_of(platform):
        for tick, weight in zip(x, weights, strict=True):
            values = {"plain": tick, "weighted": jm.Weighted(tick, weight), "by": tick}
            metrics = jax.jit(jm.Metrics.update)(metrics, values | {"size": codes})
    found = jm.summarize(metrics)
    x, weights = (each.reshape(-1, SIZES.size).astype("f8") for each in (x, weights))
    assert_close(found["plain"], magnitude(x))
    assert_close(found["by"], magnitude(x))
    assert_close(found["weighted"], magnitude(x * (weights > 0), weights))


def test_sums_beyond_float32_and_sizes_far_apart():
    empty, merge = jm.Metrics({"x": jm.Magnitude()}), jax.jit(jm.Metrics.merge)
    assert np.isnan(list(jm.summarize(empty)["x"].values())).all()
    zeros, tiny, huge = (empty.update({"x": np.float32([x, x])}) for x in (0, 1e-30, -1e30))
    assert jm.summarize(zeros)["x"] == {"rms": 0, "max_abs": 0, "mean": 0, "zeros": 1}
    assert_close(jm.summarize(merge(zeros, tiny))["x"], magnitude(np.array([0, 1e-30])))
    both = merge(tiny, huge)
    for _ in range(40):
        both = merge(both, both)
    assert_close(jm.summarize(both)["x"], magnitude(np.array([1e-30, -1e30])))


def test_the_stored_sample_carries_on():
    """It was fed 0, 3e-25 and -4e-25."""
    stored = Path(__file__).parents[1] / "data" / "formats" / "magnitude-v1.npz"
    metrics = jm.load(stored, like=jm.Metrics({"x": jm.Magnitude()})).update({"x": 9e-25})
    assert_close(jm.summarize(metrics)["x"], magnitude(np.array([0, 3e-25, -4e-25, 9e-25])))
