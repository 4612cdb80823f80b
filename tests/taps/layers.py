"""What the models' layers tap, and the same layers in NumPy."""

import numpy as np
import pytest

import jaxmetrics as jm

LAYERS, WIDTH = 3, 8
X = np.random.default_rng(0).normal(size=(2, 8, WIDTH)).astype(np.float32)


def tapped(hidden):
    jm.tap("calls", 1, jm.Counter())
    jm.tap("sizes", abs(hidden), jm.Sum())
    return hidden


def activations(kernels, x):
    """`[layers, *x.shape]`."""
    return np.array([x := np.tanh(x @ np.asarray(kernel, np.float64)) for kernel in kernels])


def assert_tapped(metrics, hidden, calls, tolerance=1e-5):
    results = jm.summarize(metrics)
    assert results["calls"] == calls
    assert results["sizes"] == pytest.approx(np.abs(hidden).sum(), rel=tolerance)
