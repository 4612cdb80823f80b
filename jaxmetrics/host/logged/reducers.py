"""Runs the catalogue's metrics on NumPy float64, over parts that are plain data.

A part sums up some values, and None stands for no values. Parts are never changed in place, so
loggers, results and states can share them.
"""

import abc
import functools
import math
from typing import Any

import numpy as np

from jaxmetrics.core.batch import Batch
from jaxmetrics.core.exact import Total
from jaxmetrics.core.mean import Mean, Quotient
from jaxmetrics.core.results import HostResults
from jaxmetrics.host.logged.settings import Settings
from jaxmetrics.host.logged.values import (
    Entry,
    Observations,
    as_float64,
    capture_numbers,
    integer_total,
    observe,
)
from jaxmetrics.stats.ema import decayed
from jaxmetrics.stats.ema import gains as ema_gains
from jaxmetrics.stats.simple import Max, Min, Sum

Part = Any

_SUM, _MEAN = Sum(), Mean()
_EXTREMES = {"min": Min(), "max": Max()}


class Reducer(abc.ABC):
    """What one kind of key does with its values."""

    # A snapshot covers all of its logger's values, so it replaces an older one and never adds.
    is_snapshot = False

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def capture(self, key: str, value: Any) -> Any:
        """Checks a value, and returns the entry to buffer."""
        return capture_numbers(key, value)

    def fold(self, entries: list[Any], held: Part) -> tuple[Part, int]:
        """The part for new entries, and how many values were not finite."""
        new = observe(entries)
        return (self.summed(new, held) if new.values.size else None), new.skipped

    def then(self, earlier: Part, later: Part) -> Part:
        """Joins parts that followed each other."""
        if earlier is None or later is None:
            return later if earlier is None else earlier
        return later if self.is_snapshot else self._then(earlier, later)

    def pool(self, parts: list[Part]) -> Part:
        """Joins the parts of workers that ran side by side."""
        present = [part for part in parts if part is not None]
        return self._pool(present) if present else None

    def report(self, key: str, part: Part, into: HostResults) -> None:
        """Adds the key's results."""
        into.values[key] = math.nan if part is None else self.value(part)

    def length(self, part: Part) -> int:
        """How many values a part keeps one by one."""
        return 0

    def encode(self, part: Part) -> Any:
        """The part as it is stored in a state."""
        return list(part)

    def decode(self, stored: Any) -> Part:
        return tuple(stored)

    def value(self, part: Part) -> Any:
        raise NotImplementedError

    def summed(self, new: Observations, held: Part) -> Part:
        raise NotImplementedError

    @abc.abstractmethod
    def _then(self, earlier: Part, later: Part) -> Part: ...

    def _pool(self, parts: list[Part]) -> Part:
        return functools.reduce(self._then, parts)


@np.errstate(all="ignore")  # an overflow reads as infinite
def _total(values: np.ndarray) -> Total:
    """`exact_sum` in Python's floats, on which all that follows is quicker."""
    return Total.of(float(np.add.reduce(values)))


def _range(values: np.ndarray) -> tuple[float, float]:
    return values.item(values.argmin()), values.item(values.argmax())  # quicker than min and max


def _words(sums: Quotient) -> tuple[float, ...]:
    return sums.total.high, sums.total.low, sums.weight.high, sums.weight.low


def _quotient(part: Part) -> Quotient:
    return Quotient(Total(part[0], part[1]), Total(part[2], part[3]))


class Sums(Reducer):
    """`(integers,)`, or `(integers, high, low)` once there has been a float."""

    def fold(self, entries: list[Any], held: Part) -> tuple[Part, int]:
        part, skipped = super().fold(entries, held)
        exact = None if part is None else integer_total(entries)
        return (part if exact is None else (exact,)), skipped

    def report(self, key: str, part: Part, into: HostResults) -> None:
        into.values[key] = 0 if part is None else self.value(part)

    def value(self, part: Part) -> float:
        return part[0] if len(part) == 1 else part[0] + Total(*part[1:]).rounded()

    def summed(self, new: Observations, held: Part) -> Part:
        total = _total(new.values)
        return 0, total.high, total.low

    def _then(self, earlier: Part, later: Part) -> Part:
        floats = earlier[1:] or later[1:]
        if earlier[1:] and later[1:]:
            total = _SUM.merge(Total(*earlier[1:]), Total(*later[1:]))
            floats = total.high, total.low
        return earlier[0] + later[0], *floats


