"""Brings results from the devices to the host."""

from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxmetrics.core.exact import Tree
from jaxmetrics.core.metrics import Metrics, groups_of, read
from jaxmetrics.core.results import HostResults, Readings, nest_sorted

_read = jax.jit(read)


def summarize(metrics: Metrics) -> dict[str, Any]:
    """The results as a nested dict of Python floats, exact Python ints and NumPy arrays.

    This waits for the device. Leading axes are never merged: they stay as array axes. Keys that
    skipped non-finite values are counted under `"_nonfinite"`. If the state spans several
    processes, all of them must call this.
    """
    return nest_sorted(to_results(fetch(start_reading(metrics))).values)


def start_reading(metrics: Metrics) -> list[Readings]:
    """Starts computing the results without waiting. They share no buffer with the state."""
    require_concrete(metrics)
    return _read(on_every_process(metrics))


def require_concrete(metrics: Metrics) -> None:
    leaves = [leaf for group in groups_of(metrics) for leaf in group.arrays.values()]
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        raise TypeError(
            "The host cannot read a state that is being traced. Return it from the jitted "
            "function first, or use metrics.compute() or Reporter.stream inside it."
        )


def on_every_process(tree: Tree) -> Tree:
    """Replicates arrays that span processes, so that each process can read them."""

    def replicate(array: Any) -> Any:
        if getattr(array, "is_fully_addressable", True) or array.is_fully_replicated:
            return array
        everywhere = NamedSharding(array.sharding.mesh, PartitionSpec())
        return jax.jit(_identity, out_shardings=everywhere)(array)

    return tree if jax.process_count() == 1 else jax.tree.map(replicate, tree)


def _identity(array: jax.Array) -> jax.Array:
    return array


def fetch(tree: Tree) -> Tree:
    """Waits for arrays and returns them as NumPy's."""
    return jax.tree.map(np.asarray, tree)


def to_results(readings: list[Readings]) -> HostResults:
    """Flat results from readings that have been fetched."""
    results = HostResults()
    for group in readings:
        group.on_host(results)
    return results
