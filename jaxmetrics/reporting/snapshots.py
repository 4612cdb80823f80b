"""Copies of host results, which the caller can go on to change or donate."""

from typing import Any, get_args

import jax
import numpy as np

from jaxmetrics.core import keys
from jaxmetrics.core.metrics import Metrics
from jaxmetrics.core.record import Kind
from jaxmetrics.core.results import HostResults


def frozen(results: Any, kinds: Any = None, edges: Any = None) -> HostResults:
    """Flat, checked copies of nested results."""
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
