"""Reducers that keep the values themselves, oldest first."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmetrics.core import keys
from jaxmetrics.core.mean import Mean
from jaxmetrics.loggers.reducers import Extremes, Means, Part, Reducer, Sums
from jaxmetrics.loggers.values import SCALARS, HostBatch, copied
from jaxmetrics.results.kinds import Flat, Result
from jaxmetrics.stats.simple import Max, Min, Sum

STATISTICS: dict[Any, tuple[Any, type[Reducer]]] = {
    "mean": (Mean, Means),
    "sum": (Sum, Sums),
    "min": (Min, Extremes),
    "max": (Max, Extremes),
}


def _by_age(parts: Sequence[Sequence[Any]]) -> np.ndarray:
    """The order that interleaves joined parts by age. At equal age an earlier part is newer."""
    ages = np.concatenate([np.arange(len(part))[::-1] for part in parts])
    return np.argsort(ages, kind="stable")[::-1]


class _Kept(Reducer):
    """A float64 vector of the metric's `size` newest values."""

    def __init__(self, key: str, metric: Any) -> None:
        super().__init__(key, metric)
        self._newest = slice(metric.size and -metric.size, None)

    def length(self, part: Part) -> int:
        return 0 if part is None else len(part)

    def encode(self, part: Part) -> Any:
        return part.tolist()

    def decode(self, stored: Any, /) -> Part:
        return np.array(stored, np.float64)

    def measure(self, batch: HostBatch, held: Part) -> Part:
        kept = batch.values[self._newest]
        return batch.values if len(kept) == len(batch.values) else kept.copy()

    def _then(self, earlier: Part, later: Part) -> Part:
        if later.size == self.metric.size:
            return later
        return np.concatenate([earlier, later])[self._newest]

    def _pool(self, parts: list[Part]) -> Part:
        return np.concatenate(parts)[_by_age(parts)[self._newest]]


class Windows(_Kept):
    """The reducer of a `Window` with one of the `STATISTICS`."""

    def __init__(self, key: str, metric: Any) -> None:
        super().__init__(key, metric)
        statistic, reducer = STATISTICS[metric.reduce]
        self._statistic = reducer(key, statistic())

    def report(self, part: Part, into: Flat) -> None:
        measured = None if part is None else self._statistic.measure(HostBatch(part), None)
        self._statistic.report(measured, into)


class Ranks(_Kept):
    """The reducer of `Percentiles`."""

    def report(self, part: Part, into: Flat) -> None:
        wanted = self.metric.percentiles
        with np.errstate(all="ignore"):
            found = np.percentile([math.nan] if part is None else part, wanted).tolist()
        into.update({f"{self.key}/{q:.10g}": x for q, x in zip(wanted, found, strict=True)})


class Recent(NamedTuple):
    values: np.ndarray
    seen: int


class RawWindows(_Kept):
    """The reducer of a `Window` that gives its values as they are."""

    def measure(self, batch: HostBatch, held: Part) -> Recent:
        return Recent(super().measure(batch, held), batch.values.size)

    def report(self, part: Recent | None, into: Flat) -> None:
        values, seen = part or Recent(np.zeros(0), 0)
        into[self.key] = Result(values.copy(), "series")
        if not self.metric.lifetime and seen > len(values):
            into[keys.join(keys.DROPPED, self.key)] = seen - len(values)

    def length(self, part: Recent | None) -> int:
        return 0 if part is None else len(part.values)

    def _then(self, earlier: Recent, later: Recent) -> Recent:
        return Recent(super()._then(earlier.values, later.values), earlier.seen + later.seen)


class Lists(_Kept):
    """A list of anything, for `Items`."""

    def capture(self, value: Any, /) -> Any:
        """Anything, with the arrays and plain containers in it copied."""
        if convert := SCALARS.get(type(value)):
            return value if isinstance(value, bool) else convert(value)
        return _map_arrays(value, lambda array: copied(self.key, array))

    def fold(self, buffered: list[Any], held: Part) -> tuple[Part, int]:
        items = [each if type(each) is float else _map_arrays(each, _on_host) for each in buffered]
        kept = [item for item in items if not isinstance(item, float) or math.isfinite(item)]
        return kept[self._newest] or None, len(items) - len(kept)

    def report(self, part: Part, into: Flat) -> None:
        if self.metric.style == "item":
            into[self.key] = math.nan if part is None else part[-1]
        else:
            into[self.key] = Result(list(part or ()), "series")

    def encode(self, part: Part, /) -> Any:
        return list(part)

    decode = encode

    def _then(self, earlier: Part, later: Part) -> Part:
        return (earlier + later)[self._newest]

    def _pool(self, parts: list[Part]) -> Part:
        joined = list(itertools.chain.from_iterable(parts))
        if self.metric.style == "item_series" and self.metric.size is None:
            return joined
        return [joined[index] for index in _by_age(parts)[self._newest]]


def _on_host(array: jax.Array | np.ndarray) -> np.ndarray | float:
    return np.asarray(array) if array.ndim else array.item()


def _map_arrays(item: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(item, np.ndarray | np.generic | jax.Array):
        return change(item)
    if type(item) is dict:
        return {name: _map_arrays(each, change) for name, each in item.items()}
    if type(item) in (list, tuple):
        return type(item)(_map_arrays(each, change) for each in item)
    return item
