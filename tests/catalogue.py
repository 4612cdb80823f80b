"""Every metric, with inputs for it and an independent answer in NumPy float64."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

import jaxmetrics as jm

REDUCTIONS = ("mean", "sum", "min", "max", "median", "var", "std", "nonzero", "count", "last")
EDGES = (-1.0, 0.0, 0.5, 2.0)


def floats(rng, shape):
    """Normal, with some zeros and some values on a histogram's edges."""
    values = rng.normal(size=shape)
    return np.where(rng.random(shape) < 0.2, np.round(values), values).astype(np.float32)


def integers(low, high, *trailing):
    return lambda rng, shape: rng.integers(low, high, shape + trailing, np.int32)


class Case(NamedTuple):
    metric: jm.Metric
    reference: Callable
    sample: Callable = floats
    rtol: float = 1e-5
    weighs: bool = False


def sources(metric):
    return [name or "m" for name in metric.sources] or ["m"]


def of_valid(function):
    return lambda values, valid: function(values[valid])


def statistics(x, names, ddof=0):
    def variance():
        return np.var(x, axis=0, ddof=ddof) if len(x) > ddof else np.nan

    known = {
        "count": lambda: np.full(x.shape[1:], len(x)),
        "sum": lambda: x.sum(axis=0),
        "nonzero": lambda: np.count_nonzero(x, axis=0),
        "var": variance,
        "std": lambda: np.sqrt(variance()),
        "last": lambda: x[-1],
    }
    return {n: known[n]() if n in known else getattr(np, n)(x, axis=0) for n in names}


def summary(x, ddof=0):
    return statistics(x, set(REDUCTIONS) - {"median", "last"}, ddof)


def magnitude(x, weights=None):
    means = {"rms": x**2, "mean": x, "zeros": x == 0}
    means = {name: np.average(each, axis=0, weights=weights) for name, each in means.items()}
    return means | {"rms": np.sqrt(means["rms"]), "max_abs": abs(x).max(axis=0)}


def ema(coeff):
    def reference(values, valid):
        sums = None
        for tick, mask in zip(values, valid, strict=True):
            if mask.any():
                new = np.array([tick[mask].sum(), mask.sum()])
                sums = new if sums is None else (1 - coeff) * sums + coeff * new
        return sums[0] / sums[1]

    return reference


def padded(x, size):
    return np.concatenate([x[-size:], np.full((max(size - len(x), 0), *x.shape[1:]), np.nan)])


def quantiles(x, fractions=(0.5, 0.9, 0.99)):
    ranks = {f"p{100 * q:g}": max(math.ceil(round(q * len(x), 9)), 1) for q in fractions}
    return {name: np.sort(x, axis=0)[rank - 1] for name, rank in ranks.items()}


def histogram(x):
    return np.array([np.sum(x < EDGES[0]), *np.histogram(x, EDGES)[0], np.sum(x > EDGES[-1])])


def heatmap(cells, grid):
    counts = np.zeros(grid)
    for cell in cells:
        if all(0 <= at < size for at, size in zip(cell, grid, strict=True)):
            counts[tuple(cell)] += 1
    return counts


def shares(codes):
    return {name: np.mean(codes[codes < 3] == code) for code, name in enumerate("abc")}


def ratio(values, valid):
    return np.abs(values[0][valid]).sum() / values[1][valid].sum()


def top(values, valid, k=5):
    scores, ids = (array[valid] for array in values)
    first = np.lexsort((ids, -scores))[:k]
    return {"x": scores[first], "id": ids[first]}


CASES = {
    "sum": Case(jm.Sum(), of_valid(np.sum), weighs=True),
    "mean": Case(jm.Mean(), of_valid(np.mean), weighs=True),
    "min": Case(jm.Min(), of_valid(np.min)),
    "max": Case(jm.Max(), of_valid(np.max)),
    "last": Case(jm.Last(), of_valid(lambda x: x[-1])),
    "counter": Case(jm.Counter(), of_valid(lambda x: sum(x.tolist())), integers(-(2**30), 2**31)),
    "summary": Case(jm.Summary(), of_valid(summary), weighs=True),
    "magnitude": Case(jm.Magnitude(), of_valid(magnitude), weighs=True),
    "ema": Case(jm.Ema(0.2), ema(0.2), weighs=True),
    "window": Case(
        jm.Window(10, reduce=REDUCTIONS, ddof=1),
        of_valid(lambda x: statistics(x[-10:], REDUCTIONS, ddof=1)),
    ),
    "long_series": Case(jm.Window(150, reduce=None), of_valid(lambda x: padded(x, 150))),
    "vector_series": Case(
        jm.Window(7, reduce=None, lifetime=False, shape=(2,)), of_valid(lambda x: padded(x, 7))
    ),
    "quantiles": Case(jm.Quantiles(), of_valid(quantiles), rtol=0.01),
    "histogram": Case(jm.Histogram(EDGES), of_valid(histogram)),
    "heatmap": Case(jm.Heatmap((3, 4)), of_valid(lambda x: heatmap(x, (3, 4))), integers(-1, 4, 2)),
    "categories": Case(jm.Categories(list("abc")), of_valid(shares), integers(0, 4)),
    "replicated": Case(jm.Replicated(jm.Sum()), of_valid(np.sum), weighs=True),
    "from": Case(jm.From("x", jm.Max(), transform=jnp.negative), of_valid(lambda x: -x.min())),
    "ratio": Case(jm.Ratio("x", "y", transform=jnp.abs), ratio, integers(-1, 9)),
    "top": Case(jm.Top("x", 5, keep="id"), top, integers(-6, 6)),
}
