"""Compiles every metric for an H100, in each way to feed it. Run it on the oldest JAX we support.

A form that runs on a CPU can still ask a GPU for more shared memory than it has.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import timing
from h100 import compiled

import jaxmetrics as jm

ROWS, FEATURES, CLASSES = 256, 512, 6


class Source(NamedTuple):
    dtype: str
    vector: tuple[int, ...] = ()  # the axes of one observation


class Case(NamedTuple):
    make: Callable[..., jm.Metric]  # of `shape=`
    x: Source = Source("float32")
    y: Source | None = None
    weighs: bool = True


def case(kind: type, *settings: Any, **fields: Any) -> Case:
    given = {name: fields.pop(name) for name in Case._fields if name in fields}
    return Case(functools.partial(kind, *settings, **fields), **given)


CODES, HALF, LOGITS = Source("int32"), Source("bfloat16"), Source("float32", (CLASSES,))
CASES = {
    "Sum": case(jm.Sum),
    "Mean": case(jm.Mean),
    "Min": case(jm.Min, weighs=False),
    "Max": case(jm.Max, weighs=False),
    "Last": case(jm.Last, weighs=False),
    "Counter": case(jm.Counter, x=CODES, weighs=False),
    "Summary": case(jm.Summary),
    "Summary of bfloat16": case(jm.Summary, x=HALF),
    "Magnitude": case(jm.Magnitude, x=HALF),
    "Ema": case(jm.Ema),
    "Window": case(jm.Window, 100, reduce=("mean", "std", "median"), weighs=False),
    "Quantiles": case(jm.Quantiles, weighs=False),
    "Histogram, 33 edges": case(jm.Histogram, np.arange(33), weighs=False),
    "Histogram, 65 edges": case(jm.Histogram, np.arange(65), weighs=False),
    "Heatmap": case(jm.Heatmap, (9, 9), x=Source("int32", (2,)), weighs=False),
    "Categories": case(jm.Categories, tuple("abcdefgh"), x=CODES, weighs=False),
    "Ratio": case(jm.Ratio, "x", "y", y=HALF, weighs=False),
    "Top": case(jm.Top, "x", 5, keep="y", y=CODES, weighs=False),
    "Accuracy": case(jm.Accuracy, "x", "y", x=LOGITS, y=CODES),
    "Accuracy, top 2": case(jm.Accuracy, "x", "y", top_k=2, x=LOGITS, y=CODES),
    "Classification": case(jm.Classification, "x", "y", CLASSES, x=LOGITS, y=CODES),
    "Classification, 512 labels": Case(
        functools.partial(jm.Classification, "x", "y", 512, multilabel=True),
        *[Source("bool", (512,))] * 2,
    ),
    "Auc": case(jm.Auc, "x", "y", from_logits=True, y=CODES),
    "Calibration": case(jm.Calibration, "x", "y", from_logits=True, x=LOGITS, y=CODES),
    "Regression": case(jm.Regression, "x", "y", y=HALF),
}
WAYS = "plain", "shape=", "weighted", "By", "vmap"
WRAPPERS = {jm.Metric, jm.InputMetric, jm.By, jm.From, jm.Replicated}


def temporaries(device: jax.Device, each: Case, way: str) -> str:
    """In MiB, or why the update was not compiled."""
    if way == "weighted" and not each.weighs:
        return ""
    shape = (4, ROWS, FEATURES) if way == "vmap" else (ROWS, FEATURES)
    sources = {name: source for name, source in {"x": each.x, "y": each.y}.items() if source}
    values: Any = {n: jax.ShapeDtypeStruct(shape + x.vector, x.dtype) for n, x in sources.items()}
    metric = each.make(shape=(FEATURES,) if way == "shape=" else ())
    if way == "weighted":
        values = jm.Weighted(values, jax.ShapeDtypeStruct(shape, "float32"))
    if way == "By":
        metric, values["group"] = jm.By("group", metric, 8), jax.ShapeDtypeStruct((ROWS,), "int32")
    state, update = jm.Metrics({"m" if each.y else "x": metric}), jm.Metrics.update
    if way == "vmap":
        state, update = state.split(4), jax.vmap(update)
    try:
        program = compiled(device, update, state, values)
    except jax.errors.JaxRuntimeError:
        return "fails"
    return f"{program.memory_analysis().temp_size_in_bytes / 2**20:.1f}"


def check(device: jax.Device) -> None:
    exported = [getattr(jm, name) for name in jm.__all__]
    catalogue = {x for x in exported if isinstance(x, type) and issubclass(x, jm.Metric)}
    assert {type(each.make()) for each in CASES.values()} == catalogue - WRAPPERS
    rows = [[name, *(temporaries(device, CASES[name], way) for way in WAYS)] for name in CASES]
    title = (
        f"MiB of temporaries for {ROWS} x {FEATURES} observations: compiled for an H100, not run"
    )
    timing.show(title, ["Metric", *WAYS], rows)
    assert not any("fails" in row for row in rows), "Some updates do not compile for an H100."