class Extremes(Reducer):
    """`(state,)` of `Min` or `Max`."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._metric = _EXTREMES[settings.statistic]

    def value(self, part: Part) -> float:
        return float(self._metric.compute(part[0]))

    def summed(self, new: Observations, held: Part) -> Part:
        return (float(self._metric.measure(Batch(new.values, np.True_, None))),)

    def _then(self, earlier: Part, later: Part) -> Part:
        return (float(self._metric.merge(earlier[0], later[0])),)


class Means(Reducer):
    """The four words of a quotient, then the lowest and the highest value.

    Keeping the result between those two makes a constant read back without rounding.
    """

    def value(self, part: Part) -> float:
        mean = float(_MEAN.compute(_quotient(part)))
        return mean if math.isinf(mean) else min(max(mean, part[4]), part[5])

    def summed(self, new: Observations, held: Part) -> Part:
        sums = Quotient(_total(new.values), Total.of(float(new.values.size)))
        return *_words(sums), *_range(new.values)

    def _then(self, earlier: Part, later: Part) -> Part:
        sums = _MEAN.merge(_quotient(earlier), _quotient(later))
        return *_words(sums), min(earlier[4], later[4]), max(earlier[5], later[5])


class Emas(Means):
    """The fields of a mean, then how many workers' averages were pooled in it."""

    is_snapshot = True

    @np.errstate(all="ignore")  # the oldest weights underflow
    def summed(self, new: Observations, held: Part) -> Part:
        values, (lowest, highest) = new.values, _range(new.values)
        ticks = None if new.ticks is None else np.unique(new.ticks, return_inverse=True)[1]
        count = values.size if ticks is None else int(ticks[-1]) + 1
        weights, keep, lose = _gains(self.settings.ema_coeff, count, held is not None)
        if ticks is not None:  # an array is one tick, as on the device
            weights = weights[ticks]
        sums, workers = Quotient(_total(values * weights), _total(weights)), 1
        if held is not None:
            workers = held[6]
            if workers > 1:  # after a merge, a new value stands for a tick of every worker
                sums = Quotient(*(Total.of(workers * each.high) for each in sums))
            sums = decayed(_quotient(held), keep, lose).plus(sums)
            lowest, highest = min(lowest, held[4]), max(highest, held[5])
        return *_words(sums), lowest, highest, workers

    def _then(self, earlier: Part, later: Part) -> Part:
        return *super()._then(earlier, later), earlier[6] + later[6]


@functools.lru_cache(maxsize=64)
def _gains(coeff: float, ticks: int, started: bool) -> tuple[np.ndarray, float, float]:
    gains, keep, lose = ema_gains(coeff, np.ones(ticks, bool), started, np.float64())
    return gains, float(keep), float(lose)


class Ratios(Reducer):
    """The four words of a quotient. Entries are pairs, which are skipped as a whole."""

    def capture(self, key: str, value: Any) -> tuple[Entry, ...]:
        return tuple(capture_numbers(key, side) for side in value)

    def fold(self, entries: list[Any], held: Part) -> tuple[Part, int]:
        try:
            pairs = np.array(entries, np.float64)
        except (TypeError, OverflowError):
            pairs = np.concatenate([_paired(*map(as_float64, entry)) for entry in entries])
        finite = np.isfinite(pairs).all(axis=1)
        return _words(Quotient(*map(_total, pairs[finite].T))), int(np.count_nonzero(~finite))

    def value(self, part: Part) -> float:
        return float(_quotient(part).value())

    def _then(self, earlier: Part, later: Part) -> Part:
        return _words(_quotient(earlier).plus(_quotient(later)))


@np.errstate(all="ignore")
def _paired(*sides: np.ndarray) -> np.ndarray:
    """Pairs elements along the leading axes that the sides share, as `Ratio` does."""
    shared = min(side.ndim for side in sides)
    while sides[0].shape[:shared] != sides[1].shape[:shared]:
        shared -= 1
    if not shared and all(side.ndim for side in sides):  # no axis in common: pair each with a zero
        above, below = (side.reshape(-1, 1) for side in sides)
        return np.block([[above, np.zeros_like(above)], [np.zeros_like(below), below]])
    sums = [side.sum(axis=tuple(range(shared, side.ndim))).reshape(-1) for side in sides]
    return np.stack(sums, axis=1)


REDUCERS: dict[str, type[Reducer]] = {
    "sum": Sums,
    "min": Extremes,
    "max": Extremes,
    "mean": Means,
    "ema": Emas,
    "ratio": Ratios,
}
