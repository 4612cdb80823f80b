"""Cuts readings along their named leading axes into one draft for each record."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, get_args

import jax
import numpy as np

from jaxmetrics.core import keys
from jaxmetrics.core.exact import Array
from jaxmetrics.core.metrics import Metrics
from jaxmetrics.core.record import Kind
from jaxmetrics.core.results import HostResults, Readings
from jaxmetrics.host.reporting.request import Request, Run
from jaxmetrics.host.results import read_copy, to_results

Axes = tuple[str, ...]


@dataclasses.dataclass
class Draft:
    """A record before its prefix, rates and callbacks."""

    results: HostResults
    step: int
    run: Run
    in_history: bool = False  # one of several along a time axis
    is_newest: bool = True


def checked_axes(axes: str | Sequence[str], batch_shape: tuple[int, ...]) -> Axes:
    names = (axes,) if isinstance(axes, str) else tuple(axes)
    if not names and math.prod(batch_shape) == 1:
        return ("device",) * len(batch_shape)
    if len(names) != len(batch_shape) or not set(names) <= {"device", "seed", "time"}:
        raise ValueError(
            f"The state has the leading axes {batch_shape}, but got axes={axes!r}. Name each one: "
            "'device' (combined), 'seed' (one run each) or 'time' (one record each)."
        )
    return names


@functools.partial(jax.jit, static_argnums=1)
def read_combined(metrics: Metrics, axes: Axes) -> list[Readings]:
    for axis in reversed(range(len(axes))):  # inner axes first, so that devices keep their order
        if axes[axis] == "device":
            metrics = metrics.combine(axis)
    return read_copy(metrics)


def steps_along(steps: Array, axes: Axes, batch_shape: tuple[int, ...]) -> Array:
    """Steps that broadcast against the axes that are left once devices are combined."""
    left = [(name, size) for name, size in zip(axes, batch_shape, strict=True) if name != "device"]
    times = tuple(size for name, size in left if name == "time")
    if steps.shape == tuple(size for _, size in left):
        return steps
    if steps.shape == batch_shape:
        return steps[tuple(0 if name == "device" else slice(None) for name in axes)]
    if steps.shape == times:
        return steps.reshape([size if name == "time" else 1 for name, size in left])
    raise ValueError(
        f"step has shape {steps.shape}, but the axes {axes} have sizes {batch_shape}. Pass a "
        f"Counter's key, or steps shaped {times}: one for each record of a run."
    )


def draft_of(readings: Any, index: Any, request: Request, step: Any, run: Run) -> Draft:
    """The draft at one index of fetched readings."""
    results = to_results(jax.tree.map(lambda array: array[index], readings))
    return Draft(results, int(results.values[request.step_key] if request.step_key else step), run)


def drafts_of(
    readings: list[Readings], axes: Axes, request: Request, steps: Array, run: Run
) -> list[Draft]:
    """A draft for each seed and time."""
    shape = readings[0].batch_shape
    is_seed = np.array([name == "seed" for name in axes if name != "device"], bool)
    sizes, steps = np.array(shape, int), np.broadcast_to(steps, shape)
    drafts = []
    for index in np.ndindex(shape):
        at = np.array(index, int)
        if is_seed.any():
            run = int(np.ravel_multi_index(tuple(at[is_seed]), tuple(sizes[is_seed])))
        draft = draft_of(readings, index, request, steps[index], run)
        draft.in_history = not is_seed.all()
        draft.is_newest = bool((at == sizes - 1)[~is_seed].all())
        drafts.append(draft)
    return drafts


def frozen(results: Any, kinds: Any = None, edges: Any = None) -> HostResults:
    """Flat results that the caller can no longer change or donate."""
    values = keys.flatten(results)
    keys.check_no_parents(values)
    if "" in values:
        raise TypeError(
            f"Expected a dict, but got {results!r:.80}. Pass Metrics to Reporter.report."
        )
    edges = {key: tuple(map(float, each)) for key, each in keys.flatten(edges or {}).items()}
    kinds = keys.flatten(kinds or {}) | dict.fromkeys(edges, "histogram")
    for key, kind in kinds.items():
        if key not in values:
            raise KeyError(f"The results have no key {key!r}. {keys.suggestion(key, values)}")
        if kind not in get_args(Kind):
            raise ValueError(f"Key {key!r} got the kind {kind!r}. Pass one of {get_args(Kind)}.")
    return HostResults(
        {key: _copied(key, value) for key, value in values.items()},
        {**getattr(results, "kinds", {}), **kinds},  # as MetricsLogger's results carry them
        {**getattr(results, "edges", {}), **edges},
    )


def _copied(key: str, value: Any) -> Any:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"The value of {key!r} is being traced. Under jit, use Reporter.stream.")
    if isinstance(value, Metrics):
        raise TypeError(f"The value of {key!r} is a Metrics state. Pass it to Reporter.report.")
    if isinstance(value, list | tuple):
        return [_copied(key, item) for item in value]
    return value.copy() if isinstance(value, np.ndarray | jax.Array) else value


def on_host(value: Any) -> Any:
    """Waits for JAX arrays, and turns single numbers into Python's."""
    if isinstance(value, list):
        return [on_host(item) for item in value]
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return np.asarray(value) if value.ndim else value.item()
    return value
