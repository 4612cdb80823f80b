"""Brings results from the devices to the host."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmetrics.core.exact import Tree
from jaxmetrics.engine.group import Group
from jaxmetrics.engine.metrics import Metrics, formulas_of, from_groups, groups_of, read
from jaxmetrics.engine.readings import Readings
from jaxmetrics.host import processes
from jaxmetrics.results.kinds import Flat, nest_sorted, values_of, with_no_data_marked


def summarize(metrics: Metrics) -> dict[str, Any]:
    """The results as a nested dict of Python floats, exact Python ints and NumPy arrays.

    This waits for the device. Leading axes are never merged: they stay as array axes. Keys that
    skipped non-finite values are counted under `"_nonfinite"`. If the state spans several
    processes, all of them must call this.

    >>> jm.summarize(jm.Metrics().log("train/loss", jnp.array([1.0, 2.0, jnp.nan])))
    {'_nonfinite': {'train': {'loss': 1}}, 'train': {'loss': 1.5}}
    """
    return nest_sorted(with_no_data_marked(values_of(read_now(metrics))))


def read_now(metrics: Metrics) -> Flat:
    """Waits for the device, and returns flat results."""
    require_concrete(metrics)
    metrics = processes.readable(metrics)
    if formulas_of(metrics):
        return to_results(fetch(read_copy(metrics)))
    # For the simple ones, a round trip to the device would take longer than the arithmetic.
    simple = [group for group in groups_of(metrics) if group.recipe.protocol.on_host]
    others = [group for group in groups_of(metrics) if not group.recipe.protocol.on_host]
    pending = read_copy(from_groups(others)) if others else []
    return to_results([*map(_read_on_host, simple), *fetch(pending)])


@np.errstate(all="ignore")
def _read_on_host(group: Group) -> Readings:
    arrays = {name: np.asarray(array) for name, array in group.arrays.items()}
    return Readings(group.recipe.read(dict(arrays)), group.layout)


def read_copy(metrics: Metrics, combined: tuple[int, ...] = ()) -> list[Readings]:
    """Readings, after combining some axes, that share no buffer with the state."""
    with jax.debug_nans(False):  # here NaN only means no data
        return _read_copy(metrics, combined)


@functools.partial(jax.jit, static_argnums=1)
def _read_copy(metrics: Metrics, combined: tuple[int, ...]) -> list[Readings]:
    for axis in reversed(combined):  # inner axes first, so that devices keep their order
        metrics = metrics.combine(axis)
    return jax.tree.map(jnp.copy, read(metrics))


def require_concrete(metrics: Metrics) -> None:
    leaves = [leaf for group in groups_of(metrics) for leaf in group.arrays.values()]
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        raise TypeError(
            "The host cannot read a state that is being traced. Return it from the jitted "
            "function first, or use metrics.compute() or Reporter.stream inside it."
        )


def fetch(tree: Tree) -> Tree:
    """Waits for arrays and returns them as NumPy's."""
    return jax.tree.map(np.asarray, tree)


def to_results(readings: list[Readings]) -> Flat:
    """Flat results from readings that have been fetched."""
    results: Flat = {}
    for group in readings:
        group.on_host(results)
    return results
