"""Keys that keep a metric's own device state, as `log_metrics` makes them.

A mean of means would be wrong, so the logger keeps each key's state and not its result. The part of
such a key is its row of a group's arrays, in NumPy. Parts are joined by the metric's own methods.
"""

import base64
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmetrics.core import keys
from jaxmetrics.core.axes import unsharded, vmap_over
from jaxmetrics.core.exact import Count
from jaxmetrics.core.metric import Metric
from jaxmetrics.core.protocol import InputMetric, Wrapper
from jaxmetrics.engine import kernels
from jaxmetrics.engine.first_nonfinite import CALLS, PLACE, PlaceReadings
from jaxmetrics.engine.group import Group
from jaxmetrics.engine.layout import Entry, Layout
from jaxmetrics.engine.metrics import Metrics, entries_of, groups_of, merged_over
from jaxmetrics.engine.packing import Arrays
from jaxmetrics.engine.readings import Readings
from jaxmetrics.engine.recipe import Missing, Recipe
from jaxmetrics.host.results import fetch
from jaxmetrics.loggers.metrics import DeviceState
from jaxmetrics.loggers.reducers import Part, Reducer, Skipped
from jaxmetrics.results.kinds import Flat
from jaxmetrics.stats.by import By
from jaxmetrics.stats.ema import Average, Ema
from jaxmetrics.stats.last import _Newest
from jaxmetrics.stats.ring import Ring

_ORDERED = (Average, _Newest, Ring)


class Taken(NamedTuple):
    """A group's state, apart from its non-finite counts, in buffers of its own."""

    group: Group
    nonfinite: Count

    def rows(self) -> Iterator[tuple[str, Arrays, Skipped]]:
        """Waits for the device, and yields each key's part and non-finite count."""
        arrays, counts = fetch(self.group.arrays), fetch(self.nonfinite).exact()
        for key, row in self.group.layout.rows.items():
            part = {name: array[row : row + 1].copy() for name, array in arrays.items()}
            yield key, part, counts[row] if counts.ndim > 1 else int(counts[row])


@jax.jit
def take(metrics: Metrics) -> list[Taken]:
    """Starts copying a state whose leading axes all have size 1."""

    def take_group(group: Group) -> Taken:
        def take_row(arrays: Arrays) -> tuple[Arrays, Count]:
            row = group.recipe.unpack(arrays)
            missing = Missing.of(row.nonfinite)
            awaited = missing._replace(skipped=Count.zero()).stored()
            return group.recipe.packing.pack(row._replace(nonfinite=awaited)), missing.skipped

        rank = 1 + len(group.recipe.metric.shape)
        arrays, nonfinite = vmap_over(take_row, rank)(unsharded(group.arrays))
        return Taken(Group(jax.tree.map(jax.numpy.copy, arrays), group.layout), nonfinite)

    groups = groups_of(merged_over(metrics, None))
    return [take_group(group) for group in groups if CALLS not in group.layout.rows]


def device_states(metrics: Metrics) -> dict[str, Metric]:
    """The metric of each key that `take` copies. The count of `locate`'s calls is no result."""
    recipes = {key: entry.recipe for key, entry in entries_of(metrics).items() if key != CALLS}
    for key, recipe in recipes.items():
        if not _can_join(recipe):
            raise TypeError(
                f"Key {key!r} is a {recipe.metric!r}, which holds a Last, a Window or an Ema, but "
                "does not say how to join two calls of log_metrics. Subclass InputMetric, and "
                "pass then(earlier, later) on to the inner metrics as you do merge."
            )
    return {key: device_state(recipe) for key, recipe in recipes.items()}


def device_state(recipe: Recipe) -> DeviceState:
    metric = recipe.metric
    return DeviceState(metric, recipe.replicated, str(recipe.dtype), lifetime=metric.lifetime)


class States(Reducer):
    """The reducer of a `DeviceState`."""

    def __init__(self, key: str, metric: DeviceState) -> None:
        super().__init__(key, metric)
        self.recipe = Recipe(metric.metric, metric.replicated, np.dtype(metric.dtype))
        self.layout = Layout(self.recipe, (Entry(key, metric.metric, (key,)),))
        self.is_snapshot = metric.lifetime or isinstance(metric.metric, Ema)

    def capture(self, *values: Any) -> Any:
        raise ValueError(
            f"Key {self.key!r} is a {self.recipe.metric!r} from log_metrics, so it takes no values "
            "on the host. Feed its Metrics state, or use another key."
        )

    def report(self, part: Part, into: Flat) -> None:
        arrays = kernels.empty(self.recipe, 1) if part is None else part
        with np.errstate(all="ignore"):
            Readings(fetch(kernels.read(self.recipe, arrays)), self.layout).on_host(into)

    def encode(self, part: Arrays) -> dict[str, str]:
        return {name: base64.b64encode(array.tobytes()).decode() for name, array in part.items()}

    def decode(self, stored: dict[str, str]) -> Arrays:
        return {
            name: np.frombuffer(base64.b64decode(stored[name]), like.dtype).reshape(like.shape)
            for name, like in kernels.empty(self.recipe, 1).items()
        }

    def _then(self, earlier: Part, later: Part) -> Part:
        return fetch(kernels.then(self.recipe, earlier, later))

    def _pool(self, parts: list[Part]) -> Part:
        return fetch(functools.reduce(functools.partial(kernels.merge, self.recipe), parts))


class Places(States):
    """The reducer of the place that `collect(locate=True)` found in one state.

    A logger has one for each key given to `log_metrics`, so that it is merged and deleted with that
    state's other keys. They share one result, the place with the earliest call.
    """

    def report(self, part: Part, into: Flat) -> None:
        if part is None:
            return
        found: Flat = {}
        PlaceReadings(fetch(kernels.read(self.recipe, part).results)).on_host(found)
        key, call = (keys.join(keys.FIRST_NONFINITE, name) for name in ("key", "call"))
        if found and found[call] < into.get(call, math.inf):
            into.update(found | {key: self.key.removesuffix(PLACE) + found[key]})


@functools.lru_cache(maxsize=1024)
def _can_join(recipe: Recipe) -> bool:
    """Whether `then` is right for two intervals. Its default, `merge`, knows of no order."""
    metric: Any = recipe.protocol
    while type(metric).then in (Wrapper.then, By.then):
        metric = metric.inner
    if recipe.metric.lifetime or type(metric).then is not InputMetric.then:
        return True
    nodes = jax.tree.leaves(jax.eval_shape(metric.init), lambda node: isinstance(node, _ORDERED))
    return not any(isinstance(node, _ORDERED) for node in nodes)
