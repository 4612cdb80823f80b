"""Runs the catalogue's metrics on NumPy float64, over parts that are plain data.

A part sums up some values, and None stands for no values. Parts are never changed in place, so
loggers, results and states can share them.
"""

import abc
import functools
import math
from typing import Any

import numpy as np

from jaxmetrics.core.batch import Batch, weighted_sum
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
from jaxmetrics.stats.ema import Average, Ema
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


def _batch(values: np.ndarray) -> Batch:
    return Batch(values, *_all_valid(values.size), False)


@functools.lru_cache(maxsize=64)
def _all_valid(size: int) -> tuple[np.ndarray, np.ndarray]:
    """The flags and weights of a batch, as views that take no memory."""
    return np.broadcast_to(True, size), np.broadcast_to(1.0, size)


def _words(*totals: Total) -> tuple[float, ...]:
    return tuple([float(word) for total in totals for word in (total.high, total.low)])


def _quotient(part: Part) -> Quotient:
    return Quotient(Total(*part[:2]), Total(*part[2:4]))


_NO_QUOTIENT = _quotient((0.0,) * 4)


class Sums(Reducer):
    """`(integers,)`, or `(integers, high, low)` once there has been a float."""

    def fold(self, entries: list[Any], held: Part) -> tuple[Part, int]:
        new = observe(entries)
        if new.values.size and (exact := integer_total(entries)) is not None:
            return (exact,), new.skipped
        return (self.summed(new, held) if new.values.size else None), new.skipped

    def report(self, key: str, part: Part, into: HostResults) -> None:
        into.values[key] = 0 if part is None else self.value(part)

    def value(self, part: Part) -> float:
        return part[0] if len(part) == 1 else part[0] + Total(*part[1:]).rounded()

    def summed(self, new: Observations, held: Part) -> Part:
        return 0, *_words(weighted_sum(_batch(new.values)))

    def _then(self, earlier: Part, later: Part) -> Part:
        floats = earlier[1:] or later[1:]
        if earlier[1:] and later[1:]:
            floats = _words(_SUM.merge(Total(*earlier[1:]), Total(*later[1:])))
        return earlier[0] + later[0], *floats


class Extremes(Reducer):
    """`(state,)` of `Min` or `Max`."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._metric = _EXTREMES[settings.statistic]

    def value(self, part: Part) -> float:
        return float(self._metric.compute(part[0]))

    def summed(self, new: Observations, held: Part) -> Part:
        return (float(self._metric.update(-math.inf, _batch(new.values))),)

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
        sums = Quotient.of(_batch(new.values))
        return *_words(*sums), float(new.values.min()), float(new.values.max())

    def _then(self, earlier: Part, later: Part) -> Part:
        sums = _MEAN.merge(_quotient(earlier), _quotient(later))
        return *_words(*sums), min(earlier[4], later[4]), max(earlier[5], later[5])


class Emas(Means):
    """The fields of a mean, then how many workers' averages were pooled in it."""

    is_snapshot = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._metric = Ema(settings.ema_coeff or 0.0)

    def summed(self, new: Observations, held: Part) -> Part:
        values, weights = new.values, np.ones(new.values.size)
        if new.ticks is not None:  # an array is one tick, as on the device
            ticks = np.unique(new.ticks, return_inverse=True)[1]
            weights = np.bincount(ticks).astype(np.float64)
            values = np.bincount(ticks, values / weights[ticks])
        state, workers = Average(_NO_QUOTIENT, np.False_), 1
        lowest, highest = float(new.values.min()), float(new.values.max())
        if held is not None:
            state, workers = Average(_quotient(held), np.True_), held[6]
            lowest, highest = min(lowest, held[4]), max(highest, held[5])
        # After a merge, a new value stands for a tick of every worker.
        batch = Batch(values[:, None], np.ones((values.size, 1), bool), workers * weights[:, None])
        return *_words(*self._metric.extend(state, batch).sums), lowest, highest, workers

    def _then(self, earlier: Part, later: Part) -> Part:
        return *super()._then(earlier, later), earlier[6] + later[6]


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
        sums = (weighted_sum(_batch(side)) for side in pairs[finite].T)
        return _words(*sums), int(np.count_nonzero(~finite))

    def value(self, part: Part) -> float:
        return float(_quotient(part).value())

    def _then(self, earlier: Part, later: Part) -> Part:
        return _words(*_quotient(earlier).plus(_quotient(later)))


def _paired(*sides: np.ndarray) -> np.ndarray:
    """Pairs elements along the leading axes that the sides share, as `Ratio` does."""
    shared = min(side.ndim for side in sides)
    while sides[0].shape[:shared] != sides[1].shape[:shared]:
        shared -= 1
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
