"""Reducers that keep the values themselves, oldest first."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxmetrics.core import keys
from jaxmetrics.core.mean import Mean
from jaxmetrics.loggers.reducers import Extremes, Means, Part, Reducer, Sums
from jaxmetrics.loggers.values import Finite, capture_item, on_host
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

    def summed(self, new: Finite, held: Part) -> Part:
        kept = new.values[self._newest]
        return new.values if len(kept) == len(new.values) else kept.copy()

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
        summed = None if part is None else self._statistic.summed(Finite(part), None)
        self._statistic.report(summed, into)


class Ranks(_Kept):
    """The reducer of `Percentiles`."""

    def report(self, part: Part, into: Flat) -> None:
        wanted = self.metric.percentiles
        with np.errstate(all="ignore"):
            found = np.percentile([math.nan] if part is None else part, wanted).tolist()
        into.update({f"{self.key}/{q:.10g}": x for q, x in zip(wanted, found, strict=True)})


class RawWindows(_Kept):
    """The vector and how many values it has seen, for a `Window` that gives them as they are."""

    def summed(self, new: Finite, held: Part) -> Part:
        return super().summed(new, held), new.values.size

    def report(self, part: Part, into: Flat) -> None:
        values, seen = part or ((), 0)
        into[self.key] = Result(np.array(values), "series")
        if not self.metric.lifetime and seen > len(values):
            into[keys.join(keys.DROPPED, self.key)] = seen - len(values)

    def length(self, part: Part) -> int:
        return super().length(part and part[0])

    def _then(self, earlier: Part, later: Part) -> Part:
        return super()._then(earlier[0], later[0]), earlier[1] + later[1]


class Lists(_Kept):
    """A list of anything, for `Items`."""

    def capture(self, value: Any, /) -> Any:
        return capture_item(self.key, value)

    def fold(self, buffered: list[Any], held: Part) -> tuple[Part, int]:
        items = [each if type(each) is float else on_host(each) for each in buffered]
        kept = [item for item in items if not isinstance(item, float) or math.isfinite(item)]
        return kept[self._newest] or None, len(items) - len(kept)

    def report(self, part: Part, into: Flat) -> None:
        if self.metric.style == "item":
            into[self.key] = math.nan if part is None else part[-1]
        else:
            into[self.key] = Result(list(part or ()), "series")

    def encode(self, part: Part) -> Any:
        return list(part)

    decode = encode

    def _then(self, earlier: Part, later: Part) -> Part:
        return (earlier + later)[self._newest]

    def _pool(self, parts: list[Part]) -> Part:
        joined = list(itertools.chain.from_iterable(parts))
        if self.metric.style == "item_series" and self.metric.size is None:
            return joined
        return [joined[index] for index in _by_age(parts)[self._newest]]
