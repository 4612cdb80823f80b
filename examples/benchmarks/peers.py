"""A set of scalar means in each library, behind the same three functions."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import metrax
from clu import metrics as clu
from flax import nnx

import jaxmetrics as jm


class Means(NamedTuple):
    init: Callable[[], Any]
    update: Callable[..., Any]  # of the state, values by key and an optional mask
    readers: Sequence[Callable[[Any], dict[str, Any]]]  # the ways to get results to the host


def _two_readers(compute: Callable[[Any], dict[str, Any]]) -> list[Callable[[Any], Any]]:
    jitted = jax.jit(compute)
    return [
        lambda state: jax.device_get(jitted(state)),
        lambda state: jax.device_get(compute(jax.device_get(state))),
    ]


def with_jaxmetrics(keys: Sequence[str]) -> Means:
    return Means(
        lambda: jm.Metrics(dict.fromkeys(keys, jm.Mean())),
        lambda state, values, mask=None: state.update(values, mask=mask),
        [jm.summarize],
    )


def with_clu(keys: Sequence[str]) -> Means:
    collection = clu.Collection.create(**{key: clu.Average.from_output(key) for key in keys})

    def update(state: Any, values: dict[str, Any], mask: Any = None) -> Any:
        return state.merge(collection.single_from_model_output(**values, mask=mask))

    return Means(collection.empty, update, _two_readers(collection.compute))


def with_nnx(keys: Sequence[str]) -> Means:
    """Flax's advice for speed: split once, and pass flat state through plain `jax.jit`."""

    def parts() -> Any:
        return nnx.split(nnx.MultiMetric(**{key: nnx.metrics.Average(key) for key in keys}))

    graph, state = parts()
    structure = jax.tree.structure(state)

    def update(leaves: Any, values: dict[str, Any], mask: Any = None) -> Any:
        metrics = nnx.merge(graph, structure.unflatten(leaves))
        metrics.update(**values, mask=mask)
        return jax.tree.leaves(nnx.state(metrics))

    readers = _two_readers(lambda leaves: nnx.merge(graph, structure.unflatten(leaves)).compute())
    return Means(lambda: jax.tree.leaves(parts()[1]), update, readers)


def with_metrax(keys: Sequence[str]) -> Means:
    def update(state: Any, values: dict[str, Any], mask: Any = None) -> Any:
        return {k: state[k].merge(metrax.Average.from_model_output(values[k], mask)) for k in keys}

    readers = _two_readers(lambda state: {key: state[key].compute() for key in keys})
    # The count of `empty()` is an integer, unlike that of an update, so it is no scan carry.
    return Means(
        lambda: {k: metrax.Average(jnp.zeros(()), jnp.zeros(())) for k in keys}, update, readers
    )


def by_hand(keys: Sequence[str]) -> Means:
    def update(state: Any, values: dict[str, Any]) -> Any:
        return {k: (state[k][0] + values[k].sum(), state[k][1] + values[k].size) for k in keys}

    readers = _two_readers(lambda state: {k: total / n for k, (total, n) in state.items()})
    return Means(lambda: {key: (jnp.zeros(()), jnp.zeros(())) for key in keys}, update, readers)


LIBRARIES = {
    "jaxmetrics": with_jaxmetrics,
    "clu": with_clu,
    "nnx": with_nnx,
    "metrax": with_metrax,
    "dict": by_hand,
}
