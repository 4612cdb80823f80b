"""Keys that came from a device `Metrics`. They keep its state, so they merge exactly."""

import base64
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmetrics.core import kernels
from jaxmetrics.core.axes import unsharded, vmap_over
from jaxmetrics.core.exact import Count
from jaxmetrics.core.group import Group
from jaxmetrics.core.layout import Entry, Layout
from jaxmetrics.core.metric import Metric
from jaxmetrics.core.metric import settings_of as metric_settings
from jaxmetrics.core.metrics import Metrics, groups_of, merged_over
from jaxmetrics.core.packing import Arrays
from jaxmetrics.core.recipe import Recipe
from jaxmetrics.core.results import HostResults, Readings
from jaxmetrics.host.logged.reducers import Part, Reducer
from jaxmetrics.host.logged.settings import Settings
from jaxmetrics.host.processes import readable
from jaxmetrics.host.results import fetch
from jaxmetrics.stats.ema import Ema


class Taken(NamedTuple):
    """A group's state, apart from its non-finite counts, in buffers of its own."""

    group: Group
    nonfinite: Count

    def rows(self) -> Iterator[tuple[str, Part, Any]]:
        """Waits for the device, and yields each key's part and non-finite count."""
        arrays, counts = fetch(self.group.arrays), fetch(self.nonfinite).exact()
        for key, row in self.group.layout.rows.items():
            part = {name: array[row : row + 1].copy() for name, array in arrays.items()}
            yield key, part, counts[row] if counts.ndim > 1 else int(counts[row])


def take(metrics: Metrics) -> list[Taken]:
    """Starts copying a state whose leading axes all have size 1."""
    return _take(readable(metrics))


@jax.jit
def _take(metrics: Metrics) -> list[Taken]:
    def take_group(group: Group) -> Taken:
        def take_row(arrays: Arrays) -> tuple[Arrays, Count]:
            row = group.recipe.unpack(arrays)
            return group.recipe.packing.pack(row._replace(nonfinite=Count.zero())), row.nonfinite

        arrays, nonfinite = vmap_over(take_row, _rank(group.recipe))(unsharded(group.arrays))
        return Taken(Group(jax.tree.map(jax.numpy.copy, arrays), group.layout), nonfinite)

    return list(map(take_group, groups_of(merged_over(metrics, None))))


def _rank(recipe: Recipe) -> int:
    return 1 + len(recipe.metric.shape)


def settings_of(recipe: Recipe) -> Settings:
    return Settings("device", clear=not recipe.metric.lifetime, recipe=recipe)


class States(Reducer):
    """One row of a group's arrays."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        assert settings.recipe is not None
        self._recipe = settings.recipe
        self.is_snapshot = not settings.clear or isinstance(self._recipe.metric, Ema)

    def capture(self, key: str, value: Any) -> Any:
        raise ValueError(
            f"Key {key!r} is {self.settings}, so it takes no values on the host. Feed its Metrics "
            "state, or use another key."
        )

    def report(self, key: str, part: Part, into: HostResults) -> None:
        arrays = kernels.empty(self._recipe, 1) if part is None else part
        layout = Layout(self._recipe, (Entry(key, self._recipe.metric, (key,)),))
        with np.errstate(all="ignore"):
            Readings(fetch(kernels.read(self._recipe, arrays)), layout).on_host(into)

    def encode(self, part: Part) -> Any:
        return {name: base64.b64encode(array.tobytes()).decode() for name, array in part.items()}

    def decode(self, stored: Any) -> Part:
        return {
            name: np.frombuffer(base64.b64decode(stored[name]), like.dtype).reshape(like.shape)
            for name, like in kernels.empty(self._recipe, 1).items()
        }

    def _then(self, earlier: Part, later: Part) -> Part:
        return fetch(kernels.then(self._recipe, earlier, later))

    def _pool(self, parts: list[Part]) -> Part:
        return fetch(functools.reduce(functools.partial(kernels.merge, self._recipe), parts))


def encode_recipe(recipe: Recipe) -> dict[str, Any]:
    return {
        "metric": _class_name(type(recipe.metric)),
        "settings": dict(metric_settings(recipe.metric)),
        "replicated": recipe.replicated,
        "dtype": str(recipe.dtype),
    }


def decode_recipe(stored: dict[str, Any]) -> Recipe:
    """Finds the metric among the classes that are already defined: it imports nothing."""
    classes = {_class_name(each): each for each in _subclasses(Metric)}
    if stored["metric"] not in classes:
        raise ValueError(f"it holds a {stored['metric']}: define or import that class first")
    metric = object.__new__(classes[stored["metric"]])
    vars(metric).update({name: _frozen(value) for name, value in stored["settings"].items()})
    recipe = Recipe(metric, stored["replicated"])
    if str(recipe.dtype) != stored["dtype"]:
        raise ValueError(f"it holds {stored['dtype']} metrics: set jax_enable_x64 as it was then")
    return recipe


def _class_name(kind: type) -> str:
    ours = kind.__module__.startswith("jaxmetrics.")
    return kind.__name__ if ours else f"{kind.__module__}.{kind.__qualname__}"


def _subclasses(kind: Any) -> Iterator[Any]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _frozen(setting: Any) -> Any:
    return tuple(map(_frozen, setting)) if isinstance(setting, list) else setting
